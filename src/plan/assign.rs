//! Assigning buffers to slots. Slots whose lifetimes do not overlap share one.

use std::ops::RangeInclusive;

use super::trace::Trace;
use crate::kernel::{Bundle, Kernel};
use crate::memory::size_class;

/// Where a buffer of a plan comes from.
#[derive(Clone, Copy, Debug)]
pub enum BufferSource {
    /// The storage of this node of the trace.
    Input(usize),
    /// A buffer of this many bytes from the pool.
    Fresh(u64),
}

struct SharedBuffer {
    bytes: u64,
    busy: Vec<RangeInclusive<usize>>,
}

/// The buffers, and the one for each slot. The largest slots choose first, each the smallest buffer that is free.
pub fn assign(
    trace: &Trace,
    bundles: &[Bundle],
    sizes: &[u64],
    inputs: &[(usize, usize)],
    outputs: &[(usize, usize)],
) -> (Vec<BufferSource>, Vec<usize>) {
    const FOREVER: usize = usize::MAX;
    let mut first = vec![FOREVER; sizes.len()];
    let mut last = vec![0; sizes.len()];
    for (time, bundle) in bundles.iter().enumerate() {
        for (slot, _) in bundle.iter().flat_map(Kernel::stored_operands) {
            first[slot] = first[slot].min(time);
            last[slot] = time;
        }
    }
    for &(_, slot) in outputs {
        last[slot] = FOREVER;
    }

    let mut sources = Vec::new();
    let mut buffers = Vec::new();
    let mut buffer_of = vec![None; sizes.len()];
    for &(node, slot) in inputs {
        buffer_of[slot] = Some(sources.len());
        sources.push(BufferSource::Input(node));
        let until = if trace[node].kept { FOREVER } else { last[slot] };
        buffers.push(SharedBuffer { bytes: size_class(sizes[slot]), busy: vec![0..=until] });
    }
    let mut waiting: Vec<usize> = (0..sizes.len()).filter(|&slot| buffer_of[slot].is_none()).collect();
    waiting.sort_by_key(|&slot| (std::cmp::Reverse(size_class(sizes[slot])), last[slot] != FOREVER, first[slot]));
    for slot in waiting {
        let bytes = size_class(sizes[slot]);
        let suits = |&buffer: &usize| {
            let SharedBuffer { bytes: room, busy } = &buffers[buffer];
            // A result outlives the plan, so it must not hold on to a larger buffer.
            let fits = if last[slot] == FOREVER { *room == bytes } else { *room >= bytes };
            fits && busy.iter().all(|other| *other.end() < first[slot] || last[slot] < *other.start())
        };
        let smallest_free = (0..buffers.len()).filter(suits).min_by_key(|&buffer| buffers[buffer].bytes);
        let buffer = smallest_free.unwrap_or_else(|| {
            sources.push(BufferSource::Fresh(sizes[slot]));
            buffers.push(SharedBuffer { bytes, busy: Vec::new() });
            sources.len() - 1
        });
        buffers[buffer].busy.push(first[slot]..=last[slot]);
        buffer_of[slot] = Some(buffer);
    }
    (sources, buffer_of.into_iter().flatten().collect())
}
