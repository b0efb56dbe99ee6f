//! The one search for a memory plan, for training and for inference.

use super::{MemoryOptions, StepUsage};
use crate::nn::{MemoryPlan, Workload};
use crate::{Interrupt, Result};

/// Some work on a dry-run device.
pub trait Trial {
    fn workload(&self) -> Workload;

    /// Runs it with `plan`, which streams at least the layers of the last.
    fn run(&mut self, plan: &MemoryPlan) -> Result<StepUsage>;
}

pub struct Found {
    pub plan: MemoryPlan,
    pub usage: StepUsage,
}

/// The first plan from `plan` on that needs no more than `limit` bytes, or else the one that needs least.
pub fn search(
    trial: &mut impl Trial,
    options: &MemoryOptions,
    mut plan: MemoryPlan,
    limit: Option<u64>,
) -> Result<Found> {
    let mut smallest: Option<Found> = None;
    loop {
        Interrupt::check()?;
        let workload = trial.workload();
        let usage = match trial.run(&plan) {
            Ok(usage) => usage,
            // Smaller micro-batches may mend it, as when a tensor is past the size of one buffer.
            Err(error) => {
                plan = options.with_smaller_batches(plan, &workload, 0).ok_or(error)?;
                continue;
            }
        };
        let excess = usage.needed_bytes().saturating_sub(limit.unwrap_or(u64::MAX));
        // A saving may cost more than it saves.
        let earlier = smallest.take().filter(|earlier| earlier.usage.needed_bytes() <= usage.needed_bytes());
        let found = earlier.unwrap_or(Found { plan, usage });
        match options.next_smaller(plan, &workload, excess) {
            Some(next) if excess > 0 => plan = next,
            _ => return Ok(found),
        }
        smallest = Some(found);
    }
}

/// Work that runs many times, in batches of several sizes.
pub trait RepeatedTrial: Trial {
    /// [Runs](Trial::run) it with a pool that frees nothing, and lends larger buffers.
    fn run_lending(&mut self, plan: &MemoryPlan) -> Result<Replayed>;
}

/// A plan whose steps allocate nothing.
pub struct Replayed {
    pub found: Found,
    /// All the buffers that the device holds in its largest step.
    pub buffer_sizes: Vec<u64>,
}

/// Spends what `fitting` leaves of `limit`: on holding all of a step's buffers, and then on recomputing less. `None` if
/// there is too little for the first.
pub fn with_spare_memory(
    trial: &mut impl RepeatedTrial,
    options: &MemoryOptions,
    mut fitting: MemoryPlan,
    limit: Option<u64>,
) -> Result<Option<Replayed>> {
    let workload = trial.workload();
    if !options.may_keep_blocks(&fitting, &workload) {
        return if workload.rows.is_some() { with_room_for_buffers(trial, options, fitting, limit) } else { Ok(None) };
    }
    // These cost less time than the recomputation that their memory saves.
    fitting.stream_embeddings = workload.streamable_layer_bytes.is_some() && options.stream_layers.is_none();
    fitting.logit_bytes = fitting.logit_bytes.min(MemoryPlan::default().logit_bytes / 2);
    let mut best = None;
    let mut untried = 0..2 * workload.layers;
    while !untried.is_empty() {
        Interrupt::check()?;
        let level = untried.start.midpoint(untried.end);
        let replayed = trial.run_lending(&fitting.keeping(&workload, level))?;
        if replayed.found.usage.peak_bytes() <= limit.unwrap_or(u64::MAX) {
            untried.start = level + 1;
            best = Some(replayed);
        } else {
            untried.end = level;
        }
    }
    Ok(best)
}

/// A plan that streams anyway streams a little more, if that makes room for all of a step's buffers.
fn with_room_for_buffers(
    trial: &mut impl RepeatedTrial,
    options: &MemoryOptions,
    mut plan: MemoryPlan,
    limit: Option<u64>,
) -> Result<Option<Replayed>> {
    loop {
        Interrupt::check()?;
        let replayed = trial.run_lending(&plan)?;
        let excess = replayed.found.usage.peak_bytes().saturating_sub(limit.unwrap_or(u64::MAX));
        if excess == 0 {
            return Ok(Some(replayed));
        }
        let Some(next) = options.with_room_for_buffers(plan, &trial.workload(), excess) else { return Ok(None) };
        plan = next;
    }
}
