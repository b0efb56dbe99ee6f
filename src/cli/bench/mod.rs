//! `tilegrad bench`.

pub mod cases;
mod dry_run;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::Device;
use crate::cli::terminal::Terminal;
use crate::commands::{DeviceArgs, DeviceChoice, DryRun};
use cases::{Case, DEFAULT_CASES, Ready, Work};

/// A case runs at least `MIN_RUNS` times, and then until `ENOUGH_TIME` has passed or it has run `MAX_RUNS` times.
const MIN_RUNS: usize = 7;
const MAX_RUNS: usize = 200;
const ENOUGH_TIME: Duration = Duration::from_secs(1);

/// Time kernels and training steps, on the GPU and the CPU side by side, or on one --device
///
/// Each result is checked before it is timed. A timed run records the ops, runs them and waits for the device.
#[derive(clap::Args)]
pub struct Args {
    /// The cases, at any size: matmul_768, matmul_100x200x300_nt, matmul_4k_f16, softmax_1000, mul_16m
    #[arg(value_name = "CASE", default_values = DEFAULT_CASES.split(' '))]
    cases: Vec<Case>,
    /// Print one line of JSON for each case and device
    #[arg(long)]
    json: bool,
    /// Compute nothing, and count what one steady run asks of a card of this class: nvidia, amd, intel, apple or
    /// browser. With gpu, the adapter that --device picks builds every shader
    #[arg(long, value_name = "CLASS|gpu")]
    dry_run: Option<DryRun>,
    #[command(flatten)]
    device: DeviceArgs,
}

struct Timing {
    /// In milliseconds, fastest first.
    runs: Vec<f64>,
    first: Duration,
    work: Option<Work>,
}

pub fn run(args: &Args) -> Result<()> {
    let profiling = args.device.profile.is_some();
    let traces = matches!(args.device.profile, Some(Some(_)));
    ensure!(
        !traces || args.cases.len() == 1,
        "--profile FILE writes the trace of one case; name one, such as mlp_step"
    );
    if let Some(target) = args.dry_run {
        return dry_run::run(target, args);
    }
    let mut devices = vec![args.device.open()?];
    if args.device.device.is_none() && !profiling {
        devices.push(args.device.open_choice(&DeviceChoice::Cpu)?);
    }
    let width = args.cases.iter().map(|case| case.name.len()).max().unwrap_or(0);
    if !args.json {
        if let Some(adapter) = devices[0].adapter() {
            say!("gpu: {adapter}");
        }
        let columns: String = devices.iter().map(|device| format!("{:>12} ms{:17}", kind(device), "")).collect();
        say!(
            "{}",
            format!("{:width$}{columns}{}", "case", if devices.len() > 1 { "  gpu's speed" } else { "" }).trim_end()
        );
    }
    for case in &args.cases {
        let mut timings = Vec::new();
        for device in &devices {
            let mut ready = case.prepare(device)?;
            let timing = args.device.profiled(device, &Terminal::default(), || Timing::of(&mut ready))?;
            if args.json {
                say!("{}", timing.json(case, device));
            }
            timings.push(timing);
        }
        if !args.json {
            let cells: String = timings.iter().map(Timing::cells).collect();
            let ratio = timings.get(1).map(|cpu| format!("{:12.2}×", cpu.median() / timings[0].median()));
            say!("{}", format!("{:width$}{cells}{}", case.name, ratio.unwrap_or_default()).trim_end());
        }
    }
    Ok(())
}

fn kind(device: &Device) -> &'static str {
    if device.adapter().is_some() { "gpu" } else { "cpu" }
}

impl Timing {
    fn of(ready: &mut Ready) -> Result<Self> {
        let mut runs = Vec::new();
        let begun = Instant::now();
        while runs.len() < MIN_RUNS || (runs.len() < MAX_RUNS && begun.elapsed() < ENOUGH_TIME) {
            let start = Instant::now();
            let _result = ready.run()?;
            runs.push(start.elapsed().as_secs_f64() * 1e3);
        }
        runs.sort_by(f64::total_cmp);
        Ok(Self { runs, first: ready.first, work: ready.work })
    }

    fn median(&self) -> f64 {
        self.runs[self.runs.len() / 2].midpoint(self.runs[(self.runs.len() - 1) / 2])
    }

    /// The rate, its unit, and its key in JSON.
    fn rate(&self) -> Option<(f64, &'static str, &'static str)> {
        let billions_a_second = |count: f64| count / self.median() / 1e6;
        self.work.map(|work| match work {
            Work::Flops(count) => (billions_a_second(count), "GFLOP/s", "gflop_per_s"),
            Work::Bytes(count) => (billions_a_second(count), "GB/s", "gb_per_s"),
        })
    }

    fn cells(&self) -> String {
        let rate = self.rate().map(|(rate, unit, _)| format!("{rate:9.1} {unit}"));
        format!("{:15.3}{:17}", self.median(), rate.unwrap_or_default())
    }

    fn json(&self, case: &Case, device: &Device) -> serde_json::Value {
        let rounded = |number: f64| (number * 1e4).round() / 1e4;
        let mut line = json!({
            "case": case.name, "device": kind(device), "adapter": device.to_string(),
            "median_ms": rounded(self.median()), "min_ms": rounded(self.runs[0]),
            "first_ms": rounded(self.first.as_secs_f64() * 1e3), "iters": self.runs.len(),
        });
        if let Some((rate, _, key)) = self.rate() {
            line[key] = json!(rounded(rate));
        }
        line
    }
}
