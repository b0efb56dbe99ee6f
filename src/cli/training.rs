//! The flags that `train` and `finetune` share, and running a job with them.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::device_args::{DeviceArgs, DeviceChoice};
use crate::cli::listener::Listener;
use crate::cli::report::Report;
use crate::cli::signals;
use crate::cli::values::{at_least_one, not_negative, one_of, positive};
use crate::distributed::{self, World};
use crate::train::{Decay, Event, Job, Keep, Method, Precision, Settings, Trainer};
use crate::{Device, Error};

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
    /// How the learning rate changes after the warm-up: cosine lowers it to a tenth
    #[arg(long, value_parser = one_of::<Decay>(&["constant", "cosine"]))]
    schedule: Option<Decay>,
    /// Steps over which the learning rate rises from zero
    #[arg(long, value_name = "N")]
    warmup: Option<usize>,
    /// The update rule
    #[arg(long, value_parser = one_of::<Method>(&["adam", "adamw", "sgd"]))]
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
    /// The type of the activations: mixed has f16 ones, f32 weights and dynamic loss scaling [default: mixed for adapters on tensor cores, else f32]
    #[arg(long, value_parser = one_of::<Precision>(&["f32", "mixed"]))]
    precision: Option<Precision>,
    /// Decides the first weights, the order of the examples and dropout
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The model to end with: that of the best epoch on the held-out examples, or the last [default: best, but last for arrays]
    #[arg(long, value_parser = one_of::<Keep>(&["best", "last"]))]
    keep: Option<Keep>,

    /// Print one line of JSON for each epoch, and nothing else
    #[arg(long, help_heading = "Output")]
    pub json: bool,
    /// Save a checkpoint and metrics.csv here after each epoch and on Ctrl-C, and the model at the end
    #[arg(long, value_name = "DIR", help_heading = "Output")]
    out: Option<PathBuf>,
    /// Also save a checkpoint every N steps
    #[arg(long, value_name = "N", value_parser = at_least_one, requires = "out", help_heading = "Output")]
    save_every: Option<usize>,
    /// Go on from the checkpoint in --out, with its settings unless they are given again
    #[arg(long, requires = "out", help_heading = "Output")]
    resume: bool,
    /// Replace the run that is in --out
    #[arg(long, requires = "out", conflicts_with = "resume", help_heading = "Output")]
    overwrite: bool,

    #[command(flatten)]
    pub device: DeviceArgs,
}

/// The error of a run that a signal has stopped, once it has been saved.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

impl TrainingArgs {
    /// Runs `job` on one device, or on each rank's.
    pub fn run(&self, job: &dyn Job) -> Result<()> {
        if distributed::run(|world| self.run_rank(job, world))? { Err(Interrupted.into()) } else { Ok(()) }
    }

    /// Whether it was stopped.
    fn run_rank(&self, job: &dyn Job, world: &World) -> Result<bool> {
        let device = match self.device.device.clone().unwrap_or_default() {
            DeviceChoice::Gpu if world.size() > 1 => {
                self.device.open_choice(&DeviceChoice::Index(world.adapter_index()?))
            }
            _ => self.device.open(),
        }?;
        let leads = world.rank() == 0;
        let mut report = Report::new(self.json, &device, world.size());
        let trainer = self
            .trainer(&device)
            .world(world)
            .stop_when(signals::asked_to_stop)
            .on_event(|event| if leads { Ok(report.show(event)?) } else { Ok(()) });
        let run = trainer.prepare(job)?;
        if self.out.is_some() || world.size() > 1 {
            signals::catch();
        }
        if !leads {
            return Ok(run.train()?.stopped);
        }
        let outcome = self.device.profiled(&device, || Ok(run.train()?))?;
        report.end(&outcome, self.out.is_some())?;
        Ok(outcome.stopped)
    }

    /// Runs `job` for a host, which gets each epoch's line of JSON at the end.
    pub fn call(&self, job: &dyn Job, listener: &dyn Listener) -> Result<Value> {
        let device = self.device.open()?;
        let mut report = Report::keeping_lines(&device);
        let trainer = self.trainer(&device).stop_when(|| listener.wants_to_stop()).on_event(|event| {
            match event {
                Event::Stepped { step, loss, examples_per_second, .. } => {
                    listener
                        .stepped(&json!({ "step": step, "loss": loss, "examples_per_second": examples_per_second }));
                }
                // Before the first step there is nothing to save.
                Event::Download(..) | Event::Planned(_) if listener.wants_to_stop() => {
                    return Err(Error::job("interrupted"));
                }
                _ => {}
            }
            Ok(report.show(event)?)
        });
        let run = trainer.prepare(job)?;
        let outcome = self.device.profiled(&device, || Ok(run.train()?))?;
        report.end(&outcome, self.out.is_some())?;
        Ok(json!({ "out": self.out, "step": outcome.record.step, "epochs": report.kept_lines }))
    }

    fn trainer<'a>(&'a self, device: &Device) -> Trainer<'a> {
        let trainer = Trainer::new(device)
            .settings(|settings| self.adjust(settings))
            .resume(self.resume)
            .overwrite(self.overwrite)
            .save_every(self.save_every.unwrap_or(0));
        self.out.iter().fold(trainer, Trainer::out)
    }

    pub fn adjust(&self, settings: &mut Settings) {
        if self.epochs.or(self.steps).is_some() {
            settings.epochs = self.epochs;
            settings.steps = self.steps;
        }
        settings.batch = self.batch.unwrap_or(settings.batch);
        settings.accumulate = self.accumulate.unwrap_or(settings.accumulate);
        settings.lr = self.lr.unwrap_or(settings.lr);
        settings.schedule = self.schedule.unwrap_or(settings.schedule);
        settings.warmup = self.warmup.unwrap_or(settings.warmup);
        settings.optimizer = self.optimizer.unwrap_or(settings.optimizer);
        settings.momentum = self.momentum.unwrap_or(settings.momentum);
        settings.weight_decay = self.weight_decay.or(settings.weight_decay);
        settings.clip = self.clip.unwrap_or(settings.clip);
        settings.precision = self.precision.unwrap_or(settings.precision);
        settings.keep = self.keep.unwrap_or(settings.keep);
        settings.seed = self.seed.unwrap_or(settings.seed);
    }
}
