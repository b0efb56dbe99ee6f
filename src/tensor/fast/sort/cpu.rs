//! Sorting and top-k on the CPU. An item is a `u64` with the key in its high half and the index in its low half, so
//! items sort as plain integers.

use crate::cpu::threads::for_each_part;
use crate::tensor::fast::Host;

/// A shorter row is not worth the counters of a radix sort.
const RADIX_LEN: usize = 512;
/// Keys are computed, and compared with the threshold, this many at a time.
const BLOCK: usize = 64;

pub fn sort(mut host: Host) {
    let [len, keep] = ["len", "result_len"].map(|name| host.word(name) as usize);
    let flip = host.word("flip");
    let floats = host.setting("FLOATS") == 1;
    let ((x, layout), [values, indices]) = (&host.inputs[0], &mut host.outputs[..]) else { return };
    for_each_part([values, indices], keep, len, |first, [values, indices]| {
        let mut copy = Vec::new();
        let mut items = Vec::new();
        let mut spare = Vec::new();
        for (row, (values, indices)) in (first..).zip(values.chunks_mut(keep).zip(indices.chunks_mut(keep))) {
            let row = layout.row_of(x, row, &mut copy);
            candidates(row, keep, floats, flip, &mut items);
            if items.len() < RADIX_LEN || keep < len {
                keep_first(&mut items, keep);
                items.sort_unstable();
            } else {
                radix_sort(&mut items, &mut spare);
            }
            for ((value, index), &item) in values.iter_mut().zip(indices).zip(&items) {
                *value = row[item as u32 as usize];
                *index = item as u32;
            }
        }
    });
}

/// An integer that sorts as the float does. Both zeros are equal, and every NaN is above infinity.
#[inline(always)]
fn float_key(bits: u32) -> i32 {
    let size = (bits & 0x7fff_ffff) as i32;
    let signed = if (bits as i32) < 0 { -size } else { size };
    if size > 0x7f80_0000 { i32::MAX } else { signed }
}

/// Fills `items` with a superset of the row's first `keep` in sorted order. If that is the whole row, they are in the
/// row's order.
fn candidates(row: &[u32], keep: usize, floats: bool, flip: u32, items: &mut Vec<u64>) {
    const SIGN: u32 = 1 << 31;
    let mut keys = [0; BLOCK];
    let mut threshold = None;
    items.clear();
    for (start, block) in (0_u64..).step_by(BLOCK).zip(row.chunks(BLOCK)) {
        let keys = &mut keys[..block.len()];
        for (key, &word) in keys.iter_mut().zip(block) {
            *key = (if floats { float_key(word) } else { word as i32 }) ^ flip as i32;
        }
        let item = |(index, &key): (u64, &i32)| u64::from(key as u32 ^ SIGN) << 32 | index;
        match threshold {
            None => items.extend((start..).zip(&*keys).map(item)),
            // A later key that only equals the threshold loses by its index.
            Some(threshold) if keys.iter().fold(false, |any, &key| any | (key < threshold)) => {
                items.extend((start..).zip(&*keys).filter(|&(_, &key)| key < threshold).map(item));
            }
            Some(_) => {}
        }
        if items.len() >= 2 * keep + BLOCK {
            keep_first(items, keep);
            threshold = Some(((items[keep - 1] >> 32) as u32 ^ SIGN) as i32);
        }
    }
}

fn keep_first(items: &mut Vec<u64>, keep: usize) {
    if keep < items.len() {
        items.select_nth_unstable(keep - 1);
        items.truncate(keep);
    }
}

/// Stable passes over the keys' digits, lowest first.
fn radix_sort(items: &mut Vec<u64>, spare: &mut Vec<u64>) {
    const BITS: usize = 8;
    spare.resize(items.len(), 0);
    for shift in (32..64).step_by(BITS) {
        let digit = |item: u64| (item >> shift) as usize % (1 << BITS);
        let mut offsets = [0_u32; 1 << BITS];
        for &item in &*items {
            offsets[digit(item)] += 1;
        }
        // Turn each digit's count into the offset of its first item.
        let mut start = 0;
        for offset in &mut offsets {
            let count = *offset;
            *offset = start;
            start += count;
        }
        for &item in &*items {
            spare[offsets[digit(item)] as usize] = item;
            offsets[digit(item)] += 1;
        }
        std::mem::swap(items, spare);
    }
}
