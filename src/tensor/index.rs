//! Ops that take positions from a tensor of indices, or pick elements by position.
//!
//! An index out of range is an error: at the call if the indices came from the host, else at the next read.

use std::ops::Range;

use smallvec::smallvec;

use super::Tensor;
use super::call::{Call, op};
use super::fast;
use super::reduce::moved_last;
use super::tape::Rule;
use crate::error::ensure;
use crate::graph::Op;
use crate::kernel::IndexedAxis;
use crate::layout::{Layout, Shape};
use crate::{DType, Result};

impl Tensor {
    /// The slices along `axis` at `indices`, whose shape takes that axis's place. This is an embedding lookup.
    /// A negative index counts from the end.
    ///
    /// ```
    /// # use tilegrad::{Device, Tensor};
    /// # let device = Device::cpu();
    /// let table = Tensor::new([[1, 2], [3, 4], [5, 6]], &device)?;
    /// assert_eq!(table.take(0, &Tensor::new([2, 0], &device)?)?.to_vec::<i32>()?, [5, 6, 1, 2]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "index_select")]
    pub fn take(&self, axis: isize, indices: &Self) -> Result<Self> {
        op("take", &[self, indices], || {
            let axis = self.axis(axis)?;
            let spread = indices.as_positions(self.shape()[axis])?.spread_along(axis, self.shape())?;
            let shape = [&self.shape()[..axis], indices.shape(), &self.shape()[axis + 1..]].concat();
            self.gather(&spread, axis)?.reshaped(&shape)
        })
    }

    /// For each element of `indices`, the element that it names along `axis`: PyTorch's `gather`.
    /// The result has the shape of `indices`, which do not broadcast: use [`broadcast_to`](Self::broadcast_to) first.
    #[track_caller]
    #[doc(alias = "gather")]
    pub fn take_along_axis(&self, axis: isize, indices: &Self) -> Result<Self> {
        op("take_along_axis", &[self, indices], || {
            let axis = self.axis(axis)?;
            ensure!(indices.rank() == self.rank(), "the ranks differ");
            let inside = (0..self.rank()).all(|other| other == axis || indices.shape()[other] <= self.shape()[other]);
            ensure!(inside, "the indices are larger than the tensor on an axis other than {axis}");
            self.gather(&indices.as_positions(self.shape()[axis])?, axis)
        })
    }

    /// Adds each slice of `values` along `axis` at the position that the vector `indices` gives.
    /// Repeated indices add up, in a fixed order.
    #[track_caller]
    pub fn index_add(&self, axis: isize, indices: &Self, values: &Self) -> Result<Self> {
        op("index_add", &[self, indices, values], || {
            let axis = self.axis(axis)?;
            ensure!(indices.rank() <= 1, "the indices must be a vector");
            let spread = indices.as_positions(self.shape()[axis])?.spread_along(axis, self.shape())?;
            ensure!(spread.shape() == values.shape(), "the values must have shape {:?}", spread.shape());
            let dtype = self.dtype().promote(values.dtype()).promote(DType::I32);
            self.cast(dtype)?.scatter_add(&spread, &values.cast(dtype)?, axis)
        })
    }

    /// A copy with each element of `values` written at the position along `axis` that the matching element of `indices`
    /// gives: the inverse of [`take_along_axis`](Self::take_along_axis). If an index repeats, the last value wins.
    #[track_caller]
    #[doc(alias = "put_along_axis")]
    pub fn scatter(&self, axis: isize, indices: &Self, values: &Self) -> Result<Self> {
        op("scatter", &[self, indices, values], || {
            let along = axis;
            let axis = self.axis(axis)?;
            let dtype = self.dtype().promote(values.dtype());
            ensure!(
                indices.rank() == self.rank() && values.shape() == indices.shape(),
                "the indices must have this rank, and the values their shape"
            );
            let inside = (0..self.rank()).all(|other| other == axis || indices.shape()[other] <= self.shape()[other]);
            ensure!(inside, "the indices are larger than the tensor on an axis other than {axis}");
            if indices.is_empty() {
                return self.cast(dtype);
            }
            // Sorting is stable, so the last of each run of equal indices is the one that wins.
            let size = self.shape()[axis];
            let (sorted, sources) = indices.as_positions(size)?.remainder(size as i32)?.sort(along)?;
            let len = indices.shape()[axis];
            let next =
                Self::concat(&[sorted.narrow(axis, 1, len - 1), sorted.narrow(axis, 0, 1).full_like(-1.0)], along)?;
            let marks = sorted.ne(next)?.where_cond(sources.add(1), 0)?;
            let source = Self::constant(0.0, DType::I32, self.shape(), self.device())
                .scatter_add(&sorted, &marks, axis)?
                .sub(1)?;
            let padding =
                |other: usize| [0, if other == axis { 0 } else { self.shape()[other] - indices.shape()[other] }];
            let values = values.pad(&Vec::from_iter((0..self.rank()).map(padding)), 0.0)?;
            source.ge(0)?.where_cond(values.gather(&source.maximum(0)?, axis), self)
        })
    }

    /// For each index, an f32 vector of length `depth` that is 1 there and 0 elsewhere.
    #[track_caller]
    pub fn one_hot(&self, depth: usize) -> Result<Self> {
        op("one_hot", &[self], || {
            let indices = self.checked_indices(0..depth as i64, None)?;
            indices.unsqueeze(-1)?.eq(Self::iota(&[depth], self.device()))?.cast(DType::F32)
        })
    }

    /// Zeroes what lies above a diagonal of the last two axes; 0 is the main one.
    #[track_caller]
    pub fn tril(&self, diagonal: isize) -> Result<Self> {
        op("tril", &[self], || self.diagonals()?.le(saturated(diagonal))?.where_cond(self, self.zeros_like()))
    }

    /// Zeroes what lies below a diagonal of the last two axes; 0 is the main one.
    #[track_caller]
    pub fn triu(&self, diagonal: isize) -> Result<Self> {
        op("triu", &[self], || self.diagonals()?.ge(saturated(diagonal))?.where_cond(self, self.zeros_like()))
    }

    /// Each element's column minus its row. The indices are broadcast first, so that the subtraction fuses into its
    /// reader.
    pub(super) fn diagonals(&self) -> Result<Self> {
        ensure!(self.rank() >= 2, "needs rank 2 or more");
        let along = |from_end: usize| self.indices_along(&[self.rank() - from_end])?.broadcast_to(self.shape());
        along(1)?.sub(along(2))
    }

    fn as_positions(&self, size: usize) -> Result<Self> {
        self.checked_indices(-(size as i64)..size as i64, None)
    }

    /// Checks that these indices are in `range` or equal `exempt`: now if the host has a copy, and otherwise on the
    /// device.
    pub(crate) fn checked_indices(&self, range: Range<i64>, exempt: Option<i32>) -> Result<Self> {
        ensure!(self.dtype() == DType::I32, "indices must be i32");
        if self.is_empty() {
            return Ok(self.clone());
        }
        ensure!(!range.is_empty(), "there is nothing to index: the size is 0");
        if let Some(host) = &self.view().node.host_copy {
            let layout = self.layout().merged();
            for index in (0..self.len()).map(|at| host[layout.position(at) as usize]) {
                let fits = range.contains(&index.into()) || Some(index) == exempt;
                ensure!(fits, "index {index} is out of range for size {}", range.end);
            }
            return Ok(self.clone());
        }
        let mut outside = self.lt(range.start as i32)?.logical_or(self.ge(range.end as i32))?;
        if let Some(exempt) = exempt {
            outside = outside.logical_and(self.ne(exempt))?;
        }
        let message = format!("an index of the i32 {:?} is out of range for size {}", self.shape(), range.end).into();
        let Call { name, location } = Call::current();
        let guard = Op::Guard { op: name, message, location };
        let flag = outside.any(..)?;
        Self::record(guard, smallvec![flag.view().clone()], DType::Bool, &[], self.device())?.where_cond(0, self)
    }

    /// These indices, flattened along `axis` and repeated over the other axes of `shape`.
    fn spread_along(&self, axis: usize, shape: &[usize]) -> Result<Self> {
        let mut line = Shape::from_elem(1, shape.len());
        let mut spread = Shape::from_slice(shape);
        line[axis] = self.len();
        spread[axis] = self.len();
        self.reshaped(&line)?.broadcast_to(spread)
    }

    pub(crate) fn gather(&self, indices: &Self, axis: usize) -> Result<Self> {
        let (table, indexed) = table_of(self.layout(), indices.shape(), axis);
        let inputs = smallvec![self.view_as(table), indices.view().clone()];
        let picked = Self::record(Op::Gather(indexed), inputs, self.dtype(), indices.shape(), self.device())?;
        Ok(picked.made_by(Rule::Gather(axis), &[self, indices]))
    }

    pub(crate) fn scatter_add(&self, indices: &Self, values: &Self, axis: usize) -> Result<Self> {
        if values.is_empty() {
            return Ok(self.clone());
        }
        if self.dtype() == DType::F16 {
            return self.in_f32(|wide| wide.scatter_add(indices, &values.cast(DType::F32)?, axis));
        }
        if let Some(sum) = fast::scatter::add(self, indices, values, axis)? {
            return Ok(sum.made_by(Rule::Scatter(axis), &[self, indices, values]));
        }
        let order = moved_last(&[axis], self.rank());
        let (table, indexed) = table_of(&Layout::contiguous(self.shape()), indices.shape(), axis);
        let op = Op::Scatter { table: Box::new(table.permute(&order)), axis: indexed };
        let arranged = |x: &Self| x.view_as(x.layout().permute(&order));
        let inputs = smallvec![self.view().clone(), arranged(indices), arranged(values)];
        let sum = Self::record(op, inputs, self.dtype(), self.shape(), self.device())?;
        Ok(sum.made_by(Rule::Scatter(axis), &[self, indices, values]))
    }
}

/// The layout of position 0 of `axis`, broadcast to `shape`, and that axis's size and stride.
fn table_of(layout: &Layout, shape: &[usize], axis: usize) -> (Layout, IndexedAxis) {
    let mut table = Layout { shape: Shape::from_slice(shape), ..layout.clone() };
    let stride = std::mem::take(&mut table.strides[axis]);
    (table, IndexedAxis::new(layout.shape[axis], stride))
}

fn saturated(diagonal: isize) -> i32 {
    diagonal.clamp(i32::MIN as isize, i32::MAX as isize) as i32
}

impl Tensor {
    /// A placeholder for a value that could not be computed. Reading anything that depends on it reports `error`.
    #[track_caller]
    pub(crate) fn poisoned_by(&self, error: &crate::Error) -> Self {
        let guard =
            Op::Guard { op: "Param::value", message: error.to_string().into(), location: Call::current().location };
        let poisoned = || {
            let flag = Self::iota(&[], self.device())?.eq(0)?;
            let flag = Self::record(guard, smallvec![flag.view().clone()], DType::Bool, &[], self.device())?;
            Ok::<_, crate::Error>(flag.cast(self.dtype())?.with_layout(Layout::repeated(self.shape())))
        };
        poisoned().unwrap_or_else(|_| self.full_like(f64::NAN))
    }
}
