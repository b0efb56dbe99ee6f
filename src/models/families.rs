//! The decoders that are built in, by the `model_type` of their `config.json`.

use serde_json::json;

use super::decoder::{Architecture, Decoder, Start};
use super::supported::{SUPPORTED, refusal};
use super::{gpt2, llama};
use crate::Result;
use crate::io::Config;

/// The [`Architecture`] of every family that [`LanguageModel::load`](super::LanguageModel::load) reads.
pub fn built_in_decoder(config: &Config, start: Start) -> Result<Box<dyn Decoder>> {
    let given: String = config.need("model_type")?;
    let has_experts = ["num_experts", "num_local_experts", "n_routed_experts"]
        .iter()
        .any(|key| config.get::<u64>(key).is_ok_and(|count| count > Some(1)));
    if given.contains("moe") || config.get("enable_moe_block")?.unwrap_or(has_experts) {
        return Err(
            config.error(format_args!("this {given} is a mixture of experts, which is not supported; {SUPPORTED}"))
        );
    }
    let build: Architecture = match &*given {
        "gpt2" => gpt2::build,
        _ if llama::families::FAMILIES.iter().any(|family| family.model_type == given) => llama::build,
        _ => return Err(refusal(config, "a language model that writes text")),
    };
    // Others, such as `LlamaForSequenceClassification`, have another head.
    let is_other_task = |name: &&String| name.contains("For") && !name.ends_with("ForCausalLM");
    if let Some(name) = config.get::<Vec<String>>("architectures")?.unwrap_or_default().iter().find(is_other_task) {
        return Err(config.error(format_args!("the architecture is {name}, which does not write text")));
    }
    let quantization = config.section("quantization_config")?;
    let setting = |name: &str| quantization.entries.get(name).cloned().unwrap_or_default();
    let is_nf4 = setting("bnb_4bit_quant_type") == "nf4" && setting("load_in_8bit") != true;
    if !quantization.entries.is_empty() && !is_nf4 {
        let (method, kind) = (
            setting("quant_method"),
            if setting("load_in_8bit") == true { json!("int8") } else { setting("bnb_4bit_quant_type") },
        );
        let name = [method, kind].iter().filter_map(|name| name.as_str()).collect::<Vec<_>>().join(" ");
        return Err(config
            .error(format_args!("quantization_config is set to {name:?}, and only bitsandbytes' nf4 is supported")));
    }
    config.only("pruned_heads", &[json!({})])?;
    config.only("is_causal", &[json!(true)])?;
    config.only("add_cross_attention", &[json!(false)])?;
    build(config, start)
}
