//! A call of attention, checked and brought to four axes, as each of its forms takes it.

use super::AttentionOptions;
use crate::error::ensure;
use crate::layout::{Shape, broadcast_shapes, count};
use crate::tensor::random::{STEPS, next_key};
use crate::{DType, Error, Result, Tensor};

/// Up to this many queries can be a step of decoding, whose plan must not depend on how full the cache is.
pub const FEW_QUERIES: usize = 16;

#[derive(Clone)]
pub struct Problem {
    /// `[batch, heads, queries, width]`.
    pub queries: Tensor,
    /// `[batch, key heads, keys, width]`. Each key head serves a run of heads.
    pub keys: Tensor,
    /// `[batch, key heads, keys, out]`.
    pub values: Tensor,
    /// This and `visible` have four axes, and broadcast to `[batch, heads, queries, keys]`.
    pub bias: Option<Tensor>,
    pub visible: Option<Tensor>,
    /// `[batch or 1, 1, 1, 1]`.
    pub lengths: Option<Tensor>,
    /// How many keys a query sees, back from its own place. Causal attention has one that is as long as the keys.
    pub window: Option<usize>,
    pub filled: Option<usize>,
    pub scale: f64,
    pub dropout: Option<Dropout>,
}

/// A weight is kept if the low bits of `hash(key's place, the query's random bits)` reach the threshold.
#[derive(Clone, Copy)]
pub struct Dropout {
    pub key: u64,
    pub threshold: i32,
    /// What a kept weight is multiplied by.
    pub gain: f64,
}

#[derive(Clone, Copy)]
pub struct Sizes {
    pub batch: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub width: usize,
    pub out: usize,
}

/// A result, `[batch, heads, queries, out]`, and what its gradient needs. A weight is `exp(score - top - log_total)`.
/// The two are f32 `[batch, heads, queries, 1]`, and are kept apart since a huge bias would swallow the second.
pub struct Attended {
    pub result: Tensor,
    pub top: Tensor,
    pub log_total: Tensor,
}

impl Sizes {
    /// The heads that share a key head.
    pub fn group(&self) -> usize {
        self.heads / self.key_heads.max(1)
    }
}

impl Problem {
    /// The problem, and the shape that the caller expects of its result.
    pub fn new(given: [&Tensor; 3], options: &AttentionOptions) -> Result<(Self, Shape)> {
        let [queries, keys, values] = given;
        ensure!(given.iter().all(|x| x.rank() >= 2), "all three need rank 2 or more");
        let asked = queries.size(-2)?;
        let held = keys.size(-2)?;
        let width = queries.size(-1)?;
        ensure!(width == keys.size(-1)?, "the queries and keys differ in width");
        ensure!(held == values.size(-2)?, "the keys and values differ in length");
        check_numbers(options, asked, held)?;

        let axes = Axes::of(given)?;
        let dtype = given.iter().fold(DType::Bool, |dtype, x| dtype.promote(x.dtype())).or_float();
        let whole = |x: &Tensor, heads: usize| {
            let x = axes.merge(&x.cast(dtype)?)?;
            x.broadcast_to([count(axes.batch()), heads, x.shape()[2], x.shape()[3]])
        };
        let scores = [&axes.leading[..], &[asked, held]].concat();
        let per_score = |x: &Tensor, fits: bool, rule: &str| {
            let fits = fits && broadcast_shapes(x.shape(), &scores).as_deref() == Some(&scores);
            ensure!(fits, "{rule} and broadcast to {scores:?}");
            axes.merge(x)
        };
        let bias = options.bias.as_ref();
        let mask = options.visible.as_ref();
        let problem = Self {
            queries: whole(queries, axes.heads)?,
            keys: whole(keys, axes.key_heads)?,
            values: whole(values, axes.key_heads)?,
            bias: bias.map(|x| per_score(x, x.dtype().is_float(), "the bias must be float")).transpose()?,
            visible: mask.map(|x| per_score(x, x.dtype() == DType::Bool, "the mask must be bool")).transpose()?,
            lengths: options.key_lengths.as_ref().map(|x| lengths(x, axes.batch(), held)).transpose()?,
            window: options.window.or(options.causal.then_some(held)).map(|window| window.min(held)),
            filled: options.filled,
            scale: options.scale.unwrap_or((width.max(1) as f64).sqrt().recip()),
            dropout: (options.dropout > 0.0).then(|| Dropout {
                key: next_key(queries.device()),
                threshold: (options.dropout * f64::from(STEPS)).round() as i32,
                gain: if options.dropout < 1.0 { (1.0 - options.dropout).recip() } else { 0.0 },
            }),
        };
        Ok((problem, axes.leading.iter().copied().chain([asked, values.size(-1)?]).collect()))
    }

    pub fn sizes(&self) -> Sizes {
        let asking = self.queries.shape();
        let held = self.values.shape();
        let batch = asking[0];
        let heads = asking[1];
        let queries = asking[2];
        let width = asking[3];
        Sizes { batch, heads, key_heads: held[1], queries, keys: held[2], width, out: held[3] }
    }

    pub fn is_empty(&self) -> bool {
        [&self.queries, &self.keys, &self.values].iter().any(|x| x.is_empty())
    }

    /// How many keys count, if a plan may depend on that.
    pub fn known_keys(&self) -> Option<usize> {
        let Sizes { queries, keys, .. } = self.sizes();
        self.filled.map_or(Some(keys), |filled| (queries > FEW_QUERIES).then_some(filled))
    }

    /// How many scores the window leaves, taking a cache of unknown length to be full.
    pub fn scores(&self) -> f64 {
        let Sizes { batch, heads, queries, keys, .. } = self.sizes();
        let keys = self.known_keys().unwrap_or(keys);
        // What the first `rows` of a causal square see.
        let seen = |rows: usize, window: usize| {
            let window = window.min(rows) as f64;
            let rows = rows as f64;
            window * (rows - (window - 1.0) / 2.0)
        };
        let causal = self.window.map(|window| seen(keys, window) - seen(keys.saturating_sub(queries), window));
        (batch * heads) as f64 * causal.unwrap_or(queries as f64 * keys as f64)
    }

    /// The tensors that get a gradient: the queries, keys and values, and the bias if it needs one.
    pub fn inputs(&self) -> Vec<&Tensor> {
        let learnt = self.bias.as_ref().filter(|bias| bias.requires_grad());
        [&self.queries, &self.keys, &self.values].into_iter().chain(learnt).collect()
    }

    /// The same problem of other [`inputs`](Self::inputs).
    pub fn with_inputs(&self, inputs: &[Tensor]) -> Self {
        let queries = inputs[0].clone();
        let keys = inputs[1].clone();
        let values = inputs[2].clone();
        Self { queries, keys, values, bias: inputs.get(3).or(self.bias.as_ref()).cloned(), ..self.clone() }
    }
}

fn check_numbers(options: &AttentionOptions, asked: usize, held: usize) -> Result<()> {
    let &AttentionOptions { causal, window, filled, scale, dropout, .. } = options;
    let filled = filled.unwrap_or(held);
    ensure!(filled <= held, "{filled} keys cannot be filled, of {held}");
    ensure!(window != Some(0), "the window must hold at least one key");
    ensure!(scale.is_none_or(|scale| (scale as f32).is_finite()), "the scale must be finite");
    ensure!((0.0..=1.0).contains(&dropout), "dropout {dropout} is not between 0 and 1");
    let blind = (causal || window.is_some()) && options.visible.is_none() && filled > 0 && asked > filled;
    ensure!(!blind, "with causal, the first of {asked} queries would see none of the {filled} keys");
    Ok(())
}

fn lengths(given: &Tensor, batch: &[usize], keys: usize) -> Result<Tensor> {
    let fits = given.dtype() == DType::I32 && broadcast_shapes(given.shape(), batch).as_deref() == Some(batch);
    ensure!(fits, "the lengths of the keys must be i32 and broadcast to {batch:?}");
    if let Some(known) = &given.view().node.host_copy {
        for length in (0..given.len()).map(|index| known[given.layout().position(index) as usize]) {
            ensure!((0..=keys as i32).contains(&length), "a length of {length} is not between 0 and the {keys} keys");
        }
    }
    given.broadcast_to(batch)?.reshaped(&[count(batch), 1, 1, 1])
}

/// The axes before the last two. Of two or more, the last is the heads.
struct Axes {
    leading: Shape,
    heads: usize,
    key_heads: usize,
}

impl Axes {
    fn of(given: [&Tensor; 3]) -> Result<Self> {
        let unfit =
            || Error::invalid("", "the batch axes do not broadcast, nor do the keys' heads divide the queries'");
        let [asking, keys, values] = given.map(|x| &x.shape()[..x.rank() - 2]);
        let mut held = broadcast_shapes(keys, values).ok_or_else(unfit)?;
        let key_heads = held.last().copied().unwrap_or(1);
        let has_heads = asking.len().max(held.len()) >= 2;
        if let (true, Some(&heads), Some(shared)) = (has_heads, asking.last(), held.last_mut())
            && heads > 0
            && heads.is_multiple_of(key_heads)
        {
            *shared = heads;
        }
        let leading = broadcast_shapes(asking, &held).ok_or_else(unfit)?;
        let (heads, key_heads) = if has_heads { (leading[leading.len() - 1], key_heads) } else { (1, 1) };
        Ok(Self { leading, heads, key_heads })
    }

    fn batch(&self) -> &[usize] {
        &self.leading[..self.leading.len() - usize::from(self.leading.len() >= 2)]
    }

    /// `x` with four axes. Its batch is one axis: whole, or of size 1 if `x` is the same all along it.
    fn merge(&self, x: &Tensor) -> Result<Tensor> {
        let missing = std::iter::repeat_n(1, self.leading.len() + 2 - x.rank());
        let shape: Shape = missing.chain(x.shape().iter().copied()).collect();
        let (own, rest) = shape.split_at(self.batch().len());
        let batch = if count(own) == 1 { own } else { self.batch() };
        let heads = if rest.len() == 3 { rest[0] } else { 1 };
        let merged = [count(batch), heads, rest[rest.len() - 2], rest[rest.len() - 1]];
        x.reshaped(&shape)?.broadcast_to([batch, rest].concat())?.reshaped(&merged)
    }
}
