//! Timing each dispatch with timestamp queries, for a profile.

use std::time::Duration;

use web_time::Instant;

use super::dispatch::Bound;
use super::queries::Queries;
use super::submit::Stream;
use super::{Gpu, block_on};
use crate::kernel::Summary;
use crate::profile::Run;
use crate::{Error, Result};

/// A batch whose times are yet to be read.
pub struct Timings {
    summaries: Vec<Summary>,
    /// A dry run has none.
    timestamps: Option<wgpu::Buffer>,
    encoded: Instant,
    /// What it took to encode one dispatch.
    host: Duration,
}

impl Gpu {
    pub fn check_can_profile(&self) -> Result<()> {
        block_on("profile", async { Ok(()) })?;
        if !self.is_dry_run() && !self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Err(Error::invalid("profile", format!("{} has no timestamp queries", self.info)));
        }
        Ok(())
    }

    pub(super) fn encode_timed(&self, stream: &mut Stream, batch: &[Bound]) -> Result<Timings> {
        let started = Instant::now();
        let timestamps = if self.is_dry_run() {
            self.encode(stream, batch);
            None
        } else {
            Some(self.encode_apart(stream, batch)?)
        };
        let summaries = batch.iter().map(|bound| bound.dispatch.summary.clone()).collect();
        Ok(Timings { summaries, timestamps, encoded: Instant::now(), host: started.elapsed() / batch.len() as u32 })
    }

    /// Puts each dispatch in a pass of its own, and gives the buffer that their timestamps will be in.
    fn encode_apart(&self, stream: &mut Stream, batch: &[Bound]) -> Result<wgpu::Buffer> {
        let count = 2 * batch.len() as u32;
        let queries = stream.queries.get_or_insert_with(|| Queries::new(&self.device));
        let places = queries.take(count);
        let resolved =
            self.new_buffer(8 * u64::from(count), wgpu::BufferUsages::QUERY_RESOLVE | wgpu::BufferUsages::COPY_SRC)?;
        let mut encoder = self.device.create_command_encoder(&Default::default());
        for (place, bound) in places.clone().step_by(2).zip(batch) {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set: &queries.set,
                beginning_of_pass_write_index: Some(place),
                end_of_pass_write_index: Some(place + 1),
            });
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
            bound.encode(&mut pass);
            if let Some(receipts) = &mut stream.receipts {
                receipts.sign(&mut pass);
            }
        }
        encoder.resolve_query_set(&queries.set, places, &resolved, 0);
        stream.held = Some(encoder.finish());
        Ok(resolved)
    }

    /// Waits for a timed batch, and gives the time of each dispatch.
    pub fn runs_of(&self, timings: Timings) -> Result<Vec<Run>> {
        let Timings { summaries, timestamps, encoded, host } = timings;
        let ticks: Vec<u64> = match timestamps {
            Some(buffer) => {
                let copy = self.start_copy(&buffer, 0..buffer.size(), None);
                bytemuck::pod_collect_to_vec(&block_on("profile", self.drive(copy))?)
            }
            None => vec![0; 2 * summaries.len()],
        };
        let period = f64::from(self.queue.get_timestamp_period());
        let between = |from: u64, to: u64| Duration::from_nanos((to.saturating_sub(from) as f64 * period) as u64);
        let run = |(summary, times): (Summary, &[u64])| Run {
            summary,
            start: encoded + between(ticks[0], times[0]),
            length: between(times[0], times[1]),
            host,
        };
        Ok(summaries.into_iter().zip(ticks.chunks(2)).map(run).collect())
    }
}
