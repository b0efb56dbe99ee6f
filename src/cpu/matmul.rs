//! Matmuls on `gemm`. An operand that is f16, or that two strides cannot describe, such as a convolution's
//! windows, is copied a cache-sized block at a time.

use std::cell::RefCell;
use std::ops::Range;
use std::slice::from_raw_parts;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use gemm::Parallelism;

use super::buffer::Pointer;
use super::few_rows::{self, Inputs, Weights};
use super::strided::{Block, Side};
use super::threads::in_parallel;
use crate::DType;
use crate::kernel::{Contraction, Kernel, MATMUL_SUM};
use crate::layout::{Layout, Shape};

/// The largest M or N, and the largest K, of a copied block.
const COPIED_SIDE: usize = 256;
const COPIED_DEPTH: usize = 256;
/// Fewer multiplications than this are not worth another thread.
const MIN_SHARED_WORK: usize = 1 << 18;
/// Work is split into at least this many parts whatever the number of threads, so that results do not depend on it.
const MIN_PARTS: usize = 8;

pub struct Matmul {
    /// A, B and the result.
    matrices: [Matrix; 3],
    /// The batch, m, n and k.
    sizes: [usize; 4],
}

struct Matrix {
    operand: usize,
    by_batch: Layout,
    by_row: Layout,
    by_column: Layout,
    /// `gemm` cannot read it in place, so each block is copied first.
    is_copied: bool,
}

thread_local! {
    static COPIES: RefCell<[Vec<u32>; 2]> = const { RefCell::new([Vec::new(), Vec::new()]) };
}

/// Whether `gemm` should do this matmul. Integers and matrix-vector products are plain reductions.
pub fn suits(kernel: &Kernel) -> bool {
    let [_, m, n, _] = Contraction::of(kernel).sizes(kernel);
    kernel.operands[0].dtype.is_float() && m.min(n) > 1
}

/// Whether the kernel only stores f32 sums, which is all that `gemm` does.
pub fn is_bare(kernel: &Kernel) -> bool {
    kernel.program().is_some_and(|program| program.values.len() == MATMUL_SUM + 1)
        && kernel.operands[2].dtype == DType::F32
}

/// The K of each split-K part, if the result is too small to share between threads.
pub fn terms_at_once(kernel: &Kernel) -> Option<usize> {
    let [batch, m, n, k] = Contraction::of(kernel).sizes(kernel);
    let blocks = batch * m.div_ceil(COPIED_SIDE) * n.div_ceil(COPIED_SIDE);
    (blocks == 1 && k >= 2 * MIN_PARTS * COPIED_DEPTH).then_some(k / MIN_PARTS)
}

impl Matmul {
    pub fn new(kernel: &Kernel) -> Self {
        let mut axes = Contraction::of(kernel);
        // The result is written through two strides, so axes that do not merge with the last become batches.
        for side in [&mut axes.m, &mut axes.n] {
            while kernel.operands[2].along(side).shape.len() > 1 {
                axes.batch.push(side.remove(0));
            }
        }
        let matrix = |operand: usize, rows: &Shape, columns: &Shape| {
            let source = &kernel.operands[operand];
            let by_row = source.along(rows);
            let by_column = source.along(columns);
            let is_copied = source.dtype == DType::F16 || by_row.shape.len() > 1 || by_column.shape.len() > 1;
            Matrix { operand, by_batch: source.along(&axes.batch), by_row, by_column, is_copied }
        };
        let matrices =
            [matrix(axes.a, &axes.m, &axes.k), matrix(axes.b, &axes.k, &axes.n), matrix(2, &axes.m, &axes.n)];
        Self { matrices, sizes: axes.sizes(kernel) }
    }

    /// # Safety
    /// The pointers must cover the kernel's operands, and nothing else may be using the result.
    pub unsafe fn run(&self, operands: &[Pointer]) {
        let [batch, m, n, k] = self.sizes;
        if self.is_few_rows_by_weights() {
            // SAFETY: the caller's promise.
            return unsafe { self.run_few_rows(operands) };
        }
        let copies = self.matrices.iter().any(|matrix| matrix.is_copied);
        let even = |size: usize, most: usize| size.div_ceil(size.div_ceil(most));
        let [height, width, depth] =
            if copies { [even(m, COPIED_SIDE), even(n, COPIED_SIDE), even(k, COPIED_DEPTH)] } else { [m, n, k] };
        let down = m.div_ceil(height);
        let across = n.div_ceil(width);
        let parts = batch * down * across;
        let work = (height * width).saturating_mul(k);
        let threads = if parts == 1 && !copies && work >= 2 * MIN_SHARED_WORK {
            Parallelism::Rayon(0)
        } else {
            Parallelism::None
        };
        let span = |block: usize, size: usize, end: usize| block * size..end.min((block + 1) * size);
        in_parallel(parts, 1, MIN_SHARED_WORK / work, |parts| {
            // Taken, not borrowed: a thread that waits inside `gemm` may pick up another matmul.
            let mut scratch = COPIES.take();
            for part in parts {
                let batch = part / across / down;
                let rows = span(part / across % down, height, m);
                let columns = span(part % across, width, n);
                for terms in (0..k.div_ceil(depth)).map(|block| span(block, depth, k)) {
                    let [for_a, for_b] = &mut scratch;
                    // SAFETY: the caller's promise; parts write different blocks of the result, which `new` has
                    // laid out so that it is never copied.
                    unsafe {
                        let (a, a_down, a_across) = self.block(0, operands, batch, [&rows, &terms], for_a);
                        let (b, b_down, b_across) = self.block(1, operands, batch, [&terms, &columns], for_b);
                        let (c, c_down, c_across) = self.block(2, operands, batch, [&rows, &columns], &mut Vec::new());
                        #[rustfmt::skip]
                        gemm::gemm(
                            rows.len(), columns.len(), terms.len(),
                            c, c_across, c_down, terms.start > 0,
                            a, a_across, a_down,
                            b, b_across, b_down,
                            1.0, 1.0, false, false, false, threads,
                        );
                    }
                }
            }
            COPIES.set(scratch);
        });
    }

    /// Whether A has a few rows and B is large, and both lie densely along K.
    fn is_few_rows_by_weights(&self) -> bool {
        const LARGE: usize = 1 << 16;
        /// More terms would lose precision, unless they were summed in blocks.
        const MAX_TERMS_IN_ORDER: usize = 1 << 14;
        let [batch, m, n, k] = self.sizes;
        let [a, b, _] = &self.matrices;
        let is_dense = |outer: &Layout, terms: &Layout| outer.strides[..] == [k as i64] && terms.strides[..] == [1];
        let has_sizes = batch == 1 && m <= few_rows::MAX_INPUTS && n * k >= LARGE;
        let has_terms = k.is_multiple_of(few_rows::LINE) && k <= MAX_TERMS_IN_ORDER;
        let is_in_place = self.matrices.iter().all(|matrix| !matrix.is_copied);
        has_sizes && has_terms && is_in_place && is_dense(&a.by_row, &a.by_column) && is_dense(&b.by_column, &b.by_row)
    }

    /// # Safety
    /// As [`run`](Self::run).
    unsafe fn run_few_rows(&self, operands: &[Pointer]) {
        let [_, m, n, k] = self.sizes;
        let whole = [[&(0..m), &(0..k)], [&(0..k), &(0..n)], [&(0..m), &(0..n)]];
        // SAFETY: the caller's promise; nothing is copied, the factors are dense, and each sum has its own element.
        unsafe {
            let [(a, ..), (b, ..), (c, down, across)] =
                [0, 1, 2].map(|matrix| self.block(matrix, operands, 0, whole[matrix], &mut Vec::new()));
            let result = AtomicPtr::new(c);
            let store = |row: usize, column: usize, sum: f32| {
                *result.load(Relaxed).offset(row as isize * down + column as isize * across) = sum;
            };
            Inputs::new(from_raw_parts(a, m * k), k).multiply(Weights::Floats(from_raw_parts(b, n * k)), n, store);
        }
    }

    /// A block of a matrix as an address and the strides of its rows and columns, copied to `scratch` if need be.
    ///
    /// # Safety
    /// As [`run`](Self::run). The address of a copy holds until `scratch` next changes.
    unsafe fn block(
        &self,
        matrix: usize,
        operands: &[Pointer],
        batch: usize,
        [rows, columns]: [&Range<usize>; 2],
        scratch: &mut Vec<u32>,
    ) -> (*mut f32, isize, isize) {
        let Matrix { operand, by_batch, by_row, by_column, is_copied } = &self.matrices[matrix];
        let start = operands[*operand].moved(by_batch.position(batch));
        let innermost = |layout: &Layout| layout.dims().next_back().unwrap_or((1, 1));
        let (row_run, row_stride) = innermost(by_row);
        let (column_run, column_stride) = innermost(by_column);
        if !is_copied {
            let corner = start.moved(by_row.position(rows.start) + by_column.position(columns.start));
            return (corner.address().cast(), row_stride as isize, column_stride as isize);
        }
        // Copy along whichever side has the longer contiguous runs.
        let row_major = (column_stride == 1, column_run) >= (row_stride == 1, row_run);
        let by_row = Side { layout: by_row, range: rows.clone() };
        let by_column = Side { layout: by_column, range: columns.clone() };
        let block = if row_major {
            Block { outer: by_row, inner: by_column }
        } else {
            Block { outer: by_column, inner: by_row }
        };
        scratch.resize(scratch.len().max(block.len()), 0);
        // SAFETY: as `run`.
        unsafe { block.read(start, scratch) };
        let (down, across) = if row_major { (columns.len(), 1) } else { (1, rows.len()) };
        (scratch.as_mut_ptr().cast(), down as isize, across as isize)
    }
}
