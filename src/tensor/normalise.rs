//! Softmax, normalisation and cross-entropy. Each is composed of primitives that the planner fuses into one
//! dispatch over rows, and has a gradient rule of its own so that nothing in between is stored.

use super::Tensor;
use super::call::op;
use super::tape::{Rule, no_grad};
use crate::error::ensure;
use crate::kernel::Reduction::{Max, Sum};
use crate::layout::Shape;
use crate::{DType, Result};

/// The label that [`Tensor::cross_entropy`] leaves out, as in PyTorch.
const IGNORED_LABEL: i32 = -100;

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
            Ok(result.made_by(Rule::Softmax(axis), &[&x]))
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
            self.normalised(&[self.rank() - 1], epsilon)?.mul(weight)?.add(bias)?.cast(self.dtype().or_float())
        })
    }

    /// Mean 0 and variance 1 over `axes`, which must be in order.
    pub(crate) fn normalised(&self, axes: &[usize], epsilon: f64) -> Result<Self> {
        let x = self.as_float()?;
        let (centred, scale) = no_grad(|| x.centred_and_scale(axes, epsilon))?;
        let rule = Rule::Normalise { axes: Shape::from_slice(axes), epsilon };
        Ok(centred.mul(&scale)?.cast(x.dtype())?.made_keeping(rule, &[&x], vec![scale]))
    }

    /// The distance from the mean, and the reciprocal of the standard deviation, in f32.
    pub(crate) fn centred_and_scale(&self, axes: &[usize], epsilon: f64) -> Result<(Self, Self)> {
        let x = self.cast(DType::F32)?;
        let centred = x.sub(x.average(axes))?;
        let scale = centred.square()?.average(axes)?.add(epsilon)?.rsqrt()?;
        Ok((centred, scale))
    }

    /// The mean cross-entropy, as f32, between these logits, `[…, classes]`, and i32 `labels`, `[…]`.
    /// A label of -100 is left out, as in PyTorch.
    #[track_caller]
    pub fn cross_entropy(&self, labels: &Self) -> Result<Self> {
        self.cross_entropy_ignoring(labels, IGNORED_LABEL)
    }

    /// [`cross_entropy`](Self::cross_entropy), leaving out the examples whose label is `ignored`.
    #[track_caller]
    pub fn cross_entropy_ignoring(&self, labels: &Self, ignored: i32) -> Result<Self> {
        op("cross_entropy", &[self, labels], || {
            let (classes, last) = (self.size(-1)?, [self.rank().saturating_sub(1)]);
            let examples = &self.shape()[..last[0]];
            ensure!(labels.shape() == examples, "the labels must have shape {examples:?}");
            let labels = labels.checked_indices(0..classes as i64, Some(ignored))?.unsqueeze(-1)?;
            let logits = self.as_float()?;
            let x = logits.detach().cast(DType::F32)?;
            let top = x.reduce(Max, &last)?;
            let log_sum = x.sub(&top)?.exp()?.reduce(Sum, &last)?.log()?;
            let chosen = labels.eq(x.places_along(&last))?.where_cond(&x, 0)?.reduce(Sum, &last)?;
            let losses = labels.ne(ignored)?.where_cond(top.sub(chosen)?.add(&log_sum), 0)?;
            // Stored, so that the three reductions above share a dispatch rather than feed the mean.
            losses.view().node.pin();
            let losses = losses.made_keeping(Rule::CrossEntropy { ignored }, &[&logits, &labels], vec![top, log_sum]);
            losses.sum(..)?.div(labels.ne(ignored)?.sum(..))
        })
    }
}
