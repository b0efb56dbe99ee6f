//! Setting a run up: its folder, its settings, its task, and the checkpoint that it resumes from.

use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use super::folder::Folder;
use super::learner::Learner;
use super::planner::Planner;
use super::run::{Controls, Outcome, Run};
use super::{Event, Job, MemoryOptions, Record, Settings, Setup, Task, TaskInfo};
use crate::distributed::World;
use crate::error::require;
use crate::setting::{EVAL_EVERY, OUT, OVERWRITE, PATIENCE, RESUME, SAVE_EVERY};
use crate::{Device, Error, Result};

/// Runs a [`Job`] on a device.
#[must_use]
pub struct Trainer<'a> {
    controls: Controls<'a>,
    resume: bool,
    overwrite: bool,
    memory: MemoryOptions,
    adjust: Box<dyn Fn(&mut Settings) + 'a>,
}

impl<'a> Trainer<'a> {
    /// A trainer with the job's own settings, which saves nothing.
    pub fn new(device: &Device) -> Self {
        let controls = Controls {
            device: device.clone(),
            world: World::alone(),
            out: None,
            save_every: 0,
            report: Box::new(|_| Ok(())),
            should_stop: Box::new(|| false),
        };
        Self { controls, resume: false, overwrite: false, memory: MemoryOptions::default(), adjust: Box::new(|_| {}) }
    }

    /// Changes the job's settings, or those of the resumed run.
    pub fn settings(self, adjust: impl Fn(&mut Settings) + 'a) -> Self {
        Self { adjust: Box::new(adjust), ..self }
    }

    /// Saves a checkpoint and `metrics.csv` here after each evaluation and when stopped, logs each step, and writes the model at the end.
    pub fn out(mut self, folder: impl AsRef<Path>) -> Self {
        self.controls.out = Some(PathBuf::from(folder.as_ref()));
        self
    }

    /// Whether to resume from the checkpoint in that folder.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// Whether to replace the run in that folder.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// Also saves a checkpoint every `steps` steps, unless that is 0.
    pub fn save_every(mut self, steps: usize) -> Self {
        self.controls.save_every = steps;
        self
    }

    /// Decides some of the memory savings, in place of the search.
    pub fn memory(self, memory: MemoryOptions) -> Self {
        Self { memory, ..self }
    }

    /// Shares each batch with the other ranks of `world`. Only rank 0 writes.
    pub fn world(mut self, world: &World) -> Self {
        self.controls.world = world.clone();
        self
    }

    /// Has `report` called with each event. An error from it ends the run.
    pub fn on_event(mut self, report: impl FnMut(Event) -> Result<()> + 'a) -> Self {
        self.controls.report = Box::new(report);
        self
    }

    /// Asks `should_stop` after each step. Once it says yes, the run is saved and ends.
    pub fn stop_when(mut self, should_stop: impl Fn() -> bool + 'a) -> Self {
        self.controls.should_stop = Box::new(should_stop);
        self
    }

    /// Trains to the last step, or until it is stopped.
    pub fn run(self, job: impl Job) -> Result<Outcome> {
        self.prepare(job)?.train()
    }

    /// Does all that comes before the first step.
    pub fn prepare<J: Job>(mut self, job: J) -> Result<Run<'a, J::Task>> {
        self.check()?;
        let defaults = job.defaults(&self.controls.device)?;
        let out = self.controls.out.clone();
        let own_out = out.as_deref().filter(|_| self.controls.world.rank() == 0);
        let mut folder = own_out.map(|path| Folder::claim(path, self.resume, self.overwrite)).transpose()?;
        let checkpoint = out.as_deref().filter(|_| self.resume).map(Checkpoint::load).transpose()?;
        let resumed = checkpoint.as_ref().map(|checkpoint| &checkpoint.record);
        let settings = self.adjusted(defaults.clone(), resumed)?;

        let mut setup = self.setup(&settings, resumed);
        let task = job.task(&mut setup)?;
        let plan = setup.plan;
        let buffer_sizes = setup.buffer_sizes.take();
        require!(task.training_examples() > 0, "there are no examples to train on");
        let TaskInfo { default_lr, default_keep, .. } = task.info();
        let lr = default_lr.unwrap_or(defaults.lr);
        let keep = default_keep.unwrap_or(defaults.keep);
        let settings = self.adjusted(Settings { lr, keep, ..defaults }, resumed)?;
        require!(
            task.validation_examples() > 0 || settings.eval_every.max(settings.patience) == 0,
            "{EVAL_EVERY} and {PATIENCE} need a validation set"
        );
        let mut learner =
            Learner::new(task, &settings, self.memory, plan, &self.controls.device, &self.controls.world)?;
        learner.buffer_sizes = buffer_sizes;
        learner.info.check_metrics()?;
        if let Some(folder) = &mut folder {
            let overwritten = if self.overwrite { Checkpoint::load(&folder.path).ok() } else { None };
            let earlier = checkpoint.as_ref().or(overwritten.as_ref()).map(|earlier| &*earlier.record.files);
            folder.check_can_export(&learner.info.files, earlier, self.resume, learner.info.source.as_deref())?;
        }
        let mut run = Run::new(learner, settings, self.controls, folder);
        if let Some(checkpoint) = checkpoint {
            let cannot = |error| Error::job(format_args!("cannot resume from {}: {error}", checkpoint.path.display()));
            run.restore(&checkpoint).map_err(cannot)?;
        }
        Ok(run)
    }

    /// Gives `body` the setup of a new run of `job`, without touching the run's folder.
    pub(super) fn without_running<R>(
        mut self,
        job: &impl Job,
        body: impl FnOnce(&mut Setup) -> Result<R>,
    ) -> Result<R> {
        self.check()?;
        let settings = self.adjusted(job.defaults(&self.controls.device)?, None)?;
        body(&mut self.setup(&settings, None))
    }

    fn check(&self) -> Result<()> {
        let has_out = self.controls.out.is_some();
        require!(!self.resume || (has_out && !self.overwrite), "{RESUME} needs {OUT}, and cannot go with {OVERWRITE}");
        require!(has_out || self.controls.save_every == 0, "{SAVE_EVERY} needs {OUT}");
        self.memory.check()
    }

    fn adjusted(&self, defaults: Settings, resumed: Option<&Record>) -> Result<Settings> {
        let mut settings = resumed.map_or(defaults, |record| record.settings.clone());
        (self.adjust)(&mut settings);
        if let Some(record) = resumed {
            settings.check_continues(&record.settings)?;
        }
        settings.check()?;
        Ok(settings)
    }

    fn setup<'b>(&'b mut self, settings: &'b Settings, resumed: Option<&'b Record>) -> Setup<'b> {
        let Controls { device, world, out, report, .. } = &mut self.controls;
        device.set_seed(settings.seed);
        let planner = Planner { device, settings, ranks: world.size(), options: self.memory };
        Setup { device, settings, resumed, out: out.as_deref(), report, planner, plan: None, buffer_sizes: None }
    }
}
