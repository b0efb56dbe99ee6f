//! Dequantising inside the tile: a matmul reads a quantised weight as it is stored, and no scratch copy is made.

use rustc_hash::FxHashMap;

use super::Hardware;
use super::kernels::matmul;
use crate::kernel::{ALIGNMENT, Body, Kernel, Operand, PackedAs, Slot};

/// A launch that makes a scratch copy.
struct Scratch {
    slab_slot: usize,
    slab: PackedAs,
}

/// Drops each launch that dequantises a slab, where all the readers of its result can read the slab. The `results` of the
/// plan have readers outside it.
pub fn in_tiles(mut kernels: Vec<Kernel>, slots: &mut [Slot], results: &[usize], hardware: &Hardware) -> Vec<Kernel> {
    let mut copies: FxHashMap<usize, Scratch> = kernels.iter().filter_map(scratch_of).collect();
    copies.retain(|slot, _| !results.contains(slot));
    for kernel in kernels.iter().filter(|kernel| scratch_of(kernel).is_none()) {
        for matmul in kernel.with_addends() {
            for (place, operand) in matmul.operands.iter().enumerate() {
                if let Some(slot) = operand.slot.filter(|slot| copies.contains_key(slot))
                    && !(place < 2 && can_read_slab(kernel, operand, hardware))
                {
                    copies.remove(&slot);
                }
            }
        }
    }

    kernels.retain(|kernel| scratch_of(kernel).is_none_or(|(slot, _)| !copies.contains_key(&slot)));
    for kernel in &mut kernels {
        let of_addends = kernel.addends.iter_mut().flat_map(|addend| &mut addend.operands);
        for operand in kernel.operands.iter_mut().chain(of_addends) {
            if let Some(copy) = operand.slot.and_then(|slot| copies.get(&slot)) {
                operand.slot = Some(copy.slab_slot);
                operand.packed = Some(copy.slab);
            }
        }
    }
    for &slot in copies.keys() {
        slots[slot].len = 0;
    }
    kernels
}

/// The slot of the copy that `kernel` makes, if it makes one.
pub fn scratch_slot(kernel: &Kernel) -> Option<usize> {
    scratch_of(kernel).map(|(slot, _)| slot)
}

fn scratch_of(kernel: &Kernel) -> Option<(usize, Scratch)> {
    let (Body::Launch(launch, _), [slab, copy]) = (&kernel.body, &kernel.operands[..]) else { return None };
    Some((copy.slot?, Scratch { slab_slot: slab.slot?, slab: launch.dequantises? }))
}

fn can_read_slab(kernel: &Kernel, operand: &Operand, hardware: &Hardware) -> bool {
    let Some((tile, _)) = matmul::workgroup_tile(kernel, hardware) else { return false };
    let has_room = tile.has_room_for_tables(kernel.with_addends().count(), hardware);
    // Each tile of rows dequantises the weights again.
    let rows: usize = operand.layout.dims().filter(|&(_, stride)| stride == 0).map(|(size, _)| size).product();
    let pays = rows <= hardware.policy.dequantising_rows;
    has_room && pays && is_in_whole_packs(operand)
}

/// Whether it is read along its rows, and no pack would straddle two.
fn is_in_whole_packs(operand: &Operand) -> bool {
    let moving = || operand.layout.dims().filter(|&(size, stride)| size > 1 && stride != 0);
    let is_aligned = |(size, stride): (usize, i64)| if stride == 1 { size as i64 } else { stride } % ALIGNMENT == 0;
    operand.layout.offset % ALIGNMENT == 0 && moving().any(|(_, stride)| stride == 1) && moving().all(is_aligned)
}
