//! Binding a dispatch: a window of each buffer, the arguments, and a cached bind group.

use std::num::NonZero;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::capabilities::WINDOW_ALIGNMENT;
use super::dispatch::Dispatch;
use super::{Buffer, Gpu};
use crate::memory::Pool;
use crate::{Error, Result};

/// The bytes of a buffer that one binding covers.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Window {
    buffer_id: u64,
    offset: u64,
    size: u64,
}

/// It holds no dispatch and no size of a tensor, so that those that use the same buffers share a bind group.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Key {
    /// The uniform buffer, and the words of it that are bound.
    params: Option<(wgpu::Buffer, Range<usize>)>,
    writes: Arc<[bool]>,
    windows: Vec<Window>,
}

struct Cached {
    bind_group: wgpu::BindGroup,
    /// The value of [`BindGroups::uses`] at its last use.
    used_at: u64,
}

#[derive(Default)]
pub(super) struct BindGroups {
    cached: FxHashMap<Key, Cached>,
    uses: u64,
    /// The key that is being looked up, kept to reuse its allocation.
    wanted: Key,
    /// The pool's count of discards when the cache was last known to hold no discarded buffer.
    discards: u64,
}

impl BindGroups {
    pub fn clear(&mut self) {
        self.cached.clear();
    }

    /// Drops the bind groups of buffers that the pool has discarded, which they would keep alive.
    pub fn tidy(&mut self, pool: &Pool<wgpu::Buffer>) {
        let discards = pool.discards();
        if std::mem::replace(&mut self.discards, discards) != discards {
            pool.with_ids(|exists| self.cached.retain(|key, _| key.windows.iter().all(|x| exists(x.buffer_id))));
        }
    }

    /// Evicts the least recently used half, if the cache has reached its `capacity`.
    fn make_room(&mut self, capacity: usize) {
        if self.cached.len() >= capacity {
            let mut times: Vec<u64> = self.cached.values().map(|cached| cached.used_at).collect();
            let (_, &mut median, _) = times.select_nth_unstable(capacity / 2);
            self.cached.retain(|_, cached| cached.used_at >= median);
        }
    }
}

impl Gpu {
    /// Fills in the dispatch's part of `words`, and gives its bind group. It checks every operand's range against its
    /// buffer.
    pub(super) fn bind(
        &self,
        cache: &mut BindGroups,
        dispatch: &Dispatch,
        slots: &[&Buffer],
        arguments: &[u32],
        params: &wgpu::Buffer,
        words: &mut [u32],
    ) -> Result<wgpu::BindGroup> {
        let is_user_shader = dispatch.params.is_empty();
        let binding_bytes = self.hardware.can.binding_bytes;
        let params_words = dispatch.params.start..dispatch.params.end.next_multiple_of(WINDOW_ALIGNMENT as usize / 4);
        cache.wanted.params = (!is_user_shader).then(|| (params.clone(), params_words));
        cache.wanted.writes = dispatch.pipeline.writes.clone();
        let windows = &mut cache.wanted.windows;
        windows.clear();
        for (place, operand) in dispatch.operands.iter().enumerate() {
            let shift = operand.shift.map_or(0, |argument| i64::from(arguments[argument]));
            let mut window_start = 0;
            if let Some(buffer) = operand.slot.map(|slot| slots[slot]) {
                let (lowest, highest) = operand.bounds;
                let byte_offset = |position: i64| ((position + shift) * operand.element_bytes) as u64;
                let low = byte_offset(lowest);
                let end = byte_offset(highest + 1);
                window_start = if end <= binding_bytes { 0 } else { low / WINDOW_ALIGNMENT * WINDOW_ALIGNMENT };
                let window_end = (window_start + binding_bytes).min(buffer.bytes / 4 * 4);
                if low > end || end > window_end {
                    let message = format!("{} reaches outside its buffer", dispatch.summary.name);
                    return Err(Error::Device { message });
                }
                let size = if is_user_shader { end.next_multiple_of(4) } else { window_end - window_start };
                if operand.binds {
                    windows.push(Window { buffer_id: buffer.id, offset: window_start, size });
                }
            }
            if !is_user_shader {
                let base = operand.offset + shift - window_start as i64 / operand.element_bytes;
                words[dispatch.first_base + place] = base as u32;
            }
        }
        for (place, &argument) in dispatch.scalars.iter().enumerate() {
            words[dispatch.first_base + dispatch.operands.len() + place] = arguments[argument];
        }

        cache.uses += 1;
        if let Some(Cached { bind_group, used_at }) = cache.cached.get_mut(&cache.wanted) {
            *used_at = cache.uses;
            return Ok(bind_group.clone());
        }
        cache.make_room(self.hardware.can.bind_groups);
        let bound = dispatch.operands.iter().filter(|operand| operand.binds);
        let buffers = bound.filter_map(|operand| Some(&slots[operand.slot?].buffer));
        let bind_group =
            self.new_bind_group(dispatch, cache.wanted.params.as_ref(), buffers.zip(&cache.wanted.windows));
        cache.cached.insert(cache.wanted.clone(), Cached { bind_group: bind_group.clone(), used_at: cache.uses });
        Ok(bind_group)
    }

    fn new_bind_group<'a>(
        &self,
        dispatch: &Dispatch,
        params: Option<&'a (wgpu::Buffer, Range<usize>)>,
        windows: impl Iterator<Item = (&'a wgpu::Buffer, &'a Window)>,
    ) -> wgpu::BindGroup {
        self.pool.counters(|counters| counters.bind_groups_built += 1);
        let part = |buffer, offset, size| wgpu::BufferBinding { buffer, offset, size: NonZero::new(size) };
        let storage = windows.map(|(buffer, &Window { offset, size, .. })| match self.is_dry_run() {
            true => buffer.as_entire_buffer_binding(),
            false => part(buffer, offset, size),
        });
        let bindings = params
            .map(|(buffer, words)| part(buffer, 4 * words.start as u64, 4 * words.len() as u64))
            .into_iter()
            .chain(storage);
        let entry = |(binding, part)| wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(part) };
        let layout = &dispatch.pipeline.layout;
        let entries = (0..).zip(bindings).map(entry).collect::<Vec<_>>();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
    }
}
