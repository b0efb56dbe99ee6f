//! The table of scalar ops. Each row gives the WGSL and the Rust, for floats and, where it applies, for integers.
//! Booleans are the integers 0 and 1. Helper functions are in `shaders/math.wgsl` and [`math`].

use super::math;
use crate::dtype::{DType, Word};

/// A loop that applies a scalar function to runs of words.
pub trait Runner<const ARITY: usize> {
    fn run(self, function: impl Fn([u32; ARITY]) -> u32);
}

macro_rules! scalar_ops {
    ($name:ident, $arity:literal, $args:tt: $(
        $op:ident: $float_wgsl:literal => $float:expr $(, $int_wgsl:literal => $int:expr)?;
    )+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {
            $($op),+
        }

        impl $name {
            /// The WGSL for operands of `dtype`, named `$x` and `$y`. `None` for integers if it needs floats.
            pub fn wgsl(self, dtype: DType) -> Option<&'static str> {
                match (self, dtype.is_float()) {
                    $((Self::$op, true) => Some($float_wgsl), $((Self::$op, false) => Some($int_wgsl),)?)+
                    _ => None,
                }
            }

            /// Hands the op to `runner` as a function that can be inlined and vectorised.
            #[inline(always)]
            pub fn run(self, dtype: DType, runner: impl Runner<$arity>) {
                match self {$(
                    $(Self::$op if !dtype.is_float() => runner.run(#[inline(always)] |words| {
                        #[allow(unused_variables, reason = "a test of floats is constant for integers")]
                        let $args = std::array::from_fn(|place| i32::from_word(words[place]));
                        $int.to_word()
                    }),)?
                    Self::$op => runner.run(#[inline(always)] |words| {
                        let $args = std::array::from_fn(|place| f32::from_word(words[place]));
                        $float.to_word()
                    }),
                )+}
            }
        }
    };
}

scalar_ops! { Unary, 1, [x]:
    Neg: "-$x" => -x, "-$x" => x.wrapping_neg();
    Abs: "abs($x)" => x.abs(), "abs($x)" => x.wrapping_abs();
    Sign: "sign_of($x)" => math::sign(x), "sign($x)" => x.signum();
    Relu: "maximum($x, 0.0)" => math::maximum(x, 0.0), "max($x, 0)" => x.max(0);
    Floor: "floor($x)" => x.floor(), "$x" => x;
    Ceil: "ceil($x)" => x.ceil(), "$x" => x;
    Round: "round($x)" => x.round_ties_even(), "$x" => x;
    Exp: "exp_of($x)" => math::exp(x);
    Expm1: "expm1($x)" => libm::expm1f(x);
    Log: "log_of($x)" => libm::logf(x);
    Log1p: "log1p($x)" => libm::log1pf(x);
    Sqrt: "sqrt($x)" => x.sqrt();
    Rsqrt: "1.0 / sqrt($x)" => 1.0 / x.sqrt();
    Sin: "sin_of($x)" => libm::sinf(x);
    Cos: "cos_of($x)" => libm::cosf(x);
    Tanh: "tanh_of($x)" => math::tanh(x);
    Sigmoid: "sigmoid($x)" => math::sigmoid(x);
    Softplus: "softplus($x)" => math::softplus(x);
    Silu: "$x * sigmoid($x)" => x * math::sigmoid(x);
    Erf: "erf($x)" => math::erf(x);
    Gelu: "gelu($x)" => math::gelu(x);
    GeluTanh: "gelu_tanh($x)" => math::gelu_tanh(x);
    IsNan: "i32(is_nan($x))" => x.is_nan(), "0i" => false;
    IsInf: "i32(is_inf($x))" => x.is_infinite(), "0i" => false;
    IsFinite: "i32(magnitude_bits($x) < 0x7f800000u)" => x.is_finite(), "1i" => true;
}

scalar_ops! { Binary, 2, [x, y]:
    Add: "$x + $y" => x + y, "$x + $y" => x.wrapping_add(y);
    Sub: "difference($x, $y)" => x - y, "$x - $y" => x.wrapping_sub(y);
    Mul: "$x * $y" => x * y, "$x * $y" => x.wrapping_mul(y);
    Div: "$x / $y" => x / y;
    FloorDiv: "floor_div($x, $y)" => math::floor_div(x, y), "int_floor_div($x, $y)" => math::int_floor_div(x, y);
    Rem: "remainder($x, $y)" => math::remainder(x, y), "int_remainder($x, $y)" => math::int_remainder(x, y);
    Pow: "power($x, $y)" => libm::powf(x, y), "int_power($x, $y)" => math::int_power(x, y);
    Maximum: "maximum($x, $y)" => math::maximum(x, y), "max($x, $y)" => x.max(y);
    Minimum: "minimum($x, $y)" => math::minimum(x, y), "min($x, $y)" => x.min(y);
    Eq: "i32(ordered($x, $y) & ($x == $y))" => x == y, "i32($x == $y)" => x == y;
    Ne: "i32(!(ordered($x, $y) & ($x == $y)))" => x != y, "i32($x != $y)" => x != y;
    Lt: "i32(ordered($x, $y) & ($x < $y))" => x < y, "i32($x < $y)" => x < y;
    Le: "i32(ordered($x, $y) & ($x <= $y))" => x <= y, "i32($x <= $y)" => x <= y;
    Hash: "hash(bitcast<i32>($x), bitcast<i32>($y))" => math::hash(x.to_bits() as i32, y.to_bits() as i32),
        "hash($x, $y)" => math::hash(x, y);
    BitAnd: "bitcast<i32>($x) & bitcast<i32>($y)" => (x.to_bits() & y.to_bits()) as i32, "$x & $y" => x & y;
}

impl Unary {
    pub fn result(self, operand: DType) -> DType {
        if matches!(self, Self::IsNan | Self::IsInf | Self::IsFinite) { DType::Bool } else { operand }
    }
}

impl Binary {
    pub fn result(self, operands: DType) -> DType {
        match self {
            Self::Eq | Self::Ne | Self::Lt | Self::Le => DType::Bool,
            Self::Hash | Self::BitAnd => DType::I32,
            _ => operands,
        }
    }
}

/// An elementwise op. The result's dtype is that of the node or value that holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Map {
    Unary(Unary),
    Binary(Binary),
    /// A condition, the value if true, the value if false.
    Select,
    /// A copy, when both dtypes are the same.
    Cast,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Product,
    Max,
    Min,
}

impl Reduction {
    #[inline(always)]
    pub fn combine(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Product => Binary::Mul,
            Self::Max => Binary::Maximum,
            Self::Min => Binary::Minimum,
        }
    }

    /// The value that changes nothing when combined. As an integer, an infinity saturates.
    pub fn identity(self) -> f64 {
        match self {
            Self::Sum => 0.0,
            Self::Product => 1.0,
            Self::Max => f64::NEG_INFINITY,
            Self::Min => f64::INFINITY,
        }
    }
}
