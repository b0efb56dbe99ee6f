//! All that kernels may know about a device. They never ask which adapter it is.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::capabilities::Capabilities;
use super::policy::{Policy, TileSize};
use super::tuning::Tuning;
use crate::kernel::FusionLimits;
use crate::{AdapterClass, DeviceOptions, Tiling};

/// What a submit should take, to stay well clear of the watchdogs of displays, which allow about two seconds.
pub const SUBMIT_SECONDS: f64 = 0.25;

#[derive(Debug)]
pub struct Hardware {
    pub can: Capabilities,
    pub policy: Policy,
    pub tuning: Tuning,
    /// Where the adapter has them and the policy or the user wants them.
    pub tensor_cores: Option<TensorCores>,
    /// A product on tensor cores has given a wrong answer.
    pub wrong_tiles: AtomicBool,
    /// The tile of every product, on a device that is trying it out.
    pub only_tile: Option<Tile>,
    /// The most work in one dispatch, in floating-point operations. It is fixed, so that results do not vary.
    pub dispatch_cost: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorCores {
    /// Of a cooperative matrix.
    pub side: usize,
    /// The most that a subgroup may have. With fewer, a workgroup has subgroups to spare.
    pub lanes: usize,
    /// Tiles in workgroup memory must be arrays of scalars.
    pub scalar_fragments: bool,
    /// See [`Policy::turns_factors`].
    pub turns_factors: bool,
}

/// A workgroup's part of a product, as a device runs it. `tile.rs` chooses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub size: TileSize,
    pub tensor_cores: Option<TensorCores>,
    /// With two copies of the factors in workgroup memory, a step needs one barrier.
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

    /// A recent member of a class, as a dry run sees it.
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
            policy = Policy { tiny_product: 0, few_results: 0, ..policy_of_class };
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
        let tensor_cores = can.fragment.zip(can.lanes).filter(|(_, [_, most])| wanted && 4 * most <= can.threads);
        Self {
            tensor_cores: tensor_cores.map(|(side, [_, lanes])| TensorCores {
                side,
                lanes,
                scalar_fragments: can.scalar_fragments,
                turns_factors: policy.turns_factors && !can.scalar_fragments,
            }),
            wrong_tiles: AtomicBool::new(false),
            only_tile: None,
            dispatch_cost: policy.rate * SUBMIT_SECONDS,
            tuning: Tuning::default(),
            can,
            policy,
        }
    }

    /// The tensor cores that products use: none, once they have given a wrong answer.
    pub fn tensor_tiles(&self) -> Option<TensorCores> {
        self.tensor_cores.filter(|_| !self.wrong_tiles.load(Relaxed))
    }

    /// The lanes that a subgroup is sure to have.
    pub fn subgroup(&self) -> Option<usize> {
        self.can.lanes.map(|[fewest, _]| fewest)
    }

    pub fn fusion_limits(&self) -> FusionLimits {
        FusionLimits {
            buffers: self.can.storage_buffers.min(16),
            ops: 48,
            tiny_ops: 160,
            epilogue_ops: 24,
            row_len: 4 * self.can.loop_steps.min(16_384),
            small_product: self.policy.small_product,
            row_span: self.can.window_bytes() as i64 / 8,
        }
    }
}
