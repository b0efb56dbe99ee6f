//! A model's config as the settings of a GGUF file. What llama.cpp could not be told is an error.

use serde_json::{Map, Value, json};

use crate::Result;
use crate::io::Config;
use crate::models::gguf::families::Family;
use crate::models::gguf::implied::{FACTORS, UNTURNED, gemma3_query_scalar};
use crate::models::gpt2;
use crate::models::llama::config::{FULL, LayerSettings, SLIDING, Settings};
use crate::models::llama::positions::Positions;

pub struct Written {
    /// With every value that the family's table names.
    pub config: Config,
    /// The settings of the positions, without the family's name.
    pub scaling: Map<String, Value>,
    /// Their tensors.
    pub factors: Vec<(&'static str, Vec<f64>)>,
    /// What the queries' norms are multiplied by, where llama.cpp scales the scores otherwise.
    pub query_gain: f64,
}

pub fn written(family: &Family, given: &Config) -> Result<Written> {
    if family.name == "gpt2" {
        return Ok(Written {
            config: gpt2::settings(given)?,
            scaling: Map::new(),
            factors: Vec::new(),
            query_gain: 1.0,
        });
    }
    let settings = Settings::read(given)?;
    let (mut config, layers) = (settings.config.clone(), &settings.layers);
    let cannot = |what: &str| Err(given.error(format_args!("llama.cpp cannot run a {} with {what}", family.name)));
    let first = |kind: &str| layers.iter().find(|layer| layer.kind == kind).unwrap_or(&layers[0]);
    let positions_of = |layer: &LayerSettings| settings.positions.get(layer.positions.unwrap_or(0));
    let Some(positions) = positions_of(first(FULL)) else { return cannot("no rotary positions") };
    let every = layers.iter().position(|layer| layer.kind == FULL).unwrap_or(layers.len()) + 1;
    let names = |key: &str| family.settings().iter().any(|(_, own)| *own == key);
    let is_periodic =
        layers.iter().zip(1_usize..).all(|(layer, number)| (layer.kind == FULL) == number.is_multiple_of(every));
    if !is_periodic && (names("sliding_window_pattern") || names("full_attention_interval")) {
        return cannot("layer_types that follow no pattern");
    }
    if settings.has_gelu != family.name.starts_with("gemma") {
        return cannot("another activation than the usual one");
    }
    if let Some(bias) =
        ["attention_bias", "mlp_bias"].into_iter().find(|key| settings.has(key) && family.name != "llama")
    {
        return cannot(bias);
    }
    if settings.has("skips_rope")
        && layers.iter().zip(1..).any(|(layer, number)| layer.positions.is_none() != (number % 4 == 0))
    {
        return cannot("other no_rope_layers than every fourth");
    }
    let (window, pairs) = (layers.iter().find_map(|layer| layer.window), positions.factors.len());
    let each = |size: fn(&LayerSettings) -> usize| Vec::from_iter(layers.iter().map(size));
    let unsaid_window =
        window.filter(|&window| window < settings.context && !names("sliding_window") && !names("_window"));
    if let Some(window) = unsaid_window {
        log::warn!(
            "a {} in GGUF has no sliding window, so its context is that of the window: {window} tokens",
            family.name
        );
    }
    let values = json!({
        "max_position_embeddings": unsaid_window.unwrap_or(settings.context),
        "num_key_value_heads": layers[0].key_heads, "head_dim": first(SLIDING).head_width, "global_head_dim": first(FULL).head_width,
        "rope_theta": positions.theta, "rope_local_base_freq": positions_of(first(SLIDING)).map(|local| local.theta),
        "sliding_window_pattern": every, "full_attention_interval": every, "original_max_position_embeddings": positions.original,
        "num_kv_shared_layers": layers.iter().filter(|layer| layer.lender.is_some()).count(),
        "hidden_size_per_layer_input": config.get::<usize>("hidden_size_per_layer_input")?.unwrap_or(0),
        "final_logit_softcapping": config.get::<f64>("final_logit_softcapping")?,
        "_rotary_width": 2 * pairs, "_window": window.unwrap_or(0), "_sections": [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0],
        "_inner": each(|layer| layer.inner), "_key_heads": each(|layer| layer.key_heads),
        "_is_sliding": Vec::from_iter(layers.iter().map(|layer| layer.kind == SLIDING)),
        "_values_width": config.optional_size("linear_num_value_heads")?.zip(config.optional_size("linear_value_head_dim")?).map(|(a, b)| a * b),
    });
    config.entries.extend(values.as_object().cloned().unwrap_or_default());
    let query_gain = match family.name {
        "gemma3" => (gemma3_query_scalar(&config)? as f64 / config.need::<f64>("query_pre_attn_scalar")?).sqrt(),
        _ => 1.0,
    };
    let has_other_local = names("rope_local_base_freq")
        && first(SLIDING).kind == SLIDING
        && positions_of(first(SLIDING)).is_some_and(|local| local.kind != "default");
    let Some((scaling, factors)) = scaling(family.name, positions, &settings.config).filter(|_| !has_other_local)
    else {
        return cannot("these rotary positions");
    };
    Ok(Written { config, scaling: scaling.as_object().cloned().unwrap_or_default(), factors, query_gain })
}

type Factors = Vec<(&'static str, Vec<f64>)>;

fn scaling(family: &str, positions: &Positions, config: &Config) -> Option<(Value, Factors)> {
    let Positions { kind, factors, long_factors, original, gain, .. } = positions;
    let value = |key: &str| {
        ["rope_scaling", "rope_parameters"].iter().find_map(|section| config.entries.get(*section)?.get(key))
    };
    let given = |key: &str| value(key)?.as_f64();
    Some(match (family, &**kind) {
        ("gemma4", "default" | "proportional") => {
            (json!({}), vec![(FACTORS[0], factors.iter().map(|x| x.min(UNTURNED)).collect())])
        }
        (_, "default") => (json!({}), Vec::new()),
        (_, "linear") => (json!({ "type": "linear", "factor": factors[0] }), Vec::new()),
        (_, "yarn") if value("truncate") != Some(&json!(false)) => {
            let is_usual = given("beta_fast").unwrap_or(32.0) == 32.0 && given("beta_slow").unwrap_or(1.0) == 1.0;
            let factor = given("factor").filter(|factor| is_usual && (1.0 + 0.1 * factor.ln() - gain).abs() < 1e-6)?;
            (json!({ "type": "yarn", "factor": factor, "original_context_length": original }), Vec::new())
        }
        ("phi3", "longrope") => (
            json!({ "attn_factor": gain }),
            vec![(FACTORS[1], factors.clone()), (FACTORS[2], long_factors.clone().unwrap_or(factors.clone()))],
        ),
        ("llama", "llama3" | "longrope") if long_factors.is_none() && *gain == 1.0 => {
            (json!({}), vec![(FACTORS[0], factors.clone())])
        }
        _ => return None,
    })
}
