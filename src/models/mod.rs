//! Whole models, their files and their tokenizers. All of it is written on this crate's public API.

mod adapters;
mod answers;
mod bitsandbytes;
mod blocks;
mod built_in;
mod chat_templates;
mod continuation;
mod decoder;
mod embedder;
mod encoder;
mod end_tokens;
mod expert_files;
mod export;
mod families;
mod fingerprint;
mod fused;
mod generate;
mod generate_batch;
mod generation_config;
mod gguf;
mod hub;
mod labels;
mod language;
mod lm_head;
mod load;
mod load_options;
mod logit_bias;
mod longrope;
mod loss;
mod multimodal;
mod new_tokens;
mod packing;
mod resnet;
mod sampling;
mod session;
mod supported;
mod tokenization;
mod tokenizer;

pub use answers::{Answer, Answers, Prompt, alpaca_prompt};
pub use blocks::{Blocks, LayerByLayer};
pub use built_in::built_in_decoder;
pub use chat_templates::find_chat_templates;
pub use decoder::{Architecture, Decoder, Outline, Packing, Start, layer_count};
pub use embedder::{Embedder, Vectors};
pub use encoder::{Encoder, Outputs};
pub use export::{Quantization, save_gguf, save_gguf_adapters};
pub use generate::Generation;
pub use generate_batch::{BatchGeneration, Rollout};
pub use hub::{Progress, Repo};
pub use labels::{Labels, padded_len};
pub use language::LanguageModel;
pub use load_options::{LoadOptions, Storage};
pub use loss::Score;
pub use packing::{PackedBatch, Packer};
pub use resnet::{Interpolation, ResNet, ResNetConfig};
pub use sampling::Sampling;
pub use session::{Reply, ReplyOptions, Session};
pub use supported::unsupported_model;
pub use tokenization::Tokenization;
pub use tokenizer::{
    BatchOptions, Chat, ChatTemplates, Example, Message, NewToken, TextStream, TokenBatch, Tokenizer, without_reasoning,
};

pub use crate::nn::Weights;

/// The file of a language model's stop tokens and sampling.
pub const GENERATION_FILE: &str = "generation_config.json";
