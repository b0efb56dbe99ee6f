//! A linear layer's product where it has a gradient rule of its own: with a packed weight, or with a low-rank adapter.

use super::Tensor;
use super::packed::Packed;
use super::products::{Factors, sum_of_products};
use super::tape::{Context, Contribution, Contributions, Reads, Rule, is_tracking, no_grad};
use crate::layout::count;
use crate::{DType, Result};

/// `input · downᵀ · scale · upᵀ`, which is added to a layer's own product.
pub struct LowRank {
    /// What the adapter reads in place of the layer's input, after dropout.
    pub input: Option<Tensor>,
    /// `[rank, inputs]` and `[outputs, rank]`.
    pub down: Tensor,
    pub up: Tensor,
    pub scale: f64,
}

/// A linear layer's weight, `[outputs, inputs]`.
pub enum Matrix {
    Dense(Tensor),
    Packed(Packed),
}

const X: usize = 0;
const WEIGHT: usize = 1;
const DOWN: usize = 2;
const UP: usize = 3;
const OWN_INPUT: usize = 4;

impl Matrix {
    /// `x · selfᵀ`, for floats `x` of `[…, inputs]` and a matrix of their type. The result is at least as wide as `least`,
    /// and the gradients' products run in the factors' type all the same.
    pub fn applied_to(self, x: &Tensor, least: DType) -> Result<Tensor> {
        let dtype = x.dtype();
        let rows = as_rows(&x.detach())?;
        let shaped = |y: Tensor| y.reshaped(&[&x.shape()[..x.rank() - 1], &y.shape()[1..]].concat());
        let dy = move |context: &Context| as_rows(&context.dy.cast(dtype)?);
        match self {
            Self::Packed(packed) => {
                let result = shaped(packed.times(&rows, None, dtype.max(least))?)?;
                let rule = move |context: &Context| {
                    Ok([Some(packed.gradient(&dy(context)?, None, context.shape(X))?)].into_iter().collect())
                };
                Ok(result.made_by(Rule::own(Reads::Nothing, rule), &[x]))
            }
            Self::Dense(weight) => {
                let result = shaped(sum_of_products(&[[rows, weight.detach()]], dtype.max(least))?)?;
                let gradient = move |context: &Context, place: usize| match place {
                    X => Ok(Contribution::Products(vec![[dy(context)?, transposed(&context.input(WEIGHT)?)]])),
                    _ => sum_of_products(
                        &[[transposed(&dy(context)?), transposed(&as_rows(&context.input(X)?)?)]],
                        context.dtype(place),
                    )
                    .map(Contribution::Whole),
                };
                let rule = move |context: &Context| {
                    [X, WEIGHT]
                        .map(|place| context.wanted[place].then(|| gradient(context, place)).transpose())
                        .into_iter()
                        .collect()
                };
                Ok(result.made_by(Rule::own(Reads::Inputs, rule), &[x, &weight]))
            }
        }
    }
}

impl LowRank {
    /// `x · weightᵀ` and the adapter's part, for `x` of `[…, inputs]`.
    pub fn added_to(self, x: &Tensor, weight: Matrix, least: DType) -> Result<Tensor> {
        // A packed weight has no gradient, so a constant takes its place among the inputs.
        let (weight, packed) = match weight {
            Matrix::Dense(weight) => (weight, None),
            Matrix::Packed(packed) => (Tensor::constant(0.0, self.up.dtype(), &[], x.device()), Some(packed)),
        };
        let given = [x, &weight, &self.down, &self.up].into_iter().chain(&self.input);
        let dtype = given.clone().fold(DType::F16, |dtype, x| dtype.promote(x.dtype()));
        let inputs = given.map(|x| x.cast(dtype)).collect::<Result<Vec<_>>>()?;
        let scale = Tensor::constant(self.scale, dtype, &[], x.device());
        let (narrow, result) = no_grad(|| -> Result<_> {
            let narrow =
                scaled_product([as_rows(inputs.get(OWN_INPUT).unwrap_or(&inputs[X]))?, inputs[DOWN].clone()], &scale)?;
            let rows = as_rows(&inputs[X])?;
            let adapter = [narrow.clone(), inputs[UP].clone()];
            let sum = match &packed {
                Some(packed) => packed.times(&rows, Some(adapter), dtype.max(least))?,
                None => sum_of_products(&[[rows, inputs[WEIGHT].clone()], adapter], dtype.max(least))?,
            };
            Ok((narrow, sum.reshaped(&[&x.shape()[..x.rank() - 1], &self.up.shape()[..1]].concat())?))
        })?;
        let rule = Rule::own(Reads::Inputs, move |context| gradients(context, packed.as_ref(), &narrow, &scale));
        Ok(result.made_by(rule, &inputs.iter().collect::<Vec<_>>()))
    }
}

fn as_rows(x: &Tensor) -> Result<Tensor> {
    let (leading, last) = x.shape().split_at(x.rank() - 1);
    x.reshaped(&[count(leading), last[0]])
}

fn transposed(x: &Tensor) -> Tensor {
    x.permuted(&[1, 0])
}

fn scaled_product(factors: Factors, scale: &Tensor) -> Result<Tensor> {
    sum_of_products(&[factors], scale.dtype())?.mul(scale)
}

fn gradients(context: &Context, packed: Option<&Packed>, narrow: &Tensor, scale: &Tensor) -> Result<Contributions> {
    let input = |place| context.input(place);
    let has_own_input = context.wanted.len() > OWN_INPUT;
    let dy = as_rows(&context.dy.cast(scale.dtype())?)?;
    let read = as_rows(&input(if has_own_input { OWN_INPUT } else { X })?)?;
    // What the forward pass kept has no gradient of its own, which a second derivative needs.
    let narrow = if is_tracking() { scaled_product([read.clone(), input(DOWN)?], scale)? } else { narrow.clone() };
    let by_narrow = scaled_product([dy.clone(), transposed(&input(UP)?)], scale)?;
    let through_adapter = || Ok([by_narrow.clone(), transposed(&input(DOWN)?)]);
    let gradient = |place: usize| -> Result<Contribution> {
        let of_matrix = |rows: &Tensor, columns: &Tensor| {
            sum_of_products(&[[transposed(rows), transposed(columns)]], context.dtype(place)).map(Contribution::Whole)
        };
        match place {
            X => {
                let more = (!has_own_input).then(through_adapter).transpose()?;
                if let Some(packed) = packed {
                    return packed.gradient(&dy, more, context.shape(X));
                }
                Ok(Contribution::Products(
                    [[dy.clone(), transposed(&input(WEIGHT)?)]].into_iter().chain(more).collect(),
                ))
            }
            WEIGHT => of_matrix(&dy, &as_rows(&input(X)?)?),
            DOWN => of_matrix(&by_narrow, &read),
            UP => of_matrix(&dy, &narrow),
            _ => through_adapter().map(|factors| Contribution::Products(vec![factors])),
        }
    };
    context.wanted.iter().enumerate().map(|(place, wanted)| wanted.then(|| gradient(place)).transpose()).collect()
}
