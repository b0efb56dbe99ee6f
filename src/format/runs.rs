//! A matrix as a device holds it, and the CPU's kernels on that. `shaders/runs.wgsl` reads the same.
//!
//! A *slab* is some whole rows, in *runs* of 32 weights. It has four regions, one after another: each run's low bits, its
//! high bits, its two fine bytes, and each block's coarse numbers. A run's `b` bits take `b` words, whose bytes hold its
//! first `4b` weights in their lowest bits, the next `4b` above those, and so on. So one shift and one mask give four.

use half::{bf16, f16};
use pulp::{Arch, Simd, WithSimd};

use super::{Coarse, Fine, Format, Level, Spec};

pub const RUN: usize = 32;
const HALF: usize = RUN / 2;

/// Where a slab's later regions begin, and its length, in words.
#[derive(Clone, Copy)]
pub struct Regions {
    pub high: usize,
    pub fine: usize,
    pub coarse: usize,
    pub words: usize,
}

impl Regions {
    /// For `len` weights. Each region is whole packs of four words.
    pub fn of(spec: &Spec, len: usize) -> Self {
        let (runs, blocks, packs) = (len / RUN, len / spec.len, |bytes: usize| bytes.div_ceil(16) * 4);
        let high = packs(runs * 4 * spec.low.bits);
        let fine = high + packs(runs * 4 * spec.high.bits);
        let coarse = fine + if spec.fine == Fine::None { 0 } else { packs(2 * runs) };
        let size = match spec.coarse {
            Coarse::None => 0,
            Coarse::Scale => 2,
            Coarse::ScaleAndOffset | Coarse::WideScale => 4,
        };
        Self { high, fine, coarse, words: coarse + packs(size * blocks) }
    }
}

#[derive(Clone, Copy)]
pub struct Slab<'a> {
    format: Format,
    low: &'a [u8],
    high: &'a [u8],
    fine: &'a [[u8; 2]],
    coarse: &'a [u16],
}

/// What is done with the runs of a row, in order.
trait Consumer {
    fn take<S: Simd>(&mut self, simd: S, run: usize, weights: &[f32; RUN]);
}

impl<'a> Slab<'a> {
    pub fn new(format: Format, words: &'a [u32], len: usize) -> Self {
        use bytemuck::cast_slice;
        let Regions { high, fine, coarse, .. } = Regions::of(format.spec(), len);
        let (low, high) = (cast_slice(words), cast_slice(&words[high..]));
        Self { format, low, high, fine: cast_slice(&words[fine..]), coarse: cast_slice(&words[coarse..]) }
    }

    /// Fills `weights` with whole runs, from the weight `first` on.
    pub fn decode(self, first: usize, weights: &mut [f32]) {
        let runs = weights.len() / RUN;
        Arch::new().dispatch(Walk { slab: self, first: first / RUN, runs, consumer: Store(weights.as_chunks_mut().0) });
    }

    /// The product of `x` with as many weights, from `first` on.
    pub fn dot(self, first: usize, x: &[f32]) -> f32 {
        let consumer = Dot { x: x.as_chunks().0, sums: [0.0; RUN] };
        Arch::new().dispatch(Walk { slab: self, first: first / RUN, runs: x.len() / RUN, consumer }).sums.iter().sum()
    }

    #[inline(always)]
    fn weights(&self, spec: &Spec, run: usize) -> [f32; RUN] {
        let (mut weights, low) = ([0.0; RUN], &self.low[run * 4 * spec.low.bits..][..4 * spec.low.bits]);
        if let Level::Float = spec.level {
            for at in 0..RUN {
                let half = u16::from_le_bytes([low[2 * at], low[2 * at + 1]]);
                weights[at] = match spec.format {
                    Format::F16 => widened(half),
                    Format::BF16 => f32::from_bits(u32::from(half) << 16),
                    _ => f32::from_le_bytes(low.as_chunks().0[at]),
                };
            }
            return weights;
        }
        let high = &self.high[run * 4 * spec.high.bits..][..4 * spec.high.bits];
        let (low, high, [scales, offsets]) = (unpacked(low), unpacked(high), self.scales(spec, run));
        for half in 0..2 {
            for at in half * HALF..(half + 1) * HALF {
                let level = match spec.level {
                    Level::Table(table) => table[usize::from(low[at] & 15)],
                    Level::Less(bias) => {
                        f32::from((low[at] | high[at] << (spec.low.bits % 8)).wrapping_sub(bias) as i8)
                    }
                    Level::Float => 0.0,
                };
                let weight = scales[half] * level;
                weights[at] = match spec.format {
                    Format::NF4_F16 => f16::from_f32(weight).to_f32(),
                    Format::NF4_BF16 => bf16::from_f32(weight).to_f32(),
                    _ if spec.coarse == Coarse::ScaleAndOffset => weight - offsets[half],
                    _ => weight,
                };
            }
        }
        weights
    }

    /// The scale of each half of a run, and its offset.
    #[inline(always)]
    fn scales(&self, spec: &Spec, run: usize) -> [[f32; 2]; 2] {
        let block = run / (spec.len / RUN);
        let [scale, offset] = match spec.coarse {
            Coarse::ScaleAndOffset => [widened(self.coarse[2 * block]), widened(self.coarse[2 * block + 1])],
            Coarse::WideScale => [bytemuck::cast([self.coarse[2 * block], self.coarse[2 * block + 1]]), 0.0],
            Coarse::Scale | Coarse::None => [widened(self.coarse[block]), 0.0],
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
        }
    }
}

/// An f16's value, by arithmetic that vectorises. No step is subnormal, which would be slow.
#[inline(always)]
fn widened(half: u16) -> f32 {
    let (sign, rest) = (u32::from(half & 0x8000) << 16, u32::from(half & 0x7fff));
    let size = match rest {
        ..0x400 => (rest as f32 / (1 << 24) as f32).to_bits(),
        0x7c00.. => rest << 13 | 0x7f80_0000,
        _ => (rest << 13) + (112 << 23),
    };
    f32::from_bits(sign | size)
}

#[inline(always)]
fn unpacked(bytes: &[u8]) -> [u8; RUN] {
    let (mut levels, bits) = ([0_u32; RUN / 4], bytes.len() / 4);
    if bits > 0 {
        let (words, mask) = (bytes.as_chunks::<4>().0, ((1 << bits) - 1) * 0x0101_0101_u32);
        for quad in 0..RUN / 4 {
            levels[quad] = u32::from_le_bytes(words[quad % bits]) >> (quad / bits * bits) & mask;
        }
    }
    bytemuck::cast(levels)
}

struct Walk<'a, C> {
    slab: Slab<'a>,
    first: usize,
    runs: usize,
    consumer: C,
}

impl<C: Consumer> WithSimd for Walk<'_, C> {
    type Output = C;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> C {
        let Self { slab, first, runs, mut consumer } = self;
        // A loop for each format, in which its row of the table is constant.
        macro_rules! by_format {
            ($($name:ident)+) => {
                match slab.format {
                    $(Format::$name => for run in 0..runs {
                        consumer.take(simd, run, &slab.weights(const { Format::$name.spec() }, first + run));
                    })+
                }
            };
        }
        by_format!(F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS NF4 NF4_F16 NF4_BF16);
        consumer
    }
}

struct Store<'a>(&'a mut [[f32; RUN]]);

impl Consumer for Store<'_> {
    #[inline(always)]
    fn take<S: Simd>(&mut self, _: S, run: usize, weights: &[f32; RUN]) {
        self.0[run] = *weights;
    }
}

struct Dot<'a> {
    x: &'a [[f32; RUN]],
    sums: [f32; RUN],
}

impl Consumer for Dot<'_> {
    #[inline(always)]
    fn take<S: Simd>(&mut self, simd: S, run: usize, weights: &[f32; RUN]) {
        let (sums, weights, x) =
            (S::as_mut_simd_f32s(&mut self.sums).0, S::as_simd_f32s(weights).0, S::as_simd_f32s(&self.x[run]).0);
        for lane in 0..sums.len() {
            sums[lane] = simd.mul_add_e_f32s(weights[lane], x[lane], sums[lane]);
        }
    }
}
