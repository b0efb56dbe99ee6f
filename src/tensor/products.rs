//! Sums of matmuls, which a GPU computes in one pass.

use super::Tensor;
use super::tape::will_track;
use crate::graph::{Inputs, Op};
use crate::layout::Layout;
use crate::{DType, Result};

/// The operands of `a · bᵀ`: `a` is `[rows, inner]` and `b` is `[columns, inner]`.
pub type Factors = [Tensor; 2];

/// The sum of each pair's matmul, `[rows, columns]`. The factors have one float type, and the result has `dtype`.
pub fn sum_of_matmuls(pairs: &[Factors], dtype: DType) -> Result<Tensor> {
    let first = &pairs[0];
    let factors = pairs.as_flattened();
    let shape = [first[0].shape()[0], first[1].shape()[0]];
    let device = first[0].device();
    let is_plain = |x: &Tensor| !x.is_empty() && x.shape()[1] > 1 && !will_track(&[x]) && !x.ends_within_a_pack();
    if !factors.iter().all(is_plain) {
        let matmul = |[a, b]: &Factors| {
            a.unsqueeze(1)?.contract_in_order(&b.unsqueeze(0)?, &[2], &[0, 1, 2], dtype)?.reshaped(&shape)
        };
        return pairs[1..].iter().try_fold(matmul(first)?, |sum, pair| sum.add(matmul(pair)?));
    }
    let over_the_domain = |(index, x): (usize, &Tensor)| {
        let Layout { shape: sizes, strides, offset } = x.layout();
        let (row_stride, column_stride) = if index % 2 == 0 { (strides[0], 0) } else { (0, strides[0]) };
        x.view_as(Layout::from_dims(
            [(shape[0], row_stride), (shape[1], column_stride), (sizes[1], strides[1])],
            *offset,
        ))
    };
    let inputs: Inputs = factors.iter().enumerate().map(over_the_domain).collect();
    Tensor::record(Op::Contract { rank: 1 }, inputs, dtype, &shape, device)
}
