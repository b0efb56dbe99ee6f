//! The training loop of `train` and `finetune`. A subcommand flattens [`TrainingArgs`] into its own arguments,
//! implements [`Task`], and calls [`run`].

mod checkpoint;
mod curve;
mod folder;
mod learner;
mod objective;
mod report;
mod settings;
mod signals;
#[cfg(test)]
mod tests;
mod trainer;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use tilegrad::distributed::{self, World};
use tilegrad::nn::Module;
use tilegrad::{DType, Device, Tensor};

pub use checkpoint::Checkpoint;
use folder::Folder;
pub use objective::Objective;
pub use settings::{Decay, Method, Settings, TrainingArgs, at_least_one};
use trainer::Trainer;

use crate::device_args::DeviceChoice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    HeldOut,
}

/// What a run is of: its model and its data, by name.
pub type Identity = BTreeMap<String, String>;

/// A model and its examples.
pub trait Task {
    /// The word for the held-out examples, which reports use in names such as `…_loss`.
    const HELD_OUT: &str;

    /// What is trained: its parameters, unless they are frozen, and its modes.
    fn model(&self) -> &dyn Module;

    /// What a checkpoint holds. It may leave out frozen weights that a resumed run loads again.
    fn saved(&self) -> &dyn Module {
        self.model()
    }

    fn objective(&self) -> Objective {
        Objective::Classes
    }

    /// The folder that the model was loaded from.
    fn source(&self) -> Option<&Path> {
        None
    }

    /// Saved with each checkpoint. A resumed run must have the same, and an error quotes the key and both values.
    fn identity(&self) -> Identity;

    /// How the examples were prepared. It is saved with each checkpoint, for those who use the model.
    fn recipe(&self) -> Result<Value> {
        Ok(Value::Null)
    }

    /// What was decided about the data or passed over, to be told before training.
    fn notes(&self) -> &[String] {
        &[]
    }

    /// The number of examples, which must not be 0.
    fn examples(&self, split: Split) -> usize;

    /// An example's share in the mean loss, above 0: where they differ, its number of labels that are not ignored.
    fn weight(&self, _split: Split, _index: usize) -> usize {
        1
    }

    /// The inputs and the targets of some examples.
    fn batch(&self, split: Split, indices: &[usize]) -> Result<(Tensor, Tensor)>;

    /// A [`batch`](Self::batch) for a step, with whatever is varied at random drawn from the epoch's seed.
    fn training_batch(&self, indices: &[usize], _seed: u64) -> Result<(Tensor, Tensor)> {
        self.batch(Split::Train, indices)
    }

    /// The forward pass, with activations of `dtype`.
    fn logits(&self, inputs: &Tensor, dtype: DType) -> Result<Tensor>;

    /// Writes the finished model into `--out`, for other programs to load.
    fn export(&self, folder: &Path) -> Result<()>;
}

/// What a task is built from.
pub struct Setup<'a> {
    /// Already seeded.
    pub device: &'a Device,
    /// The type of the activations.
    pub dtype: DType,
    /// The identity of the run that is being resumed.
    pub resumed: Option<&'a Identity>,
    /// That run's [`Task::recipe`].
    pub recipe: &'a Value,
}

/// The error of a run that a signal has stopped, once it has been saved.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Interrupted;

/// Trains the task that `build` makes, on one device or on each rank's. `defaults` stand in for absent flags.
pub fn run<T: Task>(args: &TrainingArgs, defaults: Settings, build: impl FnOnce(Setup) -> Result<T>) -> Result<()> {
    let finished = distributed::run(|world| run_rank(args, defaults, build, world))?;
    if finished { Ok(()) } else { Err(Interrupted.into()) }
}

fn run_rank<T: Task>(
    args: &TrainingArgs,
    defaults: Settings,
    build: impl FnOnce(Setup) -> Result<T>,
    world: &World,
) -> Result<bool> {
    let leads = world.rank() == 0;
    let folder = args.out.as_deref().filter(|_| leads).map(|path| Folder::claim(path, args)).transpose()?;
    let resumed = args.out.as_deref().filter(|_| args.resume).map(Checkpoint::load).transpose()?;
    let settings = match &resumed {
        Some(checkpoint) => args.resuming(&checkpoint.record.settings)?,
        None => args.over(&defaults),
    };
    let device = match args.device.device.clone().unwrap_or_default() {
        DeviceChoice::Gpu if world.size() > 1 => args.device.open_choice(&DeviceChoice::Index(world.adapter_index()?)),
        _ => args.device.open(),
    }?;
    device.set_seed(settings.seed);
    let task = build(Setup {
        device: &device,
        dtype: settings.precision.dtype(),
        resumed: resumed.as_ref().map(|saved| &saved.record.identity),
        recipe: resumed.as_ref().map_or(&Value::Null, |saved| &saved.record.recipe),
    })?;
    let mut trainer = Trainer::new(&task, settings, args, &device, world, folder.as_ref())?;
    if let Some(checkpoint) = resumed {
        let path = checkpoint.path.clone();
        trainer.restore(checkpoint).with_context(|| format!("cannot resume from {}", path.display()))?;
    }
    let outcome = if leads { args.device.profiled(&device, || trainer.train()) } else { trainer.train() };
    match (outcome, trainer.saved_step(), &args.out) {
        (Err(error), Some(step), Some(out)) if !error.is::<std::io::Error>() => {
            anyhow::bail!(
                "{error:#}\n{} holds the run as it was at step {step}; --resume goes on from there",
                out.display()
            )
        }
        (outcome, ..) => outcome,
    }
}
