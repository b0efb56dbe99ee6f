//! The trainer: checkpoints and resuming, mixed precision, fitting the device's memory, and training on several GPUs.
//!
//! A [`Trainer`] runs a [`Job`], which builds a [`Task`]: a model, its batches and its loss. It reports [`Event`]s, and
//! prints nothing. The `hub` feature adds the program's own jobs, such as `Finetune` and `Classify`.
//!
//! ```
//! use tilegrad::train::{Classify, Trained, Trainer};
//! # let (folder, device) = (tempfile::tempdir().unwrap(), tilegrad::Device::cpu());
//! let outcome = Trainer::new(&device).out(&folder).settings(|run| run.epochs = Some(2)).run(&Classify::default())?;
//! assert_eq!(outcome.record.history.len(), 2);
//! assert_eq!(Trained::load(&folder, &device)?.predict(&[""; 0])?.len(), 359);
//! # Ok::<(), tilegrad::Error>(())
//! ```

#![cfg_attr(not(feature = "hub"), allow(dead_code, reason = "some parts serve only the built-in jobs"))]

mod card;
mod checkpoint;
mod curve;
mod event;
mod fact;
mod folder;
mod info;
mod job;
#[cfg(feature = "hub")]
mod jobs;
mod learner;
mod logs;
mod memory;
mod metric;
mod metric_sums;
mod migrate;
mod overflow;
mod planner;
mod plot;
mod record;
mod run;
mod settings;
mod step;
mod task;
mod tensorboard;
mod trainer;

#[cfg(feature = "hub")]
pub use crate::data::FinetuneMethod;
pub use curve::Curve;
pub use event::{Cost, Event};
pub use fact::Fact;
pub use info::{CardInfo, TaskInfo};
pub use job::{Job, Setup};
#[cfg(feature = "cli")]
pub(crate) use jobs::kill_reward_commands;
#[cfg(feature = "hub")]
pub use jobs::{
    Classify, Confusion, Evaluation, Export, Finetune, Inference, Judged, Judgement, Prediction, PredictionScore,
    Reward, Rewards, Sample, Trained, Work,
};
pub use memory::{MemoryOptions, PlanReport, StepCounts, StepUsage, TokenCounts};
pub use metric::{Loss, Metric};
pub use overflow::Redone;
pub use record::{Metrics, Record};
pub use run::{Outcome, Run};
pub use settings::{Keep, LrSchedule, OptimizerKind, Precision, Settings};
pub use step::{Split, StepRequest, StepShare};
pub use task::{BatchLimit, BatchRequest, Task};
pub use trainer::Trainer;
