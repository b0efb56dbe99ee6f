//! Losses between predictions and targets of one shape. Each is a mean, in f32.

use crate::error::ensure;
use crate::tensor::call::op;
use crate::{DType, Result, Tensor};

/// What stands for the logarithm of 0, as in PyTorch.
const LOG_OF_ZERO: f64 = -100.0;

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
            // The inner selections keep 0 / 0 out of the gradient.
            let (never, always) = (x.eq(0)?, x.eq(1)?);
            let yes = never.where_cond(LOG_OF_ZERO, never.where_cond(1, x)?.log())?;
            let no = always.where_cond(LOG_OF_ZERO, always.where_cond(0, x)?.neg()?.log1p())?;
            no.mul(targets - 1)?.sub(yes * targets)
        })
    }

    /// The mean cross-entropy between the sigmoid of these logits and `targets` from 0 to 1.
    #[track_caller]
    pub fn binary_cross_entropy_with_logits(&self, targets: &Self) -> Result<Self> {
        self.mean_loss("binary_cross_entropy_with_logits", targets, |x, targets| {
            x.softplus()?.mul(1 - targets)?.add(x.neg()?.softplus()? * targets)
        })
    }

    /// [`cross_entropy`](Self::cross_entropy) with a probability for each class in place of a label.
    #[track_caller]
    pub fn soft_cross_entropy(&self, targets: &Self) -> Result<Self> {
        self.mean_loss("soft_cross_entropy", targets, |x, targets| {
            // A class that is masked with -infinity and has no weight adds nothing.
            let logs = x.log_softmax(-1)?;
            logs.is_inf()?.logical_and(targets.eq(0))?.where_cond(0, logs)?.mul(targets)?.sum(-1)?.neg()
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
            // Broadcasting [n, 1] against [n] would train on every pair, in silence.
            ensure!(self.shape() == targets.shape(), "the predictions and the targets must have the same shape");
            each(&self.cast(DType::F32)?, &targets.cast(DType::F32)?)?.mean(..)
        })
    }
}
