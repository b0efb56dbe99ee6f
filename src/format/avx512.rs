//! The matrix-vector product of a slab on AVX-512, where one permutation looks up sixteen levels.
//!
//! A vector holds half a run. Lane `l` has byte `l / 4` of quad `l % 4`, so that a plane's words reach their lanes by a
//! broadcast, and the vector of inputs is transposed to match.

use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice, pod_read_unaligned};

use super::runs::{RUN, Slab};
use super::{Fine, Format, Level, Spec};

/// How far ahead of its reads it asks for memory, in words.
const PREFETCH_WORDS: usize = 512;
/// The runs in a block of a K-quant. Their fine scales fill a vector.
const BLOCK_RUNS: usize = 8;

/// Whether this CPU has what [`dots`] needs, and that takes `format`.
pub fn suits(format: Format) -> bool {
    let spec = format.spec();
    let is_rounded = matches!(format, Format::NF4_F16 | Format::NF4_BF16);
    let has_levels = spec.codebook.is_none() && !matches!(spec.level, Level::Float) && !is_rounded;
    has_levels && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw")
}

/// The dot product of `x` with each row of as many runs, from the run `first` on.
#[target_feature(enable = "avx512f,avx512bw,f16c")]
pub fn dots(slab: Slab, first: usize, x: &[[f32; RUN]], sums: &mut [f32]) {
    let order: __m512i = cast(std::array::from_fn::<_, 16, _>(|lane| (lane % 4 * 4 + lane / 4) as u32));
    let transposed = |run: &[f32; RUN]| cast::<_, [__m512; 2]>(*run).map(|half| _mm512_permutexvar_ps(order, half));
    let x = Vec::from_iter(x.iter().map(transposed));
    with_constant!(spec of slab.format => {
        let table = table(spec);
        let has_k_blocks = spec.len == BLOCK_RUNS * RUN && matches!(spec.fine, Fine::Scales | Fine::ScaleAndOffset);
        let mut factors = vec![[[0.0; 2]; BLOCK_RUNS]; if has_k_blocks { x.len() / BLOCK_RUNS } else { 0 }];
        for (first, sum) in (first..).step_by(x.len()).zip(sums) {
            // SAFETY: this function has the features.
            *sum = unsafe {
                if has_k_blocks {
                    find_factors(&slab, spec, first / BLOCK_RUNS, &mut factors);
                    dot_of_k_blocks(&slab, spec, table, first, &x, &factors)
                } else {
                    dot(&slab, spec, table, first, &x)
                }
            };
        }
    });
}

/// The value of each level of up to five bits. It repeats, so that any bits above a level's own do not matter.
#[inline(always)]
fn table(spec: &Spec) -> [__m512; 2] {
    let count = 1 << (spec.low.bits + spec.high.bits).min(5);
    cast(std::array::from_fn::<f32, 32, _>(|level| match spec.level {
        Level::Table(table) => table[level % count % 16],
        Level::Less(bias) => (level % count) as f32 - f32::from(bias),
        Level::Float => 0.0,
    }))
}

/// # Safety
/// The caller must enable the features of [`dots`]. This has no `target_feature` of its own, which would rule out
/// `inline(always)`.
#[inline(always)]
unsafe fn dot(slab: &Slab, spec: &Spec, table: [__m512; 2], first: usize, x: &[[__m512; 2]]) -> f32 {
    let low = &slab.low[first * spec.low.bits..][..x.len() * spec.low.bits];
    let high = &slab.high[first * spec.high.bits..][..x.len() * spec.high.bits];
    // SAFETY: the caller's promise. A prefetch may be of any address.
    unsafe {
        let mut sums = [_mm512_setzero_ps(); 2];
        for (run, (x, low)) in x.iter().zip(low.chunks_exact(spec.low.bits)).enumerate() {
            let high = &high[run * spec.high.bits..][..spec.high.bits];
            _mm_prefetch::<_MM_HINT_T0>(low.as_ptr().wrapping_add(PREFETCH_WORDS).cast());
            let [scales, offsets] = slab.scales_and_offsets(
                spec,
                first + run,
                #[inline(always)]
                |half| _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half.into()))),
            );
            for half in 0..2 {
                let levels = levels(spec, table, [low, high], half);
                let weights = _mm512_fmsub_ps(levels, _mm512_set1_ps(scales[half]), _mm512_set1_ps(offsets[half]));
                sums[half] = _mm512_fmadd_ps(weights, x[half], sums[half]);
            }
        }
        _mm512_reduce_add_ps(_mm512_add_ps(sums[0], sums[1]))
    }
}

/// For each run of a block, its scale and its offset, or else the scales of its halves.
type Factors = [[f32; 2]; BLOCK_RUNS];

/// Those of the blocks from the `first` on. Found one by one, they would take longer than the weights do.
///
/// # Safety
/// As [`dot`].
#[inline(always)]
unsafe fn find_factors(slab: &Slab, spec: &Spec, first: usize, factors: &mut [Factors]) {
    for (block, factors) in (first..).zip(factors) {
        let bytes: __m128i = pod_read_unaligned(cast_slice(&slab.fine[block * BLOCK_RUNS..][..BLOCK_RUNS]));
        // SAFETY: the caller's promise.
        *factors = cast(unsafe {
            let (fine, coarse) = if spec.fine == Fine::Scales {
                (_mm512_cvtepi8_epi32(bytes), _mm256_set1_epi16(slab.coarse[block] as i16))
            } else {
                let pair = pod_read_unaligned(cast_slice(&slab.coarse[2 * block..][..2]));
                (_mm512_cvtepu8_epi32(bytes), _mm256_set1_epi32(pair))
            };
            _mm512_mul_ps(_mm512_cvtepi32_ps(fine), _mm512_cvtph_ps(coarse))
        });
    }
}

/// [`dot`], for a row whose blocks have these `factors`.
///
/// # Safety
/// As [`dot`].
#[inline(always)]
unsafe fn dot_of_k_blocks(
    slab: &Slab,
    spec: &Spec,
    table: [__m512; 2],
    first: usize,
    x: &[[__m512; 2]],
    factors: &[Factors],
) -> f32 {
    let [low_words, high_words] = [spec.low.bits, spec.high.bits];
    // SAFETY: the caller's promise. A prefetch may be of any address.
    unsafe {
        let mut sums = [[_mm512_setzero_ps(); 2]; 2];
        for (block, (x, factors)) in x.chunks_exact(BLOCK_RUNS).zip(factors).enumerate() {
            let start = first + block * BLOCK_RUNS;
            let low = &slab.low[start * low_words..][..BLOCK_RUNS * low_words];
            let high = &slab.high[start * high_words..][..BLOCK_RUNS * high_words];
            for line in low.chunks_exact(16) {
                _mm_prefetch::<_MM_HINT_T0>(line.as_ptr().wrapping_add(PREFETCH_WORDS).cast());
            }
            for pair in 0..BLOCK_RUNS / 2 {
                for (run, sums) in (2 * pair..).zip(&mut sums) {
                    let planes = [&low[run * low_words..][..low_words], &high[run * high_words..][..high_words]];
                    let factors = [_mm512_set1_ps(factors[run][0]), _mm512_set1_ps(factors[run][1])];
                    for half in 0..2 {
                        let weights = if spec.fine == Fine::Scales {
                            _mm512_mul_ps(levels(spec, table, planes, half), factors[half])
                        } else {
                            // Both halves look their weights up in one scaled table.
                            let low_levels = _mm512_fmsub_ps(table[0], factors[0], factors[1]);
                            levels(spec, [low_levels, _mm512_fmsub_ps(table[1], factors[0], factors[1])], planes, half)
                        };
                        sums[half] = _mm512_fmadd_ps(weights, x[run][half], sums[half]);
                    }
                }
            }
        }
        let [[a, b], [c, d]] = sums;
        _mm512_reduce_add_ps(_mm512_add_ps(_mm512_add_ps(a, b), _mm512_add_ps(c, d)))
    }
}

/// # Safety
/// As [`dot`].
#[inline(always)]
unsafe fn levels(spec: &Spec, table: [__m512; 2], [low, high]: [&[u32]; 2], half: usize) -> __m512 {
    let bits = low.len() + high.len();
    // SAFETY: the caller's promise.
    unsafe {
        let mut levels = plane(low, half, 0);
        if !high.is_empty() {
            const SELECT: i32 = 0xca;
            let is_low = _mm512_set1_epi32((1 << low.len()) - 1);
            levels = _mm512_ternarylogic_epi32::<SELECT>(is_low, levels, plane(high, half, low.len()));
        }
        match (bits, spec.level) {
            (..=4, _) => _mm512_permutexvar_ps(levels, table[0]),
            (6.., Level::Less(bias)) => {
                let own = _mm512_and_si512(levels, _mm512_set1_epi32((1 << bits) - 1));
                _mm512_cvtepi32_ps(_mm512_sub_epi32(own, _mm512_set1_epi32(bias.into())))
            }
            _ => _mm512_permutex2var_ps(table[0], levels, table[1]),
        }
    }
}

/// Each weight's bits of one plane, from the bit `place` of its lane up, with other weights' bits around them.
///
/// # Safety
/// As [`dot`].
#[inline(always)]
unsafe fn plane(words: &[u32], half: usize, place: usize) -> __m512i {
    let bits = words.len();
    let mut turns = [0_u32; 16];
    for (lane, turn) in turns.iter_mut().enumerate() {
        let quad = 4 * half + lane % 4;
        *turn = ((lane / 4 * 8 + quad / bits * bits + 32 - place) % 32) as u32;
    }
    // SAFETY: the caller's promise.
    unsafe {
        let loaded = match bits {
            1 => _mm512_set1_epi32(words[0] as i32),
            2 => _mm512_set1_epi64(pod_read_unaligned(cast_slice(words))),
            _ => _mm512_broadcast_i32x4(pod_read_unaligned(cast_slice(&words[4 * half % bits..][..4]))),
        };
        _mm512_rorv_epi32(loaded, cast(turns))
    }
}
