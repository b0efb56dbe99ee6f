//! The one search for a memory plan, for training and for inference.

use super::{MemoryOptions, StepUsage};
use crate::nn::{MemoryPlan, Workload};
use crate::{Interrupt, Result};

/// Some work on a dry-run device.
pub trait Trial {
    fn workload(&self) -> Workload;

    /// Runs it with `plan`, which has at least the savings of the last.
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
            Err(error) => match options.next_smaller(plan, &workload, 1) {
                Some(next) if plan.micro_batch > 1 => {
                    plan = next;
                    continue;
                }
                _ => return Err(error),
            },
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
