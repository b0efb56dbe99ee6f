//! Gemma 4: Gemma 3 with wider global heads, a norm on the values, and in the small models per-layer embeddings and
//! layers that share a KV cache.

mod config;
mod gguf;
mod model;

use super::descriptor::{Family, Multimodal};

pub const FAMILY: Family = Family {
    model_type: "gemma4_text",
    build: model::build,
    multimodal: Some(Multimodal {
        model_type: "gemma4",
        other_parts: &["vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."],
        is_loaded_whole: true,
    }),
    gguf: gguf::FAMILY,
};

/// The variant with no towers for pictures and sound, and no per-layer embeddings.
pub const UNIFIED: Family = Family {
    model_type: config::UNIFIED_MODEL_TYPE,
    multimodal: Some(Multimodal {
        model_type: "gemma4_unified",
        other_parts: &["vision_embedder.", "embed_vision.", "embed_audio."],
        is_loaded_whole: true,
    }),
    ..FAMILY
};
