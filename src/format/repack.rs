//! From a file's blocks to the runs that kernels read.

use super::runs::{RUN, Regions};
use super::{Coarse, Fine, Format, Level, Plane, Spec};

/// See [`Format::repack`].
#[inline(always)]
pub fn repack(spec: &Spec, blocks: &[u8], first: usize, len: usize, words: &mut [u32]) {
    let regions = Regions::of(spec, len);
    let slab: &mut [u8] = bytemuck::cast_slice_mut(words);
    if let Level::Float = spec.level {
        return slab[first * spec.bytes..][..blocks.len()].copy_from_slice(blocks);
    }
    for (block, bytes) in (first / spec.len..).zip(blocks.chunks_exact(spec.bytes)) {
        let size = if spec.coarse == Coarse::Scale { 2 } else { 4 };
        slab[4 * regions.coarse + block * size..][..size].copy_from_slice(&bytes[spec.coarse_at..][..size]);
        for part in 0..spec.len / RUN {
            let run = block * spec.len / RUN + part;
            let mut levels = spec.low.read(bytes, part * RUN);
            match spec.format {
                Format::Q8_0 => levels = levels.map(|signed| signed ^ 0x80),
                _ if spec.coarse == Coarse::WideScale => levels = std::array::from_fn(|at| levels[at ^ 1]),
                _ => {}
            }
            write_run(&levels, spec.low.bits, &mut slab[4 * run * spec.low.bits..]);
            if spec.high.bits > 0 {
                write_run(
                    &spec.high.read(bytes, part * RUN),
                    spec.high.bits,
                    &mut slab[4 * (regions.high + run * spec.high.bits)..],
                );
            }
            if spec.fine != Fine::None {
                slab[4 * regions.fine + 2 * run..][..2].copy_from_slice(&fine_bytes(spec.format, bytes, part));
            }
        }
    }
}

impl Plane {
    /// This plane's bits of the run that starts at a block's weight `first`.
    #[inline(always)]
    fn read(self, block: &[u8], first: usize) -> [u8; RUN] {
        let mut levels = [0; RUN];
        let sharing = 8 / self.bits;
        let together = self.span.min(RUN);
        for part in 0..RUN / together {
            let at = first + part * together;
            let bytes = &block[self.at + at / (self.span * sharing) * self.span + at % self.span..][..together];
            for place in 0..together {
                levels[part * together + place] =
                    bytes[place] >> (at / self.span % sharing * self.bits) & (u8::MAX >> (8 - self.bits));
            }
        }
        levels
    }
}

#[inline(always)]
fn write_run(levels: &[u8; RUN], bits: usize, bytes: &mut [u8]) {
    let quads: [u32; RUN / 4] = bytemuck::cast(*levels);
    let mut words = [0; RUN / 4];
    for quad in 0..RUN / 4 {
        words[quad % bits] |= quads[quad] << (quad / bits * bits);
    }
    bytes[..4 * bits].copy_from_slice(bytemuck::cast_slice(&words[..bits]));
}

/// The [`Fine`] scales and offsets of a block's `run`. Each format spreads their bits in a way of its own.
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
