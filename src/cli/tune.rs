//! `tilegrad tune`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::Device;
use crate::cli::terminal::Terminal;
use crate::commands::{DeviceArgs, DeviceChoice};

/// Time the candidate kernels on a GPU, and keep the fastest for later runs
#[derive(clap::Args)]
pub struct Args {
    /// Write the results here, for `DeviceOptions::tuning_file`, rather than to the cache folder that every run reads
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let choice = args.device.choice();
    ensure!(choice != DeviceChoice::Cpu, "only a GPU has kernels to tune");
    let mut options = args.device.options(&choice)?;
    if let Some(path) = &args.out {
        options = options.tuning_file(path);
    }
    let device = Device::gpu_with(&options)?;
    say!("tuning {device}; run nothing else meanwhile");
    let mut wrong = Vec::new();
    let path = args.device.profiled(&device, &Terminal::default(), || {
        device.tune(|tuned| {
            // A closed output is no reason to lose the results.
            let _ = writeln!(std::io::stdout(), "{:5.2}x  {:44}  {}", tuned.speedup, tuned.class, tuned.winner);
            wrong.extend(tuned.wrong.iter().map(|name| format!("{}: {name}", tuned.class)));
        })
    })?;
    say!("saved to {}", path.display());
    ensure!(wrong.is_empty(), "these kernels gave wrong results on {device}; please report it:\n{}", wrong.join("\n"));
    Ok(())
}
