//! How a model is trained.

use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{DType, Result};

/// The update rule.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "each is the optimiser of that name")]
pub enum Method {
    Adam,
    AdamW,
    Sgd,
}

/// How the learning rate changes after the warm-up.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Decay {
    /// Not at all.
    Constant,
    /// It falls to a tenth by the last step.
    Cosine,
}

/// The type of the activations.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// The same as the weights'.
    F32,
    /// f16 activations, with f32 weights and dynamic loss scaling.
    Mixed,
}

impl Precision {
    /// That type.
    pub fn dtype(self) -> DType {
        if self == Self::Mixed { DType::F16 } else { DType::F32 }
    }
}

/// Which model a run ends with.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    /// That of the epoch that did best on the held-out examples: by a classifier's accuracy, and else by the loss.
    Best,
    /// That of the last step.
    Last,
}

/// Everything that decides a run's weights, but for its job.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// Passes over the training examples, in all.
    pub epochs: Option<usize>,
    /// Optimiser steps, in all. With `epochs` too, the run ends at whichever comes first.
    pub steps: Option<usize>,
    /// Examples in a batch, over all ranks.
    pub batch: usize,
    /// Batches in a step.
    pub accumulate: usize,
    /// The learning rate.
    pub lr: f64,
    /// How it changes after the warm-up.
    pub schedule: Decay,
    /// Steps over which it rises from zero.
    pub warmup: usize,
    /// The update rule.
    pub optimizer: Method,
    /// SGD's momentum.
    pub momentum: f64,
    /// By default 0.01 for AdamW, and else 0.
    pub weight_decay: Option<f64>,
    /// The largest global norm of the gradients, or 0 for no clipping.
    pub clip: f64,
    /// The type of the activations.
    pub precision: Precision,
    /// Decides the first weights, the order of the examples, dropout and crops.
    pub seed: u64,
    /// Which model the run ends with.
    pub keep: Keep,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            epochs: Some(3),
            steps: None,
            batch: 128,
            accumulate: 1,
            lr: 1e-3,
            schedule: Decay::Constant,
            warmup: 0,
            optimizer: Method::Adam,
            momentum: 0.0,
            weight_decay: None,
            clip: 0.0,
            precision: Precision::F32,
            seed: 0,
            keep: Keep::Last,
        }
    }
}

impl Settings {
    pub(super) fn examples_per_step(&self) -> usize {
        self.batch.saturating_mul(self.accumulate)
    }

    pub(super) fn steps_per_epoch(&self, examples: usize) -> usize {
        examples.div_ceil(self.examples_per_step())
    }

    pub(super) fn last_step(&self, examples: usize) -> usize {
        let by_epochs = self.epochs.map(|epochs| epochs.saturating_mul(self.steps_per_epoch(examples)));
        by_epochs.into_iter().chain(self.steps).min().unwrap_or(0)
    }

    pub(super) fn check(&self) -> Result<()> {
        let length = self.epochs.into_iter().chain(self.steps).min().unwrap_or(0);
        require!(
            length.min(self.examples_per_step()) > 0,
            "--epochs or --steps, --batch and --accumulate must be 1 or more"
        );
        let amounts = [self.lr, self.momentum, self.clip, self.weight_decay.unwrap_or(0.0)];
        require!(
            amounts.iter().all(|amount| (0.0..f64::INFINITY).contains(amount)),
            "--lr, --momentum, --clip and --weight-decay must be 0 or more, not {amounts:?}"
        );
        require!(self.momentum == 0.0 || self.optimizer == Method::Sgd, "--momentum is for --optimizer sgd");
        Ok(())
    }

    /// Refuses the changes that would make the saved state or position meaningless.
    pub(super) fn check_continues(&self, saved: &Self) -> Result<()> {
        let fixed = |settings: &Self| {
            [
                ("--seed", settings.seed.to_string()),
                ("--optimizer", format!("{:?}", settings.optimizer).to_lowercase()),
                ("--keep", format!("{:?}", settings.keep).to_lowercase()),
                ("--momentum", settings.momentum.to_string()),
                ("--precision", format!("{:?}", settings.precision).to_lowercase()),
                ("--batch times --accumulate", settings.examples_per_step().to_string()),
            ]
        };
        for ((flag, was), (_, now)) in fixed(saved).into_iter().zip(fixed(self)) {
            require!(was == now, "cannot resume: the run has {flag} {was}, which cannot change to {now}");
        }
        Ok(())
    }
}
