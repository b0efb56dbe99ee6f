//! Refusing a model that does not run.

use crate::Error;
use crate::io::Config;

pub const SUPPORTED: &str = "those that run are the language models gpt2, llama, mistral, smollm3, phi3, qwen2, qwen3, \
    qwen3_5, gemma3 and gemma4; the text encoders bert, distilbert, roberta and xlm-roberta; and for pictures vit, dinov2 \
    and timm's ResNets";

/// The error for a model that is not one of those that run as `wanted`.
pub fn refusal(config: &Config, wanted: &str) -> Error {
    let given = ["model_type", "architecture"].iter().find_map(|key| config.entries.get(*key));
    let given = given.map_or("not named".into(), ToString::to_string);
    config.error(format_args!("the architecture is {given}, which is not supported as {wanted}; {SUPPORTED}"))
}
