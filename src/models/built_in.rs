//! Choosing a built-in decoder by the `model_type` of its `config.json`, and refusing what none of them can honour.

use serde_json::json;

use super::decoder::{Decoder, Start};
use super::families;
use super::supported::{supported_models, unsupported_model};
use crate::Result;
use crate::io::Config;

/// The [`Architecture`](super::Architecture) of every family that [`LanguageModel::load`](super::LanguageModel::load)
/// reads.
pub fn built_in_decoder(config: &Config, start: Start) -> Result<Box<dyn Decoder>> {
    let model_type: String = config.need("model_type")?;
    if model_type.contains("moe") || has_experts(config)? {
        let cause =
            format!("this {model_type} is a mixture of experts, which is not supported; {}", supported_models());
        return Err(config.error(cause));
    }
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

fn has_experts(config: &Config) -> Result<bool> {
    let has_several = |key| config.get::<u64>(key).is_ok_and(|count| count > Some(1));
    let counts_experts = ["num_experts", "num_local_experts", "n_routed_experts"].into_iter().any(has_several);
    Ok(config.get("enable_moe_block")?.unwrap_or(counts_experts))
}

fn check_quantization(quantization: &Config) -> Result<()> {
    let text = |name: &str| quantization.entries.get(name).and_then(|value| value.as_str());
    let is_int8 = quantization.entries.get("load_in_8bit").is_some_and(|value| *value == true);
    let kind = if is_int8 { Some("int8") } else { text("bnb_4bit_quant_type") };
    if quantization.entries.is_empty() || kind == Some("nf4") {
        return Ok(());
    }
    let name = Vec::from_iter([text("quant_method"), kind].into_iter().flatten()).join(" ");
    Err(quantization.error(format!("quantization_config is set to {name:?}, and only bitsandbytes' nf4 is supported")))
}
