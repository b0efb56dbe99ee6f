//! The gradient rules: one arm for each primitive, in ordinary tensor ops.

use super::{elementwise, fused_rules};
use crate::kernel::Reduction;
use crate::layout::{Layout, Shape, broadcast_axes, broadcast_shapes, inverse};
use crate::tensor::tape::{Context, Contribution, Contributions, Rule};
use crate::{DType, Error, Result, Tensor};

pub fn apply(context: &Context) -> Result<Contributions> {
    let dy = context.dy;
    let input = |index| context.input(index);
    let only = |contribution| Ok(Contributions::from_iter([Some(contribution)]));
    match &context.record.rule {
        Rule::Unary(op) => context.each(|_| elementwise::unary(*op, context)),
        Rule::Binary(op) => context.each(|index| elementwise::binary(*op, index, context)),
        Rule::Clamp => context.each(|index| elementwise::clamp(index, context)),
        Rule::Select => {
            context.each(|index| if index == 1 { input(0)?.where_cond(dy, 0) } else { input(0)?.where_cond(0, dy) })
        }
        Rule::Identity | Rule::Stage => context.each(|_| Ok(dy.clone())),
        Rule::Transfer => {
            context.each(|_| dy.to_device(context.record.inputs[0].step.as_ref().map_or(dy.device(), |x| &x.device)))
        }
        Rule::Reduce(Reduction::Sum, _) => context.each(|_| dy.broadcast_to(context.shape(0))),
        // Every tied element gets all of dy. A NaN equals nothing, so it gets none.
        Rule::Reduce(Reduction::Max | Reduction::Min, _) => context.each(|_| dy * input(0)?.eq(context.result())),
        Rule::Reduce(Reduction::Product, axes) => context.each(|_| dy * input(0)?.product_of_others(axes)),
        Rule::SharedExtreme(axes) => context.each(|_| {
            let ties = input(0)?.eq(context.result())?.cast(DType::F32)?;
            (dy / ties.reduce(Reduction::Sum, axes)) * ties
        }),
        Rule::Contract => {
            context.each(|index| contraction(&input(index)?, &input(1 - index)?, dy, context.dtype(index)))
        }
        Rule::Reshape => context.each(|_| dy.reshaped(context.shape(0))),
        Rule::Permute(axes) => context.each(|_| Ok(dy.permuted(&inverse(axes)))),
        Rule::Region(region) => only(Contribution::Part(region.clone(), dy.clone())),
        Rule::Update { region, add } => update(context, region, *add),
        Rule::Concat { axis, sizes } => {
            let parts = dy.split(*axis as isize, sizes)?;
            context.each(|index| Ok(parts[index].clone()))
        }
        Rule::Gather(axis) => only(Contribution::Scattered { values: dy.clone(), indices: input(1)?, axis: *axis }),
        Rule::Scatter(axis) => {
            context.each(|index| if index == 0 { Ok(dy.clone()) } else { dy.gather(&input(1)?, *axis) })
        }
        Rule::Softmax(axis) => context.each(|_| fused_rules::softmax(context, *axis)),
        Rule::LogSoftmax(axis) => context.each(|_| fused_rules::log_softmax(context, *axis)),
        Rule::Conv(options) => context.each(|index| fused_rules::conv(context, index, *options)),
        Rule::Undefined => Err(Error::invalid("", "a WgslOp has no gradient; give it one with custom_gradient")),
        Rule::Own(_, rule) => rule(context),
    }
}

fn update(context: &Context, region: &Layout, add: bool) -> Result<Contributions> {
    let dy = context.dy;
    if !context.wanted[0] {
        return context.each(|_| dy.region(region));
    }
    // The region is read out first, so that a loop of updates goes on writing over one gradient.
    let dy = if dy.layout().is_contiguous() { dy.clone() } else { dy.stored_copy()? };
    let values = if context.wanted[1] { Some(dy.region(region)?.stored_copy()?) } else { None };
    let zeros = Tensor::constant(0.0, dy.dtype(), &region.shape, dy.device());
    let base = if add { dy } else { dy.write_region(region.clone(), &zeros)? };
    Ok([Some(base), values].into_iter().map(|gradient| gradient.map(Contribution::Whole)).collect())
}

/// The gradient of one operand of a contraction: `dy` times the other, summed over the axes that this one lacks.
/// Broadcast batches join the inner size, and the result is laid out as the operand is, so nothing is transposed.
fn contraction(operand: &Tensor, other: &Tensor, dy: &Tensor, dtype: DType) -> Result<Tensor> {
    let domain = broadcast_shapes(operand.shape(), other.shape()).unwrap_or_default();
    let aligned: Shape =
        std::iter::repeat_n(1, domain.len() - operand.rank()).chain(operand.shape().iter().copied()).collect();
    let layout = operand.layout().broadcast(&aligned);

    let order = if layout.overlapping_axis().is_none() { layout.axes_by_stride() } else { (0..domain.len()).collect() };
    let gradient = dy.contract_in_order(other, &broadcast_axes(&aligned, &domain), &order, dtype)?;
    gradient.broadcast_to(aligned)?.reshaped(operand.shape())
}
