//! Pooling: a reduction over a view of the input's windows.

use super::call::op;
use super::tape::{Rule, will_track};
use super::{ConvOptions, Pair, Tensor};
use crate::error::ensure;
use crate::kernel::Reduction;
use crate::layout::Shape;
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

    /// A margin on both sides, of at most half a window. It takes no part in a maximum or a mean.
    pub fn padding(self, padding: impl Pair) -> Self {
        Self { movement: self.movement.padding(padding), ..self }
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
            let lowest = if self.dtype() == DType::Bool { 0.0 } else { Reduction::Max.identity() };
            self.pool(options.into(), lowest, |windows, axes| {
                if !will_track(&[windows]) {
                    return windows.reduce(Reduction::Max, axes);
                }
                let (best, place) = windows.first_extreme(Reduction::Max, axes)?;
                Ok(best.made_keeping(Rule::FirstMax(Shape::from_slice(axes)), &[windows], vec![place]))
            })
        })
    }

    /// The mean of each window of the last two axes, not counting padding.
    #[track_caller]
    pub fn avg_pool2d(&self, options: impl Into<PoolOptions>) -> Result<Self> {
        let options = options.into();
        let sums = |x: &Self| x.pool(options, 0.0, |windows, axes| windows.reduce(Reduction::Sum, axes));
        op("avg_pool2d", &[self], || {
            self.in_f32(|x| {
                let total = sums(x)?;
                if options.movement.padding == [[0; 2]; 2] {
                    return total.div(options.size[0] as f64 * options.size[1] as f64);
                }
                total.div(sums(&Self::ones(&x.shape()[x.rank() - 2..], x.device())?))
            })
        })
    }

    fn pool(
        &self,
        options: PoolOptions,
        margin: f64,
        reduce: impl Fn(&Self, &[usize]) -> Result<Self>,
    ) -> Result<Self> {
        let PoolOptions { size, movement } = options;
        ensure!(self.rank() >= 2, "needs rank 2 or more");
        movement.check(size)?;
        let padding = movement.padding.map(|[before, _]| before);
        ensure!(padding[0] <= size[0] / 2 && padding[1] <= size[1] / 2, "padding {padding:?} is over half of {size:?}");
        let (padded, first) = (self.pad(&movement.padding, margin)?, self.rank() - 2);
        let windows = padded.windows(size, movement)?;
        // In this order windows that tile the image are a plain reshape, whose gradient fuses with its neighbours.
        let order: Shape = (0..first).chain([first, first + 2, first + 1, first + 3]).collect();
        let windows = windows.permuted(&order);
        let tiles = movement.stride == size && windows.len() == padded.len();
        let windows = if tiles { padded.reshaped(windows.shape())? } else { windows };
        reduce(&windows, &[first + 1, first + 3])?.without_axes(&[first + 1, first + 3])
    }
}
