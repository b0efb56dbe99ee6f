//! Matmuls. All of them are one primitive, the contraction: a sum of products over some axes of two broadcast views.

use smallvec::smallvec;

use super::Tensor;
use super::call::op;
use super::reduce::moved_last;
use super::tape::Rule;
use crate::error::ensure;
use crate::graph::Op;
use crate::layout::{Shape, broadcast_shapes, count, inverse};
use crate::{DType, Error, Result};

impl Tensor {
    /// The matrix product of the last two axes. Leading axes are batches, and broadcast.
    ///
    /// Transposed and strided views are read in place, so `x.matmul(&w.t()?)` copies nothing.
    ///
    /// ```
    /// # use tilegrad::{Device, Tensor};
    /// # let device = Device::cpu();
    /// let a = Tensor::ones([5, 2, 3], &device)?;
    /// let b = Tensor::ones([3, 4], &device)?;
    /// assert_eq!(a.matmul(&b)?.shape(), [5, 2, 4]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        self.matmul_transposed(other, false, false)
    }

    /// [`matmul`](Self::matmul), with either operand's last two axes swapped first.
    #[track_caller]
    pub fn matmul_transposed(&self, other: &Self, transpose_a: bool, transpose_b: bool) -> Result<Self> {
        op("matmul", &[self, other], || {
            ensure!(self.rank() >= 2 && other.rank() >= 2, "both operands need rank 2 or more; dot takes vectors");
            // `a` is `[…, rows, inner]` and `b` is `[…, columns, inner]`.
            let a = if transpose_a { self.t()? } else { self.clone() };
            let b = if transpose_b { other.clone() } else { other.t()? };
            let inner_a = a.size(-1)?;
            let inner_b = b.size(-1)?;
            ensure!(
                inner_a == inner_b,
                "inner sizes {inner_a} and {inner_b} differ (transpose_a = {transpose_a}, transpose_b = {transpose_b})"
            );
            let inner = a.rank().max(b.rank());
            a.unsqueeze(-2)?.contract(&b.unsqueeze(-3)?, &[inner])?.without_axes(&[inner])
        })
    }

    /// The product of vectors and matrices: a scalar from two vectors, and a vector from one of each.
    #[track_caller]
    pub fn dot(&self, other: &Self) -> Result<Self> {
        op("dot", &[self, other], || {
            ensure!([self, other].iter().all(|x| matches!(x.rank(), 1 | 2)), "both operands need rank 1 or 2");
            let inner_a = self.size(-1)?;
            let inner_b = other.size(0)?;
            ensure!(inner_a == inner_b, "inner sizes {inner_a} and {inner_b} differ");
            let a = if self.rank() == 1 { self.unsqueeze(0)? } else { self.clone() };
            let b = if other.rank() == 1 { other.unsqueeze(1)? } else { other.clone() };
            a.matmul(&b)?.reshaped(&[&self.shape()[..self.rank() - 1], &other.shape()[1..]].concat())
        })
    }

    /// The outer product of two vectors.
    #[track_caller]
    pub fn outer(&self, other: &Self) -> Result<Self> {
        op("outer", &[self, other], || {
            ensure!(self.rank() == 1 && other.rank() == 1, "both operands must be vectors");
            self.unsqueeze(1)?.mul(other)
        })
    }

    /// `(self * other).sum(KeepDims(axes))`, without storing the elementwise product.
    pub(crate) fn contract(&self, other: &Self, axes: &[usize]) -> Result<Self> {
        self.contract_in_order(other, axes, &(0..self.rank().max(other.rank())).collect::<Shape>(), DType::I32)
    }

    /// [`contract`](Self::contract), with the result's axes laid out in memory in `order`. Its type is
    /// promoted to `wanted` too, so that f16 factors can give sums that are never rounded to f16.
    pub(crate) fn contract_in_order(
        &self,
        other: &Self,
        axes: &[usize],
        order: &[usize],
        wanted: DType,
    ) -> Result<Self> {
        let domain = broadcast_shapes(self.shape(), other.shape())
            .ok_or_else(|| Error::invalid("", "the batch axes do not broadcast"))?;
        let dtype = self.dtype().promote(other.dtype()).promote(DType::I32);
        let a = self.cast(dtype)?;
        let b = other.cast(dtype)?;
        let dtype = dtype.promote(wanted);
        let terms = count(&axes.iter().map(|&axis| domain[axis]).collect::<Shape>());
        if terms == 1 {
            return a.cast(dtype)?.mul(b);
        }
        ensure!(
            terms <= super::MAX_LEN,
            "each result would sum {terms} products, past the limit of {}",
            super::MAX_LEN
        );
        let shape: Shape = order.iter().map(|axis| if axes.contains(axis) { 1 } else { domain[*axis] }).collect();
        let result = if terms == 0 {
            super::checked_len(&shape)?;
            Self::constant(0.0, dtype, &shape, self.device())
        } else {
            let summed: Shape = axes.iter().map(|&axis| inverse(order)[axis]).collect();
            let arranged = |x: &Self| {
                x.view_as(x.layout().broadcast(&domain).permute(order).permute(&moved_last(&summed, order.len())))
            };
            let loadable = |x: &Self| x.ends_within_a_pack().then(|| x.in_buffer()).transpose();
            let inputs = smallvec![
                arranged(loadable(&a)?.as_ref().unwrap_or(&a)),
                arranged(loadable(&b)?.as_ref().unwrap_or(&b))
            ];
            Self::record(Op::Contract { rank: axes.len() }, inputs, dtype, &shape, self.device())?
        };
        Ok(result.permuted(&inverse(order)).made_by(Rule::Contract, &[&a, &b]))
    }
}
