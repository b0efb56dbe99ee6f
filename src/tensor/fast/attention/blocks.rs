//! Attention composed of ordinary ops in f32, one block of keys at a time with an online softmax.
//!
//! Only a block's scores exist at once, forward or backward. Tensors here have five axes,
//! `[batch, key heads, group, rows, columns]`, so that grouped queries share their keys by broadcasting.

use std::ops::Range;

use super::problem::{Attended, Problem, Sizes};
use crate::kernel::{Binary, Reduction};
use crate::layout::{Layout, broadcast_axes, inverse};
use crate::tensor::random::STEPS;
use crate::tensor::tape::will_track;
use crate::{DType, Result, Tensor};

/// The keys in a block, unless there are so few queries that a block of `MIN_BLOCK_SCORES` holds more.
const BLOCK_KEYS: usize = 128;
const MIN_BLOCK_SCORES: usize = 4096;

const GROUP: usize = 2;
const ROWS: usize = 3;
const COLUMNS: usize = 4;
/// The order in memory of the result's axes, with time before the heads.
const BY_TIME: [usize; 5] = [0, ROWS, 1, GROUP, COLUMNS];

/// A run of keys, and the queries that can see any of them.
struct Block {
    keys: Range<usize>,
    queries: Range<usize>,
}

impl Block {
    fn of_queries(&self, x: &Tensor) -> Tensor {
        x.narrow(ROWS, self.queries.start, self.queries.len())
    }

    fn of_keys(&self, x: &Tensor) -> Tensor {
        x.narrow(ROWS, self.keys.start, self.keys.len())
    }

    /// The block's part of a layout that broadcasts to the scores.
    fn within(&self, layout: &Layout) -> Layout {
        let cut = |layout: Layout, (axis, range): (usize, &Range<usize>)| match layout.shape[axis] {
            1 => layout,
            _ => layout.slice(axis, range.start, range.len(), 1),
        };
        [(ROWS, &self.queries), (COLUMNS, &self.keys)].into_iter().fold(layout.clone(), cut)
    }

    fn of_scores(&self, x: &Tensor) -> Tensor {
        x.viewed(|layout| self.within(layout))
    }
}

pub struct Blocks<'a> {
    problem: &'a Problem,
    sizes: Sizes,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    /// How many keys count, if the blocks may depend on that.
    known: Option<usize>,
}

impl<'a> Blocks<'a> {
    pub fn new(problem: &'a Problem) -> Result<Self> {
        let sizes = problem.sizes();
        let known = problem.known_keys();
        let held = |x: &Tensor| x.narrow(2, 0, known.unwrap_or(sizes.keys)).cast(DType::F32)?.unsqueeze(2);
        let queries = grouped(&problem.queries.cast(DType::F32)?, sizes)?;
        Ok(Self { problem, sizes, queries, keys: held(&problem.keys)?, values: held(&problem.values)?, known })
    }

    pub fn forward(&self) -> Result<Attended> {
        let rows = |value: f64, columns: usize| {
            let shape = [&self.queries.shape()[..COLUMNS], &[columns]].concat();
            Tensor::constant(value, DType::F32, &shape, self.queries.device())
        };
        let mut result = rows(0.0, self.sizes.out);
        let mut top = rows(f32::MIN.into(), 1);
        let mut total = rows(0.0, 1);
        // A value that is not finite goes into its key's scores, where a mask can hide it.
        let values = self.finite(&self.values)?;
        let lost = || self.values.sub(&values)?.detach().abs()?.reduce(Reduction::Sum, &[COLUMNS]);
        let lost = self.hides().then(lost).transpose()?;
        for (index, block) in self.all().enumerate() {
            let scores = self.scores(&block, lost.as_ref())?;
            let earlier_top = block.of_queries(&top);
            let new_top = scores.detach().reduce(Reduction::Max, &[COLUMNS])?.maximum(&earlier_top)?;
            let weights = scores.sub(&new_top)?.exp()?;
            let mut new_total = weights.reduce(Reduction::Sum, &[COLUMNS])?;
            let carried = (index > 0).then(|| earlier_top.sub(&new_top)?.exp()?.mul(block.of_queries(&total)));
            let carried = carried.transpose()?;
            if let Some(carried) = &carried {
                new_total = new_total.add(carried)?;
            }
            // A total is at least 1, unless the query has seen nothing.
            let divisor = new_total.maximum(1)?;
            let mut mixed = mix(&self.dropped(&block, weights.div(&divisor)?)?, &block.of_keys(&values))?;
            if let Some(carried) = carried {
                mixed = block.of_queries(&result).mul(carried.div(divisor))?.add(mixed)?;
            }
            result = put(&result, &block.queries, &mixed, false)?;
            top = put(&top, &block.queries, &new_top, false)?;
            total = put(&total, &block.queries, &new_total, false)?;
        }
        let result = result.permuted(&BY_TIME).cast(self.problem.queries.dtype())?.permuted(&inverse(&BY_TIME));
        let log_total = ungrouped(&total.maximum(1)?.log()?)?;
        Ok(Attended { result: ungrouped(&result)?, top: ungrouped(&top)?, log_total })
    }

    /// The gradients of the queries, keys and values, and of the bias if `of_bias`.
    pub fn backward(&self, attended: &Attended, dy: &Tensor, of_bias: bool) -> Result<Vec<Tensor>> {
        let Self { problem, sizes, .. } = *self;
        let wide = |x: &Tensor| grouped(&x.cast(DType::F32)?, sizes);
        let dy = wide(dy)?;
        let top = wide(&attended.top)?;
        let expected = dy.mul(wide(&attended.result)?)?.reduce(Reduction::Sum, &[COLUMNS])?;
        // A gradient that is not finite goes into its query's weights, where a mask can hide it.
        let log_total = expected.is_finite()?.where_cond(wide(&attended.log_total)?, f64::NAN)?;
        let finite_queries = self.finite(&self.queries)?;
        let finite_keys = self.finite(&self.keys)?;
        let finite_dy = self.finite(&dy)?;

        let zeros = |group: usize, rows: usize, columns: usize| {
            let shape = [sizes.batch, sizes.key_heads, group, rows, columns];
            Tensor::constant(0.0, DType::F32, &shape, dy.device())
        };
        let mut by_queries = zeros(sizes.group(), sizes.queries, sizes.width);
        let mut by_keys = zeros(1, sizes.keys, sizes.width);
        let mut by_values = zeros(1, sizes.keys, sizes.out);
        let mut by_bias = problem.bias.as_ref().filter(|_| of_bias).map(|bias| wide(&bias.zeros_like())).transpose()?;
        for (index, block) in self.all().enumerate() {
            let scores = self.scores(&block, None)?;
            let seen = |x: Tensor| if self.hides() { scores.ne(f64::NEG_INFINITY)?.where_cond(x, 0) } else { Ok(x) };
            let weights = seen(scores.sub(block.of_queries(&top))?.sub(block.of_queries(&log_total))?.exp()?)?;
            let rows = gather(&self.dropped(&block, weights.clone())?, &block.of_queries(&finite_dy))?;
            by_values = put(&by_values, &block.keys, &rows, false)?;

            let by_weights = self.products(&block.of_queries(&dy), &block.of_keys(&self.values))?;
            let by_scores = self.dropped(&block, by_weights)?.sub(block.of_queries(&expected))?.mul(&weights)?;
            let by_scores = if self.hides() { weights.ne(0)?.where_cond(by_scores, 0)? } else { by_scores };
            if let Some(sum) = &mut by_bias {
                let region = block.within(&Layout::contiguous(sum.shape()));
                let part = by_scores.reduce(Reduction::Sum, &broadcast_axes(&region.shape, by_scores.shape()))?;
                *sum = sum.update(region, &part, true)?;
            }
            let by_products = by_scores.mul(problem.scale)?;
            by_keys = put(&by_keys, &block.keys, &gather(&by_products, &block.of_queries(&finite_queries))?, false)?;
            by_queries =
                put(&by_queries, &block.queries, &mix(&by_products, &block.of_keys(&finite_keys))?, index > 0)?;
        }
        [by_queries, by_keys, by_values].iter().chain(&by_bias).map(ungrouped).collect()
    }

    /// The blocks that some query can see.
    fn all(&self) -> impl Iterator<Item = Block> {
        let queries = self.sizes.queries;
        let keys = self.keys.shape()[ROWS];
        let size = BLOCK_KEYS.max(MIN_BLOCK_SCORES / queries.max(1));
        let window = self.known.and(self.problem.window);
        let block = move |first: usize| {
            let end = keys.min(first + size);
            // The first query whose own place is at or after a key's.
            let reaching = |key: usize| (key + queries).saturating_sub(keys).min(queries);
            let queries = window.map_or(0..queries, |window| reaching(first)..reaching(end - 1 + window));
            Block { keys: first..end, queries }
        };
        (0..keys).step_by(size).map(block).filter(|block| !block.queries.is_empty())
    }

    fn hides(&self) -> bool {
        let Problem { bias, visible, lengths, window, .. } = self.problem;
        bias.is_some() || visible.is_some() || lengths.is_some() || window.is_some() || self.known.is_none()
    }

    /// `x` as a factor beside weights, some of which are zeros that must stay so.
    fn finite(&self, x: &Tensor) -> Result<Tensor> {
        if self.hides() { x.is_finite()?.where_cond(x, 0) } else { Ok(x.clone()) }
    }

    /// Each query's row times each key's. A second derivative multiplies a hidden pair's zero by those rows, so there
    /// it must go through finite ones.
    fn products(&self, of_queries: &Tensor, of_keys: &Tensor) -> Result<Tensor> {
        let product = |first: &Tensor, second: &Tensor| first.matmul_transposed(second, false, true);
        if !self.hides() || !will_track(&[of_queries, of_keys]) {
            return product(of_queries, of_keys);
        }
        let plain = product(&of_queries.detach(), &of_keys.detach())?;
        plain.is_finite()?.where_cond(product(&self.finite(of_queries)?, &self.finite(of_keys)?)?, &plain)
    }

    /// The scaled and biased scores: -∞ where hidden. `lost` is added for each key: 0, unless its value is not finite.
    fn scores(&self, block: &Block, lost: Option<&Tensor>) -> Result<Tensor> {
        let Problem { bias, visible, lengths, window, filled, scale, .. } = self.problem;
        let products = self.products(&block.of_queries(&self.queries), &block.of_keys(&self.keys))?;
        let mut scores = products.mul(*scale)?;
        if let Some(lost) = lost {
            scores = scores.add(block.of_keys(lost).t())?;
        }
        // Each test is made on whole blocks, so that it fuses with the scores.
        let whole = |x: Tensor| x.broadcast_to(products.shape());
        let given = |x: &Tensor| whole(block.of_scores(&grouped(x, self.sizes)?));
        let key = whole(self.places(&block.keys)?)?;
        let filled = filled.unwrap_or(self.sizes.keys) as i32;
        let mut tests = Vec::new();
        if let Some(bias) = bias {
            let bias = given(bias)?.cast(DType::F32)?;
            scores = scores.add(&bias)?;
            tests.push(bias.ne(f64::NEG_INFINITY)?);
        }
        if let Some(window) = *window {
            let query = self.places(&block.queries)?.unsqueeze(1)?;
            let behind = query.sub(&key)?.add(filled - self.sizes.queries as i32)?;
            tests.push(behind.ge(0)?);
            tests.extend((window < self.sizes.keys).then(|| behind.lt(window as i32)).transpose()?);
        } else if self.known.is_none() {
            tests.push(key.lt(filled)?);
        }
        tests.extend(lengths.as_ref().map(|lengths| key.lt(given(lengths))).transpose()?);
        tests.extend(visible.as_ref().map(given).transpose()?);
        tests.iter().try_fold(scores, |scores, seen| seen.where_cond(scores, f64::NEG_INFINITY))
    }

    fn places(&self, range: &Range<usize>) -> Result<Tensor> {
        Ok(Tensor::iota(&[range.end], self.queries.device())?.narrow(0, range.start, range.len()))
    }

    /// A block of weights, or of their gradients, after dropout.
    fn dropped(&self, block: &Block, x: Tensor) -> Result<Tensor> {
        let Some(dropout) = self.problem.dropout else { return Ok(x) };
        let rows = [&self.queries.shape()[..COLUMNS], &[1]].concat();
        let seeds = block.of_queries(&Tensor::hashed_places(&rows, dropout.key, x.device())?);
        let low_bits = Tensor::constant((STEPS - 1).into(), DType::I32, &[], x.device());
        let draws = self.places(&block.keys)?.binary(Binary::Hash, &seeds)?.binary(Binary::BitAnd, &low_bits)?;
        draws.ge(dropout.threshold)?.where_cond(x.mul(dropout.gain), 0)
    }
}

/// Splits the heads, or an axis of 1 that stands for them.
fn grouped(x: &Tensor, sizes: Sizes) -> Result<Tensor> {
    let [batch, heads, rows, columns] = x.dims()?;
    let (key_heads, group) = if heads == 1 { (1, 1) } else { (sizes.key_heads, sizes.group()) };
    x.reshaped(&[batch, key_heads, group, rows, columns])
}

fn ungrouped(x: &Tensor) -> Result<Tensor> {
    let [batch, key_heads, group, rows, columns] = x.dims()?;
    x.reshaped(&[batch, key_heads * group, rows, columns])
}

/// For each query, the weighted sum of rows that belong to keys.
fn mix(weights: &Tensor, rows: &Tensor) -> Result<Tensor> {
    let order = [&BY_TIME[..], &[5]].concat();
    weights
        .unsqueeze(-2)?
        .contract_in_order(&rows.t()?.unsqueeze(-3)?, &[5], &order, weights.dtype())?
        .without_axes(&[5])
}

/// For each key, the weighted sum of rows that belong to the queries of its whole group.
fn gather(weights: &Tensor, rows: &Tensor) -> Result<Tensor> {
    weights.unsqueeze(-1)?.contract(&rows.unsqueeze(-2)?, &[GROUP, ROWS])?.without_axes(&[ROWS])
}

/// `x` with `rows` written or added at `range`.
fn put(x: &Tensor, range: &Range<usize>, rows: &Tensor, add: bool) -> Result<Tensor> {
    x.update(Layout::contiguous(x.shape()).slice(ROWS, range.start, range.len(), 1), rows, add)
}
