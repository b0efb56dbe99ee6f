//! The CPU's two kernels on a slab: dequantisation, and a fused dot product. Compilers do not vectorise the unpacking,
//! so for x86 it is written out.

use super::Format;
use super::runs::{RUN, Slab};

impl Slab<'_> {
    /// Dequantises whole runs into `weights`, from the weight `first` on.
    pub fn decode(self, first: usize, weights: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if avx2::is_present() {
            // SAFETY: the CPU has AVX2, FMA and F16C.
            return unsafe { avx2::decode(self, first / RUN, weights.as_chunks_mut().0) };
        }
        self.decode_portable(first, weights);
    }

    /// The dot product of `x` with each of some rows of as many weights, from the weight `first` on.
    pub fn dots(self, first: usize, x: &[f32], sums: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if super::avx512::suits(self.format) {
            // SAFETY: the CPU has AVX-512, and so F16C.
            return unsafe { super::avx512::dots(self, first / RUN, x.as_chunks().0, sums) };
        }
        for (start, sum) in (first..).step_by(x.len()).zip(sums) {
            *sum = self.dot(start, x);
        }
    }

    fn dot(self, first: usize, x: &[f32]) -> f32 {
        #[cfg(target_arch = "x86_64")]
        if avx2::is_present() {
            // SAFETY: the CPU has AVX2, FMA and F16C.
            return unsafe { avx2::dot(self, first / RUN, x.as_chunks().0) };
        }
        let mut sums = [0.0; RUN];
        let mut weights = [0.0; 8 * RUN];
        for (start, x) in (first..).step_by(weights.len()).zip(x.chunks(weights.len())) {
            self.decode_portable(start, &mut weights[..x.len()]);
            for (weights, x) in weights.as_chunks::<RUN>().0.iter().zip(x.as_chunks::<RUN>().0) {
                (0..RUN).for_each(|at| sums[at] += weights[at] * x[at]);
            }
        }
        sums.iter().sum()
    }

    fn decode_portable(self, first: usize, weights: &mut [f32]) {
        with_constant!(spec of self.format => for (run, weights) in (first / RUN..).zip(weights.as_chunks_mut().0) {
            *weights = self.weights(spec, run);
        });
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::{cast, cast_slice, pod_read_unaligned};

    use super::super::runs::{MAGNITUDE_BITS, byte_mask};
    use super::super::{Level, Spec};
    use super::{Format, RUN, Slab};

    /// The quad in each lane of a run's levels.
    const QUADS: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

    pub fn is_present() -> bool {
        is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn decode(slab: Slab, first: usize, runs: &mut [[f32; RUN]]) {
        with_constant!(spec of slab.format => for (run, own) in (first..).zip(runs) {
            // SAFETY: this function has the features.
            *own = cast(unsafe { weights(&slab, spec, run) });
        });
    }

    #[target_feature(enable = "avx2,fma,f16c")]
    pub fn dot(slab: Slab, first: usize, x: &[[f32; RUN]]) -> f32 {
        let mut sums = [_mm256_setzero_ps(); 4];
        with_constant!(spec of slab.format => for (run, x) in (first..).zip(x) {
            // SAFETY: this function has the features.
            let weights = unsafe { weights(&slab, spec, run) };
                let x: [__m256; 4] = cast(*x);
            for part in 0..4 {
                sums[part] = _mm256_fmadd_ps(weights[part], x[part], sums[part]);
            }
        });
        let sum = _mm256_add_ps(_mm256_add_ps(sums[0], sums[1]), _mm256_add_ps(sums[2], sums[3]));
        cast::<_, [f32; 8]>(sum).iter().sum()
    }

    /// A run's bits of one plane, a byte for each weight.
    ///
    /// # Safety
    /// The caller must enable AVX2, FMA and F16C. This has no `target_feature` of its own, which would rule out
    /// `inline(always)`.
    #[inline(always)]
    unsafe fn plane(words: &[u32]) -> __m256i {
        let bits = words.len();
        let mut places = [0_u32; 8];
        let mut shifts = [0_u32; 8];
        for lane in 0..8 {
            places[lane] = (QUADS[lane] % bits) as u32;
            shifts[lane] = (QUADS[lane] / bits * bits) as u32;
        }
        // SAFETY: the caller's promise.
        unsafe {
            let loaded = match bits {
                1 => _mm256_set1_epi32(words[0] as i32),
                2 => _mm256_set1_epi64x(pod_read_unaligned(cast_slice(words))),
                4 => _mm256_broadcastsi128_si256(pod_read_unaligned(cast_slice(words))),
                _ => pod_read_unaligned(cast_slice(words)),
            };
            let spread = _mm256_srlv_epi32(_mm256_permutevar8x32_epi32(loaded, cast(places)), cast(shifts));
            _mm256_and_si256(spread, _mm256_set1_epi32(byte_mask(bits) as i32))
        }
    }

    /// # Safety
    /// As [`plane`].
    #[inline(always)]
    unsafe fn weights(slab: &Slab, spec: &Spec, run: usize) -> [__m256; 4] {
        let low = &slab.low[run * spec.low.bits..][..spec.low.bits];
        // SAFETY: the caller's promise.
        unsafe {
            let mut weights = [_mm256_setzero_ps(); 4];
            if let Level::Float = spec.level {
                for (part, weights) in weights.iter_mut().enumerate() {
                    let halves = pod_read_unaligned(cast_slice(&low[4 * part..][..4]));
                    *weights = match spec.format {
                        Format::F16 => _mm256_cvtph_ps(halves),
                        Format::BF16 => cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(halves))),
                        _ => pod_read_unaligned(cast_slice(&low[8 * part..][..8])),
                    };
                }
                return weights;
            }
            let mut bytes = match &spec.codebook {
                Some(codebook) => {
                    let mut quads = [0_u32; 8];
                    for lane in 0..8 {
                        quads[lane] = slab.looked_up(codebook, low, run, QUADS[lane]);
                    }
                    cast(quads)
                }
                None => plane(low),
            };
            let low_bits = if spec.codebook.is_some() { MAGNITUDE_BITS } else { low.len() };
            if spec.high.bits > 0 {
                let high = plane(&slab.high[run * spec.high.bits..][..spec.high.bits]);
                bytes = _mm256_or_si256(bytes, _mm256_sllv_epi32(high, _mm256_set1_epi32(low_bits as i32)));
            }
            let [scales, offsets] = slab.scales_and_offsets(
                spec,
                run,
                #[inline(always)]
                |half| _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(half.into()))),
            );
            for (part, weights) in weights.iter_mut().enumerate() {
                // A byte of this with its top bit set gives zero.
                let picks = _mm256_add_epi32(cast([0, 1, 2, 3, 0, 1, 2, 3]), _mm256_set1_epi32(4 * part as i32 - 256));
                let levels = _mm256_shuffle_epi8(bytes, picks);
                let scale = _mm256_set1_ps(scales[part / 2]);
                *weights = match spec.level {
                    Level::Less(0) => {
                        _mm256_fmsub_ps(_mm256_cvtepi32_ps(levels), scale, _mm256_set1_ps(offsets[part / 2]))
                    }
                    Level::Less(bias) => _mm256_mul_ps(
                        _mm256_cvtepi32_ps(_mm256_sub_epi32(levels, _mm256_set1_epi32(bias.into()))),
                        scale,
                    ),
                    Level::Table(table) => {
                        let [first, second]: [__m256; 2] = cast(*table);
                        let first = _mm256_permutevar8x32_ps(first, levels);
                        let second = _mm256_permutevar8x32_ps(second, levels);
                        _mm256_mul_ps(_mm256_blendv_ps(first, second, cast(_mm256_slli_epi32::<28>(levels))), scale)
                    }
                    Level::Float => scale,
                };
                if spec.format == Format::NF4_F16 {
                    *weights = _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(*weights));
                } else if spec.format == Format::NF4_BF16 {
                    let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(cast(*weights)), _mm256_set1_epi32(1));
                    let raised = _mm256_add_epi32(cast(*weights), _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
                    *weights = cast(_mm256_and_si256(raised, _mm256_set1_epi32(-1 << 16)));
                }
            }
            weights
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::runs::Regions;
    use super::{Format, Slab};

    #[test]
    fn every_cpu_decodes_alike() {
        for format in Format::all() {
            // With that bit clear, no float of any width is infinite.
            let word = |at: usize| (at as u32 + 1).wrapping_mul(0x9e37_79b9) & 0xbfff_bfff;
            let words = Vec::from_iter((0..Regions::of(format.spec(), 512).words).map(word));
            let slab = Slab::new(format, &words, 512);
            let mut quick = [0.0; 256];
            let mut plain = [1.0; 256];
            slab.decode(256, &mut quick);
            slab.decode_portable(256, &mut plain);
            assert_eq!(quick, plain, "{format}");
            // A one-hot vector picks out each weight exactly.
            for (place, weight) in plain.into_iter().enumerate() {
                let mut x = [0.0; 256];
                let mut sums = [f32::NAN; 2];
                x[place] = 1.0;
                slab.dots(0, &x, &mut sums);
                assert_eq!([sums[1], slab.dot(256, &x)], [weight; 2], "{format} at {place}");
            }
        }
    }
}
