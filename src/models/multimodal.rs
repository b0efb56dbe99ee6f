//! The text part of a checkpoint that also sees or hears.

use serde_json::json;

use crate::Result;
use crate::io::Config;

/// Each `model_type` that has one, and whether `transformers` loads the whole of it as a causal language model.
const WHOLES: [(&str, bool); 4] = [("gemma3", true), ("gemma4", true), ("gemma4_unified", true), ("qwen3_5", false)];

/// How the names of the other parts begin, perhaps after `model.`. The last foretells several tokens at once.
const OTHER_PARTS: [&str; 8] = [
    "vision_tower.",
    "multi_modal_projector.",
    "embed_vision.",
    "vision_embedder.",
    "audio_tower.",
    "embed_audio.",
    "visual.",
    "mtp.",
];

/// The config of the text part, or else `config` itself, and whether `peft` knows that part as one within a whole.
pub fn text_part(config: Config) -> Result<(Config, bool)> {
    let given: Option<String> = config.get("model_type")?;
    let Some(&(name, is_nested)) = WHOLES.iter().find(|(name, _)| given.as_deref() == Some(name)) else {
        return Ok((config, false));
    };
    let mut text = config.section("text_config")?;
    for key in ["bos_token_id", "eos_token_id", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config"] {
        config
            .entries
            .get(key)
            .filter(|value| !value.is_null())
            .into_iter()
            .for_each(|value| text.set(key, value.clone()));
    }
    text.set("model_type", json!(format!("{name}_text")));
    Ok((text, is_nested))
}

/// A tensor's name in the text part, unless it belongs to another.
pub fn text_name(name: &str) -> Option<String> {
    let inner = name.strip_prefix("model.").unwrap_or(name);
    match inner.strip_prefix("language_model.") {
        _ if OTHER_PARTS.iter().any(|part| inner.starts_with(part)) => None,
        Some(rest) if rest.starts_with("model.") || rest.starts_with("lm_head.") => Some(rest.to_owned()),
        Some(rest) => Some(format!("model.{rest}")),
        None => Some(name.to_owned()),
    }
}
