//! What a family needs to tell how llama.cpp stores it: its metadata, and its tensors' names and layouts.

mod layout;
mod names;
mod reader;
mod writer;

pub use layout::{Conversion, Layout, Order, TensorInfo};
pub use names::{TensorName, TensorNames};
pub use reader::MetadataReader;
pub use writer::MetadataWriter;

use crate::Result;
use crate::io::Config;
use crate::nn::Join;

/// The tensors of what each RoPE frequency is divided by. LongRoPE has one for short texts and one for long ones.
pub const ROPE_FACTORS: &str = "rope_freqs.weight";
pub const ROPE_SHORT_FACTORS: &str = "rope_factors_short.weight";
pub const ROPE_LONG_FACTORS: &str = "rope_factors_long.weight";

#[derive(Clone, Copy)]
pub struct GgufFamily {
    /// Its `general.architecture`.
    pub architecture: &'static str,
    /// From the file's metadata to a `config.json`, and back.
    pub read: fn(&mut MetadataReader) -> Result<()>,
    pub write: fn(&mut MetadataWriter) -> Result<()>,
    pub names: TensorNames,
    /// How the file holds a tensor, given the model's `config.json`.
    pub layout: fn(TensorInfo, &Config) -> Result<Layout>,
    /// Whether a file with this `config.json` was most likely made from the text part of a multimodal model.
    pub was_multimodal: fn(&Config) -> Result<bool>,
    /// The file's names for the layers whose LoRA adapters llama.cpp would ignore.
    pub ignores_lora_on: &'static [&'static str],
    /// How `transformers` joins the rows of each expert's gate and up projection, which a file may have apart.
    pub gate_and_up: Join,
    /// The names, in the file and in `transformers`, of a tensor that only the latter has in a block.
    pub moved_out_of_a_block: Option<NamesOf>,
    pub split: Option<SplitTensor>,
}

type NamesOf = fn(&Config) -> Result<[String; 2]>;

/// A matrix of each block whose rows the file has as two tensors, of which the second is no longer.
#[derive(Clone, Copy)]
pub struct SplitTensor {
    /// What [`TensorNames`] calls the two together.
    pub whole: &'static str,
    pub parts: [&'static str; 2],
    /// The rows of the first, given the model's `config.json`.
    pub first_rows: fn(&Config) -> Result<usize>,
}

impl GgufFamily {
    /// An architecture whose tensors have Llama's names, and the same layout as in `transformers`.
    pub const fn plain(architecture: &'static str, write: fn(&mut MetadataWriter) -> Result<()>) -> Self {
        Self {
            architecture,
            read: |reader| reader.llama(),
            write,
            names: TensorNames::LLAMA,
            layout: |_, _| Ok(Layout::default()),
            was_multimodal: |_| Ok(false),
            ignores_lora_on: &[],
            gate_and_up: Join::Concatenated(1),
            moved_out_of_a_block: None,
            split: None,
        }
    }

    /// The name in `transformers` of a tensor of the file.
    pub fn name_in_transformers(&self, name: &str, config: &Config) -> Result<Option<String>> {
        Ok(match self.moved_out_of_a_block.map(|names| names(config)).transpose()? {
            Some([in_gguf, in_transformers]) if in_gguf == name => Some(in_transformers),
            _ => self.names.in_transformers(name),
        })
    }

    pub fn name_in_gguf(&self, name: &str, config: &Config) -> Result<Option<String>> {
        Ok(match self.moved_out_of_a_block.map(|names| names(config)).transpose()? {
            Some([in_gguf, in_transformers]) if in_transformers == name => Some(in_gguf),
            _ => self.names.in_gguf(name),
        })
    }
}

/// Whether a key or a tensor is one of those that some files hold for images and audio.
pub fn is_of_another_modality(name: &str) -> bool {
    ["vision.", "audio.", "mm.", "v.", "a."].iter().any(|start| name.starts_with(start))
}
