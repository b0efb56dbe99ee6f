//! Qwen4: Qwen3.5's mixture, with hyper-connections in place of its norms, embeddings of hashed n-grams, and attention
//! over the tokens that an indexer picks.

mod config;
mod gguf;
mod hyper_connection;
mod indexer;
mod model;
mod ngram_hash;
mod per_layer_embedding;

use super::descriptor::{Family, Multimodal};

pub const FAMILY: Family = Family {
    model_type: "qwen4_moe_text",
    build: |config, start| model::build(config, "Qwen4MoeForCausalLM", start),
    multimodal: Some(Multimodal { model_type: "qwen4_moe", other_parts: OTHER_PARTS, is_loaded_whole: false }),
    gguf: gguf::FAMILY,
};

/// The same architecture, under the name that its preview had.
pub const PREVIEW: Family = Family {
    model_type: "qwen4_exp_text",
    build: |config, start| model::build(config, "Qwen4ExpForCausalLM", start),
    multimodal: Some(Multimodal { model_type: "qwen4_exp", other_parts: OTHER_PARTS, is_loaded_whole: false }),
    gguf: gguf::FAMILY,
};

const OTHER_PARTS: &[&str] = &["visual.", "mtp."];
