//! What a task gives for a batch: its loss, and its named metrics.

use crate::{Result, Tensor};

/// A figure that a task reports beside its loss, as declared in [`TaskInfo::metrics`](super::TaskInfo::metrics).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Metric {
    name: String,
    /// If the figure is the root of the mean, what that is multiplied by.
    root_scale: Option<f64>,
    pub(super) unit: Option<&'static str>,
    pub(super) is_in_training: bool,
    pub(super) is_in_validation: bool,
    pub(super) is_maximised: bool,
}

impl Metric {
    /// The mean of the values that each [`Loss`] gives under `name`, over an epoch and over the validation set.
    pub fn mean(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            root_scale: None,
            unit: None,
            is_in_training: true,
            is_in_validation: true,
            is_maximised: false,
        }
    }

    /// The root of that mean, times `scale`: for squared errors, the RMSE.
    pub fn root_mean(name: impl Into<String>, scale: f64) -> Self {
        Self { root_scale: Some(scale), ..Self::mean(name) }
    }

    /// Only [`Task::validate`](super::Task::validate) gives it, so it costs a training step nothing.
    pub fn validation_only(self) -> Self {
        Self { is_in_training: false, ..self }
    }

    /// It is not measured on the validation set.
    pub fn training_only(self) -> Self {
        Self { is_in_validation: false, ..self }
    }

    /// Has reports say what it is a mean over, such as a `token`, where a reader might expect examples.
    pub fn per(self, unit: &'static str) -> Self {
        Self { unit: Some(unit), ..self }
    }

    /// If this is a task's first metric, its best epoch is that in which this is highest, and not its loss lowest.
    pub fn maximised(self) -> Self {
        Self { is_maximised: true, ..self }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The figure, from the mean of the values.
    pub(super) fn figure(&self, mean: f64) -> f64 {
        self.root_scale.map_or(mean, |scale| mean.sqrt() * scale)
    }
}

/// A batch's loss, and its values of the task's [`Metric`]s.
#[derive(Debug)]
#[must_use]
pub struct Loss {
    pub(super) mean: Tensor,
    pub(super) values: Vec<MetricValues>,
}

#[derive(Debug)]
pub struct MetricValues {
    pub name: String,
    values: Tensor,
    is_a_sum: bool,
}

impl Loss {
    /// `mean` is a scalar: the loss averaged over the batch's [weight](super::Task::weight).
    pub fn new(mean: Tensor) -> Self {
        Self { mean, values: Vec::new() }
    }

    /// Adds a metric, which for this batch is the mean of `values`: one for each example, say, or a scalar.
    pub fn with_metric(mut self, name: &str, values: Tensor) -> Self {
        self.values.push(MetricValues { name: name.into(), values: values.detach(), is_a_sum: false });
        self
    }

    /// Adds a metric, which for this batch is `sum` over its weight: a count of right tokens, say.
    pub fn with_metric_sum(mut self, name: &str, sum: Tensor) -> Self {
        self.values.push(MetricValues { name: name.into(), values: sum.detach(), is_a_sum: true });
        self
    }
}

impl MetricValues {
    /// The batch's mean times its `weight`. A count stays an integer, and so exact.
    pub fn weighted_sum(&self, weight: f64) -> Result<Tensor> {
        let is_float = self.values.dtype().is_float();
        let sum = if is_float { self.values.cast(crate::DType::F32)?.sum(..)? } else { self.values.sum(..)? };
        let count = self.values.len() as f64;
        if self.is_a_sum || count == weight { Ok(sum) } else { sum.mul(weight / count) }
    }
}
