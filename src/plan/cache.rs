//! A device's LRU cache of plans, keyed by their traces.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Plan;
use super::trace::Key;
use crate::Result;

/// A fine-tune has about ten for each length of row, and as many for each count of scored tokens.
const MAX_PLANS: usize = 512;
/// The nodes of all cached plans together.
const MAX_CACHED_NODES: usize = 1 << 18;

#[derive(Default)]
pub struct Plans {
    by_key: FxHashMap<Key, Cached>,
    runs: u64,
}

struct Cached {
    plan: Arc<Plan>,
    /// The value of `runs` at its last use.
    used_at: u64,
}

impl Plans {
    pub fn get_or_make(&mut self, key: Key, make: impl FnOnce(&Key) -> Result<Plan>) -> Result<Arc<Plan>> {
        self.runs += 1;
        if let Some(Cached { plan, used_at }) = self.by_key.get_mut(&key) {
            *used_at = self.runs;
            return Ok(plan.clone());
        }
        let plan = Arc::new(make(&key)?);
        while self.is_full() {
            let oldest = self.by_key.values().map(|cached| cached.used_at).min();
            self.by_key.retain(|_, cached| Some(cached.used_at) != oldest);
        }
        self.by_key.insert(key, Cached { plan: plan.clone(), used_at: self.runs });
        Ok(plan)
    }

    fn is_full(&self) -> bool {
        self.by_key.len() >= MAX_PLANS
            || self.by_key.values().map(|cached| cached.plan.trace.len()).sum::<usize>() > MAX_CACHED_NODES
    }
}
