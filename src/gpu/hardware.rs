//! What the kernels and the launcher need to know about a device.

use wgpu::{CooperativeScalarType, DeviceType, Features};

use super::adapter::is_lavapipe;
use super::tuning::Tuning;
use crate::kernel::FusionLimits;
use crate::{DeviceOptions, Tiling};

/// A binding starts at a multiple of this, which every device's alignment divides.
pub const WINDOW_ALIGNMENT: u64 = 256;

#[derive(Debug)]
pub struct Hardware {
    pub tiling: Tiling,
    /// A product of up to this many multiplications is not worth a tile's shader.
    pub tiny_product: usize,
    /// So is one with fewer results than this.
    pub few_results: usize,
    pub tuning: Tuning,
    pub f16: bool,
    /// Move two elements as one 64-bit word, and divide by multiplying: gains on a software adapter.
    pub paired_loads: bool,
    /// The lanes that a subgroup is sure to have.
    pub subgroup: Option<usize>,
    /// The side of an f16 cooperative matrix with f32 sums, and the most lanes that a subgroup may have.
    pub cooperative: Option<(usize, usize)>,
    /// The most invocations in a workgroup.
    pub threads: usize,
    pub workgroup_bytes: usize,
    pub grid_side: usize,
    pub storage_buffers: usize,
    pub binding_bytes: u64,
    pub buffer_bytes: u64,
    /// About how many invocations keep the whole device busy.
    pub busy_invocations: usize,
    /// The loop steps of one invocation. Mesa 22 stops at 65,535 without a word.
    pub loop_steps: usize,
    /// The most work in one submit, in floating-point operations, to stay well clear of display watchdogs.
    pub submit_cost: f64,
}

impl Hardware {
    pub fn new(device: &wgpu::Device, matrices: &[wgpu::CooperativeMatrixProperties], options: &DeviceOptions) -> Self {
        let (info, limits, constrained) = (device.adapter_info(), device.limits(), options.is_constrained());
        let has = |feature: Features| device.features().contains(feature) && !constrained;
        // Register tiles are made for lavapipe. SwiftShader takes minutes to compile one.
        let lavapipe = is_lavapipe(&info);
        let tiling = options.tiling.unwrap_or(if lavapipe { Tiling::Register } else { Tiling::Workgroup });
        let usable = |matrix: &&wgpu::CooperativeMatrixProperties| {
            (matrix.ab_type, matrix.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
                && matches!((matrix.m_size, matrix.n_size, matrix.k_size), (8, 8, 8) | (16, 16, 16))
        };
        let fragment = matrices.iter().filter(usable).map(|matrix| matrix.m_size as usize).max();
        let threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x).min(256) as usize;
        let workgroup_bytes = limits.max_compute_workgroup_storage_size as usize;
        let roomy = workgroup_bytes >= 24 << 10 && 4 * info.subgroup_max_size as usize <= threads;
        let cooperates =
            has(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SUBGROUP | Features::SHADER_F16) && roomy;
        Self {
            tiling,
            tiny_product: match options.tiling {
                Some(_) => 0,
                // Other software adapters take seconds to compile a tile.
                None if info.device_type == DeviceType::Cpu && !lavapipe => 1 << 21,
                None => 4096,
            },
            few_results: if options.tiling.is_some() { 0 } else { 32 },
            tuning: Tuning::load(
                &format!("{} {} {} {}", info.name, info.backend, info.driver, info.driver_info),
                options,
            ),
            f16: has(Features::SHADER_F16),
            paired_loads: has(Features::SHADER_INT64) && tiling == Tiling::Register,
            // Browsers need a directive for subgroups that naga refuses.
            subgroup: (has(Features::SUBGROUP) && info.backend != wgpu::Backend::BrowserWebGpu)
                .then_some(info.subgroup_min_size as usize),
            cooperative: fragment.filter(|_| cooperates).map(|side| (side, info.subgroup_max_size as usize)),
            threads: 1 << threads.max(1).ilog2(),
            workgroup_bytes,
            grid_side: limits.max_compute_workgroups_per_dimension as usize,
            storage_buffers: limits.max_storage_buffers_per_shader_stage.min(16) as usize,
            binding_bytes: limits.max_storage_buffer_binding_size.min(1 << 31) / WINDOW_ALIGNMENT * WINDOW_ALIGNMENT,
            buffer_bytes: limits.max_buffer_size / WINDOW_ALIGNMENT * WINDOW_ALIGNMENT,
            busy_invocations: match (tiling, info.device_type) {
                // Two workgroups for each core.
                (Tiling::Register, _) => 16 * std::thread::available_parallelism().map_or(4, usize::from),
                (_, DeviceType::DiscreteGpu) => 1 << 15,
                _ => 1 << 13,
            },
            loop_steps: if constrained { 256 } else { 16_384 },
            submit_cost: match info.device_type {
                _ if constrained => 2e8,
                DeviceType::DiscreteGpu => 1.5e11,
                _ => 1e10,
            },
        }
    }

    /// The bytes that an operand may span and still fit one binding, wherever it starts.
    pub fn window_bytes(&self) -> u64 {
        self.binding_bytes - 2 * WINDOW_ALIGNMENT
    }

    pub fn fusion_limits(&self) -> FusionLimits {
        FusionLimits {
            buffers: self.storage_buffers,
            ops: 48,
            tiny_ops: 160,
            epilogue_ops: 24,
            row_len: 4 * self.loop_steps,
            row_span: self.window_bytes() as i64 / 8,
        }
    }
}
