//! Building a task for a run.

use std::path::Path;

use super::planner::Planner;
use super::{Event, PlanReport, Record, Settings, Task};
use crate::nn::MemoryPlan;
use crate::{Device, Error, Result};

/// Something to train, before its files have been read. A closure from `&mut Setup` to a task is one.
pub trait Job {
    /// What it builds.
    type Task: Task;

    /// The settings of a new run on `device`.
    fn defaults(&self, _device: &Device) -> Result<Settings> {
        Ok(Settings::default())
    }

    /// Reads the data, and builds the model.
    fn task(self, setup: &mut Setup) -> Result<Self::Task>;
}

impl<T: Task, F: FnOnce(&mut Setup) -> Result<T>> Job for F {
    type Task = T;

    fn task(self, setup: &mut Setup) -> Result<T> {
        self(setup)
    }
}

/// What a [`Task`] is built from.
pub struct Setup<'a> {
    /// The run's device, which has been given its seed.
    pub device: &'a Device,
    /// The run's settings.
    pub settings: &'a Settings,
    /// The run that is being resumed. Its choices hold where the job gives none.
    pub resumed: Option<&'a Record>,
    /// The run's folder.
    pub out: Option<&'a Path>,
    /// Takes the events of setting up.
    pub report: &'a mut dyn FnMut(Event) -> Result<()>,
    pub(super) planner: Planner<'a>,
    /// The plan that fitting has chosen.
    pub(super) plan: Option<MemoryPlan>,
    pub(super) buffer_sizes: Option<Vec<u64>>,
}

impl Setup<'_> {
    /// Builds a task with the fastest [`MemoryPlan`] that fits the device's free memory, or fails with what it would need.
    ///
    /// `build` is first given a dry-run device, on which the trainer tries its own step with more and more savings. It
    /// needs the plan only to load streamed layers straight into host RAM. A task that is built without this starts with
    /// no savings, and takes them as it runs out of memory.
    pub fn fit<T: Task>(&mut self, build: impl Fn(&Device, &MemoryPlan) -> Result<T>) -> Result<T> {
        self.fit_with(|planner, limit| planner.search(&build, limit), |setup, fitted| build(setup.device, &fitted.plan))
    }

    /// [`fit`](Self::fit), for a job whose dry runs differ from its real task.
    pub(super) fn fit_with<T>(
        &mut self,
        search: impl Fn(&Planner, Option<u64>) -> Result<PlanReport>,
        build: impl Fn(&mut Self, &PlanReport) -> Result<T>,
    ) -> Result<T> {
        let mut limit = self.device.free_bytes();
        let held_before = self.device.counters().live_bytes;
        loop {
            let fitted = search(&self.planner, limit)?;
            fitted.check_fits()?;
            (self.report)(Event::Planned(&fitted))?;
            let peak = fitted.usage.peak_bytes();
            self.device.set_memory_target(limit.map_or(u64::MAX, |limit| held_before + limit));
            self.device.set_seed(self.settings.seed);
            self.plan = Some(fitted.plan);
            self.buffer_sizes = fitted.buffer_sizes.clone();
            match build(self, &fitted) {
                // Something else has taken memory since it was counted.
                Err(Error::OutOfMemory { live, .. }) => {
                    limit = Some(live.saturating_sub(held_before).min(peak / 8 * 7))
                }
                built => return built,
            }
        }
    }
}
