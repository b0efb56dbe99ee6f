//! The order of submits, and how far the host may run ahead. Nothing waits for the device while holding a lock.

use std::collections::VecDeque;

use futures_intrusive::channel::shared::OneshotSender;

use super::bind::BindGroups;
use super::dispatch::Params;
use super::pace::Pace;
use super::queries::Queries;
use super::receipts::Receipts;
use super::{Gpu, Hardware};

/// Between plans and uploads, the host is at most this many submits ahead of the device.
const MAX_IN_FLIGHT: usize = 8;

pub(super) struct Stream {
    pub bind_groups: BindGroups,
    /// While the pool lends, every plan uses these, so that plans of several sizes share bind groups as they do buffers.
    pub shared_params: Option<Params>,
    pub pace: Pace,
    pub receipts: Option<Receipts>,
    /// Made by the first batch that is profiled.
    pub queries: Option<Queries>,
    /// A batch that waits to share a submit with the read of its result. It goes before any other work.
    pub held: Option<wgpu::CommandBuffer>,
    /// Copies of the held batch's results.
    pub after_held: Option<wgpu::CommandEncoder>,
    /// The flags of checks that have yet to be read, and where each is to go.
    pub flag_table: Option<wgpu::Buffer>,
    pub waiting_flags: Vec<OneshotSender<u32>>,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    /// Copies from the host, which go at the start of the next submit.
    pub uploads: Option<wgpu::CommandEncoder>,
    pub staged_bytes: usize,
}

impl Stream {
    pub fn new(device: &wgpu::Device, hardware: &Hardware) -> Self {
        Self {
            bind_groups: BindGroups::default(),
            shared_params: None,
            pace: Pace::new(hardware.policy.rate),
            receipts: hardware.can.silent_failures.then(|| Receipts::new(device)),
            queries: None,
            held: None,
            after_held: None,
            flag_table: None,
            waiting_flags: Vec::new(),
            in_flight: VecDeque::new(),
            uploads: None,
            staged_bytes: 0,
        }
    }
}

impl Gpu {
    /// Submits the uploads and the held batch, with `commands` after them.
    pub(super) fn submit(&self, stream: &mut Stream, commands: Option<wgpu::CommandBuffer>) {
        self.pool.counters(|counters| counters.submits += 1);
        stream.staged_bytes = 0;
        let uploads = stream.uploads.take().map(wgpu::CommandEncoder::finish);
        let after_held = stream.after_held.take().map(wgpu::CommandEncoder::finish);
        let all = [uploads, stream.held.take(), after_held, commands];
        stream.in_flight.extend(self.queue.submit(all.into_iter().flatten()));
    }

    pub(super) fn submit_held(&self, stream: &mut Stream) {
        if stream.held.is_some() {
            self.submit(stream, None);
        }
    }

    /// Blocks if the host is too many submits ahead of the device.
    pub fn throttle(&self) {
        self.wait_until_in_flight(MAX_IN_FLIGHT);
    }

    pub(super) fn wait_until_in_flight(&self, most: usize) {
        let newest_excess = {
            let in_flight = &mut self.stream.lock().in_flight;
            in_flight.drain(..in_flight.len().saturating_sub(most)).next_back()
        };
        if let Some(submit) = newest_excess {
            self.wait_for(submit);
        }
    }

    /// Lets the driver free the buffers that the pool has discarded, which bind groups and running work may hold.
    pub(super) fn release_dropped_buffers(&self) {
        self.watch(|| {
            let stream = &mut *self.stream.lock();
            stream.bind_groups.clear();
            self.submit(stream, None);
        });
        self.wait_until_in_flight(0);
    }
}
