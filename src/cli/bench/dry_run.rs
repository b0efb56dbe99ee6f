//! `tilegrad bench --dry-run`: counts the GPU work of one steady-state run of a case, without computing it.

use std::time::Instant;

use anyhow::Result;
use serde_json::{Value, json};

use super::Args;
use super::cases::Case;
use crate::commands::DryRun;
use crate::{Counters, Device, KernelCounts, Profile};

const TIMED_RUNS: usize = 7;

struct Counts {
    before: Counters,
    after: Counters,
    profile: Profile,
    host_ms: f64,
}

pub fn run(target: DryRun, args: &Args) -> Result<()> {
    let width = args.cases.iter().map(|case| case.name.len()).max().unwrap_or(0).max(4);
    if !args.json {
        say!(
            "{:width$}  dispatches  submits  pipelines      GFLOP  on tensor cores   GB moved  peak GiB   host ms",
            "case"
        );
    }
    for case in &args.cases {
        let device = args.device.open_dry(target)?;
        let counts = Counts::of(case, &device)?;
        let by_kernel = args.device.profile.is_some();
        if args.json {
            say!("{}", counts.json(case, &device, by_kernel));
        } else {
            say!("{:width$}{}", case.name, counts.row());
            for (name, kernel) in counts.profile.kernels().filter(|_| by_kernel) {
                let KernelCounts { dispatches, flops, tensor_core_flops, moved_bytes, .. } = kernel;
                say!(
                    "{:width$}{dispatches:12}{:20}{}  {name}",
                    "",
                    "",
                    work_cells(flops, tensor_core_flops, moved_bytes)
                );
            }
        }
        if let Some(Some(path)) = &args.device.profile {
            counts.profile.write_trace(path)?;
        }
    }
    Ok(())
}

/// The table's cells for GFLOP, the share of them on tensor cores, and GB moved.
fn work_cells(flops: u64, on_tensor_cores: u64, bytes: u64) -> String {
    let share = 100.0 * on_tensor_cores as f64 / flops.max(1) as f64;
    format!("{:11.1}{share:16.1}%{:11.3}", flops as f64 / 1e9, bytes as f64 / 1e9)
}

impl Counts {
    fn of(case: &Case, device: &Device) -> Result<Self> {
        let mut prepared = case.prepare_unchecked(device)?;
        let mut times = Vec::new();
        for _ in 0..TIMED_RUNS {
            let start = Instant::now();
            drop(prepared.run()?);
            times.push(start.elapsed().as_secs_f64() * 1e3);
        }
        times.sort_by(f64::total_cmp);
        device.reset_peak_bytes();
        let before = device.counters();
        let (outcome, profile) = device.profile(|| prepared.run().map(drop))?;
        outcome?;
        Ok(Self { before, after: device.counters(), profile, host_ms: times[TIMED_RUNS / 2] })
    }

    /// How much a counter rose during the profiled run.
    fn delta(&self, counter: fn(&Counters) -> u64) -> u64 {
        counter(&self.after) - counter(&self.before)
    }

    fn row(&self) -> String {
        let dispatches = self.delta(|x| x.dispatches);
        let submits = self.delta(|x| x.submits);
        let work =
            work_cells(self.delta(|x| x.flops), self.delta(|x| x.tensor_core_flops), self.delta(|x| x.moved_bytes));
        let pipelines = self.profile.pipelines();
        let peak = self.after.peak_bytes as f64 / f64::from(1 << 30);
        format!("{dispatches:12}{submits:9}{pipelines:11}{work}{peak:10.2}{:10.2}", self.host_ms)
    }

    fn json(&self, case: &Case, device: &Device, by_kernel: bool) -> Value {
        let mut line = json!({
            "case": case.name, "adapter": device.to_string(),
            "class": device.adapter().map(|adapter| adapter.class.to_string()),
            "dispatches": self.delta(|x| x.dispatches), "submits": self.delta(|x| x.submits),
            "pipelines": self.profile.pipelines(), "flops": self.delta(|x| x.flops),
            "tensor_core_flops": self.delta(|x| x.tensor_core_flops), "bytes": self.delta(|x| x.moved_bytes),
            "peak_bytes": self.after.peak_bytes, "bind_groups_built": self.delta(|x| x.bind_groups_built),
            "plans_built": self.delta(|x| x.plans_built), "pipelines_built": self.delta(|x| x.pipelines_built),
            "buffers_built": self.delta(|x| x.allocations), "host_ms": (self.host_ms * 1e3).round() / 1e3,
        });
        if by_kernel {
            let kernel = |(name, counts): (&str, KernelCounts)| {
                json!({
                    "kernel": name, "dispatches": counts.dispatches, "flops": counts.flops,
                    "tensor_core_flops": counts.tensor_core_flops, "bytes": counts.moved_bytes,
                })
            };
            line["kernels"] = self.profile.kernels().map(kernel).collect();
        }
        line
    }
}
