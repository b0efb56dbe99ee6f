//! Grouped matmuls: each group's rows are gathered, and multiplied by its matrix on `gemm`. Threads take whole groups.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use parking_lot::Mutex;

use super::few_rows::Weights;
use super::threads::{for_each_part, in_parallel};

/// Up to so many rows of a group read quantised weights as they are stored.
const MAX_DIRECT_ROWS: usize = 3;
/// About how many weights are dequantised at once.
const BLOCK_LEN: usize = 1 << 19;

thread_local! {
    static DEQUANTISED: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// Rows, each of which serves an equal number of neighbouring `indices`.
#[derive(Clone, Copy)]
pub struct GroupedRows<'a> {
    pub numbers: &'a [f32],
    pub width: usize,
    pub indices: &'a [i32],
}

/// The matrices of some groups, each `[height, width]`.
pub struct Stack<'a> {
    pub weights: Weights<'a>,
    pub matrices: Range<usize>,
    pub height: usize,
    pub width: usize,
}

/// A matrix that starts at the first of its `numbers`.
#[derive(Clone, Copy)]
struct Strided<'a> {
    numbers: &'a [f32],
    shape: [usize; 2],
    strides: [usize; 2],
}

impl GroupedRows<'_> {
    fn gathered(&self, places: impl Iterator<Item = usize>) -> Vec<f32> {
        let repeats = self.indices.len() / (self.numbers.len() / self.width);
        Vec::from_iter(places.map(|place| &self.numbers[place / repeats * self.width..][..self.width])).concat()
    }
}

impl Stack<'_> {
    /// Writes the rows of `result` that are in its groups: `x · Wᵀ` if it goes `by_transposes`, and otherwise `x · W`.
    pub fn multiply(&self, x: GroupedRows, by_transposes: bool, result: &mut [f32]) {
        let result_width = if by_transposes { self.height } else { self.width };
        let mut groups = Vec::from_iter(self.matrices.clone().map(|_| Vec::new()));
        for ((place, &index), row) in x.indices.iter().enumerate().zip(result.chunks_mut(result_width)) {
            if let Some(group) = groups.get_mut((index as usize).wrapping_sub(self.matrices.start)) {
                group.push((place, row));
            }
        }
        let busy = Vec::from_iter(groups.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()).map(Mutex::new));
        in_parallel(busy.len(), 1, 1, |part| {
            for group in &busy[part] {
                let (matrix, rows) = &mut *group.lock();
                let own = x.gathered(rows.iter().map(|(place, _)| *place));
                let mut products = vec![0.0; rows.len() * result_width];
                self.multiply_group(*matrix, Strided::of_rows(&own, x.width), by_transposes, &mut products);
                for ((_, row), product) in rows.iter_mut().zip(products.chunks(result_width)) {
                    row.copy_from_slice(product);
                }
            }
        });
    }

    fn multiply_group(&self, matrix: usize, x: Strided, by_transposes: bool, products: &mut [f32]) {
        let Self { height, width, .. } = *self;
        let origin = matrix * height * width;
        if let Weights::Packed(slab) = self.weights
            && by_transposes
            && x.shape[0] <= MAX_DIRECT_ROWS
        {
            for (row, sums) in x.numbers.chunks(width).zip(products.chunks_mut(height)) {
                for_each_part([cast_slice_mut(sums)], 1, width / 16, |first, [sums]| {
                    slab.dots(origin + first * width, row, cast_slice_mut(sums));
                });
            }
            return;
        }
        // Taken, not borrowed: a thread that waits may pick up another group.
        let mut scratch = DEQUANTISED.take();
        let block_rows = (BLOCK_LEN / width).max(1);
        for first in (0..height).step_by(block_rows) {
            let rows = block_rows.min(height - first);
            let block = match self.weights {
                Weights::Floats(all) => &all[origin + first * width..][..rows * width],
                Weights::Packed(slab) => {
                    scratch.resize(scratch.len().max(rows * width), 0.0);
                    slab.decode(origin + first * width, &mut scratch[..rows * width]);
                    &scratch[..rows * width]
                }
            };
            let block = Strided::of_rows(block, width);
            if by_transposes {
                add_product(x, block.transposed(), &mut products[first..], height);
            } else {
                add_product(
                    Strided { numbers: &x.numbers[first..], shape: [x.shape[0], rows], ..x },
                    block,
                    products,
                    width,
                );
            }
        }
        DEQUANTISED.set(scratch);
    }
}

/// Writes each group's `leftᵀ · right`, over its own rows.
pub fn sum_outer_products(left: GroupedRows, right: GroupedRows, result: &mut [f32]) {
    let mut groups =
        Vec::from_iter(result.chunks_mut(left.width * right.width).map(|sums| Mutex::new((Vec::new(), sums))));
    for (place, &index) in left.indices.iter().enumerate() {
        groups[index as usize].get_mut().0.push(place);
    }
    in_parallel(groups.len(), 1, 1, |part| {
        for group in &groups[part] {
            let (places, sums) = &mut *group.lock();
            sums.fill(0.0);
            let [own_left, own_right] = [left, right].map(|rows| rows.gathered(places.iter().copied()));
            add_product(
                Strided::of_rows(&own_left, left.width).transposed(),
                Strided::of_rows(&own_right, right.width),
                sums,
                right.width,
            );
        }
    });
}

impl<'a> Strided<'a> {
    fn of_rows(numbers: &'a [f32], width: usize) -> Self {
        Self { numbers, shape: [numbers.len() / width, width], strides: [width, 1] }
    }

    fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    fn is_within_its_numbers(&self) -> bool {
        (self.shape[0] - 1) * self.strides[0] + (self.shape[1] - 1) * self.strides[1] < self.numbers.len()
    }
}

/// Adds `a · b` to the rows of `sums`, which begin `pitch` apart.
fn add_product(a: Strided, b: Strided, sums: &mut [f32], pitch: usize) {
    let [m, k] = a.shape;
    let n = b.shape[1];
    if m * k * n == 0 {
        return;
    }
    assert!(
        b.shape[0] == k && a.is_within_its_numbers() && b.is_within_its_numbers() && (m - 1) * pitch + n <= sums.len()
    );
    // SAFETY: the assertion has shown that all three lie within their slices.
    unsafe {
        #[rustfmt::skip]
        gemm::gemm(
            m, n, k,
            sums.as_mut_ptr(), 1, pitch as isize, true,
            a.numbers.as_ptr(), a.strides[1] as isize, a.strides[0] as isize,
            b.numbers.as_ptr(), b.strides[1] as isize, b.strides[0] as isize,
            1.0, 1.0, false, false, false, gemm::Parallelism::None,
        );
    }
}
