//! The families of language model that are built in. Each has one file, with its typed config and its [`Family`], and
//! one entry in [`FAMILIES`]. They use only what this crate exports.

mod descriptor;
mod gemma2;
mod gemma3;
mod gemma4;
pub mod gguf;
mod gpt2;
mod gpt_oss;
mod granite;
mod llama;
mod ministral3;
mod mistral;
mod parts;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen4;
mod smollm3;

pub use descriptor::Family;

/// Where two share a GGUF architecture, a file of it is read as the first.
pub const FAMILIES: &[Family] = &[
    gpt2::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    ministral3::FAMILY,
    smollm3::FAMILY,
    granite::FAMILY,
    granite::MIXTURE,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_5::FAMILY,
    qwen3_5::MIXTURE,
    qwen4::FAMILY,
    qwen4::PREVIEW,
    gemma2::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED,
    gpt_oss::FAMILY,
];

pub fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_type == model_type)
}
