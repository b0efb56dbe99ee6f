//! The one launcher: it turns a plan's kernels into dispatches, and runs them in batches.

use std::hash::BuildHasher;

use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use super::capabilities::WINDOW_ALIGNMENT;
use super::dispatch::{Bound, Dispatch, Params, Placed};
use super::kernels::{self, Lowered};
use super::submit::Stream;
use super::{Buffer, Gpu, Timings, fit};
use crate::Result;
use crate::kernel::{Bundle, Kernel, Summary};
use crate::verdict::Verdict;

const MAX_SUBMIT_DISPATCHES: usize = 512;
/// Room for the parameters of a block's plan, many times over.
const SHARED_PARAMS_WORDS: usize = 1 << 16;

/// What becomes of a plan's last batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Submit,
    /// It waits for the read that follows, so that one submit serves both.
    HoldForRead,
}

/// A plan's kernels with their pipelines, waiting only for buffers and arguments.
pub struct Dispatches {
    all: Vec<Dispatch>,
    /// Every dispatch's parameters, except those that differ from run to run.
    words: Vec<u32>,
    params: Mutex<Params>,
}

impl Gpu {
    pub fn compile(&self, bundles: &[Bundle]) -> Result<Dispatches> {
        let lowered: Vec<Lowered> = bundles.iter().map(|bundle| kernels::lower(bundle, &self.hardware)).collect();
        let pipelines = self.pipelines(&lowered.iter().map(|lowered| &lowered.shader).collect::<Vec<_>>())?;
        let mut all = Vec::new();
        let mut words = Vec::new();
        for ((bundle, lowered), pipeline) in bundles.iter().zip(lowered).zip(pipelines) {
            let Lowered { shader, grid, params, first_base, bindings } = lowered;
            let start = words.len();
            words.extend(&params);
            words.resize(words.len().next_multiple_of(WINDOW_ALIGNMENT as usize / 4), 0);
            let kernels = bundle.iter().flat_map(Kernel::with_addends);
            let operands = kernels.clone().flat_map(|x| x.operands.iter().enumerate().map(|(at, y)| (y, x.bounds(at))));
            let place = |(place, (operand, bounds)): (usize, (&crate::kernel::Operand, _))| Placed {
                slot: operand.slot,
                binds: bindings[place].is_some() && !bindings[..place].contains(&bindings[place]),
                element_bytes: operand.dtype.bytes() as i64,
                offset: operand.layout.offset,
                bounds,
                shift: operand.shift,
            };
            let summary = Summary {
                on_tensor_cores: shader.uses_tensor_cores(),
                pipeline: Some(FxBuildHasher.hash_one(&shader)),
                ..summary_of(bundle)
            };
            all.push(Dispatch {
                pipeline,
                // A dry run's stand-in buffers are far too small for the work.
                grid: if self.is_dry_run() { [0; 3] } else { grid },
                params: start..start + params.len(),
                first_base: start + first_base,
                operands: operands.enumerate().map(place).collect(),
                scalars: kernels.flat_map(|kernel| kernel.scalars.clone()).collect(),
                work_share: bundle[0].work_share(),
                cost: bundle.iter().map(|kernel| fit::cost(kernel, &self.hardware)).sum(),
                summary,
            });
        }
        let params = Mutex::new(self.new_params(words.len())?);
        Ok(Dispatches { all, words, params })
    }

    fn new_params(&self, words: usize) -> Result<Params> {
        let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
        Ok(Params { buffer: self.new_buffer((4 * words as u64).max(WINDOW_ALIGNMENT), usage)?, written: Vec::new() })
    }

    /// Submits the dispatches, in as few batches as their time allows. A failure part-way is in the verdict.
    pub fn run(
        &self,
        dispatches: &Dispatches,
        slots: &[&Buffer],
        arguments: &[u32],
        ending: Ending,
        timings: Option<&mut Vec<Timings>>,
    ) -> Result<Option<Verdict>> {
        self.check_alive()?;
        let stream = &mut *self.stream.lock();
        let (outcome, verdict) = self.watch(|| -> Result<_> {
            self.submit_held(stream);
            let bound = self.prepare(stream, dispatches, slots, arguments)?;
            self.pool.counters(|counters| {
                for dispatch in &dispatches.all {
                    let share = dispatch.work_share.map_or(1.0, |argument| f32::from_bits(arguments[argument]));
                    counters.count(&dispatch.summary, share.into());
                }
            });
            let started = self.run_batches(stream, &bound, timings);
            if ending == Ending::Submit {
                self.submit_held(stream);
            }
            Ok(started)
        });
        match outcome? {
            Ok(()) => Ok(verdict),
            failed => Ok(Verdict::of(std::future::ready(failed))),
        }
    }

    /// Binds every dispatch, and sends the parameters. Nothing has been overwritten if this fails.
    fn prepare<'a>(
        &self,
        stream: &mut Stream,
        dispatches: &'a Dispatches,
        slots: &[&Buffer],
        arguments: &[u32],
    ) -> Result<Vec<Bound<'a>>> {
        if !self.pool.is_lending() || dispatches.words.len() > SHARED_PARAMS_WORDS {
            return self.prepare_with(&mut dispatches.params.lock(), stream, dispatches, slots, arguments);
        }
        let mut shared = stream.shared_params.take().map_or_else(|| self.new_params(SHARED_PARAMS_WORDS), Ok)?;
        let bound = self.prepare_with(&mut shared, stream, dispatches, slots, arguments);
        stream.shared_params = Some(shared);
        bound
    }

    fn prepare_with<'a>(
        &self,
        params: &mut Params,
        stream: &mut Stream,
        dispatches: &'a Dispatches,
        slots: &[&Buffer],
        arguments: &[u32],
    ) -> Result<Vec<Bound<'a>>> {
        stream.bind_groups.tidy(&self.pool);
        let mut words = dispatches.words.clone();
        let bind = |dispatch| {
            let bind_group =
                self.bind(&mut stream.bind_groups, dispatch, slots, arguments, &params.buffer, &mut words)?;
            Ok(Bound { dispatch, bind_group })
        };
        let bound = dispatches.all.iter().map(bind).collect::<Result<Vec<_>>>()?;
        if params.written != words {
            self.stage(stream, &params.buffer, 0, bytemuck::cast_slice(&words), None)?;
            params.written = words;
        }
        Ok(bound)
    }

    /// Encodes and submits the dispatches in batches. The last batch is not submitted, but left in `stream.held`.
    fn run_batches(
        &self,
        stream: &mut Stream,
        mut rest: &[Bound],
        mut timings: Option<&mut Vec<Timings>>,
    ) -> Result<()> {
        while !rest.is_empty() {
            self.submit_held(stream);
            let mut cost = 0.0;
            let budget = stream.pace.submit_cost();
            let affordable = rest.iter().take(MAX_SUBMIT_DISPATCHES).take_while(|bound| {
                cost += bound.dispatch.cost;
                cost <= budget
            });
            let batch;
            (batch, rest) = rest.split_at(affordable.count().max(1));
            stream.pace.add(batch.iter().map(|bound| bound.dispatch.cost).sum());
            match &mut timings {
                Some(timings) => timings.push(self.encode_timed(stream, batch)?),
                None => self.encode(stream, batch),
            }
        }
        Ok(())
    }

    pub(super) fn encode(&self, stream: &mut Stream, batch: &[Bound]) {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for bound in batch {
            bound.encode(&mut pass);
        }
        if let Some(receipts) = &mut stream.receipts {
            receipts.sign(&mut pass);
        }
        drop(pass);
        stream.held = Some(encoder.finish());
    }
}

fn summary_of(bundle: &[Kernel]) -> Summary {
    let mut all: Vec<Summary> = bundle.iter().map(Kernel::summary).collect();
    let shared = |siblings: &[Kernel]| {
        let input = siblings[0].main_input().map_or(0, |x| x.distinct_elements() as u64 * x.dtype.bytes());
        (siblings.len() as u64 - 1) * input
    };
    let flops = all.iter().map(|summary| summary.flops).sum();
    let saved_reads = kernels::siblings(bundle).map(shared).sum();
    let bytes = all.iter().map(|summary| summary.bytes).sum::<u64>().saturating_sub(saved_reads);
    let counted = |alike: &[Summary]| match alike.len() {
        1 => alike[0].name.clone(),
        count => format!("{count} of {}", alike[0].name),
    };
    let name = all.chunk_by(|a, b| a.name == b.name).map(counted).collect::<Vec<_>>().join(", ");
    Summary { name, flops, bytes, ..all.swap_remove(0) }
}
