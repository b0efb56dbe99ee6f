//! Softmax and normalisation. Each is composed of primitives that the planner fuses into one
//! dispatch over rows, and has a gradient rule of its own so that nothing in between is stored.

use super::Tensor;
use super::call::op;
use super::tape::{Rule, is_tracking, no_grad};
use crate::error::ensure;
use crate::kernel::Reduction::{Max, Sum};
use crate::layout::Shape;
use crate::{DType, Result};

/// What a normalisation measures, in f32, with the normalised axes kept.
pub struct Statistics {
    pub mean: Tensor,
    pub variance: Tensor,
}

impl Statistics {
    /// The reciprocal of the standard deviation.
    pub fn scale(&self, epsilon: f64) -> Result<Tensor> {
        self.variance.add(epsilon)?.rsqrt()
    }
}

impl Tensor {
    /// `exp(x) / sum(exp(x))` along an axis.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        op("softmax", &[self], || {
            let (x, axis) = (self.as_float()?, self.axis(axis)?);
            let result = x.detach().in_f32(|x| {
                let weights = x.sub(x.reduce(Max, &[axis]))?.exp()?;
                weights.div(weights.reduce(Sum, &[axis]))
            })?;
            if x.dtype() == DType::F32 {
                return Ok(result.made_by(Rule::Softmax(axis), &[&x]));
            }
            // A weight too small for f16 can still have a gradient that is not, so this works from the input.
            Ok(result.with_rule(&[&x.clone()], move |_, dy| {
                let y = x.cast(DType::F32)?.softmax(axis as isize)?;
                y.mul(dy.sub(y.mul(dy)?.reduce(Sum, &[axis])))
            }))
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), without its underflow.
    #[track_caller]
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        op("log_softmax", &[self], || {
            let (x, axis) = (self.as_float()?, self.axis(axis)?);
            let result = x.detach().in_f32(|x| {
                let shifted = x.sub(x.reduce(Max, &[axis]))?;
                shifted.sub(shifted.exp()?.reduce(Sum, &[axis])?.log())
            })?;
            Ok(result.made_by(Rule::LogSoftmax(axis), &[&x]))
        })
    }

    /// Gives the last axis mean 0 and variance 1, then scales it by `weight` and adds `bias`.
    #[track_caller]
    pub fn layer_norm(&self, weight: &Self, bias: &Self, epsilon: f64) -> Result<Self> {
        op("layer_norm", &[self, weight, bias], || {
            let width = [self.size(-1)?];
            ensure!(weight.shape() == width && bias.shape() == width, "the weight and bias must have shape {width:?}");
            let (x, weight, last) = (self.as_float()?, weight.clone(), [self.rank() - 1]);
            let (centred, statistics) = x.detach().centred(&last)?;
            let (scale, mean) = (statistics.scale(epsilon)?, statistics.mean);
            let result = centred.mul(&scale)?.mul(weight.detach())?.add(bias.detach())?.cast(x.dtype())?;
            Ok(result.with_rule(&[&x.clone(), &weight.clone(), bias], move |place, dy| {
                // Each gradient works the normalised values out again, so they are never stored or rounded to f16.
                let dy = dy.cast(DType::F32)?;
                let (centred, scale) = if is_tracking() {
                    let (centred, statistics) = x.centred(&last)?;
                    (centred, statistics.scale(epsilon)?)
                } else {
                    (x.cast(DType::F32)?.sub(&mean)?, scale.clone())
                };
                let y = centred.mul(&scale)?;
                match place {
                    0 => {
                        let dy = dy.mul(&weight)?;
                        let (shift, stretch) = (dy.average(&last)?, dy.mul(&y)?.average(&last)?);
                        dy.sub(shift)?.sub(y.mul(stretch))?.mul(scale)
                    }
                    1 => dy.mul(y),
                    _ => Ok(dy),
                }
            }))
        })
    }

    /// Mean 0 and variance 1 over `axes`, which must be in order.
    pub(crate) fn normalised(&self, axes: &[usize], epsilon: f64) -> Result<(Self, Statistics)> {
        let x = self.as_float()?;
        let (centred, statistics) = no_grad(|| x.centred(axes))?;
        let scale = statistics.scale(epsilon)?;
        let rule = Rule::Normalise { axes: Shape::from_slice(axes), epsilon };
        Ok((centred.mul(&scale)?.cast(x.dtype())?.made_keeping(rule, &[&x], vec![scale]), statistics))
    }

    /// The distance from the mean, in f32.
    pub(crate) fn centred(&self, axes: &[usize]) -> Result<(Self, Statistics)> {
        let x = self.cast(DType::F32)?;
        let mean = x.average(axes)?;
        let centred = x.sub(&mean)?;
        let variance = centred.square()?.average(axes)?;
        Ok((centred, Statistics { mean, variance }))
    }
}
