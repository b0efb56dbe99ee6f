//! Floats with an extended exponent range, for products whose factors may be grouped in any way.
//!
//! In `[0, 1e30, 1e30]` the last two overflow together, and 0 times that is NaN. With the exponent held apart, no
//! part of a product overflows or underflows.

use super::Tensor;
use crate::Result;

/// What one unit of the exponent stands for. A power of two, so that scaling is exact.
const UNIT: f64 = (1_u64 << 60) as f64;
/// A mantissa lies within this factor of 1, so the product of two is at most one unit away.
const RANGE: f64 = (1 << 30) as f64;

/// The numbers `mantissa * UNIT^exponent`, in f32 and i32.
pub struct Wide {
    mantissa: Tensor,
    exponent: Tensor,
}

impl Wide {
    pub fn new(x: &Tensor) -> Result<Self> {
        let exponent = Tensor::full(x.shape(), 0, x.device())?;
        // An f32 can need an exponent of up to ±2.
        Self { mantissa: x.clone(), exponent }.rescaled()?.rescaled()
    }

    pub fn times(&self, other: &Self) -> Result<Self> {
        Self { mantissa: self.mantissa.mul(&other.mantissa)?, exponent: self.exponent.add(&other.exponent)? }.rescaled()
    }

    /// The nearest f32.
    pub fn value(&self) -> Result<Tensor> {
        // Past an exponent of ±3, every value is already zero or infinite.
        (0..3).try_fold(self.mantissa.clone(), |x, done| {
            self.exponent.gt(done)?.where_cond(x.mul(UNIT), self.exponent.lt(-done)?.where_cond(x.div(UNIT), &x))
        })
    }

    pub fn narrow(&self, axis: usize, start: usize, len: usize) -> Self {
        Self { mantissa: self.mantissa.narrow(axis, start, len), exponent: self.exponent.narrow(axis, start, len) }
    }

    pub fn followed_by(&self, other: &Self, axis: usize) -> Result<Self> {
        let join = |first: &Tensor, second: &Tensor| Tensor::concat(&[first, second], axis as isize);
        Ok(Self { mantissa: join(&self.mantissa, &other.mantissa)?, exponent: join(&self.exponent, &other.exponent)? })
    }

    /// For each element, the product of the others along `axes`. Halving needs no division, so zeros are no trouble.
    pub fn others(&self, axes: &[usize]) -> Result<Self> {
        let Some((&axis, rest)) = axes.split_first() else { return Self::new(&self.mantissa.ones_like()) };
        let size = self.mantissa.shape()[axis];
        if size <= 1 {
            return self.others(rest);
        }
        let even = self.followed_by(&Self::new(&self.mantissa.narrow(axis, 0, size % 2).ones_like())?, axis)?;
        let half = size.div_ceil(2);
        let [first, second] = [0, half].map(|start| even.narrow(axis, start, half));
        let outside = first.times(&second)?.others(axes)?;
        Ok(outside.times(&second)?.followed_by(&outside.times(&first)?, axis)?.narrow(axis, 0, size))
    }

    fn rescaled(self) -> Result<Self> {
        let Self { mantissa, exponent } = self;
        let size = mantissa.detach().abs()?;
        // Scaling a zero would scale its gradient out of range.
        let large = size.gt(RANGE)?;
        let small = size.lt(1.0 / RANGE)?.logical_and(size.gt(0))?;
        Ok(Self {
            mantissa: large.where_cond(mantissa.div(UNIT), small.where_cond(mantissa.mul(UNIT), &mantissa))?,
            exponent: exponent.add(large)?.sub(small)?,
        })
    }
}
