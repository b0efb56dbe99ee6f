//! Supervised learning, as the trainer sees it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::backbone::Network;
use super::head::Head;
use crate::nn::{Module, Workload};
use crate::train::jobs::dataset::{Batch, TaskData};
use crate::train::jobs::subject::{self, ClassifierSpec, Subject};
use crate::train::{BatchLimit, BatchRequest, Fact, Loss, Precision, Record, Split, Task, TaskInfo};
use crate::{DType, Result, Tensor};

/// The task of [`Classify`](super::Classify).
pub struct Supervised {
    pub(super) network: Box<dyn Network>,
    pub(super) head: Head,
    pub(super) data: Arc<TaskData>,
    pub(super) trains_only_the_head: bool,
    pub(super) can_split_batches: bool,
    pub(super) activations: DType,
    /// The folder of a pretrained model.
    pub(super) source: Option<PathBuf>,
    /// The pretrained model, as it was named.
    pub(super) base_model: Option<String>,
}

impl Supervised {
    fn outputs(&self, inputs: &Tensor) -> Result<Tensor> {
        let are_tokens = !inputs.dtype().is_float();
        self.network.layers().forward(&if are_tokens { inputs.clone() } else { inputs.cast(self.activations)? })
    }
}

impl Task for Supervised {
    type Batch = Batch;

    /// A frozen backbone is left out, so that it stays in evaluation mode.
    fn model(&self) -> &dyn Module {
        if self.trains_only_the_head { self.network.trained_when_frozen() } else { self.network.layers() }
    }

    fn training_examples(&self) -> usize {
        self.data.dataset.train.len()
    }

    fn validation_examples(&self) -> usize {
        self.data.dataset.test.len()
    }

    fn batch(&self, request: &BatchRequest) -> Result<Batch> {
        self.data.batch(request)
    }

    fn loss(&self, batch: &Batch) -> Result<Loss> {
        self.head.loss(&self.outputs(&batch.inputs)?, &batch.targets).map(Loss::new)
    }

    fn validate(&self, batch: &Batch) -> Result<Loss> {
        self.head.loss_with_score(&self.outputs(&batch.inputs)?, &batch.targets)
    }

    fn info(&self) -> TaskInfo {
        let shape = self.data.dataset.train.shape().to_vec();
        let spec = ClassifierSpec { network: self.network.spec(), shape, outputs: self.head.outputs() };
        let subject = Subject::Classifier(spec);
        TaskInfo {
            card: Some(subject.card(self.base_model.clone())),
            metrics: vec![self.head.score()],
            validation_name: "test",
            subject: subject.to_json(),
            files: self.network.files().into_iter().map(Into::into).collect(),
            source: self.source.clone(),
            ..self.data.info.clone()
        }
    }

    fn facts(&self, record: &Record) -> Option<Vec<Fact>> {
        subject::facts(record)
    }

    fn saved(&self) -> &dyn Module {
        self.network.saved()
    }

    fn export(&self, folder: &Path) -> Result<()> {
        self.network.export(folder)
    }

    fn workload(&self) -> Workload {
        let tokens = Some(self.data.longest).filter(|&longest| longest > 1);
        Workload { can_split_batches: self.can_split_batches, tokens, ..Workload::default() }
    }

    fn set_precision(&mut self, precision: Precision) -> Result<()> {
        self.activations = precision.dtype();
        self.network.set_activations(precision.dtype());
        Ok(())
    }

    fn micro_batches(&self, split: Split, indices: &[usize], limit: BatchLimit) -> Vec<Vec<usize>> {
        self.data.micro_batches(split, indices, limit)
    }

    fn longest_example(&self) -> usize {
        self.data.dataset.train.longest_index()
    }
}
