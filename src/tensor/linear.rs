//! A linear layer's matmul where it needs its own gradient rule: with a quantised weight, or with a LoRA adapter.

use super::Tensor;
use super::packed::Packed;
use super::products::{Factors, sum_of_matmuls};
use super::tape::{Context, Contribution, Contributions, Reads, Rule, is_tracking, no_grad};
use crate::layout::count;
use crate::{DType, Result};

/// A LoRA adapter's term, `input · downᵀ · scale · upᵀ`, which is added to the layer's own matmul.
pub struct LoraTerm {
    /// The layer's input after dropout, if the LoRA adapter has any.
    pub input: Option<Tensor>,
    /// LoRA's A, `[rank, inputs]`.
    pub down: Tensor,
    /// LoRA's B, `[outputs, rank]`.
    pub up: Tensor,
    pub scale: f64,
}

/// A linear layer's weight, `[outputs, inputs]`.
pub enum Matrix {
    Dense(Tensor),
    Packed(Packed),
}

// The index of each input on the tape.
const X: usize = 0;
const WEIGHT: usize = 1;
const DOWN: usize = 2;
const UP: usize = 3;
const DROPOUT_INPUT: usize = 4;

impl Matrix {
    /// `x · selfᵀ`, for floats `x` of `[…, inputs]` and a matrix of the same dtype. The result is at least as wide as
    /// `min_dtype`; the gradients' matmuls still run in the operands' dtype.
    pub fn matmul(self, x: &Tensor, min_dtype: DType) -> Result<Tensor> {
        let dtype = x.dtype();
        let rows = as_rows(&x.detach())?;
        let shaped = |y: Tensor| y.reshaped(&[&x.shape()[..x.rank() - 1], &y.shape()[1..]].concat());
        let dy = move |context: &Context| as_rows(&context.dy.cast(dtype)?);
        match self {
            Self::Packed(packed) => {
                let result = shaped(packed.matmul(&rows, None, dtype.max(min_dtype))?)?;
                let rule = move |context: &Context| {
                    Ok([Some(packed.gradient(&dy(context)?, None, context.shape(X))?)].into_iter().collect())
                };
                Ok(result.made_by(Rule::own(Reads::Nothing, rule), &[x]))
            }
            Self::Dense(weight) => {
                let result = shaped(sum_of_matmuls(&[[rows, weight.detach()]], dtype.max(min_dtype))?)?;
                let gradient = move |context: &Context, index: usize| match index {
                    X => Ok(Contribution::Matmuls(vec![[dy(context)?, transposed(&context.input(WEIGHT)?)]])),
                    _ => {
                        let factors = [transposed(&dy(context)?), transposed(&as_rows(&context.input(X)?)?)];
                        sum_of_matmuls(&[factors], context.dtype(index)).map(Contribution::Whole)
                    }
                };
                let rule = move |context: &Context| {
                    [X, WEIGHT]
                        .map(|index| context.wanted[index].then(|| gradient(context, index)).transpose())
                        .into_iter()
                        .collect()
                };
                Ok(result.made_by(Rule::own(Reads::Inputs, rule), &[x, &weight]))
            }
        }
    }
}

impl LoraTerm {
    /// `x · weightᵀ` plus the LoRA term, for `x` of `[…, inputs]`.
    pub fn matmul_with(self, x: &Tensor, weight: Matrix, min_dtype: DType) -> Result<Tensor> {
        // A packed weight has no gradient, so a constant takes its place among the inputs.
        let (weight, packed) = match weight {
            Matrix::Dense(weight) => (weight, None),
            Matrix::Packed(packed) => (Tensor::constant(0.0, self.up.dtype(), &[], x.device()), Some(packed)),
        };
        let given = [x, &weight, &self.down, &self.up].into_iter().chain(&self.input);
        let dtype = given.clone().fold(DType::F16, |dtype, x| dtype.promote(x.dtype()));
        let inputs = given.map(|x| x.cast(dtype)).collect::<Result<Vec<_>>>()?;
        let scale = Tensor::constant(self.scale, dtype, &[], x.device());
        let (projected, result) = no_grad(|| -> Result<_> {
            let projected = scaled_matmul(
                [as_rows(inputs.get(DROPOUT_INPUT).unwrap_or(&inputs[X]))?, inputs[DOWN].clone()],
                &scale,
            )?;
            let rows = as_rows(&inputs[X])?;
            let lora = [projected.clone(), inputs[UP].clone()];
            let sum = match &packed {
                Some(packed) => packed.matmul(&rows, Some(lora), dtype.max(min_dtype))?,
                None => sum_of_matmuls(&[[rows, inputs[WEIGHT].clone()], lora], dtype.max(min_dtype))?,
            };
            Ok((projected, sum.reshaped(&[&x.shape()[..x.rank() - 1], &self.up.shape()[..1]].concat())?))
        })?;
        let rule = Rule::own(Reads::Inputs, move |context| gradients(context, packed.as_ref(), &projected, &scale));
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

fn scaled_matmul(factors: Factors, scale: &Tensor) -> Result<Tensor> {
    sum_of_matmuls(&[factors], scale.dtype())?.mul(scale)
}

fn gradients(context: &Context, packed: Option<&Packed>, projected: &Tensor, scale: &Tensor) -> Result<Contributions> {
    let input = |index| context.input(index);
    let has_dropout = context.wanted.len() > DROPOUT_INPUT;
    let dy = as_rows(&context.dy.cast(scale.dtype())?)?;
    let lora_input = as_rows(&input(if has_dropout { DROPOUT_INPUT } else { X })?)?;
    // The saved down projection is not on the tape, so a second derivative recomputes it.
    let projected =
        if is_tracking() { scaled_matmul([lora_input.clone(), input(DOWN)?], scale)? } else { projected.clone() };
    let d_projected = scaled_matmul([dy.clone(), transposed(&input(UP)?)], scale)?;
    let through_lora = || Ok([d_projected.clone(), transposed(&input(DOWN)?)]);
    let gradient = |index: usize| -> Result<Contribution> {
        let matrix_gradient = |rows: &Tensor, columns: &Tensor| {
            sum_of_matmuls(&[[transposed(rows), transposed(columns)]], context.dtype(index)).map(Contribution::Whole)
        };
        match index {
            X => {
                let lora_term = (!has_dropout).then(through_lora).transpose()?;
                if let Some(packed) = packed {
                    return packed.gradient(&dy, lora_term, context.shape(X));
                }
                let through_weight = [dy.clone(), transposed(&input(WEIGHT)?)];
                Ok(Contribution::Matmuls([through_weight].into_iter().chain(lora_term).collect()))
            }
            WEIGHT => matrix_gradient(&dy, &as_rows(&input(X)?)?),
            DOWN => matrix_gradient(&d_projected, &lora_input),
            UP => matrix_gradient(&dy, &projected),
            _ => through_lora().map(|factors| Contribution::Matmuls(vec![factors])),
        }
    };
    context.wanted.iter().enumerate().map(|(index, wanted)| wanted.then(|| gradient(index)).transpose()).collect()
}
