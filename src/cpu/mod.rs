//! The CPU device. It runs the same plans as the GPU, on `gemm`, `rayon` and vectorised loops.
//!
//! Kernels work on 32-bit words. An f16 is widened to the f32 of the same value as it is read from its buffer.

mod buffer;
mod dots;
pub mod few_rows;
mod fused;
pub mod grouped;
mod index;
mod loops;
mod matmul;
mod strided;
pub mod threads;

use std::ops::Range;
use std::sync::Arc;

use web_time::Instant;

use crate::dtype::Word;
use crate::error::gather;
use crate::kernel::{Body, FusionLimits, Host, Kernel, Launch, Slot, Summary};
use crate::memory::{Lease, Pool, Upload};
use crate::profile::{Profile, Run};
use crate::{DType, DeviceOptions, Result};
use buffer::{Pointer, Words};

pub type Buffer = Lease<Arc<Words>>;

/// Work below this many elements is not worth waking another thread for.
const GRAIN: usize = 1 << 14;
/// A longer reduction is done in stages, which shares it between threads and keeps sums accurate.
const MAX_TERMS: usize = 1 << 16;
const NAN_OF_EITHER_WIDTH: u32 = 0x7fff_7fff;

pub struct Cpu {
    pub pool: Arc<Pool<Arc<Words>>>,
    poisons_buffers: bool,
    is_dry_run: bool,
}

/// A kernel with what can be precomputed before it runs.
pub struct Task {
    kernel: Kernel,
    summary: Summary,
    work: Work,
}

enum Work {
    Fused(Box<fused::Fused>),
    Matmul(Box<matmul::Matmul>),
    Dots(Box<dots::Dots>),
    Indexed,
    Launch(Arc<Launch>),
}

impl Task {
    pub fn new(kernel: &Kernel) -> Self {
        let work = match &kernel.body {
            Body::Fused(program) => Work::Fused(Box::new(fused::Fused::new(kernel, program))),
            Body::Matmul(_) if dots::suits(kernel) => Work::Dots(Box::new(dots::Dots::new(kernel))),
            Body::Matmul(_) => Work::Matmul(Box::new(matmul::Matmul::new(kernel))),
            Body::Gather(_) | Body::Scatter(_) | Body::Shader(_) => Work::Indexed,
            Body::Launch(launch, _) => Work::Launch(launch.clone()),
        };
        Self { kernel: kernel.clone(), summary: kernel.summary(), work }
    }

    fn run(&self, slots: &[&Buffer], arguments: &[u32]) {
        let kernel = &self.kernel;
        let locate = |(place, operand): (usize, &crate::kernel::Operand)| {
            let shift = operand.shift.map_or(0, |argument| i64::from(arguments[argument]));
            let (low, high) = kernel.bounds(place);
            let in_buffer =
                |slot: usize| Pointer::new(&slots[slot].buffer, operand.dtype, low + shift..high + shift + 1);
            operand.slot.map_or(Pointer::IOTA, in_buffer).moved(operand.layout.offset + shift)
        };
        let pointers: Vec<Pointer> = kernel.operands.iter().enumerate().map(locate).collect();
        let scalars: Vec<u32> = kernel.scalars.iter().map(|&argument| arguments[argument]).collect();
        // SAFETY: each pointer was just checked against its operand's bounds. The planner lets a buffer be written
        // only while no other kernel or tensor reads it, and each element by one row alone.
        unsafe {
            match &self.work {
                Work::Fused(fused) => fused.run(&pointers, &scalars),
                Work::Matmul(matmul) => matmul.run(&pointers),
                Work::Dots(dots) => dots.run(&pointers),
                Work::Indexed => index::run(kernel, &pointers),
                Work::Launch(launch) => {
                    let inputs = Vec::new();
                    let outputs = Vec::new();
                    let mut host = Host { inputs, outputs, interface: &launch.interface, words: &scalars };
                    for operand in &kernel.operands {
                        let words = &slots[operand.slot.unwrap_or_default()].buffer;
                        let mut layout = operand.layout.clone();
                        layout.offset += operand.shift.map_or(0, |argument| i64::from(arguments[argument]));
                        match operand.written {
                            true => host.outputs.push(&mut words.as_mut_slice()[..layout.len()]),
                            false => host.inputs.push((words.as_slice(), layout)),
                        }
                    }
                    launch.interface.family.on_cpu.expect("the launch fitted the CPU")(host);
                }
            }
        }
    }
}

impl Cpu {
    pub fn new(options: &DeviceOptions) -> Self {
        Self {
            pool: Pool::new(options, isize::MAX as u64),
            poisons_buffers: options.is_constrained(),
            is_dry_run: options.dry_run.is_some(),
        }
    }

    pub fn is_dry_run(&self) -> bool {
        self.is_dry_run
    }

    pub fn trim(&self) {
        self.pool.trim();
    }

    pub fn fusion_limits(&self) -> FusionLimits {
        FusionLimits {
            buffers: 16,
            ops: 48,
            tiny_ops: 48,
            epilogue_ops: 48,
            row_len: MAX_TERMS,
            row_span: i64::MAX,
            small_matvec: 0,
        }
    }

    pub fn fit(&self, kernel: Kernel, slots: &mut Vec<Slot>) -> Vec<Kernel> {
        let stages = match &kernel.body {
            Body::Matmul(_) if !kernel.addends.is_empty() => kernel.addends_then_matmul(slots),
            Body::Matmul(_) if dots::suits(&kernel) && matmul::is_bare(&kernel) => return vec![kernel],
            Body::Matmul(_) if dots::suits(&kernel) => kernel.matmul_then_epilogue(slots),
            Body::Matmul(_) if !matmul::suits(&kernel) => vec![kernel.without_tiles()],
            Body::Matmul(_) => match matmul::terms_at_once(&kernel) {
                Some(terms) => kernel.in_stages_of(terms, slots),
                None if !matmul::is_bare(&kernel) => kernel.matmul_then_epilogue(slots),
                None => return vec![kernel],
            },
            Body::Fused(_) if kernel.columns() > MAX_TERMS => kernel.in_stages_of(MAX_TERMS / 4, slots),
            _ => return vec![kernel],
        };
        stages.into_iter().flat_map(|stage| self.fit(stage, slots)).collect()
    }

    pub fn allocate(&self, bytes: u64, purpose: Upload) -> Result<Buffer> {
        let create = |bytes| Words::zeroed(if self.is_dry_run { 0 } else { bytes }).map(Arc::new);
        let lease = self.pool.take(bytes, purpose, create)?;
        if self.poisons_buffers {
            // SAFETY: the lease is new, so nothing else refers to the buffer.
            unsafe { lease.buffer.as_mut_slice() }.fill(NAN_OF_EITHER_WIDTH);
        }
        Ok(lease)
    }

    pub fn upload(&self, words: &[u32], bytes: u64, dtype: DType, purpose: Upload) -> Result<Buffer> {
        let lease = self.allocate(bytes, purpose)?;
        if self.is_dry_run {
            return Ok(lease);
        }
        // SAFETY: the pointer checks the range, and the lease is new, so nothing else refers to the buffer.
        unsafe { strided::write_run(Pointer::new(&lease.buffer, dtype, 0..words.len() as i64), 1, words) };
        Ok(lease)
    }

    pub fn read(&self, buffer: &Buffer, dtype: DType, range: Range<usize>) -> Result<Vec<u32>> {
        self.pool.counters(|counters| counters.readbacks += 1);
        if self.is_dry_run {
            return gather(range.map(|_| 0));
        }
        // SAFETY: the caller holds the storage, and a plan overwrites only what has no holder.
        let words = unsafe { buffer.buffer.as_slice() };
        match dtype {
            DType::F16 => gather(bytemuck::cast_slice::<_, half::f16>(words)[range].iter().map(|x| x.to_word())),
            _ => gather(words[range].iter().copied()),
        }
    }

    pub fn run(&self, tasks: &[Task], slots: &[&Buffer], arguments: &[u32], mut profile: Option<&mut Profile>) {
        self.pool.counters(|counters| {
            for task in tasks {
                counters.count(&task.summary, 1.0);
            }
        });
        if self.is_dry_run {
            return;
        }
        let mut run_all = || {
            for task in tasks {
                let started = profile.is_some().then(Instant::now);
                task.run(slots, arguments);
                if let Some((profile, started)) = profile.as_mut().zip(started) {
                    let summary = task.summary.clone();
                    let host = std::time::Duration::ZERO;
                    profile.kernel(Run { summary, start: started, length: started.elapsed(), host });
                }
            }
        };
        let size =
            |task: &Task| task.kernel.rows().saturating_mul(task.kernel.columns()).max(task.summary.flops as usize / 2);
        if tasks.iter().any(|task| size(task) >= 2 * GRAIN) {
            threads::on_workers(run_all);
        } else {
            run_all();
        }
    }
}
