//! Rolling back many running statistics at once, after a step whose gradients overflowed.

use super::{NAMES, contiguous, per_launch, serves};
use crate::gpu::Hardware;
use crate::tensor::fast::{HandWritten, Launcher};
use crate::{Result, Tensor};

static RESTORE: HandWritten = HandWritten {
    name: "restore",
    shader: include_str!("../../../../shaders/update_restore.wgsl"),
    is_tiled: false,
    on_cpu: None,
};

/// For each pair of an earlier and a present value: the earlier if `overflowed` is true, and else the present.
pub fn restore_if(overflowed: &Tensor, pairs: &[[Tensor; 2]]) -> Result<Option<Vec<Tensor>>> {
    let Some(Hardware { can, .. }) = pairs.first().and_then(|[first, _]| serves(first)) else { return Ok(None) };
    let Some(per_launch) = per_launch(pairs.len(), can.storage_buffers.saturating_sub(1) / 2) else { return Ok(None) };
    let mut values = Vec::with_capacity(pairs.len());
    for pairs in pairs.chunks(per_launch) {
        let mut launcher = Launcher::new(&RESTORE, overflowed.device());
        launcher.set("THREADS", can.threads).set("TENSORS", pairs.len());
        launcher.read("overflowed", &overflowed.in_buffer()?, 1);
        for ([earlier, present], names) in pairs.iter().zip(&*NAMES) {
            launcher.word(&*names.len, present.len()).read(&*names.copy, &contiguous(earlier)?, 1);
            launcher.overwrite(&*names.value, present, 1)?;
        }
        let longest = pairs.iter().map(|[earlier, _]| earlier.len()).max().unwrap_or(0);
        let Some(outputs) = launcher.run(longest.div_ceil(can.threads))? else { return Ok(None) };
        values.extend(outputs);
    }
    Ok(Some(values))
}
