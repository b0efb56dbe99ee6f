//! The gradient rules of elementwise ops. At the edge of a domain, each gives what PyTorch's does.
//!
//! A rule of several ops works in f32, so that a gradient that fits f16 does not overflow on the way.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::kernel::math::{GELU_CUBIC, GELU_LINEAR};
use crate::kernel::{Binary, Unary};
use crate::tensor::tape::Context;
use crate::{DType, Result, Tensor};

pub fn unary(op: Unary, context: &Context) -> Result<Tensor> {
    let dy = context.dy;
    let x = || context.input(0)?.cast(DType::F32);
    let y = || context.result()?.cast(DType::F32);
    match op {
        Unary::Neg => -dy,
        Unary::Abs => dy * context.input(0)?.gt(0)?.sub(context.input(0)?.lt(0))?,
        Unary::Relu => context.result()?.le(0)?.where_cond(0, dy),
        Unary::Exp => dy * context.result(),
        Unary::Expm1 => dy * x()?.exp(),
        Unary::Log => dy / context.input(0),
        Unary::Log1p => dy / (x()? + 1),
        Unary::Sqrt => dy / (y()? * 2),
        Unary::Rsqrt => dy * (y()?.square()? * (y()? * -0.5)),
        Unary::Sin => dy * x()?.cos(),
        Unary::Cos => dy * x()?.sin()?.neg(),
        Unary::Tanh => dy * (1 - y()?.square()?),
        Unary::Sigmoid => dy * (x()?.sigmoid()? * x()?.neg()?.sigmoid()),
        Unary::Softplus => dy * x()?.sigmoid(),
        Unary::Silu => dy * gated_derivative(&x()?, &x()?),
        Unary::Erf => dy * (x()?.square()?.neg()?.exp()? * FRAC_2_SQRT_PI),
        Unary::Gelu => {
            let scaled = (x()? * FRAC_1_SQRT_2)?;
            let density = (scaled.square()?.neg()?.exp()? * FRAC_2_SQRT_PI)?;
            dy * (scaled.erf()?.add(1)?.add(scaled * density)? * 0.5)
        }
        Unary::GeluTanh => {
            // Past this the derivative is 0 or 1 exactly, and the cube could overflow.
            let x = x()?.clamp(-20, 20)?;
            let cubic = (x.square()? * GELU_CUBIC)?;
            let gate = &x * (&cubic + GELU_LINEAR);
            let x_dgate = &x * cubic.mul(3)?.add(GELU_LINEAR);
            dy * gated_derivative(&gate?, &x_dgate?)
        }
        // Step functions and predicates, whose derivative is 0 wherever it exists.
        Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round => Ok(dy.zeros_like()),
        Unary::IsNan | Unary::IsInf | Unary::IsFinite => Ok(dy.zeros_like()),
    }
}

/// The derivative of `x * sigmoid(gate)`, where `x_dgate` is `x` times the derivative of `gate`.
fn gated_derivative(gate: &Tensor, x_dgate: &Tensor) -> Result<Tensor> {
    let sigmoid_gate = gate.sigmoid()?;
    &sigmoid_gate * (x_dgate * (1 - &sigmoid_gate))?.add(1)
}

pub fn binary(op: Binary, index: usize, context: &Context) -> Result<Tensor> {
    let wide = |index| context.input(index)?.cast(DType::F32);
    let dy = context.dy;
    let a = || wide(0);
    let b = || wide(1);
    // Terms that are still to be summed over a broadcast may be too large for f16.
    let other = || if context.shape(index) == dy.shape() { context.input(1 - index) } else { wide(1 - index) };
    // An f16 result may have overflowed or underflowed, so it is recomputed.
    let y = || if dy.dtype() == DType::F32 { context.result() } else { a()?.binary(op, &b()?) };
    match (op, index) {
        (Binary::Add, _) | (Binary::Sub | Binary::Rem, 0) => Ok(dy.clone()),
        (Binary::Sub, _) => -dy,
        (Binary::Mul, _) => dy * other(),
        (Binary::Div, 0) => dy / other(),
        (Binary::Div, _) => -dy * (y()? / b())?,
        (Binary::Rem, _) => -dy * a()?.floor_div(b())?,
        // The selections keep 0 * infinity out of x⁰ and 0ʸ.
        (Binary::Pow, 0) => dy * (b()? * b()?.eq(0)?.where_cond(1, a())?.pow(b()? - 1)),
        (Binary::Pow, _) => dy * (y()? * a()?.eq(0)?.logical_and(b()?.ge(0))?.where_cond(1, a())?.log()),
        // The gradient goes to the chosen operand: to the first on a tie, and to both if either is NaN.
        (Binary::Maximum, 0) => a()?.lt(b())?.where_cond(0, dy),
        (Binary::Maximum, _) => a()?.ge(b())?.where_cond(0, dy),
        (Binary::Minimum, 0) => a()?.gt(b())?.where_cond(0, dy),
        (Binary::Minimum, _) => a()?.le(b())?.where_cond(0, dy),
        // Step functions, comparisons and bit operations.
        (Binary::FloorDiv | Binary::Eq | Binary::Ne | Binary::Lt | Binary::Le | Binary::Hash | Binary::BitAnd, _) => {
            Ok(dy.zeros_like())
        }
    }
}

/// Where the value is NaN, nothing gets a gradient.
pub fn clamp(index: usize, context: &Context) -> Result<Tensor> {
    let x = context.input(0)?;
    let min = context.input(1)?;
    let max = context.input(2)?;
    let chosen = match index {
        0 => x.ge(&min)?.logical_and(x.le(&max))?,
        1 => x.lt(&min)?.logical_and(min.le(&max))?,
        _ => x.gt(&max)?.logical_or(max.lt(&min))?,
    };
    chosen.where_cond(context.dy, 0)
}
