//! Ops that build a tensor out of parts.

use std::borrow::Borrow;

use smallvec::smallvec;

use super::args::resolve_axis;
use super::call::op;
use super::tape::Rule;
use super::{Tensor, checked_len};
use crate::error::ensure;
use crate::graph::{Inputs, Op};
use crate::layout::{Layout, Shape};
use crate::{DType, Device, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Repeat {
    /// `[1, 2]` becomes `[1, 2, 1, 2]`.
    WholeAxis,
    /// `[1, 2]` becomes `[1, 1, 2, 2]`.
    EachElement,
}

impl Tensor {
    /// Joins tensors along an existing axis.
    #[track_caller]
    #[doc(alias = "cat")]
    pub fn concat(tensors: &[impl Borrow<Self>], axis: isize) -> Result<Self> {
        let parts: Vec<&Self> = tensors.iter().map(Borrow::borrow).collect();
        op("concat", &parts, || {
            ensure!(!parts.is_empty(), "there are no tensors");
            let axis = parts[0].axis(axis)?;
            let mut shape = Shape::from_slice(parts[0].shape());
            let mut total = 0_usize;
            let mut dtype = parts[0].dtype();
            for part in &parts {
                ensure!(part.rank() == shape.len(), "the ranks differ");
                shape[axis] = part.shape()[axis];
                ensure!(part.shape() == &shape[..], "the shapes differ on an axis other than {axis}");
                total = total.saturating_add(shape[axis]);
                dtype = dtype.promote(part.dtype());
            }
            shape[axis] = total;
            let mut joined = Self::uninitialised(dtype, &shape, parts[0].device())?;
            let mut start = 0;
            let mut promoted = Vec::new();
            for part in &parts {
                let part = part.cast(dtype)?;
                let len = part.shape()[axis];
                joined = joined.write_region(Layout::contiguous(&shape).slice(axis, start, len, 1), &part.detach())?;
                start += len;
                promoted.push(part);
            }
            let sizes = promoted.iter().map(|part| part.shape()[axis]).collect();
            Ok(joined.made_by(Rule::Concat { axis, sizes }, &promoted.iter().collect::<Vec<_>>()))
        })
    }

    /// Joins tensors of one shape along a new axis.
    #[track_caller]
    pub fn stack(tensors: &[impl Borrow<Self>], axis: isize) -> Result<Self> {
        let parts: Vec<&Self> = tensors.iter().map(Borrow::borrow).collect();
        op("stack", &parts, || {
            ensure!(parts.windows(2).all(|pair| pair[0].shape() == pair[1].shape()), "the shapes differ");
            Self::concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis)
        })
    }

    /// This tensor with `values` written along `axis` from `start`. The other axes must match.
    ///
    /// If nothing else holds this tensor when the work runs, its buffer is written in place:
    /// `cache = cache.slice_update(2, position, &keys)?` moves only the new keys.
    #[track_caller]
    pub fn slice_update(&self, axis: isize, start: usize, values: &Self) -> Result<Self> {
        op("slice_update", &[self, values], || {
            ensure!(values.rank() == self.rank(), "the ranks differ");
            ensure!(self.dtype().takes(values.dtype()), "the values would have to be narrowed; cast them first");
            let axis = resolve_axis(axis, self.rank())?;
            let len = values.shape()[axis];
            ensure!(start.saturating_add(len) <= self.shape()[axis], "{len} values from {start} overrun axis {axis}");
            let region = Layout::contiguous(self.shape()).slice(axis, start, len, 1);
            ensure!(&region.shape[..] == values.shape(), "the shapes differ on an axis other than {axis}");
            self.write_region(region, &values.cast(self.dtype())?)
        })
    }

    /// Surrounds the tensor with `value`: `[before, after]` for each of the last `pads.len()` axes, in order.
    #[track_caller]
    pub fn pad(&self, pads: &[[usize; 2]], value: f64) -> Result<Self> {
        op("pad", &[self], || {
            ensure!(pads.len() <= self.rank(), "there are pads for {} axes", pads.len());
            let padded_axes = || (self.rank() - pads.len()..).zip(pads);
            let mut shape = Shape::from_slice(self.shape());
            for (axis, &[before, after]) in padded_axes() {
                shape[axis] = shape[axis].saturating_add(before).saturating_add(after);
            }
            checked_len(&shape)?;
            let mut region = Layout::contiguous(&shape);
            for (axis, &[before, _]) in padded_axes() {
                region = region.slice(axis, before, self.shape()[axis], 1);
            }
            Self::constant(value, self.dtype(), &shape, self.device()).write_region(region, self)
        })
    }

    /// Repeats the whole tensor, as NumPy's `tile`: `repeats` lines up with the last axes.
    #[track_caller]
    pub fn tile(&self, repeats: impl AsRef<[usize]>) -> Result<Self> {
        op("tile", &[self], || self.repeat(repeats.as_ref(), Repeat::WholeAxis))
    }

    /// Enlarges the last two axes by repeating each element `scale` times along each.
    #[track_caller]
    pub fn upsample_nearest2d(&self, scale: impl super::Pair) -> Result<Self> {
        op("upsample_nearest2d", &[self], || {
            ensure!(self.rank() >= 2, "needs rank 2 or more");
            ensure!(!scale.pair().contains(&0), "the scale must be positive");
            self.repeat(&scale.pair(), Repeat::EachElement)
        })
    }

    /// Repeats each axis as a whole, or element by element.
    fn repeat(&self, repeats: &[usize], mode: Repeat) -> Result<Self> {
        let each_element = mode == Repeat::EachElement;
        let rank = self.rank().max(repeats.len());
        let aligned = |sizes: &[usize], axis: usize| (axis + sizes.len()).checked_sub(rank).map_or(1, |at| sizes[at]);
        let mut spaced = Shape::new();
        let mut spread = Shape::new();
        let mut shape = Shape::new();
        for axis in 0..rank {
            let size = aligned(self.shape(), axis);
            let times = aligned(repeats, axis);
            spaced.extend(if each_element { [size, 1] } else { [1, size] });
            spread.extend(if each_element { [size, times] } else { [times, size] });
            shape.push(size.saturating_mul(times));
        }
        self.reshaped(&spaced)?.broadcast_to(spread)?.reshaped(&shape)
    }

    /// Memory for [`update`](Self::update)s to fill.
    pub(crate) fn uninitialised(dtype: DType, shape: &[usize], device: &Device) -> Result<Self> {
        Self::record(Op::Uninitialised, Inputs::new(), dtype, shape, device)
    }

    /// A row-major copy that is materialised at this point of the program, and never fused into its readers.
    pub(crate) fn stored_copy(&self) -> Result<Self> {
        let target = Self::uninitialised(self.dtype(), self.shape(), self.device())?;
        let op = Op::Update { region: Box::new(Layout::contiguous(self.shape())), add: false };
        let inputs = smallvec![target.view().clone(), self.view().clone()];
        Ok(Self::record(op, inputs, self.dtype(), self.shape(), self.device())?.made_by(Rule::Identity, &[self]))
    }

    /// This tensor with `values` written to a region of its row-major elements. The region must not overlap itself.
    pub(crate) fn write_region(&self, region: Layout, values: &Self) -> Result<Self> {
        self.update(region, values, false)
    }

    /// This tensor with `values` added to a region of its row-major elements.
    pub(crate) fn add_to_region(&self, region: Layout, values: &Self) -> Result<Self> {
        self.update(region, values, true)
    }

    /// Writes or adds `values` to a region of this tensor's row-major elements. Only sums may overlap.
    pub(crate) fn update(&self, region: Layout, values: &Self, add: bool) -> Result<Self> {
        if values.is_empty() {
            return Ok(self.clone());
        }
        if !add && region.is_whole(self.len()) {
            return values.reshaped(self.shape());
        }
        if let Some(axis) = region.overlapping_axis() {
            let add_part = |sum: Self, at| sum.update(region.slice(axis, at, 1, 1), &values.narrow(axis, at, 1), add);
            return (0..region.shape[axis]).try_fold(self.clone(), add_part);
        }
        let op = Op::Update { region: Box::new(region.clone()), add };
        let inputs = smallvec![self.view().clone(), values.view().clone()];
        let updated = Self::record(op, inputs, self.dtype(), self.shape(), self.device())?;
        Ok(updated.made_by(Rule::Update { region, add }, &[self, values]))
    }
}
