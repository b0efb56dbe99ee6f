//! One interface to the GPU and CPU backends.

use std::ops::Range;

use crate::cpu::{self, Cpu};
use crate::error::ensure;
pub use crate::gpu::Ending;
use crate::gpu::{self, Gpu};
use crate::kernel::{Bundle, FusionLimits, Kernel, Slot};
pub use crate::memory::Upload;
use crate::profile::Profile;
use crate::verdict::Verdict;
use crate::{Counters, DType, Error, Result};

pub enum Backend {
    Gpu(Box<Gpu>),
    Cpu(Cpu),
}

pub enum Storage {
    Gpu(gpu::Buffer),
    Cpu(cpu::Buffer),
}

/// A plan's kernels, ready to run.
pub enum Compiled {
    Gpu(gpu::Dispatches),
    Cpu(Vec<cpu::Task>),
}

/// Where a profiled run records its times.
pub struct Profiling<'a> {
    pub profile: &'a mut Profile,
    /// GPU batches whose timestamps have yet to be read and added to the profile.
    pub timings: &'a mut Vec<gpu::Timings>,
}

macro_rules! on_either {
    ($kind:ident, $value:expr, |$inner:ident| $body:expr) => {
        match $value {
            $kind::Gpu($inner) => $body,
            $kind::Cpu($inner) => $body,
        }
    };
}

const ONE_DEVICE: &str = "ops check that their tensors share a device";

impl Storage {
    pub fn bytes(&self) -> u64 {
        on_either!(Self, self, |buffer| buffer.bytes)
    }

    pub fn is_shared(&self) -> bool {
        on_either!(Self, self, |buffer| buffer.is_shared())
    }

    pub fn on_gpu(&self) -> &gpu::Buffer {
        let Self::Gpu(buffer) = self else { unreachable!("{ONE_DEVICE}") };
        buffer
    }

    fn on_cpu(&self) -> &cpu::Buffer {
        let Self::Cpu(buffer) = self else { unreachable!("{ONE_DEVICE}") };
        buffer
    }
}

impl Backend {
    pub fn gpu(&self) -> Result<&Gpu> {
        match self {
            Self::Gpu(gpu) => Ok(gpu),
            Self::Cpu(_) => Err(Error::invalid("", "this needs a GPU device, and the tensors are on the CPU")),
        }
    }

    /// Refuses a tensor that this device could never hold.
    pub fn check_fits(&self, len: usize, dtype: DType) -> Result<()> {
        let Self::Gpu(gpu) = self else { return Ok(()) };
        let bytes = len as u64 * dtype.bytes();
        let limit = gpu.hardware().can.buffer_bytes;
        ensure!(
            bytes <= limit,
            "{len} elements take {bytes} bytes, past this device's limit of {limit} for one tensor"
        );
        Ok(())
    }

    pub fn counters(&self) -> Counters {
        self.update_counters(|counters| *counters)
    }

    pub fn reset_peak_bytes(&self) {
        self.update_counters(|counters| {
            counters.peak_bytes = counters.live_bytes;
            counters.peak_host_bytes = counters.host_bytes;
            counters.peak_held_bytes = counters.live_bytes + counters.pooled_bytes;
        });
    }

    pub fn is_dry_run(&self) -> bool {
        on_either!(Self, self, |device| device.is_dry_run())
    }

    pub fn free_bytes(&self) -> Option<u64> {
        let system_free = match self {
            Self::Gpu(gpu) => gpu.free_bytes(),
            Self::Cpu(_) => gpu::free_host_bytes(),
        };
        let free_or_pooled = system_free.map(|bytes| bytes + self.counters().pooled_bytes);
        let left_in_budget = on_either!(Self, self, |device| device.pool.budget_left());
        [free_or_pooled, left_in_budget].into_iter().flatten().min()
    }

    /// Frees pooled buffers as new ones are allocated, so as to hold no more than `bytes` in all.
    pub fn set_memory_target(&self, bytes: u64) {
        on_either!(Self, self, |device| device.pool.set_memory_target(bytes));
    }

    pub fn set_lending(&self, lends: bool) {
        on_either!(Self, self, |device| device.pool.set_lending(lends));
    }

    pub fn is_lending(&self) -> bool {
        on_either!(Self, self, |device| device.pool.is_lending())
    }

    pub fn buffer_sizes(&self) -> Vec<u64> {
        on_either!(Self, self, |device| device.pool.buffer_sizes())
    }

    pub fn update_counters<R>(&self, access: impl FnOnce(&mut Counters) -> R) -> R {
        on_either!(Self, self, |device| device.pool.counters(access))
    }

    pub fn trim(&self) {
        on_either!(Self, self, |device| device.trim());
    }

    pub fn fusion_limits(&self) -> FusionLimits {
        on_either!(Self, self, |device| device.fusion_limits())
    }

    /// Splits kernels to fit this device's limits, adding slots for intermediate results, and bundles small ones.
    pub fn fit(&self, kernels: Vec<Kernel>, slots: &mut Vec<Slot>, results: &[usize]) -> Result<Vec<Bundle>> {
        match self {
            Self::Gpu(gpu) => gpu.fit(kernels, slots, results),
            Self::Cpu(cpu) => {
                Ok(kernels.into_iter().flat_map(|kernel| cpu.fit(kernel, slots)).map(|x| vec![x]).collect())
            }
        }
    }

    pub fn compile(&self, bundles: &[Bundle]) -> Result<Compiled> {
        Ok(match self {
            Self::Gpu(gpu) => Compiled::Gpu(gpu.compile(bundles)?),
            Self::Cpu(_) => Compiled::Cpu(bundles.iter().flatten().map(cpu::Task::new).collect()),
        })
    }

    /// Runs `attempt`. If a GPU runs out of memory, frees the pooled buffers and tries once more.
    pub fn retry_on_oom<R>(&self, mut attempt: impl FnMut() -> Result<R>) -> Result<R> {
        match (attempt(), self) {
            (Err(Error::OutOfMemory { .. }), Self::Gpu(gpu)) => {
                gpu.trim();
                attempt()
            }
            (outcome, _) => outcome,
        }
    }

    pub fn allocate(&self, bytes: u64) -> Result<Storage> {
        match self {
            Self::Gpu(gpu) => gpu.allocate(bytes, Upload::Usual).map(Storage::Gpu),
            Self::Cpu(cpu) => cpu.allocate(bytes, Upload::Usual).map(Storage::Cpu),
        }
    }

    /// Copies `len` elements to the device, one word each. On a dry run `words` may be empty.
    pub fn upload(
        &self,
        words: &[u32],
        len: usize,
        dtype: DType,
        purpose: Upload,
    ) -> Result<(Storage, Option<Verdict>)> {
        let bytes = (len as u64 * dtype.bytes()).next_multiple_of(4);
        let uploaded = match self {
            Self::Gpu(gpu) => {
                let buffer = gpu.allocate(bytes, purpose)?;
                let verdict = gpu.fill(&buffer, words, dtype, purpose)?;
                (Storage::Gpu(buffer), verdict)
            }
            Self::Cpu(cpu) => (Storage::Cpu(cpu.upload(words, bytes, dtype, purpose)?), None),
        };
        self.update_counters(|counters| counters.uploaded_bytes += bytes);
        Ok(uploaded)
    }

    /// Starts the kernels, with a buffer for each slot. An error means that nothing has been overwritten.
    pub fn run(
        &self,
        compiled: &Compiled,
        slots: &[&Storage],
        arguments: &[u32],
        ending: Ending,
        profiling: Option<Profiling>,
    ) -> Result<Option<Verdict>> {
        match (self, compiled) {
            (Self::Gpu(gpu), Compiled::Gpu(dispatches)) => {
                let slots: Vec<_> = slots.iter().map(|slot| slot.on_gpu()).collect();
                gpu.run(dispatches, &slots, arguments, ending, profiling.map(|profiling| profiling.timings))
            }
            (Self::Cpu(cpu), Compiled::Cpu(tasks)) => {
                let slots: Vec<_> = slots.iter().map(|slot| slot.on_cpu()).collect();
                cpu.run(tasks, &slots, arguments, profiling.map(|profiling| profiling.profile));
                Ok(None)
            }
            _ => unreachable!("{ONE_DEVICE}"),
        }
    }

    /// A verdict that is `error` if the flag in `storage` turns out to be set. It does not wait.
    pub fn watch_flag(&self, storage: &Storage, error: Error) -> Option<Verdict> {
        let judge = |words: Vec<u32>| if words[0] == 0 { Ok(()) } else { Err(error) };
        match self {
            Self::Gpu(gpu) => {
                let flag = gpu.watch_flag(storage.on_gpu());
                Verdict::of(async move { judge(vec![flag.await?]) })
            }
            Self::Cpu(cpu) => {
                Verdict::of(std::future::ready(cpu.read(storage.on_cpu(), DType::Bool, 0..1).and_then(judge)))
            }
        }
    }

    pub async fn read(&self, storage: &Storage, dtype: DType, range: Range<usize>) -> Result<Vec<u32>> {
        match self {
            Self::Gpu(gpu) => gpu.read(storage.on_gpu(), dtype, range).await,
            Self::Cpu(cpu) => cpu.read(storage.on_cpu(), dtype, range),
        }
    }

    pub async fn wait_for_verdicts(&self, verdicts: &[Verdict]) -> Result<()> {
        for verdict in verdicts {
            match self {
                Self::Gpu(gpu) => {
                    if verdict.peek().is_none() {
                        gpu.read_flags()?;
                    }
                    gpu.drive(verdict.wait()).await?
                }
                Self::Cpu(_) => verdict.wait().await?,
            }
        }
        Ok(())
    }

    pub async fn synchronize(&self) -> Result<()> {
        match self {
            Self::Gpu(gpu) => gpu.synchronize().await,
            Self::Cpu(_) => Ok(()),
        }
    }
}
