//! Giving a dispatch its buffers: the window of each, the arguments, and a cached bind group.

use std::num::NonZero;

use rustc_hash::FxHashMap;

use super::capabilities::WINDOW_ALIGNMENT;
use super::dispatch::Dispatch;
use super::{Buffer, Gpu};
use crate::{Error, Result};

/// Mesa takes a memory mapping for each bind group, and crashes when the process runs out of them.
const MAX_BIND_GROUPS: usize = 16_384;

/// A buffer's id, an offset and a size.
type Window = (u64, u64, u64);
/// A dispatch's id and the windows that it binds.
type Key = (u64, Vec<Window>);

#[derive(Default)]
pub(super) struct BindGroups {
    /// Each with the count of uses at its last one.
    cached: FxHashMap<Key, (wgpu::BindGroup, u64)>,
    uses: u64,
    /// The key that is being looked up, kept for its memory.
    wanted: Key,
    /// The pool's count of discards when the cache was last known to hold no discarded buffer.
    discards: u64,
}

impl BindGroups {
    pub fn clear(&mut self) {
        self.cached.clear();
    }

    /// Lets go of those that would keep a discarded buffer alive.
    pub fn tidy(&mut self, discards: u64) {
        if std::mem::replace(&mut self.discards, discards) != discards {
            self.clear();
        }
    }

    /// Lets go of the older half, if there are too many.
    fn make_room(&mut self) {
        if self.cached.len() >= MAX_BIND_GROUPS {
            let mut times: Vec<u64> = self.cached.values().map(|&(_, used_at)| used_at).collect();
            let median = *times.select_nth_unstable(MAX_BIND_GROUPS / 2).1;
            self.cached.retain(|_, (_, used_at)| *used_at >= median);
        }
    }
}

impl Gpu {
    /// Fills in the dispatch's part of `words`, and gives its bind group. This proves every operand's range.
    pub(super) fn bind(
        &self,
        cache: &mut BindGroups,
        dispatch: &Dispatch,
        slots: &[&Buffer],
        arguments: &[u32],
        params: &wgpu::Buffer,
        words: &mut [u32],
    ) -> Result<wgpu::BindGroup> {
        let is_users = dispatch.params.is_empty();
        let binding_bytes = self.hardware.can.binding_bytes;
        let (id, windows) = &mut cache.wanted;
        *id = dispatch.id;
        windows.clear();
        for (place, operand) in dispatch.operands.iter().enumerate() {
            let shift = operand.shift.map_or(0, |argument| i64::from(arguments[argument]));
            let mut window_start = 0;
            if let Some(buffer) = operand.slot.map(|slot| slots[slot]) {
                let [low, end] =
                    [operand.bounds.0, operand.bounds.1 + 1].map(|at| ((at + shift) * operand.element_bytes) as u64);
                window_start = if end <= binding_bytes { 0 } else { low / WINDOW_ALIGNMENT * WINDOW_ALIGNMENT };
                let window_end = (window_start + binding_bytes).min(buffer.bytes / 4 * 4);
                if low > end || end > window_end {
                    let message = format!("{} reaches outside its buffer", dispatch.summary.name);
                    return Err(Error::Device { message });
                }
                let size = if is_users { end.next_multiple_of(4) } else { window_end - window_start };
                windows.extend(operand.binds.then_some((buffer.id, window_start, size)));
            }
            if !is_users {
                let base = operand.offset + shift - window_start as i64 / operand.element_bytes;
                words[dispatch.first_base + place] = base as u32;
            }
        }
        for (place, &argument) in dispatch.scalars.iter().enumerate() {
            words[dispatch.first_base + dispatch.operands.len() + place] = arguments[argument];
        }

        cache.uses += 1;
        if let Some((bind_group, used_at)) = cache.cached.get_mut(&cache.wanted) {
            *used_at = cache.uses;
            return Ok(bind_group.clone());
        }
        cache.make_room();
        let bound = dispatch.operands.iter().filter(|operand| operand.binds);
        let buffers = bound.filter_map(|operand| Some(&slots[operand.slot?].buffer));
        let bind_group = self.new_bind_group(dispatch, params, buffers.zip(&cache.wanted.1));
        cache.cached.insert(cache.wanted.clone(), (bind_group.clone(), cache.uses));
        Ok(bind_group)
    }

    fn new_bind_group<'a>(
        &self,
        dispatch: &Dispatch,
        params: &'a wgpu::Buffer,
        windows: impl Iterator<Item = (&'a wgpu::Buffer, &'a Window)>,
    ) -> wgpu::BindGroup {
        self.pool.counters(|counters| counters.bind_groups_built += 1);
        let part = |buffer, offset, size| wgpu::BufferBinding { buffer, offset, size: NonZero::new(size) };
        let [start, len] = [dispatch.params.start, dispatch.params.len()].map(|words| 4 * words as u64);
        let storage = windows.map(|(buffer, &(_, offset, size))| match self.is_dry_run() {
            true => buffer.as_entire_buffer_binding(),
            false => part(buffer, offset, size),
        });
        let bindings = (len > 0).then(|| part(params, start, len)).into_iter().chain(storage);
        let entry = |(binding, part)| wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(part) };
        let layout = &dispatch.pipeline.layout;
        let entries = (0..).zip(bindings).map(entry).collect::<Vec<_>>();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
    }
}
