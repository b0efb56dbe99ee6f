//! The flags of a training run, and the settings that they come to.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use tilegrad::DType;

use crate::device_args::DeviceArgs;

// A flag that is absent keeps the checkpoint's value, or else the subcommand's default.
#[derive(clap::Args, Debug)]
#[command(next_help_heading = "Training")]
pub struct TrainingArgs {
    /// Passes over the training examples, in all
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    epochs: Option<usize>,
    /// Optimiser steps, in all. With --epochs too, the run ends at whichever comes first
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    steps: Option<usize>,
    /// Examples in a batch, over all ranks
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    batch: Option<usize>,
    /// Batches in a step: a larger step in the memory of one batch
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    accumulate: Option<usize>,
    /// The learning rate
    #[arg(long, value_name = "X", value_parser = positive, allow_negative_numbers = true)]
    lr: Option<f64>,
    /// How the learning rate changes after the warm-up
    #[arg(long)]
    schedule: Option<Decay>,
    /// Steps over which the learning rate rises from zero
    #[arg(long, value_name = "N")]
    warmup: Option<usize>,
    /// The update rule
    #[arg(long)]
    optimizer: Option<Method>,
    /// SGD's momentum
    #[arg(long, value_name = "X", value_parser = not_negative, allow_negative_numbers = true)]
    momentum: Option<f64>,
    /// Weight decay, on every parameter [default: 0.01 for adamw, else 0]
    #[arg(long, value_name = "X", value_parser = not_negative, allow_negative_numbers = true)]
    weight_decay: Option<f64>,
    /// Clip the gradients to this global norm; 0 for no clipping
    #[arg(long, value_name = "X", value_parser = not_negative, allow_negative_numbers = true)]
    clip: Option<f64>,
    /// The type of the activations
    #[arg(long)]
    precision: Option<Precision>,
    /// Decides the first weights, the order of the examples and dropout
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Print one line of JSON for each epoch, and nothing else
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Save a checkpoint and metrics.csv here after each epoch and on Ctrl-C, and the model at the end
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    pub out: Option<PathBuf>,
    /// Also save a checkpoint every N steps
    #[arg(long, value_name = "N", value_parser = at_least_one, requires = "out", help_heading = "Output")]
    pub save_every: Option<usize>,
    /// Go on from the checkpoint in --out, with its settings unless they are given again
    #[arg(long, requires = "out", help_heading = "Output")]
    pub resume: bool,
    /// Replace the run that is in --out
    #[arg(long, requires = "out", conflicts_with = "resume", help_heading = "Output")]
    pub overwrite: bool,

    #[command(flatten)]
    pub device: DeviceArgs,
}

#[derive(ValueEnum, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[value(rename_all = "lower")]
#[serde(rename_all = "lowercase")]
pub enum Method {
    Adam,
    AdamW,
    Sgd,
}

#[derive(ValueEnum, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Decay {
    Constant,
    /// Falls to a tenth by the last step
    Cosine,
}

#[derive(ValueEnum, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    F32,
    /// f16 activations, with f32 weights and dynamic loss scaling
    Mixed,
}

impl Precision {
    pub fn dtype(self) -> DType {
        if self == Self::Mixed { DType::F16 } else { DType::F32 }
    }
}

/// Everything that decides a run's weights, but for its task.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct Settings {
    pub epochs: Option<usize>,
    pub steps: Option<usize>,
    pub batch: usize,
    pub accumulate: usize,
    pub lr: f64,
    pub schedule: Decay,
    pub warmup: usize,
    pub optimizer: Method,
    pub momentum: f64,
    pub weight_decay: Option<f64>,
    pub clip: f64,
    pub precision: Precision,
    pub seed: u64,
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
        }
    }
}

impl Settings {
    pub fn examples_per_step(&self) -> usize {
        self.batch.saturating_mul(self.accumulate)
    }

    pub fn steps_per_epoch(&self, examples: usize) -> usize {
        examples.div_ceil(self.examples_per_step())
    }

    pub fn last_step(&self, examples: usize) -> usize {
        let by_epochs = self.epochs.map(|epochs| epochs.saturating_mul(self.steps_per_epoch(examples)));
        by_epochs.into_iter().chain(self.steps).min().unwrap_or(0)
    }
}

impl TrainingArgs {
    /// `base`, with the flags that were given.
    pub fn over(&self, base: &Settings) -> Settings {
        let new_length = self.epochs.or(self.steps).is_some();
        let (epochs, steps) = if new_length { (self.epochs, self.steps) } else { (base.epochs, base.steps) };
        Settings {
            epochs,
            steps,
            batch: self.batch.unwrap_or(base.batch),
            accumulate: self.accumulate.unwrap_or(base.accumulate),
            lr: self.lr.unwrap_or(base.lr),
            schedule: self.schedule.unwrap_or(base.schedule),
            warmup: self.warmup.unwrap_or(base.warmup),
            optimizer: self.optimizer.unwrap_or(base.optimizer),
            momentum: self.momentum.unwrap_or(base.momentum),
            weight_decay: self.weight_decay.or(base.weight_decay),
            clip: self.clip.unwrap_or(base.clip),
            precision: self.precision.unwrap_or(base.precision),
            seed: self.seed.unwrap_or(base.seed),
        }
    }

    /// [`over`](Self::over), refusing the changes that would make the saved state or position meaningless.
    pub fn resuming(&self, saved: &Settings) -> Result<Settings> {
        let fixed = |settings: &Settings| {
            [
                ("--seed", settings.seed.to_string()),
                ("--optimizer", format!("{:?}", settings.optimizer).to_lowercase()),
                ("--momentum", settings.momentum.to_string()),
                ("--precision", format!("{:?}", settings.precision).to_lowercase()),
                ("--batch times --accumulate", settings.examples_per_step().to_string()),
            ]
        };
        let settings = self.over(saved);
        for ((flag, was), (_, now)) in fixed(saved).into_iter().zip(fixed(&settings)) {
            ensure!(was == now, "cannot resume: the run has {flag} {was}, which cannot change to {now}");
        }
        Ok(settings)
    }
}

pub fn at_least_one(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|&count| count >= 1).ok_or("expected a whole number, 1 or more")
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|x: &f64| x.is_finite() && *x >= 0.0).ok_or("expected a number, 0 or more")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&x| x > 0.0).ok_or("expected a number above 0, such as 0.001 or 1e-3")
}
