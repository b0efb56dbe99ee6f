//! What can be chosen when a device is opened.

use std::path::PathBuf;

use crate::AdapterClass;

/// How to open a [`Device`](crate::Device). The defaults suit training.
///
/// ```
/// # use tilegrad::{Device, DeviceOptions};
/// let device = Device::gpu_with(&DeviceOptions::new().memory_budget(1 << 30))?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions {
    pub(crate) adapter: AdapterChoice,
    pub(crate) memory_budget: Option<u64>,
    pub(crate) pool_limit: Option<u64>,
    pub(crate) policy: Option<AdapterClass>,
    pub(crate) dry_run: Option<DryRun>,
    pub(crate) tiling: Option<Tiling>,
    pub(crate) tuning_file: Option<PathBuf>,
    pub(crate) unfused: bool,
    pub(crate) constrained: bool,
    pub(crate) cooperative_matrices: Option<bool>,
    pub(crate) unchecked_bounds: Option<bool>,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux moves them"))]
    pub(crate) free_driver_threads: bool,
    pub(crate) print_plans: bool,
    /// Fragments are loaded in the wrong order, as by a faulty driver.
    #[cfg(test)]
    pub(crate) spoils_tensor_cores: bool,
    /// In place of the policy's rate, so that small launches are split as long ones are.
    #[cfg(test)]
    pub(crate) flops_per_second: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum AdapterChoice {
    #[default]
    Best,
    Index(usize),
    Name(String),
}

/// What a device that computes nothing stands in for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum DryRun {
    Class(AdapterClass),
    Adapter,
}

/// The shape of the kernels, which otherwise follows the class of GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tiling {
    /// Large workgroups that share tiles in workgroup memory: for real GPUs.
    Workgroup,
    /// Small workgroups with tall tiles in registers: for lavapipe.
    Register,
}

impl DeviceOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens the GPU at this index in [`Device::adapters`](crate::Device::adapters).
    pub fn adapter_index(self, index: usize) -> Self {
        Self { adapter: AdapterChoice::Index(index), ..self }
    }

    /// Opens the best GPU whose name contains `name`, ignoring case.
    pub fn adapter_name(self, name: impl Into<String>) -> Self {
        Self { adapter: AdapterChoice::Name(name.into()), ..self }
    }

    /// Refuses, with [`Error::OutOfMemory`](crate::Error::OutOfMemory), to hold more than `bytes` of tensors.
    /// On a software driver the default is the memory that the process may have when the device is opened.
    pub fn memory_budget(self, bytes: u64) -> Self {
        Self { memory_budget: Some(bytes), ..self }
    }

    /// Keeps at most `bytes` of free buffers for reuse. The default is the peak of live bytes, or 64 MiB if more.
    pub fn pool_limit(self, bytes: u64) -> Self {
        Self { pool_limit: Some(bytes), ..self }
    }

    /// Chooses kernels as for a GPU of `class`, with no feature that the class lacks, and ignores the tuning file.
    pub fn policy(self, class: AdapterClass) -> Self {
        Self { policy: Some(class), ..self }
    }

    /// Opens no GPU. The device plans and launches as a recent GPU of `class` would, and computes nothing: reads
    /// give zeros. Its [`Counters`](crate::Counters) tell what a job needs, such as whether a model fits in VRAM.
    ///
    /// ```
    /// # use tilegrad::{AdapterClass, Device, DeviceOptions, Tensor};
    /// let device = Device::gpu_with(&DeviceOptions::new().dry_run(AdapterClass::Nvidia))?;
    /// Tensor::randn([16_384, 16_384], &device)?.eval()?;
    /// assert_eq!(device.counters().peak_bytes, 1 << 30);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    pub fn dry_run(self, class: AdapterClass) -> Self {
        Self { dry_run: Some(DryRun::Class(class)), ..self }
    }

    /// A [`dry_run`](Self::dry_run) on the GPU that these options pick, with its own limits and policy. Its driver
    /// builds every pipeline, those on tensor cores included; buffers are stand-ins, and nothing is computed.
    pub fn dry_run_on_adapter(self) -> Self {
        Self { dry_run: Some(DryRun::Adapter), ..self }
    }

    /// Uses the given kernel shapes whatever the GPU, for matmuls of every size, and ignores the tuning file.
    pub fn tiling(self, tiling: Tiling) -> Self {
        Self { tiling: Some(tiling), ..self }
    }

    /// Where tuning results are kept, in place of the user's cache folder.
    pub fn tuning_file(self, path: impl Into<PathBuf>) -> Self {
        Self { tuning_file: Some(path.into()), ..self }
    }

    /// Whether neighbouring ops share a kernel. On by default; turn it off to see each op in a profile.
    pub fn fusion(self, on: bool) -> Self {
        Self { unfused: !on, ..self }
    }

    /// For tests: no optional features, limits far below WebGPU's defaults so that small tensors take the split
    /// paths, and recycled buffers filled with NaN. `TILEGRAD_CONSTRAINED=1` turns it on for every device.
    pub fn constrained(self, on: bool) -> Self {
        Self { constrained: on, ..self }
    }

    /// Whether f16 matmuls run on tensor cores, where the GPU has them. By default they do on NVIDIA's and
    /// Apple's GPUs and on AMD's from RDNA 3, once they have passed a known-answer test.
    pub fn cooperative_matrices(self, on: bool) -> Self {
        Self { cooperative_matrices: Some(on), ..self }
    }

    /// Whether this crate's shaders are built without bounds checks; the launcher proves their ranges either way.
    /// By default only the tiled shaders are, since none of their indices depend on data.
    pub fn unchecked_bounds(self, on: bool) -> Self {
        Self { unchecked_bounds: Some(on), ..self }
    }

    /// Whether each of lavapipe's compute threads is pinned to cores of its own, on Linux. On by default. The threads
    /// belong to the process, so the first device that opens lavapipe decides.
    pub fn pin_driver_threads(self, on: bool) -> Self {
        Self { free_driver_threads: !on, ..self }
    }

    /// Prints each new plan and its WGSL to standard error.
    pub fn print_plans(self, on: bool) -> Self {
        Self { print_plans: on, ..self }
    }

    pub(crate) fn is_constrained(&self) -> bool {
        let everywhere = || std::env::var_os("TILEGRAD_CONSTRAINED").is_some_and(|value| value == "1");
        self.dry_run.is_none() && (self.constrained || everywhere())
    }
}
