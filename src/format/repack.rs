//! From a file's blocks to the runs that kernels read.

use super::codebook::Codes;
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
    if let Some(codebook) = &spec.codebook {
        slab[4 * regions.grid..4 * regions.words].copy_from_slice(codebook.grid());
    }
    for (block, bytes) in (first / spec.len..).zip(blocks.chunks_exact(spec.bytes)) {
        let size = spec.coarse.bytes();
        let coarse = &mut slab[4 * regions.coarse + block * size..][..size];
        if spec.format == Format::IQ1_M {
            // Its scale is the top four bits of each of its last four half words.
            coarse.copy_from_slice(&[49, 53].map(|at| bytes[at] >> 4 | bytes[at + 2] & 0xf0));
        } else {
            coarse.copy_from_slice(&bytes[spec.coarse_at..][..size]);
        }
        for part in 0..spec.len / RUN {
            let run = block * spec.len / RUN + part;
            if spec.codebook.is_some() {
                write_codes(spec, &Codes::read(spec.format, bytes, part), run, regions, slab);
                continue;
            }
            let mut levels = match spec.format {
                Format::TQ1_0 => std::array::from_fn(|at| ternary_digit(bytes, part * RUN + at)),
                _ => spec.low.read(bytes, part * RUN),
            };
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

#[inline(always)]
fn write_codes(spec: &Spec, codes: &Codes, run: usize, regions: Regions, slab: &mut [u8]) {
    let size = 4 * spec.low.bits;
    slab[run * size..][..size].copy_from_slice(&codes.indices[..size]);
    if spec.high.bits > 0 {
        let signs = std::array::from_fn(|at| (codes.signs >> at & 1) as u8);
        write_run(&signs, 1, &mut slab[4 * (regions.high + run)..]);
    }
    slab[4 * regions.fine + 2 * run..][..2].copy_from_slice(&[codes.scales, codes.high_bits]);
}

/// The level of a weight of TQ1_0, whose bytes are fractions with five digits in base 3, or four at the block's end.
fn ternary_digit(block: &[u8], weight: usize) -> u8 {
    let [first_weight, first_byte, bytes] = match weight {
        ..160 => [0, 0, 32],
        160..240 => [160, 32, 16],
        _ => [240, 48, 4],
    };
    let at = weight - first_weight;
    let fraction = block[first_byte + at % bytes].wrapping_mul([1, 3, 9, 27, 81][at / bytes]);
    ((u16::from(fraction) * 3) >> 8) as u8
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
        // E4M3's NaN stands for 0.
        Format::NVFP4 => halves.map(|half| if block[half] == 0x7f { 0 } else { block[half] & 0x7f }),
        Format::Q6_K => halves.map(|half| block[192 + half]),
        Format::Q3_K => {
            halves.map(|half| six_bits(block[96 + half % 8] >> (half / 8 * 4), block[104 + half % 4] >> (half / 4 * 2)))
        }
        Format::IQ4_XS => [six_bits(block[4 + run / 2] >> (run % 2 * 4), block[2 + run / 4] >> (run % 4 * 2)); 2],
        _ if run < 4 => [block[4 + run] & 63, block[8 + run] & 63],
        _ => [block[8 + run] & 15 | block[run] >> 6 << 4, block[8 + run] >> 4 | block[4 + run] >> 6 << 4],
    }
}
