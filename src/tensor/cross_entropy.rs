//! Cross-entropy with labels: one dispatch over rows, with a gradient rule of its own.

use super::Tensor;
use super::call::op;
use super::fast;
use super::tape::is_tracking;
use crate::error::ensure;
use crate::kernel::Reduction::{Max, Sum};
use crate::{DType, Result};

/// The settings of [`Tensor::cross_entropy_with`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropyOptions {
    ignored: i32,
    smoothing: f64,
    per_example: bool,
    class_weights: Option<Tensor>,
}

impl Default for CrossEntropyOptions {
    fn default() -> Self {
        Self { ignored: -100, smoothing: 0.0, per_example: false, class_weights: None }
    }
}

impl CrossEntropyOptions {
    /// The mean over the examples whose label is not -100, with no smoothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Ignores the examples that have this label: PyTorch's `ignore_index`.
    pub fn ignore(self, label: i32) -> Self {
        Self { ignored: label, ..self }
    }

    /// Spreads this share of each label's probability evenly over all classes.
    pub fn label_smoothing(self, share: f64) -> Self {
        Self { smoothing: share, ..self }
    }

    /// Multiplies each class's loss by its weight, `[classes]`. The mean is then over the labels' weights, as in PyTorch.
    pub fn class_weights(self, weights: &Tensor) -> Self {
        Self { class_weights: Some(weights.detach()), ..self }
    }

    /// Whether to give each example's loss in place of their mean. An ignored example's is 0.
    pub fn per_example(self, on: bool) -> Self {
        Self { per_example: on, ..self }
    }
}

impl Tensor {
    /// The mean cross-entropy, as f32, between these logits, `[…, classes]`, and i32 `labels`, `[…]`.
    /// A label of -100 is ignored, as in PyTorch.
    ///
    /// ```
    /// # use tilegrad::{Device, Tensor};
    /// # let device = Device::cpu();
    /// let loss = Tensor::zeros([2, 4], &device)?.cross_entropy(&Tensor::new([0, 3], &device)?)?;
    /// assert!((loss.item::<f32>()? - 4.0_f32.ln()).abs() < 1e-5);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn cross_entropy(&self, labels: &Self) -> Result<Self> {
        self.cross_entropy_with(labels, CrossEntropyOptions::new())
    }

    /// [`cross_entropy`](Self::cross_entropy) with another label to ignore, with smoothing, or for each example.
    #[track_caller]
    pub fn cross_entropy_with(&self, labels: &Self, options: CrossEntropyOptions) -> Result<Self> {
        op("cross_entropy", &[self, labels], || {
            let CrossEntropyOptions { ignored, smoothing, per_example, .. } = options;
            ensure!((0.0..=1.0).contains(&smoothing), "label smoothing {smoothing} is not between 0 and 1");
            if let Some(weights) = &options.class_weights {
                return self.weighted_cross_entropy(labels, weights, &options);
            }
            let classes = self.size(-1)?;
            let last = [self.rank().saturating_sub(1)];
            let examples = &self.shape()[..last[0]];
            ensure!(labels.shape() == examples, "the labels must have shape {examples:?}");
            let labels = labels.checked_indices(0..classes as i64, Some(ignored))?.unsqueeze(-1)?;
            let logits = self.as_float()?;
            let counted = labels.ne(ignored)?;
            let [losses, row_max, log_sum] = logits.detach().row_losses(&labels, ignored, smoothing)?;
            let losses = losses.with_rule(&[&logits.clone()], move |_, dy| {
                let x = logits.cast(DType::F32)?;
                let labels = labels.broadcast_to(logits.shape())?;
                let counted = labels.ne(ignored)?;
                let probabilities = match is_tracking() {
                    true => counted.where_cond(&x, 0)?.softmax(-1)?,
                    false => x.sub(&row_max)?.sub(&log_sum)?.exp()?,
                };
                let share = smoothing / classes as f64;
                let targets = labels.eq(x.indices_along(&last))?.where_cond(1.0 - smoothing + share, share)?;
                // Select, and do not multiply by 0: an ignored example must contribute nothing, even if it is NaN.
                counted.where_cond(probabilities.sub(targets)?.mul(dy), 0)
            });
            if per_example { losses.squeeze(-1) } else { losses.sum_of_positives()?.div(counted.sum(..)) }
        })
    }

    fn weighted_cross_entropy(&self, labels: &Self, weights: &Self, options: &CrossEntropyOptions) -> Result<Self> {
        let classes = self.size(-1)?;
        let ignored = options.ignored;
        let smoothing = options.smoothing;
        ensure!(
            weights.shape() == [classes],
            "the class weights must have shape [{classes}], not {:?}",
            weights.shape()
        );
        let unweighted =
            self.cross_entropy_with(labels, CrossEntropyOptions::new().ignore(ignored).per_example(true))?;
        let counted = labels.ne(ignored)?;
        let weights = weights.cast(DType::F32)?;
        let label_weights = counted.where_cond(weights.take(0, &counted.where_cond(labels, 0)?), 0)?;
        let mut losses = unweighted.mul(&label_weights)?;
        if smoothing > 0.0 {
            let uniform_term =
                counted.unsqueeze(-1)?.where_cond(self.cast(DType::F32), 0)?.log_softmax(-1)?.mul(weights)?.mean(-1)?;
            losses = losses.mul(1.0 - smoothing)?.sub(counted.where_cond(uniform_term, 0)?.mul(smoothing))?;
        }
        if options.per_example { Ok(losses) } else { losses.sum(..)?.div(label_weights.sum(..)) }
    }

    /// For each row of these logits: its loss, its maximum, and `log(sum(exp(logit - maximum)))`.
    fn row_losses(&self, labels: &Self, ignored: i32, smoothing: f64) -> Result<[Self; 3]> {
        if let Some(results) = fast::log_sum::losses(self, labels, ignored, smoothing)? {
            return Ok(results);
        }
        let x = self.cast(DType::F32)?;
        let last = [self.rank() - 1];
        let row_max = x.reduce(Max, &last)?;
        let shifted = x.sub(&row_max)?;
        let log_sum = shifted.exp()?.reduce(Sum, &last)?.log()?;
        let chosen = labels.eq(x.indices_along(&last))?.where_cond(&x, 0)?.reduce(Sum, &last)?.sub(&row_max)?;
        let expected = match smoothing {
            0.0 => chosen,
            1.0 => shifted.average(&last)?,
            _ => chosen.mul(1.0 - smoothing)?.add(shifted.average(&last)?.mul(smoothing))?,
        };
        let losses = labels.ne(ignored)?.where_cond(log_sum.sub(expected), 0)?;
        Ok([losses, row_max, log_sum])
    }
}
