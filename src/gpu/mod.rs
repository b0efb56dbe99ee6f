//! The GPU device, through wgpu. Nothing outside this folder names that crate.

mod adapter;
#[cfg(target_os = "linux")]
mod driver_threads;
mod faults;
mod fit;
mod hardware;
mod kernels;
mod launch;
mod pipelines;
#[cfg(test)]
mod portability;
mod timing;
mod transfer;
pub mod tuning;
mod user;
mod wait;

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
/// The version of wgpu that [`Device::from_wgpu`](crate::Device::from_wgpu) takes.
pub use wgpu;
pub use wgpu::{Buffer as ForeignBuffer, Device as ForeignDevice, Queue as ForeignQueue};

pub use adapter::{AdapterInfo, AdapterKind, adapters};
pub use launch::Dispatch;
pub use user::user_shader_bindings;
pub use wait::block_on;

use crate::kernel::{FusionLimits, Kernel, Slot};
use crate::memory::{Lease, Pool};
use crate::{DType, DeviceOptions, Error, Result};
use hardware::Hardware;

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
    pipelines: Mutex<pipelines::Pipelines>,
    stream: Mutex<launch::Stream>,
}

/// A bool takes a whole word, since WGSL has no smaller type to store.
pub fn element_bytes(dtype: DType) -> u64 {
    if dtype == DType::F16 { 2 } else { 4 }
}

impl Gpu {
    pub async fn open(options: &DeviceOptions) -> Result<Self> {
        let (device, queue, matrices) = adapter::open(options).await?;
        let gpu = Self::new(device, queue, &matrices, options)?;
        let lost = gpu.lost.clone();
        gpu.device.set_device_lost_callback(move |reason, message| {
            lost.get_or_init(|| if message.is_empty() { format!("{reason:?}").to_lowercase() } else { message });
        });
        Ok(gpu)
    }

    /// The program's own device. Its callbacks are left as they are.
    pub fn share(device: wgpu::Device, queue: wgpu::Queue, options: &DeviceOptions) -> Result<Self> {
        Self::new(device, queue, &[], options)
    }

    fn new(
        device: wgpu::Device,
        queue: wgpu::Queue,
        matrices: &[wgpu::CooperativeMatrixProperties],
        options: &DeviceOptions,
    ) -> Result<Self> {
        let info = AdapterInfo::new(&device.adapter_info(), device.features(), &device.limits());
        let hardware = Hardware::new(&device, matrices, options);
        if hardware.storage_buffers < 4
            || hardware.threads < 64
            || hardware.workgroup_bytes < 4096
            || hardware.binding_bytes < 1 << 16
        {
            let needs = "4 storage buffers of 64 KiB, and workgroups of 64 invocations and 4 KiB";
            return Err(Error::NoAdapter {
                message: format!("{info} has limits {:?}, but the kernels need {needs}", info.limits),
            });
        }
        Ok(Self {
            pool: Pool::new(options, hardware.buffer_bytes),
            poisons_buffers: options.is_constrained(),
            options: options.clone(),
            lost: Arc::default(),
            pipelines: Mutex::default(),
            stream: Mutex::default(),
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

    pub fn handles(&self) -> (&wgpu::Device, &wgpu::Queue) {
        (&self.device, &self.queue)
    }

    pub fn fusion_limits(&self) -> FusionLimits {
        self.hardware.fusion_limits()
    }

    pub fn fit(&self, kernel: Kernel, slots: &mut Vec<Slot>) -> Vec<Kernel> {
        fit::fit(kernel, &self.hardware, slots)
    }

    pub fn trim(&self) {
        self.pool.trim();
        self.release_dropped_buffers();
    }
}
