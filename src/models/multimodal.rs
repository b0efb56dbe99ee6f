//! The text part of a multimodal checkpoint.

use super::families::FAMILIES;
use crate::Result;
use crate::io::Config;

/// Keys of the outer config that apply to the text part too.
const INHERITED_KEYS: [&str; 6] =
    ["bos_token_id", "eos_token_id", "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config"];

/// The config of the text part, or else `config` itself, and whether `peft` knows that part as `model.language_model`.
pub fn text_part(config: Config) -> Result<(Config, bool)> {
    let model_type: Option<String> = config.get("model_type")?;
    for family in FAMILIES {
        let Some(whole) = family.multimodal.filter(|whole| model_type.as_deref() == Some(whole.model_type)) else {
            continue;
        };
        let mut text = config.section("text_config")?;
        for key in INHERITED_KEYS {
            if let Some(value) = config.get::<serde_json::Value>(key)? {
                text.set(key, value);
            }
        }
        text.set("model_type", family.model_type);
        return Ok((text, whole.is_loaded_whole));
    }
    Ok((config, false))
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
