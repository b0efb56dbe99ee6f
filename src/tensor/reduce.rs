//! Reductions over any axes.

use smallvec::smallvec;

use super::args::resolve_axes;
use super::call::op;
use super::fast::{self, sort::Order};
use super::tape::Rule;
use super::{Axes, Tensor};
use crate::error::ensure;
use crate::graph::Op;
use crate::kernel::Reduction;
use crate::layout::Shape;
use crate::{DType, Result};

macro_rules! reductions {
    ($($(#[$doc:meta])+ $name:ident = |$x:ident, $axes:ident| $body:expr;)+) => {$(
        $(#[$doc])+
        #[track_caller]
        pub fn $name(&self, axes: impl Axes) -> Result<Self> {
            self.reduction(stringify!($name), axes, |$x, $axes| $body)
        }
    )+};
}

impl Tensor {
    reductions! {
        /// The sum over `axes`: `x.sum(0)`, `x.sum([0, 2])`, `x.sum(..)`, `x.sum(KeepDims(-1))`.
        sum = |x, axes| x.cast(x.dtype().promote(DType::I32))?.total(axes);
        /// The product over `axes`.
        prod = |x, axes| x.product(axes);
        /// The mean over `axes`.
        mean = |x, axes| x.in_f32(|x| x.total(axes)?.div(x.count_along(axes) as f64));
        /// The largest element, or NaN if there is one. Every tied element gets the whole gradient.
        max = |x, axes| x.extreme(Reduction::Max, axes);
        /// The smallest element, or NaN if there is one. Every tied element gets the whole gradient.
        min = |x, axes| x.extreme(Reduction::Min, axes);
        /// As [`max`](Self::max), but tied elements share the gradient, as in PyTorch.
        amax = |x, axes| x.shared_extreme(Reduction::Max, axes);
        /// As [`min`](Self::min), but tied elements share the gradient, as in PyTorch.
        amin = |x, axes| x.shared_extreme(Reduction::Min, axes);
        /// The row-major index among `axes` of the first NaN, or else of the first largest element.
        argmax = |x, axes| x.index_of_extreme(Reduction::Max, axes);
        /// The row-major index among `axes` of the first NaN, or else of the first smallest element.
        argmin = |x, axes| x.index_of_extreme(Reduction::Min, axes);
        /// Whether every element is true, or not zero.
        all = |x, axes| x.logical_not()?.any(super::KeepDims(axes))?.logical_not();
        /// Whether any element is true, or not zero.
        any = |x, axes| x.cast(DType::Bool)?.sum(super::KeepDims(axes))?.gt(0);
        /// `log(sum(exp(x)))`, without overflow.
        logsumexp = |x, axes| x.in_f32(|x| {
            // Kept finite, since an infinity minus itself is NaN.
            let top = x.detach().reduce(Reduction::Max, axes)?.clamp(f32::MIN, f32::MAX)?;
            x.sub(&top)?.exp()?.reduce(Reduction::Sum, axes)?.log()?.add(top)
        });
        /// The Euclidean length over `axes`. Where it is 0, so is its gradient.
        norm = |x, axes| x.in_f32(|x| x.square()?.reduce(Reduction::Sum, axes)?.safe_sqrt());
    }

    /// The variance over `axes`, divided by their size minus `correction`. PyTorch's default is 1.
    #[track_caller]
    pub fn var(&self, axes: impl Axes, correction: usize) -> Result<Self> {
        self.reduction("var", axes, |x, axes| x.in_f32(|x| x.variance(axes, correction)))
    }

    /// The square root of [`var`](Self::var). Where it is 0, so is its gradient.
    #[track_caller]
    pub fn std(&self, axes: impl Axes, correction: usize) -> Result<Self> {
        self.reduction("std", axes, |x, axes| x.in_f32(|x| x.variance(axes, correction)?.safe_sqrt()))
    }

    fn variance(&self, axes: &[usize], correction: usize) -> Result<Self> {
        let degrees_of_freedom = self.count_along(axes).saturating_sub(correction) as f64;
        self.sub(self.average(axes))?.square()?.reduce(Reduction::Sum, axes)?.div(degrees_of_freedom)
    }

    /// A square root whose derivative at 0 is 0, not infinite.
    fn safe_sqrt(&self) -> Result<Self> {
        let is_zero = self.eq(0)?;
        is_zero.where_cond(0, is_zero.where_cond(1, self)?.sqrt())
    }

    /// Runs `body`, which keeps the reduced axes, and drops them unless the caller wants them.
    #[track_caller]
    fn reduction(
        &self,
        name: &'static str,
        axes: impl Axes,
        body: impl FnOnce(&Self, &[usize]) -> Result<Self>,
    ) -> Result<Self> {
        op(name, &[self], || {
            let mut reduced = match axes.chosen() {
                Some(chosen) => resolve_axes(&chosen, self.rank())?,
                None => (0..self.rank()).collect(),
            };
            reduced.sort_unstable();
            let result = body(self, &reduced)?;
            if axes.keeps_dims() { Ok(result) } else { result.without_axes(&reduced) }
        })
    }

    /// Runs `body` on f32 values, and gives an f16 input an f16 result. An op of several steps goes through this, so
    /// that neither it nor its gradient leaves f16's range on the way.
    pub(super) fn in_f32(&self, body: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        body(&self.cast(DType::F32)?)?.cast(self.dtype().or_float())
    }

    pub(crate) fn count_along(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.shape()[axis]).product()
    }

    /// The primitive. Reduced axes stay, with size 1.
    pub(crate) fn reduce(&self, op: Reduction, axes: &[usize]) -> Result<Self> {
        let mut shape = Shape::from_slice(self.shape());
        for &axis in axes {
            shape[axis] = 1;
        }
        let result = match self.count_along(axes) {
            0 => Self::constant(op.identity(), self.dtype(), &shape, self.device()),
            1 => return Ok(self.clone()),
            _ => {
                let input = self.view_as(self.layout().permute(&moved_last(axes, self.rank())));
                let reduce = Op::Reduce { op, rank: axes.len() };
                Self::record(reduce, smallvec![input], self.dtype(), &shape, self.device())?
            }
        };
        Ok(result.made_by(Rule::Reduce(op, Shape::from_slice(axes)), &[self]))
    }

    /// A sum that gives no NaN when partial sums overflow to both +∞ and -∞. A GPU, which is memory-bound here anyway,
    /// also computes a scaled-down sum that cannot overflow. The CPU's loop handles this itself.
    fn total(&self, axes: &[usize]) -> Result<Self> {
        const SCALE: f64 = (1_u64 << 32) as f64;
        if self.dtype() != DType::F32 || self.count_along(axes) <= 2 || fast::hardware(self.device()).is_none() {
            return self.reduce(Reduction::Sum, axes);
        }
        let x = self.detach();
        let sum = x.reduce(Reduction::Sum, axes)?;
        let scaled = x.mul(1.0 / SCALE)?.reduce(Reduction::Sum, axes)?;
        let result = sum.is_finite()?.where_cond(&sum, scaled.mul(SCALE))?;
        Ok(result.made_by(Rule::Reduce(Reduction::Sum, Shape::from_slice(axes)), &[self]))
    }

    /// The sum of all elements, if they have one sign and so do not need [`total`](Self::total)'s overflow guard.
    pub(crate) fn sum_of_positives(&self) -> Result<Self> {
        self.reduce(Reduction::Sum, &(0..self.rank()).collect::<Shape>())?.reshaped(&[])
    }

    pub(crate) fn average(&self, axes: &[usize]) -> Result<Self> {
        self.reduce(Reduction::Sum, axes)?.div(self.count_along(axes) as f64)
    }

    fn extreme(&self, op: Reduction, axes: &[usize]) -> Result<Self> {
        ensure!(self.count_along(axes) > 0, "there are no elements along axes {axes:?}");
        self.reduce(op, axes)
    }

    fn shared_extreme(&self, op: Reduction, axes: &[usize]) -> Result<Self> {
        let best = self.extreme(op, axes)?;
        Ok(best.detach().made_by(Rule::SharedExtreme(Shape::from_slice(axes)), &[self]))
    }

    fn index_of_extreme(&self, op: Reduction, axes: &[usize]) -> Result<Self> {
        const LONG_ROW: usize = 512;
        let len = self.count_along(axes);
        let is_long_row = axes.len() == 1 && axes[0] + 1 == self.rank() && len >= LONG_ROW;
        // On the CPU, selection takes one light pass where the reductions take two.
        if is_long_row && self.dtype().is_float() && fast::hardware(self.device()).is_none() {
            let x = if op == Reduction::Max { self.detach() } else { self.detach().neg()? };
            if let Some((_, indices)) = fast::sort::first(&x.reshaped(&[x.len() / len, len])?, 1, Order::Descending)? {
                return indices.reshaped(&[&self.shape()[..axes[0]], &[1]].concat());
            }
        }
        let (_, index) = self.first_extreme(op, axes)?;
        Ok(index)
    }

    /// The maximum or minimum, with no gradient, and the index of its first occurrence.
    pub(super) fn first_extreme(&self, op: Reduction, axes: &[usize]) -> Result<(Self, Self)> {
        let best = self.detach().extreme(op, axes)?;
        let found = self.eq(&best)?.logical_or(self.is_nan())?;
        let index = found.where_cond(self.indices_along(axes), i32::MAX)?.reduce(Reduction::Min, axes)?;
        Ok((best, index))
    }
}

/// The order of axes that puts `axes` last.
pub(super) fn moved_last(axes: &[usize], rank: usize) -> Shape {
    (0..rank).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect()
}
