//! What a device holds and has done.

use crate::kernel::Summary;

/// A snapshot from [`Device::counters`](crate::Device::counters). The counts run from the device's opening.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The bytes of the buffers in use.
    pub live_bytes: u64,
    /// The peak of `live_bytes`.
    pub peak_bytes: u64,
    /// The bytes of free buffers kept in the pool for reuse.
    pub pooled_bytes: u64,
    /// The peak of `live_bytes` plus `pooled_bytes`.
    pub peak_held_bytes: u64,
    /// The bytes offloaded to host RAM for this device: streamed weights, and the inputs saved by gradient
    /// checkpointing.
    pub host_bytes: u64,
    /// The peak of `host_bytes`.
    pub peak_host_bytes: u64,
    /// The bytes sent from the host.
    pub uploaded_bytes: u64,
    /// Buffers allocated, not counting reuse.
    pub allocations: u64,
    /// Kernels run.
    pub dispatches: u64,
    /// The floating-point operations of matmuls, convolutions and attention.
    pub flops: u64,
    /// The part of `flops` that ran on tensor cores.
    pub tensor_core_flops: u64,
    /// The bytes that kernels read and wrote, counting each operand once for each dispatch.
    pub moved_bytes: u64,
    /// Command buffers submitted to the GPU.
    pub submits: u64,
    /// Copies from the device to the host. Checking indices that were made on the device takes one, which nothing
    /// waits for.
    pub readbacks: u64,
    /// Shaders compiled.
    pub pipelines_built: u64,
    /// Bind groups made, not counting reuse.
    pub bind_groups_built: u64,
    /// Graphs planned, not counting replays.
    pub plans_built: u64,
}

impl Counters {
    /// `share` is how much of its arithmetic it does.
    pub(crate) fn count(&mut self, kernel: &Summary, share: f64) {
        let done = |flops: u64| (flops as f64 * share) as u64;
        self.dispatches += 1;
        self.flops = self.flops.wrapping_add(done(kernel.flops));
        self.tensor_core_flops = self.tensor_core_flops.wrapping_add(done(kernel.tensor_core_flops()));
        self.moved_bytes = self.moved_bytes.wrapping_add(kernel.bytes);
    }
}
