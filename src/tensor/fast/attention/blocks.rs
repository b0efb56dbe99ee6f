//! Attention composed of ordinary ops in f32, one block of keys at a time with an online softmax.
//!
//! Only one block's scores exist at once, forward or backward. Tensors here have five axes, `[batch, KV heads, group,
//! rows, columns]`, so that grouped-query attention shares keys by broadcasting.

use std::ops::Range;

use super::TokenTree;
use super::problem::{Attended, Problem, Sizes};
use crate::kernel::{Binary, Reduction};
use crate::layout::{Layout, broadcast_axes, inverse};
use crate::tensor::random::UNIFORM_LEVELS;
use crate::tensor::tape::will_track;
use crate::{DType, Result, Tensor};

/// The keys in a block, unless there are so few queries that a block of `MIN_BLOCK_SCORES` holds more.
const BLOCK_KEYS: usize = 128;
const MIN_BLOCK_SCORES: usize = 4096;
/// Under a tree, a block's queries end at a multiple of this, so that more trees share a plan.
const TREE_STEP: usize = 32;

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
        let mut part = layout.clone();
        for (axis, range) in [(ROWS, &self.queries), (COLUMNS, &self.keys)] {
            if part.shape[axis] != 1 {
                part = part.slice(axis, range.start, range.len(), 1);
            }
        }
        part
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
    /// How many keys are in use, if the blocks may depend on that: see [`Problem::known_keys`].
    known_keys: Option<usize>,
}

impl<'a> Blocks<'a> {
    pub fn new(problem: &'a Problem) -> Result<Self> {
        let sizes = problem.sizes();
        let known_keys = problem.known_keys();
        let held = |x: &Tensor| x.narrow(2, 0, known_keys.unwrap_or(sizes.keys)).cast(DType::F32)?.unsqueeze(2);
        let queries = grouped(&problem.queries.cast(DType::F32)?, sizes)?;
        Ok(Self { problem, sizes, queries, keys: held(&problem.keys)?, values: held(&problem.values)?, known_keys })
    }

    pub fn forward(&self) -> Result<Attended> {
        let rows = |value: f64, columns: usize| {
            let shape = [&self.queries.shape()[..COLUMNS], &[columns]].concat();
            Tensor::constant(value, DType::F32, &shape, self.queries.device())
        };
        let mut result = rows(0.0, self.sizes.out);
        let mut row_max = rows(f32::MIN.into(), 1);
        let mut total = rows(0.0, 1);
        // A NaN or infinity in a value is moved into its key's scores, where a mask can hide it.
        let values = self.finite(&self.values)?;
        let poison = || self.values.sub(&values)?.detach().abs()?.reduce(Reduction::Sum, &[COLUMNS]);
        let poison = self.is_masked().then(poison).transpose()?;
        for (index, block) in self.all().enumerate() {
            let scores = self.scores(&block, poison.as_ref())?;
            let old_max = block.of_queries(&row_max);
            let new_max = scores.detach().reduce(Reduction::Max, &[COLUMNS])?.maximum(&old_max)?;
            let weights = scores.sub(&new_max)?.exp()?;
            let mut new_total = weights.reduce(Reduction::Sum, &[COLUMNS])?;
            let carried = (index > 0).then(|| old_max.sub(&new_max)?.exp()?.mul(block.of_queries(&total)));
            let carried = carried.transpose()?;
            if let Some(carried) = &carried {
                new_total = new_total.add(carried)?;
            }
            // A total is at least 1, unless the query has seen nothing.
            let divisor = new_total.maximum(1)?;
            let mut mixed = sum_over_keys(&self.dropped(&block, weights.div(&divisor)?)?, &block.of_keys(&values))?;
            if let Some(carried) = carried {
                mixed = block.of_queries(&result).mul(carried.div(divisor))?.add(mixed)?;
            }
            result = write_rows(&result, &block.queries, &mixed)?;
            row_max = write_rows(&row_max, &block.queries, &new_max)?;
            total = write_rows(&total, &block.queries, &new_total)?;
        }
        let result = result.permuted(&BY_TIME).cast(self.problem.queries.dtype())?.permuted(&inverse(&BY_TIME));
        let log_total = ungrouped(&total.maximum(1)?.log()?)?;
        Attended { result: ungrouped(&result)?, row_max: ungrouped(&row_max)?, log_total }
            .with_sinks(self.problem.sinks.as_ref())
    }

    /// The gradients of the queries, keys and values, and of the bias if `wants_bias`.
    pub fn backward(&self, attended: &Attended, dy: &Tensor, wants_bias: bool) -> Result<Vec<Tensor>> {
        let Self { problem, sizes, .. } = *self;
        let wide = |x: &Tensor| grouped(&x.cast(DType::F32)?, sizes);
        let dy = wide(dy)?;
        let row_max = wide(&attended.row_max)?;
        let expected = dy.mul(wide(&attended.result)?)?.reduce(Reduction::Sum, &[COLUMNS])?;
        // A NaN or infinity in `dy` is moved into its query's weights, where a mask can hide it.
        let log_total = expected.is_finite()?.where_cond(wide(&attended.log_total)?, f64::NAN)?;
        let finite_queries = self.finite(&self.queries)?;
        let finite_keys = self.finite(&self.keys)?;
        let finite_dy = self.finite(&dy)?;

        let zeros = |group: usize, rows: usize, columns: usize| {
            let shape = [sizes.batch, sizes.kv_heads, group, rows, columns];
            Tensor::constant(0.0, DType::F32, &shape, dy.device())
        };
        let mut d_queries = zeros(sizes.group(), sizes.queries, sizes.width);
        let mut d_keys = zeros(1, sizes.keys, sizes.width);
        let mut d_values = zeros(1, sizes.keys, sizes.out);
        let mut d_bias =
            problem.bias.as_ref().filter(|_| wants_bias).map(|bias| wide(&bias.zeros_like())).transpose()?;
        for (index, block) in self.all().enumerate() {
            let scores = self.scores(&block, None)?;
            let seen =
                |x: Tensor| if self.is_masked() { scores.ne(f64::NEG_INFINITY)?.where_cond(x, 0) } else { Ok(x) };
            let weights = seen(scores.sub(block.of_queries(&row_max))?.sub(block.of_queries(&log_total))?.exp()?)?;
            let rows = sum_over_queries(&self.dropped(&block, weights.clone())?, &block.of_queries(&finite_dy))?;
            d_values = write_rows(&d_values, &block.keys, &rows)?;

            let d_weights = self.dots(&block.of_queries(&dy), &block.of_keys(&self.values))?;
            let d_scores = self.dropped(&block, d_weights)?.sub(block.of_queries(&expected))?.mul(&weights)?;
            let d_scores = if self.is_masked() { weights.ne(0)?.where_cond(d_scores, 0)? } else { d_scores };
            if let Some(sum) = &mut d_bias {
                let region = block.within(&Layout::contiguous(sum.shape()));
                let part = d_scores.reduce(Reduction::Sum, &broadcast_axes(&region.shape, d_scores.shape()))?;
                *sum = sum.add_to_region(region, &part)?;
            }
            let mut d_products = d_scores.mul(problem.scale)?;
            if let Some(cap) = problem.softcap {
                let dots = self.dots(&block.of_queries(&finite_queries), &block.of_keys(&finite_keys))?;
                d_products = d_products.mul((1.0 - dots.mul(problem.scale / cap)?.tanh()?.square()?)?)?;
            }
            d_keys =
                write_rows(&d_keys, &block.keys, &sum_over_queries(&d_products, &block.of_queries(&finite_queries))?)?;
            let update = if index == 0 { write_rows } else { add_rows };
            d_queries = update(&d_queries, &block.queries, &sum_over_keys(&d_products, &block.of_keys(&finite_keys))?)?;
        }
        [d_queries, d_keys, d_values].iter().chain(&d_bias).map(ungrouped).collect()
    }

    /// The blocks that some query can see.
    fn all(&self) -> impl Iterator<Item = Block> {
        let queries = self.sizes.queries;
        let keys = self.keys.shape()[ROWS];
        let size = BLOCK_KEYS.max(MIN_BLOCK_SCORES / queries.max(1));
        let window = self.known_keys.and(self.problem.window);
        let tree = self.problem.tree.clone();
        let block = move |first: usize| {
            let end = keys.min(first + size);
            if let Some((tree, window)) = tree.as_ref().zip(window) {
                let last = tree.last_to_see(first..end, window).next_multiple_of(TREE_STEP);
                return Block { keys: first..end, queries: first..last.min(queries) };
            }
            // The first query whose own position is at or after a key's.
            let reaching = |key: usize| (key + queries).saturating_sub(keys).min(queries);
            let queries = window.map_or(0..queries, |window| reaching(first)..reaching(end - 1 + window));
            Block { keys: first..end, queries }
        };
        (0..keys).step_by(size).map(block).filter(|block| !block.queries.is_empty())
    }

    /// Whether anything can hide a key from a query.
    fn is_masked(&self) -> bool {
        let Problem { bias, visible, lengths, window, .. } = self.problem;
        bias.is_some() || visible.is_some() || lengths.is_some() || window.is_some() || self.known_keys.is_none()
    }

    /// Zeroes the non-finite elements of `x` if there is a mask, so that a masked weight of 0 times `x` stays 0.
    fn finite(&self, x: &Tensor) -> Result<Tensor> {
        if self.is_masked() { x.is_finite()?.where_cond(x, 0) } else { Ok(x.clone()) }
    }

    /// The dot product of each query's row with each key's. A second derivative multiplies those rows by a masked
    /// pair's zero, so there it must use finite ones.
    fn dots(&self, of_queries: &Tensor, of_keys: &Tensor) -> Result<Tensor> {
        let product = |first: &Tensor, second: &Tensor| first.matmul_transposed(second, false, true);
        if !self.is_masked() || !will_track(&[of_queries, of_keys]) {
            return product(of_queries, of_keys);
        }
        let plain = product(&of_queries.detach(), &of_keys.detach())?;
        plain.is_finite()?.where_cond(product(&self.finite(of_queries)?, &self.finite(of_keys)?)?, &plain)
    }

    /// The scaled and biased scores, with -∞ where masked. `poison` is added for each key: 0, unless its value is not
    /// finite.
    fn scores(&self, block: &Block, poison: Option<&Tensor>) -> Result<Tensor> {
        let Problem { bias, visible, lengths, window, tree, filled, scale, .. } = self.problem;
        let dots = self.dots(&block.of_queries(&self.queries), &block.of_keys(&self.keys))?;
        let mut scores = match self.problem.softcap {
            Some(cap) => dots.mul(scale / cap)?.tanh()?.mul(cap)?,
            None => dots.mul(*scale)?,
        };
        if let Some(poison) = poison {
            scores = scores.add(block.of_keys(poison).t())?;
        }
        // Each test is made on whole blocks, so that it fuses with the scores.
        let whole = |x: Tensor| x.broadcast_to(dots.shape());
        let given = |x: &Tensor| whole(block.of_scores(&grouped(x, self.sizes)?));
        let key = whole(self.positions(&block.keys)?)?;
        let filled = filled.unwrap_or(self.sizes.keys) as i32;
        let mut tests = Vec::new();
        if let Some(bias) = bias {
            let bias = given(bias)?.cast(DType::F32)?;
            scores = scores.add(&bias)?;
            tests.push(bias.ne(f64::NEG_INFINITY)?);
        }
        if let Some(window) = *window {
            let query = self.positions(&block.queries)?.unsqueeze(1)?;
            let distance = query.sub(&key)?.add(filled - self.sizes.queries as i32)?;
            tests.push(distance.ge(0)?);
            let of_keys = |x: Tensor| whole(x.narrow(0, block.keys.start, block.keys.len()));
            if let Some(tree) = tree {
                tests.push(of_keys(tree.ends())?.gt(&query)?);
            }
            if window < self.sizes.keys {
                let in_depths = |tree: &TokenTree| {
                    let of_queries = tree.depths().narrow(0, block.queries.start, block.queries.len());
                    of_queries.unsqueeze(1)?.sub(of_keys(tree.depths())?)
                };
                tests.push(tree.as_ref().map_or(Ok(distance), in_depths)?.lt(window as i32)?);
            }
        } else if self.known_keys.is_none() {
            tests.push(key.lt(filled)?);
        }
        if let Some(lengths) = lengths {
            tests.push(key.lt(given(lengths))?);
        }
        if let Some(visible) = visible {
            tests.push(given(visible)?);
        }
        tests.iter().try_fold(scores, |scores, seen| seen.where_cond(scores, f64::NEG_INFINITY))
    }

    fn positions(&self, range: &Range<usize>) -> Result<Tensor> {
        Ok(Tensor::iota(&[range.end], self.queries.device())?.narrow(0, range.start, range.len()))
    }

    /// A block of weights, or of their gradients, after dropout.
    fn dropped(&self, block: &Block, x: Tensor) -> Result<Tensor> {
        let Some(dropout) = self.problem.dropout else { return Ok(x) };
        let rows = [&self.queries.shape()[..COLUMNS], &[1]].concat();
        let seeds = block.of_queries(&Tensor::hashed_indices(&rows, dropout.key, x.device())?);
        let low_bits = Tensor::constant((UNIFORM_LEVELS - 1).into(), DType::I32, &[], x.device());
        let draws = self.positions(&block.keys)?.binary(Binary::Hash, &seeds)?.binary(Binary::BitAnd, &low_bits)?;
        draws.ge(dropout.threshold)?.where_cond(x.mul(dropout.gain), 0)
    }
}

/// Splits the head axis into `[KV heads, group]`. A broadcast head axis of 1 becomes `[1, 1]`.
fn grouped(x: &Tensor, sizes: Sizes) -> Result<Tensor> {
    let [batch, heads, rows, columns] = x.dims()?;
    let (kv_heads, group) = if heads == 1 { (1, 1) } else { (sizes.kv_heads, sizes.group()) };
    x.reshaped(&[batch, kv_heads, group, rows, columns])
}

fn ungrouped(x: &Tensor) -> Result<Tensor> {
    let [batch, kv_heads, group, rows, columns] = x.dims()?;
    x.reshaped(&[batch, kv_heads * group, rows, columns])
}

/// For each query, the weighted sum of rows that belong to keys.
fn sum_over_keys(weights: &Tensor, rows: &Tensor) -> Result<Tensor> {
    let order = [&BY_TIME[..], &[5]].concat();
    let weights = weights.unsqueeze(-2)?;
    let rows = rows.t()?.unsqueeze(-3)?;
    weights.contract_in_order(&rows, &[5], &order, weights.dtype())?.without_axes(&[5])
}

/// For each key, the weighted sum of rows that belong to the queries of its whole group.
fn sum_over_queries(weights: &Tensor, rows: &Tensor) -> Result<Tensor> {
    weights.unsqueeze(-1)?.contract(&rows.unsqueeze(-2)?, &[GROUP, ROWS])?.without_axes(&[ROWS])
}

/// `x` with `rows` written at `range`.
fn write_rows(x: &Tensor, range: &Range<usize>, rows: &Tensor) -> Result<Tensor> {
    x.write_region(Layout::contiguous(x.shape()).slice(ROWS, range.start, range.len(), 1), rows)
}

/// `x` with `rows` added at `range`.
fn add_rows(x: &Tensor, range: &Range<usize>, rows: &Tensor) -> Result<Tensor> {
    x.add_to_region(Layout::contiguous(x.shape()).slice(ROWS, range.start, range.len(), 1), rows)
}
