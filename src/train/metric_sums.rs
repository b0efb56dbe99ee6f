//! Adding up a task's metrics over the batches of a step, on the device.

use super::metric::MetricValues;
use super::{Metric, TaskInfo};
use crate::error::require;
use crate::{Device, Error, Result, Tensor};

pub type Figures = Vec<(&'static str, f64)>;

/// The weighted sums of some metrics.
pub struct MetricSums<'a> {
    metrics: Vec<&'a Metric>,
    /// The sums that are known from the start, and that no batch adds to.
    given: Figures,
    pub sums: Vec<Tensor>,
}

impl<'a> MetricSums<'a> {
    pub fn new(metrics: impl Iterator<Item = &'a Metric>, given: Figures, device: &Device) -> Result<Self> {
        let metrics: Vec<&Metric> = metrics.collect();
        let first_sum = |metric: &&Metric| match given.iter().find(|(name, _)| *name == metric.name()) {
            Some(&(_, sum)) => Tensor::new(sum as f32, device),
            // It is an integer until a float is added.
            None => Tensor::full([], 0, device),
        };
        Ok(Self { sums: metrics.iter().map(first_sum).collect::<Result<_>>()?, metrics, given })
    }

    pub fn add(&mut self, batch: Vec<MetricValues>, weight: f64, info: &TaskInfo) -> Result<()> {
        for MetricValues { name, .. } in &batch {
            let is_declared = info.metrics.iter().any(|metric| metric.name() == name);
            require!(is_declared, "the loss has the metric {name:?}, which is not among the metrics of Task::info");
        }
        for (metric, sum) in self.metrics.iter().zip(&mut self.sums) {
            let name = metric.name();
            if self.given.iter().any(|(other, _)| *other == name) {
                continue;
            }
            let values = batch.iter().find(|values| values.name == name);
            let values = values.ok_or_else(|| Error::job(format_args!("the loss lacks the task's metric {name:?}")))?;
            *sum = sum.add(values.weighted_sum(weight)?)?;
        }
        Ok(())
    }
}
