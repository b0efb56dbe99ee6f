//! What the trainer trains. It knows no objective: a task owns its batches, and gives their loss.

use std::path::Path;

use super::{Fact, Loss, Precision, Record, Split, StepRequest, StepShare, TaskInfo};
use crate::nn::{MemoryPlan, Module, Weights, Workload};
use crate::{DType, Device, Result};

/// A model, its examples and its loss. Five items are required, and the rest have defaults.
///
/// The trainer shuffles the examples' indices, shares each step's among the ranks, and splits a share into
/// micro-batches. So the loss must be a mean to which each example adds its own part.
pub trait Task {
    /// A micro-batch, on the device. The next step's are made while the device works on this one.
    type Batch;

    /// What is trained: its parameters that are not frozen. It is put in evaluation mode for the validation set.
    fn model(&self) -> &dyn Module;

    /// The number of training examples.
    fn training_examples(&self) -> usize;

    /// Uploads some examples.
    fn batch(&self, request: &BatchRequest) -> Result<Self::Batch>;

    /// The mean loss of a training batch, with its metrics.
    fn loss(&self, batch: &Self::Batch) -> Result<Loss>;

    /// The number of validation examples, which are measured after each epoch.
    fn validation_examples(&self) -> usize {
        0
    }

    /// The mean loss of a validation batch, with its metrics. No gradient is recorded.
    fn validate(&self, batch: &Self::Batch) -> Result<Loss> {
        self.loss(batch)
    }

    /// An example's weight in the mean loss: for a loss that is a mean over tokens, its number of them.
    fn weight(&self, _split: Split, _index: usize) -> f64 {
        1.0
    }

    /// Comes before the batches of each step, and of each pass over the validation set. It is the place for what depends on the whole
    /// step, such as sampling. By default each rank gets its part of the examples.
    fn begin_step(&mut self, step: &StepRequest) -> Result<StepShare> {
        let total_weight = step.indices.iter().map(|&index| self.weight(step.split, index)).sum();
        Ok(StepShare { indices: step.own_indices().to_vec(), total_weight, ..StepShare::default() })
    }

    /// Its metrics, its files, and what tells it from another task.
    fn info(&self) -> TaskInfo {
        TaskInfo::default()
    }

    /// What a resumed run must share with the saved one, apart from its examples. It is asked of both their records, and
    /// gives `None` for that of another kind of task.
    fn facts(&self, record: &Record) -> Option<Vec<Fact>> {
        Some(vec![Fact::new("model", &record.subject)])
    }

    /// What a checkpoint holds. It may leave out frozen weights that a resumed run loads again.
    fn saved(&self) -> &dyn Module {
        self.model()
    }

    /// Writes the finished model in the run's folder, as the [`TaskInfo::files`].
    fn export(&self, folder: &Path) -> Result<()> {
        Weights::save(folder, Weights::FILE, &self.saved().state_dict())
    }

    /// The memory savings that it allows. By default those are micro-batches, unless the model has buffers, as batch
    /// norm does.
    fn workload(&self) -> Workload {
        Workload { can_split_batches: self.model().buffers().is_empty(), ..Workload::default() }
    }

    /// Has the model follow `plan`, which uses only the savings of its [`workload`](Self::workload).
    fn set_memory_plan(&mut self, _plan: &MemoryPlan) -> Result<()> {
        Ok(())
    }

    /// Has the model compute in `precision`, unless it follows its inputs' [type](BatchRequest::dtype) anyway. It is called
    /// before the first step, and around a step that is redone in f32.
    fn set_precision(&mut self, _precision: Precision) -> Result<()> {
        Ok(())
    }

    /// Splits one rank's examples of a step into micro-batches. A task may put those of like length together.
    fn micro_batches(&self, _split: Split, indices: &[usize], limit: BatchLimit) -> Vec<Vec<usize>> {
        indices.chunks(limit.longest_examples).map(<[usize]>::to_vec).collect()
    }

    /// The training example that takes the most memory, for [`Setup::fit`](super::Setup::fit).
    fn longest_example(&self) -> usize {
        0
    }
}

/// The examples that [`Task::batch`] is to upload.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BatchRequest<'a> {
    /// The set that they are in.
    pub split: Split,
    /// Their places in it.
    pub indices: &'a [usize],
    /// For augmenting training examples on the host. Each epoch has its own, which is the same on every rank.
    pub seed: Option<u64>,
    /// The type for float inputs: f16 in mixed precision.
    pub dtype: DType,
    /// Where they go.
    pub device: &'a Device,
}

/// How large a micro-batch may be.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BatchLimit {
    /// The most examples, however short.
    pub examples: usize,
    /// The memory is planned for this many of the longest example.
    pub longest_examples: usize,
}
