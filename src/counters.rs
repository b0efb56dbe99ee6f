//! What a device holds and has done.

/// A snapshot from [`Device::counters`](crate::Device::counters). The counts run from the device's opening.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The bytes of the buffers in use.
    pub live_bytes: u64,
    /// The most that `live_bytes` has been.
    pub peak_bytes: u64,
    /// The bytes of the free buffers that wait to be reused.
    pub pooled_bytes: u64,
    /// Buffers made, not counting reuse.
    pub allocations: u64,
    /// Kernels run.
    pub dispatches: u64,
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
