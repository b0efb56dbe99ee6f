//! A [`Dataset`] as the examples of a task.

use std::sync::Arc;

use crate::data::{Dataset, Examples, TextExample};
use crate::error::require;
use crate::setting::CONTEXT;
use crate::train::{BatchLimit, BatchRequest, Split, TaskInfo};
use crate::{Error, Result, Tensor};

/// The most tokens in an example: as many as were `asked` for, or else the `usual` number, up to the `model`'s context length.
pub fn context_within(asked: Option<usize>, usual: usize, model: usize) -> Result<usize> {
    let context = asked.unwrap_or(usual.min(model));
    require!(context <= model, "{} is past the model's context length, {model}", CONTEXT.set_to(context));
    Ok(context)
}

/// A batch of a [`Dataset`].
pub struct Batch {
    pub inputs: Tensor,
    pub targets: Tensor,
}

/// What the built-in tasks share.
pub struct TaskData {
    pub dataset: Dataset,
    /// The padded length of the example that the memory is planned for.
    pub longest: usize,
    /// The parts of a task's info that follow from its data.
    pub info: TaskInfo,
}

impl TaskData {
    pub fn new(dataset: Dataset, longest: usize) -> Result<Self> {
        let info = TaskInfo {
            preparation: serde_json::to_value(&dataset.preparation).map_err(Error::job)?,
            fingerprint: dataset.train.fingerprint(),
            notes: [dataset.summary()].into_iter().chain(dataset.report.notes.clone()).collect(),
            ..TaskInfo::default()
        };
        Ok(Self { longest, info, dataset })
    }

    pub fn examples(&self, split: Split) -> &Examples {
        match split {
            Split::Training => &self.dataset.train,
            Split::Validation => &self.dataset.test,
        }
    }

    /// A language model's example. In a large training set, one that turns out to have nothing to learn gives way to the next.
    pub fn texts(&self, split: Split, index: usize) -> Result<Vec<Arc<TextExample>>> {
        let examples = self.examples(split);
        for index in (index..examples.len()).chain(0..index) {
            let texts = examples.texts(index)?;
            if !texts.is_empty() || split == Split::Validation {
                return Ok(texts);
            }
        }
        Err(Error::job("no training example has anything to learn"))
    }

    /// The [`texts`](Self::texts) of several.
    pub fn all_texts(&self, split: Split, indices: &[usize]) -> Result<Vec<Arc<TextExample>>> {
        Ok(indices.iter().map(|&index| self.texts(split, index)).collect::<Result<Vec<_>>>()?.concat())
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
