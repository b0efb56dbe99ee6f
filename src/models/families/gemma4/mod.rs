//! Gemma 4: Gemma 3 with wider global heads, a norm on the values, and in the small models per-layer embeddings and
//! layers that share a KV cache. One has routed experts too.

mod config;
mod gguf;
mod mixture;
mod model;

use super::descriptor::{Family, Multimodal};
use config::Variant;

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    build: |config, start| model::build(config, Variant::Standard, start),
    multimodal: Some(Multimodal {
        model_type: "gemma4",
        other_parts: &["vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."],
        is_loaded_whole: true,
    }),
    gguf: gguf::FAMILY,
};

/// The variant with no vision or audio tower, and no per-layer embeddings.
pub const UNIFIED: Family = Family {
    model_type: "gemma4_unified_text",
    build: |config, start| model::build(config, Variant::Unified, start),
    multimodal: Some(Multimodal {
        model_type: "gemma4_unified",
        other_parts: &["vision_embedder.", "embed_vision.", "embed_audio."],
        is_loaded_whole: true,
    }),
    gguf: gguf::UNIFIED,
};
