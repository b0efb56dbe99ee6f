//! The arithmetic of RoPE, the rotary position embedding.

use smallvec::smallvec;

use super::Tensor;
use crate::graph::Op;
use crate::kernel::{Binary, Map};
use crate::layout::{Layout, inverse};
use crate::{DType, Result};

impl Tensor {
    /// Rotates each pair of features `i` and `i + width / 2` of `[…, time, width]`. The tables are f32 `[time, 2, width
    /// / 2]`; the negated sines rotate the gradient back. It is one kernel, and its result keeps this tensor's memory
    /// order, so that heads split from one projection join again with no copy.
    pub(crate) fn rotated_in_pairs(&self, [cos, sin, neg_sin]: [&Self; 3]) -> Result<Self> {
        let last = self.rank() - 1;
        let device = self.device();
        let mut halves = self.layout().clone();
        halves.split_axis(last, self.shape()[last] / 2);
        let mut order = Layout::from_dims(halves.dims().take(last), 0).axes_by_stride();
        order.extend([last, last + 1]);
        let shape = halves.permute(&order).shape;
        let arranged = |x: &Self, layout: &Layout| x.view_as(layout.broadcast(&halves.shape).permute(&order));
        let times = |layout: &Layout, table: &Self| {
            let inputs = smallvec![arranged(self, layout), arranged(table, table.layout())];
            Self::record(Op::Map(Map::Binary(Binary::Mul)), inputs, DType::F32, &shape, device)
        };
        let terms = [times(&halves, cos)?, times(&halves.slice(last, 1, 2, -1), sin)?];
        let op = Op::Map(Map::Binary(Binary::Add));
        let sum = Self::record(op, terms.iter().map(|x| x.view().clone()).collect(), self.dtype(), &shape, device)?;
        let tables = [cos, neg_sin, sin].map(Self::clone);
        let rotated = sum.permuted(&inverse(&order)).reshaped(self.shape())?;
        Ok(rotated.with_rule(&[self], move |_, dy| dy.rotated_in_pairs(tables.each_ref())))
    }
}
