//! From pending nodes to kernel calls: trace, fuse, emit, fit to the device, assign buffers. Plans are cached by
//! the trace, so a loop's second step only replays.

mod assign;
mod emit;
mod fuse;
mod group;
mod trace;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use web_time::Instant;

use crate::backend::{Backend, Compiled, Ending, Profiling, Storage};
use crate::error::note;
use crate::gpu::Timings;
use crate::graph::{Node, Op, State, Stored};
use crate::profile::Profile;
use crate::verdict::Verdict;
use crate::{DeviceOptions, Error, Result};
use assign::BufferSource;
use trace::{Trace, Traced};

const MAX_PLANS: usize = 256;
/// The nodes of all cached plans together.
const MAX_CACHED_NODES: usize = 1 << 18;

/// Runs one device's pending work, one plan at a time.
pub struct Evaluator {
    pub backend: Backend,
    /// How many evaluations have ended in an error.
    pub failures: AtomicU64,
    fusion: bool,
    print_plans: bool,
    stream: Mutex<Stream>,
}

#[derive(Default)]
struct Stream {
    /// Each with the count of runs at its last use.
    plans: FxHashMap<Trace, (Arc<Plan>, u64)>,
    runs: u64,
    profile: Option<Profile>,
}

struct Plan {
    compiled: Compiled,
    sources: Vec<BufferSource>,
    /// The buffer of each slot.
    slots: Vec<usize>,
    /// Each kept node, and its slot.
    outputs: Vec<(usize, usize)>,
}

impl Evaluator {
    pub fn new(backend: Backend, options: &DeviceOptions) -> Self {
        let (fusion, print_plans) = (!options.unfused, options.print_plans);
        Self { backend, failures: AtomicU64::new(0), fusion, print_plans, stream: Mutex::default() }
    }

    /// Starts the work behind `roots`. After an error the graph is as it was.
    pub fn evaluate(&self, roots: &[&Arc<Node>], ending: Ending) -> Result<()> {
        // Every wait for the device is out here, so that other threads can go on meanwhile.
        let mut timings = Vec::new();
        let outcome = self.backend.with_room(|| self.start(roots, ending, &mut timings));
        outcome.inspect_err(|_| _ = self.failures.fetch_add(1, Relaxed))?;
        if let Backend::Gpu(gpu) = &self.backend {
            for batch in timings {
                let runs = gpu.runs_of(batch)?;
                if let Some(profile) = &mut self.stream.lock().profile {
                    runs.into_iter().for_each(|run| profile.kernel(run));
                }
            }
            gpu.throttle();
        }
        Ok(())
    }

    fn start(&self, roots: &[&Arc<Node>], ending: Ending, timings: &mut Vec<Timings>) -> Result<()> {
        let stream = &mut *self.stream.lock();
        let started = stream.profile.is_some().then(Instant::now);
        let Some((trace, traced)) = trace::trace(roots) else { return Ok(()) };
        stream.runs += 1;
        let plan = match stream.plans.get_mut(&trace) {
            Some((plan, used_at)) => {
                *used_at = stream.runs;
                plan.clone()
            }
            None => {
                let plan = Arc::new(self.plan(&trace)?);
                stream.remember(trace.clone(), plan.clone());
                plan
            }
        };
        if let Some((profile, started)) = stream.profile.as_mut().zip(started) {
            profile.host("planning", started);
        }
        self.run(&plan, &trace, &traced, ending, stream.profile.as_mut().map(|profile| (profile, timings)))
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

    /// For when the device's choice of kernels has changed.
    pub fn forget_plans(&self) {
        self.stream.lock().plans.clear();
    }

    fn plan(&self, trace: &Trace) -> Result<Plan> {
        let mut limits = self.backend.fusion_limits();
        if !self.fusion {
            (limits.ops, limits.tiny_ops) = (1, 1);
        }
        let emit::Schedule { kernels, mut slots, inputs, outputs } = emit::emit(trace, &fuse::fuse(trace, limits));
        let kernels: Vec<_> = kernels.into_iter().flat_map(|kernel| self.backend.fit(kernel, &mut slots)).collect();
        let sizes: Vec<u64> = slots.iter().map(|slot| slot.len as u64 * slot.dtype.bytes()).collect();
        let (sources, slots) = assign::assign(trace, &kernels, &sizes, &inputs, &outputs);
        if self.print_plans {
            note!("plan: {} nodes, {} kernels, {} buffers", trace.len(), kernels.len(), sources.len());
            for kernel in &kernels {
                let buffers = |written: bool| -> Vec<usize> {
                    let operands = kernel.operands.iter().filter(|operand| operand.written == written);
                    operands.filter_map(|operand| Some(slots[operand.slot?])).collect()
                };
                note!("  {}: buffers {:?} -> {:?}", kernel.summary().name, buffers(false), buffers(true));
            }
        }
        self.backend.update_counters(|counters| counters.plans_built += 1);
        Ok(Plan { compiled: self.backend.compile(&kernels)?, sources, slots, outputs })
    }

    fn run(
        &self,
        plan: &Plan,
        trace: &Trace,
        traced: &Traced,
        ending: Ending,
        profile: Option<Profiling>,
    ) -> Result<()> {
        let source = |source: &BufferSource| match *source {
            BufferSource::Input(node) => Ok(traced.stored(node).storage.clone()),
            BufferSource::Fresh(bytes) => self.backend.allocate(bytes).map(Arc::new),
        };
        let buffers = plan.sources.iter().map(source).collect::<Result<Vec<_>>>()?;
        let slots: Vec<&Storage> = plan.slots.iter().map(|&source| &*buffers[source]).collect();
        let fault = self.backend.run(&plan.compiled, &slots, &traced.arguments, ending, profile)?;

        // Each node carries the open verdicts of its own ancestors, so a bad index spoils nothing else.
        let mut verdicts: Vec<Vec<Verdict>> = traced
            .stored
            .iter()
            .map(|stored| stored.as_ref().map_or(Vec::new(), |x| Verdict::open(&x.verdicts)))
            .collect();
        for &(node, slot) in &plan.outputs {
            if let Some(Op::Guard { op, message, location }) = &trace[node].op {
                let error = Error::Invalid { op, message: message.to_string(), location: Some(location) };
                verdicts[node].extend(self.backend.watch_flag(slots[slot], error));
            }
        }
        if verdicts.iter().any(|open| !open.is_empty()) {
            for (node, entry) in trace.iter().enumerate() {
                let (earlier, own) = verdicts.split_at_mut(node);
                entry.reads.iter().for_each(|read| Verdict::merge(&mut own[0], &earlier[read.node]));
            }
        }
        for &(node, slot) in &plan.outputs {
            let verdicts = fault.iter().cloned().chain(std::mem::take(&mut verdicts[node])).collect();
            traced.nodes[node].resolve(Stored { storage: buffers[plan.slots[slot]].clone(), verdicts });
        }
        Ok(())
    }
}

/// The kernels behind a node, before any device has cut them to fit.
#[cfg(test)]
pub fn unfitted_kernels(
    root: &Arc<Node>,
    limits: crate::kernel::FusionLimits,
) -> (Vec<crate::kernel::Kernel>, Vec<crate::kernel::Slot>) {
    let schedule =
        trace::trace(&[root]).map(|(trace, _)| emit::emit(&trace, &fuse::fuse(&trace, limits))).unwrap_or_default();
    (schedule.kernels, schedule.slots)
}

impl Stream {
    fn remember(&mut self, trace: Trace, plan: Arc<Plan>) {
        while self.plans.len() >= MAX_PLANS || self.plans.keys().map(Vec::len).sum::<usize>() > MAX_CACHED_NODES {
            let oldest = self.plans.values().map(|(_, used_at)| *used_at).min();
            self.plans.retain(|_, (_, used_at)| Some(*used_at) != oldest);
        }
        self.plans.insert(trace, (plan, self.runs));
    }
}
