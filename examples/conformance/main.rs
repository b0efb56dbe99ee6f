//! Runs files of conformance cases, small programs with known answers, through the public API.
//!
//! `cargo run --release --example conformance -- --device gpu FILE…`

mod case;

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use tilegrad::{AdapterClass, Device, DeviceOptions, Tiling};

use case::Case;

/// Runs conformance cases, one JSON object a line, and prints those that fail.
#[derive(Parser)]
struct Arguments {
    /// Where the cases run.
    #[arg(long, value_enum, default_value = "gpu")]
    device: DeviceKind,
    /// The shape of the GPU's kernels, in place of the adapter's default.
    #[arg(long, value_enum)]
    tiling: Option<TilingKind>,
    /// Choose kernels as for this class of adapter, such as nvidia, apple or browser.
    #[arg(long, value_name = "CLASS")]
    policy: Option<AdapterClass>,
    /// Use no optional features, and limits so low that small tensors take the split paths.
    #[arg(long)]
    constrained: bool,
    /// Run only the cases whose id holds this text.
    #[arg(long, value_name = "TEXT", default_value = "")]
    only: String,
    /// Run only every Nth of those, as a quick sample.
    #[arg(long, value_name = "N", default_value = "1")]
    every: NonZeroUsize,
    /// Print each plan and its WGSL.
    #[arg(long)]
    print_plans: bool,
    /// Files of cases.
    #[arg(required = true)]
    files: Vec<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeviceKind {
    Gpu,
    Cpu,
}

#[derive(Clone, Copy, ValueEnum)]
enum TilingKind {
    Workgroup,
    Register,
}

impl Arguments {
    fn open(&self) -> tilegrad::Result<Device> {
        let options = DeviceOptions::new().constrained(self.constrained).print_plans(self.print_plans);
        let options = self.policy.into_iter().fold(options, DeviceOptions::policy);
        let options = match self.tiling {
            Some(TilingKind::Workgroup) => options.tiling(Tiling::Workgroup),
            Some(TilingKind::Register) => options.tiling(Tiling::Register),
            None => options,
        };
        match self.device {
            DeviceKind::Gpu => Device::gpu_with(&options),
            DeviceKind::Cpu => Ok(Device::cpu_with(&options)),
        }
    }

    fn cases(&self) -> Result<Vec<Case>> {
        let mut cases = Vec::new();
        for file in &self.files {
            let text = std::fs::read_to_string(file).with_context(|| file.display().to_string())?;
            cases.extend(Case::parse_lines(&text).with_context(|| file.display().to_string())?);
        }
        cases.retain(|case| case.id.contains(&self.only));
        ensure!(!cases.is_empty(), "there are no cases to run");
        Ok(cases.into_iter().step_by(self.every.get()).collect())
    }
}

fn main() -> Result<ExitCode> {
    env_logger::init();
    let arguments = Arguments::parse();
    let cases = arguments.cases()?;
    let device = arguments.open()?;
    eprintln!("on {device}");
    let mut passed = 0;
    for case in &cases {
        let outcome = catch_unwind(AssertUnwindSafe(|| pollster::block_on(case.check(&device))));
        match outcome.unwrap_or_else(|_| Err("panicked".into())) {
            Ok(()) => passed += 1,
            Err(why) => println!("FAIL {}: {why}", case.id),
        }
    }
    println!("passed {passed} of {}", cases.len());
    Ok(if passed == cases.len() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
