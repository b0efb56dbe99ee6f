//! A few rows of inputs times a large matrix of weights, as in decoding a batch. The weights are read once, in order, a block at
//! a time, where `gemm` would first copy them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};

use super::threads::in_parallel;
use crate::format::runs::Slab;

/// For more, a copy of the weights costs little beside their matmul.
pub const MAX_INPUTS: usize = 64;
const BLOCK_ROWS: usize = 12;
/// Fewer are not worth another thread.
const MIN_SHARED_WEIGHTS: usize = 1 << 14;
/// Up to so many inputs, vectors lie along the terms. For more, they lie across the inputs.
const MAX_ALONG_TERMS: usize = 10;
/// The terms must be a multiple of this.
pub const LINE: usize = 16;

/// Numbers that share a cache line, so that no vector straddles two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE]);

/// An array of f32 that starts a cache line.
struct Aligned(Vec<Line>);

impl Aligned {
    /// `len` must be a multiple of 16.
    fn zeros(len: usize) -> Self {
        Self(vec![Line::zeroed(); len / LINE])
    }

    fn numbers(&mut self) -> &mut [f32] {
        cast_slice_mut(&mut self.0)
    }
}

/// A matrix with a row for each output.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    Floats(&'a [f32]),
    /// Each block is dequantised into the CPU's nearest caches.
    Packed(Slab<'a>),
}

pub struct Inputs {
    /// `[count, terms]` for a few, and otherwise `[terms, width]`.
    numbers: Aligned,
    count: usize,
    terms: usize,
}

impl Inputs {
    /// `x` has rows of `terms`, which must be a multiple of 16.
    pub fn new(x: &[f32], terms: usize) -> Self {
        let count = x.len() / terms;
        let width = width_for(count);
        let mut aligned = Aligned::zeros(width * terms);
        let numbers = aligned.numbers();
        if count <= MAX_ALONG_TERMS {
            numbers.copy_from_slice(x);
        } else {
            // A few terms at a time, so that the lines that are being filled stay in the nearest cache.
            for (first, lines) in (0..).step_by(LINE).zip(numbers.chunks_exact_mut(LINE * width)) {
                for input in 0..count {
                    for (term, &number) in x[input * terms + first..][..LINE].iter().enumerate() {
                        lines[term * width + input] = number;
                    }
                }
            }
        }
        Self { numbers: aligned, count, terms }
    }

    /// The sums for each row of weights: one for each input, and then padding.
    fn width(&self) -> usize {
        width_for(self.count)
    }

    /// Gives `store` each sum, with the number of its input and of its one of the `rows` of weights.
    pub fn multiply(&self, weights: Weights, rows: usize, store: impl Fn(usize, usize, f32) + Sync) {
        in_parallel(rows, BLOCK_ROWS, MIN_SHARED_WEIGHTS / self.terms, |own| {
            let sums = self.sums(weights, own.clone());
            for input in 0..self.count {
                own.clone().zip(sums.chunks_exact(self.width())).for_each(|(row, sums)| store(input, row, sums[input]));
            }
        });
    }

    /// `[rows, width]`.
    fn sums(&self, weights: Weights, rows: Range<usize>) -> Vec<f32> {
        let block_len = BLOCK_ROWS * self.terms;
        let mut scratch = Aligned::zeros(if matches!(weights, Weights::Packed(_)) { block_len } else { 0 });
        let mut all = vec![0.0; rows.len() * self.width()];
        for (row, sums) in rows.step_by(BLOCK_ROWS).zip(all.chunks_mut(BLOCK_ROWS * self.width())) {
            let first = row * self.terms;
            let len = sums.len() / self.width() * self.terms;
            let (weights, upcoming) = match weights {
                Weights::Floats(all) => {
                    let (block, rest) = all[first..].split_at(len);
                    (block, cast_slice(&rest[..rest.len().min(block_len)]))
                }
                Weights::Packed(slab) => {
                    let block = &mut scratch.numbers()[..len];
                    slab.decode(first, block);
                    (&*block, slab.low_bits(first + len, block_len))
                }
            };
            Arch::new().dispatch(Product { inputs: self, weights, sums, upcoming });
        }
        all
    }
}

fn width_for(count: usize) -> usize {
    if count <= MAX_ALONG_TERMS { count } else { count.next_multiple_of(LINE) }
}

struct Product<'a> {
    inputs: &'a Inputs,
    weights: &'a [f32],
    sums: &'a mut [f32],
    /// What is fetched from memory meanwhile.
    upcoming: &'a [u32],
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let has_many_registers = S::REGISTER_COUNT >= 32;
        let has_pairs = self.inputs.width().is_multiple_of(2 * S::F32_LANES);
        match self.inputs.count {
            3..=MAX_ALONG_TERMS if has_many_registers => self.along_terms::<S, 4, 4>(simd),
            ..=MAX_ALONG_TERMS => self.along_terms::<S, 4, 2>(simd),
            _ if !has_pairs => self.across_inputs::<S, 12, 1>(simd),
            _ if has_many_registers => self.across_inputs::<S, 12, 2>(simd),
            _ => self.across_inputs::<S, 6, 2>(simd),
        }
    }
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables, reason = "stable Rust has a prefetch for x86 alone"))]
fn prefetch(address: *const u32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such CPU has SSE, and a prefetch may be of any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}

/// `COUNT` rows of `len` from the row `first` on. Spare places repeat the last.
#[inline(always)]
fn rows_from<T, const COUNT: usize>(all: &[T], first: usize, len: usize) -> [&[T]; COUNT] {
    let mut rows = [&all[..len]; COUNT];
    for (place, row) in rows.iter_mut().enumerate() {
        *row = &all[((first + place) * len).min(all.len() - len)..][..len];
    }
    rows
}

impl Product<'_> {
    /// The dot products of `DOWN` rows of weights and `ACROSS` inputs stay in registers.
    #[inline(always)]
    fn along_terms<S: Simd, const DOWN: usize, const ACROSS: usize>(self, simd: S) {
        let Inputs { numbers, count, terms } = self.inputs;
        let height = self.weights.len() / terms;
        let (weights, _) = S::as_simd_f32s(self.weights);
        let (x, _) = S::as_simd_f32s(cast_slice(&numbers.0));
        let len = terms / S::F32_LANES;
        for top in (0..height).step_by(DOWN) {
            let rows = rows_from::<_, DOWN>(weights, top, len);
            for left in (0..*count).step_by(ACROSS) {
                let inputs = rows_from::<_, ACROSS>(x, left, len);
                let mut sums = [[simd.splat_f32s(0.0); ACROSS]; DOWN];
                for at in 0..len {
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        for (sum, input) in sums.iter_mut().zip(inputs) {
                            *sum = simd.mul_add_e_f32s(row[at], input[at], *sum);
                        }
                    }
                }
                for (row, sums) in (top..height).zip(sums) {
                    for (input, sum) in (left..*count).zip(sums) {
                        self.sums[row * count + input] = simd.reduce_sum_f32s(sum);
                    }
                }
            }
        }
    }

    /// Each weight of `DOWN` rows is broadcast, and multiplies `ACROSS` vectors of inputs.
    #[inline(always)]
    fn across_inputs<S: Simd, const DOWN: usize, const ACROSS: usize>(self, simd: S) {
        let terms = self.inputs.terms;
        let height = self.weights.len() / terms;
        let vectors = self.inputs.width() / S::F32_LANES;
        let (x, _) = S::as_simd_f32s(cast_slice(&self.inputs.numbers.0));
        let words_per_term = self.upcoming.len().div_ceil(terms);
        let (results, _) = S::as_mut_simd_f32s(self.sums);
        for top in (0..height).step_by(DOWN) {
            let rows = rows_from::<_, DOWN>(self.weights, top, terms);
            for left in (0..vectors).step_by(ACROSS) {
                let mut sums = [[simd.splat_f32s(0.0); ACROSS]; DOWN];
                for (at, line) in (0..terms).zip(x.chunks_exact(vectors)) {
                    prefetch(self.upcoming.as_ptr().wrapping_add(at * words_per_term));
                    let inputs = &line[left..][..ACROSS];
                    for (sums, row) in sums.iter_mut().zip(rows) {
                        let weight = simd.splat_f32s(row[at]);
                        for (sum, &input) in sums.iter_mut().zip(inputs) {
                            *sum = simd.mul_add_e_f32s(weight, input, *sum);
                        }
                    }
                }
                for (row, sums) in (top..height).zip(sums) {
                    results[row * vectors + left..][..ACROSS].copy_from_slice(&sums);
                }
            }
        }
    }
}
