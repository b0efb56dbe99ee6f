//! All the steps of a linear recurrence of matrices, in one dispatch.

use super::{HandWritten, Launcher, hardware};
use crate::{DType, Result, Tensor};

static RECURRENCE: HandWritten = HandWritten {
    name: "linear recurrence",
    shader: include_str!("../../../shaders/recurrence.wgsl"),
    is_tiled: false,
    on_cpu: None,
};

/// The packs of four columns that a workgroup takes.
const PACKS: usize = 4;

/// See [`Tensor::linear_recurrence`]. The operands are f32, with one batch axis.
pub fn states(initial: &Tensor, transitions: &Tensor, inputs: &Tensor) -> Result<Option<Tensor>> {
    let [batch, steps, height, width] = inputs.dims()?;
    let threads = height.next_multiple_of(32);
    let is_suited = hardware(inputs.device()).is_some_and(|hardware| {
        hardware.policy.cheap_barriers
            && width.is_multiple_of(4)
            && threads <= hardware.can.threads
            && 16 * PACKS * threads <= hardware.can.workgroup_bytes
            && (steps + 1) * (height + 2) <= hardware.can.long_loop_steps
    });
    if !is_suited || inputs.is_empty() {
        return Ok(None);
    }
    let mut launcher = Launcher::new(&RECURRENCE, inputs.device());
    launcher.set("THREADS", threads).set("PACKS", PACKS);
    launcher.word("steps", steps).word("height", height).word("packs", width / 4);
    launcher.read("initial", &initial.whole()?.in_buffer()?, 4);
    launcher.read("transposes", &transitions.transpose(-1, -2)?.whole()?.in_buffer()?, 1);
    launcher.read("inputs", &inputs.whole()?.in_buffer()?, 4);
    launcher.matmul_flops(2.0 * inputs.len() as f64 * height as f64, false);
    launcher.write("states", &[batch, steps + 1, height, width], DType::F32, 4)?;
    Ok(launcher.run(batch * width.div_ceil(4 * PACKS))?.map(|mut written| written.remove(0)))
}
