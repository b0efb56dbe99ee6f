//! Matrix-vector products whose operands are contiguous along K, which is nearly all the work of decoding a token.
//!
//! They are memory-bound, and memory is read fastest as one unbroken stream with no stores in between.

use pulp::{Arch, Simd, WithSimd};

use super::GRAIN;
use super::buffer::Pointer;
use super::strided::read_run;
use super::threads::in_parallel;
use crate::kernel::{Contraction, Kernel};
use crate::layout::Layout;

/// Shorter rows are better summed many at a time, and longer ones in stages.
const TERMS: std::ops::RangeInclusive<usize> = 128..=super::MAX_TERMS;
/// Independent accumulators, to hide the latency of each addition.
const SUMS: usize = 4;

pub struct Dots {
    /// Where each row begins in the two operands, and its position in the result.
    rows: [Layout; 3],
    terms: usize,
}

/// Whether a matmul kernel is a matrix-vector product that [`Dots`] can run.
pub fn suits(kernel: &Kernel) -> bool {
    let [_, m, n, k] = Contraction::of(kernel).sizes(kernel);
    let is_contiguous = |operand: &crate::kernel::Operand| {
        operand.slot.is_some() && operand.dtype.is_float() && operand.along(&kernel.column_axes()).strides[..] == [1]
    };
    m.min(n) == 1 && TERMS.contains(&k) && kernel.operands[..2].iter().all(is_contiguous)
}

impl Dots {
    /// The kernel must only store f32 sums.
    pub fn new(kernel: &Kernel) -> Self {
        Self { rows: [0, 1, 2].map(|place| kernel.operands[place].along(&kernel.row_axes())), terms: kernel.columns() }
    }

    /// # Safety
    /// The pointers must cover the kernel's operands, and nothing else may be using the result.
    pub unsafe fn run(&self, operands: &[Pointer]) {
        let arch = Arch::new();
        in_parallel(self.rows[2].len(), 1, GRAIN / self.terms, |rows| {
            let mut of_a = Widened::default();
            let mut of_b = Widened::default();
            for row in rows {
                let [a, b, sum] = [0, 1, 2].map(|place| operands[place].moved(self.rows[place].position(row)));
                // SAFETY: the caller's promise; each row has its own element of the result.
                unsafe {
                    *sum.address() = arch.dispatch(Dot(of_a.row(a, self.terms), of_b.row(b, self.terms))).to_bits();
                }
            }
        });
    }
}

/// The last f16 row that was read, converted to f32. So the vector is converted only once.
#[derive(Default)]
struct Widened {
    from: Option<Pointer>,
    words: Vec<u32>,
}

impl Widened {
    /// # Safety
    /// As [`read_run`].
    unsafe fn row(&mut self, start: Pointer, len: usize) -> &[f32] {
        if let Some(address) = start.words() {
            // SAFETY: the caller's promise.
            return unsafe { std::slice::from_raw_parts(address.cast(), len) };
        }
        if self.from.replace(start) != Some(start) {
            self.words.resize(len, 0);
            // SAFETY: the caller's promise.
            unsafe { read_run(start, 1, &mut self.words) };
        }
        bytemuck::cast_slice(&self.words)
    }
}

struct Dot<'a>(&'a [f32], &'a [f32]);

impl WithSimd for Dot<'_> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f32 {
        let (a, a_tail) = S::as_simd_f32s(self.0);
        let (b, b_tail) = S::as_simd_f32s(self.1);
        let (a, a_rest) = a.as_chunks::<SUMS>();
        let (b, b_rest) = b.as_chunks::<SUMS>();
        let mut sums = [simd.splat_f32s(0.0); SUMS];
        for (a, b) in a.iter().zip(b) {
            for lane in 0..SUMS {
                sums[lane] = simd.mul_add_e_f32s(a[lane], b[lane], sums[lane]);
            }
        }
        let mut sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
        for (&a, &b) in a_rest.iter().zip(b_rest) {
            sum = simd.mul_add_e_f32s(a, b, sum);
        }
        a_tail.iter().zip(b_tail).fold(simd.reduce_sum_f32s(sum), |sum, (a, b)| sum + a * b)
    }
}
