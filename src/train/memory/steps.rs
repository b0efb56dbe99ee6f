//! The work of a run's real steps, as a dry run counts it.

use std::iter::Sum;

use serde::Serialize;

use crate::Counters;

/// The tokens of some examples.
#[derive(Serialize, Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct TokenCounts {
    /// Those that the examples have, each on its own.
    pub tokens: usize,
    /// Those that go through the model: each shared prefix once, and the padding.
    pub computed_tokens: usize,
}

impl Sum for TokenCounts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            tokens: sum.tokens + part.tokens,
            computed_tokens: sum.computed_tokens + part.computed_tokens,
        })
    }
}

/// What one step adds to a device's [`Counters`].
#[derive(Serialize, Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each is the counter of that name")]
pub struct StepCounts {
    #[serde(flatten)]
    pub tokens: TokenCounts,
    pub flops: u64,
    pub moved_bytes: u64,
    pub uploaded_bytes: u64,
    pub dispatches: u64,
    pub plans_built: u64,
    pub allocations: u64,
    pub bind_groups_built: u64,
    pub readbacks: u64,
}

impl StepCounts {
    pub(crate) fn between(before: &Counters, after: &Counters, tokens: TokenCounts) -> Self {
        Self {
            tokens,
            flops: after.flops - before.flops,
            moved_bytes: after.moved_bytes - before.moved_bytes,
            uploaded_bytes: after.uploaded_bytes - before.uploaded_bytes,
            dispatches: after.dispatches - before.dispatches,
            plans_built: after.plans_built - before.plans_built,
            allocations: after.allocations - before.allocations,
            bind_groups_built: after.bind_groups_built - before.bind_groups_built,
            readbacks: after.readbacks - before.readbacks,
        }
    }
}
