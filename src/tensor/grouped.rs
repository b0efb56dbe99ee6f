//! The grouped matmul of a mixture of experts: each row meets the one matrix of a stack that its index picks.

use std::cell::Cell;

use super::Tensor;
use super::call::{op, scoped};
use super::fast::grouped::{GroupedMatmul, Grouping, Product, Right};
use super::fast::hardware;
use super::packed::Packed;
use super::tape::{Reads, Rule, no_grad, will_track};
use crate::cpu::few_rows::Weights;
use crate::cpu::grouped::{self, GroupedRows};
use crate::cpu::threads::on_workers;
use crate::error::ensure;
use crate::layout::count;
use crate::{DType, Result};

/// Up to so many rows, the CPU multiplies by experts in host RAM sooner than they could be uploaded.
const MAX_ROWS_ON_THE_HOST: usize = 1024;

thread_local! {
    static IS_DECODING: Cell<bool> = const { Cell::new(false) };
}

/// Runs a pass of decoding, in which experts that are kept in host RAM run on the CPU.
pub fn decoding<R>(pass: impl FnOnce() -> R) -> R {
    scoped(&IS_DECODING, true, pass)
}

/// Matrices of one shape, `[groups, height, width]`.
#[derive(Clone)]
pub enum Stack {
    Dense(Tensor),
    Packed(Packed),
}

impl Tensor {
    /// Multiplies each row by the transpose of the matrix that `grouping` picks from `weights`, `[groups, outputs, inputs]`.
    ///
    /// For indices of shape `[…]`, the rows are `[…, inputs]` and the result is `[…, outputs]`. The rows may also lack the indices' last
    /// axis: `[tokens, inputs]` with indices `[tokens, k]` gives each token to `k` matrices. A group may have any number of rows, and nothing
    /// is read back. [`GroupedLinear`](crate::nn::GroupedLinear) takes quantised weights too.
    ///
    /// ```
    /// # use tilegrad::{Device, Grouping, Tensor};
    /// # let device = Device::cpu();
    /// let weights = Tensor::new([[[1.0, 0.0]], [[0.0, 1.0]]], &device)?;
    /// let grouping = Grouping::new(&Tensor::new([1, 0], &device)?, 2)?;
    /// let y = Tensor::new([[1.0, 2.0], [3.0, 4.0]], &device)?.grouped_matmul(&weights, &grouping)?;
    /// assert_eq!(y.to_vec::<f32>()?, [2.0, 3.0]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[doc(alias = "grouped_mm", alias = "mul_mat_id")]
    #[track_caller]
    pub fn grouped_matmul(&self, weights: &Self, grouping: &Grouping) -> Result<Self> {
        op("grouped_matmul", &[self, weights, grouping.indices()], || {
            Stack::Dense(weights.as_float()?).matmul(self, grouping, Product::ByTransposes, DType::F16)
        })
    }
}

impl Stack {
    /// The result is at least as wide as `min_dtype`.
    pub fn matmul(self, x: &Tensor, grouping: &Grouping, product: Product, min_dtype: DType) -> Result<Tensor> {
        let (shape, product) = match &self {
            Self::Dense(weights) => (weights.dims()?, product),
            Self::Packed(packed) => {
                (packed.stored_stack(), if packed.is_transposed() { product.reversed() } else { product })
            }
        };
        let [groups, height, width] = shape;
        let [inputs, outputs] = if product == Product::ByTransposes { [width, height] } else { [height, width] };
        let picks = grouping.indices().shape();
        ensure!(groups == grouping.groups(), "there are {groups} matrices for {} groups", grouping.groups());
        let leading = x
            .shape()
            .strip_suffix(&[inputs])
            .filter(|leading| picks.starts_with(leading) && leading.len() + 1 >= picks.len());
        ensure!(
            leading.is_some(),
            "the rows must have the indices' shape, or that without its last axis, and then {inputs}"
        );
        let x = x.as_float()?;
        let (x, stack) = match self {
            Self::Dense(weights) => {
                let dtype = x.dtype().promote(weights.dtype());
                (x.cast(dtype)?, Self::Dense(weights.cast(dtype)?))
            }
            packed => (x, packed),
        };
        let rows = x.reshaped(&[count(leading.unwrap_or_default()), inputs])?;
        stack.product(&rows, grouping, product, x.dtype().max(min_dtype))?.reshaped(&[picks, &[outputs]].concat())
    }

    /// For `x` of `[rows, inner]`, and the stack as it is stored.
    fn product(&self, x: &Tensor, grouping: &Grouping, product: Product, dtype: DType) -> Result<Tensor> {
        let is_few = grouping.indices().len() <= MAX_ROWS_ON_THE_HOST && !will_track(&[x]);
        let stack = match self {
            Self::Packed(packed)
                if packed.is_on_host() && IS_DECODING.get() && is_few && !cfg!(target_family = "wasm") =>
            {
                return on_the_host(x, packed, grouping, product)?.cast(dtype);
            }
            Self::Packed(packed) => Self::Packed(packed.on_device()?),
            dense => dense.clone(),
        };
        let Some(result) = no_grad(|| stack.launch(x, grouping, product, dtype))? else {
            return stack.composed(x, grouping, product)?.cast(dtype);
        };
        let grouping = grouping.clone();
        let operands = x.dtype();
        Ok(match stack {
            Self::Packed(_) => {
                let rule = Rule::own(Reads::Nothing, move |context| {
                    let dx = stack.product(&context.dy.cast(operands)?, &grouping, product.reversed(), operands)?;
                    context.each(|index| summed_over_repeats(&dx, context.shape(index)))
                });
                result.made_by(rule, &[x])
            }
            Self::Dense(weights) => {
                let rule = Rule::own(Reads::Inputs, move |context| {
                    let dy = context.dy.cast(operands)?;
                    context.each(|index| match (index, product) {
                        (0, _) => {
                            let dx =
                                Self::Dense(context.input(1)?).product(&dy, &grouping, product.reversed(), operands)?;
                            summed_over_repeats(&dx, context.shape(0))
                        }
                        (_, Product::ByTransposes) => {
                            outer_products([&dy, &context.input(0)?], &grouping, context.dtype(1))
                        }
                        _ => outer_products([&context.input(0)?, &dy], &grouping, context.dtype(1)),
                    })
                });
                result.made_by(rule, &[x, &weights])
            }
        })
    }

    fn launch(&self, x: &Tensor, grouping: &Grouping, product: Product, dtype: DType) -> Result<Option<Tensor>> {
        let rows = grouping.indices().len();
        if x.is_empty() || rows == 0 {
            return Ok(None);
        }
        let packed = match self {
            Self::Packed(packed) => packed,
            Self::Dense(weights) => {
                let matmul = GroupedMatmul { product, left: x, right: Right::Floats(weights), grouping, dtype };
                return Ok(matmul.run(None)?.map(|result| result.narrow(1, 0, matmul.width())));
            }
        };
        let [groups, height, width] = packed.stored_stack();
        // With no more rows than groups, few share a matrix, and sorting them would save little.
        let goes_by_row = product == Product::ByTransposes && rows <= groups && hardware(x.device()).is_some();
        let mut result =
            goes_by_row.then(|| Tensor::uninitialised(DType::F32, &[rows, height], x.device())).transpose()?;
        for index in 0..packed.slab_count() {
            result = packed.with_slab(index, |own, slab| {
                let first = own.start / height;
                match result.take() {
                    Some(so_far) if goes_by_row => slab.matmul_picked(x, &grouping.flat()?, first, &so_far),
                    so_far => {
                        let right = Right::Slab { rows: slab, first, height };
                        GroupedMatmul { product, left: x, right, grouping, dtype }.run(so_far.as_ref())
                    }
                }
            })?;
            if result.is_none() {
                return Ok(None);
            }
        }
        result
            .map(|result| {
                result.narrow(1, 0, if product == Product::ByTransposes { height } else { width }).cast(dtype)
            })
            .transpose()
    }

    /// The composed form: every row meets every matrix, and keeps one product.
    fn composed(&self, x: &Tensor, grouping: &Grouping, product: Product) -> Result<Tensor> {
        let mut result = None;
        for group in 0..grouping.groups() {
            let matrix = match self {
                Self::Dense(weights) => weights.select(0, group)?,
                Self::Packed(packed) => packed.stored_matrix(group, x.dtype())?,
            };
            let (is_member, rows) = members(x, grouping, group)?;
            let own = rows.matmul_transposed(&matrix, false, product == Product::ByTransposes)?;
            result = Some(is_member.where_cond(&own, result.unwrap_or_else(|| own.zeros_like()))?);
        }
        Ok(result.unwrap_or_else(|| x.clone()))
    }
}

impl Product {
    /// The one that takes a gradient back through this one.
    pub fn reversed(self) -> Self {
        if self == Self::ByTransposes { Self::ByMatrices } else { Self::ByTransposes }
    }
}

/// Which of the grouping's rows are in `group`, and all of them with zeros for the others.
fn members(x: &Tensor, grouping: &Grouping, group: usize) -> Result<(Tensor, Tensor)> {
    let rows = grouping.indices().len();
    let is_member = grouping.indices().reshaped(&[rows, 1])?.eq(group as i32)?;
    let repeated = x.repeat_interleave(0, rows / x.shape()[0].max(1))?;
    Ok((is_member.clone(), is_member.where_cond(repeated, 0)?))
}

/// `[groups, left's width, right's width]`: the sum of the outer products of each group's rows.
fn outer_products([left, right]: [&Tensor; 2], grouping: &Grouping, dtype: DType) -> Result<Tensor> {
    let matmul = GroupedMatmul { product: Product::Outer, left, right: Right::Floats(right), grouping, dtype };
    let Some(result) = no_grad(|| matmul.run(None))? else {
        let of_group = |group| {
            let [left, right] = [left, right].map(|x| members(&x.cast(dtype)?, grouping, group));
            left?.1.matmul_transposed(&right?.1, true, false)
        };
        return Tensor::stack(&(0..grouping.groups()).map(of_group).collect::<Result<Vec<_>>>()?, 0);
    };
    let grouping = grouping.clone();
    let operands = left.dtype();
    let rule = Rule::own(Reads::Inputs, move |context| {
        let stack = Stack::Dense(context.dy.cast(operands)?);
        context.each(|index| {
            let product = if index == 0 { Product::ByTransposes } else { Product::ByMatrices };
            summed_over_repeats(
                &stack.product(&context.input(1 - index)?, &grouping, product, operands)?,
                context.shape(index),
            )
        })
    });
    Ok(result.narrow(2, 0, matmul.width()).made_by(rule, &[left, right]))
}

/// The gradient of rows of `shape`, each of which has served several.
fn summed_over_repeats(gradient: &Tensor, shape: &[usize]) -> Result<Tensor> {
    match gradient.shape()[0] / shape[0] {
        1 => Ok(gradient.clone()),
        repeats => gradient.reshaped(&[shape[0], repeats, shape[1]])?.sum(1),
    }
}

/// The rows go to the host and their products come back, so no weight crosses the bus.
fn on_the_host(x: &Tensor, packed: &Packed, grouping: &Grouping, product: Product) -> Result<Tensor> {
    let [_, height, width] = packed.stored_stack();
    let by_transposes = product == Product::ByTransposes;
    let shape = [grouping.indices().len(), if by_transposes { height } else { width }];
    let mut result = vec![0.0; count(&shape)];
    // One read serves both. An index is exact in f32.
    let both = Tensor::concat(&[x.reshaped(&[x.len()])?.cast(DType::F32)?, grouping.flat()?.cast(DType::F32)?], 0)?;
    if x.device().is_dry_run() || result.is_empty() {
        both.eval()?;
    } else {
        let both: Vec<f32> = both.to_vec()?;
        let (numbers, indices) = both.split_at(x.len());
        let indices = Vec::from_iter(indices.iter().map(|&index| index as i32));
        let rows = GroupedRows { numbers, width: x.shape()[1], indices: &indices };
        for (own, slab) in packed.slabs_on_host() {
            let matrices = own.start / height..own.end / height;
            let stack = grouped::Stack { weights: Weights::Packed(slab), matrices, height, width };
            on_workers(|| stack.multiply(rows, by_transposes, &mut result));
        }
    }
    Tensor::from_slice(&result, shape, x.device())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    fn the_composed_form_agrees() -> Result<()> {
        let device = Device::cpu();
        let x = Tensor::randn([5, 6], &device)?.with_grad()?;
        let weights = Tensor::randn([4, 6, 6], &device)?.with_grad()?;
        let grouping = Grouping::new(&Tensor::randint([5, 2], 0..3, &device)?, 4)?;
        let stack = Stack::Dense(weights.clone());
        for product in [Product::ByTransposes, Product::ByMatrices] {
            let results = [stack.product(&x, &grouping, product, DType::F32)?, stack.composed(&x, &grouping, product)?];
            let [fast, composed] =
                results.map(|y| Ok::<_, crate::Error>([y.vjp(&y.detach(), &[&x, &weights])?, vec![y]].concat()));
            for (fast, composed) in fast?.iter().zip(composed?) {
                assert!(fast.sub(composed)?.abs()?.max(..)?.item::<f32>()? < 1e-4);
            }
        }
        Ok(())
    }
}
