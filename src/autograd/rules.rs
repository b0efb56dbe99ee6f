//! The gradient rules: one arm for each primitive, in ordinary tensor ops.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::context::{Context, Contribution, Contributions};
use super::{extend, fused_rules};
use crate::kernel::math::{GELU_CUBIC, GELU_LINEAR};
use crate::kernel::{Binary, Reduction, Unary};
use crate::layout::{Shape, broadcast_axes, broadcast_shapes, inverse};
use crate::tensor::tape::Rule;
use crate::{Error, Result, Tensor};

pub fn apply(context: &Context) -> Result<Contributions> {
    let dy = context.dy;
    let input = |place| context.input(place);
    let only = |contribution| Ok(Contributions::from_iter([Some(contribution)]));
    match &context.record.rule {
        Rule::Unary(op) => context.each(|_| unary(*op, context)),
        Rule::Binary(op) => context.each(|place| binary(*op, place, context)),
        Rule::Select => {
            context.each(|place| if place == 1 { input(0)?.where_cond(dy, 0) } else { input(0)?.where_cond(0, dy) })
        }
        Rule::Identity => context.each(|_| Ok(dy.clone())),
        Rule::Transfer => {
            context.each(|_| dy.to_device(context.record.inputs[0].step.as_ref().map_or(dy.device(), |x| &x.device)))
        }
        Rule::Reduce(Reduction::Sum, _) => context.each(|_| dy.broadcast_to(context.shape(0))),
        // Every tied element gets all of dy.
        Rule::Reduce(Reduction::Max | Reduction::Min, _) => context.each(|_| dy * input(0)?.eq(context.result())),
        Rule::Reduce(Reduction::Product, axes) => context.each(|_| dy * product_of_others(&input(0)?, axes)),
        Rule::SharedExtreme(axes) => context.each(|_| {
            let ties = input(0)?.eq(context.result())?.cast(dy.dtype())?;
            (dy / ties.reduce(Reduction::Sum, axes)) * ties
        }),
        Rule::Contract => context.each(|place| contraction(&input(place)?, &input(1 - place)?, dy)),
        Rule::Reshape => context.each(|_| dy.reshaped(context.shape(0))),
        Rule::Permute(axes) => context.each(|_| Ok(dy.permuted(&inverse(axes)))),
        Rule::Region(region) => only(Contribution::Part(region.clone(), dy.clone())),
        Rule::Update { region, add } => context.each(|place| match (place, add) {
            (0, true) => Ok(dy.clone()),
            (0, false) => {
                dy.update(region.clone(), &Tensor::constant(0.0, dy.dtype(), &region.shape, dy.device()), false)
            }
            _ => dy.region(region),
        }),
        Rule::Concat { axis, sizes } => {
            let parts = dy.split(*axis as isize, sizes)?;
            context.each(|place| Ok(parts[place].clone()))
        }
        Rule::Gather(axis) => context.each(|_| {
            Tensor::constant(0.0, dy.dtype(), context.shape(0), dy.device()).scatter_add(&input(1)?, dy, *axis)
        }),
        Rule::Scatter(axis) => {
            context.each(|place| if place == 0 { Ok(dy.clone()) } else { dy.gather(&input(1)?, *axis) })
        }
        Rule::Softmax(axis) => context.each(|_| fused_rules::softmax(context, *axis)),
        Rule::LogSoftmax(axis) => context.each(|_| fused_rules::log_softmax(context, *axis)),
        Rule::Normalise { axes, epsilon } => context.each(|_| fused_rules::normalise(context, axes, *epsilon)),
        Rule::CrossEntropy { ignored } => context.each(|_| fused_rules::cross_entropy(context, *ignored)),
        Rule::Conv(options) => context.each(|place| fused_rules::conv(context, place, *options)),
        Rule::FirstMax(axes) => context.each(|_| fused_rules::first_max(context, axes)),
        Rule::Attention { causal } => fused_rules::attention(context, *causal),
        Rule::Undefined => Err(Error::invalid("", "a WgslOp has no gradient; give it one with custom_gradient")),
        Rule::Closure(rule) => context.each(|place| rule(place, dy)),
        Rule::Custom(rule) => extend::custom_rule(context, &**rule),
        Rule::Recompute(forward) => extend::recompute_rule(context, &**forward),
    }
}

fn unary(op: Unary, context: &Context) -> Result<Tensor> {
    let (dy, x, y) = (context.dy, || context.input(0), || context.result());
    match op {
        Unary::Neg => -dy,
        Unary::Abs => dy * x()?.sign(),
        Unary::Relu => y()?.le(0)?.where_cond(0, dy),
        Unary::Exp => dy * y(),
        Unary::Expm1 => dy * x()?.exp(),
        Unary::Log => dy / x(),
        Unary::Log1p => dy / (x()? + 1),
        Unary::Sqrt => dy / (y()? * 2),
        Unary::Rsqrt => dy * (y()?.square()? * (y()? * -0.5)),
        Unary::Sin => dy * x()?.cos(),
        Unary::Cos => -dy * x()?.sin()?,
        Unary::Tanh => dy * (1 - y()?.square()?),
        Unary::Sigmoid => dy * (x()?.sigmoid()? * x()?.neg()?.sigmoid()),
        Unary::Softplus => dy * x()?.sigmoid(),
        Unary::Silu => dy * gated_slope(&x()?, &x()?),
        Unary::Erf => dy * (x()?.square()?.neg()?.exp()? * FRAC_2_SQRT_PI),
        Unary::Gelu => {
            let scaled = (x()? * FRAC_1_SQRT_2)?;
            let density = (scaled.square()?.neg()?.exp()? * FRAC_2_SQRT_PI)?;
            dy * (scaled.erf()?.add(1)?.add(scaled * density)? * 0.5)
        }
        Unary::GeluTanh => {
            // Past this the slope is 0 or 1 exactly, and the cube could overflow.
            let x = x()?.clamp(-20, 20)?;
            let cubic = (x.square()? * GELU_CUBIC)?;
            let (gate, stretch) = (&x * (&cubic + GELU_LINEAR), &x * cubic.mul(3)?.add(GELU_LINEAR));
            dy * gated_slope(&gate?, &stretch?)
        }
        // Steps and tests, which are flat wherever they have a slope.
        Unary::Sign | Unary::Floor | Unary::Ceil | Unary::Round | Unary::IsNan | Unary::IsInf => Ok(dy.zeros_like()),
    }
}

/// The slope of `x * sigmoid(gate)`, where `stretch` is `x` times the slope of `gate`.
fn gated_slope(gate: &Tensor, stretch: &Tensor) -> Result<Tensor> {
    let open = gate.sigmoid()?;
    &open * (stretch * (1 - &open))?.add(1)
}

fn binary(op: Binary, place: usize, context: &Context) -> Result<Tensor> {
    let (dy, a, b, y) = (context.dy, || context.input(0), || context.input(1), || context.result());
    let to_first =
        |first_wins: Tensor| if place == 0 { first_wins.where_cond(dy, 0) } else { first_wins.where_cond(0, dy) };
    match (op, place) {
        (Binary::Add, _) | (Binary::Sub | Binary::Rem, 0) => Ok(dy.clone()),
        (Binary::Sub, _) => -dy,
        (Binary::Mul, 0) => dy * b(),
        (Binary::Mul, _) => dy * a(),
        (Binary::Div, 0) => dy / b(),
        (Binary::Div, _) => -dy * (y()? / b())?,
        (Binary::Rem, _) => -dy * a()?.floor_div(b())?,
        // The selections keep 0 * infinity out of x⁰ and 0ʸ.
        (Binary::Pow, 0) => dy * (b()? * a()?.pow(b()?.eq(0)?.where_cond(1, b()? - 1))),
        (Binary::Pow, _) => dy * (y()? * a()?.eq(0)?.logical_and(b()?.ge(0))?.where_cond(1, a())?.log()),
        (Binary::Maximum, _) => to_first(a()?.ge(b())?.logical_or(a()?.is_nan())?),
        (Binary::Minimum, _) => to_first(a()?.le(b())?.logical_or(a()?.is_nan())?),
        // Steps, tests and bit patterns.
        (Binary::FloorDiv | Binary::Eq | Binary::Ne | Binary::Lt | Binary::Le | Binary::Hash | Binary::BitAnd, _) => {
            Ok(dy.zeros_like())
        }
    }
}

/// The gradient of one operand of a contraction: `dy` with the other, summed over the axes that this one lacks.
/// Broadcast batches join the inner size, and the result is laid out as the operand is, so nothing is transposed.
fn contraction(operand: &Tensor, other: &Tensor, dy: &Tensor) -> Result<Tensor> {
    let domain = broadcast_shapes(operand.shape(), other.shape()).unwrap_or_default();
    let aligned: Shape =
        std::iter::repeat_n(1, domain.len() - operand.rank()).chain(operand.shape().iter().copied()).collect();
    let layout = operand.layout().broadcast(&aligned);

    let order = if layout.overlapping_axis().is_none() { layout.axes_by_stride() } else { (0..domain.len()).collect() };
    let gradient = dy.contract_in_order(other, &broadcast_axes(&aligned, &domain), &order)?;
    gradient.broadcast_to(aligned)?.reshaped(operand.shape())
}

/// For each element, the product of the others along `axes`. Halving needs no division, so zeros are no trouble.
fn product_of_others(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let Some((&axis, rest)) = axes.split_first() else { return Ok(x.ones_like()) };
    let size = x.shape()[axis];
    if size <= 1 {
        return product_of_others(x, rest);
    }
    let mut pads = vec![[0, 0]; x.rank() - axis];
    pads[0][1] = size % 2;
    let [first, second] = x.pad(&pads, 1.0)?.chunk(axis as isize)?;
    let outside = product_of_others(&(&first * &second)?, axes)?;
    Ok(Tensor::concat(&[(&outside * second)?, (&outside * first)?], axis as isize)?.narrow(axis, 0, size))
}
