//! Timing each dispatch with timestamp queries, for a profile.

use std::time::Duration;

use parking_lot::MutexGuard;
use web_time::Instant;

use super::launch::{Bound, Stream};
use super::{Gpu, block_on};
use crate::profile::Profile;
use crate::{Error, Result};

impl Gpu {
    pub fn check_can_profile(&self) -> Result<()> {
        block_on("profile", async { Ok(()) })?;
        if !self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::invalid("profile", format!("{} has no timestamp queries", self.info)));
        }
        Ok(())
    }

    /// Submits each dispatch in a pass of its own, waits, and adds their times to the profile.
    pub(super) fn submit_timed(
        &self,
        mut stream: MutexGuard<Stream>,
        batch: &[Bound],
        profile: &mut Profile,
        started: Instant,
    ) -> Result<()> {
        let count = 2 * batch.len() as u32;
        let queries = self.device.create_query_set(&wgpu::QuerySetDescriptor {
            label: None,
            ty: wgpu::QueryType::Timestamp,
            count,
        });
        let resolved =
            self.new_buffer(8 * u64::from(count), wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC)?;
        let mut encoder = self.device.create_command_encoder(&Default::default());
        for (index, bound) in (0..).zip(batch) {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set: &queries,
                beginning_of_pass_write_index: Some(2 * index),
                end_of_pass_write_index: Some(2 * index + 1),
            });
            bound.encode(
                &mut encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes }),
            );
        }
        encoder.resolve_query_set(&queries, 0..count, &resolved, 0);
        let commands = encoder.finish();
        let (submitted, host_share) = (Instant::now(), started.elapsed() / batch.len() as u32);
        self.submit(&mut stream, Some(commands));
        drop(stream);

        let words = block_on("profile", self.drive(self.start_copy(&resolved, 0..resolved.size())))?;
        let ticks: Vec<u64> = bytemuck::pod_collect_to_vec(&words);
        let period = f64::from(self.queue.get_timestamp_period());
        let between = |from: u64, to: u64| Duration::from_nanos((to.saturating_sub(from) as f64 * period) as u64);
        for (bound, times) in batch.iter().zip(ticks.chunks(2)) {
            let start = submitted + between(ticks[0], times[0]);
            profile.kernel(&bound.dispatch.summary, start, between(times[0], times[1]), host_share);
        }
        Ok(())
    }
}
