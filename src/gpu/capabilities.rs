//! What a GPU can do. What is fast on it is in [`policy`](super::policy).

use std::ops::RangeInclusive;

use wgpu::{Backend, CooperativeScalarType, Features};

use super::directx::Compiler;
use crate::AdapterClass;

/// A binding starts at a multiple of this, which every device's alignment divides.
pub const WINDOW_ALIGNMENT: u64 = 256;

#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// Shaders may use the `f16` type. Without it, halves are packed in 32-bit words.
    pub f16: bool,
    pub int64: bool,
    /// `None` if shaders cannot use subgroups.
    pub lanes: Option<SubgroupLanes>,
    /// The side of an f16 cooperative matrix with f32 accumulators.
    pub fragment: Option<usize>,
    /// A cooperative matrix is loaded only from an array of scalars, as on Metal.
    pub scalar_fragments: bool,
    /// Work that fails is not reported, as on Metal.
    pub silent_failures: bool,
    /// A barrier must be in control flow that the compiler can prove uniform, as in a browser and with FXC.
    pub checks_uniformity: bool,
    /// Its compiler can unroll long loops quickly. lavapipe's would take minutes.
    pub unrolls: bool,
    /// Its compiler takes seconds over a large shader, at every start, as FXC does.
    pub slow_compiler: bool,
    /// The most invocations in a workgroup: a power of two, and at most 256.
    pub threads: usize,
    pub workgroup_bytes: usize,
    pub grid_side: usize,
    pub storage_buffers: usize,
    pub binding_bytes: u64,
    pub buffer_bytes: u64,
    /// The most loop iterations of one invocation. Mesa 22's lavapipe silently stops at 65,535.
    pub loop_steps: usize,
    /// The same for a kernel that cannot be split, and whose composed form is far slower. On a card, only the watchdog bounds it.
    pub long_loop_steps: usize,
    /// The most bind groups to cache. lavapipe takes a memory mapping for each, and crashes when the process runs out of them.
    pub bind_groups: usize,
}

/// The range of sizes that a subgroup may have.
#[derive(Clone, Copy, Debug)]
pub struct SubgroupLanes {
    pub min: usize,
    pub max: usize,
}

const PLAIN: Capabilities = Capabilities {
    f16: true,
    int64: false,
    lanes: None,
    fragment: None,
    scalar_fragments: false,
    silent_failures: false,
    checks_uniformity: false,
    unrolls: true,
    slow_compiler: false,
    threads: 256,
    workgroup_bytes: 32 << 10,
    grid_side: 65_535,
    storage_buffers: 64,
    binding_bytes: (1 << 31) - WINDOW_ALIGNMENT,
    // wgpu's limit on DirectX 12, and on Mesa's drivers for every vendor.
    buffer_bytes: (1 << 31) - WINDOW_ALIGNMENT,
    loop_steps: 1 << 16,
    long_loop_steps: 1 << 16,
    bind_groups: 1 << 17,
};

impl Capabilities {
    /// The capabilities of a recent GPU of this class.
    pub fn typical(class: AdapterClass) -> Self {
        let native = |lanes: RangeInclusive<usize>, fragment| {
            let lanes = SubgroupLanes { min: *lanes.start(), max: *lanes.end() };
            Self { int64: true, lanes: Some(lanes), fragment, long_loop_steps: 1 << 20, ..PLAIN }
        };
        match class {
            AdapterClass::Nvidia => Self { workgroup_bytes: 48 << 10, ..native(32..=32, Some(16)) },
            AdapterClass::Amd => native(32..=64, Some(16)),
            AdapterClass::Intel => native(8..=32, None),
            AdapterClass::Apple => {
                Self { scalar_fragments: true, silent_failures: true, storage_buffers: 28, ..native(32..=32, Some(8)) }
            }
            AdapterClass::Browser => Self {
                checks_uniformity: true,
                workgroup_bytes: 16 << 10,
                storage_buffers: 8,
                bind_groups: 16_384,
                ..PLAIN
            },
            AdapterClass::Other => {
                Self { f16: false, long_loop_steps: 1 << 16, bind_groups: 16_384, ..native(16..=128, None) }
            }
            AdapterClass::Lavapipe => Self {
                storage_buffers: 32,
                binding_bytes: 128 << 20,
                loop_steps: 16_384,
                long_loop_steps: 16_384,
                bind_groups: 16_384,
                unrolls: false,
                ..native(8..=8, Some(8))
            },
        }
    }

    /// `matrices` is `None` for a device that the user opened, since only its `wgpu::Adapter` can list them.
    pub(super) fn of(device: &wgpu::Device, matrices: Option<&[wgpu::CooperativeMatrixProperties]>) -> Self {
        let info = device.adapter_info();
        let limits = device.limits();
        let features = device.features();
        let class = AdapterClass::of(&info);
        let on_metal = info.backend == Backend::Metal;
        let usual = Self::typical(class);
        let has_fxc = Compiler::of(&info, features) == Some(Compiler::Fxc);
        let usable = |matrix: &&wgpu::CooperativeMatrixProperties| {
            (matrix.ab_type, matrix.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
                && matches!((matrix.m_size, matrix.n_size, matrix.k_size), (8, 8, 8) | (16, 16, 16))
        };
        let fragment =
            matrices.map_or(usual.fragment, |all| all.iter().filter(usable).map(|x| x.m_size as usize).max());
        let cooperative = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SUBGROUP | Features::SHADER_F16;
        let lanes = match class {
            // wgpu reports 4 to 64 for all of Metal.
            AdapterClass::Apple => usual.lanes,
            // Browsers need a directive for subgroups that naga refuses.
            AdapterClass::Browser => None,
            _ => Some(SubgroupLanes { min: info.subgroup_min_size as usize, max: info.subgroup_max_size as usize }),
        };
        let threads = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        // On Metal, storage buffers share one limit with the uniform buffer of parameters.
        let all_buffers = limits.max_buffers_and_acceleration_structures_per_shader_stage;
        let storage_buffers = limits.max_storage_buffers_per_shader_stage.min(all_buffers.saturating_sub(1));
        let aligned = |bytes: u64| bytes / WINDOW_ALIGNMENT * WINDOW_ALIGNMENT;
        Self {
            f16: features.contains(Features::SHADER_F16),
            int64: features.contains(Features::SHADER_INT64),
            lanes: lanes.filter(|_| features.contains(Features::SUBGROUP)),
            fragment: fragment.filter(|_| features.contains(cooperative)),
            scalar_fragments: on_metal,
            silent_failures: on_metal,
            checks_uniformity: usual.checks_uniformity || has_fxc,
            unrolls: usual.unrolls,
            slow_compiler: has_fxc,
            threads: 1 << threads.clamp(1, 256).ilog2(),
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            grid_side: limits.max_compute_workgroups_per_dimension as usize,
            storage_buffers: (storage_buffers as usize).min(PLAIN.storage_buffers),
            binding_bytes: aligned(limits.max_storage_buffer_binding_size.min(1 << 31)),
            buffer_bytes: aligned(limits.max_buffer_size),
            loop_steps: usual.loop_steps,
            long_loop_steps: usual.long_loop_steps,
            bind_groups: match info.backend {
                // There they all share one descriptor heap, of a million bindings.
                Backend::Dx12 => usual.bind_groups.min(1 << 16),
                _ => usual.bind_groups,
            },
        }
    }

    /// Only the capabilities that `class` has too, so that a forced policy builds that class's shaders.
    pub(super) fn within(self, class: AdapterClass) -> Self {
        let theirs = Self::typical(class);
        Self {
            f16: self.f16 && theirs.f16,
            int64: self.int64 && theirs.int64,
            lanes: theirs.lanes.and(self.lanes),
            fragment: theirs.fragment.and(self.fragment),
            scalar_fragments: self.scalar_fragments || theirs.scalar_fragments,
            silent_failures: self.silent_failures || theirs.silent_failures,
            checks_uniformity: self.checks_uniformity || theirs.checks_uniformity,
            workgroup_bytes: self.workgroup_bytes.min(theirs.workgroup_bytes),
            storage_buffers: self.storage_buffers.min(theirs.storage_buffers),
            ..self
        }
    }

    /// With no optional feature, and loops so short that small tensors take the split paths.
    pub(super) fn constrained(self) -> Self {
        Self { f16: false, int64: false, lanes: None, fragment: None, loop_steps: 256, long_loop_steps: 256, ..self }
    }

    /// The bytes that an operand may span and still fit one binding, wherever it starts.
    pub fn window_bytes(&self) -> u64 {
        self.binding_bytes - 2 * WINDOW_ALIGNMENT
    }
}
