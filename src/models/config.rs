//! What every architecture's `config.json` has in common.
//!
//! A key that changes a model's arithmetic is honoured or refused by name, never ignored.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Json;
use crate::DType;

/// The value of a key, unless it is absent or null.
pub fn setting<T: DeserializeOwned>(config: &Json, name: &str) -> Result<Option<T>, String> {
    let read =
        |value| Option::deserialize(value).map_err(|error| format!("{name} is {value}, which is wrong: {error}"));
    config.get(name).map_or(Ok(None), read)
}

/// Refuses a key that is neither absent, null nor one of `supported`.
pub fn only(config: &Json, name: &str, supported: &[Value]) -> Result<(), String> {
    match config.get(name) {
        Some(value) if !value.is_null() && !supported.contains(value) => match supported.first() {
            Some(first) => Err(format!("{name} is {value}, and only {first} is supported")),
            None => Err(format!("{name} is set, which is not supported")),
        },
        _ => Ok(()),
    }
}

/// The `model_type`, if it is one of `supported` and no key that applies to all architectures is in the way.
pub fn architecture<'a>(config: &Json, supported: &[&'a str]) -> Result<&'a str, String> {
    let Some(given) = config.get("model_type") else {
        return Err("this names no architecture: model_type is missing".into());
    };
    let Some(kind) = supported.iter().find(|kind| given == *kind) else {
        return Err(format!("the architecture is {given}, which is not one of: {}", supported.join(", ")));
    };
    // Others, such as `LlamaForSequenceClassification`, have another head.
    let is_other_task = |name: &&String| name.contains("For") && !name.ends_with("ForCausalLM");
    if let Some(name) = setting::<Vec<String>>(config, "architectures")?.unwrap_or_default().iter().find(is_other_task)
    {
        return Err(format!("the architecture is {name}, which does not write text"));
    }
    only(config, "quantization_config", &[])?;
    only(config, "pruned_heads", &[json!({})])?;
    only(config, "is_causal", &[json!(true)])?;
    only(config, "add_cross_attention", &[json!(false)])?;
    Ok(kind)
}

/// `eos_token_id`, which is one token or a list.
pub fn stop_tokens(config: &Json) -> Result<Option<Vec<i32>>, String> {
    match config.get("eos_token_id") {
        Some(Value::Array(_)) => setting(config, "eos_token_id"),
        _ => Ok(setting(config, "eos_token_id")?.map(|token| vec![token])),
    }
}

/// The text of a config for weights of `dtype`.
pub fn to_text(mut config: Json, dtype: DType) -> String {
    for name in ["dtype", "torch_dtype"] {
        if let Some(entry) = config.get_mut(name) {
            *entry = json!(if dtype == DType::F16 { "float16" } else { "float32" });
        }
    }
    format!("{:#}", Value::Object(config))
}
