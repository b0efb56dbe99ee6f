//! What a run tells its caller.

use std::time::Duration;

use super::{Metrics, PlanReport, Record, Redone, TaskInfo};
use crate::distributed::Traffic;

/// What a run tells as it goes. Every rank gets them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are described with their event")]
pub enum Event<'a> {
    /// `done` of the `total` bytes of one of a `model`'s files have arrived.
    Download { model: &'a str, file: &'a str, done: u64, total: Option<u64> },
    /// The run has been fitted to the device's memory.
    Planned(&'a PlanReport),
    /// Memory ran out all the same, and the run continues with the smaller plan that this describes.
    Replanned(&'a str),
    /// The first step is next, or if the `record` has steps, the one after them. `parameters` counts the trained numbers.
    Began { record: &'a Record, info: &'a TaskInfo, parameters: usize, validation_examples: usize },
    /// The validation set has been measured within an epoch, or at step 0 if the task [asks for that](TaskInfo::validates_first).
    Evaluated { metrics: &'a Metrics },
    /// `done` of the epoch's `steps` were taken before the run was resumed. Epochs count from 1.
    EpochBegan { epoch: usize, epochs: usize, done: usize, steps: usize },
    /// `steps` more steps have been taken, up to `step`, with this mean `loss`. It comes up to four times a second.
    Stepped { step: usize, steps: usize, loss: f64, examples_per_second: f64 },
    /// The model has been measured on the validation set, and saved.
    EpochEnded { metrics: &'a Metrics, epochs: usize, cost: &'a Cost },
}

/// The cost of the part of an epoch that this process ran.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Cost {
    /// The time, with validation.
    pub time: Duration,
    /// The steps taken.
    pub steps: usize,
    /// In mixed precision, the steps that the whole run has redone so far.
    pub redone: Option<Redone>,
    /// The training throughput, without validation.
    pub examples_per_second: f64,
    /// The most memory that the device has held, with its pooled buffers.
    pub peak_bytes: u64,
    /// The communication between ranks up to its start.
    pub traffic_before: Traffic,
    /// The same up to its end.
    pub traffic_after: Traffic,
}
