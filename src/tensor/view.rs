//! Ops that only change how a buffer is read. None copies, except a reshape that strides cannot express.

use super::args::{resolve_axes, resolve_axis};
use super::call::{named, op};
use super::tape::Rule;
use super::{Int, Ints, SliceRange, Tensor, checked_len};
use crate::Result;
use crate::error::ensure;
use crate::layout::{Layout, Shape, broadcast_shapes, count};

impl Tensor {
    /// The same elements under another shape. One size may be -1, to be inferred from the rest:
    /// `x.reshape([batch as isize, -1])`.
    #[track_caller]
    #[doc(alias = "view")]
    pub fn reshape(&self, shape: impl Ints) -> Result<Self> {
        op("reshape", &[self], || {
            let asked = shape.list();
            let unknown = asked.iter().filter(|&&size| size < 0).count();
            ensure!(unknown <= 1 && asked.iter().all(|&size| size >= -1), "{asked:?} is not a shape");
            let known = count(&asked.iter().map(|size| size.unsigned_abs()).collect::<Shape>());
            ensure!(unknown == 0 || known > 0, "the -1 in {asked:?} could be any size");
            let shape: Shape =
                asked.iter().map(|&size| size.try_into().unwrap_or_else(|_| self.len() / known)).collect();
            ensure!(checked_len(&shape)? == self.len(), "{} elements do not fill {asked:?}", self.len());
            self.reshaped(&shape)
        })
    }

    /// Joins the axes from `first` to the last into one.
    #[track_caller]
    pub fn flatten(&self, first: isize) -> Result<Self> {
        op("flatten", &[self], || {
            let (kept, joined) = self.shape().split_at(resolve_axis(first, self.rank().max(1))?);
            self.reshaped(&[kept, &[count(joined)]].concat())
        })
    }

    /// Adds an axis of size 1, which is `axis` of the result.
    #[track_caller]
    pub fn unsqueeze(&self, axis: isize) -> Result<Self> {
        op("unsqueeze", &[self], || {
            let mut shape = Shape::from_slice(self.shape());
            shape.insert(resolve_axis(axis, self.rank() + 1)?, 1);
            self.reshaped(&shape)
        })
    }

    /// Removes axes of size 1.
    #[track_caller]
    pub fn squeeze(&self, axes: impl Ints) -> Result<Self> {
        op("squeeze", &[self], || {
            let axes = resolve_axes(&axes.list(), self.rank())?;
            ensure!(axes.iter().all(|&axis| self.shape()[axis] == 1), "axes {axes:?} do not all have size 1");
            self.without_axes(&axes)
        })
    }

    /// Reorders the axes: axis `i` of the result is `axes[i]`.
    #[track_caller]
    pub fn permute(&self, axes: impl Ints) -> Result<Self> {
        op("permute", &[self], || {
            let axes = axes.list();
            ensure!(axes.len() == self.rank(), "{axes:?} does not name each of the {} axes", self.rank());
            Ok(self.permuted(&resolve_axes(&axes, self.rank())?))
        })
    }

    /// Swaps two axes.
    #[track_caller]
    pub fn transpose(&self, first: isize, second: isize) -> Result<Self> {
        op("transpose", &[self], || {
            let mut axes: Shape = (0..self.rank()).collect();
            axes.swap(self.axis(first)?, self.axis(second)?);
            Ok(self.permuted(&axes))
        })
    }

    /// Swaps the last two axes.
    #[track_caller]
    pub fn t(&self) -> Result<Self> {
        op("t", &[self], || self.transpose(-2, -1))
    }

    /// Repeats axes of size 1, and adds leading ones, to reach `shape`.
    #[track_caller]
    #[doc(alias = "expand")]
    pub fn broadcast_to(&self, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        op("broadcast_to", &[self], || {
            if shape == self.shape() {
                return Ok(self.clone());
            }
            ensure!(broadcast_shapes(self.shape(), shape).as_deref() == Some(shape), "cannot reach {shape:?}");
            checked_len(shape)?;
            Ok(self.with_layout(self.layout().broadcast(shape)).made_by(Rule::Identity, &[self]))
        })
    }

    /// A range of one axis: `x.slice(1, 2..5)`.
    #[track_caller]
    #[doc(alias = "narrow")]
    pub fn slice(&self, axis: isize, range: impl SliceRange) -> Result<Self> {
        op("slice", &[self], || self.slice_step(axis, range, 1))
    }

    /// Every `step`-th position of a range of one axis.
    #[track_caller]
    pub fn slice_step(&self, axis: isize, range: impl SliceRange, step: usize) -> Result<Self> {
        op("slice_step", &[self], || {
            ensure!(step > 0, "the step must be positive");
            let axis = self.axis(axis)?;
            let size = self.shape()[axis] as isize;
            let clamp = |end: isize| (if end < 0 { end + size } else { end }).clamp(0, size) as usize;
            let (start, end) = range.ends();
            let start = clamp(start);
            let len = clamp(end).saturating_sub(start).div_ceil(step);
            Ok(self.viewed(|layout| layout.slice(axis, start, len, step as i64)))
        })
    }

    /// One position of an axis, without that axis: `x[i]` is `x.select(0, i)`.
    #[track_caller]
    pub fn select(&self, axis: isize, index: impl Int) -> Result<Self> {
        op("select", &[self], || {
            let axis = self.axis(axis)?;
            let size = self.shape()[axis] as isize;
            let index = index.get();
            ensure!((-size..size).contains(&index), "index {index} is out of range for size {size}");
            self.narrow(axis, index.rem_euclid(size) as usize, 1).without_axes(&[axis])
        })
    }

    /// Splits an axis into parts of the given sizes, which must add up to its size.
    #[track_caller]
    pub fn split(&self, axis: isize, sizes: impl AsRef<[usize]>) -> Result<Vec<Self>> {
        named("split", &[self], || {
            let sizes = sizes.as_ref();
            let axis = self.axis(axis)?;
            let total = sizes.iter().fold(0_usize, |total, &size| total.saturating_add(size));
            ensure!(total == self.shape()[axis], "sizes {sizes:?} do not add up to the size of axis {axis}");
            let part = |start: &mut usize, &size| {
                let part = self.narrow(axis, *start, size);
                *start += size;
                Some(part)
            };
            Ok(sizes.iter().scan(0, part).collect())
        })
    }

    /// Splits an axis into `N` equal parts: `let [q, k, v] = x.chunk(-1)?`.
    #[track_caller]
    pub fn chunk<const N: usize>(&self, axis: isize) -> Result<[Self; N]> {
        named("chunk", &[self], || {
            let axis = self.axis(axis)?;
            let size = self.shape()[axis];
            ensure!(N > 0 && size.is_multiple_of(N), "size {size} does not divide into {N} equal parts");
            Ok(std::array::from_fn(|part| self.narrow(axis, part * (size / N), size / N)))
        })
    }

    /// Reverses the given axes.
    #[track_caller]
    pub fn flip(&self, axes: impl Ints) -> Result<Self> {
        op("flip", &[self], || {
            let axes = resolve_axes(&axes.list(), self.rank())?;
            let reverse = |layout: Layout, &axis: &usize| {
                layout.slice(axis, layout.shape[axis].saturating_sub(1), layout.shape[axis], -1)
            };
            Ok(self.viewed(|layout| axes.iter().fold(layout.clone(), reverse)))
        })
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        if shape == self.shape() {
            return Ok(self.clone());
        }
        let view = match self.layout().reshape(shape) {
            Some(layout) => self.with_layout(layout),
            None => self.detach().copy()?.with_layout(Layout::contiguous(shape)),
        };
        Ok(view.made_by(Rule::Reshape, &[self]))
    }

    pub(crate) fn without_axes(&self, axes: &[usize]) -> Result<Self> {
        let kept = (0..self.rank()).filter(|axis| !axes.contains(axis));
        self.reshaped(&kept.map(|axis| self.shape()[axis]).collect::<Shape>())
    }

    pub(crate) fn permuted(&self, axes: &[usize]) -> Self {
        if axes.is_sorted() {
            return self.clone();
        }
        self.with_layout(self.layout().permute(axes)).made_by(Rule::Permute(Shape::from_slice(axes)), &[self])
    }

    pub(crate) fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        self.viewed(|layout| layout.slice(axis, start, len, 1))
    }

    /// The view that `change` makes of a layout, whatever its strides.
    pub(super) fn viewed(&self, change: impl Fn(&Layout) -> Layout) -> Self {
        // Judged on row-major elements: flipping a broadcast axis changes no stride, yet it reverses the gradient.
        let whole = Layout::contiguous(self.shape());
        let region = change(&whole);
        if region == whole {
            return self.unchanged();
        }
        self.with_layout(change(self.layout())).made_by(Rule::Region(region), &[self])
    }

    /// The view given by a layout over this tensor's row-major elements.
    pub(crate) fn region(&self, region: &Layout) -> Result<Self> {
        let source = if self.layout().is_contiguous() { self.detach() } else { self.detach().copy()? };
        let layout = Layout { offset: source.layout().offset + region.offset, ..region.clone() };
        Ok(source.with_layout(layout).made_by(Rule::Region(region.clone()), &[self]))
    }
}
