//! The sum of the squares of many gradients.

use super::{NAMES, contiguous, per_launch, serves};
use crate::gpu::Hardware;
use crate::tensor::fast::{HandWritten, Launcher};
use crate::{DType, Result, Tensor};

static SQUARES: HandWritten = HandWritten {
    name: "sums of squares",
    shader: include_str!("../../../../shaders/update_squares.wgsl"),
    is_tiled: false,
    on_cpu: None,
};

/// The elements that an invocation sums.
const PER_INVOCATION: usize = 64;

/// A vector whose sum is that of the squares of `gradients` times `factor`. The kernel must [serve](serves) each,
/// and they must have one dtype.
pub fn sums_of_squares(gradients: &[&Tensor], factor: Option<&Tensor>) -> Result<Option<Tensor>> {
    let Some(Hardware { can, .. }) = gradients.first().and_then(|first| serves(first)) else { return Ok(None) };
    let Some(per_launch) = per_launch(gradients.len(), can.storage_buffers.saturating_sub(2)) else { return Ok(None) };
    let groups_for = |len: usize| len.div_ceil(can.threads * PER_INVOCATION);
    let device = gradients[0].device();
    let factor = factor.map(Tensor::in_buffer).transpose()?;
    let count = gradients.iter().map(|gradient| groups_for(gradient.len())).sum();
    let mut totals = Tensor::constant(0.0, DType::F32, &[count], device);
    let mut first_total = 0;
    for gradients in gradients.chunks(per_launch) {
        let mut launcher = Launcher::new(&SQUARES, device);
        launcher.set("THREADS", can.threads).set("PER_INVOCATION", PER_INVOCATION);
        launcher.set("TENSORS", per_launch).set("FACTORED", factor.is_some());
        launcher.word("first_total", first_total).overwrite("totals", &totals, 1)?;
        if let Some(factor) = &factor {
            launcher.read("factor", factor, 1);
        }
        // The order of the elements does not matter, so they are read in memory order.
        let flat = |gradient: &&Tensor| contiguous(&gradient.detach().permuted(&gradient.layout().axes_by_stride()));
        let gradients = gradients.iter().map(flat).collect::<Result<Vec<_>>>()?;
        let mut groups = 0;
        // A short last launch binds its first gradient again with no elements, so that it has the same shader.
        for (index, names) in NAMES[..per_launch].iter().enumerate() {
            let (gradient, len) = gradients.get(index).map_or((&gradients[0], 0), |x| (x, x.len()));
            groups += groups_for(len);
            launcher.word(&*names.end, groups).word(&*names.len, len).read(&*names.gradient, gradient, 1);
        }
        let Some(mut outputs) = launcher.run(groups)? else { return Ok(None) };
        totals = outputs.remove(0);
        first_total += groups;
    }
    Ok(Some(totals))
}
