//! The arguments of an attention call, checked and reshaped to four axes, as every implementation takes them.

use super::{AttentionOptions, TokenTree};
use crate::error::ensure;
use crate::layout::{Shape, broadcast_shapes, count};
use crate::tensor::random::{UNIFORM_LEVELS, next_key};
use crate::{DType, Error, KeepDims, Result, Tensor};

/// Up to this many queries can be a step of decoding, whose plan must not depend on how full the KV cache is.
pub const FEW_QUERIES: usize = 16;

#[derive(Clone)]
pub struct Problem {
    /// `[batch, heads, queries, width]`.
    pub queries: Tensor,
    /// `[batch, KV heads, keys, width]`. In grouped-query attention, each KV head serves a group of query heads.
    pub keys: Tensor,
    /// `[batch, KV heads, keys, out]`.
    pub values: Tensor,
    /// This and `visible` have four axes, and broadcast to `[batch, heads, queries, keys]`.
    pub bias: Option<Tensor>,
    pub visible: Option<Tensor>,
    /// `[batch or 1, 1, 1, 1]`.
    pub lengths: Option<Tensor>,
    /// The sliding window: how many keys a query sees, back from its own position. Plain causal attention has a window
    /// as long as the keys.
    pub window: Option<usize>,
    /// With one, there is a `window`, and it is measured in depths.
    pub tree: Option<TokenTree>,
    /// How many of a KV cache's keys are in use.
    pub filled: Option<usize>,
    /// f32 `[1, heads, 1, 1]`.
    pub sinks: Option<Tensor>,
    pub scale: f64,
    pub softcap: Option<f64>,
    pub dropout: Option<Dropout>,
}

/// A weight is kept if the low bits of `hash(key's position, the query's random bits)` reach the threshold.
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
    pub kv_heads: usize,
    pub queries: usize,
    pub keys: usize,
    /// The head dimension of the queries and keys.
    pub width: usize,
    /// The head dimension of the values.
    pub out: usize,
}

/// A result, `[batch, heads, queries, out]`, and the softmax statistics that its gradient needs: a weight is `exp(score
/// - row_max - log_total)`. Both are f32 `[batch, heads, queries, 1]`. They are not summed into one log-sum-exp, since
/// a huge bias would swamp `log_total`.
pub struct Attended {
    pub result: Tensor,
    pub row_max: Tensor,
    pub log_total: Tensor,
}

impl Attended {
    /// A sink is one more key, whose value is zero. So it adds to the softmax's denominator, and the gradients need no more.
    pub fn with_sinks(self, sinks: Option<&Tensor>) -> Result<Self> {
        let Some(sinks) = sinks else { return Ok(self) };
        let lead = self.sink_log_weights(sinks)?;
        let kept = lead.neg()?.sigmoid()?;
        Ok(Self {
            result: self.result.mul(kept)?.cast(self.result.dtype())?,
            log_total: self.log_total.add(lead.softplus()?)?,
            row_max: self.row_max,
        })
    }

    /// The gradient of the `sinks` that it already has.
    pub fn sink_gradient(&self, sinks: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let expected = dy.cast(DType::F32)?.mul(&self.result)?.sum(KeepDims(-1))?;
        self.sink_log_weights(sinks)?.exp()?.mul(expected)?.sum(KeepDims([0, 2]))?.neg()
    }

    fn sink_log_weights(&self, sinks: &Tensor) -> Result<Tensor> {
        sinks.sub(&self.row_max)?.sub(&self.log_total)
    }
}

impl Sizes {
    /// How many query heads share a KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads.max(1)
    }
}

impl Problem {
    /// The problem, and the shape that the caller expects of its result.
    pub fn new(given: [&Tensor; 3], options: &AttentionOptions) -> Result<(Self, Shape)> {
        let [queries, keys, values] = given;
        ensure!(given.iter().all(|x| x.rank() >= 2), "all three need rank 2 or more");
        let query_len = queries.size(-2)?;
        let key_len = keys.size(-2)?;
        let width = queries.size(-1)?;
        ensure!(width == keys.size(-1)?, "the queries and keys differ in width");
        ensure!(key_len == values.size(-2)?, "the keys and values differ in length");
        check_numbers(options, query_len, key_len)?;

        let axes = Axes::of(given)?;
        let dtype = given.iter().fold(DType::Bool, |dtype, x| dtype.promote(x.dtype())).or_float();
        let whole = |x: &Tensor, heads: usize| {
            let x = axes.merge(&x.cast(dtype)?)?;
            x.broadcast_to([count(axes.batch()), heads, x.shape()[2], x.shape()[3]])
        };
        let scores = [&axes.leading[..], &[query_len, key_len]].concat();
        let per_score = |x: &Tensor, fits: bool, rule: &str| {
            let fits = fits && broadcast_shapes(x.shape(), &scores).as_deref() == Some(&scores);
            ensure!(fits, "{rule} and broadcast to {scores:?}");
            axes.merge(x)
        };
        let bias = options.bias.as_ref();
        let mask = options.visible.as_ref();
        let is_causal = options.causal || options.tree.is_some();
        let problem = Self {
            queries: whole(queries, axes.heads)?,
            keys: whole(keys, axes.kv_heads)?,
            values: whole(values, axes.kv_heads)?,
            bias: bias.map(|x| per_score(x, x.dtype().is_float(), "the bias must be float")).transpose()?,
            visible: mask.map(|x| per_score(x, x.dtype() == DType::Bool, "the mask must be bool")).transpose()?,
            lengths: options.key_lengths.as_ref().map(|x| lengths(x, axes.batch(), key_len)).transpose()?,
            window: options.window.or(is_causal.then_some(key_len)).map(|window| window.min(key_len)),
            tree: options.tree.clone(),
            filled: options.filled,
            sinks: options.sinks.as_ref().map(|x| sinks(x, axes.heads)).transpose()?,
            softcap: options.softcap,
            scale: options.scale.unwrap_or((width.max(1) as f64).sqrt().recip()),
            dropout: (options.dropout > 0.0).then(|| Dropout {
                key: next_key(queries.device()),
                threshold: (options.dropout * f64::from(UNIFORM_LEVELS)).round() as i32,
                gain: if options.dropout < 1.0 { (1.0 - options.dropout).recip() } else { 0.0 },
            }),
        };
        Ok((problem, axes.leading.iter().copied().chain([query_len, values.size(-1)?]).collect()))
    }

    pub fn sizes(&self) -> Sizes {
        let q = self.queries.shape();
        let v = self.values.shape();
        Sizes { batch: q[0], heads: q[1], queries: q[2], width: q[3], kv_heads: v[1], keys: v[2], out: v[3] }
    }

    pub fn is_empty(&self) -> bool {
        [&self.queries, &self.keys, &self.values].iter().any(|x| x.is_empty())
    }

    /// How many keys are in use, or `None` in a decoding step, whose plan must not depend on that.
    pub fn known_keys(&self) -> Option<usize> {
        let Sizes { queries, keys, .. } = self.sizes();
        self.filled.map_or(Some(keys), |filled| (queries > FEW_QUERIES).then_some(filled))
    }

    /// The window in places of the row. A tree's ancestors may be any number of places back.
    pub fn window_in_places(&self) -> Option<usize> {
        if self.tree.is_some() { Some(self.sizes().keys) } else { self.window }
    }

    /// How many scores the window leaves, taking a KV cache of unknown length to be full. A tree may hide some of them.
    pub fn scores(&self) -> f64 {
        let Sizes { batch, heads, queries, keys, .. } = self.sizes();
        let keys = self.known_keys().unwrap_or(keys);
        // How many scores the first `rows` rows of a square causal mask leave.
        let seen = |rows: usize, window: usize| {
            let window = window.min(rows) as f64;
            let rows = rows as f64;
            window * (rows - (window - 1.0) / 2.0)
        };
        let causal = self.window.map(|window| seen(keys, window) - seen(keys.saturating_sub(queries), window));
        (batch * heads) as f64 * causal.unwrap_or(queries as f64 * keys as f64)
    }

    /// The tensors that get a gradient: the queries, keys and values, the bias if it needs one, and any sinks.
    pub fn inputs(&self) -> Vec<&Tensor> {
        let trainable_bias = self.bias.as_ref().filter(|bias| bias.requires_grad());
        [&self.queries, &self.keys, &self.values].into_iter().chain(trainable_bias).chain(&self.sinks).collect()
    }

    /// The same problem with other [`inputs`](Self::inputs).
    pub fn with_inputs(&self, inputs: &[Tensor]) -> Self {
        let queries = inputs[0].clone();
        let keys = inputs[1].clone();
        let values = inputs[2].clone();
        let (bias, sinks) = inputs[3..].split_at(inputs.len() - 3 - usize::from(self.sinks.is_some()));
        Self {
            queries,
            keys,
            values,
            bias: bias.first().or(self.bias.as_ref()).cloned(),
            sinks: sinks.first().cloned(),
            ..self.clone()
        }
    }
}

fn check_numbers(options: &AttentionOptions, query_len: usize, key_len: usize) -> Result<()> {
    let &AttentionOptions { causal, window, filled, scale, softcap, dropout, .. } = options;
    let filled = filled.unwrap_or(key_len);
    ensure!(filled <= key_len, "{filled} keys cannot be filled, of {key_len}");
    if let Some(len) = options.tree.as_ref().map(TokenTree::len) {
        ensure!([query_len, key_len] == [len; 2], "the tree has {len} tokens, and so must the queries and the keys");
        ensure!(options.filled.is_none(), "a tree cannot go with a KV cache");
    }
    ensure!(window != Some(0), "the window must hold at least one key");
    ensure!(scale.is_none_or(|scale| (scale as f32).is_finite()), "the scale must be finite");
    ensure!(softcap.is_none_or(|cap| cap > 0.0 && (cap as f32).is_finite()), "the soft cap must be finite and above 0");
    ensure!((0.0..=1.0).contains(&dropout), "dropout {dropout} is not between 0 and 1");
    let masks_a_whole_row =
        (causal || window.is_some()) && options.visible.is_none() && filled > 0 && query_len > filled;
    ensure!(!masks_a_whole_row, "with causal, the first of {query_len} queries would see none of the {filled} keys");
    Ok(())
}

fn sinks(given: &Tensor, heads: usize) -> Result<Tensor> {
    ensure!(
        given.dtype().is_float() && given.shape() == [heads],
        "the sinks must be floats, one for each of the {heads} heads"
    );
    given.cast(DType::F32)?.reshaped(&[1, heads, 1, 1])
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
    kv_heads: usize,
}

impl Axes {
    fn of(given: [&Tensor; 3]) -> Result<Self> {
        let unfit =
            || Error::invalid("", "the batch axes do not broadcast, nor do the keys' heads divide the queries'");
        let [query_axes, keys, values] = given.map(|x| &x.shape()[..x.rank() - 2]);
        let mut kv_axes = broadcast_shapes(keys, values).ok_or_else(unfit)?;
        let kv_heads = kv_axes.last().copied().unwrap_or(1);
        let has_heads = query_axes.len().max(kv_axes.len()) >= 2;
        if let (true, Some(&heads), Some(shared)) = (has_heads, query_axes.last(), kv_axes.last_mut())
            && heads > 0
            && heads.is_multiple_of(kv_heads)
        {
            *shared = heads;
        }
        let leading = broadcast_shapes(query_axes, &kv_axes).ok_or_else(unfit)?;
        let (heads, kv_heads) = if has_heads { (leading[leading.len() - 1], kv_heads) } else { (1, 1) };
        Ok(Self { leading, heads, kv_heads })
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
