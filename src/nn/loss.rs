//! Losses between predictions and targets of one shape. Each is a mean, in f32.

use crate::error::ensure;
use crate::tensor::call::op;
use crate::{DType, KeepDims, Result, Tensor};

/// What stands for the logarithm of 0, as in PyTorch.
const LOG_OF_ZERO: f64 = -100.0;
/// The smallest denominator in binary cross-entropy's gradient, as in PyTorch.
const MIN_DENOMINATOR: f64 = 1e-12;

impl Tensor {
    /// The mean squared difference from `targets`.
    #[track_caller]
    pub fn mse_loss(&self, targets: &Self) -> Result<Self> {
        self.mean_loss("mse_loss", targets, |x, targets| (x - targets)?.square())
    }

    /// The mean absolute difference from `targets`.
    #[track_caller]
    pub fn l1_loss(&self, targets: &Self) -> Result<Self> {
        self.mean_loss("l1_loss", targets, |x, targets| (x - targets)?.abs())
    }

    /// The mean Huber loss: half the squared difference up to `delta`, and linear beyond it.
    #[track_caller]
    pub fn huber_loss(&self, targets: &Self, delta: f64) -> Result<Self> {
        self.mean_loss("huber_loss", targets, |x, targets| {
            ensure!(delta > 0.0, "delta must be positive, not {delta}");
            let distance = (x - targets)?.abs()?;
            let near = distance.minimum(delta)?;
            &near * (distance - &near * 0.5)
        })
    }

    /// The mean cross-entropy between these probabilities and `targets` from 0 to 1.
    /// [`binary_cross_entropy_with_logits`](Self::binary_cross_entropy_with_logits) is more accurate.
    #[track_caller]
    pub fn binary_cross_entropy(&self, targets: &Self) -> Result<Self> {
        self.mean_loss("binary_cross_entropy", targets, |x, targets| {
            let p = x.detach();
            let t = targets.detach();
            let log_p = p.log()?.maximum(LOG_OF_ZERO)?;
            let log_not_p = p.neg()?.log1p()?.maximum(LOG_OF_ZERO)?;
            let losses = log_not_p.mul(&t - 1)?.sub(log_p * t)?;
            let p = x.clone();
            let t = targets.clone();
            // The clamp on the logarithms has no gradient, so the worst predictions would get none.
            Ok(losses.with_rule(&[x, targets], move |index, dy| match index {
                0 => dy * ((&p - &t)? / p.mul(1 - &p)?.maximum(MIN_DENOMINATOR)),
                _ => dy * (p.neg()?.log1p()? - p.log()),
            }))
        })
    }

    /// The mean cross-entropy between the sigmoid of these logits and `targets` from 0 to 1.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(&self, targets: &Self) -> Result<Self> {
        self.mean_loss("binary_cross_entropy_with_logits", targets, |x, targets| {
            weighted(&x.softplus()?, &(1 - targets)?)?.add(weighted(&x.neg()?.softplus()?, targets))
        })
    }

    /// [`cross_entropy`](Self::cross_entropy) with a probability for each class in place of a label.
    #[track_caller]
    pub fn soft_cross_entropy(&self, targets: &Self) -> Result<Self> {
        self.mean_loss("soft_cross_entropy", targets, |x, targets| {
            let x = without_unweighted(x, &targets.any(KeepDims(-1))?)?;
            weighted(&x.log_softmax(-1)?, targets)?.sum(-1)?.neg()
        })
    }

    /// The Kullback-Leibler divergence of these log-probabilities from the probabilities `targets`: summed over the last
    /// axis, which has the classes, and averaged over the others. For `[batch, classes]` it is PyTorch's `batchmean`.
    #[track_caller]
    pub fn kl_div(&self, targets: &Self) -> Result<Self> {
        self.mean_loss("kl_div", targets, |x, targets| {
            let log_targets = targets.ne(0)?.where_cond(targets, 1)?.log()?;
            weighted(&log_targets.sub(x)?, targets)?.sum(-1)
        })
    }

    #[track_caller]
    fn mean_loss(
        &self,
        name: &'static str,
        targets: &Self,
        each: impl FnOnce(&Self, &Self) -> Result<Self>,
    ) -> Result<Self> {
        op(name, &[self, targets], || {
            // Broadcasting [n, 1] against [n] would train on every pair, with no error.
            ensure!(self.shape() == targets.shape(), "the predictions and the targets must have the same shape");
            each(&self.cast(DType::F32)?, &targets.cast(DType::F32)?)?.mean(..)
        })
    }
}

/// `terms * weights`, where a term of weight 0 contributes nothing even if it is infinite or NaN.
fn weighted(terms: &Tensor, weights: &Tensor) -> Result<Tensor> {
    without_unweighted(terms, weights)?.mul(weights)
}

/// Zeroes the terms that have no weight and are not finite. The finite ones stay, for the weights' gradient.
fn without_unweighted(terms: &Tensor, weights: &Tensor) -> Result<Tensor> {
    terms.is_finite()?.logical_or(weights)?.where_cond(terms, 0)
}
