//! The GPU device, through wgpu. Nothing outside this folder names that crate.

mod adapter;
mod bind;
mod bundle;
mod capabilities;
mod dequantise;
mod directx;
mod dispatch;
mod dry_run;
mod faults;
mod fit;
mod flags;
mod free_memory;
mod hardware;
mod host_memory;
mod kernels;
mod launch;
mod lavapipe;
mod pace;
mod pipelines;
mod policy;
mod proof;
mod queries;
mod receipts;
mod submit;
mod tile;
mod timing;
mod transfer;
pub mod tuning;
mod user;
mod wait;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
/// The version of wgpu that [`Device::from_wgpu`](crate::Device::from_wgpu) takes.
pub use wgpu;
pub use wgpu::{Buffer as ForeignBuffer, Device as ForeignDevice, Queue as ForeignQueue};

pub use adapter::{AdapterInfo, AdapterKind, adapters};
pub use hardware::{Hardware, TensorCores, Tile};
pub use host_memory::free as free_host_bytes;
pub use host_memory::limit as host_bytes_limit;
pub use kernels::packed::{format_settings, format_words, rounding};
pub use kernels::{type_name, workgroup_bytes};
pub use launch::{Dispatches, Ending};
pub use timing::Timings;
pub use user::user_shader_bindings;
pub use wait::block_on;

use capabilities::Capabilities;

use crate::kernel::{Bundle, FusionLimits, Kernel, Slot};
use crate::memory::{Lease, Pool};
use crate::options::DryRun;
use crate::{DeviceOptions, Error, Result};

pub type Buffer = Lease<wgpu::Buffer>;

pub struct Gpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    info: AdapterInfo,
    hardware: Hardware,
    options: DeviceOptions,
    poisons_buffers: bool,
    pub pool: Arc<Pool<wgpu::Buffer>>,
    /// Why the device was lost, once it has been.
    lost: Arc<OnceLock<String>>,
    /// The outcome of each tensor-core shader's known-answer test: its problem, if it had one. `None` on a device that
    /// skips the tests.
    proofs: Option<Mutex<BTreeMap<String, Option<String>>>>,
    pipelines: Mutex<pipelines::Pipelines>,
    stream: Mutex<submit::Stream>,
    stream_spares: transfer::Spares,
}

impl Gpu {
    pub async fn open(options: &DeviceOptions) -> Result<Self> {
        if let Some(DryRun::Class(class)) = options.dry_run {
            let (device, queue) = dry_run::open(&Capabilities::typical(class)).await?;
            return Self::new(device, queue, Hardware::typical(class, options), options);
        }
        let (device, queue, matrices) = adapter::open(options).await?;
        let hardware = Hardware::new(&device, Some(&matrices), options);
        let gpu = Self::new(device, queue, hardware, options)?;
        let lost = gpu.lost.clone();
        gpu.device.set_device_lost_callback(move |reason, message| {
            lost.get_or_init(|| if message.is_empty() { format!("{reason:?}").to_lowercase() } else { message });
        });
        Ok(gpu)
    }

    /// Runs on a device that the user opened. Its callbacks are left as they are.
    pub fn share(device: wgpu::Device, queue: wgpu::Queue, options: &DeviceOptions) -> Result<Self> {
        if options.dry_run.is_some() {
            return Err(Error::invalid("from_wgpu", "a dry run has a device of its own; use Device::gpu_with"));
        }
        let hardware = Hardware::new(&device, None, options);
        Self::new(device, queue, hardware, options)
    }

    /// The same GPU with its own plans, buffers and counters, and no known-answer tests. Its matmuls all use
    /// `only_tile`, so that small inputs can test the tile of large ones.
    pub fn sibling(&self, only_tile: Option<Tile>) -> Result<Self> {
        let Hardware { can, policy, tensor_cores, dispatch_cost, .. } = self.hardware;
        let tuning = Default::default();
        let tensor_cores_failed = false.into();
        let hardware = Hardware { can, policy, tuning, tensor_cores, tensor_cores_failed, only_tile, dispatch_cost };
        let options = DeviceOptions { memory_budget: None, print_plans: false, ..self.options.clone() };
        Ok(Self { proofs: None, ..Self::new(self.device.clone(), self.queue.clone(), hardware, &options)? })
    }

    /// A dry run with the same capabilities, policy and tuning, which no driver sees.
    pub async fn twin(&self) -> Result<Self> {
        let Hardware { can, policy, tensor_cores, dispatch_cost, only_tile, .. } = self.hardware;
        let tuning = self.hardware.tuning.copy();
        let tensor_cores_failed = self.hardware.tensor_tiles().is_none().into();
        let hardware = Hardware { can, policy, tuning, tensor_cores, tensor_cores_failed, only_tile, dispatch_cost };
        let (device, queue) = dry_run::open(&can).await?;
        Self::new(device, queue, hardware, &DeviceOptions::new().dry_run(self.info.class))
    }

    fn new(device: wgpu::Device, queue: wgpu::Queue, hardware: Hardware, options: &DeviceOptions) -> Result<Self> {
        let mut info = AdapterInfo::new(&device.adapter_info(), device.features(), &device.limits());
        if let Some(DryRun::Class(class)) = options.dry_run {
            info.name = format!("dry run as {class}");
            info.kind = AdapterKind::Other;
            info.class = class;
        }
        let can = &hardware.can;
        if can.storage_buffers < 4 || can.threads < 64 || can.workgroup_bytes < 4096 || can.binding_bytes < 1 << 16 {
            let needs = "4 storage buffers of 64 KiB, and workgroups of 64 invocations and 4 KiB";
            return Err(Error::NoAdapter {
                message: format!("{info} has limits {:?}, but the kernels need {needs}", info.limits),
            });
        }
        // A software driver reports success for memory that the system cannot back, and then crashes.
        let takes_host_memory = info.kind == AdapterKind::Software && options.dry_run.is_none();
        let memory_budget = options.memory_budget.or_else(|| takes_host_memory.then(host_memory::limit)?);
        Ok(Self {
            pool: Pool::new(&DeviceOptions { memory_budget, ..options.clone() }, can.buffer_bytes),
            poisons_buffers: options.is_constrained(),
            options: options.clone(),
            lost: Arc::default(),
            proofs: options.dry_run.is_none().then(Mutex::default),
            pipelines: Mutex::default(),
            stream_spares: Arc::default(),
            stream: Mutex::new(submit::Stream::new(&device, &hardware)),
            device,
            queue,
            info,
            hardware,
        })
    }

    pub fn info(&self) -> &AdapterInfo {
        &self.info
    }

    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    pub fn is_dry_run(&self) -> bool {
        self.options.dry_run.is_some()
    }

    pub fn handles(&self) -> (&wgpu::Device, &wgpu::Queue) {
        (&self.device, &self.queue)
    }

    pub fn fusion_limits(&self) -> FusionLimits {
        self.hardware.fusion_limits()
    }

    pub fn fit(&self, kernels: Vec<Kernel>, slots: &mut Vec<Slot>, results: &[usize]) -> Result<Vec<Bundle>> {
        let mut fitted = || -> Vec<Kernel> {
            kernels.iter().flat_map(|kernel| fit::fit(kernel.clone(), &self.hardware, slots)).collect()
        };
        let first_choice = fitted();
        // A failed test turns tensor cores off, so the kernels must be fitted again.
        let kernels = if self.prove_tiles(&first_choice)? { first_choice } else { fitted() };
        let kernels = dequantise::in_tiles(kernels, slots, results, &self.hardware);
        Ok(bundle::bundle(kernels, &self.hardware))
    }

    pub fn trim(&self) {
        self.pool.trim();
        self.stream_spares.lock().clear();
        self.release_dropped_buffers();
    }
}
