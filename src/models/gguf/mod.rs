//! A model in a GGUF file, in the terms of `transformers`: its config, and its weights' names and order.

pub mod families;

use serde_json::{Map, Value, json};

use crate::Result;
use crate::io::{Config, Gguf};
use crate::nn::{Rotary, Weights};
use families::{FAMILIES, Family, pairs};

/// The tensor of what each rotary frequency is divided by.
pub const ROPE_FACTORS: &str = "rope_freqs.weight";

/// The settings of `generation_config.json`, under their names after `general.sampling.`.
pub const SAMPLING: &str = "temp=temperature top_k=top_k top_p=top_p penalty_repeat=repetition_penalty";

/// A family's settings that say nothing more than its tensors' shapes and the others do.
const IMPLIED: [&str; 4] =
    ["vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length", "attention.causal"];

fn family(file: &Gguf) -> Result<&'static Family> {
    let (settings, name) = (&file.metadata, file.metadata.need::<String>("general.architecture")?);
    if settings.get::<String>("general.type")?.is_some_and(|kind| kind == "adapter") {
        return Err(settings.error("this holds adapters for llama.cpp, not a whole model"));
    }
    if settings.get::<u64>(&format!("{name}.expert_count"))?.is_some_and(|count| count > 0) {
        return Err(settings.error(format_args!("this {name} is a mixture of experts, which is not supported")));
    }
    FAMILIES.iter().find(|family| family.name == name).ok_or_else(|| {
        let names = Vec::from_iter(FAMILIES.iter().map(|family| family.name)).join(", ");
        settings.error(format_args!("the architecture is {name:?}, which is not one of: {names}"))
    })
}

/// The settings whose names begin with `prefix`, without it.
fn section(settings: &Config, prefix: &str) -> Config {
    let own = settings
        .entries
        .iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(prefix)?.to_owned(), value.clone())));
    Config::from_entries(settings.path(), own.collect())
}

/// Its `config.json`.
pub fn config(file: &Gguf) -> Result<Config> {
    let family = family(file)?;
    let (own, mut config) =
        (section(&file.metadata, &format!("{}.", family.name)), Config::from_entries(file.metadata.path(), Map::new()));
    config.set("model_type", family.model_types[0]);
    for (name, key) in pairs(family.settings) {
        let value = own.entries.get(name).cloned().unwrap_or_default();
        match config.entries.get(key).filter(|earlier| !earlier.is_null()) {
            Some(earlier) if !value.is_null() && *earlier != value => {
                return Err(
                    own.error(format_args!("{name} is {value} where {key} is {earlier}, which is not supported"))
                );
            }
            Some(_) => {}
            None => config.set(key, value),
        }
    }
    let is_known = |name: &str| pairs(family.settings).any(|(known, _)| known == name) || IMPLIED.contains(&name);
    let is_off = |value: &Value| [json!(0), json!(0.0), json!(false)].contains(value);
    if let Some((name, value)) =
        own.entries.iter().find(|(name, x)| !is_known(name) && !name.starts_with("rope.scal") && !is_off(x))
    {
        return Err(own.error(format_args!("{}.{name} is {value:.40}, which is not supported", family.name)));
    }
    let table = file.shape("token_embd.weight").ok_or_else(|| own.error("it has no tensor token_embd.weight"))?;
    config.set("vocab_size", table.first().copied());
    config.set("tie_word_embeddings", file.shape("output.weight").is_none());
    pairs(family.flags).for_each(|(tensor, key)| config.set(key, file.shape(tensor).is_some()));
    config.set("rope_scaling", rope_scaling(file, &own, &config)?);
    // With no count of key heads, there are as many as of the others, whatever the class would assume.
    config.entries.retain(|key, value| !value.is_null() || key == "num_key_value_heads");
    for role in ["bos", "eos"] {
        config.set(&format!("{role}_token_id"), file.metadata.get::<i32>(&format!("tokenizer.ggml.{role}_token_id"))?);
    }
    config.set("dtype", "float32");
    Ok(config)
}

fn rope_scaling(file: &Gguf, own: &Config, config: &Config) -> Result<Value> {
    let kind = own.get::<String>("rope.scaling.type")?.unwrap_or("linear".into());
    let factor =
        own.get::<f64>("rope.scaling.factor")?.or(own.get("rope.scale_linear")?).filter(|&x| x != 0.0 && x != 1.0);
    if let Some(factor) = factor.filter(|_| kind != "none") {
        let original = own.entries.get("rope.scaling.original_context_length");
        return Ok(json!({ "rope_type": kind, "factor": factor, "original_max_position_embeddings": original }));
    }
    if file.shape(ROPE_FACTORS).is_none() {
        return Ok(Value::Null);
    }
    // The file keeps only the result of Llama 3's rule, so its usual settings are tried against that.
    let factors = file.values(ROPE_FACTORS)?;
    let largest = f64::from(factors.iter().fold(1.0_f32, |largest, &factor| largest.max(factor)));
    let plain = Rotary::frequencies(2 * factors.len(), config.get("rope_theta")?.unwrap_or(10_000.0));
    let gives_them = |&context: &usize| {
        let own = plain.iter().map(|&x| x / Rotary::llama3_scaled(x, largest, [1.0, 4.0], context));
        own.zip(&factors).all(|(own, &given)| (own / f64::from(given) - 1.0).abs() < 1e-4)
    };
    Ok(match (0..20).map(|power| 1 << power).find(gives_them) {
        Some(context) => json!({
            "rope_type": "llama3", "factor": largest, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": context,
        }),
        None => {
            json!({ "rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1.0 })
        }
    })
}

/// Its `generation_config.json`.
pub fn generation(settings: &Config) -> Result<Config> {
    let (sampling, mut generation) =
        (section(settings, "general.sampling."), Config::from_entries(settings.path(), Map::new()));
    for (name, key) in pairs(SAMPLING) {
        sampling.entries.get(name).into_iter().for_each(|value| generation.set(key, value.clone()));
    }
    if generation.entries.keys().any(|key| key != "repetition_penalty") {
        generation.set("do_sample", true);
    }
    let mut stops = Vec::new();
    for role in ["eos", "eot", "eom"] {
        let token = settings.get::<i32>(&format!("tokenizer.ggml.{role}_token_id"))?;
        stops.extend(token.filter(|token| !stops.contains(token)));
    }
    generation.set("eos_token_id", stops);
    Ok(generation)
}

/// Its weights, as `transformers` names and orders them.
pub fn weights(file: &Gguf) -> Result<Weights> {
    let (family, config, mut weights) = (family(file)?, config(file)?, Weights::of_gguf(file)?);
    for name in Vec::from_iter(weights.shapes().map(|(name, _)| name.to_owned())) {
        if let Some(heads) = family.interleaved_heads(&name, &config)? {
            weights.reorder(&name, |row, rows| families::interleaved(row, rows / heads))?;
        }
        if family.is_transposed(&name) {
            weights.transpose(&name);
        }
    }
    weights.renamed(|name| (name != ROPE_FACTORS).then(|| family.name_in_transformers(name).unwrap_or(name.to_owned())))
}
