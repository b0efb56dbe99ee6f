//! The innermost loops, compiled for the widest vectors that the processor has.

use std::array::from_fn;

use pulp::{Arch, Simd, WithSimd};

use crate::DType;
use crate::kernel::{Binary, Map, Reduction, Runner};

struct Zip<'a, const N: usize>([&'a [u32]; N], &'a mut [u32]);

impl<const N: usize> Runner<N> for Zip<'_, N> {
    #[inline(always)]
    fn run(self, function: impl Fn([u32; N]) -> u32) {
        let Self(inputs, output) = self;
        assert!(inputs.iter().all(|input| input.len() >= output.len()));
        for (place, word) in output.iter_mut().enumerate() {
            // SAFETY: the lengths were just checked.
            *word = function(from_fn(|input| unsafe { *inputs[input].get_unchecked(place) }));
        }
    }
}

/// Applies `op` to inputs of type `from`, giving `to`.
pub fn map(op: Map, from: DType, to: DType, inputs: [&[u32]; 3], output: &mut [u32]) {
    Arch::new().dispatch(Mapping { op, from, to, inputs, output });
}

/// A type and not a closure, which would be compiled apart from the caller that enables the wide vectors.
struct Mapping<'a> {
    op: Map,
    from: DType,
    to: DType,
    inputs: [&'a [u32]; 3],
    output: &'a mut [u32],
}

impl WithSimd for Mapping<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let Self { op, from, to, inputs: inputs @ [x, y, _], output } = self;
        match op {
            Map::Unary(op) => op.run(from, Zip([x], output)),
            Map::Binary(op) => op.run(from, Zip([x, y], output)),
            Map::Select => Zip(inputs, output).run(|[condition, yes, no]| if condition != 0 { yes } else { no }),
            Map::Cast => cast(from, to, Zip([x], output)),
        }
    }
}

/// The ops that [`map_by_row`] does.
pub const BY_ROW: [Binary; 4] = [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div];

/// Applies `op` to each row of the floats `x` and that row's one value in `y`.
pub fn map_by_row(op: Binary, x: &[u32], y: &[u32], output: &mut [u32]) {
    Arch::new().dispatch(ByRow { op, x, y, output });
}

struct ByRow<'a> {
    op: Binary,
    x: &'a [u32],
    y: &'a [u32],
    output: &'a mut [u32],
}

impl WithSimd for ByRow<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let width = self.x.len() / self.y.len();
        for ((x, output), &y) in self.x.chunks_exact(width).zip(self.output.chunks_exact_mut(width)).zip(self.y) {
            let row = Zip([x], output);
            let y = f32::from_bits(y);
            let float = f32::from_bits;
            match self.op {
                Binary::Add => row.run(|[x]| (float(x) + y).to_bits()),
                Binary::Sub => row.run(|[x]| (float(x) - y).to_bits()),
                Binary::Mul => row.run(|[x]| (float(x) * y).to_bits()),
                _ => row.run(|[x]| (float(x) / y).to_bits()),
            }
        }
    }
}

#[inline(always)]
fn cast(from: DType, to: DType, words: Zip<1>) {
    let float = f32::from_bits;
    match (from.is_float(), to) {
        (true, DType::Bool) => words.run(|[x]| u32::from(float(x) != 0.0)),
        (true, DType::I32) => words.run(|[x]| float(x) as i32 as u32),
        (true, DType::F16) => words.run(|[x]| round_to_half(x)),
        (false, DType::Bool) => words.run(|[x]| u32::from(x != 0)),
        (false, DType::F16) => words.run(|[x]| round_to_half((x as i32 as f32).to_bits())),
        (false, DType::F32) => words.run(|[x]| (x as i32 as f32).to_bits()),
        (true, DType::F32) | (false, DType::I32) => words.run(|[x]| x),
    }
}

/// The nearest f16, as an f32. It has no branches, so that loops over it vectorise.
#[inline(always)]
pub fn round_to_half(word: u32) -> u32 {
    const LEAST_NORMAL: u32 = 0x3880_0000;
    const LEAST_INFINITE: u32 = 0x477f_f000;
    let bits = word & 0x7fff_ffff;
    let normal = (bits + 0xfff + (bits >> 13 & 1)) & 0xffff_e000;
    // Next to 0.5 the f32 values are as far apart as the smallest f16 ones.
    let small = (f32::from_bits(bits) + 0.5 - 0.5).to_bits();
    let finite = if bits < LEAST_NORMAL { small } else { normal };
    (if bits < LEAST_INFINITE { finite } else { bits.max(f32::INFINITY.to_bits()) }) | (word & 0x8000_0000)
}

struct Fold<'a> {
    op: Reduction,
    dtype: DType,
    values: &'a [u32],
    totals: &'a mut [u32],
    /// Each total's values lie side by side, rather than a whole set of totals apart.
    across: bool,
}

impl WithSimd for Fold<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let dtype = self.dtype;
        let is_float_row = self.across && self.dtype.is_float();
        // Spelled out, so that the loops are compiled for these few ops only.
        match self.op {
            Reduction::Sum if is_float_row => self.each_row(
                #[inline(always)]
                |total, row| row_sum(simd, total, row),
            ),
            Reduction::Max if is_float_row => self.each_row(
                #[inline(always)]
                |total, row| row_extreme(simd, 1.0, total, row),
            ),
            Reduction::Min if is_float_row => self.each_row(
                #[inline(always)]
                |total, row| row_extreme(simd, -1.0, total, row),
            ),
            Reduction::Sum => Reduction::Sum.combine().run(dtype, self),
            Reduction::Product => Reduction::Product.combine().run(dtype, self),
            Reduction::Max => Reduction::Max.combine().run(dtype, self),
            Reduction::Min => Reduction::Min.combine().run(dtype, self),
        }
    }
}

/// Reduces vectors to one, with enough independent accumulators to keep the processor busy. Left to itself, the
/// compiler may use only a quarter of each register.
#[inline(always)]
fn in_chains<V: Copy, T: Copy>(empty: T, vectors: &[V], take_in: impl Fn(T, V) -> T, join: impl Fn(T, T) -> T) -> T {
    let [mut a, mut b, mut c, mut d] = [empty; 4];
    let (packs, rest) = vectors.as_chunks::<4>();
    for pack in packs {
        [a, b, c, d] = [take_in(a, pack[0]), take_in(b, pack[1]), take_in(c, pack[2]), take_in(d, pack[3])];
    }
    for &vector in rest {
        a = take_in(a, vector);
    }
    join(join(a, b), join(c, d))
}

#[inline(always)]
fn row_sum<S: Simd>(simd: S, total: f32, row: &[f32]) -> f32 {
    let (vectors, rest) = S::as_simd_f32s(row);
    let sums = in_chains(
        simd.splat_f32s(0.0),
        vectors,
        #[inline(always)]
        |a, b| simd.add_f32s(a, b),
        #[inline(always)]
        |a, b| simd.add_f32s(a, b),
    );
    let grouped = total + rest.iter().fold(simd.reduce_sum_f32s(sums), |sum, x| sum + x);
    // Lanes can overflow both ways where the plain order does not.
    if grouped.is_finite() { grouped } else { row.iter().fold(total, |sum, x| sum + x) }
}

/// The largest of `sign * x`, with its own sign. A SIMD maximum may drop NaN, so a sum of magnitudes detects it.
#[inline(always)]
fn row_extreme<S: Simd>(simd: S, sign: f32, total: f32, row: &[f32]) -> f32 {
    let (vectors, rest) = S::as_simd_f32s(row);
    let signs = simd.splat_f32s(sign);
    let (best, magnitudes) = in_chains(
        (simd.splat_f32s(sign * total), simd.splat_f32s(total.abs())),
        vectors,
        #[inline(always)]
        |(best, magnitudes), x| {
            (simd.max_f32s(best, simd.mul_f32s(signs, x)), simd.add_f32s(magnitudes, simd.abs_f32s(x)))
        },
        #[inline(always)]
        |(best_a, magnitudes_a), (best_b, magnitudes_b)| {
            (simd.max_f32s(best_a, best_b), simd.add_f32s(magnitudes_a, magnitudes_b))
        },
    );
    let best = if simd.reduce_sum_f32s(magnitudes).is_nan() { f32::NAN } else { simd.reduce_max_f32s(best) };
    sign * rest.iter().fold(best, |best, x| if x.is_nan() || sign * x > best { sign * x } else { best })
}

impl Fold<'_> {
    #[inline(always)]
    fn each_row(self, take_in: impl Fn(f32, &[f32]) -> f32) {
        for (row, total) in self.values.chunks_exact(self.values.len() / self.totals.len()).zip(self.totals) {
            *total = take_in(f32::from_bits(*total), bytemuck::cast_slice(row)).to_bits();
        }
    }
}

impl Runner<2> for Fold<'_> {
    #[inline(always)]
    fn run(self, combine: impl Fn([u32; 2]) -> u32) {
        if !self.across {
            for line in self.values.chunks_exact(self.totals.len()) {
                self.totals.iter_mut().zip(line).for_each(|(total, &value)| *total = combine([*total, value]));
            }
            return;
        }
        // Integers, whose order the compiler is free to change.
        for (row, total) in self.values.chunks_exact(self.values.len() / self.totals.len()).zip(self.totals) {
            *total = row.iter().fold(*total, |total, &value| combine([total, value]));
        }
    }
}

/// Combines a block of values into one total for each row.
pub fn fold(op: Reduction, dtype: DType, values: &[u32], totals: &mut [u32], across: bool) {
    Arch::new().dispatch(Fold { op, dtype, values, totals, across });
}

#[cfg(test)]
mod tests {
    use half::f16;

    #[test]
    fn rounding_to_half_agrees_with_the_half_crate() {
        // Every f16 and every tie between two, with the f32 values on both sides.
        for word in (0..1_u32 << 20).flat_map(|high| [0, 1, 0xfff].map(|low| high << 12 | low)) {
            let got = f32::from_bits(super::round_to_half(word));
            let want = f16::from_f32(f32::from_bits(word)).to_f32();
            assert!(got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()), "{word:#x}");
        }
    }
}
