//! All that the loader and the exporter know of a family.

use super::gguf::GgufFamily;
use crate::models::Architecture;

#[derive(Clone, Copy)]
pub struct Family {
    /// As in `config.json`.
    pub model_type: &'static str,
    pub build: Architecture,
    pub multimodal: Option<Multimodal>,
    pub gguf: GgufFamily,
}

/// A model that also takes images or audio, and has one of the family as its text part.
#[derive(Clone, Copy)]
pub struct Multimodal {
    pub model_type: &'static str,
    /// How the names of its other parts' tensors begin, perhaps after `model.`.
    pub other_parts: &'static [&'static str],
    /// Whether `AutoModelForCausalLM` loads the whole of it, so that `peft` knows the text part as `model.language_model`.
    pub is_loaded_whole: bool,
}
