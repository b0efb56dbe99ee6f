//! Scalar functions for the CPU. The common ones have no branches or calls, so that loops over them vectorise.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

/// GELU's tanh form is `x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x³)`.
pub const GELU_LINEAR: f32 = 1.595_769;
pub const GELU_CUBIC: f32 = GELU_LINEAR * 0.044_715;

#[inline(always)]
fn polynomial<const N: usize>(x: f32, highest_first: [f32; N]) -> f32 {
    highest_first[1..].iter().fold(highest_first[0], |sum, &coefficient| sum * x + coefficient)
}

#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    // ln 2 in two parts; the first is short enough that its product with `whole` is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let bounded = x.clamp(-87.3, 89.0);
    let shifted = bounded * LOG2_E + ROUNDER;
    let whole = shifted - ROUNDER;
    let rest = bounded - whole * LN_2_HIGH - whole * LN_2_LOW;
    let series = polynomial(rest, [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    // Two factors, since 2^128 is not an f32.
    let exponent = shifted.to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
    let power = |exponent: i32| f32::from_bits((exponent.wrapping_add(127) as u32) << 23);
    let result = series * power(exponent >> 1) * power(exponent.wrapping_sub(exponent >> 1));
    if x < -87.3 { 0.0 } else { result }
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let near_zero = x * polynomial(x * x, [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0]);
    let far = (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x);
    if x.abs() < 0.3 { near_zero } else { far }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

pub fn softplus(x: f32) -> f32 {
    maximum(x, 0.0) + libm::log1pf(exp(-x.abs()))
}

/// `1 - erf(z)` for `z >= 0`, by the same fit as the shaders'.
#[inline(always)]
fn erfc_positive(z: f32) -> f32 {
    const FIT: [f32; 10] = [
        0.170_872_77,
        -0.822_152_2,
        1.488_515_9,
        -1.135_204,
        0.278_868_07,
        -0.186_288_06,
        0.096_784_18,
        0.374_091_96,
        1.000_023_7,
        -1.265_512_2,
    ];
    let t = 1.0 / (1.0 + 0.5 * z);
    t * exp(polynomial(t, FIT) - z * z)
}

#[inline(always)]
pub fn erf(x: f32) -> f32 {
    let series = polynomial(x * x, [-1.0 / 1320.0, 1.0 / 216.0, -1.0 / 42.0, 0.1, -1.0 / 3.0, 1.0]);
    let far = (1.0 - erfc_positive(x.abs())).copysign(x);
    if x.abs() < 0.5 { FRAC_2_SQRT_PI * x * series } else { far }
}

#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    let tail = 0.5 * erfc_positive(x.abs() * FRAC_1_SQRT_2);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub fn gelu_tanh(x: f32) -> f32 {
    x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
}

#[inline(always)]
pub fn sign(x: f32) -> f32 {
    f32::from(i8::from(x > 0.0) - i8::from(x < 0.0))
}

#[inline(always)]
pub fn maximum(x: f32, y: f32) -> f32 {
    if (x >= y) | x.is_nan() { x } else { y }
}

#[inline(always)]
pub fn minimum(x: f32, y: f32) -> f32 {
    if (x <= y) | x.is_nan() { x } else { y }
}

/// The remainder with the sign of `y`.
pub fn remainder(x: f32, y: f32) -> f32 {
    let rest = x % y;
    if rest != 0.0 && (rest < 0.0) != (y < 0.0) { rest + y } else { rest }
}

pub fn floor_div(x: f32, y: f32) -> f32 {
    let rest = x % y;
    let below = rest != 0.0 && (rest < 0.0) != (y < 0.0);
    if y == 0.0 { x / y } else { ((x - rest) / y).round_ties_even() - f32::from(below) }
}

pub fn int_remainder(x: i32, y: i32) -> i32 {
    let rest = x.checked_rem(y).unwrap_or(0);
    if rest != 0 && (rest < 0) != (y < 0) { rest + y } else { rest }
}

pub fn int_floor_div(x: i32, y: i32) -> i32 {
    if y == 0 { 0 } else { x.wrapping_div(y) - i32::from(x.wrapping_rem(y) != 0 && (x < 0) != (y < 0)) }
}

pub fn int_power(x: i32, y: i32) -> i32 {
    if y < 0 && x.unsigned_abs() != 1 { 0 } else { x.wrapping_pow(y.unsigned_abs()) }
}

/// A keyed permutation of the 32-bit integers: the source of every random number.
#[inline(always)]
pub fn hash(x: i32, key: i32) -> i32 {
    let mut bits = (x as u32).wrapping_add(key as u32);
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x21f0_aaad);
    bits = (bits ^ (bits >> 15)).wrapping_mul(0x735a_2d97);
    (bits ^ (bits >> 15)) as i32
}

/// SplitMix64's step: a bijection that scatters nearby numbers.
pub fn mix(number: u64) -> u64 {
    let mut bits = number.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
