//! Cumulative sums and products. However their terms are grouped, they make no NaN that sequential order would not.

use super::Tensor;
use super::call::op;
use super::fast;
use super::reduce::moved_last;
use super::tape::{Rule, is_tracking, no_grad};
use super::wide::Wide;
use crate::kernel::Reduction;
use crate::layout::{Layout, Shape, count};
use crate::{DType, Result};

/// Scaled down by this, no sum of a tensor's finite elements overflows.
const HEADROOM: f64 = (1_u64 << 32) as f64;

impl Tensor {
    /// The cumulative sum along an axis.
    #[track_caller]
    pub fn cumsum(&self, axis: isize) -> Result<Self> {
        op("cumsum", &[self], || {
            let x = self.cast(self.dtype().computed())?;
            let axis = self.axis(axis)?;
            let sums = x.detach().running(Reduction::Sum, axis)?;
            sums.with_rule(&[&x], move |_, dy| dy.sums_from_end(axis)).cast(self.dtype().promote(DType::I32))
        })
    }

    /// The cumulative product along an axis.
    #[track_caller]
    pub fn cumprod(&self, axis: isize) -> Result<Self> {
        op("cumprod", &[self], || {
            let x = self.cast(self.dtype().computed())?;
            let axis = self.axis(axis)?;
            let products = x.detach().running(Reduction::Product, axis)?;
            let factors = x.clone();
            let rule = move |_, dy: &Self| {
                let gradient = no_grad(|| factors.cumprod_gradient(dy, axis))?;
                if !is_tracking() {
                    return Ok(gradient);
                }
                // That formula's own derivatives are wrong at zeros, so they come from the doubling scan.
                let exact = factors.doubled_products(axis)?.vjp(dy, &[&factors])?.remove(0);
                Ok(gradient.made_by(Rule::Identity, &[&exact]))
            };
            products.with_rule(&[&x], rule).cast(self.dtype().promote(DType::I32))
        })
    }

    /// The product over `axes`, which stay with size 1.
    pub(super) fn product(&self, axes: &[usize]) -> Result<Self> {
        let terms = self.count_along(axes);
        if !self.dtype().is_float() || terms <= 1 {
            return self.cast(self.dtype().promote(DType::I32))?.reduce(Reduction::Product, axes);
        }
        self.in_f32(|x| {
            let mut shape = Shape::from_slice(x.shape());
            for &axis in axes {
                shape[axis] = 1;
            }
            let rows = x.detach().permuted(&moved_last(axes, x.rank())).reshaped(&[x.len() / terms, terms])?;
            let products = rows.running(Reduction::Product, 1)?.narrow(1, terms - 1, 1).copy()?.reshaped(&shape)?;
            Ok(products.made_by(Rule::Reduce(Reduction::Product, Shape::from_slice(axes)), &[x]))
        })
    }

    /// For each element, the product of the others along `axes`: the derivative of their product.
    pub(crate) fn product_of_others(&self, axes: &[usize]) -> Result<Self> {
        Wide::new(self)?.others(axes)?.value()
    }

    /// The cumulative sums or products of f32 or i32 values that have no gradient.
    fn running(&self, op: Reduction, axis: usize) -> Result<Self> {
        if self.is_empty() || self.shape()[axis] == 1 {
            return Ok(self.clone());
        }
        let before = count(&self.shape()[..axis]);
        let after = count(&self.shape()[axis + 1..]);
        if let Some(totals) = fast::scan::running(&self.reshaped(&[before, self.shape()[axis], after])?, op)? {
            return totals.reshaped(self.shape());
        }
        match (op, self.dtype()) {
            (Reduction::Sum, DType::I32) => self.doubled_sums(axis),
            (Reduction::Sum, _) => {
                let sums = self.doubled_sums(axis)?;
                let scaled = self.div(HEADROOM)?.doubled_sums(axis)?;
                sums.is_finite()?.where_cond(&sums, scaled.mul(HEADROOM))
            }
            (_, DType::I32) => doublings(self.shape()[axis]).try_fold(self.clone(), |products, (offset, rest)| {
                let later = products.narrow(axis, offset, rest).mul(products.narrow(axis, 0, rest))?;
                products.slice_update(axis as isize, offset, &later)
            }),
            _ => self.doubled_products(axis),
        }
    }

    fn doubled_sums(&self, axis: usize) -> Result<Self> {
        let whole = Layout::contiguous(self.shape());
        doublings(self.shape()[axis]).try_fold(self.clone(), |sums, (offset, rest)| {
            sums.update(whole.slice(axis, offset, rest, 1), &sums.narrow(axis, 0, rest), true)
        })
    }

    fn doubled_products(&self, axis: usize) -> Result<Self> {
        let mut products = Wide::new(self)?;
        for (offset, rest) in doublings(self.shape()[axis]) {
            let later = products.narrow(axis, offset, rest).times(&products.narrow(axis, 0, rest))?;
            products = products.narrow(axis, 0, offset).followed_by(&later, axis)?;
        }
        products.value()
    }

    fn sums_from_end(&self, axis: usize) -> Result<Self> {
        self.flip(axis)?.cumsum(axis as isize)?.flip(axis)
    }

    /// A product's derivative by one of its factors is the product divided by that factor. For the first zero, it is
    /// the product with that zero replaced by 1; for every later factor it is 0.
    fn cumprod_gradient(&self, dy: &Self, axis: usize) -> Result<Self> {
        let is_zero = self.eq(0)?;
        let zeros = is_zero.cumsum(axis as isize)?;
        let before = zeros.eq(0)?;
        let first = zeros.eq(1)?.logical_and(is_zero)?;
        let products = first.where_cond(1, self)?.cumprod(axis as isize)?;
        // A product whose upstream gradient is 0 contributes nothing, even if it has overflowed.
        let terms = dy.eq(0)?.where_cond(0, products.mul(dy))?;
        let ahead = before.where_cond(&terms, 0)?.sums_from_end(axis)?;
        let at_zero = before.where_cond(0, &terms)?.reduce(Reduction::Sum, &[axis])?;
        ahead.ne(0)?.where_cond(ahead.div(self), first.where_cond(at_zero, 0))
    }
}

/// The rounds of a Hillis-Steele scan: the offset that each position looks back by, which doubles each round, and how
/// many positions have an element that far back.
fn doublings(size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..usize::BITS).map(|round| 1 << round).take_while(move |&offset| offset < size).map(move |x| (x, size - x))
}
