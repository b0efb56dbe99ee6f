//! All that kernels may know about a device. They never ask which GPU it is.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::capabilities::Capabilities;
use super::policy::{Policy, TileSize};
use super::tuning::Tuning;
use crate::kernel::FusionLimits;
use crate::{AdapterClass, DeviceOptions, Tiling};

/// What a submit should take, to stay well clear of GPU watchdogs, which allow about two seconds.
pub const SUBMIT_SECONDS: f64 = 0.25;

#[derive(Debug)]
pub struct Hardware {
    pub can: Capabilities,
    pub policy: Policy,
    pub tuning: Tuning,
    /// `Some` if the GPU has tensor cores and the policy or the user wants them.
    pub tensor_cores: Option<TensorCores>,
    /// A matmul on tensor cores has failed its known-answer test.
    pub tensor_cores_failed: AtomicBool,
    /// The tile that every matmul must use, on a device that is running that tile's known-answer test.
    pub only_tile: Option<Tile>,
    /// The most work in one dispatch, in floating-point operations. It is fixed, so that results do not vary.
    pub dispatch_cost: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorCores {
    /// The side length of a cooperative matrix, which is also called a *fragment*.
    pub side: usize,
    /// The most lanes that a subgroup may have. With fewer, a workgroup has subgroups to spare.
    pub lanes: usize,
    /// Tiles in workgroup memory must be arrays of scalars.
    pub scalar_fragments: bool,
    /// Operands are transposed to be K-major in workgroup memory. See [`Policy::transposes_operands`].
    pub transposes_operands: bool,
}

/// A workgroup's part of a matmul, as a device runs it. `tile.rs` chooses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub size: TileSize,
    pub tensor_cores: Option<TensorCores>,
    /// 2 if the operands are double-buffered in workgroup memory, so that a step needs one barrier. Otherwise 1.
    pub(super) copies: usize,
    pub(super) few_registers: bool,
}

impl Hardware {
    pub fn new(
        device: &wgpu::Device,
        matrices: Option<&[wgpu::CooperativeMatrixProperties]>,
        options: &DeviceOptions,
    ) -> Self {
        let info = device.adapter_info();
        let mut hardware = Self::with(Capabilities::of(device, matrices), Policy::for_adapter(&info), options);
        let subject = format!("{} {} {} {}", info.name, info.backend, info.driver, info.driver_info);
        hardware.tuning = Tuning::load(&subject, options);
        hardware
    }

    /// A recent GPU of a class, as a dry run sees it.
    pub fn typical(class: AdapterClass, options: &DeviceOptions) -> Self {
        let tuning = options.tuning_file.is_some().then(|| Tuning::load(&class.to_string(), options));
        Self {
            tuning: tuning.unwrap_or_default(),
            ..Self::with(Capabilities::typical(class), Policy::of(class), options)
        }
    }

    fn with(mut can: Capabilities, mut policy: Policy, options: &DeviceOptions) -> Self {
        if let Some(class) = options.policy {
            can = can.within(class);
            policy = Policy::of(class);
        }
        if let Some(tiling) = options.tiling {
            let class = match tiling {
                Tiling::Register => AdapterClass::Lavapipe,
                Tiling::Workgroup if policy.register_tiles => AdapterClass::Other,
                Tiling::Workgroup => policy.class,
            };
            let policy_of_class = if class == policy.class { policy } else { Policy::of(class) };
            policy = Policy { tiny_matmul: 0, few_results: 0, ..policy_of_class };
        }
        if can.slow_compiler {
            policy = policy.for_slow_compiler();
        }
        if options.is_constrained() {
            can = can.constrained();
            policy.rate = 2e8 / SUBMIT_SECONDS;
        }
        #[cfg(test)]
        let policy = Policy { rate: options.flops_per_second.map_or(policy.rate, f64::from), ..policy };
        let wanted = options.cooperative_matrices.unwrap_or(policy.tensor_gain.is_some());
        let tensor_cores = match (can.fragment, can.lanes) {
            (Some(side), Some(lanes)) if wanted && 4 * lanes.max <= can.threads => Some(TensorCores {
                side,
                lanes: lanes.max,
                scalar_fragments: can.scalar_fragments,
                transposes_operands: policy.transposes_operands && !can.scalar_fragments,
            }),
            _ => None,
        };
        Self {
            tensor_cores,
            tensor_cores_failed: AtomicBool::new(false),
            only_tile: None,
            dispatch_cost: policy.rate * SUBMIT_SECONDS,
            tuning: Tuning::default(),
            can,
            policy,
        }
    }

    /// The tensor cores that matmuls use: none, once they have failed a known-answer test.
    pub fn tensor_tiles(&self) -> Option<TensorCores> {
        self.tensor_cores.filter(|_| !self.tensor_cores_failed.load(Relaxed))
    }

    /// The lanes that a subgroup is sure to have.
    pub fn subgroup(&self) -> Option<usize> {
        self.can.lanes.map(|lanes| lanes.min)
    }

    pub fn fusion_limits(&self) -> FusionLimits {
        FusionLimits {
            buffers: self.can.storage_buffers.min(16),
            ops: 48,
            tiny_ops: 160,
            epilogue_ops: 24,
            row_len: 4 * self.can.loop_steps.min(16_384),
            small_matvec: self.policy.small_matvec,
            row_span: self.can.window_bytes() as i64 / 8,
        }
    }
}
