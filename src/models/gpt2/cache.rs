//! A cache that is bound to one model and one size of batch.

use super::Gpt2;
use crate::models::decoder::Decoder;
use crate::nn::KvCache;
use crate::{DType, Device, Error, Result, Tensor};

/// What [`Gpt2::next_logits`] remembers of earlier tokens: a [`KvCache`] for one model and one size of batch.
///
/// ```
/// # use tilegrad::{Device, Tensor, models::{Gpt2, Gpt2Cache, Gpt2Config}};
/// # let device = Device::cpu();
/// let model = Gpt2::new(&Gpt2Config::tiny(), &device)?;
/// let mut cache = Gpt2Cache::new(&model, 1, 16)?;
/// let logits = model.next_logits(&Tensor::new([[104, 105]], &device)?, &mut cache)?;
/// assert_eq!((logits.shape(), cache.len()), (&[1, 256][..], 2));
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct Gpt2Cache {
    cache: KvCache,
    made_for: ([usize; 4], DType, Device),
}

impl Gpt2Cache {
    /// An empty cache for `batch` sequences of up to `capacity` tokens, or the model's context length if that is less.
    pub fn new(model: &Gpt2, batch: usize, capacity: usize) -> Result<Self> {
        Ok(Self { cache: KvCache::new(capacity.min(model.config.n_positions)), made_for: model.signature(batch) })
    }

    /// How many tokens of each sequence have been read.
    pub fn len(&self) -> usize {
        self.cache.len()
    }

    /// Whether no token has been read.
    pub fn is_empty(&self) -> bool {
        self.cache.is_empty()
    }

    /// Forgets every token, and keeps the memory.
    pub fn clear(&mut self) {
        self.cache.clear();
    }
}

impl Gpt2 {
    /// Reads `tokens`, `[batch, time]`, after those that `cache` has seen, and gives the logits of the token to
    /// follow, `[batch, vocabulary]`. It records no gradient. If memory runs out, fewer tokens can follow.
    pub fn next_logits(&self, tokens: &Tensor, cache: &mut Gpt2Cache) -> Result<Tensor> {
        if let [batch, _] = *tokens.shape()
            && cache.made_for != self.signature(batch)
        {
            let message = format!("the cache was not made for this model and a batch of {batch}");
            return Err(Error::invalid("Gpt2::next_logits", message));
        }
        <dyn Decoder>::next_logits(self, tokens, self.style(), &mut cache.cache)
    }

    fn signature(&self, batch: usize) -> ([usize; 4], DType, Device) {
        ([batch, self.config.n_layer, self.config.n_head, self.config.n_embd], self.dtype, <dyn Decoder>::device(self))
    }
}
