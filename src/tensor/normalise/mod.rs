//! Softmax and normalisation. Each is composed of primitives that the planner fuses into one
//! dispatch over rows, and has a gradient rule of its own so that nothing in between is stored.

mod rows;

pub use rows::Rows;

use super::Tensor;
use super::call::op;
use super::tape::Rule;
use crate::error::ensure;
use crate::kernel::Reduction::{Max, Sum};
use crate::{DType, Result};

impl Tensor {
    /// `exp(x) / sum(exp(x))` along an axis.
    #[track_caller]
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        op("softmax", &[self], || {
            let x = self.as_float()?;
            let axis = self.axis(axis)?;
            let result = x.detach().in_f32(|x| {
                let weights = x.sub(x.reduce(Max, &[axis]))?.exp()?;
                weights.div(weights.reduce(Sum, &[axis]))
            })?;
            if x.dtype() == DType::F32 {
                return Ok(result.made_by(Rule::Softmax(axis), &[&x]));
            }
            // A weight too small for f16 can still have a gradient that is not, so recompute it from the input.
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
            let x = self.as_float()?;
            let axis = self.axis(axis)?;
            let result = x.detach().in_f32(|x| {
                let shifted = x.sub(x.reduce(Max, &[axis]))?;
                shifted.sub(shifted.exp()?.reduce(Sum, &[axis])?.log())
            })?;
            Ok(result.made_by(Rule::LogSoftmax(axis), &[&x]))
        })
    }

    /// Scales each vector along `axis` to a Euclidean length of 1. One that is shorter than 1e-12 is divided by that.
    #[track_caller]
    pub fn normalize(&self, axis: isize) -> Result<Self> {
        op("normalize", &[self], || self.as_float()?.in_f32(|x| x.div(x.norm(crate::KeepDims(axis))?.maximum(1e-12))))
    }

    /// Gives the last axis mean 0 and variance 1, then scales it by `weight` and adds `bias`.
    #[track_caller]
    pub fn layer_norm(&self, weight: &Self, bias: &Self, epsilon: f64) -> Result<Self> {
        op("layer_norm", &[self, weight, bias], || {
            let width = [self.size(-1)?];
            ensure!(weight.shape() == width && bias.shape() == width, "the weight and bias must have shape {width:?}");
            Rows { rank: 1, centred: true, epsilon }.normalise(self, weight, Some(bias))
        })
    }
}
