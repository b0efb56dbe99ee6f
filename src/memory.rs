//! The buffer pool, for either device, and the device's counters.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Counters, DeviceOptions, Error, Result};

const MIN_POOL_LIMIT: u64 = 64 << 20;
const MAX_POOLED_BUFFERS: usize = 4096;
const SMALLEST: u64 = 256;
/// A buffer that is lent is at most this many times the size that was asked for.
const MAX_LENT_RATIO: u64 = 16;

/// The size that a request is rounded up to: eight classes to a doubling, so that near sizes share buffers.
pub fn size_class(bytes: u64) -> u64 {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 16).max(SMALLEST))
}

/// The purpose of an upload, which decides how it is allocated and staged.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Upload {
    Usual,
    /// Long-lived values, such as weights. Their buffer is not rounded up to a size class, and is never reused.
    Lasting,
    /// Values that are uploaded again at every step. They are staged while the device runs earlier work.
    Streamed,
}

pub struct Pool<B> {
    state: Mutex<PoolState<B>>,
    budget: Option<u64>,
    limit: Option<u64>,
    /// The largest buffer that the device can make.
    largest: u64,
}

struct PoolState<B> {
    /// By size and id. Taking the lowest id makes a training loop get the same buffers, and so the same bind groups.
    free: BTreeMap<(u64, u64), Free<B>>,
    /// The buffers that are free or in use, by id, with the size of each that can be reused.
    sizes: FxHashMap<u64, Option<u64>>,
    /// Whether a request may get a larger free buffer. That saves allocations, and holds more memory while it is in use.
    lends: bool,
    /// How much larger the buffers in use are than was asked for. That is held, and does not count as live.
    lent_bytes: u64,
    counters: Counters,
    /// Like `peak_bytes`, but never reset.
    high_water: u64,
    /// Pooled buffers are freed to keep live and pooled bytes together within this.
    target: u64,
    returns: u64,
    discards: u64,
}

struct Free<B> {
    buffer: B,
    returned_at: u64,
}

/// A buffer in use. Dropping it returns it to its pool.
pub struct Lease<B: Clone> {
    pub buffer: B,
    pub id: u64,
    pub bytes: u64,
    /// The part of those that was not asked for.
    lent_bytes: u64,
    /// The user holds the buffer too, or its size is not a size class, so it is never overwritten or reused.
    shared: AtomicBool,
    pool: Arc<Pool<B>>,
}

impl<B: Clone> Pool<B> {
    pub fn new(options: &DeviceOptions, largest: u64) -> Arc<Self> {
        let state = PoolState {
            free: BTreeMap::new(),
            sizes: FxHashMap::default(),
            lends: false,
            lent_bytes: 0,
            counters: Counters::default(),
            high_water: 0,
            target: u64::MAX,
            returns: 0,
            discards: 0,
        };
        Arc::new(Self { state: Mutex::new(state), budget: options.memory_budget, limit: options.pool_limit, largest })
    }

    /// A buffer of at least `bytes`. `create` makes one when none is free, and gives `None` when memory has run out.
    pub fn take(self: &Arc<Self>, bytes: u64, purpose: Upload, create: impl Fn(u64) -> Option<B>) -> Result<Lease<B>> {
        let is_lasting = purpose == Upload::Lasting;
        let rounded = if is_lasting { bytes.next_multiple_of(SMALLEST) } else { size_class(bytes) };
        let rounded = rounded.min(self.largest);
        let mut state = self.state.lock();
        let live = state.counters.live_bytes + state.lent_bytes;
        let refusal = Error::OutOfMemory { requested: bytes, live, budget: self.budget };
        let room = self.budget.map_or(Some(u64::MAX), |budget| budget.checked_sub(live + rounded));
        let Some(room) = room.filter(|_| bytes <= rounded) else { return Err(refusal) };
        let largest = if state.lends && !is_lasting { MAX_LENT_RATIO * rounded } else { rounded };
        let suitable = (rounded, 0)..=(largest.min(rounded.saturating_add(room)), u64::MAX);
        let reusable = state.free.range(suitable).next().map(|(&key, _)| key);
        let (size, id, buffer) = match reusable.and_then(|key| state.free.remove_entry(&key)) {
            Some(((size, id), free)) => {
                state.counters.pooled_bytes -= size;
                (size, id, free.buffer)
            }
            None => {
                let wanted = state.target.saturating_sub(live + rounded);
                state.shrink_to(room.min(wanted));
                let retry = || {
                    state.shrink_to(0);
                    create(rounded)
                };
                let buffer = create(rounded).or_else(retry).ok_or(refusal)?;
                state.counters.allocations += 1;
                (rounded, state.new_id((!is_lasting).then_some(rounded)), buffer)
            }
        };
        let lent_bytes = size - rounded;
        state.lent_bytes += lent_bytes;
        state.add_live(rounded);
        Ok(Lease { buffer, id, bytes: size, lent_bytes, shared: AtomicBool::new(is_lasting), pool: self.clone() })
    }

    /// Counts a user's buffer as live while a tensor holds it.
    pub fn adopt(self: &Arc<Self>, buffer: B, bytes: u64) -> Lease<B> {
        let mut state = self.state.lock();
        state.add_live(bytes);
        Lease {
            buffer,
            id: state.new_id(None),
            bytes,
            lent_bytes: 0,
            shared: AtomicBool::new(true),
            pool: self.clone(),
        }
    }

    /// The bytes left in the memory budget, if there is one.
    pub fn budget_left(&self) -> Option<u64> {
        Some(self.budget?.saturating_sub(self.state.lock().counters.live_bytes))
    }

    pub fn set_memory_target(&self, bytes: u64) {
        self.state.lock().target = bytes;
    }

    /// Frees the pooled buffers, and ends any lending.
    pub fn trim(&self) {
        let mut state = self.state.lock();
        state.lends = false;
        state.shrink_to(0);
    }

    pub fn set_lending(&self, lends: bool) {
        self.state.lock().lends = lends;
    }

    pub fn is_lending(&self) -> bool {
        self.state.lock().lends
    }

    /// The sizes of the reusable buffers, free or in use, from the smallest.
    pub fn buffer_sizes(&self) -> Vec<u64> {
        let mut sizes = Vec::from_iter(self.state.lock().sizes.values().flatten().copied());
        sizes.sort_unstable();
        sizes
    }

    /// How many buffers have left the pool for good. When this changes, a cache that holds buffers must drop those.
    pub fn discards(&self) -> u64 {
        self.state.lock().discards
    }

    /// Runs `body` with a test of whether the buffer of an id is free or in use, and not discarded.
    pub fn with_ids(&self, body: impl FnOnce(&dyn Fn(u64) -> bool)) {
        let state = self.state.lock();
        body(&|id| state.sizes.contains_key(&id));
    }

    pub fn counters<R>(&self, access: impl FnOnce(&mut Counters) -> R) -> R {
        access(&mut self.state.lock().counters)
    }
}

impl<B> PoolState<B> {
    fn new_id(&mut self, size: Option<u64>) -> u64 {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        self.sizes.insert(id, size);
        id
    }

    fn discard(&mut self, id: u64) {
        self.sizes.remove(&id);
        self.discards += 1;
    }

    fn add_live(&mut self, bytes: u64) {
        self.counters.live_bytes += bytes;
        self.counters.peak_bytes = self.counters.peak_bytes.max(self.counters.live_bytes);
        let held = self.counters.live_bytes + self.counters.pooled_bytes + self.lent_bytes;
        self.counters.peak_held_bytes = self.counters.peak_held_bytes.max(held);
        self.high_water = self.high_water.max(self.counters.live_bytes);
    }

    /// Frees the least recently used buffers, until at most `bytes` are pooled.
    fn shrink_to(&mut self, bytes: u64) {
        while self.counters.pooled_bytes > bytes || self.free.len() > MAX_POOLED_BUFFERS {
            let Some((&oldest, _)) = self.free.iter().min_by_key(|(_, free)| free.returned_at) else { break };
            let (size, id) = oldest;
            self.free.remove(&oldest);
            self.counters.pooled_bytes -= size;
            self.discard(id);
        }
    }
}

impl<B: Clone> Lease<B> {
    pub fn share(&self) {
        self.shared.store(true, Relaxed);
    }

    pub fn is_shared(&self) -> bool {
        self.shared.load(Relaxed)
    }
}

impl<B: Clone> Drop for Lease<B> {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.counters.live_bytes -= self.bytes - self.lent_bytes;
        state.lent_bytes -= self.lent_bytes;
        if self.is_shared() {
            state.discard(self.id);
            return;
        }
        state.returns += 1;
        let free = Free { buffer: self.buffer.clone(), returned_at: state.returns };
        state.free.insert((self.bytes, self.id), free);
        state.counters.pooled_bytes += self.bytes;
        let usual_limit = if state.lends { u64::MAX } else { state.high_water.max(MIN_POOL_LIMIT) };
        let limit = self.pool.limit.unwrap_or(usual_limit);
        state.shrink_to(limit);
    }
}
