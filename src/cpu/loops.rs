//! The innermost loops, compiled for the widest vectors that the processor has.

use half::f16;
use pulp::{Arch, Simd, WithSimd};

use crate::DType;
use crate::kernel::{Map, Reduction, Runner};

struct Zip<'a, const N: usize>([&'a [u32]; N], &'a mut [u32]);

impl<const N: usize> Runner<N> for Zip<'_, N> {
    #[inline(always)]
    fn run(self, function: impl Fn([u32; N]) -> u32) {
        let Self(inputs, output) = self;
        assert!(inputs.iter().all(|input| input.len() >= output.len()));
        for (place, word) in output.iter_mut().enumerate() {
            // SAFETY: the lengths were just checked.
            *word = function(std::array::from_fn(|input| unsafe { *inputs[input].get_unchecked(place) }));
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

#[inline(always)]
pub fn round_to_half(word: u32) -> u32 {
    f16::from_f32(f32::from_bits(word)).to_f32().to_bits()
}

struct Fold<'a> {
    op: Reduction,
    dtype: DType,
    values: &'a [u32],
    totals: &'a mut [u32],
    /// Each total's values lie side by side, rather than a whole set of totals apart.
    across: bool,
}

#[inline(always)]
fn combine_all(combine: impl Fn([u32; 2]) -> u32, totals: &mut [u32], values: &[u32]) {
    for (total, &value) in totals.iter_mut().zip(values) {
        *total = combine([*total, value]);
    }
}

impl WithSimd for Fold<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) {
        let dtype = self.dtype;
        // Spelled out, so that the loops are compiled for these four ops only.
        match self.op {
            Reduction::Sum => Reduction::Sum.combine().run(dtype, self),
            Reduction::Product => Reduction::Product.combine().run(dtype, self),
            Reduction::Max => Reduction::Max.combine().run(dtype, self),
            Reduction::Min => Reduction::Min.combine().run(dtype, self),
        }
    }
}

impl Runner<2> for Fold<'_> {
    #[inline(always)]
    fn run(self, combine: impl Fn([u32; 2]) -> u32) {
        const LANES: usize = 32;
        if !self.across {
            for line in self.values.chunks_exact(self.totals.len()) {
                combine_all(&combine, self.totals, line);
            }
            return;
        }
        for (line, total) in self.values.chunks_exact(self.values.len() / self.totals.len()).zip(self.totals) {
            let (packs, rest) = line.as_chunks::<LANES>();
            if let Some((&(mut lanes), packs)) = packs.split_first() {
                for pack in packs {
                    combine_all(&combine, &mut lanes, pack);
                }
                for half in [16, 8, 4, 2, 1] {
                    let (low, high) = lanes.split_at_mut(half);
                    combine_all(&combine, low, high);
                }
                *total = combine([*total, lanes[0]]);
            }
            *total = rest.iter().fold(*total, |total, &value| combine([total, value]));
        }
    }
}

/// Combines a block of values into one total for each row.
pub fn fold(op: Reduction, dtype: DType, values: &[u32], totals: &mut [u32], across: bool) {
    Arch::new().dispatch(Fold { op, dtype, values, totals, across });
}
