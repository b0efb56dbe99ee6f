//! Finding a GPU (a wgpu adapter) and opening it.

use std::fmt;
use std::sync::LazyLock;

use futures_intrusive::sync::Mutex;
use wgpu::{DeviceType, Features};

use super::directx::{self, Compiler};
use super::policy::Policy;
use crate::options::AdapterChoice;
use crate::{AdapterClass, DeviceOptions, Error, Result};

const HOW_TO_GET_ONE: &str = if cfg!(windows) {
    "Install the latest driver from your GPU's maker: NVIDIA, AMD or Intel. DirectX 12 needs Windows 10 or later"
} else if cfg!(target_vendor = "apple") {
    "Metal comes with macOS, but a virtual machine may lack it"
} else if cfg!(target_family = "wasm") {
    "Use a browser with WebGPU turned on, and serve the page over HTTPS or from localhost"
} else {
    "Install your GPU's Vulkan driver, or a software one: on Debian and Ubuntu, `apt-get install mesa-vulkan-drivers`; \
    `scripts/test` in the repository sets one up"
};

fn no_adapter(problem: impl fmt::Display) -> Error {
    let cpu = crate::setting::DEVICE.set_to("cpu");
    let message = format!("{problem}. {HOW_TO_GET_ONE}. Or use the CPU: {cpu}, or in Rust `Device::cpu()`");
    Error::NoAdapter { message }
}

/// Smaller buffers share blocks of this size, and larger ones have memory of their own. One live buffer keeps a whole
/// block from the driver, so blocks are as small as possible; the pool is what makes allocations rare.
const BLOCK_BYTES: u64 = 4 << 20;

/// A GPU, or software that acts as one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// The name that the driver gives.
    pub name: String,
    /// `vulkan`, `metal`, `dx12` or `webgpu`.
    pub backend: String,
    /// Whether it is discrete, integrated or something else.
    pub kind: AdapterKind,
    /// The class that its kernels are chosen for.
    pub class: AdapterClass,
    /// The driver's name and version. For DirectX 12 it also names the shader compiler.
    pub driver: String,
    /// The optional features that matter here. These and the limits are for people to read, and may change.
    pub features: Vec<String>,
    /// The limits that matter here, by name.
    pub limits: Vec<(String, u64)>,
}

/// The kinds of GPU, in order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum AdapterKind {
    /// A GPU with its own VRAM.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// A GPU seen through a virtual machine.
    Virtual,
    /// A GPU that does not report its kind, as in a browser.
    Other,
    /// A driver that runs shaders on the CPU, such as lavapipe or WARP.
    Software,
}

impl fmt::Display for AdapterInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let software = if self.kind == AdapterKind::Software { ", software" } else { "" };
        write!(f, "{} ({}{software})", self.name, self.backend)
    }
}

const FEATURES: [(Features, &str); 5] = [
    (Features::SHADER_F16, "f16"),
    (Features::SHADER_INT64, "int64"),
    (Features::SUBGROUP, "subgroups"),
    (Features::TIMESTAMP_QUERY, "timestamps"),
    (Features::EXPERIMENTAL_COOPERATIVE_MATRIX, "cooperative matrices"),
];

impl AdapterInfo {
    pub(super) fn new(info: &wgpu::AdapterInfo, features: Features, limits: &wgpu::Limits) -> Self {
        let limits = [
            ("buffer bytes", limits.max_buffer_size),
            ("binding bytes", limits.max_storage_buffer_binding_size),
            ("storage buffers", limits.max_storage_buffers_per_shader_stage.into()),
            ("workgroup bytes", limits.max_compute_workgroup_storage_size.into()),
            ("workgroup invocations", limits.max_compute_invocations_per_workgroup.into()),
            ("workgroups per dimension", limits.max_compute_workgroups_per_dimension.into()),
        ];
        let driver = format!("{} {}", info.driver, info.driver_info).trim().to_owned();
        Self {
            name: if info.name.is_empty() { "unnamed GPU".into() } else { info.name.clone() },
            backend: info.backend.to_string(),
            kind: kind(info),
            class: AdapterClass::of(info),
            driver: match Compiler::of(info, features) {
                Some(compiler) => format!("{driver}, with {compiler}"),
                None => driver,
            },
            features: FEATURES
                .iter()
                .filter(|(flag, _)| features.contains(*flag))
                .map(|(_, name)| (*name).into())
                .collect(),
            limits: limits.map(|(name, limit)| (name.into(), limit)).into(),
        }
    }
}

fn kind(info: &wgpu::AdapterInfo) -> AdapterKind {
    match info.device_type {
        DeviceType::DiscreteGpu => AdapterKind::Discrete,
        DeviceType::IntegratedGpu => AdapterKind::Integrated,
        DeviceType::VirtualGpu => AdapterKind::Virtual,
        DeviceType::Other => AdapterKind::Other,
        DeviceType::Cpu => AdapterKind::Software,
    }
}

/// One instance for the process, used by one thread at a time: some drivers crash otherwise.
static INSTANCE: LazyLock<Mutex<wgpu::Instance>> = LazyLock::new(|| {
    // Without the validation layers that debug builds would ask for; `WGPU_VALIDATION=1` brings them back.
    let plain = wgpu::InstanceDescriptor {
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    };
    let mut descriptor = plain.with_env();
    // Past its budget a driver may lose the device rather than refuse a buffer. The last 1% is for its own
    // objects, and for the rest of a block. `with_env` would reset this.
    descriptor.memory_budget_thresholds.for_resource_creation = Some(99);
    Mutex::new(wgpu::Instance::new(descriptor), true)
});

/// The adapters, best first.
async fn ranked(instance: &wgpu::Instance) -> Vec<wgpu::Adapter> {
    if cfg!(target_family = "wasm") {
        // A browser lists nothing, and by default it gives the low-power one of two GPUs.
        let power_preference = wgpu::PowerPreference::HighPerformance;
        let wanted = wgpu::RequestAdapterOptions { power_preference, ..Default::default() };
        return instance.request_adapter(&wanted).await.into_iter().collect();
    }
    let mut adapters = instance.enumerate_adapters(wgpu::Backends::all()).await;
    let low_power = wgpu::PowerPreference::from_env() == Some(wgpu::PowerPreference::LowPower);
    adapters.sort_by_key(|adapter| {
        let kind = kind(&adapter.get_info());
        (!(low_power && kind == AdapterKind::Integrated), kind)
    });
    adapters
}

fn describe(adapter: &wgpu::Adapter) -> AdapterInfo {
    AdapterInfo::new(&adapter.get_info(), adapter.features(), &adapter.limits())
}

pub async fn adapters() -> Vec<AdapterInfo> {
    ranked(&*INSTANCE.lock().await).await.iter().map(describe).collect()
}

fn choose<'a>(adapters: &'a [wgpu::Adapter], choice: &AdapterChoice) -> Result<&'a wgpu::Adapter> {
    let named = |name: &str| {
        let found =
            adapters.iter().find(|adapter| adapter.get_info().name.to_lowercase().contains(&name.to_lowercase()));
        (found, format!("no GPU's name contains {name:?}"))
    };
    let (found, problem) = match (choice, std::env::var("WGPU_ADAPTER_NAME")) {
        _ if adapters.is_empty() => return Err(no_adapter("no GPU adapter was found")),
        (AdapterChoice::Index(index), _) => (adapters.get(*index), format!("there is no GPU {index}")),
        (AdapterChoice::Name(name), _) => named(name),
        (AdapterChoice::Best, Ok(name)) => named(&name),
        (AdapterChoice::Best, Err(_)) => (adapters.first(), String::new()),
    };
    found.ok_or_else(|| {
        let list: Vec<String> =
            adapters.iter().enumerate().map(|(index, x)| format!("{index}: {}", describe(x))).collect();
        Error::NoAdapter { message: format!("{problem}; the GPUs are {}", list.join("; ")) }
    })
}

/// Far below what WebGPU promises, so that small tensors take the paths that large ones need.
fn constrained_limits() -> wgpu::Limits {
    wgpu::Limits {
        max_storage_buffer_binding_size: 256 << 10,
        max_storage_buffers_per_shader_stage: 4,
        max_compute_workgroup_storage_size: 4 << 10,
        max_compute_invocations_per_workgroup: 64,
        max_compute_workgroups_per_dimension: 200,
        ..wgpu::Limits::default()
    }
}

pub async fn open(
    options: &DeviceOptions,
) -> Result<(wgpu::Device, wgpu::Queue, Vec<wgpu::CooperativeMatrixProperties>)> {
    let instance = INSTANCE.lock().await;
    let adapters = ranked(&instance).await;
    let adapter = choose(&adapters, &options.adapter)?;
    let mut features = FEATURES.iter().fold(Features::empty(), |all, (flag, _)| all | *flag) & adapter.features();
    let mut descriptor = wgpu::DeviceDescriptor {
        label: Some("tilegrad"),
        required_limits: adapter.limits(),
        memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: BLOCK_BYTES..BLOCK_BYTES },
        ..Default::default()
    };
    let policy = options.policy.map_or_else(|| Policy::for_adapter(&adapter.get_info()), Policy::of);
    if options.cooperative_matrices.unwrap_or(policy.tensor_gain.is_some()) {
        // SAFETY: the only experimental feature asked for is cooperative matrices, which our shaders load from and
        // store to workgroup memory, at fixed offsets.
        descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    } else {
        features.remove(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
    }
    if options.is_constrained() {
        // Timestamps change no kernel, and keep the profiler usable.
        features &= Features::TIMESTAMP_QUERY;
        descriptor.required_limits = constrained_limits();
    }
    descriptor.required_features = features;
    let refused = |error| no_adapter(format_args!("{} could not be opened: {error}", describe(adapter)));
    let request = || adapter.request_device(&descriptor);
    #[cfg(target_os = "linux")]
    let request = || {
        let pins_threads =
            AdapterClass::of(&adapter.get_info()) == AdapterClass::Lavapipe && !options.free_driver_threads;
        if pins_threads { super::lavapipe::threads::spread_during(request) } else { request() }
    };
    let (device, queue) = request().await.map_err(refused)?;
    directx::warn_once(&adapter.get_info(), adapter.features());
    log::info!("opened {}", describe(adapter));
    Ok((device, queue, adapter.cooperative_matrix_properties()))
}
