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
        if let Some(limit) = limit.filter(|_| excess == 0 && options.may_keep_blocks(&plan, &workload)) {
            return with_most_blocks_kept(trial, Found { plan, usage }, limit);
        }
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

/// Bisects between `fitting`, which recomputes every block, and keeping them all.
fn with_most_blocks_kept(trial: &mut impl Trial, mut fitting: Found, limit: u64) -> Result<Found> {
    let workload = trial.workload();
    let Some(tokens) = fitting.plan.tokens_at_once(&workload) else { return Ok(fitting) };
    let mut kept = 0;
    let mut too_many = workload.layers;
    while kept + 1 < too_many {
        Interrupt::check()?;
        let blocks = kept.midpoint(too_many);
        let plan = MemoryPlan { kept_tokens: blocks * tokens, ..fitting.plan };
        let usage = trial.run(&plan)?;
        if usage.needed_bytes() <= limit {
            kept = blocks;
            fitting = Found { plan, usage };
        } else {
            too_many = blocks;
        }
    }
    Ok(fitting)
}
