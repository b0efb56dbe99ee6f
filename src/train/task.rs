//! What the trainer trains. It knows no objective: a task owns its batches, and gives their loss.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Fact, Loss, Metric, Metrics, Precision, Record};
use crate::error::require;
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

/// One of a task's two sets of examples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// The training set.
    Training,
    /// The validation set.
    Validation,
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

/// What a [`Task`] tells of itself.
#[derive(Clone, Debug)]
pub struct TaskInfo {
    /// The metrics that its losses have. The first, on the validation set, is the run's score.
    pub metrics: Vec<Metric>,
    /// What reports call the validation set: by default `validation`.
    pub validation_name: &'static str,
    /// Whether to measure the validation loss before the first step too, as for a pretrained model.
    pub validates_first: bool,
    /// What the model is, such as its name. It is saved with the run, and by default must be the same to resume.
    pub subject: Value,
    /// How the examples were prepared. It is saved with the run, for a resumed one and for predicting.
    pub preparation: Value,
    /// A checksum of the examples. A run resumes only with the same one, and the same number of examples.
    pub fingerprint: u32,
    /// The names of the files that [`Task::export`] writes.
    pub files: Vec<String>,
    /// The folder that the model was loaded from, which a run may replace only if it is asked to.
    pub source: Option<PathBuf>,
    /// Lines for the user, such as what became of the data.
    pub notes: Vec<String>,
}

impl Default for TaskInfo {
    fn default() -> Self {
        Self {
            metrics: Vec::new(),
            validation_name: "validation",
            validates_first: false,
            subject: Value::Null,
            preparation: Value::Null,
            fingerprint: 0,
            files: vec![Weights::FILE.into()],
            source: None,
            notes: Vec::new(),
        }
    }
}

impl TaskInfo {
    /// The name under which a figure of the validation set is reported, such as `validation_accuracy`.
    pub fn validation_key(&self, name: &str) -> String {
        format!("{}_{name}", self.validation_name)
    }

    /// An epoch's figures after its training loss, under their names in `metrics.csv` and in JSON. Those of the validation
    /// set are `None` if there is none.
    pub fn figures(&self, metrics: &Metrics) -> Vec<(String, Option<f64>)> {
        let named = |key: String| {
            let figure = metrics.named.get(&key).copied();
            (key, figure)
        };
        let mut figures = Vec::from_iter(self.training_metrics().map(|metric| named(metric.name().into())));
        figures.push((self.validation_key("loss"), metrics.validation_loss));
        if let [first, others @ ..] = &self.metrics[..] {
            figures.push((self.validation_key(first.name()), metrics.score));
            figures.extend(others.iter().map(|metric| named(self.validation_key(metric.name()))));
        }
        figures
    }

    /// A metric's name is a column of a CSV file, and a key beside the trainer's own.
    pub(super) fn check_metrics(&self) -> Result<()> {
        let mut taken = vec!["epoch", "step", "loss"];
        for name in self.metrics.iter().map(Metric::name) {
            let is_a_word = !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_');
            require!(is_a_word, "a metric's name must be letters, digits and underscores, and not {name:?}");
            require!(!taken.contains(&name), "the metric's name {name:?} is taken");
            taken.push(name);
        }
        Ok(())
    }

    pub(super) fn maximises_score(&self) -> bool {
        self.metrics.first().is_some_and(|metric| metric.is_maximised)
    }

    pub(super) fn training_metrics(&self) -> impl Iterator<Item = &Metric> {
        self.metrics.iter().filter(|metric| metric.is_in_training)
    }
}
