//! Sums of matrix products, which a card adds up in one pass, and the linear layer with a low-rank adapter that they
//! are for.

use super::Tensor;
use super::tape::{Context, Contribution, Contributions, Reads, Rule, is_tracking, no_grad, will_track};
use crate::graph::{Inputs, Op};
use crate::layout::{Layout, count};
use crate::{DType, Result};

/// `[rows, terms]` and `[columns, terms]`.
pub type Factors = [Tensor; 2];

/// The sum of each pair's product, `[rows, columns]`. The factors have one float type, and the result has `dtype`.
pub fn sum_of_products(pairs: &[Factors], dtype: DType) -> Result<Tensor> {
    let (first, factors) = (&pairs[0], pairs.as_flattened());
    let (shape, device) = ([first[0].shape()[0], first[1].shape()[0]], first[0].device());
    let is_plain = |x: &Tensor| !x.is_empty() && x.shape()[1] > 1 && !will_track(&[x]) && !x.ends_within_a_pack();
    if !factors.iter().all(is_plain) {
        let product = |[a, b]: &Factors| {
            a.unsqueeze(1)?.contract_in_order(&b.unsqueeze(0)?, &[2], &[0, 1, 2], dtype)?.reshaped(&shape)
        };
        return pairs[1..].iter().try_fold(product(first)?, |sum, pair| sum.add(product(pair)?));
    }
    let over_the_domain = |(place, x): (usize, &Tensor)| {
        let Layout { shape: sizes, strides, offset } = x.layout();
        let (rows, columns) = if place % 2 == 0 { (strides[0], 0) } else { (0, strides[0]) };
        x.view_as(Layout::from_dims([(shape[0], rows), (shape[1], columns), (sizes[1], strides[1])], *offset))
    };
    let inputs: Inputs = factors.iter().enumerate().map(over_the_domain).collect();
    Tensor::record(Op::Contract { rank: 1 }, inputs, dtype, &shape, device)
}

/// `input · downᵀ · scale · upᵀ`, which is added to a layer's own product.
pub struct LowRank {
    /// What the adapter reads in place of the layer's input, after dropout.
    pub input: Option<Tensor>,
    /// `[rank, inputs]` and `[outputs, rank]`.
    pub down: Tensor,
    pub up: Tensor,
    pub scale: f64,
}

const X: usize = 0;
const WEIGHT: usize = 1;
const DOWN: usize = 2;
const UP: usize = 3;
const OWN_INPUT: usize = 4;

impl LowRank {
    /// `x · weightᵀ` and the adapter's part, for `x` of `[…, inputs]`.
    pub fn added_to(self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        let given = [x, weight, &self.down, &self.up].into_iter().chain(&self.input);
        let dtype = given.clone().fold(DType::F16, |dtype, x| dtype.promote(x.dtype()));
        let inputs = given.map(|x| x.cast(dtype)).collect::<Result<Vec<_>>>()?;
        let scale = Tensor::constant(self.scale, dtype, &[], x.device());
        let (narrow, result) = no_grad(|| -> Result<_> {
            let narrow =
                scaled_product([as_rows(inputs.get(OWN_INPUT).unwrap_or(&inputs[X]))?, inputs[DOWN].clone()], &scale)?;
            let pairs = [[as_rows(&inputs[X])?, inputs[WEIGHT].clone()], [narrow.clone(), inputs[UP].clone()]];
            let shape = [&x.shape()[..x.rank() - 1], &weight.shape()[..1]].concat();
            Ok((narrow, sum_of_products(&pairs, dtype)?.reshaped(&shape)?))
        })?;
        let rule = Rule::own(Reads::Inputs, move |context| gradients(context, &narrow, &scale));
        Ok(result.made_by(rule, &inputs.iter().collect::<Vec<_>>()))
    }
}

fn as_rows(x: &Tensor) -> Result<Tensor> {
    let (leading, last) = x.shape().split_at(x.rank() - 1);
    x.reshaped(&[count(leading), last[0]])
}

fn turned(x: &Tensor) -> Tensor {
    x.permuted(&[1, 0])
}

fn scaled_product(factors: Factors, scale: &Tensor) -> Result<Tensor> {
    sum_of_products(&[factors], scale.dtype())?.mul(scale)
}

fn gradients(context: &Context, narrow: &Tensor, scale: &Tensor) -> Result<Contributions> {
    let (input, has_own_input) = (|place| context.input(place), context.wanted.len() > OWN_INPUT);
    let (dy, read) =
        (as_rows(&context.dy.cast(scale.dtype())?)?, as_rows(&input(if has_own_input { OWN_INPUT } else { X })?)?);
    // What the forward pass kept has no gradient of its own, which a second derivative needs.
    let narrow = if is_tracking() { scaled_product([read.clone(), input(DOWN)?], scale)? } else { narrow.clone() };
    let by_narrow = scaled_product([dy.clone(), turned(&input(UP)?)], scale)?;
    let through_adapter = || Ok([by_narrow.clone(), turned(&input(DOWN)?)]);
    let gradient = |place: usize| -> Result<Contribution> {
        let of_matrix = |rows: &Tensor, columns: &Tensor| {
            sum_of_products(&[[turned(rows), turned(columns)]], context.dtype(place)).map(Contribution::Whole)
        };
        match place {
            X if has_own_input => Ok(Contribution::Products(vec![[dy.clone(), turned(&input(WEIGHT)?)]])),
            X => Ok(Contribution::Products(vec![[dy.clone(), turned(&input(WEIGHT)?)], through_adapter()?])),
            WEIGHT => of_matrix(&dy, &as_rows(&input(X)?)?),
            DOWN => of_matrix(&by_narrow, &read),
            UP => of_matrix(&dy, &narrow),
            _ => through_adapter().map(|factors| Contribution::Products(vec![factors])),
        }
    };
    context.wanted.iter().enumerate().map(|(place, wanted)| wanted.then(|| gradient(place)).transpose()).collect()
}
