//! Choosing a built-in decoder by the `model_type` of its `config.json`, and refusing what none of them can honour.

use serde_json::json;

use super::decoder::{Decoder, Start};
use super::families;
use super::supported::unsupported_model;
use crate::Result;
use crate::io::Config;

/// The [`Architecture`](super::Architecture) of every family that [`LanguageModel::load`](super::LanguageModel::load)
/// reads.
pub fn built_in_decoder(config: &Config, start: Start) -> Result<Box<dyn Decoder>> {
    let model_type: String = config.need("model_type")?;
    let family = families::find(&model_type);
    let family = family.ok_or_else(|| unsupported_model(config, "a language model that writes text"))?;
    // Others, such as `LlamaForSequenceClassification`, have another head.
    let is_other_task = |name: &&String| name.contains("For") && !name.ends_with("ForCausalLM");
    let architectures: Vec<String> = config.get("architectures")?.unwrap_or_default();
    if let Some(name) = architectures.iter().find(is_other_task) {
        return Err(config.error(format_args!("the architecture is {name}, which does not write text")));
    }
    check_quantization(&config.section("quantization_config")?)?;
    config.only("pruned_heads", &[json!({})])?;
    config.only("is_causal", &[json!(true)])?;
    config.only("add_cross_attention", &[json!(false)])?;
    (family.build)(config, start)
}

fn check_quantization(quantization: &Config) -> Result<()> {
    let text = |name: &str| quantization.entries.get(name).and_then(|value| value.as_str());
    let is_int8 = quantization.entries.get("load_in_8bit").is_some_and(|value| *value == true);
    let kind = if is_int8 { Some("int8") } else { text("bnb_4bit_quant_type") };
    if quantization.entries.is_empty() || kind == Some("nf4") || text("quant_method") == Some("mxfp4") {
        return Ok(());
    }
    let name = Vec::from_iter([text("quant_method"), kind].into_iter().flatten()).join(" ");
    Err(quantization.error(format!(
        "quantization_config is set to {name:?}, and only bitsandbytes' nf4 and gpt-oss's mxfp4 are supported"
    )))
}
