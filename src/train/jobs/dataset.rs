//! A [`Dataset`] as the examples of a task.

use crate::data::{Dataset, Examples};
use crate::train::{BatchLimit, BatchRequest, Split, TaskInfo};
use crate::{Error, Result, Tensor};

/// A batch of a [`Dataset`].
pub struct Batch {
    pub inputs: Tensor,
    pub targets: Tensor,
}

/// What the built-in tasks share.
pub struct TaskData {
    pub dataset: Dataset,
    /// See [`Dataset::longest`].
    pub longest: usize,
    /// The parts of a task's info that follow from its data.
    pub info: TaskInfo,
}

impl TaskData {
    pub fn new(dataset: Dataset) -> Result<Self> {
        let info = TaskInfo {
            preparation: serde_json::to_value(&dataset.preparation).map_err(Error::job)?,
            fingerprint: dataset.train.fingerprint(),
            notes: [dataset.summary()].into_iter().chain(dataset.report.notes.clone()).collect(),
            ..TaskInfo::default()
        };
        Ok(Self { longest: dataset.longest(), info, dataset })
    }

    pub fn examples(&self, split: Split) -> &Examples {
        match split {
            Split::Training => &self.dataset.train,
            Split::Validation => &self.dataset.test,
        }
    }

    pub fn batch(&self, request: &BatchRequest) -> Result<Batch> {
        let (inputs, targets) =
            self.examples(request.split).augmented_batch(request.indices, request.seed, request.device)?;
        Ok(Batch { inputs, targets })
    }

    /// Examples of like length go together, and more of the short ones.
    pub fn micro_batches(&self, split: Split, indices: &[usize], limit: BatchLimit) -> Vec<Vec<usize>> {
        self.examples(split).grouped(indices, limit.examples, limit.longest_examples.saturating_mul(self.longest))
    }
}
