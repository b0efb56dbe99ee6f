//! Pooling: a reduction over a view of the input's windows.

use super::call::op;
use super::fast::max_pool::{self, Axis};
use super::tape::will_track;
use super::{ConvOptions, Pair, Tensor, checked_len};
use crate::error::ensure;
use crate::kernel::Reduction;
use crate::layout::{Shape, count, inverse};
use crate::{DType, Result};

/// How a pooling window moves: `PoolOptions::new(3).stride(2).padding(1)`. A plain size converts to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct PoolOptions {
    size: [usize; 2],
    movement: ConvOptions,
}

impl PoolOptions {
    /// Windows of `size` that touch but do not overlap.
    pub fn new(size: impl Pair) -> Self {
        Self { size: size.pair(), movement: ConvOptions::new().stride(size) }
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Pair) -> Self {
        Self { movement: self.movement.stride(stride), ..self }
    }

    /// Padding on both sides, of at most half a window. It counts in neither a maximum nor a mean.
    pub fn padding(self, padding: impl Pair) -> Self {
        Self { movement: self.movement.padding(padding), ..self }
    }

    fn padding_before(&self) -> [usize; 2] {
        self.movement.padding.map(|[before, _]| before)
    }

    fn check(&self, shape: &[usize]) -> Result<()> {
        let size = self.size;
        let padding = self.padding_before();
        ensure!(shape.len() >= 2, "needs rank 2 or more");
        self.movement.check(size)?;
        ensure!(padding[0] <= size[0] / 2 && padding[1] <= size[1] / 2, "padding {padding:?} is over half of {size:?}");
        let image = &shape[shape.len() - 2..];
        let padded = [0, 1].map(|axis| image[axis] + 2 * padding[axis]);
        ensure!(padded[0] >= size[0] && padded[1] >= size[1], "a window of {size:?} does not fit in {padded:?}");
        ensure!(!image.contains(&0), "the image is empty");
        Ok(())
    }

    /// Whether each element of `shape` is in exactly one window, with no padding.
    fn tiles(&self, shape: &[usize]) -> bool {
        let divides = shape[shape.len() - 2..].iter().zip(self.size).all(|(image, size)| image % size == 0);
        divides && self.movement.stride == self.size && self.padding_before() == [0; 2]
    }
}

impl<P: Pair> From<P> for PoolOptions {
    fn from(size: P) -> Self {
        Self::new(size)
    }
}

impl Tensor {
    /// The maximum of each window of the last two axes: `x.max_pool2d(2)`.
    /// The gradient goes to the first of equal elements, as in PyTorch.
    ///
    /// ```
    /// # use tilegrad::{Device, PoolOptions, Tensor};
    /// # let device = Device::cpu();
    /// let x = Tensor::ones([1, 1, 8, 8], &device)?;
    /// assert_eq!(x.max_pool2d(PoolOptions::new(3).stride(2).padding(1))?.shape(), [1, 1, 4, 4]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn max_pool2d(&self, options: impl Into<PoolOptions>) -> Result<Self> {
        op("max_pool2d", &[self], || {
            let options = options.into();
            options.check(self.shape())?;
            if options.tiles(self.shape()) {
                return self.max_of_tiles(options.size);
            }
            if let Some(maxima) = self.max_by_kernel(options)? {
                return Ok(maxima);
            }
            let lowest = if self.dtype() == DType::Bool { 0.0 } else { Reduction::Max.identity() };
            if !will_track(&[self]) {
                return self.reduce_windows(options, lowest, Reduction::Max);
            }
            let windows = self.detach().padded_windows(options, lowest)?;
            let taps = [self.rank(), self.rank() + 1];
            let image = Self::iota(&self.shape()[self.rank() - 2..], self.device())?;
            let found = windows.eq(windows.reduce(Reduction::Max, &taps))?.logical_or(windows.is_nan())?;
            // Padding gets the largest index, so it loses every tie.
            let indices = found.where_cond(image.padded_windows(options, i32::MAX.into()), i32::MAX)?;
            let indices = indices.reduce(Reduction::Min, &taps)?.without_axes(&taps)?;
            self.flatten(-2)?.gather(&indices.flatten(-2)?, self.rank() - 2)?.reshaped(indices.shape())
        })
    }

    /// The mean of each window of the last two axes, not counting padding.
    #[track_caller]
    pub fn avg_pool2d(&self, options: impl Into<PoolOptions>) -> Result<Self> {
        let options = options.into();
        let sums = |x: &Self| x.reduce_windows(options, 0.0, Reduction::Sum);
        op("avg_pool2d", &[self], || {
            options.check(self.shape())?;
            self.in_f32(|x| {
                if options.tiles(x.shape()) {
                    return x.reduce_tiles(options.size, Self::average);
                }
                if options.padding_before() == [0; 2] {
                    return sums(x)?.div(options.size[0] as f64 * options.size[1] as f64);
                }
                sums(x)?.div(sums(&Self::ones(&x.shape()[x.rank() - 2..], x.device())?))
            })
        })
    }

    /// Average-pools the last two axes to `size`, whatever their own: `x.adaptive_avg_pool2d(1)` is each image's mean.
    /// Windows overlap where the sizes do not divide, as in PyTorch.
    #[track_caller]
    pub fn adaptive_avg_pool2d(&self, size: impl Pair) -> Result<Self> {
        op("adaptive_avg_pool2d", &[self], || {
            ensure!(self.rank() >= 2, "needs rank 2 or more");
            let first = self.rank() - 2;
            let [down, across] = size.pair();
            let [height, width] = [first, first + 1].map(|axis| self.shape()[axis]);
            ensure!(down > 0 && across > 0, "the size must be positive, not {:?}", size.pair());
            ensure!(height > 0 && width > 0, "the image is empty");
            checked_len(&[&self.shape()[..first], &[down, across]].concat())?;
            self.in_f32(|x| match (height % down, width % across) {
                (0, 0) => x.reduce_tiles([height / down, width / across], Self::average),
                // The axis that shrinks more goes first, so that the intermediate is no larger than both input and
                // result.
                _ if down as u64 * width as u64 <= across as u64 * height as u64 => {
                    x.means_along(first, down)?.means_along(first + 1, across)
                }
                _ => x.means_along(first + 1, across)?.means_along(first, down),
            })
        })
    }

    /// The means of `count` windows that cover an axis between them.
    fn means_along(&self, axis: usize, count: usize) -> Result<Self> {
        let size = self.shape()[axis] as u64;
        let parts = count as u64;
        let starts: Vec<i32> = (0..parts).map(|part| (part * size / parts) as i32).collect();
        let ends: Vec<i32> = (1..=parts).map(|part| (part * size).div_ceil(parts) as i32).collect();
        let longest = starts.iter().zip(&ends).map(|(start, end)| (end - start) as usize).max().unwrap_or(1);
        // As `[window, tap, 1, …]`, to line up with what is taken.
        let ones = vec![1; self.rank() - axis - 1];
        let column = |bounds: &[i32]| Self::from_slice(bounds, [&[count, 1], &ones[..]].concat(), self.device());
        let starts = column(&starts)?;
        let ends = column(&ends)?;
        let indices = starts.add(Self::iota(&[&[longest], &ones[..]].concat(), self.device()))?;
        let taken = self.take(axis as isize, &indices.minimum(ends.sub(1))?.reshaped(&[count, longest])?)?;
        let sums = indices.lt(&ends)?.where_cond(taken, 0)?.reduce(Reduction::Sum, &[axis + 1])?;
        sums.div(ends.sub(starts))?.without_axes(&[axis + 1])
    }

    /// The result's axes lie in memory in the same order as the input's, and so do the gradient's.
    fn max_by_kernel(&self, options: PoolOptions) -> Result<Option<Self>> {
        let first = self.rank() - 2;
        let order = self.memory_order();
        let axes = [0, 1].map(|axis| {
            let image = self.shape()[first + axis];
            let size = options.size[axis];
            let stride = options.movement.stride[axis];
            let padding = options.padding_before()[axis];
            Axis { image, windows: (image + 2 * padding - size) / stride + 1, size, stride, padding }
        });
        let x = self.permuted(&order);
        let down = inverse(&order)[first];
        let outer = count(&x.shape()[..down]);
        let inner = count(&x.shape()[down + 2..]);
        let shape = [&x.shape()[..down], &axes.map(|axis| axis.windows), &x.shape()[down + 2..]].concat();
        let x = x.reshaped(&[outer, axes[0].image, axes[1].image, inner])?;
        let Some(mut results) = max_pool::maxima(&x, axes, will_track(&[&x]))? else { return Ok(None) };
        let mut maxima = results.remove(0);
        if let Some(indices) = results.pop() {
            maxima = maxima.with_rule(&[&x], move |_, dy| {
                if !will_track(&[dy])
                    && let Some(gradient) = max_pool::gradient(dy, &indices, axes)?
                {
                    return Ok(gradient);
                }
                let pixels = [outer, count(&axes.map(|axis| axis.image)), inner];
                let windows = [outer, count(&axes.map(|axis| axis.windows)), inner];
                let zeros = Self::constant(0.0, dy.dtype(), &pixels, dy.device());
                let sums = zeros.scatter_add(&indices.reshaped(&windows)?, &dy.reshaped(&windows)?, 1)?;
                sums.reshaped(&[outer, axes[0].image, axes[1].image, inner])
            });
        }
        Ok(Some(maxima.reshaped(&shape)?.permuted(&inverse(&order))))
    }

    fn max_of_tiles(&self, size: [usize; 2]) -> Result<Self> {
        self.reduce_tiles(size, |tiles, axes| {
            if !will_track(&[tiles]) {
                return tiles.reduce(Reduction::Max, axes);
            }
            let (best, index) = tiles.first_extreme(Reduction::Max, axes)?;
            let taps = tiles.indices_along(axes)?;
            Ok(best.with_rule(&[tiles], move |_, dy| index.eq(&taps)?.where_cond(dy, 0)))
        })
    }

    /// Reduces windows that tile the image. They are a plain reshape, whose gradient fuses with its neighbours.
    /// The result's axes lie in memory in the same order as the input's.
    fn reduce_tiles(&self, size: [usize; 2], reduce: impl Fn(&Self, &[usize]) -> Result<Self>) -> Result<Self> {
        let first = self.rank() - 2;
        let order = self.memory_order();
        let mut shape = Shape::new();
        let mut taps = Shape::new();
        for &axis in &order {
            if axis < first {
                shape.push(self.shape()[axis]);
            } else {
                shape.extend([self.shape()[axis] / size[axis - first], size[axis - first]]);
                taps.push(shape.len() - 1);
            }
        }
        let tiles = self.permuted(&order).reshaped(&shape)?;
        Ok(reduce(&tiles, &taps)?.without_axes(&taps)?.permuted(&inverse(&order)))
    }

    /// The axes in memory order: channels last for an NHWC tensor, and unchanged otherwise.
    fn memory_order(&self) -> Shape {
        let mut order: Shape = (0..self.rank()).collect();
        if self.has_channels_last() {
            order[self.rank() - 3..].rotate_left(1);
        }
        order
    }

    fn reduce_windows(&self, options: PoolOptions, fill: f64, op: Reduction) -> Result<Self> {
        let taps = [self.rank(), self.rank() + 1];
        self.padded_windows(options, fill)?.reduce(op, &taps)?.without_axes(&taps)
    }

    /// `[…, windows down, windows across, window height, window width]`.
    fn padded_windows(&self, options: PoolOptions, fill: f64) -> Result<Self> {
        self.pad(&options.movement.padding, fill)?.windows(options.size, options.movement)
    }
}
