//! What the trainer asks of a job, and what it tells its caller.

use std::path::Path;
use std::time::Duration;

use super::objective::Objective;
use super::{Fit, Metrics, Plan, Record, Settings, Subject};
use crate::data::Dataset;
use crate::distributed::Traffic;
use crate::nn::{Module, Weights};
use crate::{DType, Device, Result, Tensor};

/// Something to train, before its files have been read.
pub trait Job {
    /// The settings of a new run on `device`.
    fn defaults(&self, _device: &Device) -> Result<Settings> {
        Ok(Settings::default())
    }

    /// Reads the data, and builds the model.
    fn task(&self, setup: Setup) -> Result<Box<dyn Task + '_>>;
}

/// What a [`Task`] is built from.
#[non_exhaustive]
pub struct Setup<'a> {
    /// It has been given the run's seed.
    pub device: &'a Device,
    /// Those of the run.
    pub settings: &'a Settings,
    /// The run that is being resumed. Its choices hold where the job gives none.
    pub resumed: Option<&'a Record>,
    /// The run's folder.
    pub out: Option<&'a Path>,
    /// How many processes share each batch.
    pub ranks: usize,
    /// Takes the events of setting up.
    pub report: &'a mut dyn FnMut(Event) -> Result<()>,
}

#[cfg(feature = "hub")]
impl Setup<'_> {
    /// A model's files, whose downloads are reported.
    pub fn open<'a>(&'a mut self, name: &'a str) -> Result<crate::models::Repo<'a>> {
        // A report that cannot be made is no reason to stop a download.
        Ok(crate::models::Repo::open(name)?
            .on_progress(|progress| drop((self.report)(Event::Download(name, progress)))))
    }
}

/// A model and its examples. The loss is cross-entropy, or the mean square error if the targets are values.
pub trait Task {
    /// What the model is. A resumed run must have the same.
    fn subject(&self) -> Subject;

    /// The examples.
    fn data(&self) -> &Dataset;

    /// What is trained: its parameters, unless they are frozen, and its modes.
    fn model(&self) -> &dyn Module;

    /// What a checkpoint holds. It may leave out frozen weights that a resumed run loads again.
    fn saved(&self) -> &dyn Module {
        self.model()
    }

    /// The folder that the model was loaded from.
    fn source(&self) -> Option<&Path> {
        None
    }

    /// The forward pass, with activations of `dtype`.
    fn outputs(&self, inputs: &Tensor, dtype: DType) -> Result<Tensor>;

    /// The mean loss of a batch.
    fn loss(&self, inputs: &Tensor, targets: &Tensor, dtype: DType) -> Result<Tensor> {
        Objective::of(self.data()).loss(&self.outputs(inputs, dtype)?, targets)
    }

    /// That loss, and as i32 `[2]` how many of the batch's labels were predicted and how many were to be.
    fn measure(&self, inputs: &Tensor, targets: &Tensor, dtype: DType) -> Result<[Tensor; 2]> {
        let objective = Objective::of(self.data());
        let outputs = self.outputs(inputs, dtype)?;
        Ok([objective.loss(&outputs, targets)?, objective.tally(&outputs, targets)?])
    }

    /// How it has been fitted to the device's memory, if it has.
    fn fit(&self) -> Option<Fit> {
        None
    }

    /// Takes the next step to need less memory, by about `bytes`, with the same result. Whether there was one.
    fn save_memory(&mut self, _bytes: u64) -> Result<bool> {
        Ok(false)
    }

    /// The names of the files that [`export`](Self::export) writes.
    fn files(&self) -> Vec<&str> {
        vec![Weights::FILE]
    }

    /// Writes the finished model in the run's folder, for other programs to load.
    fn export(&self, folder: &Path) -> Result<()> {
        Weights::save(folder, Weights::FILE, &self.saved().state_dict())
    }
}

/// What a run tells as it goes. Every rank gets them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are described with their event")]
pub enum Event<'a> {
    /// More has arrived of a file of the model with this name.
    #[cfg(feature = "hub")]
    Download(&'a str, crate::models::Progress<'a>),
    /// The run has been fitted to the device's memory.
    Planned(&'a Plan),
    /// Memory ran out all the same, and the run goes on in this way.
    Refitted(Fit),
    /// A language model's mean loss on the held-out examples, before the first step.
    MeasuredFirst { loss: f64 },
    /// The first step is next, or if the `record` has steps, the one after them. So many `parameters` are trained.
    Began { record: &'a Record, data: &'a Dataset, parameters: usize },
    /// `done` of the epoch's `steps` were taken before the run was resumed. Epochs count from 1.
    EpochBegan { epoch: usize, epochs: usize, done: usize, steps: usize },
    /// So many more `steps` have been taken, up to `step`, with this mean `loss`. It comes up to four times a second.
    Stepped { step: usize, steps: usize, loss: f64, examples_per_second: f64 },
    /// The model has been measured on the held-out examples, and saved.
    EpochEnded { metrics: &'a Metrics, epochs: usize, cost: &'a Cost },
}

/// What the part of an epoch that this process ran has cost.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Cost {
    /// With the evaluation.
    pub time: Duration,
    /// The steps taken.
    pub steps: usize,
    /// Without the evaluation.
    pub examples_per_second: f64,
    /// The most that the device has held, with the buffers that wait to be reused.
    pub peak_bytes: u64,
    /// Between ranks, as it stood at the start and at the end.
    pub traffic: [Traffic; 2],
}
