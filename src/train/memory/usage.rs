//! What a dry run has measured, and how that is told.

use std::fmt;

use super::{StepCounts, describe};
use crate::nn::{MemoryPlan, Workload};
use crate::setting::{BATCH, MEMORY_BUDGET};
use crate::train::settings::Precision;
use crate::{Counters, Error, Result};

/// What a step on the longest examples asks of a device.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepUsage {
    /// The bytes of the frozen weights on the device.
    pub frozen_bytes: u64,
    /// The bytes of the trained weights and of the optimiser's state.
    pub trained_bytes: u64,
    /// The bytes of activations, gradients and scratch at the step's peak.
    pub working_bytes: u64,
    /// The bytes of the buffers that then wait in the pool.
    pub pooled_bytes: u64,
    /// The most bytes that wait in host RAM.
    pub host_bytes: u64,
    /// The bytes that the step uploads.
    pub uploaded_bytes: u64,
    /// The kernels that it runs.
    pub dispatches: u64,
    /// The arithmetic of its matmuls.
    pub flops: u64,
    /// The part of that on tensor cores.
    pub tensor_core_flops: u64,
}

impl StepUsage {
    /// From a device's counters around a step. `trained_bytes` of what stays on it are trained weights and their state.
    pub(crate) fn between(before: &Counters, after: &Counters, trained_bytes: u64) -> Self {
        let trained_bytes = trained_bytes.min(after.live_bytes);
        Self {
            frozen_bytes: after.live_bytes - trained_bytes,
            trained_bytes,
            working_bytes: after.peak_bytes - after.live_bytes,
            pooled_bytes: after.peak_held_bytes - after.peak_bytes,
            host_bytes: after.peak_host_bytes,
            uploaded_bytes: after.uploaded_bytes - before.uploaded_bytes,
            dispatches: after.dispatches - before.dispatches,
            flops: after.flops - before.flops,
            tensor_core_flops: after.tensor_core_flops - before.tensor_core_flops,
        }
    }

    /// The device memory that the step cannot do without. Pooled buffers can always be freed.
    pub fn needed_bytes(&self) -> u64 {
        self.frozen_bytes + self.trained_bytes + self.working_bytes
    }

    /// All that the device holds at the step's peak.
    pub fn peak_bytes(&self) -> u64 {
        self.needed_bytes() + self.pooled_bytes
    }

    /// The name and the size of each part of the peak.
    pub fn parts(&self) -> [(&'static str, u64); 4] {
        [
            ("frozen weights", self.frozen_bytes),
            ("trained weights and optimiser", self.trained_bytes),
            ("activations, gradients and scratch", self.working_bytes),
            ("buffers kept for reuse", self.pooled_bytes),
        ]
    }
}

/// The memory that a plan lacks.
#[derive(Clone, Copy, Debug)]
pub enum Shortage {
    Device { limit: u64 },
    Host { needed: u64, free: u64 },
}

/// The result of fitting a task to a device. It prints as a table of its memory, and of a step's work if it fits.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlanReport {
    /// The fastest plan that fits, or else the smallest.
    pub plan: MemoryPlan,
    /// The task's savings and sizes.
    pub workload: Workload,
    /// The run's precision.
    pub precision: Precision,
    /// The memory that it was planned for, if there is a limit.
    pub limit: Option<u64>,
    /// What a step takes with it.
    pub usage: StepUsage,
    /// If a step's uploads would outlast its arithmetic on a mid-range card, the batch at which they would be even.
    pub batch_to_match_uploads: Option<usize>,
    /// Each of the run's real steps, if a dry run has walked them.
    pub steps: Vec<StepCounts>,
    /// The buffers to set aside, if there is room for all that a step uses.
    pub(crate) buffer_sizes: Option<Vec<u64>>,
    pub(crate) shortage: Option<Shortage>,
    /// Changes of settings that would end the shortage.
    pub(crate) remedies: Vec<String>,
}

impl PlanReport {
    /// The plan's savings, in words.
    pub fn savings(&self) -> String {
        describe(&self.plan, &self.workload)
    }

    /// [`batch_to_match_uploads`](Self::batch_to_match_uploads), in words.
    pub fn advice(&self) -> Option<String> {
        let batch = BATCH.set_to(self.batch_to_match_uploads?);
        Some(format!("the uploads may take longer than the arithmetic; {batch} would even them"))
    }

    /// Fails unless it fits, with what it needs and what would fit.
    pub fn check_fits(&self) -> Result<()> {
        let mut remedies = self.remedies.clone();
        let message = match self.shortage {
            None => return Ok(()),
            Some(Shortage::Device { limit }) => {
                let needed = self.usage.needed_bytes();
                let budget = MEMORY_BUDGET.set_to(format_args!("{}MiB", needed.div_ceil(1 << 20)));
                remedies.push(format!("{budget}, on a device that has so much"));
                format!(
                    "the job does not fit: it needs {} even with {}, and there is {}. It would fit with {}",
                    in_words(needed),
                    self.savings(),
                    in_words(limit),
                    remedies.join(", or with ")
                )
            }
            Some(Shortage::Host { needed, free }) => {
                remedies.push("a smaller model".into());
                format!(
                    "the job needs {} of the host's memory, and {} is free; try {}",
                    in_words(needed),
                    in_words(free),
                    remedies.join(", or ")
                )
            }
        };
        Err(Error::DoesNotFit { message })
    }
}

impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let usage = &self.usage;
        for (name, bytes) in usage.parts() {
            writeln!(f, "{:>14}  {name}", in_words(bytes))?;
        }
        writeln!(f, "{:>14}  in all on the device", in_words(usage.peak_bytes()))?;
        write!(f, "{:>14}  on the host", in_words(usage.host_bytes))?;
        if self.shortage.is_some() {
            return Ok(());
        }
        let teraflops = usage.flops as f64 / 1e12;
        let percent = 100.0 * usage.tensor_core_flops as f64 / usage.flops.max(1) as f64;
        let dispatches = usage.dispatches;
        let uploaded = in_words(usage.uploaded_bytes);
        write!(
            f,
            "\na step  {dispatches} dispatches, {teraflops:.2} TFLOP, {percent:.1}% on tensor cores, {uploaded} uploaded"
        )?;
        if self.steps.is_empty() {
            return Ok(());
        }
        let mean = |count: fn(&StepCounts) -> u64| self.steps.iter().map(count).sum::<u64>() / self.steps.len() as u64;
        write!(
            f,
            "\nmean    of {} real steps: {} tokens, {} computed, {} dispatches, {:.2} TFLOP, {} moved, {} uploaded",
            self.steps.len(),
            mean(|step| step.tokens.tokens as u64),
            mean(|step| step.tokens.computed_tokens as u64),
            mean(|step| step.dispatches),
            mean(|step| step.flops) as f64 / 1e12,
            in_words(mean(|step| step.moved_bytes)),
            in_words(mean(|step| step.uploaded_bytes)),
        )
    }
}

fn in_words(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mebibytes @ ..1024.0 => format!("{mebibytes:.1} MiB"),
        mebibytes => format!("{:.2} GiB", mebibytes / 1024.0),
    }
}
