//! A device that plans, builds shaders, binds and submits as a GPU of some class would, and computes nothing.

use wgpu::Features;

use super::capabilities::Capabilities;
use crate::{Error, Result};

/// The size of every tensor's buffer, since wgpu's no-op backend takes host memory for each.
pub const STAND_IN_BYTES: u64 = 256;

pub async fn open(can: &Capabilities) -> Result<(wgpu::Device, wgpu::Queue)> {
    let optional = [
        (can.f16, Features::SHADER_F16),
        (can.int64, Features::SHADER_INT64),
        (can.lanes.is_some(), Features::SUBGROUP),
        (can.fragment.is_some(), Features::EXPERIMENTAL_COOPERATIVE_MATRIX),
    ];
    let mut features = Features::empty();
    for (has, feature) in optional {
        features.set(feature, has);
    }
    let limits = wgpu::Limits {
        max_buffer_size: can.buffer_bytes,
        max_storage_buffer_binding_size: can.binding_bytes,
        max_storage_buffers_per_shader_stage: can.storage_buffers as u32,
        max_buffers_and_acceleration_structures_per_shader_stage: can.storage_buffers as u32 + 1,
        max_compute_workgroup_storage_size: can.workgroup_bytes as u32,
        ..wgpu::Limits::default()
    };
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = wgpu::Backends::NOOP;
    descriptor.flags = wgpu::InstanceFlags::empty();
    descriptor.backend_options.noop =
        wgpu::NoopBackendOptions { limits: Some(limits.clone()), ..wgpu::NoopBackendOptions::enabled() };
    let refused = |error: String| Error::NoAdapter { message: format!("a dry run could not start: {error}") };
    let adapter = wgpu::Instance::new(descriptor).request_adapter(&Default::default()).await;
    let wanted = wgpu::DeviceDescriptor {
        required_features: features,
        required_limits: limits,
        // SAFETY: nothing runs.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        ..Default::default()
    };
    let adapter = adapter.map_err(|error| refused(error.to_string()))?;
    adapter.request_device(&wanted).await.map_err(|error| refused(error.to_string()))
}
