//! What an architecture has to give, to share the KV cache, sampling, the loader, LoRA and the trainer.

use std::fmt::Debug;

use super::{Blocks, LayerByLayer};
use crate::io::Config;
use crate::nn::{Embedding, GroupedLinear, Linear, Module};
use crate::{DType, Device, Result, Tensor, f16};

/// A causal language model, up to its LM head. A [`LanguageModel`](super::LanguageModel) runs it.
/// Its parameters have the names that its files give them.
pub trait Decoder: Module + Debug {
    /// Its sizes, and its first and last layers.
    fn outline(&self) -> Outline<'_>;

    /// From tokens, `[batch, time]`, to the hidden states that the LM head reads, `[batch, time, width]`.
    fn features(&self, tokens: &Tensor, blocks: Blocks) -> Result<Tensor>;

    /// How far it can take several examples as one row. If it can, [`features`](Self::features) follows the
    /// [positions](Blocks::positions) and the [tree](Blocks::tree), and gives only the tokens that are
    /// [scored](Blocks::scored). It can then also decode sequences of different lengths together.
    fn packing(&self) -> Packing {
        Packing::None
    }

    /// The pass of [`features`](Self::features), a layer at a time. With it, micro-batches share a streamed layer's upload.
    fn layer_by_layer(&self, _tokens: &Tensor, _blocks: &Blocks) -> Result<Option<LayerByLayer<'_>>> {
        Ok(None)
    }

    /// What is done to the LM head's logits, such as soft-capping.
    fn finish_logits(&self, logits: Tensor) -> Result<Tensor> {
        Ok(logits)
    }

    /// The length past which LongRoPE changes every position's factors, so that the KV cache must be filled again.
    fn longrope_threshold(&self) -> Option<usize> {
        None
    }

    /// Whether a layer keeps a [state](crate::nn::KvCache::state) in place of keys and values, as linear attention does.
    fn is_recurrent(&self) -> bool {
        false
    }

    /// Whether its activations may outgrow f16, so that other programs must not be told to run it in that.
    fn outgrows_f16(&self) -> bool {
        false
    }

    /// Whether a parameter stays in floats and on the device though it is a matrix, as a router does.
    fn is_never_quantized(&self, _name: &str) -> bool {
        false
    }

    /// Whether a parameter is a table too large to load, whose rows are read from its file as they are looked up.
    fn stays_in_its_file(&self, _name: &str) -> bool {
        false
    }

    /// The vectors of integers in its safetensors files, which follow from its config. Loading checks them, and saving writes them.
    fn constants(&self) -> Vec<(String, Vec<i64>)> {
        Vec::new()
    }

    /// Whether a tensor of its files has no use in it.
    fn ignores(&self, _name: &str) -> bool {
        false
    }
}

/// What a [`Decoder`] can read in one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// One example. A batch is padded.
    None,
    /// Examples one after another.
    Sequences,
    /// Examples with each shared prefix once.
    Trees,
}

/// Builds a decoder from its `config.json`.
pub type Architecture = fn(&Config, Start) -> Result<Box<dyn Decoder>>;

/// What the shared code needs to know of a [`Decoder`].
#[derive(Clone, Copy, Debug)]
pub struct Outline<'a> {
    /// The family, as people write it.
    pub name: &'static str,
    /// Its class in `transformers`.
    pub class: &'static str,
    /// The number of blocks.
    pub layers: usize,
    /// The attention heads in each.
    pub heads: usize,
    /// Its context length.
    pub context: usize,
    /// The EOS token, if `config.json` does not have the key.
    pub usual_end: Option<i32>,
    /// The token embedding.
    pub embedding: &'a Embedding,
    /// The LM head, or `None` if that is tied to the embedding.
    pub head: Option<&'a Linear>,
}

/// How a model's weights are initialised: at random, or as zeros that take no time or memory until they are loaded.
#[derive(Clone, Copy, Debug)]
pub struct Start<'a> {
    random: bool,
    pub(super) dtype: DType,
    /// Where the model lives.
    pub device: &'a Device,
}

impl<'a> Start<'a> {
    /// The usual standard deviation of new weights.
    pub const SPREAD: f64 = 0.02;

    /// For weights that are trained from scratch.
    pub fn random(dtype: DType, device: &'a Device) -> Self {
        Self { random: true, dtype, device }
    }

    /// For weights that a file will fill.
    pub fn unloaded(dtype: DType, device: &'a Device) -> Self {
        Self { random: false, dtype, device }
    }

    /// For weights that are f32 whatever the model's are.
    #[must_use]
    pub fn in_f32(self) -> Self {
        Self { dtype: DType::F32, ..self }
    }

    /// A matrix whose random values have the standard deviation `spread`.
    pub fn matrix(&self, shape: [usize; 2], spread: f64) -> Result<Tensor> {
        if !self.random {
            return self.zeros(&shape);
        }
        let weights = Tensor::randn(shape, self.device)?.mul(spread)?.cast(self.dtype)?;
        weights.eval()?;
        Ok(weights)
    }

    /// Zeros of the weights' type.
    pub fn zeros(&self, shape: &[usize]) -> Result<Tensor> {
        match self.dtype {
            DType::F16 => Tensor::full(shape, f16::ZERO, self.device),
            _ => Tensor::zeros(shape, self.device),
        }
    }

    /// A linear layer.
    pub fn linear(&self, inputs: usize, outputs: usize, bias: bool) -> Result<Linear> {
        let bias = bias.then(|| self.zeros(&[outputs])).transpose()?;
        Linear::from_weights(&self.matrix([outputs, inputs], Self::SPREAD)?, bias.as_ref())
    }

    /// A stack of matrices, one for each expert.
    pub fn experts(&self, shape: [usize; 3]) -> Result<GroupedLinear> {
        if !self.random {
            return GroupedLinear::unloaded(shape, self.dtype, self.device);
        }
        GroupedLinear::from_weight(
            &self.matrix([shape[0].saturating_mul(shape[1]), shape[2]], Self::SPREAD)?.reshape(shape)?,
        )
    }

    /// A table of `count` vectors.
    pub fn embedding(&self, count: usize, width: usize) -> Result<Embedding> {
        if !self.random {
            return Embedding::unloaded(count, width, self.dtype, self.device);
        }
        Embedding::from_weight(&self.matrix([count, width], Self::SPREAD)?)
    }
}

/// The number of blocks under the key `name`, or else `default`. It is bounded, so that a wrong config cannot have
/// billions built.
pub fn layer_count(config: &Config, name: &str, default: usize) -> Result<usize> {
    const MOST: usize = 4096;
    match config.size_or(name, default)? {
        count @ ..=MOST => Ok(count),
        count => Err(config.error(format_args!("{name} is {count}, and at most {MOST} layers are supported"))),
    }
}
