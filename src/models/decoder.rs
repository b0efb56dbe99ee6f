//! What an architecture has to give, to share the cache, the sampling loop, the loader, adapters and the trainer.

use std::fmt::Debug;

use crate::io::Config;
use crate::nn::{Embedding, KvCache, Linear, Module};
use crate::{DType, Device, Result, Tensor, checkpoint, checkpoint_on_host, f16};

/// A causal language model, without its output layer's arithmetic. A [`LanguageModel`](super::LanguageModel) runs it.
/// Its parameters have the names that its files give them.
pub trait Decoder: Module + Debug {
    /// Its sizes, and its first and last layers.
    fn outline(&self) -> Outline<'_>;

    /// From tokens, `[batch, time]`, to what the output layer reads, `[batch, time, width]`.
    fn features(&self, tokens: &Tensor, blocks: Blocks) -> Result<Tensor>;

    /// What is done to the output layer's result, such as capping it.
    fn finish_logits(&self, logits: Tensor) -> Result<Tensor> {
        Ok(logits)
    }

    /// The length past which a text has other positions from its start, so that what the cache holds is read again.
    fn longest_short_text(&self) -> Option<usize> {
        None
    }

    /// Whether its activations may outgrow f16, so that other programs must not be told to run it in that.
    fn outgrows_f16(&self) -> bool {
        false
    }

    /// Whether a tensor of its files has no use in it.
    fn ignores(&self, _name: &str) -> bool {
        false
    }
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
    /// The most tokens that it can read.
    pub context: usize,
    /// The token that ends a text, if `config.json` does not have the key.
    pub usual_end: Option<i32>,
    /// The table of tokens.
    pub embedding: &'a Embedding,
    /// `None` if the output layer shares the embedding's weight.
    pub head: Option<&'a Linear>,
}

/// How a training step saves memory. None of it changes the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thrift {
    /// Each block's activations are worked out again in the backward pass.
    pub recompute: bool,
    /// So too, and each block's input waits for that in the host's memory.
    pub offload: bool,
    /// Each block is a plan of its own: see [`Tensor::staged`]. Streamed weights need it.
    pub staged: bool,
    /// The most bytes of logits that [`LanguageModel::loss`](super::LanguageModel::loss) makes at once.
    pub logit_bytes: usize,
}

impl Default for Thrift {
    fn default() -> Self {
        Self { recompute: false, offload: false, staged: false, logit_bytes: 120 << 20 }
    }
}

/// Runs a decoder's blocks in one forward pass: with the cache if there is one, or else so that they can be recomputed.
#[derive(Debug)]
pub struct Blocks<'a> {
    /// The type of the activations.
    pub dtype: DType,
    pub(super) thrift: Thrift,
    pub(super) cache: Option<&'a mut KvCache>,
}

impl Blocks<'_> {
    /// The position of the first token.
    pub fn start(&self) -> usize {
        self.cache.as_ref().map_or(0, |cache| cache.len())
    }

    /// Whether the pass has a cache, and so no gradient.
    pub fn has_cache(&self) -> bool {
        self.cache.is_some()
    }

    /// Runs a block, which may be run again for its gradient.
    pub fn run(
        &mut self,
        x: &Tensor,
        block: impl Fn(&Tensor, Option<&mut KvCache>) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let y = match (self.cache.as_deref_mut(), self.thrift) {
            (Some(cache), _) => block(x, Some(cache)),
            (None, Thrift { offload: true, .. }) => checkpoint_on_host(&[x], move |x| block(&x[0], None)),
            (None, Thrift { recompute: true, .. }) => checkpoint(&[x], move |x| block(&x[0], None)),
            (None, _) => block(x, None),
        };
        if self.thrift.staged { y?.staged() } else { y }
    }
}

/// How the weights of a decoder start: at random, or as zeros that take no time or memory until they are loaded.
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

    /// A matrix whose random values have the deviation `spread`.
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
