//! The plans of a device, by their traces.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Plan;
use super::trace::Key;
use crate::Result;

const MAX_PLANS: usize = 256;
/// The nodes of all cached plans together.
const MAX_CACHED_NODES: usize = 1 << 18;

#[derive(Default)]
pub struct Plans {
    /// Each with the count of runs at its last use.
    by_key: FxHashMap<Key, (Arc<Plan>, u64)>,
    runs: u64,
}

impl Plans {
    pub fn get_or_make(&mut self, key: Key, make: impl FnOnce(&Key) -> Result<Plan>) -> Result<Arc<Plan>> {
        self.runs += 1;
        if let Some((plan, used_at)) = self.by_key.get_mut(&key) {
            *used_at = self.runs;
            return Ok(plan.clone());
        }
        let plan = Arc::new(make(&key)?);
        while self.is_full() {
            let oldest = self.by_key.values().map(|(_, used_at)| *used_at).min();
            self.by_key.retain(|_, (_, used_at)| Some(*used_at) != oldest);
        }
        self.by_key.insert(key, (plan.clone(), self.runs));
        Ok(plan)
    }

    fn is_full(&self) -> bool {
        self.by_key.len() >= MAX_PLANS
            || self.by_key.values().map(|(plan, _)| plan.trace.len()).sum::<usize>() > MAX_CACHED_NODES
    }
}
