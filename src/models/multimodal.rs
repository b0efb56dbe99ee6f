//! The text part of a multimodal checkpoint.

use super::families::{FAMILIES, Family};
use crate::Result;
use crate::io::Config;

/// Keys of the outer config that apply to the text part too.
const INHERITED_KEYS: [&str; 6] =
    ["bos_token_id", "eos_token_id", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config"];

/// The config of the text part, or else `config` itself, and whether `peft` knows that part as `model.language_model`.
pub fn text_part(config: Config) -> Result<(Config, bool)> {
    let model_type: Option<String> = config.get("model_type")?;
    let is_its_part =
        |family: &&Family| family.multimodal.is_some_and(|whole| model_type.as_deref() == Some(whole.model_type));
    let candidates = Vec::from_iter(FAMILIES.iter().filter(is_its_part));
    let Some(usual) = candidates.first() else { return Ok((config, false)) };
    let mut text = config.section("text_config")?;
    for key in INHERITED_KEYS {
        if let Some(value) = config.get::<serde_json::Value>(key)? {
            text.set(key, value);
        }
    }
    // Where several families can be the text part, it says which.
    let named = text.get::<String>("model_type")?.filter(|_| candidates.len() > 1);
    text.set("model_type", named.unwrap_or(usual.model_type.into()));
    Ok((text, usual.multimodal.is_some_and(|whole| whole.is_loaded_whole)))
}

/// A tensor's name in the text part, unless it belongs to another part.
pub fn text_name(name: &str) -> Option<String> {
    let inner = name.strip_prefix("model.").unwrap_or(name);
    let mut other_parts = FAMILIES.iter().filter_map(|family| family.multimodal).flat_map(|whole| whole.other_parts);
    if other_parts.any(|part| inner.starts_with(part)) {
        return None;
    }
    Some(match inner.strip_prefix("language_model.") {
        Some(rest) if rest.starts_with("model.") || rest.starts_with("lm_head.") => rest.to_owned(),
        Some(rest) => format!("model.{rest}"),
        None => name.to_owned(),
    })
}
