//! Ops that move or repeat elements along one axis.

use super::call::op;
use super::{Tensor, checked_len};
use crate::Result;
use crate::layout::Shape;

impl Tensor {
    /// Moves each element `shift` positions along an axis. Those that leave at one end come back at the other.
    ///
    /// ```
    /// # use tilegrad::{Device, Tensor};
    /// let x = Tensor::new([1, 2, 3], &Device::cpu())?;
    /// assert_eq!(x.roll(0, 1)?.to_vec::<i32>()?, [3, 1, 2]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn roll(&self, axis: isize, shift: isize) -> Result<Self> {
        op("roll", &[self], || {
            let size = self.size(axis)?;
            let along = self.axis(axis)?;
            let wrapped = shift.rem_euclid(size.max(1) as isize) as usize;
            if wrapped == 0 {
                return Ok(self.clone());
            }
            Self::concat(&[self.narrow(along, size - wrapped, wrapped), self.narrow(along, 0, size - wrapped)], axis)
        })
    }

    /// Repeats each element `times` times along an axis: `[1, 2]` becomes `[1, 1, 2, 2]`.
    #[track_caller]
    pub fn repeat_interleave(&self, axis: isize, times: usize) -> Result<Self> {
        op("repeat_interleave", &[self], || {
            let axis = self.axis(axis)?;
            let mut spread = Shape::from_slice(self.shape());
            let mut shape = Shape::from_slice(self.shape());
            spread.insert(axis + 1, times);
            shape[axis] = shape[axis].saturating_mul(times);
            checked_len(&shape)?;
            self.unsqueeze(axis as isize + 1)?.broadcast_to(spread)?.reshaped(&shape)
        })
    }
}
