//! `tilegrad tune`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::Device;
use crate::cli::device_args::{DeviceArgs, DeviceChoice};

/// Time the candidate kernels on an adapter, and keep the fastest for later runs
#[derive(clap::Args)]
pub struct Args {
    /// Write the results here, for `DeviceOptions::tuning_file`, rather than to the cache folder that every run reads
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let choice = args.device.device.clone().unwrap_or_default();
    ensure!(choice != DeviceChoice::Cpu, "only a GPU has kernels to tune");
    let options = args.out.iter().fold(args.device.options(&choice), |options, path| options.tuning_file(path));
    let device = Device::gpu_with(&options)?;
    say!("tuning {device}; run nothing else meanwhile");
    let mut wrong = Vec::new();
    let path = args.device.profiled(&device, || {
        Ok(device.tune(|tuned| {
            // A closed output is no reason to lose the results.
            let _ = writeln!(std::io::stdout(), "{:5.2}x  {:44}  {}", tuned.speedup, tuned.class, tuned.winner);
            wrong.extend(tuned.wrong.iter().map(|name| format!("{}: {name}", tuned.class)));
        })?)
    })?;
    say!("saved to {}", path.display());
    ensure!(wrong.is_empty(), "these kernels gave wrong results on {device}; please report it:\n{}", wrong.join("\n"));
    Ok(())
}
