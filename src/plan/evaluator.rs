//! Running one device's pending work, one plan at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use web_time::Instant;

use super::cache::Plans;
use super::{Plan, trace};
use crate::backend::{Backend, Ending, Profiling};
use crate::gpu::Timings;
use crate::graph::{Node, State, Stored};
use crate::profile::Profile;
use crate::{DeviceOptions, Error, Result};

pub struct Evaluator {
    pub backend: Backend,
    /// How many evaluations have ended in an error.
    pub failures: AtomicU64,
    options: DeviceOptions,
    stream: Mutex<Stream>,
}

#[derive(Default)]
struct Stream {
    plans: Plans,
    profile: Option<Profile>,
}

impl Evaluator {
    pub fn new(backend: Backend, options: &DeviceOptions) -> Self {
        Self { backend, failures: AtomicU64::new(0), options: options.clone(), stream: Mutex::default() }
    }

    /// Starts the work behind `roots`. After an error the graph is as it was.
    pub fn evaluate(&self, roots: &[&Arc<Node>], ending: Ending) -> Result<()> {
        // Every wait for the device happens outside the lock, so that other threads can go on meanwhile.
        let mut timings = Vec::new();
        let outcome = self.backend.retry_on_oom(|| self.start(roots, ending, &mut timings));
        if outcome.is_err() {
            self.failures.fetch_add(1, Relaxed);
            return outcome;
        }
        if let Backend::Gpu(gpu) = &self.backend {
            for batch in timings {
                let runs = gpu.runs_of(batch)?;
                if let Some(profile) = &mut self.stream.lock().profile {
                    for run in runs {
                        profile.kernel(run);
                    }
                }
            }
            gpu.throttle();
        }
        Ok(())
    }

    fn start(&self, roots: &[&Arc<Node>], ending: Ending, timings: &mut Vec<Timings>) -> Result<()> {
        let stream = &mut *self.stream.lock();
        let started = stream.profile.is_some().then(Instant::now);
        let Some((key, traced)) = trace::trace(roots) else { return Ok(()) };
        let plan = stream.plans.get_or_make(key, |key| Plan::new(key.unpack(), &self.backend, &self.options))?;
        if let Some((profile, started)) = stream.profile.as_mut().zip(started) {
            profile.host("planning", started);
        }
        let profiling = stream.profile.as_mut().map(|profile| Profiling { profile, timings });
        plan.run(&self.backend, &traced, ending, profiling)
    }

    pub fn stored(&self, node: &Arc<Node>, ending: Ending) -> Result<Stored> {
        self.evaluate(&[node], ending)?;
        match &*node.state() {
            State::Ready(stored) => Ok(stored.clone()),
            State::Pending { .. } => {
                Err(Error::Device { message: "a constant was read without being copied first".into() })
            }
        }
    }

    pub fn profile<R>(&self, body: impl FnOnce() -> R) -> Result<(R, Profile)> {
        if let Backend::Gpu(gpu) = &self.backend {
            gpu.check_can_profile()?;
        }
        /// Ends the profile even if `body` panics, since a profiled device waits for every plan.
        struct Running<'a>(&'a Mutex<Stream>);
        impl Drop for Running<'_> {
            fn drop(&mut self) {
                self.0.lock().profile = None;
            }
        }
        match &mut self.stream.lock().profile {
            Some(_) => return Err(Error::invalid("profile", "this device is already being profiled")),
            profile => *profile = Some(Profile::start()),
        }
        let running = Running(&self.stream);
        let result = body();
        let profile = running.0.lock().profile.replace(Profile::start());
        Ok((result, profile.unwrap_or_else(Profile::start).finish()))
    }

    /// Clears the plan cache, for when the device's choice of kernels has changed.
    pub fn forget_plans(&self) {
        self.stream.lock().plans = Plans::default();
    }
}
