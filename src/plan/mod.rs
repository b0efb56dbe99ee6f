//! From pending nodes to kernel calls: trace, fuse, emit, fit to the device, assign buffers. Plans are cached by
//! the trace, so a loop's second step only replays.

mod assign;
mod cache;
mod emit;
mod evaluator;
mod fuse;
mod group;
mod inline;
mod trace;

use std::sync::Arc;

pub use evaluator::Evaluator;

use crate::backend::{Backend, Compiled, Ending, Profiling, Storage};
use crate::error::note;
use crate::graph::{Op, Stored};
use crate::verdict::Verdict;
use crate::{DeviceOptions, Error, Result};
use assign::BufferSource;
use trace::{Trace, Traced};

struct Plan {
    trace: Trace,
    compiled: Compiled,
    sources: Vec<BufferSource>,
    /// The buffer of each slot.
    slots: Vec<usize>,
    /// Each kept node, and its slot.
    outputs: Vec<(usize, usize)>,
}

impl Plan {
    fn new(trace: Trace, backend: &Backend, options: &DeviceOptions) -> Result<Self> {
        let mut limits = backend.fusion_limits();
        if options.unfused {
            limits.ops = 1;
            limits.tiny_ops = 1;
            limits.small_matvec = 0;
        }
        let mut schedule = emit::emit(&trace, &fuse::fuse(&trace, limits));
        inline::inline(&mut schedule, limits);
        let emit::Schedule { kernels, mut slots, inputs, outputs } = schedule;
        let results = Vec::from_iter(outputs.iter().map(|&(_, slot)| slot));
        let bundles = backend.fit(kernels, &mut slots, &results)?;
        let sizes: Vec<u64> = slots.iter().map(|slot| slot.len as u64 * slot.dtype.bytes()).collect();
        let (sources, slots) = assign::assign(&trace, &bundles, &sizes, &inputs, &outputs);
        if options.print_plans {
            note!("plan: {} nodes, {} kernels, {} buffers", trace.len(), bundles.len(), sources.len());
            for (place, kernel) in bundles.iter().flat_map(|bundle| bundle.iter().enumerate()) {
                let buffers = |written: bool| -> Vec<usize> {
                    let operands = kernel.stored_operands().filter(|(_, operand)| operand.written == written);
                    operands.map(|(slot, _)| slots[slot]).collect()
                };
                let lead = if place > 0 { "    with " } else { "  " };
                note!("{lead}{}: buffers {:?} -> {:?}", kernel.summary().name, buffers(false), buffers(true));
            }
        }
        backend.update_counters(|counters| counters.plans_built += 1);
        Ok(Self { trace, compiled: backend.compile(&bundles)?, sources, slots, outputs })
    }

    fn run(&self, backend: &Backend, traced: &Traced, ending: Ending, profiling: Option<Profiling>) -> Result<()> {
        let source = |source: &BufferSource| match *source {
            BufferSource::Input(node) => Ok(traced.stored(node).storage.clone()),
            BufferSource::Fresh(bytes) => backend.allocate(bytes).map(Arc::new),
        };
        let buffers = self.sources.iter().map(source).collect::<Result<Vec<_>>>()?;
        let slots: Vec<&Storage> = self.slots.iter().map(|&source| &*buffers[source]).collect();
        let fault = backend.run(&self.compiled, &slots, &traced.arguments, ending, profiling)?;

        let mut verdicts = self.verdicts(backend, traced, &slots);
        for &(node, slot) in &self.outputs {
            let inherited = verdicts.get_mut(node).map(std::mem::take).unwrap_or_default();
            let storage = buffers[self.slots[slot]].clone();
            traced.nodes[node].resolve(Stored { storage, verdicts: fault.iter().cloned().chain(inherited).collect() });
        }
        Ok(())
    }

    /// For each node, the open verdicts of its own ancestors, so that a bad index fails only the results that depend on
    /// it. It is empty if there are none at all.
    fn verdicts(&self, backend: &Backend, traced: &Traced, slots: &[&Storage]) -> Vec<Vec<Verdict>> {
        let of_guard = |&(node, slot): &(usize, usize)| {
            let Some(Op::Guard { op, message, location }) = &self.trace[node].op else { return None };
            let error = Error::Invalid { op, message: message.to_string(), location: Some(location) };
            Some((node, vec![backend.watch_flag(slots[slot], error)?]))
        };
        let of_input =
            |(node, stored): (usize, &Option<Stored>)| Some((node, Verdict::open(&stored.as_ref()?.verdicts)));
        let sources =
            traced.stored.iter().enumerate().filter_map(of_input).chain(self.outputs.iter().filter_map(of_guard));
        let mut verdicts = Vec::new();
        for (node, open) in sources.filter(|(_, open)| !open.is_empty()) {
            verdicts.resize(self.trace.len(), Vec::new());
            verdicts[node] = open;
        }
        for (node, entry) in self.trace.iter().enumerate().take(verdicts.len()) {
            let (earlier, own) = verdicts.split_at_mut(node);
            for read in &entry.reads {
                Verdict::merge(&mut own[0], &earlier[read.node]);
            }
        }
        verdicts
    }
}
