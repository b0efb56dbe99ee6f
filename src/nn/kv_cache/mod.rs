//! The KV cache: the keys and values of the tokens that a model has read.

mod rows;

use std::collections::BTreeMap;

use crate::autograd::Transaction;
use crate::error::ensure;
use crate::tensor::call::op;
use crate::tensor::fast::append::appended;
use crate::tensor::grouped::decoding;
use crate::{AttentionOptions, Error, Param, Result, Tensor, eval, no_grad};
use rows::Rows;

/// The tokens that a cache has room for at first.
const INITIAL_SLOTS: usize = 256;
const MAX_LAYERS: usize = 1 << 16;

/// What a model's attention layers remember of earlier tokens.
///
/// A layer's part is written in place, and doubles in length when it is full. Between those times every step of one
/// token has the same shapes, and replays one plan.
///
/// ```
/// # use tilegrad::{AttentionOptions, Device, Tensor, nn::KvCache};
/// # let device = Device::cpu();
/// let mut cache = KvCache::new(16);
/// for time in [3, 1] {
///     let x = Tensor::randn([1, 2, time, 8], &device)?;
///     let mixed = cache.extend(time, |cache| cache.attend(0, &x, &x, &x, AttentionOptions::new()))?;
/// }
/// assert_eq!(cache.len(), 4);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    /// Keys and values for each layer, `[…, room, width]`. Packed ones are both in the first.
    layers: Vec<[Option<Param>; 2]>,
    /// What each recurrent layer has made of all `len` tokens.
    states: BTreeMap<usize, Vec<Tensor>>,
    mark: Mark,
    /// The writes of the pass that is running.
    writes: Transaction,
    capacity: usize,
    len: usize,
    /// Set if each sequence has a length of its own.
    rows: Option<Rows>,
}

/// A length to go back to, and the recurrent states as they were then.
#[derive(Debug, Default)]
struct Mark {
    len: usize,
    states: BTreeMap<usize, Vec<Tensor>>,
}

impl KvCache {
    /// An empty cache for sequences of up to `capacity` tokens.
    pub fn new(capacity: usize) -> Self {
        Self {
            layers: Vec::new(),
            states: BTreeMap::new(),
            mark: Mark::default(),
            writes: Transaction::default(),
            capacity,
            len: 0,
            rows: None,
        }
    }

    /// How many tokens of each sequence have been read, which is the position of the next. If the
    /// [rows differ](Self::of_rows), it is the longest one's.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token has been read.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The most tokens that it can hold.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Lets it hold at least `capacity` tokens. It takes the memory only as it fills.
    pub fn raise_capacity(&mut self, capacity: usize) {
        self.capacity = self.capacity.max(capacity);
    }

    /// Forgets every token, and keeps the memory.
    pub fn clear(&mut self) {
        self.truncate(0);
    }

    /// Forgets all but the first `len` tokens. A [`state`](Self::state) cannot forget some alone, so then it goes back to
    /// the [`mark`](Self::mark), or to the start.
    pub fn truncate(&mut self, len: usize) {
        if len < self.mark.len {
            self.mark = Mark::default();
        }
        if len < self.len && self.has_states() {
            self.len = self.mark.len;
            self.states = self.mark.states.clone();
        }
        self.len = self.len.min(len);
        if let Some(rows) = &mut self.rows {
            rows.truncate(self.len);
        }
    }

    /// Keeps the recurrent layers' states as they are now, to go back to.
    pub fn mark(&mut self) {
        self.mark = Mark { len: self.len, states: self.states.clone() };
    }

    /// Whether a recurrent layer has kept anything.
    pub fn has_states(&self) -> bool {
        !self.states.is_empty()
    }

    /// What a recurrent layer has kept of the earlier tokens, if there are any.
    pub fn state(&self, layer: usize) -> Option<&[Tensor]> {
        self.states.get(&layer).map(Vec::as_slice)
    }

    /// Replaces a recurrent layer's [`state`](Self::state), during a pass.
    pub fn set_state(&mut self, layer: usize, state: Vec<Tensor>) {
        self.states.insert(layer, state);
    }

    /// Runs `pass`, in which each layer calls [`attend`](Self::attend) for `count` more tokens, and starts its work.
    /// It records no gradient, and experts that are [kept on the host](Param::keep_on_host) run on the CPU. After an error the
    /// cache is as it was.
    pub fn extend(&mut self, count: usize, pass: impl FnOnce(&mut Self) -> Result<Tensor>) -> Result<Tensor> {
        self.extend_and_read(count, |cache| {
            let result = pass(cache)?;
            eval(cache.tensors().iter().chain([&result]))?;
            Ok(result)
        })
    }

    /// [`extend`](Self::extend), for a `pass` that ends by reading its result, so that one submit does it all.
    pub fn extend_and_read<R>(&mut self, count: usize, pass: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        if count > self.capacity - self.len {
            let message = format!("{} tokens are past the cache's capacity, {}", self.len + count, self.capacity);
            return Err(Error::invalid("KvCache", message));
        }
        if let Some(rows) = &mut self.rows {
            rows.begin_pass(count)?;
        }
        let states = self.states.clone();
        // A state that the result does not read would otherwise keep the pass's activations.
        let outcome = no_grad(|| decoding(|| pass(self)))
            .and_then(|result| eval(self.states.values().flatten()).map(|()| result));
        if outcome.is_err() {
            self.states = states;
        }
        let mut writes = std::mem::take(&mut self.writes);
        match outcome {
            Ok(_) => {
                self.len += count;
                self.rows.iter_mut().for_each(Rows::advance);
            }
            Err(_) if self.len == 0 => self.layers.clear(),
            // A write that has already run stays, which is harmless past `len`.
            Err(_) => writes.undo(),
        }
        outcome
    }

    /// Stores the new `keys` and `values` of a layer, and attends causally to all that it has. All three tensors are
    /// `[batch, heads, time, width]`, and the queries may have more heads. Layers are numbered from 0.
    #[track_caller]
    pub fn attend(
        &mut self,
        layer: usize,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        op("KvCache::attend", &[queries, keys, values], || {
            let all = [self.store(layer, 0, keys)?, self.store(layer, 1, values)?];
            self.attend_to(queries, all, keys.size(-2)?, options)
        })
    }

    /// [`attend`](Self::attend) for the heads of the keys and then of the values in one tensor, which one dispatch stores.
    #[track_caller]
    pub fn attend_packed(
        &mut self,
        layer: usize,
        queries: &Tensor,
        packed: &Tensor,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        op("KvCache::attend", &[queries, packed], || {
            let all = self.store(layer, 0, packed)?.chunk(1)?;
            self.attend_to(queries, all, packed.size(-2)?, options)
        })
    }

    /// Attends to what an earlier `layer` has stored in this pass and before, for a shared KV layer.
    #[track_caller]
    pub fn attend_again(&self, layer: usize, queries: &Tensor, options: AttentionOptions) -> Result<Tensor> {
        op("KvCache::attend", &[queries], || {
            let Some([Some(keys), Some(values)]) = self.layers.get(layer) else {
                return Err(Error::invalid("", format!("layer {layer} has stored no keys and values")));
            };
            self.attend_to(queries, [keys.value(), values.value()], queries.size(-2)?, options)
        })
    }

    /// Stores `new`, `[batch, heads, time, width]`, for a layer that reads earlier tokens in a way of its own. It gives all that the
    /// layer has. That is as long as the keys that [`attend`](Self::attend) has, and what lies past the tokens means nothing.
    #[track_caller]
    pub fn append(&mut self, layer: usize, new: &Tensor) -> Result<Tensor> {
        op("KvCache::append", &[new], || self.store(layer, 0, new))
    }

    /// The memory that one sequence of so many `tokens` takes, going by what it holds now.
    pub fn bytes_for(&self, tokens: usize) -> u64 {
        let row_bytes = |x: &Tensor| x.shape()[1..].iter().product::<usize>() as u64 * x.dtype().bytes();
        let parts = self.layers.iter().flatten().flatten().map(Param::value);
        let per_token: u64 = parts.map(|part| row_bytes(&part) / part.shape()[2] as u64).sum();
        per_token.saturating_mul(tokens as u64) + self.states.values().flatten().map(row_bytes).sum::<u64>()
    }

    fn tensors(&self) -> Vec<Tensor> {
        let parts = self.layers.iter().flatten().flatten().map(Param::value);
        parts.chain(self.states.values().flatten().cloned()).collect()
    }

    /// Attention to all that a layer has, of which the last `count` are new.
    fn attend_to(
        &self,
        queries: &Tensor,
        [keys, values]: [Tensor; 2],
        count: usize,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        let mut options = options.causal(true).filled(self.len + count);
        if let Some(rows) = &self.rows {
            options = rows.masking(options, self.len + count, keys.size(-2)?)?;
        }
        queries.attention(&keys, &values, options)
    }

    fn store(&mut self, layer: usize, part: usize, new: &Tensor) -> Result<Tensor> {
        let cell = self.cell(layer, part, new, self.len + new.size(-2)?)?;
        let updated = match self.row_lengths() {
            Some(positions) => appended(&cell.value(), new, &positions)?,
            None => cell.value().slice_update(2, self.len, new)?,
        };
        self.writes.set(&cell, &updated);
        Ok(updated)
    }

    /// A layer's keys or values, with room for `len` tokens such as the `new` ones.
    fn cell(&mut self, layer: usize, part: usize, new: &Tensor, len: usize) -> Result<Param> {
        let [batch, heads, _, width] = new.dims()?;
        if self.len == 0 && (self.layers.len()..MAX_LAYERS).contains(&layer) {
            self.layers.resize(layer + 1, [None, None]);
        }
        ensure!(layer < self.layers.len(), "the cache has not seen layer {layer}; it has {}", self.layers.len());
        let held = &mut self.layers[layer][part];
        let fits = |old: &Tensor| {
            let is_alike = matches!(*old.shape(), [rows, own_heads, _, own_width] if [rows, own_heads, own_width] == [batch, heads, width]);
            is_alike && old.dtype() == new.dtype() && old.device() == new.device()
        };
        let old = held.clone().filter(|cell| fits(&cell.value()));
        ensure!(old.is_some() || self.len == 0, "the cache was not made for this model and a batch of {batch}");
        Ok(match old {
            Some(cell) if cell.shape()[2] >= len => cell,
            old => {
                let room = len.next_power_of_two().max(INITIAL_SLOTS).min(self.capacity);
                let empty =
                    Tensor::constant(0.0, new.dtype(), &[], new.device()).broadcast_to([batch, heads, room, width])?;
                let start = old.map_or_else(|| Ok(empty.clone()), |old| empty.slice_update(2, 0, &old.value()))?;
                held.insert(Param::buffer(&start)).clone()
            }
        })
    }
}
