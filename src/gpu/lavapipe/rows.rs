//! How fused kernels share out rows: wide packs, workgroups of one vector, and several rows for each invocation.

use crate::gpu::Hardware;
use crate::gpu::policy::LANES;
use crate::kernel::Kernel;

/// A second stage of a reduction gains a core or two, which pays only for a row of this many loop iterations.
pub const LEAST_STEPS: usize = 1024;

pub fn widest_pack(kernel: &Kernel) -> usize {
    /// From here on, reductions gain from packs that take several loads.
    const LARGE: usize = 1 << 19;
    if kernel.columns() > 1 && kernel.rows().saturating_mul(kernel.columns()) >= LARGE { 32 } else { 8 }
}

/// The invocations that share a row.
pub fn team(kernel: &Kernel, across: bool, hardware: &Hardware) -> usize {
    if across && hardware.subgroup().is_some() && kernel.rows() < 64 { LANES } else { 1 }
}

/// How many packs of rows an invocation loops over. With one each there would be `groups` workgroups, each handling
/// `elements` elements in `loop_steps` loop iterations.
pub fn iterations(groups: usize, elements: usize, loop_steps: usize, hardware: &Hardware) -> usize {
    /// What a workgroup should handle, to be worth starting.
    const GROUP_ELEMENTS: usize = 4096;
    let spare = groups * LANES / hardware.policy.busy_invocations;
    (GROUP_ELEMENTS / elements).min(spare).min(hardware.can.loop_steps / loop_steps).max(1)
}
