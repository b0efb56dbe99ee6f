//! The keys and values of the tokens that a model has read.

use super::Gpt2;
use crate::autograd::Rollback;
use crate::{AttentionOptions, Error, Result, Tensor, eval};

/// What [`Gpt2::next_logits`] remembers of earlier tokens.
///
/// It has its full size from the start and is written in place. So every step of one token has the same shapes, and
/// replays one plan.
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
    /// Keys and values for each layer, `[batch, heads, capacity, width / heads]`.
    layers: Vec<[Tensor; 2]>,
    len: usize,
}

impl Gpt2Cache {
    /// An empty cache for `batch` sequences of up to `capacity` tokens, or the model's context length if that is less.
    pub fn new(model: &Gpt2, batch: usize, capacity: usize) -> Result<Self> {
        let zeros = Tensor::zeros([], &model.device)?.cast(model.dtype)?.broadcast_to(shape(model, batch, capacity))?;
        Ok(Self { layers: vec![[zeros.clone(), zeros]; model.config.n_layer], len: 0 })
    }

    /// How many tokens of each sequence have been read.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token has been read.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets every token, and keeps the memory.
    pub fn clear(&mut self) {
        self.len = 0;
    }

    pub(super) fn capacity(&self) -> usize {
        self.layers[0][0].shape()[2]
    }

    pub(super) fn check_room(&self, tokens: &Tensor, model: &Gpt2) -> Result<()> {
        let ([batch, time], keys, capacity) = (tokens.dims()?, &self.layers[0][0], self.capacity());
        let fits = self.layers.len() == model.config.n_layer && keys.shape() == shape(model, batch, capacity);
        let message = if !fits || keys.dtype() != model.dtype || *keys.device() != model.device {
            format!("the cache was not made for this model and a batch of {batch}")
        } else if self.len + time > capacity {
            format!("{} tokens are past the cache's capacity, {capacity}", self.len + time)
        } else {
            return Ok(());
        };
        Err(Error::invalid("Gpt2::next_logits", message))
    }

    /// Stores a layer's new keys and values, and attends to all that it has.
    pub(super) fn attend(&mut self, layer: usize, queries: &Tensor, keys: &Tensor, values: &Tensor) -> Result<Tensor> {
        let (capacity, time) = (self.capacity(), queries.size(2)?);
        let [all_keys, all_values] = &mut self.layers[layer];
        *all_keys = all_keys.slice_update(2, self.len, keys)?;
        *all_values = all_values.slice_update(2, self.len, values)?;
        if self.len == 0 {
            return queries.attention(keys, values, AttentionOptions::new().causal(true));
        }
        let places = |count: usize| Tensor::arange(0, count as i32, 1, queries.device());
        let visible = places(capacity)?.le(places(time)?.unsqueeze(1)? + self.len as i32)?;
        queries.attention(all_keys, all_values, AttentionOptions::new().visible(&visible))
    }

    /// Starts the work that `read` records for some more tokens. After an error the cache is as it was.
    pub(super) fn extend(&mut self, tokens: usize, read: impl FnOnce(&mut Self) -> Result<Tensor>) -> Result<Tensor> {
        let earlier: Vec<Rollback> = self.tensors().cloned().map(Rollback::new).collect();
        let outcome = read(self).and_then(|result| eval(self.tensors().chain([&result])).map(|()| result));
        match outcome {
            Ok(_) => self.len += tokens,
            Err(_) => self.restore(earlier.into_iter().map(Rollback::value).collect()),
        }
        outcome
    }

    /// An earlier value is gone if its replacement has been computed, which is harmless past `len`, or covers all of it.
    fn restore(&mut self, earlier: Vec<Option<Tensor>>) {
        for (tensor, earlier) in self.layers.iter_mut().flatten().zip(earlier) {
            match earlier {
                Some(value) => *tensor = value,
                None if self.len == 0 => *tensor = tensor.zeros_like(),
                None => {}
            }
        }
    }

    fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.layers.iter().flatten()
    }
}

fn shape(Gpt2 { config, .. }: &Gpt2, batch: usize, capacity: usize) -> [usize; 4] {
    [batch, config.n_head, capacity.min(config.n_positions), config.n_embd / config.n_head]
}
