//! The forms that arguments can take. The traits here are sealed.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo, RangeToInclusive};

use smallvec::SmallVec;

use super::Tensor;
use crate::error::ensure;
use crate::layout::Shape;
use crate::{DType, Device, Error, Result};

type IntList = SmallVec<[isize; 8]>;

/// An `i32`, `i64`, `isize` or `usize`.
pub trait Int: sealed::Int {}
impl<T: sealed::Int> Int for T {}

/// A list of integers: one [`Int`], or an array, slice or `Vec` of them.
pub trait Ints: sealed::Ints {}
impl<T: sealed::Ints> Ints for T {}

/// The axes to reduce: any [`Ints`], `..` for all of them, or either inside [`KeepDims`].
pub trait Axes: sealed::Axes {}
impl<T: sealed::Axes> Axes for T {}

/// A range of positions, as in Python: `2..5`, `2..=4`, `1..`, `..-1`. An end past the axis is clamped.
pub trait SliceRange: sealed::SliceRange {}
impl<T: sealed::SliceRange> SliceRange for T {}

/// The other side of an elementwise op: a tensor, a `Result` of one, an `f32`, `f64`, `i32` or `usize`, or a `bool`.
/// A number takes the tensor's float type, so it never widens it. In a comparison it is rounded to that type.
#[diagnostic::on_unimplemented(note = "an operand is a Tensor, a Result<Tensor>, an f32, f64, i32 or usize, or a bool")]
pub trait Operand: sealed::Operand {}
impl<T: sealed::Operand> Operand for T {}

/// Keeps reduced axes with size 1: `x.sum(KeepDims(-1))`.
#[derive(Clone, Copy, Debug)]
pub struct KeepDims<A>(pub A);

pub(super) mod sealed {
    use super::{DType, Device, IntList, Result, Tensor};

    pub trait Int: Copy {
        fn get(self) -> isize;
    }

    pub trait Ints {
        fn list(&self) -> IntList;
    }

    pub trait Axes {
        /// The axes to reduce, or `None` for all of them.
        fn chosen(&self) -> Option<IntList>;

        fn keeps_dims(&self) -> bool {
            false
        }
    }

    pub trait SliceRange {
        /// The start and the exclusive end. Either may be negative, to count from the end of the axis.
        fn ends(&self) -> (isize, isize);
    }

    pub trait Operand {
        /// The dtype, if this is a tensor.
        fn tensor_dtype(&self) -> Option<DType> {
            None
        }

        /// Converts this to a tensor, to be combined with one of dtype `partner`.
        fn beside(self, partner: DType, device: &Device) -> Result<Tensor>;
    }
}

macro_rules! ints {
    ($($int:ty),+) => {$(
        impl sealed::Int for $int {
            fn get(self) -> isize {
                (self as i128).clamp(isize::MIN as i128, isize::MAX as i128) as isize
            }
        }

        impl sealed::Ints for $int {
            fn list(&self) -> IntList {
                [*self].list()
            }
        }
    )+};
}
ints!(i32, i64, isize, usize);

impl<T: Int> sealed::Ints for [T] {
    fn list(&self) -> IntList {
        self.iter().map(|int| int.get()).collect()
    }
}

impl<T: Int, const N: usize> sealed::Ints for [T; N] {
    fn list(&self) -> IntList {
        self[..].list()
    }
}

impl<T: Int> sealed::Ints for Vec<T> {
    fn list(&self) -> IntList {
        self[..].list()
    }
}

impl<T: sealed::Ints + ?Sized> sealed::Ints for &T {
    fn list(&self) -> IntList {
        (**self).list()
    }
}

impl<T: sealed::Ints> sealed::Axes for T {
    fn chosen(&self) -> Option<IntList> {
        Some(self.list())
    }
}

impl sealed::Axes for RangeFull {
    fn chosen(&self) -> Option<IntList> {
        None
    }
}

impl<A: sealed::Axes> sealed::Axes for KeepDims<A> {
    fn chosen(&self) -> Option<IntList> {
        self.0.chosen()
    }

    fn keeps_dims(&self) -> bool {
        true
    }
}

impl<T: Int> sealed::SliceRange for Range<T> {
    fn ends(&self) -> (isize, isize) {
        (self.start.get(), self.end.get())
    }
}

impl<T: Int> sealed::SliceRange for RangeFrom<T> {
    fn ends(&self) -> (isize, isize) {
        (self.start.get(), isize::MAX)
    }
}

impl<T: Int> sealed::SliceRange for RangeTo<T> {
    fn ends(&self) -> (isize, isize) {
        (0, self.end.get())
    }
}

impl<T: Int> sealed::SliceRange for RangeInclusive<T> {
    fn ends(&self) -> (isize, isize) {
        let (_, end) = (..=*self.end()).ends();
        (self.start().get(), end)
    }
}

impl<T: Int> sealed::SliceRange for RangeToInclusive<T> {
    fn ends(&self) -> (isize, isize) {
        (0, if self.end.get() == -1 { isize::MAX } else { self.end.get().saturating_add(1) })
    }
}

impl sealed::SliceRange for RangeFull {
    fn ends(&self) -> (isize, isize) {
        (0, isize::MAX)
    }
}

macro_rules! operands {
    (tensors: $($tensor:ty => $get:expr),+; scalars: $($scalar:ty => $dtype:expr),+) => {
        $(impl sealed::Operand for $tensor {
            fn tensor_dtype(&self) -> Option<DType> {
                $get(self).ok().map(|tensor: Tensor| tensor.dtype())
            }

            fn beside(self, _: DType, _: &Device) -> Result<Tensor> {
                $get(&self)
            }
        })+
        $(impl sealed::Operand for $scalar {
            fn beside(self, partner: DType, device: &Device) -> Result<Tensor> {
                let dtype = if partner.is_float() { partner } else { partner.promote($dtype) };
                Ok(Tensor::constant(self.into(), dtype, &[], device))
            }
        })+
    };
}

fn shared(tensor: &Tensor) -> Result<Tensor> {
    Ok(tensor.clone())
}

operands! {
    tensors: Tensor => shared, &Tensor => shared, Result<Tensor> => Result::clone;
    scalars: f32 => DType::F32, f64 => DType::F32, i32 => DType::I32, bool => DType::Bool
}

impl sealed::Operand for usize {
    fn beside(self, partner: DType, device: &Device) -> Result<Tensor> {
        if partner.is_float() {
            return (self as f64).beside(partner, device);
        }
        let too_large = |_| Error::invalid("an operand", format!("{self} does not fit in an i32"));
        i32::try_from(self).map_err(too_large)?.beside(partner, device)
    }
}

pub fn resolve_axis(axis: isize, rank: usize) -> Result<usize> {
    let resolved = if axis < 0 { axis + rank as isize } else { axis };
    ensure!((0..rank as isize).contains(&resolved), "axis {axis} is out of range for rank {rank}");
    Ok(resolved as usize)
}

/// Distinct axes, in the order given.
pub fn resolve_axes(axes: &[isize], rank: usize) -> Result<Shape> {
    let mut resolved = Shape::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        ensure!(!resolved.contains(&axis), "axis {axis} appears twice in {axes:?}");
        resolved.push(axis);
    }
    Ok(resolved)
}
