//! The launch of `shaders/index.wgsl`.

use serde::Serialize;

use super::{Geometry, KernelKind, Packing};
use crate::gpu::hardware::Hardware;
use crate::kernel::{Body, IndexedAxis, Kernel};

/// A scatter divides the table into bands. Each band reads every index, so more would cost more than they gain.
const MAX_BANDS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Indexing {
    scatters: bool,
    threads: usize,
}

pub(super) fn geometry(kernel: &Kernel, axis: IndexedAxis, hardware: &Hardware) -> Geometry {
    let indexing = Indexing { scatters: matches!(kernel.body, Body::Scatter(_)), threads: 64 };
    let idle = if indexing.scatters { hardware.policy.busy_invocations / kernel.rows() } else { 1 };
    let bands = 1 << idle.clamp(1, MAX_BANDS.min(axis.len)).ilog2();
    let sizes = [("table_size", axis.size), ("window_start", axis.first), ("window_len", axis.len), ("bands", bands)];
    Geometry {
        family: KernelKind::Index(indexing),
        ranges: vec![("row", kernel.row_axes()), ("column", kernel.column_axes())],
        packs: vec![Packing::new("row", 1); 3],
        sizes: sizes
            .iter()
            .map(|&(name, size)| (name, size as u32))
            .chain([("table_stride", axis.stride as u32)])
            .collect(),
        groups: (kernel.rows() * bands).div_ceil(indexing.threads),
    }
}
