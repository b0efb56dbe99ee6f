//! Resizing images.

use super::call::op;
use super::{Pair, Tensor};
use crate::error::ensure;
use crate::{DType, Result};

impl Tensor {
    /// Resizes the last two axes to `size` by bilinear interpolation. With `align_corners` the centres of the corner
    /// pixels stay where they are, and otherwise the image's edges do.
    #[track_caller]
    #[doc(alias = "interpolate")]
    pub fn resize_bilinear(&self, size: impl Pair, align_corners: bool) -> Result<Self> {
        let size = size.pair();
        op("resize_bilinear", &[self], || {
            ensure!(self.rank() >= 2, "the last two axes must be the height and the width");
            let (leading, old_size) = self.shape().split_at(self.rank() - 2);
            ensure!(!old_size.contains(&0) && !size.contains(&0), "cannot scale {old_size:?} pixels to {size:?}");
            super::checked_len(&[leading, &size].concat())?;
            let [height, width] = size;
            let wide = self.cast(DType::F32)?;
            let resized = wide.interpolated(-1, width, align_corners)?.interpolated(-2, height, align_corners)?;
            resized.cast(self.dtype().or_float())
        })
    }

    fn interpolated(&self, axis: isize, len: usize, align_corners: bool) -> Result<Self> {
        let old_len = self.size(axis)?;
        if old_len == len {
            return Ok(self.clone());
        }
        let source = |at: usize| match align_corners {
            true => (at * (old_len - 1)) as f64 / (len.max(2) - 1) as f64,
            false => ((at as f64 + 0.5) * old_len as f64 / len as f64 - 0.5).max(0.0),
        };
        let sources = crate::error::gather((0..len).map(source))?;
        let neighbours = |step: usize| {
            let indices = Vec::from_iter(sources.iter().map(|&at| (at as usize + step).min(old_len - 1)));
            self.take(axis, &Self::new(indices, self.device())?)
        };
        let fraction = Self::new(Vec::from_iter(sources.iter().map(|at| at.fract())), self.device())?;
        let fraction = if axis == -1 { fraction } else { fraction.unsqueeze(1)? };
        neighbours(0)?.mul(1 - &fraction)?.add(neighbours(1)?.mul(fraction))
    }
}
