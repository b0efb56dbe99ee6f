//! The storage formats of frozen weights, quantised or not, as one table that the GPU and the CPU both follow.
//!
//! A weight is `coarse scale · fine scale · level − coarse offset · fine offset`, where the *level* is its quantised
//! value. A block shares the *coarse* scale and offset, and each sub-block of 16 or 32 weights the *fine* ones. Files
//! lay a block out in many ways; [`runs`] has the one layout that kernels read.

/// Runs `$body` with `$spec` as a constant, so that each format gets code in which its row of the table is folded.
macro_rules! with_constant {
    ($spec:ident of $format:expr => $body:expr) => {
        with_constant!($spec, $format, $body; F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS NF4 NF4_F16 NF4_BF16
            IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS IQ1_M IQ1_S MXFP4 NVFP4 TQ2_0 TQ1_0 Q2_0 Q1_0)
    };
    ($spec:ident, $format:expr, $body:expr; $($name:ident)+) => {
        match $format {
            $(Format::$name => {
                let $spec = const { Format::$name.spec() };
                $body
            })+
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx512;
mod codebook;
mod encode;
mod host;
mod repack;
pub mod runs;
mod stochastic;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};
use codebook::{Codebook, with_signs};

/// How a weight is stored, whatever type it computes in. The `NF4`s are `bitsandbytes`', and the other quantised
/// ones llama.cpp's.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(missing_docs, non_camel_case_types, reason = "each is the format of that name")]
pub enum Format {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    /// A block is an f32 scale and 64 levels, the first in the high half of its byte.
    NF4,
    /// NF4 whose dequantised weights are rounded to f16: the type that the model had before it was quantised.
    NF4_F16,
    /// NF4 whose dequantised weights are rounded to bf16.
    NF4_BF16,
    IQ3_S,
    IQ3_XXS,
    IQ2_S,
    IQ2_XS,
    IQ2_XXS,
    IQ1_M,
    IQ1_S,
    MXFP4,
    NVFP4,
    TQ2_0,
    TQ1_0,
    Q2_0,
    Q1_0,
}

/// A bit plane: where the low or the high bits of a block's levels lie in a file. Weights that are `span` apart share a
/// byte.
#[derive(Clone, Copy)]
pub struct Plane {
    at: usize,
    pub bits: usize,
    span: usize,
}

/// What a weight's bits stand for.
#[derive(Clone, Copy)]
pub enum Level {
    /// The bits are the float itself.
    Float,
    /// An integer, minus this zero point. Only such a format is a plain linear grid, whose planes say where a file has
    /// each weight.
    Less(u8),
    /// An index into this lookup table.
    Table(&'static [f32; 16]),
}

/// The scale, and perhaps offset, that a whole block shares.
#[derive(Clone, Copy, PartialEq)]
pub enum Coarse {
    None,
    /// A scale in f16.
    Scale,
    /// A scale and an offset in f16.
    ScaleAndOffset,
    /// A scale in f32.
    WideScale,
    /// A scale that is a power of two, in a byte: half of what it is as E8M0.
    Exponent,
}

impl Coarse {
    const fn bytes(self) -> usize {
        match self {
            Self::None => 0,
            Self::Exponent => 1,
            Self::Scale => 2,
            Self::ScaleAndOffset | Self::WideScale => 4,
        }
    }
}

/// The sub-block scales and offsets: two bytes for each 32 weights.
#[derive(Clone, Copy, PartialEq)]
pub enum Fine {
    /// There are none: the scale is 1, and the offset is -1.
    None,
    /// A signed scale for each 16 weights.
    Scales,
    /// A scale and an offset.
    ScaleAndOffset,
    /// For each 16 weights, a scale in the low half of a byte and an offset in the high half.
    Nibbles,
    /// A scale for each 16 weights: half of what its byte is as E4M3.
    Floats,
    /// A codebook's: a scale of `2n + 1` for each 16 weights, with both `n` in the first byte.
    Odd,
}

#[derive(Clone, Copy)]
pub struct Spec {
    pub format: Format,
    gguf_type: Option<u32>,
    /// A block's weights, and its bytes in a file.
    pub len: usize,
    bytes: usize,
    pub low: Plane,
    pub high: Plane,
    pub level: Level,
    pub coarse: Coarse,
    coarse_at: usize,
    pub fine: Fine,
    /// Set if the bits are not levels, but indices of vectors of them.
    pub codebook: Option<Codebook>,
}

const IQ4: [f32; 16] = [-127., -104., -83., -65., -49., -35., -22., -10., 1., 13., 25., 38., 53., 69., 89., 113.];

/// Twice the values of E2M1.
const FP4: [f32; 16] = with_signs([0., 1., 2., 3., 4., 6., 8., 12.]);
const TERNARY: [f32; 16] = [-1., 0., 1., 2., 0., 0., 0., 0., 0., 0., 0., 0., 0., 0., 0., 0.];
const BINARY: [f32; 16] = [-1., 1., 0., 0., 0., 0., 0., 0., 0., 0., 0., 0., 0., 0., 0., 0.];

/// The quantiles of a normal distribution.
pub const NF4: [f32; 16] = [
    -1.0,
    -0.6961928,
    -0.52507305,
    -0.3949175,
    -0.28444138,
    -0.18477343,
    -0.091050036,
    0.0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.33791524,
    0.44070983,
    0.562617,
    0.72295684,
    1.0,
];

const fn spec(
    format: Format,
    gguf_type: Option<u32>,
    [len, bytes]: [usize; 2],
    [low, high]: [[usize; 3]; 2],
    level: Level,
    (coarse, coarse_at): (Coarse, usize),
    fine: Fine,
) -> Spec {
    const fn plane([at, bits, span]: [usize; 3]) -> Plane {
        Plane { at, bits, span }
    }
    let low = plane(low);
    let high = plane(high);
    Spec { format, gguf_type, len, bytes, low, high, level, coarse, coarse_at, fine, codebook: None }
}

/// The bits are those of a weight on a device, for its index and for its sign.
const fn coded(format: Format, gguf_type: u32, bytes: usize, [index, sign]: [usize; 2], codebook: Codebook) -> Spec {
    let planes = [[0, index, 1], [0, sign, 1]];
    let level = Level::Table(codebook.levels);
    let plain = spec(format, Some(gguf_type), [256, bytes], planes, level, (Coarse::Scale, 0), Fine::Odd);
    Spec { codebook: Some(codebook), ..plain }
}

#[rustfmt::skip]
pub const SPECS: [Spec; 31] = {
    use {Coarse::*, Format as F, Level::*};
    const NO: [usize; 3] = [0, 0, 1];
    let none = Option::None;
    [
        //   format      in GGUF   block       low bits      high bits     level        coarse, and where     fine
        spec(F::F32,     Some(0),  [1, 4],     [[0, 32, 1],  NO],          Float,       (None, 0),            Fine::None),
        spec(F::F16,     Some(1),  [1, 2],     [[0, 16, 1],  NO],          Float,       (None, 0),            Fine::None),
        spec(F::BF16,    Some(30), [1, 2],     [[0, 16, 1],  NO],          Float,       (None, 0),            Fine::None),
        spec(F::Q8_0,    Some(8),  [32, 34],   [[2, 8, 32],  NO],          Less(128),   (Scale, 0),           Fine::None),
        spec(F::Q4_0,    Some(2),  [32, 18],   [[2, 4, 16],  NO],          Less(8),     (Scale, 0),           Fine::None),
        spec(F::Q4_1,    Some(3),  [32, 20],   [[4, 4, 16],  NO],          Less(0),     (ScaleAndOffset, 0),  Fine::None),
        spec(F::Q5_0,    Some(6),  [32, 22],   [[6, 4, 16],  [2, 1, 1]],   Less(16),    (Scale, 0),           Fine::None),
        spec(F::Q5_1,    Some(7),  [32, 24],   [[8, 4, 16],  [4, 1, 1]],   Less(0),     (ScaleAndOffset, 0),  Fine::None),
        spec(F::Q2_K,    Some(10), [256, 84],  [[16, 2, 32], NO],          Less(0),     (ScaleAndOffset, 80), Fine::Nibbles),
        spec(F::Q3_K,    Some(11), [256, 110], [[32, 2, 32], [0, 1, 32]],  Less(4),     (Scale, 108),         Fine::Scales),
        spec(F::Q4_K,    Some(12), [256, 144], [[16, 4, 32], NO],          Less(0),     (ScaleAndOffset, 0),  Fine::ScaleAndOffset),
        spec(F::Q5_K,    Some(13), [256, 176], [[48, 4, 32], [16, 1, 32]], Less(0),     (ScaleAndOffset, 0),  Fine::ScaleAndOffset),
        spec(F::Q6_K,    Some(14), [256, 210], [[0, 4, 64],  [128, 2, 32]], Less(32),   (Scale, 208),         Fine::Scales),
        spec(F::IQ4_NL,  Some(20), [32, 18],   [[2, 4, 16],  NO],          Table(&IQ4), (Scale, 0),           Fine::None),
        spec(F::IQ4_XS,  Some(23), [256, 136], [[8, 4, 16],  NO],          Table(&IQ4), (Scale, 0),           Fine::Scales),
        spec(F::NF4,     none,     [64, 36],   [[4, 4, 1],   NO],          Table(&NF4), (WideScale, 0),       Fine::None),
        spec(F::NF4_F16, none,     [64, 36],   [[4, 4, 1],   NO],          Table(&NF4), (WideScale, 0),       Fine::None),
        spec(F::NF4_BF16, none,    [64, 36],   [[4, 4, 1],   NO],          Table(&NF4), (WideScale, 0),       Fine::None),
        //    format      in GGUF, bytes   bits    codebook
        coded(F::IQ3_S,   21,      110,    [2, 1], Codebook::IQ3_S),
        coded(F::IQ3_XXS, 18,      98,     [2, 1], Codebook::IQ3_XXS),
        coded(F::IQ2_S,   22,      82,     [1, 1], Codebook::IQ2_S),
        coded(F::IQ2_XS,  17,      74,     [1, 1], Codebook::IQ2_XS),
        coded(F::IQ2_XXS, 16,      66,     [1, 1], Codebook::IQ2_XXS),
        coded(F::IQ1_M,   29,      56,     [2, 0], Codebook::IQ1),
        coded(F::IQ1_S,   19,      50,     [2, 0], Codebook::IQ1),
        spec(F::MXFP4,   Some(39), [32, 17],   [[1, 4, 16],  NO],          Table(&FP4), (Exponent, 0),        Fine::None),
        spec(F::NVFP4,   Some(40), [64, 36],   [[4, 4, 8],   NO],          Table(&FP4), (None, 0),            Fine::Floats),
        spec(F::TQ2_0,   Some(35), [256, 66],  [[0, 2, 32],  NO],          Table(&TERNARY), (Scale, 64),      Fine::None),
        spec(F::TQ1_0,   Some(34), [256, 54],  [[0, 2, 1],   NO],          Table(&TERNARY), (Scale, 52),      Fine::None),
        spec(F::Q2_0,    Some(42), [64, 18],   [[2, 2, 1],   NO],          Less(1),     (Scale, 0),           Fine::None),
        spec(F::Q1_0,    Some(41), [128, 18],  [[2, 1, 1],   NO],          Table(&BINARY), (Scale, 0),        Fine::None),
    ]
};

/// GGUF's other types, so that they are refused by name.
const UNSUPPORTED: &str = "9=Q8_1 15=Q8_K 24=I8 25=I16 26=I32 27=I64 28=F64 43=F8_E4M3";

impl Format {
    /// Every format.
    pub fn all() -> impl Iterator<Item = Self> {
        SPECS.iter().map(|spec| spec.format)
    }

    /// The weights in a block. A row holds whole blocks.
    pub fn block_len(self) -> usize {
        self.spec().len
    }

    /// The bytes that `len` weights take in a file.
    pub fn bytes(self, len: usize) -> usize {
        len / self.spec().len * self.spec().bytes
    }

    /// The bits of a weight, with its share of the scales.
    pub fn bits_per_weight(self) -> f64 {
        8.0 * self.spec().bytes as f64 / self.block_len() as f64
    }

    /// Whether it is a block-quantised format, rather than plain floats.
    pub fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether a matrix with rows of `columns` can stay in this format on a device.
    pub fn suits(self, columns: usize) -> bool {
        columns > 0 && columns.is_multiple_of(self.block_len().max(runs::RUN))
    }

    /// This format if it [suits](Self::suits) rows of `columns`, or else the nearest one that does and is at least as
    /// precise.
    pub fn or_finer(self, columns: usize) -> Self {
        let fallback = if self == Self::Q4_K { Self::Q5_0 } else { self };
        [self, fallback].into_iter().find(|format| format.suits(columns)).unwrap_or(Self::F16)
    }

    /// Dequantises whole blocks, given in their layout in a file.
    pub fn decode(self, blocks: &[u8]) -> Result<Vec<f32>> {
        let spec = self.spec();
        let len = blocks.len() / self.spec().bytes * self.block_len();
        if !blocks.len().is_multiple_of(spec.bytes) {
            return Err(Error::invalid("decode", format!("{} bytes are not whole blocks of {self}", blocks.len())));
        }
        let padded = len.next_multiple_of(runs::RUN);
        let mut words = vec![0; runs::Regions::of(spec, padded).words];
        self.repack(blocks, 0, padded, &mut words);
        let mut weights = vec![0.0; padded];
        runs::Slab::new(self, &words, padded).decode(0, &mut weights);
        weights.truncate(len);
        Ok(weights)
    }

    /// Puts a file's `blocks` into the `words` of a slab of `len` weights, from the weight `first` on.
    pub(crate) fn repack(self, blocks: &[u8], first: usize, len: usize, words: &mut [u32]) {
        with_constant!(spec of self => repack::repack(spec, blocks, first, len, words));
    }

    pub(crate) const fn spec(self) -> &'static Spec {
        &SPECS[self as usize]
    }

    pub(crate) fn gguf_type(self) -> Option<u32> {
        self.spec().gguf_type
    }

    pub(crate) fn of_gguf_type(number: u32) -> Result<Self, String> {
        Self::all().find(|format| format.gguf_type() == Some(number)).ok_or_else(|| {
            let name = UNSUPPORTED.split(' ').find_map(|entry| entry.strip_prefix(&format!("{number}=")));
            let known = Self::all().filter(|format| format.gguf_type().is_some()).map(|format| format.to_string());
            let name = name.map_or(format!("number {number}"), Into::into);
            let known = Vec::from_iter(known).join(", ");
            format!("the format {name} is not supported; the supported formats are {known}")
        })
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Parses a format's name, ignoring case.
impl FromStr for Format {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::all().find(|format| format.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| Error::invalid("format", format!("{text:?} is not a format such as q8_0 or q4_k")))
    }
}
