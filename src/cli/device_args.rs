//! The arguments that choose and set up a device, shared by the subcommands.

use std::convert::Infallible;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, ensure};

use crate::{AdapterClass, Device, DeviceOptions};

#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Device")]
pub struct DeviceArgs {
    /// Where to run: the best adapter, the CPU, or an adapter from `tilegrad devices` by index or part of its name
    #[arg(long, value_name = "gpu|cpu|INDEX|NAME")]
    pub device: Option<DeviceChoice>,
    /// Fail rather than hold more than this on the device, such as 512MiB or 2GB
    #[arg(long, value_name = "SIZE", value_parser = parse_bytes)]
    memory_budget: Option<u64>,
    /// Choose kernels as for this class of adapter: nvidia, amd, intel, apple, browser, other or lavapipe
    #[arg(long, value_name = "CLASS")]
    pub policy: Option<AdapterClass>,
    /// Multiply f16 matrices on tensor cores wherever the adapter has them, and not only where they are known to pay
    #[arg(long)]
    cooperative_matrices: bool,
    /// Never use tensor cores
    #[arg(long, conflicts_with = "cooperative_matrices")]
    no_cooperative_matrices: bool,
    /// Build every shader without bounds checks, and not only the tiles; the launcher still checks every range
    #[arg(long)]
    unchecked_bounds: bool,
    /// Print each new plan and its WGSL to standard error
    #[arg(long)]
    print_plans: bool,
    /// Time every kernel: print a table to standard error, and write a trace for Perfetto to FILE if given
    #[arg(long, value_name = "FILE")]
    pub profile: Option<Option<PathBuf>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    #[default]
    Gpu,
    Cpu,
    Index(usize),
    Name(String),
}

impl FromStr for DeviceChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.to_lowercase().as_str() {
            "gpu" => Self::Gpu,
            "cpu" => Self::Cpu,
            _ => text.parse().map_or_else(|_| Self::Name(text.to_owned()), Self::Index),
        })
    }
}

/// What `--dry-run` stands in for.
#[derive(Clone, Copy, Debug)]
pub enum DryRun {
    Class(AdapterClass),
    Adapter,
}

impl FromStr for DryRun {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("gpu") {
            return Ok(Self::Adapter);
        }
        text.parse().map(Self::Class).map_err(|error| format!("{error}, nor gpu"))
    }
}

impl DeviceArgs {
    /// Opens a device that computes nothing.
    pub fn open_dry(&self, target: DryRun) -> Result<Device> {
        let choice = self.device.clone().unwrap_or_default();
        let options = match target {
            DryRun::Class(class) => {
                let is_alone = self.device.is_none() && self.policy.is_none();
                ensure!(is_alone, "--dry-run {class} cannot be used with --device or --policy; --dry-run gpu can");
                self.options(&choice).dry_run(class)
            }
            DryRun::Adapter => {
                ensure!(choice != DeviceChoice::Cpu, "--dry-run gpu needs an adapter, not --device cpu");
                self.options(&choice).dry_run_on_adapter()
            }
        };
        Ok(Device::gpu_with(&options)?)
    }

    /// Opens the device that `--device` names, or the best adapter.
    pub fn open(&self) -> Result<Device> {
        self.open_choice(&self.device.clone().unwrap_or_default())
    }

    /// Opens `choice`, whatever `--device` says, with the other options.
    pub fn open_choice(&self, choice: &DeviceChoice) -> Result<Device> {
        let options = self.options(choice);
        Ok(if *choice == DeviceChoice::Cpu { Device::cpu_with(&options) } else { Device::gpu_with(&options)? })
    }

    /// The options that [`open_choice`](Self::open_choice) uses.
    pub fn options(&self, choice: &DeviceChoice) -> DeviceOptions {
        let mut options = DeviceOptions::new().print_plans(self.print_plans);
        if self.cooperative_matrices || self.no_cooperative_matrices {
            options = options.cooperative_matrices(self.cooperative_matrices);
        }
        if self.unchecked_bounds {
            options = options.unchecked_bounds(true);
        }
        if let Some(class) = self.policy {
            options = options.policy(class);
        }
        if let Some(bytes) = self.memory_budget {
            options = options.memory_budget(bytes);
        }
        match choice {
            DeviceChoice::Gpu | DeviceChoice::Cpu => options,
            DeviceChoice::Index(index) => options.adapter_index(*index),
            DeviceChoice::Name(name) => options.adapter_name(name),
        }
    }

    /// Runs `body`, under the profiler if `--profile` was given.
    pub fn profiled<R>(&self, device: &Device, body: impl FnOnce() -> Result<R>) -> Result<R> {
        let Some(path) = &self.profile else { return body() };
        // A path that cannot be written is better found before the work than after it.
        if let Some(path) = path {
            let probe = std::fs::File::options().append(true).create(true).open(path);
            probe.map_err(|error| crate::Error::file(path, error))?;
        }
        let (result, profile) = device.profile(body)?;
        note!("{profile}");
        path.iter().try_for_each(|path| profile.write_trace(path))?;
        result
    }
}

/// A number of bytes, with or without a unit. KB, MB and GB count in thousands; K, M, G and KiB, MiB, GiB in 1024s.
fn parse_bytes(text: &str) -> Result<u64, String> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.to_lowercase().as_str() {
        "" | "b" => Some(1_u64),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    match (number.trim().parse::<f64>(), unit) {
        (Ok(number), Some(unit)) if number > 0.0 => Ok((number * unit as f64) as u64),
        _ => Err("expected a size such as 512MiB or 2GB".to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_bytes;

    #[test]
    fn sizes_take_decimal_and_binary_units() {
        assert_eq!(
            ["100", "1.5 kB", "2M", "1GiB"].map(|text| parse_bytes(text).unwrap()),
            [100, 1500, 2 << 20, 1 << 30]
        );
        assert!(["", "-1", "0", "MB", "1 parsec", "nan"].iter().all(|text| parse_bytes(text).is_err()));
    }
}
