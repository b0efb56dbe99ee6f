//! Gradient rules of composed ops, which store less and run faster than the rules of their parts would.
//!
//! What the forward pass saved is not on the tape. So while a gradient is itself being recorded, for a second
//! derivative, these rules recompute it from their inputs.

use crate::kernel::Reduction::Sum;
use crate::tensor::tape::{Context, is_tracking};
use crate::{ConvOptions, DType, Result, Tensor};

pub fn softmax(context: &Context, axis: usize) -> Result<Tensor> {
    let dy = context.dy.cast(DType::F32)?;
    let y = context.result()?.cast(DType::F32)?;
    &y * (&dy - (&dy * &y)?.reduce(Sum, &[axis]))
}

pub fn log_softmax(context: &Context, axis: usize) -> Result<Tensor> {
    let dy = context.dy.cast(DType::F32)?;
    let y = context.result()?.cast(DType::F32)?;
    &dy - (y.exp()? * dy.reduce(Sum, &[axis]))
}

/// For stride 1, where the input's gradient is itself a convolution.
pub fn conv(context: &Context, index: usize, options: ConvOptions) -> Result<Tensor> {
    let filters = context.input(1)?;
    let groups = options.groups;
    let [out, channels, height, width] = filters.dims()?;
    let [batch, _, down, across] = context.dy.dims()?;
    if index == 1 {
        let padded =
            if is_tracking() { context.input(0)?.pad(&options.padding, 0.0)? } else { context.record.kept[0].clone() };
        let dy = context.dy.reshaped(&[batch, groups, out / groups, down, across, 1, 1, 1])?;
        let windows = padded.grouped_windows([height, width], options)?;
        let order = [0, 1, 2, 3, 4, 5, 6, 7];
        return dy.contract_in_order(&windows, &[0, 3, 4], &order, context.dtype(1))?.reshaped(filters.shape());
    }
    if context.shape(0).contains(&0) {
        return Tensor::zeros(context.shape(0), context.dy.device());
    }
    let mut dy = context.dy.clone();
    let mut padding = options.padding;
    for axis in [0, 1] {
        // Padding wider than the filter made outputs that saw no input.
        let margin = options.reach([height, width], axis) - 1;
        let [before, after] = options.padding[axis].map(|pad| pad.saturating_sub(margin));
        dy = dy.narrow(axis + 2, before, dy.shape()[axis + 2] - before - after);
        padding[axis] = options.padding[axis].map(|pad| margin.saturating_sub(pad));
    }
    let transposed =
        filters.reshaped(&[groups, out / groups, channels, height, width])?.transpose(1, 2)?.flip([3, 4])?;
    let transposed = transposed.copy()?.reshaped(&[groups * channels, out / groups, height, width])?;
    dy.conv2d(&transposed, options.uneven_padding(padding))
}
