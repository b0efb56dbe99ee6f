//! Element types, and their form on the host: one 32-bit word an element.

use std::fmt;

use half::f16;

/// The type of a tensor's elements. Mixed operands are promoted along `Bool`, `I32`, `F16`, `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DType {
    /// True or false.
    Bool,
    /// A 32-bit integer, which wraps on overflow.
    I32,
    /// A half-precision float. Arithmetic on it is done in f32.
    F16,
    /// A single-precision float.
    F32,
}

impl DType {
    /// Whether this is `F16` or `F32`.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::F32)
    }

    /// An element's size on either device. A bool takes a whole word, since WGSL has no smaller type to store.
    pub(crate) fn bytes(self) -> u64 {
        if self == Self::F16 { 2 } else { 4 }
    }

    /// The type that operands of these two types are promoted to.
    pub(crate) fn promote(self, other: Self) -> Self {
        match (self, other) {
            (Self::Bool, wider) | (wider, Self::Bool) => wider,
            (Self::I32, wider) | (wider, Self::I32) => wider,
            (Self::F16, Self::F16) => Self::F16,
            (Self::F16, Self::F32) | (Self::F32, Self::F16 | Self::F32) => Self::F32,
        }
    }

    /// Whether values of type `other` are promoted to this type, or already have it.
    pub(crate) fn takes(self, other: Self) -> bool {
        self.promote(other) == self
    }

    /// This type if it is a float, and `F32` otherwise.
    pub(crate) fn or_float(self) -> Self {
        if self.is_float() { self } else { Self::F32 }
    }

    /// The type that kernels hold this one in while they compute.
    pub(crate) fn computed(self) -> Self {
        if self.is_float() { Self::F32 } else { Self::I32 }
    }

    /// `value` as a word. Floats of both widths are f32 bits, so an f16 scalar keeps f32's range.
    pub(crate) fn word(self, value: f64) -> u32 {
        match self {
            Self::Bool => u32::from(value != 0.0),
            Self::I32 => value as i32 as u32,
            Self::F16 | Self::F32 => (value as f32).to_bits(),
        }
    }

    /// The value of a word of this type.
    pub(crate) fn value(self, word: u32) -> f64 {
        if self.is_float() { f32::from_bits(word).into() } else { (word as i32).into() }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bool => "bool",
            Self::I32 => "i32",
            Self::F16 => "f16",
            Self::F32 => "f32",
        })
    }
}

/// A Rust type that tensors are made from and read into: `f32`, [`f16`](struct@f16), `i32` or `bool`.
pub trait Element: Word + Send + Sync + 'static {
    /// The matching tensor type.
    const DTYPE: DType;
}

/// Conversion to and from a word. It is not exported, which seals [`Element`].
pub trait Word: Copy {
    #[doc(hidden)]
    fn to_word(self) -> u32;
    #[doc(hidden)]
    fn from_word(word: u32) -> Self;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident, $to:expr, $from:expr;)+) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }

        impl Word for $rust {
            #[inline(always)]
            fn to_word(self) -> u32 {
                $to(self)
            }

            #[inline(always)]
            fn from_word(word: u32) -> Self {
                $from(word)
            }
        }
    )+};
}

elements! {
    f32: F32, f32::to_bits, f32::from_bits;
    f16: F16, |x: f16| x.to_f32().to_bits(), |word| f16::from_f32(f32::from_bits(word));
    i32: I32, i32::cast_unsigned, u32::cast_signed;
    bool: Bool, u32::from, |word| word != 0;
}
