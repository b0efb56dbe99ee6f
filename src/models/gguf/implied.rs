//! The settings of `transformers` that a GGUF file does not name, but that follow from its own and from its tensors.

use serde_json::{Value, json};

use crate::Result;
use crate::io::{Config, Gguf};
use crate::models::llama::config::{FULL, LINEAR, SLIDING};
use crate::nn::Rotary;

/// The tensors of what each rotary frequency is divided by: always, in short texts, and in long ones.
pub const FACTORS: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];
/// The factor of a pair of features that is not turned.
pub const UNTURNED: f64 = 1e30;

/// What llama.cpp takes for a Gemma 3's `query_pre_attn_scalar`, which no file holds.
pub fn gemma3_query_scalar(config: &Config) -> Result<usize> {
    const LAYERS_OF_THE_27B: usize = 62;
    match config.size("num_hidden_layers")? {
        LAYERS_OF_THE_27B => Ok(config.size("hidden_size")? / config.size("num_attention_heads")?),
        _ => head_width(config),
    }
}

fn head_width(config: &Config) -> Result<usize> {
    Ok(config.optional_size("head_dim")?.unwrap_or(config.size("hidden_size")? / config.size("num_attention_heads")?))
}

/// `own` are the file's settings for its family.
pub fn complete(file: &Gguf, own: &Config, config: &mut Config) -> Result<()> {
    if let Some(width) = config.optional_size("_rotary_width")? {
        config.set("partial_rotary_factor", width as f64 / head_width(config)? as f64);
    }
    if let Some(window) = config.get::<usize>("_window")? {
        config.set("sliding_window", Some(window).filter(|&window| window > 0));
    }
    if let Some(width) = config.optional_size("_values_width")? {
        config.set("linear_value_head_dim", width / config.size("linear_num_value_heads")?);
        config.set(
            "num_hidden_layers",
            config.size("num_hidden_layers")?.saturating_sub(config.get("_extra_layers")?.unwrap_or(0)),
        );
    }
    if let Some(flags) = config.get::<Vec<Value>>("_is_recurrent")? {
        let kinds = flags.iter().map(|flag| if *flag == true || *flag == 1 { LINEAR } else { FULL });
        config.set("layer_types", Vec::from_iter(kinds.take(config.size("num_hidden_layers")?)));
    }
    if config.entries["model_type"] == "gemma3_text" {
        config.set("query_pre_attn_scalar", gemma3_query_scalar(config)?);
    }
    if let Some(is_sliding) = config.get::<Vec<bool>>("_is_sliding")? {
        return gemma4(file, &is_sliding, config);
    }
    rope_scaling(file, own, config)?.into_iter().for_each(|scaling| config.set("rope_scaling", scaling));
    Ok(())
}

fn gemma4(file: &Gguf, is_sliding: &[bool], config: &mut Config) -> Result<()> {
    // A size is given once, or for each layer.
    let at = |config: &Config, key: &str, layer: Option<usize>| {
        let given = config.entries.get(key).cloned().unwrap_or_default();
        if given.is_array() { given[layer.unwrap_or(0)].clone() } else { given }
    };
    let [first_sliding, first_full] = [true, false].map(|kind| is_sliding.iter().position(|&own| own == kind));
    config.set("layer_types", Vec::from_iter(is_sliding.iter().map(|&own| if own { SLIDING } else { FULL })));
    config.set("intermediate_size", at(config, "_inner", None));
    config.set(
        "use_double_wide_mlp",
        at(config, "_inner", is_sliding.len().checked_sub(1)) != at(config, "_inner", None),
    );
    config.set("num_key_value_heads", at(config, "_key_heads", first_sliding));
    config.set("num_global_key_value_heads", at(config, "_key_heads", first_full));
    config.set("attention_k_eq_v", file.shape(&format!("blk.{}.attn_v.weight", first_full.unwrap_or(0))).is_none());
    config.set(
        "vocab_size_per_layer_input",
        file.shape("per_layer_token_embd.weight").and_then(<[_]>::first).copied().unwrap_or(1),
    );
    let factors = file.values(FACTORS[0])?;
    let share =
        factors.iter().filter(|&&factor| f64::from(factor) < UNTURNED / 2.0).count() as f64 / factors.len() as f64;
    let [theta, local] = ["rope_theta", "rope_local_base_freq"].map(|key| config.entries.shift_remove(key));
    let full = json!({ "rope_type": "proportional", "partial_rotary_factor": share, "factor": factors[0], "rope_theta": theta });
    config.set(
        "rope_parameters",
        json!({ FULL: full, SLIDING: { "rope_type": "default", "rope_theta": local.unwrap_or(json!(1e4)) } }),
    );
    Ok(())
}

fn rope_scaling(file: &Gguf, own: &Config, config: &Config) -> Result<Option<Value>> {
    if file.shape(FACTORS[1]).is_some() {
        let (short, long, gain) =
            (file.values(FACTORS[1])?, file.values(FACTORS[2])?, own.get("rope.scaling.attn_factor")?.unwrap_or(1.0));
        return Ok(Some(
            json!({ "rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": gain }),
        ));
    }
    own.only("rope.scaling.attn_factor", &[json!(1.0)])?;
    let kind = own.get::<String>("rope.scaling.type")?.unwrap_or("linear".into());
    let factor =
        own.get::<f64>("rope.scaling.factor")?.or(own.get("rope.scale_linear")?).filter(|&x| x != 0.0 && x != 1.0);
    if let Some(factor) = factor.filter(|_| kind != "none") {
        let mut scaling = json!({ "rope_type": kind, "factor": factor });
        for (name, key) in [
            ("original_context_length", "original_max_position_embeddings"),
            ("yarn_beta_fast", "beta_fast"),
            ("yarn_beta_slow", "beta_slow"),
        ] {
            own.entries.get(&format!("rope.scaling.{name}")).into_iter().for_each(|value| scaling[key] = value.clone());
        }
        return Ok(Some(scaling));
    }
    if file.shape(FACTORS[0]).is_none() {
        return Ok(None);
    }
    // The file keeps only the result of Llama 3's rule, so its usual settings are tried against that.
    let factors = file.values(FACTORS[0])?;
    let largest = f64::from(factors.iter().fold(1.0_f32, |largest, &factor| largest.max(factor)));
    let plain = Rotary::frequencies(2 * factors.len(), config.get("rope_theta")?.unwrap_or(10_000.0));
    let gives_them = |&context: &usize| {
        let own = plain.iter().map(|&x| x / Rotary::llama3_scaled(x, largest, [1.0, 4.0], context));
        own.zip(&factors).all(|(own, &given)| (own / f64::from(given) - 1.0).abs() < 1e-4)
    };
    Ok(Some(match (0..20).map(|power| 1 << power).find(gives_them) {
        Some(context) => json!({
            "rope_type": "llama3", "factor": largest, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": context,
        }),
        None => {
            json!({ "rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0 })
        }
    }))
}
