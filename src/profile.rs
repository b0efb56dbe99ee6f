//! Where a device's time went, kernel by kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::time::Duration;

use serde_json::json;
use web_time::Instant;

use crate::kernel::Summary;
use crate::{Error, Result};

/// The result of [`Device::profile`](crate::Device::profile). It displays as a table by kernel.
///
/// ```
/// # use tilegrad::{Device, Tensor};
/// let device = Device::gpu()?;
/// let x = Tensor::randn([64, 64], &device)?;
/// let (product, profile) = device.profile(|| x.matmul(&x)?.eval())?;
/// product?;
/// assert!(profile.to_string().contains("matmul"));
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Profile {
    started: Instant,
    elapsed: Duration,
    totals: BTreeMap<String, Total>,
    events: Vec<Event>,
    pipelines: BTreeSet<u64>,
}

/// A long run's trace keeps this many events; the table counts them all.
const MAX_EVENTS: usize = 500_000;

#[derive(Clone, Debug, Default)]
struct Total {
    counts: KernelCounts,
    device: Duration,
    host: Duration,
}

/// What all the runs of one kernel did, as [`Counters`](crate::Counters) counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelCounts {
    /// How often it ran.
    pub dispatches: u64,
    /// The floating-point operations of its matmuls, convolutions or attention.
    pub flops: u64,
    /// The part of `flops` that ran on tensor cores.
    pub tensor_core_flops: u64,
    /// The bytes that it read and wrote.
    pub moved_bytes: u64,
}

/// One run of a kernel, which took `host` to launch.
pub(crate) struct Run {
    pub summary: Summary,
    pub start: Instant,
    pub length: Duration,
    pub host: Duration,
}

#[derive(Clone, Debug)]
struct Event {
    name: String,
    on_device: bool,
    start: Duration,
    length: Duration,
}

impl Profile {
    pub(crate) fn start() -> Self {
        Self {
            started: Instant::now(),
            elapsed: Duration::ZERO,
            totals: BTreeMap::new(),
            events: Vec::new(),
            pipelines: BTreeSet::new(),
        }
    }

    pub(crate) fn finish(self) -> Self {
        Self { elapsed: self.started.elapsed(), ..self }
    }

    /// Each kernel's name and counts. The names are for people to read, and may change.
    pub fn kernels(&self) -> impl Iterator<Item = (&str, KernelCounts)> {
        self.totals.iter().filter(|(name, _)| !name.starts_with('(')).map(|(name, total)| (&**name, total.counts))
    }

    /// How many different shaders ran.
    pub fn pipelines(&self) -> usize {
        self.pipelines.len()
    }

    pub(crate) fn kernel(&mut self, Run { summary, start, length, host }: Run) {
        self.pipelines.extend(summary.pipeline);
        let total = self.totals.entry(summary.name.clone()).or_default();
        total.counts.dispatches += 1;
        total.device += length;
        total.host += host;
        total.counts.flops += summary.flops;
        total.counts.tensor_core_flops += summary.tensor_core_flops();
        total.counts.moved_bytes += summary.bytes;
        self.event(&summary.name, true, start, length);
    }

    /// Records work on the host, from `start` until now.
    pub(crate) fn host(&mut self, name: &str, start: Instant) {
        let total = self.totals.entry(format!("({name})")).or_default();
        total.counts.dispatches += 1;
        total.host += start.elapsed();
        self.event(name, false, start, start.elapsed());
    }

    fn event(&mut self, name: &str, on_device: bool, start: Instant, length: Duration) {
        if self.events.len() < MAX_EVENTS {
            self.events.push(Event { name: name.into(), on_device, start: start - self.started, length });
        }
    }

    /// Writes the timeline in Chrome's trace format, which <https://ui.perfetto.dev> opens.
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let microseconds = |time: Duration| time.as_secs_f64() * 1e6;
        let tracks = ["host", "device"].into_iter().enumerate().map(|(track, name)| {
            json!({ "ph": "M", "name": "thread_name", "pid": 1, "tid": track + 1, "args": { "name": name } })
        });
        let events = self.events.iter().map(|Event { name, on_device, start, length }| {
            let track = 1 + u8::from(*on_device);
            json!({ "ph": "X", "name": name, "pid": 1, "tid": track, "ts": microseconds(*start), "dur": microseconds(*length) })
        });
        let lines: Vec<String> = tracks.chain(events).map(|event| event.to_string()).collect();
        std::fs::write(&path, format!("{{\"traceEvents\":[\n{}\n]}}\n", lines.join(",\n")))
            .map_err(|error| Error::file(path, error))
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ms = |time: Duration| time.as_secs_f64() * 1e3;
        let mut rows: Vec<_> = self.totals.iter().collect();
        rows.sort_by_key(|(_, total)| std::cmp::Reverse((total.device, total.host)));
        let busy: Duration = rows.iter().map(|(_, total)| total.device).sum();
        writeln!(f, "  calls  device ms   share           rate    host ms  kernel")?;
        for (name, Total { counts, device, host }) in rows {
            let calls = counts.dispatches;
            let flops = counts.flops as f64;
            let bytes = counts.moved_bytes as f64;
            let rate = match (device.is_zero(), flops > 0.0) {
                (true, _) => String::new(),
                (_, true) => format!("{:.1} GFLOP/s", flops / ms(*device) / 1e6),
                (_, false) => format!("{:.1} GB/s   ", bytes / ms(*device) / 1e6),
            };
            let share = 100.0 * ms(*device) / ms(busy).max(f64::MIN_POSITIVE);
            writeln!(f, "{calls:7} {:10.3} {share:6.1}% {rate:>14} {:10.3}  {name}", ms(*device), ms(*host))?;
        }
        write!(f, "kernels ran for {:.3} ms of {:.3} ms", ms(busy), ms(self.elapsed))
    }
}
