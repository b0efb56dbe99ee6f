//! Constructors.

use super::call::op;
use super::{Tensor, checked_len};
use crate::backend::Upload;
use crate::dtype::{Element, Word};
use crate::error::ensure;
use crate::graph::{Inputs, Node, Op, View};
use crate::layout::{Layout, Shape};
use crate::{DType, Device, Error, Result};

/// Integer uploads up to this many elements stay on the host too, where they can be checked as indices.
const MAX_HOST_COPY: usize = 1 << 20;

/// An [`Element`], or arrays, slices or `Vec`s of them to any depth. An `f64` becomes an `f32`, and a `usize` an `i32`.
pub trait Nested: Flatten {}
impl<T: Flatten + ?Sized> Nested for T {}

pub trait Flatten {
    #[doc(hidden)]
    const DTYPE: DType;
    #[doc(hidden)]
    const RANK: usize;

    /// Appends the elements, and fills in or checks the sizes.
    #[doc(hidden)]
    fn flatten(&self, sizes: &mut [Option<usize>], words: &mut Vec<u32>) -> Result<()>;

    /// The value, if this is a number.
    #[doc(hidden)]
    fn number(&self) -> Option<f64> {
        None
    }
}

macro_rules! scalars {
    ($($scalar:ty as $element:ty),+) => {$(
        impl Flatten for $scalar {
            const DTYPE: DType = <$element as Element>::DTYPE;
            const RANK: usize = 0;

            fn flatten(&self, _: &mut [Option<usize>], words: &mut Vec<u32>) -> Result<()> {
                words.push((*self as $element).to_word());
                Ok(())
            }

            fn number(&self) -> Option<f64> {
                Some((*self).into())
            }
        }
    )+};
}
scalars!(f32 as f32, f64 as f32, half::f16 as half::f16, i32 as i32, bool as bool);

impl Flatten for usize {
    const DTYPE: DType = DType::I32;
    const RANK: usize = 0;

    fn flatten(&self, sizes: &mut [Option<usize>], words: &mut Vec<u32>) -> Result<()> {
        ensure!(*self <= i32::MAX as usize, "{self} does not fit in an i32");
        (*self as i32).flatten(sizes, words)
    }

    fn number(&self) -> Option<f64> {
        i32::try_from(*self).ok()?.number()
    }
}

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty),+) => {$(
        impl<T: Flatten, $($generics)*> Flatten for $list {
            const DTYPE: DType = T::DTYPE;
            const RANK: usize = T::RANK + 1;

            fn flatten(&self, sizes: &mut [Option<usize>], words: &mut Vec<u32>) -> Result<()> {
                ensure!(*sizes[0].get_or_insert(self.len()) == self.len(), "the rows have different lengths");
                self.iter().try_for_each(|row| row.flatten(&mut sizes[1..], words))
            }
        }
    )+};
}
lists!([] &[T], [] Vec<T>, [] &Vec<T>, [const N: usize] [T; N], [const N: usize] &[T; N]);

impl Tensor {
    /// A tensor from a scalar or from nested arrays: `Tensor::new([[1.0, 2.0], [3.0, 4.0]], &device)`.
    #[track_caller]
    pub fn new<N: Nested>(values: N, device: &Device) -> Result<Self> {
        op("Tensor::new", &[], || {
            let mut sizes = vec![None; N::RANK];
            let mut words = Vec::new();
            values.flatten(&mut sizes, &mut words)?;
            let shape: Shape = sizes.iter().map(|size| size.unwrap_or(0)).collect();
            Self::from_words(&words, N::DTYPE, &shape, device)
        })
    }

    /// A tensor from row-major elements.
    #[track_caller]
    pub fn from_slice<T: Element>(values: &[T], shape: impl AsRef<[usize]>, device: &Device) -> Result<Self> {
        op("from_slice", &[], || {
            let words = crate::error::gather(values.iter().map(|value| value.to_word()))?;
            Self::from_words(&words, T::DTYPE, shape.as_ref(), device)
        })
    }

    pub(crate) fn from_words(words: &[u32], dtype: DType, shape: &[usize], device: &Device) -> Result<Self> {
        let len = checked_len(shape)?;
        ensure!(words.len() == len, "shape {shape:?} holds {len} elements, but there are {}", words.len());
        device.backend().check_fits(len, dtype)?;
        if len == 0 {
            return Ok(Self::constant(0.0, dtype, shape, device));
        }
        let keeps_copy = dtype == DType::I32 && len <= MAX_HOST_COPY;
        let copy = || crate::error::gather(words.iter().map(|word| word.cast_signed())).map(Vec::into_boxed_slice);
        let host_copy = keeps_copy.then(copy).transpose()?;
        let node = Node::stored(device.upload(words, len, dtype, Upload::Usual)?, dtype, len, host_copy);
        Ok(Self::from_parts(View { node, layout: Layout::contiguous(shape) }, device, None))
    }

    /// `value` in every position, with its dtype. It takes no memory.
    #[track_caller]
    pub fn full<N: Nested>(shape: impl AsRef<[usize]>, value: N, device: &Device) -> Result<Self> {
        op("full", &[], || {
            ensure!(N::RANK == 0, "the value must be a scalar");
            checked_len(shape.as_ref())?;
            device.backend().check_fits(1, N::DTYPE)?;
            let mut words = Vec::new();
            value.flatten(&mut [], &mut words)?;
            Ok(Self::constant(N::DTYPE.value(words[0]), N::DTYPE, shape.as_ref(), device))
        })
    }

    /// Zeros, as f32.
    #[track_caller]
    pub fn zeros(shape: impl AsRef<[usize]>, device: &Device) -> Result<Self> {
        op("zeros", &[], || Self::full(shape, 0.0, device))
    }

    /// Ones, as f32.
    #[track_caller]
    pub fn ones(shape: impl AsRef<[usize]>, device: &Device) -> Result<Self> {
        op("ones", &[], || Self::full(shape, 1.0, device))
    }

    /// `value`, with this tensor's shape, dtype and device.
    pub fn full_like(&self, value: f64) -> Self {
        let value = if self.dtype() == DType::F16 { half::f16::from_f32(value as f32).to_f64() } else { value };
        Self::constant(value, self.dtype(), self.shape(), self.device())
    }

    /// Zeros, with this tensor's shape, dtype and device.
    pub fn zeros_like(&self) -> Self {
        self.full_like(0.0)
    }

    /// Ones, with this tensor's shape, dtype and device.
    pub fn ones_like(&self) -> Self {
        self.full_like(1.0)
    }

    /// `start`, `start + step`, … up to but not including `end`: i32 from integers and f32 from floats.
    #[track_caller]
    pub fn arange<N: Nested>(start: N, end: N, step: N, device: &Device) -> Result<Self> {
        op("arange", &[], || {
            let [Some(start), Some(end), Some(step)] = [start, end, step].map(|given| given.number()) else {
                return Err(Error::invalid(
                    "",
                    "the start, end and step must be floats, or integers that fit in an i32",
                ));
            };
            // An f32 such as 0.3 is a little above its decimal, which must not add an element.
            let steps = (end - start) / step;
            let is_f32 = size_of::<N>() == 4 && N::DTYPE.is_float();
            let len = if is_f32 { f64::from(steps as f32).ceil() } else { steps.ceil() };
            ensure!(len.is_finite() && step.is_finite(), "cannot step from {start} to {end} by {step}");
            let indices = Self::iota(&[len as usize], device)?;
            if N::DTYPE.is_float() {
                indices.mul(step)?.add(start)
            } else {
                indices.mul(step as i32)?.add(start as i32)
            }
        })
    }

    /// `len` evenly spaced f32 values from `start` to `end`, both included.
    #[track_caller]
    pub fn linspace(start: f64, end: f64, len: usize, device: &Device) -> Result<Self> {
        op("linspace", &[], || {
            let indices = Self::iota(&[len], device)?;
            let last = len.max(2) as f64 - 1.0;
            let step = (end - start) / last;
            // Each half counts from its own end, so that both ends are exact.
            indices.le(last / 2.0)?.where_cond(indices.mul(step)?.add(start), indices.sub(last)?.mul(step)?.add(end))
        })
    }

    /// The f32 identity matrix.
    #[track_caller]
    pub fn eye(size: usize, device: &Device) -> Result<Self> {
        op("eye", &[], || Self::iota(&[size, 1], device)?.eq(Self::iota(&[size], device))?.cast(DType::F32))
    }

    /// Each element's row-major index, which takes no memory.
    pub(crate) fn iota(shape: &[usize], device: &Device) -> Result<Self> {
        let (node, _) = Node::pending(Op::Iota, Inputs::new(), DType::I32, checked_len(shape)?);
        Ok(Self::from_parts(View { node, layout: Layout::contiguous(shape) }, device, None))
    }

    /// Each element's row-major index among `axes`, with size 1 on the other axes.
    pub(crate) fn indices_along(&self, axes: &[usize]) -> Result<Self> {
        let sizes = self.shape().iter().enumerate().map(|(axis, &size)| if axes.contains(&axis) { size } else { 1 });
        Self::iota(&sizes.collect::<Shape>(), self.device())
    }
}
