//! How a model is trained.

use serde::{Deserialize, Serialize};

use super::Fact;
use crate::error::require;
use crate::optim::Schedule;
use crate::setting::{
    ACCUMULATE, BATCH, CLIP, EPOCHS, KEEP, LR, MOMENTUM, OPTIMIZER, SEED, STEPS, WARMUP, WEIGHT_DECAY,
};
use crate::{DType, Result};

/// An optimiser.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
#[expect(missing_docs, reason = "each is the optimiser of that name")]
pub enum OptimizerKind {
    Adam,
    AdamW,
    Sgd,
}

/// How the learning rate changes after the warm-up.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum LrSchedule {
    /// It stays as it is.
    Constant,
    /// It falls to a tenth by the last step.
    Cosine,
}

/// The type of the activations.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    /// f32 throughout.
    F32,
    /// f16 activations, with f32 weights and dynamic loss scaling. A step that overflows is redone.
    Mixed,
}

impl Precision {
    /// The type of the activations.
    pub fn dtype(self) -> DType {
        if self == Self::Mixed { DType::F16 } else { DType::F32 }
    }
}

/// Which model a run ends with.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Keep {
    /// That of the evaluation, after an epoch or [within one](Settings::eval_every), that did best on the validation set: by the task's [maximised](super::Metric::maximised) metric, such as
    /// a classifier's accuracy, and else by the loss.
    Best,
    /// The last step's.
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
    /// Gradient accumulation: batches in a step.
    pub accumulate: usize,
    /// The learning rate.
    pub lr: f64,
    /// How it changes after the warm-up.
    pub schedule: LrSchedule,
    /// Steps over which it rises from zero.
    pub warmup: usize,
    /// A share of the run's steps, below 1, for the warm-up to take if that is longer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub warmup_share: f64,
    /// The optimiser.
    pub optimizer: OptimizerKind,
    /// SGD's momentum.
    pub momentum: f64,
    /// The weight decay: by default 0.01 for AdamW, and else 0.
    pub weight_decay: Option<f64>,
    /// The largest global norm of the gradients, or 0 for no clipping.
    pub clip: f64,
    /// The type of the activations.
    pub precision: Precision,
    /// Seeds the initial weights, the order of the examples, dropout and crops.
    pub seed: u64,
    /// Which model the run ends with.
    pub keep: Keep,
    /// Also measure the validation set every so many steps, unless that is 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub eval_every: usize,
    /// Early stopping: end the run after so many evaluations that are no better than the best, unless that is 0.
    #[serde(default, skip_serializing_if = "is_default")]
    pub patience: usize,
}

pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            epochs: Some(3),
            steps: None,
            batch: 128,
            accumulate: 1,
            lr: 1e-3,
            schedule: LrSchedule::Constant,
            warmup: 0,
            warmup_share: 0.0,
            optimizer: OptimizerKind::Adam,
            momentum: 0.0,
            weight_decay: None,
            clip: 0.0,
            precision: Precision::F32,
            seed: 0,
            keep: Keep::Last,
            eval_every: 0,
            patience: 0,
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

    /// The learning rate of the step that follows so many of the `total`.
    pub(super) fn rate(&self, steps: usize, total: usize) -> f64 {
        let floor = if self.schedule == LrSchedule::Cosine { self.lr / 10.0 } else { self.lr };
        let warmup = self.warmup.max((self.warmup_share * total as f64).ceil() as usize);
        Schedule::cosine(self.lr, floor, total).warm_up(warmup).rate(steps)
    }

    /// A seed for the `index`th shuffle or step, far from those of runs with neighbouring seeds.
    pub(super) fn seed_for(&self, index: usize) -> u64 {
        self.seed.rotate_left(32).wrapping_add(index as u64)
    }

    pub(super) fn check(&self) -> Result<()> {
        let length = self.epochs.into_iter().chain(self.steps).min().unwrap_or(0);
        require!(
            length.min(self.examples_per_step()) > 0,
            "{EPOCHS} or {STEPS}, {BATCH} and {ACCUMULATE} must be 1 or more"
        );
        let amounts = [self.lr, self.momentum, self.clip, self.weight_decay.unwrap_or(0.0)];
        require!(
            amounts.iter().all(|amount| (0.0..f64::INFINITY).contains(amount)),
            "{LR}, {MOMENTUM}, {CLIP} and {WEIGHT_DECAY} must be 0 or more, not {amounts:?}"
        );
        require!((0.0..1.0).contains(&self.warmup_share), "{WARMUP} must be a whole number, or a share below 1");
        require!(
            self.momentum == 0.0 || self.optimizer == OptimizerKind::Sgd,
            "{MOMENTUM} is for {}",
            OPTIMIZER.set_to("sgd")
        );
        Ok(())
    }

    /// Refuses the changes that would make the saved state or position meaningless.
    pub(super) fn check_continues(&self, saved: &Self) -> Result<()> {
        let fixed = |settings: &Self| {
            [
                Fact::new(SEED, settings.seed),
                Fact::new(OPTIMIZER, format!("{:?}", settings.optimizer).to_lowercase()),
                Fact::new(KEEP, format!("{:?}", settings.keep).to_lowercase()),
                Fact::new(MOMENTUM, settings.momentum),
                Fact::new(format_args!("{BATCH} times {ACCUMULATE}"), settings.examples_per_step()),
            ]
        };
        for (was, now) in fixed(saved).into_iter().zip(fixed(self)) {
            require!(
                was == now,
                "cannot resume: the run has {} {}, which cannot change to {}",
                was.name,
                was.value,
                now.value
            );
        }
        Ok(())
    }
}
