//! The settings that `train` and `finetune` share, and running a job with them.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::device::{DeviceArgs, DeviceChoice};
use super::frontend::Frontend;
use super::report::Report;
use super::values::{Amount, Count, NotNegative, Positive, Quantize};
use crate::distributed::World;
use crate::error::require;
use crate::setting::{OUT, OVERWRITE};
use crate::train::{Job, Keep, LrSchedule, MemoryOptions, OptimizerKind, Precision, Settings, Trainer};
use crate::{Device, Interrupt, Result};

declare! {
    #[command(next_help_heading = "LoRA")]
    pub struct LoraArgs {
        /// Train LoRA adapters of this rank, such as 16, and leave the model's weights frozen
        #[arg(long, value_name = "RANK")]
        lora: Option<Count>,
        /// Scale the adapters by this over their rank [default: twice the rank]
        #[arg(long, value_name = "X", requires = "lora")]
        lora_alpha: Option<f64>,
        /// The layers to adapt, such as q_proj,v_proj [default: the blocks' linear layers]
        #[arg(long, value_name = "NAMES", requires = "lora", value_delimiter = ',', num_args = 1..)]
        lora_targets: Vec<String>,
        /// The dropout on the adapters' inputs [default: 0]
        #[arg(long, value_name = "X", requires = "lora", allow_negative_numbers = true)]
        lora_dropout: Option<NotNegative>,
        /// Quantise the frozen weights as they load: with --lora, that is QLoRA
        #[arg(long, ignore_case = true)]
        quantize: Option<Quantize>,
    }
}

// A setting that is absent keeps the checkpoint's value, or else the job's default.
declare! {
    #[command(next_help_heading = "Training")]
    pub struct TrainingArgs {
        /// Passes over the training examples, in all
        #[arg(long, value_name = "N")]
        epochs: Option<Count>,
        /// Optimiser steps, in all. With --epochs too, the run ends at whichever comes first
        #[arg(long, value_name = "N")]
        steps: Option<Count>,
        /// The batch size, over all ranks
        #[arg(long, value_name = "N")]
        batch: Option<Count>,
        /// Gradient accumulation: batches in a step, for a larger step in the memory of one batch
        #[arg(long, value_name = "N")]
        accumulate: Option<Count>,
        /// The learning rate
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        lr: Option<Positive>,
        /// The learning-rate schedule after the warm-up: cosine decays it to a tenth
        #[arg(long)]
        schedule: Option<LrSchedule>,
        /// Warm-up steps, over which the learning rate rises from zero; below 1, a share of the run's steps
        #[arg(long, value_name = "N|SHARE")]
        warmup: Option<Amount>,
        /// The optimiser
        #[arg(long)]
        optimizer: Option<OptimizerKind>,
        /// SGD's momentum
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        momentum: Option<NotNegative>,
        /// Weight decay, on every parameter [default: 0.01 for adamw, else 0]
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        weight_decay: Option<NotNegative>,
        /// Clip the gradients to this global norm; 0 for no clipping
        #[arg(long, value_name = "X", allow_negative_numbers = true)]
        clip: Option<NotNegative>,
        /// Mixed precision has f16 activations, f32 weights and dynamic loss scaling [default: mixed for a language
        /// model's LoRA on tensor cores, else f32]
        #[arg(long)]
        precision: Option<Precision>,
        /// Seeds the initial weights, the order of the examples and dropout
        #[arg(long, value_name = "N")]
        seed: Option<u64>,
        /// The model to end with: the best on the validation set, or the last [default: best, but last for arrays, and for a fine-tune
        /// with under 20 validation examples]
        #[arg(long)]
        keep: Option<Keep>,
        /// Also measure the validation set, and save, every so many steps; 0 for only after each epoch
        #[arg(long, value_name = "N")]
        eval_every: Option<usize>,
        /// Early stopping: end after so many evaluations that are no better than the best; 0 for never
        #[arg(long, value_name = "N")]
        patience: Option<usize>,

        /// Print one line of JSON for each epoch, and nothing else
        #[arg(long, help_heading = "Output")]
        json: bool,
        /// Save a checkpoint and metrics.csv here after each epoch and on Ctrl-C, a log of every step, and the model at the end
        #[arg(long, value_name = "DIR", help_heading = "Output")]
        out: Option<PathBuf>,
        /// Also save a checkpoint each time that this many steps have been taken
        #[arg(long, value_name = "N", requires = "out", help_heading = "Output")]
        save_every: Option<Count>,
        /// Resume from the checkpoint in --out, with its settings unless they are given again
        #[arg(long, requires = "out", help_heading = "Output")]
        resume: bool,
        /// Replace the run that is in --out
        #[arg(long, requires = "out", conflicts_with = "resume", help_heading = "Output")]
        overwrite: bool,

        #[command(flatten)]
        device: DeviceArgs,
    }
}

/// How a run has ended.
#[derive(Debug)]
#[non_exhaustive]
pub struct Finished {
    /// Whether it was stopped before its last step.
    pub stopped: bool,
    /// An object with its `out`, its last `step`, and the `epochs` that it has reported.
    pub summary: Value,
}

impl TrainingArgs {
    /// Runs `job` as one rank of `world`. Only rank 0 reports.
    pub(super) fn run(
        &self,
        job: impl Job,
        memory: MemoryOptions,
        world: &World,
        frontend: &dyn Frontend,
    ) -> Result<Finished> {
        require!(!self.overwrite || self.out.is_some(), "{OVERWRITE} needs {OUT}");
        let device = match self.device.choice() {
            DeviceChoice::Gpu if world.size() > 1 => {
                self.device.open_choice(&DeviceChoice::Index(world.adapter_index()?))
            }
            _ => self.device.open(),
        }?;
        let reports = world.rank() == 0;
        let mut report = Report::new(frontend, self.json, &device, world.size());
        let run = self
            .trainer(&device)
            .memory(memory)
            .world(world)
            .stop_when(|| frontend.wants_to_stop())
            .on_event(|event| if reports { Ok(report.show(event)?) } else { Ok(()) })
            .prepare(job)?;
        frontend.training_begins();
        // Before the first step there is nothing to save.
        Interrupt::check()?;
        let outcome = if reports { self.device.profiled(&device, frontend, || run.train())? } else { run.train()? };
        if reports {
            report.end(&outcome, self.out.is_some())?;
        }
        let out = self.out.as_ref().map(|out| out.to_string_lossy());
        let summary = json!({ "out": out, "step": outcome.record.step, "epochs": report.epochs });
        Ok(Finished { stopped: outcome.stopped, summary })
    }

    pub(super) fn trainer(&self, device: &Device) -> Trainer<'_> {
        let trainer = Trainer::new(device)
            .settings(|settings| self.adjust(settings))
            .resume(self.resume)
            .overwrite(self.overwrite)
            .save_every(self.save_every.map_or(0, Count::get));
        match &self.out {
            Some(out) => trainer.out(out),
            None => trainer,
        }
    }

    fn adjust(&self, settings: &mut Settings) {
        if self.epochs.or(self.steps).is_some() {
            settings.epochs = self.epochs.map(Count::get);
            settings.steps = self.steps.map(Count::get);
        }
        settings.batch = self.batch.map_or(settings.batch, Count::get);
        settings.accumulate = self.accumulate.map_or(settings.accumulate, Count::get);
        settings.lr = self.lr.map_or(settings.lr, Positive::get);
        settings.schedule = self.schedule.unwrap_or(settings.schedule);
        match self.warmup {
            Some(Amount::Count(steps)) => (settings.warmup, settings.warmup_share) = (steps, 0.0),
            Some(Amount::Share(share)) => (settings.warmup, settings.warmup_share) = (0, share),
            None => {}
        }
        settings.optimizer = self.optimizer.unwrap_or(settings.optimizer);
        settings.momentum = self.momentum.map_or(settings.momentum, NotNegative::get);
        settings.weight_decay = self.weight_decay.map(NotNegative::get).or(settings.weight_decay);
        settings.clip = self.clip.map_or(settings.clip, NotNegative::get);
        settings.precision = self.precision.unwrap_or(settings.precision);
        settings.keep = self.keep.unwrap_or(settings.keep);
        settings.eval_every = self.eval_every.unwrap_or(settings.eval_every);
        settings.patience = self.patience.unwrap_or(settings.patience);
        settings.seed = self.seed.unwrap_or(settings.seed);
    }
}
