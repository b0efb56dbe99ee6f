//! The layout of a quantised matrix on a device. `shaders/runs.wgsl` reads the same layout.
//!
//! A *slab* is some whole rows, in *runs* of 32 weights. It has four regions, one after another: each run's low bits,
//! its high bits, its two bytes of fine scales, and each block's coarse scale and offset. A run's `b` bits take `b`
//! words, whose bytes hold its first `4b` weights in their lowest bits, the next `4b` above those, and so on. So one
//! shift and one mask extract four weights. A [codebook](super::codebook) has its grid in a fifth region.

use bytemuck::cast_slice;
use half::{bf16, f16};

use super::{Coarse, Codebook, Fine, Format, Level, Spec};

pub const RUN: usize = 32;
const HALF: usize = RUN / 2;
/// The bits of a codebook's level that are below its sign.
pub(super) const MAGNITUDE_BITS: usize = 3;

/// Where a slab's later regions begin, and its length, in words.
#[derive(Clone, Copy)]
pub struct Regions {
    pub high: usize,
    pub fine: usize,
    pub coarse: usize,
    pub grid: usize,
    pub words: usize,
}

impl Regions {
    /// For `len` weights. Each region is whole packs of four words.
    pub fn of(spec: &Spec, len: usize) -> Self {
        let runs = len / RUN;
        let blocks = len / spec.len;
        let packs = |bytes: usize| bytes.div_ceil(16) * 4;
        let high = packs(runs * 4 * spec.low.bits);
        let fine = high + packs(runs * 4 * spec.high.bits);
        let coarse = fine + if spec.fine == Fine::None { 0 } else { packs(2 * runs) };
        let grid = coarse + packs(spec.coarse.bytes() * blocks);
        Self { high, fine, coarse, grid, words: grid + spec.codebook.map_or(0, |codebook| codebook.entries) }
    }
}

/// One row of a slab.
pub struct Row<'a> {
    pub words: &'a [u32],
    /// How many rows the slab has, and which this is.
    pub rows: usize,
    pub index: usize,
}

/// A slab of these `rows`, each of `columns` weights.
pub fn gathered(spec: &Spec, columns: usize, rows: &[Row]) -> Vec<u32> {
    let starts = |regions: Regions| [0, regions.high, regions.fine, regions.coarse].map(|words| 4 * words);
    let runs = columns / RUN;
    let fine = if spec.fine == Fine::None { 0 } else { 2 * runs };
    let sizes = [4 * runs * spec.low.bits, 4 * runs * spec.high.bits, fine, columns / spec.len * spec.coarse.bytes()];
    let regions = Regions::of(spec, rows.len() * columns);
    let mut words = vec![0; regions.words];
    let slab: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
    for (place, row) in rows.iter().enumerate() {
        let source: &[u8] = cast_slice(row.words);
        let source_starts = starts(Regions::of(spec, row.rows * columns));
        for ((to, from), size) in starts(regions).into_iter().zip(source_starts).zip(sizes) {
            slab[to + place * size..][..size].copy_from_slice(&source[from + row.index * size..][..size]);
        }
    }
    if let Some(codebook) = &spec.codebook {
        slab[4 * regions.grid..].copy_from_slice(codebook.grid());
    }
    words
}

#[derive(Clone, Copy)]
pub struct Slab<'a> {
    pub format: Format,
    pub(super) low: &'a [u32],
    pub(super) high: &'a [u32],
    pub(super) fine: &'a [[u8; 2]],
    pub(super) coarse: &'a [u16],
    grid: &'a [u32],
}

impl<'a> Slab<'a> {
    pub fn new(format: Format, words: &'a [u32], len: usize) -> Self {
        let Regions { high, fine, coarse, grid, .. } = Regions::of(format.spec(), len);
        Self {
            format,
            low: words,
            high: &words[high..],
            fine: cast_slice(&words[fine..]),
            coarse: cast_slice(&words[coarse..]),
            grid: &words[grid..],
        }
    }

    /// The words that hold most of the bits of `len` weights from `first` on, as far as the slab has them.
    pub fn low_bits(&self, first: usize, len: usize) -> &'a [u32] {
        let [start, end] = [first, first + len].map(|at| self.low.len().min(at / RUN * self.format.spec().low.bits));
        &self.low[start..end]
    }

    /// The dequantised weights of a run.
    #[inline(always)]
    pub(super) fn weights(&self, spec: &Spec, run: usize) -> [f32; RUN] {
        let mut weights = [0.0; RUN];
        let low = &self.low[run * spec.low.bits..][..spec.low.bits];
        if let Level::Float = spec.level {
            for (at, weight) in weights.iter_mut().enumerate() {
                *weight = match spec.format {
                    Format::F16 => cast_slice::<_, f16>(low)[at].to_f32(),
                    Format::BF16 => f32::from_bits(u32::from(cast_slice::<_, u16>(low)[at]) << 16),
                    _ => f32::from_bits(low[at]),
                };
            }
            return weights;
        }
        let high = &self.high[run * spec.high.bits..][..spec.high.bits];
        let low_bits = if spec.codebook.is_some() { MAGNITUDE_BITS } else { low.len() };
        let mut quads = [0_u32; RUN / 4];
        for (quad, levels) in quads.iter_mut().enumerate() {
            let plane =
                |words: &[u32]| words[quad % words.len()] >> (quad - quad % words.len()) & byte_mask(words.len());
            *levels = match &spec.codebook {
                Some(codebook) => self.looked_up(codebook, low, run, quad),
                None => plane(low),
            };
            if !high.is_empty() {
                *levels |= plane(high) << low_bits;
            }
        }
        let levels: [u8; RUN] = bytemuck::cast(quads);
        let [scales, offsets] = self.scales_and_offsets(spec, run, |half| f16::from_bits(half).to_f32());
        for at in 0..RUN {
            let level = match spec.level {
                Level::Table(table) => table[usize::from(levels[at] & 15)],
                Level::Less(bias) => f32::from(levels[at]) - f32::from(bias),
                Level::Float => 0.0,
            };
            let weight = scales[at / HALF] * level - offsets[at / HALF];
            weights[at] = match spec.format {
                Format::NF4_F16 => f16::from_f32(weight).to_f32(),
                Format::NF4_BF16 => bf16::from_f32(weight).to_f32(),
                _ => weight,
            };
        }
        weights
    }

    /// The levels of a run's `quad`, a byte each and without their signs, given the words of its `indices`.
    #[inline(always)]
    pub(super) fn looked_up(&self, codebook: &Codebook, indices: &[u32], run: usize, quad: usize) -> u32 {
        let entry = quad / codebook.quads;
        let bits = 4 * indices.len() * codebook.quads;
        let low = indices[entry * bits / 32] >> (entry * bits % 32) & ((1 << bits) - 1);
        let high = u32::from(self.fine[run][1]) >> (entry * codebook.quads) & ((1 << codebook.quads) - 1);
        let index = (low | high << 8) as usize & (codebook.entries - 1);
        self.grid[index] >> (quad % codebook.quads * 4) & byte_mask(4)
    }

    /// `[scales, offsets]`, each with one number for each half of the run.
    #[inline(always)]
    pub(super) fn scales_and_offsets(&self, spec: &Spec, run: usize, widened: impl Fn(u16) -> f32) -> [[f32; 2]; 2] {
        let block = run / (spec.len / RUN);
        let [scale, offset] = match spec.coarse {
            Coarse::ScaleAndOffset => [widened(self.coarse[2 * block]), widened(self.coarse[2 * block + 1])],
            Coarse::WideScale => [bytemuck::cast([self.coarse[2 * block], self.coarse[2 * block + 1]]), -0.0],
            Coarse::Scale => [widened(self.coarse[block]), -0.0],
            Coarse::Exponent => match u32::from(cast_slice::<_, u8>(self.coarse)[block]) {
                subnormal @ ..2 => [f32::from_bits(0x0020_0000 << subnormal), -0.0],
                exponent => [f32::from_bits((exponent - 1) << 23), -0.0],
            },
            Coarse::None => [1.0, -0.0],
        };
        let [a, b] = if spec.fine == Fine::None { [0; 2] } else { self.fine[run] };
        match spec.fine {
            Fine::None => [[scale; 2], [-offset; 2]],
            Fine::Scales => [[scale * f32::from(a as i8), scale * f32::from(b as i8)], [0.0; 2]],
            Fine::ScaleAndOffset => [[scale * f32::from(a); 2], [offset * f32::from(b); 2]],
            Fine::Nibbles => [
                [scale * f32::from(a & 15), scale * f32::from(b & 15)],
                [offset * f32::from(a >> 4), offset * f32::from(b >> 4)],
            ],
            // In f16's place, the bits of an E4M3 are 1/256 of it.
            Fine::Floats => {
                [[128.0 * widened(u16::from(a & 0x7f) << 7), 128.0 * widened(u16::from(b & 0x7f) << 7)], [0.0; 2]]
            }
            Fine::Odd => [[scale * f32::from(2 * (a & 15) + 1), scale * f32::from(2 * (a >> 4) + 1)], [0.0; 2]],
        }
    }
}

/// The lowest `bits` of each byte.
pub(super) const fn byte_mask(bits: usize) -> u32 {
    ((1 << bits) - 1) * 0x0101_0101
}
