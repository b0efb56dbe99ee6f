//! Setting a run up: its folder, its settings, its task, and the checkpoint that it goes on from.

use std::path::{Path, PathBuf};

use super::checkpoint::Checkpoint;
use super::folder::Folder;
use super::run::{Controls, Outcome, Run};
use super::{Event, Job, Settings, Setup};
use crate::distributed::World;
use crate::error::require;
use crate::{Device, Error, Result};

/// Runs a [`Job`] on a device.
#[must_use]
pub struct Trainer<'a> {
    controls: Controls<'a>,
    resume: bool,
    overwrite: bool,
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
        Self { controls, resume: false, overwrite: false, adjust: Box::new(|_| {}) }
    }

    /// Changes the job's settings, or those of the resumed run.
    pub fn settings(self, adjust: impl Fn(&mut Settings) + 'a) -> Self {
        Self { adjust: Box::new(adjust), ..self }
    }

    /// Saves a checkpoint and `metrics.csv` here after each epoch and when stopped, and the model at the end.
    pub fn out(mut self, folder: impl AsRef<Path>) -> Self {
        self.controls.out = Some(PathBuf::from(folder.as_ref()));
        self
    }

    /// Whether to go on from the checkpoint in that folder.
    pub fn resume(self, resume: bool) -> Self {
        Self { resume, ..self }
    }

    /// Whether to replace the run in that folder.
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// Also saves a checkpoint every so many steps, unless that is 0.
    pub fn save_every(mut self, steps: usize) -> Self {
        self.controls.save_every = steps;
        self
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
    pub fn run(self, job: &'a dyn Job) -> Result<Outcome> {
        self.prepare(job)?.train()
    }

    /// Does all that comes before the first step.
    pub fn prepare(self, job: &'a dyn Job) -> Result<Run<'a>> {
        let Self { mut controls, resume, overwrite, adjust } = self;
        let Controls { device, world, out, report, .. } = &mut controls;
        require!(!resume || (out.is_some() && !overwrite), "--resume needs --out, and cannot go with --overwrite");
        let defaults = job.defaults(device)?;
        let out = out.as_deref();
        let mut folder =
            out.filter(|_| world.rank() == 0).map(|path| Folder::claim(path, resume, overwrite)).transpose()?;
        let checkpoint = out.filter(|_| resume).map(Checkpoint::load).transpose()?;
        let resumed = checkpoint.as_ref().map(|checkpoint| &checkpoint.record);
        let mut settings = resumed.map_or(defaults, |record| record.settings.clone());
        adjust(&mut settings);
        resumed.iter().try_for_each(|record| settings.check_continues(&record.settings))?;
        settings.check()?;
        device.set_seed(settings.seed);
        let task = job.task(Setup { device, settings: &settings, resumed, out, ranks: world.size(), report })?;
        if let Some(folder) = &mut folder {
            let replaced = overwrite.then(|| Checkpoint::load(&folder.path).ok()).flatten().map(|old| old.record);
            let files: Vec<String> = task.files().into_iter().map(Into::into).collect();
            folder.make_room(
                &files,
                resumed.or(replaced.as_ref()).map(|record| &*record.files),
                resume,
                task.source(),
            )?;
        }
        let mut run = Run::new(task, settings, controls, folder)?;
        if let Some(checkpoint) = checkpoint {
            let cannot = |error| Error::job(format_args!("cannot resume from {}: {error}", checkpoint.path.display()));
            run.restore(&checkpoint).map_err(cannot)?;
        }
        Ok(run)
    }
}
