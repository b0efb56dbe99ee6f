//! From a file's blocks to the runs that kernels read.

use super::runs::{RUN, Regions};
use super::{Coarse, Fine, Format, Level, Plane, Spec};

/// See [`Format::repack`].
pub fn repack(spec: &Spec, blocks: &[u8], first: usize, len: usize, words: &mut [u32]) {
    let (regions, slab): (_, &mut [u8]) = (Regions::of(spec, len), bytemuck::cast_slice_mut(words));
    if let Level::Float = spec.level {
        return slab[first * spec.bytes..][..blocks.len()].copy_from_slice(blocks);
    }
    for (block, bytes) in (first / spec.len..).zip(blocks.chunks_exact(spec.bytes)) {
        let size = if spec.coarse == Coarse::Scale { 2 } else { 4 };
        slab[4 * regions.coarse + block * size..][..size].copy_from_slice(&bytes[spec.coarse_at..][..size]);
        for part in 0..spec.len / RUN {
            let run = block * spec.len / RUN + part;
            for (plane, region) in [(spec.low, 0), (spec.high, regions.high)].into_iter().filter(|x| x.0.bits > 0) {
                let mut levels = plane.read(bytes, part * RUN);
                match spec.format {
                    Format::Q8_0 => levels = levels.map(|signed| signed ^ 0x80),
                    _ if spec.coarse == Coarse::WideScale => levels = std::array::from_fn(|at| levels[at ^ 1]),
                    _ => {}
                }
                write_run(&levels, plane.bits, &mut slab[4 * (region + run * plane.bits)..][..4 * plane.bits]);
            }
            if spec.fine != Fine::None {
                slab[4 * regions.fine + 2 * run..][..2].copy_from_slice(&fine_bytes(spec.format, bytes, part));
            }
        }
    }
}

impl Plane {
    /// These bits of a run of a block's weights.
    fn read(self, block: &[u8], first: usize) -> [u8; RUN] {
        let (mut levels, mask) = ([0; RUN], u8::MAX >> (8 - self.bits));
        // The sizes are all powers of two, and dividing would take most of a model's loading.
        let (span, sharing) = (self.span.ilog2(), (8 / self.bits).ilog2());
        for (at, together) in (first..).step_by(self.span).zip(levels.chunks_mut(self.span)) {
            let start = self.at + (at >> (span + sharing) << span) + (at & (self.span - 1));
            let shift = (at >> span & ((1 << sharing) - 1)) * self.bits;
            together.iter_mut().zip(&block[start..]).for_each(|(level, byte)| *level = byte >> shift & mask);
        }
        levels
    }
}

fn write_run(levels: &[u8; RUN], bits: usize, bytes: &mut [u8]) {
    bytes.fill(0);
    for (layer, levels) in levels.chunks(bytes.len()).enumerate() {
        bytes.iter_mut().zip(levels).for_each(|(byte, level)| *byte |= level << (layer * bits));
    }
}

/// The [`Fine`] numbers of a block's `run`. Each format spreads their bits in a way of its own.
fn fine_bytes(format: Format, block: &[u8], run: usize) -> [u8; 2] {
    let six_bits = |low: u8, high: u8| (low & 15 | (high & 3) << 4).wrapping_sub(32);
    let halves = [2 * run, 2 * run + 1];
    match format {
        Format::Q2_K => halves.map(|half| block[half]),
        Format::Q6_K => halves.map(|half| block[192 + half]),
        Format::Q3_K => {
            halves.map(|half| six_bits(block[96 + half % 8] >> (half / 8 * 4), block[104 + half % 4] >> (half / 4 * 2)))
        }
        Format::IQ4_XS => [six_bits(block[4 + run / 2] >> (run % 2 * 4), block[2 + run / 4] >> (run % 4 * 2)); 2],
        _ if run < 4 => [block[4 + run] & 63, block[8 + run] & 63],
        _ => [block[8 + run] & 15 | block[run] >> 6 << 4, block[8 + run] >> 4 | block[4 + run] >> 6 << 4],
    }
}
