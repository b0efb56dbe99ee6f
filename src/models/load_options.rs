//! The choices in loading a language model.

use super::built_in_decoder;
use super::decoder::Architecture;
use crate::nn::MemoryPlan;
use crate::{DType, Format};

/// How a model's large matrices are stored. One that is stored in a [`Format`] is frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Storage {
    /// As tensors, which can be trained.
    Tensors,
    /// As the file has them if they are quantised, or too large for one tensor. Others are tensors.
    Quantized,
    /// As the file has them, wherever that is smaller than a tensor. The values are the same.
    Compact,
    /// Quantised to this as they load, unless the file has them in fewer bits. The LM head gets no less than Q8_0.
    QuantizedTo(Format),
}

/// The settings of [`LanguageModel::load_with`](super::LanguageModel::load_with).
#[derive(Clone, Copy, Debug)]
pub struct LoadOptions {
    /// What builds the model from its config.
    pub architecture: Architecture,
    /// The type that the weights compute in, and that of the activations.
    pub dtype: DType,
    /// How the large matrices are stored.
    pub storage: Storage,
    /// The plan to [follow](super::LanguageModel::set_memory_plan). Its streamed layers never take VRAM, even as they load.
    pub memory_plan: MemoryPlan,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            architecture: built_in_decoder,
            dtype: DType::F32,
            storage: Storage::Quantized,
            memory_plan: MemoryPlan::default(),
        }
    }
}
