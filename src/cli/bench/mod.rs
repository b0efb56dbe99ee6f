//! `tilegrad bench`.

pub mod cases;
mod dry_run;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::Device;
use crate::cli::terminal::Terminal;
use crate::commands::{DeviceArgs, DeviceChoice, DryRun};
use cases::{Case, DEFAULT_CASES, PreparedCase, Work};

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
    /// Compute nothing, and count the work of one steady-state run on a GPU of this class: nvidia, amd, intel, apple or
    /// browser. With gpu, the GPU that --device picks compiles every shader
    #[arg(long, value_name = "CLASS|gpu")]
    dry_run: Option<DryRun>,
    #[command(flatten)]
    device: DeviceArgs,
}

struct Timing {
    /// In milliseconds, fastest first.
    runs: Vec<f64>,
    first_run: Duration,
    work: Option<Work>,
}

struct Throughput {
    value: f64,
    unit: &'static str,
    json_key: &'static str,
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
        let columns: String = devices.iter().map(|device| format!("{:>12} ms{:17}", device_kind(device), "")).collect();
        let speedup = if devices.len() > 1 { "  gpu's speed" } else { "" };
        let heading = format!("{:width$}{columns}{speedup}", "case");
        say!("{}", heading.trim_end());
    }
    for case in &args.cases {
        let mut timings = Vec::new();
        for device in &devices {
            let mut prepared = case.prepare(device)?;
            let timing = args.device.profiled(device, &Terminal::default(), || Timing::of(&mut prepared))?;
            if args.json {
                say!("{}", timing.json(case, device));
            }
            timings.push(timing);
        }
        if !args.json {
            let cells: String = timings.iter().map(Timing::cells).collect();
            let speedup = match &timings[..] {
                [gpu, cpu] => format!("{:12.2}×", cpu.median() / gpu.median()),
                _ => String::new(),
            };
            let row = format!("{:width$}{cells}{speedup}", case.name);
            say!("{}", row.trim_end());
        }
    }
    Ok(())
}

fn device_kind(device: &Device) -> &'static str {
    if device.adapter().is_some() { "gpu" } else { "cpu" }
}

impl Timing {
    fn of(prepared: &mut PreparedCase) -> Result<Self> {
        let mut runs = Vec::new();
        let begun = Instant::now();
        while runs.len() < MIN_RUNS || (runs.len() < MAX_RUNS && begun.elapsed() < ENOUGH_TIME) {
            let start = Instant::now();
            let _result = prepared.run()?;
            runs.push(start.elapsed().as_secs_f64() * 1e3);
        }
        runs.sort_by(f64::total_cmp);
        Ok(Self { runs, first_run: prepared.first_run, work: prepared.work })
    }

    fn median(&self) -> f64 {
        self.runs[self.runs.len() / 2].midpoint(self.runs[(self.runs.len() - 1) / 2])
    }

    fn throughput(&self) -> Option<Throughput> {
        let billions_a_second = |count: f64| count / self.median() / 1e6;
        self.work.map(|work| match work {
            Work::Flops(count) => {
                Throughput { value: billions_a_second(count), unit: "GFLOP/s", json_key: "gflop_per_s" }
            }
            Work::Bytes(count) => Throughput { value: billions_a_second(count), unit: "GB/s", json_key: "gb_per_s" },
        })
    }

    fn cells(&self) -> String {
        let rate = self.throughput().map(|rate| format!("{:9.1} {}", rate.value, rate.unit));
        format!("{:15.3}{:17}", self.median(), rate.unwrap_or_default())
    }

    fn json(&self, case: &Case, device: &Device) -> serde_json::Value {
        let rounded = |number: f64| (number * 1e4).round() / 1e4;
        let mut line = json!({
            "case": case.name, "device": device_kind(device), "adapter": device.to_string(),
            "median_ms": rounded(self.median()), "min_ms": rounded(self.runs[0]),
            "first_ms": rounded(self.first_run.as_secs_f64() * 1e3), "iters": self.runs.len(),
        });
        if let Some(rate) = self.throughput() {
            line[rate.json_key] = json!(rounded(rate.value));
        }
        line
    }
}
