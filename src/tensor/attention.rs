//! Scaled dot-product attention, one block of keys at a time with an online softmax.
//!
//! Only a block's scores exist at once, forward or backward, so memory is linear in the length. The products run
//! on the matmul kernels, with the scaling, masking and rescaling fused around them.

use super::call::op;
use super::tape::{Rule, no_grad};
use super::{KeepDims, Tensor};
use crate::error::ensure;
use crate::layout::{Layout, broadcast_shapes};
use crate::{DType, Error, Result};

/// The keys in a block, unless there are so few queries that a block of `MIN_BLOCK_SCORES` holds more.
const BLOCK_KEYS: usize = 128;
const MIN_BLOCK_SCORES: usize = 4096;

/// Which keys each query of [`Tensor::attention`] sees.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    causal: bool,
    visible: Option<Tensor>,
}

impl AttentionOptions {
    /// Every query sees every key.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the last query sees every key, and each earlier query one fewer.
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// A bool mask that broadcasts to `[…, queries, keys]`, true where a query may see a key. A query that sees none
    /// gives zeros. With a mask the whole matrix of scores is held.
    pub fn visible(self, mask: &Tensor) -> Self {
        Self { visible: Some(mask.clone()), ..self }
    }
}

/// A run of keys, and the queries that can see any of them.
pub struct Block {
    first_key: usize,
    keys: usize,
    first_query: usize,
    /// The last visible diagonal of the block's scores, if some are hidden.
    diagonal: Option<i32>,
}

impl Block {
    pub fn all(queries: usize, keys: usize, causal: bool) -> impl Iterator<Item = Self> {
        Self::sized(queries, keys, causal, BLOCK_KEYS.max(MIN_BLOCK_SCORES / queries.max(1)))
    }

    fn sized(queries: usize, keys: usize, causal: bool, size: usize) -> impl Iterator<Item = Self> {
        (0..keys).step_by(size).map(move |first_key| {
            // Query `i` sees the keys up to `i + lead`.
            let lead = keys as i64 - queries as i64;
            let first_query = if causal && first_key > 0 { (first_key as i64 - lead).max(0) } else { 0 };
            let (keys, diagonal) = (size.min(keys - first_key), first_query + lead - first_key as i64);
            let diagonal = (causal && diagonal < keys as i64 - 1).then_some(diagonal as i32);
            Self { first_key, keys, first_query: first_query as usize, diagonal }
        })
    }

    /// The block's rows of a tensor with one for each query.
    pub fn of_queries(&self, x: &Tensor) -> Tensor {
        let axis = x.rank() - 2;
        x.narrow(axis, self.first_query, x.shape()[axis] - self.first_query)
    }

    /// The block's rows of a tensor with one for each key.
    pub fn of_keys(&self, x: &Tensor) -> Tensor {
        x.narrow(x.rank() - 2, self.first_key, self.keys)
    }

    /// `x` with `rows` in place of the block's queries.
    pub fn put_queries(&self, x: &Tensor, rows: &Tensor) -> Result<Tensor> {
        let axis = x.rank() - 2;
        x.update(Layout::contiguous(x.shape()).slice(axis, self.first_query, rows.shape()[axis], 1), rows, false)
    }

    /// The scaled and masked scores, in f32.
    pub fn scores(&self, queries: &Tensor, keys: &Tensor) -> Result<Tensor> {
        let products = self.of_queries(queries).matmul_transposed(&self.of_keys(keys), false, true)?;
        let scores = products.cast(DType::F32)?.mul(scale(queries))?;
        match self.diagonal {
            Some(last) => scores.diagonals()?.le(last)?.where_cond(scores, f64::NEG_INFINITY),
            None => Ok(scores),
        }
    }
}

pub fn scale(queries: &Tensor) -> f64 {
    (queries.shape()[queries.rank() - 1].max(1) as f64).sqrt().recip()
}

/// Attention from the whole matrix of scores, in ops that can be differentiated to any order.
pub fn composed(queries: &Tensor, keys: &Tensor, values: &Tensor, causal: bool) -> Result<Tensor> {
    match Block::sized(queries.size(-2)?, keys.size(-2)?, causal, usize::MAX).next() {
        Some(whole) => whole.scores(queries, keys)?.softmax(-1)?.cast(values.dtype())?.matmul(values),
        None => queries.matmul_transposed(keys, false, true)?.matmul(values),
    }
}

/// Attention in which a query sees only the keys that `visible` allows.
fn masked(queries: &Tensor, keys: &Tensor, values: &Tensor, visible: &Tensor, causal: bool) -> Result<Tensor> {
    let scores = queries.matmul_transposed(keys, false, true)?.cast(DType::F32)?.mul(scale(queries))?;
    let fits = broadcast_shapes(visible.shape(), scores.shape()).as_deref() == Some(scores.shape());
    ensure!(fits && visible.dtype() == DType::Bool, "the mask must be bool and broadcast to {:?}", scores.shape());
    let lead = keys.size(-2)? as i32 - queries.size(-2)? as i32;
    let visible = if causal { visible.logical_and(scores.diagonals()?.le(lead))? } else { visible.clone() };
    // A finite floor and a second selection give a query that sees nothing zeros, not NaN.
    let weights = visible.where_cond(scores, f32::MIN)?.softmax(-1)?;
    visible.where_cond(weights, 0)?.cast(values.dtype())?.matmul(values)
}

impl Tensor {
    /// `softmax(self · keysᵀ / √width) · values`, for queries `[…, queries, width]`, keys `[…, keys, width]` and
    /// values `[…, keys, out]`. Memory grows linearly with the length, forward and backward.
    ///
    /// ```
    /// # use tilegrad::{AttentionOptions, Device, Tensor};
    /// let x = Tensor::randn([2, 4, 5, 8], &Device::cpu())?;
    /// assert_eq!(x.attention(&x, &x, AttentionOptions::new().causal(true))?.shape(), [2, 4, 5, 8]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[doc(alias = "scaled_dot_product_attention")]
    #[track_caller]
    pub fn attention(&self, keys: &Self, values: &Self, options: AttentionOptions) -> Result<Self> {
        let (given, AttentionOptions { causal, visible }) = ([self, keys, values], options);
        op("attention", &given.into_iter().chain(&visible).collect::<Vec<_>>(), || {
            ensure!(given.iter().all(|x| x.rank() >= 2), "all three need rank 2 or more");
            ensure!(self.size(-1)? == keys.size(-1)?, "the queries and keys differ in width");
            ensure!(keys.size(-2)? == values.size(-2)?, "the keys and values differ in length");
            let (asked, held) = (self.size(-2)?, keys.size(-2)?);
            let blind = causal && visible.is_none() && held > 0 && asked > held;
            ensure!(!blind, "with causal, the first of {asked} queries would see none of the {held} keys");
            let batch = given
                .iter()
                .try_fold(Default::default(), |batch: crate::layout::Shape, x| {
                    broadcast_shapes(&batch, &x.shape()[..x.rank() - 2])
                })
                .ok_or_else(|| Error::invalid("", "the batch axes do not broadcast"))?;
            let dtype = self.dtype().max(keys.dtype()).max(values.dtype()).or_float();
            let whole = |x: &Self| x.cast(dtype)?.broadcast_to([&batch, &x.shape()[x.rank() - 2..]].concat());
            let (queries, keys, values) = (whole(self)?, whole(keys)?, whole(values)?);
            if let Some(visible) = &visible {
                return masked(&queries, &keys, &values, visible, causal);
            }
            match no_grad(|| queries.attend_by_blocks(&keys, &values, causal))? {
                Some((result, log_sum)) => {
                    Ok(result.made_keeping(Rule::Attention { causal }, &[&queries, &keys, &values], vec![log_sum]))
                }
                None => composed(&queries, &keys, &values, causal),
            }
        })
    }

    /// The result and each query's log-sum-exp, or `None` if there are no keys.
    fn attend_by_blocks(&self, keys: &Self, values: &Self, causal: bool) -> Result<Option<(Self, Self)>> {
        let mut so_far: Option<(Self, Self)> = None;
        for block in Block::all(self.size(-2)?, keys.size(-2)?, causal) {
            let scores = block.scores(self, keys)?;
            // Stored, so that the scaling and the mask go into the product's dispatch.
            scores.view().node.pin();
            let earlier = so_far.as_ref().map(|(_, log_sum)| block.of_queries(log_sum));
            let top = scores.max(KeepDims(-1))?;
            let top = earlier.as_ref().map_or(Ok(top.clone()), |earlier| top.maximum(earlier))?;
            let weights = scores.sub(&top)?.exp()?;
            let carried = earlier.map(|earlier| earlier.sub(&top)?.exp()).transpose()?;
            let sum = weights.sum(KeepDims(-1))?;
            let sum = carried.as_ref().map_or(Ok(sum.clone()), |carried| sum.add(carried))?;
            // Recorded before `log_sum`, so that the maximum and the sum fuse into the weights' dispatch.
            let weights = weights.div(&sum)?.cast(self.dtype())?;
            let log_sum = sum.log()?.add(top)?;
            let mixed = weights.matmul(&block.of_keys(values))?;
            so_far = Some(match so_far.zip(carried) {
                Some(((result, log_sums), carried)) => {
                    let rows = block.of_queries(&result).mul(carried.div(sum))?.add(mixed)?.cast(result.dtype())?;
                    (block.put_queries(&result, &rows)?, block.put_queries(&log_sums, &log_sum)?)
                }
                None => (mixed, log_sum),
            });
        }
        Ok(so_far)
    }
}
