//! How a task begins a step: with work that belongs to the whole of it, such as sampling.

use serde_json::Value;

use crate::distributed::World;
use crate::{Error, Result};

/// One of a task's two sets of examples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// The training set.
    Training,
    /// The validation set.
    Validation,
}

/// A training step, or a pass over the validation set, for [`Task::begin_step`](super::Task::begin_step).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepRequest<'a> {
    /// The set that its examples are in.
    pub split: Split,
    /// Their places in it, on all ranks.
    pub indices: &'a [usize],
    /// How many steps have been taken. A step that is redone is begun again, with the same number.
    pub number: usize,
    /// For this step alone. It is the same on every rank.
    pub seed: u64,
    /// The ranks that share it.
    pub world: &'a World,
}

/// One rank's part of a step.
#[derive(Clone, Debug, Default)]
pub struct StepShare {
    /// What is to be split into micro-batches. They need not be the examples' own indices, since only the task reads them.
    pub indices: Vec<usize>,
    /// The weight of what has no loss and no gradient, and so is not among those.
    pub idle_weight: f64,
    /// The weight of the whole step, over all ranks.
    pub total_weight: f64,
    /// The means over the whole step of those metrics that no batch has.
    pub figures: Vec<(&'static str, f64)>,
    /// JSON objects for `samples.jsonl`, if the task [runs its model](super::TaskInfo::begins_steps_with_model) here.
    pub samples: Vec<Value>,
}

impl StepRequest<'_> {
    /// This rank's part of the `indices`.
    pub fn own_indices(&self) -> &[usize] {
        &self.indices[self.world.share(self.indices.len())]
    }

    /// Gives `outcome`, unless it is an error on any rank. That error, if it is passed on, has the run saved before it ends. Every
    /// rank must call it.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let mut failures = vec![0.0; self.world.size()];
        failures[self.world.rank()] = f64::from(outcome.is_err());
        self.world.sum(&mut failures)?;
        let Some(rank) = failures.iter().position(|&failed| failed > 0.0) else { return outcome };
        // The first rank to end ends them all, so each must know the cause.
        let message = outcome.as_ref().err().filter(|_| rank == self.world.rank()).map(Error::to_string);
        let mut bytes = Vec::from_iter(message.unwrap_or_default().bytes().map(f64::from));
        bytes.resize(1 << 10, 0.0);
        self.world.sum(&mut bytes)?;
        let bytes = Vec::from_iter(bytes.into_iter().map(|byte| byte as u8).take_while(|&byte| byte != 0));
        let on_another = || Error::job(format_args!("on rank {rank}: {}", String::from_utf8_lossy(&bytes)));
        Err(Error::Halted { cause: Box::new(outcome.err().unwrap_or_else(on_another)) })
    }
}
