//! The one launcher: it folds grids, places windows, fills in arguments, binds, dispatches and submits.

use std::collections::VecDeque;
use std::num::NonZero;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::hardware::WINDOW_ALIGNMENT;
use super::pipelines::{Key, Pipeline};
use super::{Buffer, Gpu, element_bytes, fit, kernels};
use crate::kernel::{Body, Kernel, Summary};
use crate::profile::Profile;
use crate::verdict::Verdict;
use crate::{Error, Result};

/// Mesa takes a memory mapping for each bind group, and crashes when the process runs out of them.
const MAX_BIND_GROUPS: usize = 4096;
const MAX_SUBMIT_DISPATCHES: usize = 512;
/// The host runs at most this many submits ahead of the device.
const MAX_IN_FLIGHT: usize = 8;

/// A kernel with its pipeline, waiting only for buffers and arguments.
pub struct Dispatch {
    pipeline: Pipeline,
    grid: [u32; 3],
    /// Empty for a user's shader, which has none.
    params: Vec<u32>,
    first_base: usize,
    operands: Vec<Placed>,
    scalars: Vec<usize>,
    cost: f64,
    pub(super) summary: Summary,
}

struct Placed {
    slot: Option<usize>,
    /// False if an earlier operand's binding serves this one too.
    binds: bool,
    element_bytes: i64,
    offset: i64,
    bounds: (i64, i64),
    shift: Option<usize>,
}

/// A dispatch with its buffers.
pub(super) struct Bound<'a> {
    pub dispatch: &'a Dispatch,
    bind_group: wgpu::BindGroup,
}

/// A buffer's id, an offset and a size.
type Window = (u64, u64, u64);

#[derive(Default)]
pub(super) struct Stream {
    /// The parameters of one submit's dispatches. A write to it is ordered between submits, so one serves them all.
    params: Option<wgpu::Buffer>,
    bind_groups: FxHashMap<(wgpu::BindGroupLayout, SmallVec<[Window; 8]>), wgpu::BindGroup>,
    /// The pool's count of discards when the bind groups were last known to hold no discarded buffer.
    discards: u64,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    pub staged_bytes: usize,
}

impl Bound<'_> {
    pub fn encode(&self, pass: &mut wgpu::ComputePass) {
        let [x, y, z] = self.dispatch.grid;
        pass.set_pipeline(&self.dispatch.pipeline.compute);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(x, y, z);
    }
}

impl Gpu {
    pub fn compile(&self, kernel: &Kernel) -> Result<Dispatch> {
        let count = kernel.operands.len();
        let (key, grid, params, first_base, bindings) = match (kernels::lower(kernel, &self.hardware), &kernel.body) {
            (Some(mut lowered), _) => {
                let height = lowered.groups.div_ceil(self.hardware.grid_side);
                let grid = [lowered.groups.div_ceil(height) as u32, height as u32, 1];
                lowered.params[1] = grid[0];
                (Key::Kernel(lowered.variant), grid, lowered.params, lowered.first_base, lowered.bindings)
            }
            (None, Body::Shader(shader)) => (
                Key::User(shader.source.clone(), count - 1),
                shader.workgroups,
                Vec::new(),
                0,
                (0..count).map(Some).collect(),
            ),
            (None, _) => unreachable!("only a user's shader is not lowered"),
        };
        let place = |(place, operand): (usize, &crate::kernel::Operand)| Placed {
            slot: operand.slot,
            binds: bindings[place].is_some() && !bindings[..place].contains(&bindings[place]),
            element_bytes: element_bytes(operand.dtype) as i64,
            offset: operand.layout.offset,
            bounds: kernel.bounds(place),
            shift: operand.shift,
        };
        Ok(Dispatch {
            pipeline: self.pipeline(key)?,
            grid,
            params,
            first_base,
            operands: kernel.operands.iter().enumerate().map(place).collect(),
            scalars: kernel.scalars.clone(),
            cost: fit::cost(kernel),
            summary: kernel.summary(element_bytes),
        })
    }

    /// Submits the dispatches, in as few batches as their cost allows. A failure part-way is in the verdict.
    pub fn run(
        &self,
        dispatches: &[Dispatch],
        slots: &[&Buffer],
        arguments: &[u32],
        mut profile: Option<&mut Profile>,
    ) -> Result<Option<Verdict>> {
        self.check_alive()?;
        self.pool.counters(|counters| counters.dispatches += dispatches.len() as u64);
        let (outcome, verdict) = self.watch(|| {
            let mut rest = dispatches;
            while !rest.is_empty() {
                let mut cost = 0.0;
                let affordable = rest.iter().take(MAX_SUBMIT_DISPATCHES).take_while(|dispatch| {
                    cost += dispatch.cost;
                    cost <= self.hardware.submit_cost
                });
                let batch;
                (batch, rest) = rest.split_at(affordable.count().max(1));
                self.run_batch(batch, slots, arguments, profile.as_deref_mut())?;
            }
            Ok(())
        });
        Ok(if outcome.is_err() { Verdict::of(std::future::ready(outcome)) } else { verdict })
    }

    fn run_batch(
        &self,
        batch: &[Dispatch],
        slots: &[&Buffer],
        arguments: &[u32],
        profile: Option<&mut Profile>,
    ) -> Result<()> {
        let started = profile.is_some().then(web_time::Instant::now);
        let mut stream = self.stream.lock();
        let discards = self.pool.discards();
        if std::mem::replace(&mut stream.discards, discards) != discards || stream.bind_groups.len() >= MAX_BIND_GROUPS
        {
            stream.bind_groups.clear();
        }
        let padded =
            |dispatch: &Dispatch| (size_of_val(&dispatch.params[..]) as u64).next_multiple_of(WINDOW_ALIGNMENT);
        let params = self.params_buffer(&mut stream, batch.iter().map(padded).sum())?;
        let (mut words, mut bound) = (Vec::new(), Vec::with_capacity(batch.len()));
        for dispatch in batch {
            bound.push(Bound {
                dispatch,
                bind_group: self.bind(&mut stream, dispatch, slots, arguments, &params, &mut words)?,
            });
            words.resize(words.len().next_multiple_of(WINDOW_ALIGNMENT as usize / 4), 0);
        }
        self.queue.write_buffer(&params, 0, bytemuck::cast_slice(&words));
        if let Some((profile, started)) = profile.zip(started) {
            return self.submit_timed(stream, &bound, profile, started);
        }
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        bound.iter().for_each(|bound| bound.encode(&mut pass));
        drop(pass);
        self.submit(&mut stream, Some(encoder.finish()));
        Ok(())
    }

    fn params_buffer(&self, stream: &mut Stream, bytes: u64) -> Result<wgpu::Buffer> {
        if let Some(buffer) = stream.params.as_ref().filter(|buffer| buffer.size() >= bytes) {
            return Ok(buffer.clone());
        }
        stream.bind_groups.clear();
        let usage = wgpu::BufferUsages::UNIFORM | wgpu::BufferUsages::COPY_DST;
        Ok(stream.params.insert(self.new_buffer(bytes.max(1 << 18).next_power_of_two(), usage)?).clone())
    }

    /// Appends the dispatch's parameters to `words`, and gives its bind group.
    fn bind(
        &self,
        stream: &mut Stream,
        dispatch: &Dispatch,
        slots: &[&Buffer],
        arguments: &[u32],
        params: &wgpu::Buffer,
        words: &mut Vec<u32>,
    ) -> Result<wgpu::BindGroup> {
        let (start, is_users) = (words.len(), dispatch.params.is_empty());
        words.extend(&dispatch.params);
        let mut windows: SmallVec<[(&wgpu::Buffer, Window); 8]> = SmallVec::new();
        windows.extend((!is_users).then_some((params, (u64::MAX, 4 * start as u64, 4 * dispatch.params.len() as u64))));
        let mut data: SmallVec<[u32; 16]> = SmallVec::new();
        for operand in &dispatch.operands {
            let shift = operand.shift.map_or(0, |argument| i64::from(arguments[argument]));
            let mut window_start = 0;
            if let Some(buffer) = operand.slot.map(|slot| slots[slot]) {
                let [low, end] =
                    [operand.bounds.0, operand.bounds.1 + 1].map(|at| ((at + shift) * operand.element_bytes) as u64);
                window_start =
                    if end <= self.hardware.binding_bytes { 0 } else { low / WINDOW_ALIGNMENT * WINDOW_ALIGNMENT };
                let window_end = (window_start + self.hardware.binding_bytes).min(buffer.bytes / 4 * 4);
                if low > end || end > window_end {
                    return Err(Error::Device {
                        message: format!("{} reaches outside its buffer", dispatch.summary.name),
                    });
                }
                let size = if is_users { end.next_multiple_of(4) } else { window_end - window_start };
                windows.extend(operand.binds.then_some((&buffer.buffer, (buffer.id, window_start, size))));
            }
            data.push((operand.offset + shift - window_start as i64 / operand.element_bytes) as u32);
        }
        if !is_users {
            data.extend(dispatch.scalars.iter().map(|&argument| arguments[argument]));
            words[start + dispatch.first_base..][..data.len()].copy_from_slice(&data);
        }

        let layout = &dispatch.pipeline.layout;
        let key = (layout.clone(), windows.iter().map(|&(_, window)| window).collect());
        let build = || {
            self.pool.counters(|counters| counters.bind_groups_built += 1);
            let entry = |(binding, &(buffer, (_, offset, size))): (u32, &(_, Window))| wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                    buffer,
                    offset,
                    size: NonZero::new(size),
                }),
            };
            let entries: Vec<_> = (0..).zip(&windows).map(entry).collect();
            self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries })
        };
        Ok(stream.bind_groups.entry(key).or_insert_with(build).clone())
    }

    pub(super) fn submit(&self, stream: &mut Stream, commands: Option<wgpu::CommandBuffer>) {
        self.pool.counters(|counters| counters.submits += 1);
        stream.staged_bytes = 0;
        stream.in_flight.extend(self.queue.submit(commands));
        let excess = stream.in_flight.len().saturating_sub(MAX_IN_FLIGHT);
        stream.in_flight.drain(..excess).for_each(|oldest| self.wait_for(oldest));
    }

    /// Lets the driver free the buffers that the pool has discarded.
    pub(super) fn release_dropped_buffers(&self) {
        let mut stream = self.stream.lock();
        stream.bind_groups.clear();
        self.watch(|| self.submit(&mut stream, None));
        stream.in_flight.drain(..).for_each(|submit| self.wait_for(submit));
    }
}
