//! Whole models, their files and their tokenizers. All of it is written on this crate's public API.

mod built_in;
mod decoder;
#[cfg(feature = "hub")]
mod dialogue;
#[cfg(feature = "hub")]
mod embedder;
mod encoder;
#[cfg(feature = "hub")]
mod export;
mod families;
mod generate;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod language;
mod load;
mod loss;
mod multimodal;
mod resnet;
mod sampling;
mod supported;
#[cfg(feature = "hub")]
mod tokenizer;

pub use built_in::built_in_decoder;
pub use decoder::{Architecture, Blocks, Decoder, Outline, Start, Thrift, layer_count};
#[cfg(feature = "hub")]
pub use dialogue::{Answer, Dialogue};
#[cfg(feature = "hub")]
pub use embedder::{Embedder, Vectors};
pub use encoder::{Encoder, Outputs};
#[cfg(feature = "hub")]
pub use export::{save_gguf, save_gguf_adapters};
pub use generate::Generation;
#[cfg(feature = "hub")]
pub use hub::{Progress, Repo};
pub use language::LanguageModel;
pub use load::{LoadOptions, Storage};
pub use loss::padded_len;
pub use resnet::{Interpolation, ResNet, ResNetConfig};
pub use sampling::Sampling;
pub use supported::unsupported_model;
#[cfg(feature = "hub")]
pub use tokenizer::{BatchOptions, Chat, Example, Message, TextStream, TokenBatch, Tokenizer};

pub use crate::nn::Weights;

const GENERATION_FILE: &str = "generation_config.json";
