//! Resizing pictures.

use super::call::op;
use super::{Pair, Tensor};
use crate::error::ensure;
use crate::{DType, Result};

impl Tensor {
    /// Scales the last two axes to `size`, each new pixel from the four nearest. With `align_corners` the centres of the
    /// corner pixels stay where they are, and otherwise the picture's edges do.
    #[track_caller]
    #[doc(alias = "interpolate")]
    pub fn resize_bilinear(&self, size: impl Pair, align_corners: bool) -> Result<Self> {
        let size = size.pair();
        op("resize_bilinear", &[self], || {
            ensure!(self.rank() >= 2, "the last two axes must be the height and the width");
            let (leading, own) = self.shape().split_at(self.rank() - 2);
            ensure!(!own.contains(&0) && !size.contains(&0), "cannot scale {own:?} pixels to {size:?}");
            super::checked_len(&[leading, &size].concat())?;
            let wide = self.cast(DType::F32)?;
            wide.stretched(-1, size[1], align_corners)?
                .stretched(-2, size[0], align_corners)?
                .cast(self.dtype().or_float())
        })
    }

    fn stretched(&self, axis: isize, len: usize, align_corners: bool) -> Result<Self> {
        let own = self.size(axis)?;
        if own == len {
            return Ok(self.clone());
        }
        let source = |at: usize| match align_corners {
            true => (at * (own - 1)) as f64 / (len.max(2) - 1) as f64,
            false => ((at as f64 + 0.5) * own as f64 / len as f64 - 0.5).max(0.0),
        };
        let sources = crate::error::gather((0..len).map(source))?;
        let neighbours = |step: usize| {
            let places = Vec::from_iter(sources.iter().map(|&at| (at as usize + step).min(own - 1)));
            self.take(axis, &Self::new(places, self.device())?)
        };
        let share = Self::new(Vec::from_iter(sources.iter().map(|at| at.fract())), self.device())?;
        let share = if axis == -1 { share } else { share.unsqueeze(1)? };
        neighbours(0)?.mul(1 - &share)?.add(neighbours(1)?.mul(share))
    }
}
