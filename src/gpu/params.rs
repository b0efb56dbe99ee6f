//! The uniform buffer that holds every plan's parameters. As it is one buffer, plans of different sizes share bind groups.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use range_alloc::RangeAllocator;

use super::Gpu;
use super::capabilities::WINDOW_ALIGNMENT;
use crate::Result;

/// Room for some hundreds of plans.
const ARENA_BYTES: u64 = 8 << 20;

pub(super) struct Arena {
    buffer: wgpu::Buffer,
    ranges: Mutex<RangeAllocator<u64>>,
}

/// One plan's part of an arena. Writes to it are ordered between submits, so it serves every run.
pub(super) struct Params {
    arena: Arc<Arena>,
    range: Range<u64>,
}

impl Gpu {
    /// If the arena is full, another takes its place.
    pub(super) fn new_params(&self, bytes: u64) -> Result<Params> {
        let bytes = bytes.max(1).next_multiple_of(WINDOW_ALIGNMENT);
        let current = &mut *self.params.lock();
        loop {
            if let Some(arena) = current
                && let Ok(range) = arena.ranges.lock().allocate_range(bytes)
            {
                return Ok(Params { arena: arena.clone(), range });
            }
            let size = bytes.max(ARENA_BYTES);
            let buffer = self.new_buffer(size, wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST)?;
            *current = Some(Arc::new(Arena { buffer, ranges: Mutex::new(RangeAllocator::new(0..size)) }));
        }
    }
}

impl Params {
    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.arena.buffer
    }

    pub fn start(&self) -> u64 {
        self.range.start
    }
}

impl Drop for Params {
    fn drop(&mut self) {
        self.arena.ranges.lock().free_range(self.range.clone());
    }
}
