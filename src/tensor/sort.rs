//! Sorting. Its composed form is a bitonic network of elementwise ops on flipped views.

use super::Tensor;
use super::call::named;
use super::fast::{self, sort::Order};
use super::tape::Rule;
use crate::Result;
use crate::error::ensure;

impl Tensor {
    /// The `k` largest elements along an axis, largest first, and their indices.
    /// NaN counts as the largest value, and equal elements keep their order.
    #[track_caller]
    pub fn topk(&self, axis: isize, k: usize) -> Result<(Self, Self)> {
        named("topk", &[self], || {
            let size = self.size(axis)?;
            ensure!(k <= size, "k is {k}, but axis {axis} has size {size}");
            self.first_in_order(axis, k, Order::Descending)
        })
    }

    /// The elements along an axis, smallest first, and their indices. NaN comes last, and equal elements keep their order.
    #[doc(alias = "argsort")]
    #[track_caller]
    pub fn sort(&self, axis: isize) -> Result<(Self, Self)> {
        named("sort", &[self], || self.first_in_order(axis, self.size(axis)?, Order::Ascending))
    }

    /// The first `keep` elements along an axis once it is sorted, and their indices.
    fn first_in_order(&self, axis: isize, keep: usize, order: Order) -> Result<(Self, Self)> {
        let x = self.transpose(axis, -1)?;
        let size = self.size(axis)?;
        let last = self.rank() - 1;
        let shape = [&x.shape()[..last], &[keep]].concat();
        let (values, indices) = if shape.contains(&0) {
            (x.narrow(last, 0, keep), Self::iota(&shape, self.device())?)
        } else if let Some((values, indices)) =
            fast::sort::first(&x.detach().reshaped(&[x.len() / size, size])?, keep, order)?
        {
            let indices = indices.reshaped(&shape)?;
            (values.reshaped(&shape)?.made_by(Rule::Gather(last), &[&x, &indices]), indices)
        } else {
            let indices = match order {
                Order::Descending if keep == 1 => x.argmax(super::KeepDims(-1))?,
                Order::Descending => x.detach().descending_order()?,
                // Reversed twice, so that equal elements keep their order.
                Order::Ascending => (size as i32 - 1 - x.detach().flip(-1)?.descending_order()?.flip(-1)?)?,
            };
            let indices = indices.narrow(last, 0, keep);
            (x.gather(&indices, last)?, indices)
        };
        Ok((values.transpose(axis, -1)?, indices.transpose(axis, -1)?))
    }

    fn descending_order(&self) -> Result<Self> {
        let size = self.size(-1)?;
        let rows = self.len() / size;
        let width = size.next_power_of_two();
        // The padding ties with the lowest value at worst, and then loses by its index.
        let keys = self.cast(self.dtype().computed())?.reshaped(&[rows, size])?;
        let mut keys = keys.pad(&[[0, width - size]], f64::NEG_INFINITY)?;
        let mut order = Self::iota(&[width], self.device())?.broadcast_to([rows, width])?;
        for run in 0..width.ilog2() {
            for stage in (0..=run).rev() {
                // Two sorted runs are first compared back to front, then at ever smaller distances.
                let flipped: &[usize] = if stage == run { &[2, 3] } else { &[2] };
                let pairs = [rows, width >> (stage + 1), 2, 1 << stage];
                let own_keys = keys.reshaped(&pairs)?;
                let own_order = order.reshaped(&pairs)?;
                let other_keys = own_keys.flip(flipped)?;
                let other_order = own_order.flip(flipped)?;
                let own_nan = own_keys.is_nan()?;
                let other_nan = other_keys.is_nan()?;
                let larger = own_keys.gt(&other_keys)?.logical_or(own_nan.gt(&other_nan))?;
                let equal = own_keys.eq(&other_keys)?.logical_or(own_nan.logical_and(&other_nan))?;
                let leads = larger.logical_or(equal.logical_and(own_order.lt(&other_order)))?;
                let stays = leads.ne(leads.indices_along(&[2]))?;
                keys = stays.where_cond(own_keys, other_keys)?;
                order = stays.where_cond(own_order, other_order)?;
            }
        }
        order.reshaped(&[rows, width])?.narrow(1, 0, size).reshaped(self.shape())
    }
}
