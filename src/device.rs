//! The public handle on a GPU or the CPU.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use parking_lot::{Mutex, MutexGuard};

use crate::backend::{Backend, Ending, Storage, Upload};
use crate::cpu::Cpu;
use crate::gpu::{self, AdapterInfo, ForeignBuffer, ForeignDevice, ForeignQueue, Gpu, Tile};
use crate::graph::{Node, Stored};
use crate::kernel::math::mix;
use crate::plan::Evaluator;
use crate::profile::Profile;
use crate::{Counters, DType, DeviceOptions, Error, Result};

/// Where tensors live and ops run. A clone is the same device, and can be shared between threads.
///
/// ```
/// # use tilegrad::{Device, Tensor};
/// let device = Device::gpu()?;
/// assert_eq!(Tensor::ones([3], &device)?.sum(..)?.item::<f32>()?, 3.0);
/// assert_eq!(device.counters().readbacks, 1);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    evaluator: Evaluator,
    /// The seed, and the number of draws since it was set.
    random: Mutex<[u64; 2]>,
    changed: Mutex<Changed>,
}

/// By id, the parameters whose new values have been set but not yet evaluated, each with the thread that set it.
type Changed = BTreeMap<u64, (ThreadId, Weak<dyn Any + Send + Sync>)>;

impl Device {
    /// Opens the best GPU, or the one that wgpu's `WGPU_*` variables pick. A software driver will do.
    /// Each call opens a device of its own.
    pub fn gpu() -> Result<Self> {
        Self::gpu_with(&DeviceOptions::new())
    }

    /// Opens a GPU with the given options.
    pub fn gpu_with(options: &DeviceOptions) -> Result<Self> {
        gpu::block_on("Device::gpu", Self::gpu_async(options))
    }

    /// [`gpu_with`](Self::gpu_with) as a future, for browsers.
    pub async fn gpu_async(options: &DeviceOptions) -> Result<Self> {
        Ok(Self::on(Backend::Gpu(Box::new(Gpu::open(options).await?)), options))
    }

    /// A device that runs the same plans on the CPU's cores. Each call makes a device of its own.
    pub fn cpu() -> Self {
        Self::cpu_with(&DeviceOptions::new())
    }

    /// A CPU device with the given options, of which those about GPUs and shaders have no effect.
    pub fn cpu_with(options: &DeviceOptions) -> Self {
        Self::on(Backend::Cpu(Cpu::new(options)), options)
    }

    /// Runs on a `wgpu::Device` and `wgpu::Queue` that the program already has, within their limits and features.
    pub fn from_wgpu(device: ForeignDevice, queue: ForeignQueue, options: &DeviceOptions) -> Result<Self> {
        Ok(Self::on(Backend::Gpu(Box::new(Gpu::share(device, queue, options)?)), options))
    }

    /// The `wgpu::Device` and `wgpu::Queue` behind a GPU.
    pub fn as_wgpu(&self) -> Option<(&ForeignDevice, &ForeignQueue)> {
        self.backend().gpu().ok().map(Gpu::handles)
    }

    /// Every GPU that wgpu lists on this machine, best first. [`DeviceOptions::adapter_index`] counts in this order.
    pub fn adapters() -> Result<Vec<AdapterInfo>> {
        gpu::block_on("Device::adapters", async { Ok(gpu::adapters().await) })
    }

    /// A description of the GPU (wgpu's adapter), with the features and limits that are in use.
    pub fn adapter(&self) -> Option<&AdapterInfo> {
        self.backend().gpu().ok().map(Gpu::info)
    }

    /// Whether one tensor can have `len` elements of `dtype`.
    pub fn holds(&self, len: usize, dtype: DType) -> bool {
        i32::try_from(len).is_ok() && self.backend().check_fits(len, dtype).is_ok()
    }

    /// Whether f16 matmuls run on tensor cores.
    pub fn has_tensor_cores(&self) -> bool {
        self.backend().gpu().is_ok_and(|gpu| gpu.hardware().tensor_tiles().is_some())
    }

    /// Whether it computes nothing. See [`DeviceOptions::dry_run`].
    pub fn is_dry_run(&self) -> bool {
        self.backend().is_dry_run()
    }

    /// How many more bytes of tensors fit, within both the memory budget and what the driver or the system has free.
    /// `None` if that is unknown, as in a browser.
    pub fn free_bytes(&self) -> Option<u64> {
        self.backend().free_bytes()
    }

    /// What the device holds now and has done so far.
    pub fn counters(&self) -> Counters {
        self.backend().counters()
    }

    /// Resets [`Counters::peak_bytes`] and the other peaks to what is held now.
    pub fn reset_peak_bytes(&self) {
        self.backend().reset_peak_bytes();
    }

    /// Frees the buffers that the pool keeps for reuse.
    pub fn trim(&self) {
        self.backend().trim();
    }

    /// Waits for the work that has been started. It starts none: see [`eval`](crate::eval).
    pub fn synchronize(&self) -> Result<()> {
        self.block_on("synchronize", self.synchronize_async())
    }

    /// [`synchronize`](Self::synchronize) as a future, for browsers.
    pub async fn synchronize_async(&self) -> Result<()> {
        self.backend().synchronize().await
    }

    /// Runs `body`, and times every kernel that this device runs meanwhile. Each plan is waited for.
    pub fn profile<R>(&self, body: impl FnOnce() -> R) -> Result<(R, Profile)> {
        self.0.evaluator.profile(body)
    }

    /// Seeds the random number generator. A new device has seed 0.
    pub fn set_seed(&self, seed: u64) {
        self.set_random_state([seed, 0]);
    }

    /// The random number generator's state, to save with a checkpoint: the seed, and the number of draws since.
    pub fn random_state(&self) -> [u64; 2] {
        *self.0.random.lock()
    }

    /// Resumes from a [`random_state`](Self::random_state) of any device.
    pub fn set_random_state(&self, state: [u64; 2]) {
        *self.0.random.lock() = state;
    }

    fn on(backend: Backend, options: &DeviceOptions) -> Self {
        let evaluator = Evaluator::new(backend, options);
        Self(Arc::new(Inner { evaluator, random: Mutex::default(), changed: Mutex::default() }))
    }

    pub(crate) fn next_random_key(&self) -> u64 {
        let [seed, draws] = &mut *self.0.random.lock();
        let key = Self::random_key([*seed, *draws]);
        *draws = draws.wrapping_add(1);
        key
    }

    /// The key of the draw that follows a [`random_state`](Self::random_state).
    pub(crate) fn random_key([seed, draws]: [u64; 2]) -> u64 {
        mix(mix(seed).wrapping_add(draws).wrapping_add(1))
    }

    pub(crate) fn changed(&self) -> MutexGuard<'_, Changed> {
        self.0.changed.lock()
    }

    pub(crate) fn backend(&self) -> &Backend {
        &self.0.evaluator.backend
    }

    pub(crate) fn evaluate(&self, roots: &[&Arc<Node>]) -> Result<()> {
        self.0.evaluator.evaluate(roots, Ending::Submit)
    }

    pub(crate) fn evaluate_for_read(&self, node: &Arc<Node>) -> Result<Stored> {
        self.0.evaluator.stored(node, Ending::HoldForRead)
    }

    /// A second device on the same GPU, for running a shader's known-answer test. It runs no such tests itself.
    pub(crate) fn sibling(&self, only_tile: Option<Tile>) -> Result<Self> {
        Ok(Self::on(Backend::Gpu(Box::new(self.backend().gpu()?.sibling(only_tile)?)), &DeviceOptions::new()))
    }

    /// Frees pooled buffers as new ones are allocated, so that the device holds no more than `bytes` unless it must.
    pub fn set_memory_target(&self, bytes: u64) {
        self.backend().set_memory_target(bytes);
    }

    /// The most host RAM that this process could take now, if that is known.
    pub fn available_host_bytes() -> Option<u64> {
        gpu::host_bytes_limit()
    }

    /// A dry-run device that plans as this one does, with no memory budget.
    pub fn dry_run_twin(&self) -> Result<Self> {
        let options = DeviceOptions::new().dry_run_on_adapter();
        Ok(match self.backend() {
            Backend::Gpu(gpu) => Self::on(Backend::Gpu(Box::new(gpu::block_on("dry_run_twin", gpu.twin())?)), &options),
            Backend::Cpu(_) => Self::cpu_with(&options),
        })
    }

    pub(crate) fn failures(&self) -> u64 {
        self.0.evaluator.failures.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub(crate) fn forget_plans(&self) {
        self.0.evaluator.forget_plans();
    }

    pub(crate) fn upload(&self, words: &[u32], len: usize, dtype: DType, purpose: Upload) -> Result<Stored> {
        let (storage, verdict) = self.backend().retry_on_oom(|| self.backend().upload(words, len, dtype, purpose))?;
        Ok(Stored { storage: Arc::new(storage), verdicts: verdict.into_iter().collect() })
    }

    pub(crate) fn adopt(&self, buffer: ForeignBuffer, len: usize, dtype: DType) -> Result<Stored> {
        let storage = Storage::Gpu(self.backend().gpu()?.adopt(buffer, len, dtype)?);
        Ok(Stored { storage: Arc::new(storage), verdicts: Vec::new() })
    }

    pub(crate) fn export(&self, node: &Arc<Node>) -> Result<ForeignBuffer> {
        let gpu = self.backend().gpu()?;
        let stored = self.0.evaluator.stored(node, Ending::Submit)?;
        if !stored.verdicts.is_empty() {
            self.block_on("to_wgpu_buffer", self.backend().wait_for_verdicts(&stored.verdicts))?;
        }
        Ok(gpu.export(stored.storage.on_gpu()))
    }

    /// Evaluates `node` and reads a range of its elements, or fails if a check on it or on its ancestors failed.
    pub(crate) async fn read(&self, node: &Arc<Node>, range: Range<usize>) -> Result<Vec<u32>> {
        let stored = self.evaluate_for_read(node)?;
        let words = self.backend().read(&stored.storage, node.dtype, range).await?;
        self.backend().wait_for_verdicts(&stored.verdicts).await?;
        Ok(words)
    }

    /// Waits for a future of this device, where waiting is allowed.
    pub(crate) fn block_on<R>(&self, op: &'static str, future: impl Future<Output = Result<R, Error>>) -> Result<R> {
        match self.backend() {
            Backend::Gpu(_) => gpu::block_on(op, future),
            // The CPU's futures are ready at once, even in a browser.
            Backend::Cpu(_) => pollster::block_on(future),
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

/// The GPU's name, or `cpu`.
impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.adapter() {
            Some(adapter) => adapter.fmt(f),
            None => f.write_str("cpu"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({self})")
    }
}
