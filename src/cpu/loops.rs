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
            let (row, y, float) = (Zip([x], output), f32::from_bits(y), f32::from_bits);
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
    fn with_simd<S: Simd>(self, _: S) {
        let (dtype, is_float_row) = (self.dtype, self.across && self.dtype.is_float());
        // Spelled out, so that the loops are compiled for these few ops only.
        match self.op {
            Reduction::Sum if is_float_row => self.each_row(
                #[inline(always)]
                |total, row| regrouped(total, row, |a, b| a + b),
            ),
            Reduction::Max if is_float_row => self.each_row(
                #[inline(always)]
                |total, row| extreme(total, row, |x, best| x > best),
            ),
            Reduction::Min if is_float_row => self.each_row(
                #[inline(always)]
                |total, row| extreme(total, row, |x, best| x < best),
            ),
            Reduction::Sum => Reduction::Sum.combine().run(dtype, self),
            Reduction::Product => Reduction::Product.combine().run(dtype, self),
            Reduction::Max => Reduction::Max.combine().run(dtype, self),
            Reduction::Min => Reduction::Min.combine().run(dtype, self),
        }
    }
}

/// Enough to keep several vector registers busy at once.
const LANES: usize = 32;

/// Combines the lanes into one. The lengths are fixed, so that the lanes need never leave their registers.
#[inline(always)]
fn across_lanes<T: Copy>(lanes: [T; LANES], combine: impl Fn(T, T) -> T) -> T {
    let eight: [T; 8] =
        from_fn(|at| combine(combine(lanes[at], lanes[at + 16]), combine(lanes[at + 8], lanes[at + 24])));
    let two: [T; 2] = from_fn(|at| combine(combine(eight[at], eight[at + 4]), combine(eight[at + 2], eight[at + 6])));
    combine(two[0], two[1])
}

#[inline(always)]
fn in_lanes<T: Copy>(empty: T, values: &[T], combine: impl Fn(T, T) -> T + Copy) -> T {
    let (mut lanes, (packs, rest)) = ([empty; LANES], values.as_chunks::<LANES>());
    for pack in packs {
        lanes.iter_mut().zip(pack).for_each(|(lane, &x)| *lane = combine(*lane, x));
    }
    rest.iter().copied().fold(across_lanes(lanes, combine), combine)
}

#[inline(always)]
fn regrouped(total: f32, row: &[f32], add: impl Fn(f32, f32) -> f32 + Copy) -> f32 {
    let grouped = add(total, in_lanes(0.0, row, add));
    // Lanes can overflow both ways where the plain order does not.
    if grouped.is_finite() { grouped } else { row.iter().copied().fold(total, add) }
}

/// Each choice is one instruction, which passes over NaN, so NaN is looked for apart.
#[inline(always)]
fn extreme(total: f32, row: &[f32], beats: impl Fn(f32, f32) -> bool) -> f32 {
    let best = in_lanes(total, row, |best, x| if beats(x, best) { x } else { best });
    let widest = f32::from_bits(row.iter().fold(0, |widest, x| x.abs().to_bits().max(widest)));
    if widest.is_nan() { widest } else { best }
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
            let (got, want) =
                (f32::from_bits(super::round_to_half(word)), f16::from_f32(f32::from_bits(word)).to_f32());
            assert!(got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()), "{word:#x}");
        }
    }
}
