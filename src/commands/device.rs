//! The settings that choose and set up a device.

use std::convert::Infallible;
use std::path::PathBuf;
use std::str::FromStr;

use serde_json::{Map, Value, json};

use super::frontend::Frontend;
use super::values::{Bytes, from_text};
use crate::error::require;
use crate::setting::{COOPERATIVE_MATRICES, DEVICE, DRY_RUN, POLICY};
use crate::{AdapterClass, AdapterInfo, Device, DeviceOptions, Error, Result};

declare! {
    #[command(next_help_heading = "Device")]
    pub struct DeviceArgs {
        /// Where to run: gpu for the best GPU, cpu, or a GPU from `tilegrad devices` by its index or a part of its name
        #[arg(long, value_name = "gpu|cpu|INDEX|NAME")]
        device: Option<DeviceChoice>,
        /// The most device memory (VRAM) to use, such as 512MiB or 2GB
        #[arg(long, value_name = "SIZE")]
        memory_budget: Option<Bytes>,
        /// Choose kernels as for this class of GPU: nvidia, amd, intel, apple, browser, other or lavapipe
        #[arg(long, value_name = "CLASS")]
        policy: Option<AdapterClass>,
        /// Multiply f16 matrices on tensor cores wherever the GPU has them, and not only where they are known to pay
        #[arg(long)]
        cooperative_matrices: bool,
        /// Never use tensor cores
        #[arg(long, conflicts_with = "cooperative_matrices")]
        no_cooperative_matrices: bool,
        /// Build every shader without bounds checks, and not only the matmul tiles; the launcher still checks every range
        #[arg(long)]
        unchecked_bounds: bool,
        /// Print each new execution plan and its WGSL to standard error
        #[arg(long)]
        print_plans: bool,
        /// Time every kernel: print a table to standard error, and write a trace for Perfetto if a file is given
        #[arg(long, value_name = "FILE")]
        profile: Option<Option<PathBuf>>,
    }
}

from_text! {
    DeviceChoice => "int | str",
    DryRun => "str",
}

/// The choice of a flag and its opposite, if one was given.
pub(super) fn either(setting: crate::setting::Setting, yes: bool, no: bool) -> Result<Option<bool>> {
    require!(!(yes && no), "{setting} cannot be both on and off");
    Ok((yes || no).then_some(yes))
}

/// Where to run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The best GPU.
    #[default]
    Gpu,
    /// The CPU path.
    Cpu,
    /// A GPU by its place in the list.
    Index(usize),
    /// A GPU by a part of its name.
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

/// What a dry run stands in for.
#[derive(Clone, Copy, Debug)]
pub enum DryRun {
    /// A usual GPU of this class.
    Class(AdapterClass),
    /// The GPU that is here.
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
    /// The device that is asked for, or else the best GPU.
    pub fn choice(&self) -> DeviceChoice {
        self.device.clone().unwrap_or_default()
    }

    /// Opens a device that computes nothing.
    pub fn open_dry(&self, target: DryRun) -> Result<Device> {
        let options = self.options(&self.choice())?;
        let on_the_gpu = DRY_RUN.set_to("gpu");
        Device::gpu_with(&match target {
            DryRun::Class(class) => {
                require!(
                    self.device.is_none() && self.policy.is_none(),
                    "{} cannot be used with {DEVICE} or {POLICY}; {on_the_gpu} can",
                    DRY_RUN.set_to(class)
                );
                options.dry_run(class)
            }
            DryRun::Adapter => {
                require!(self.choice() != DeviceChoice::Cpu, "{on_the_gpu} needs a GPU, not {}", DEVICE.set_to("cpu"));
                options.dry_run_on_adapter()
            }
        })
    }

    /// Opens the [`choice`](Self::choice).
    pub fn open(&self) -> Result<Device> {
        self.open_choice(&self.choice())
    }

    /// Opens `choice`, whatever device was asked for, with the other settings.
    pub fn open_choice(&self, choice: &DeviceChoice) -> Result<Device> {
        let options = self.options(choice)?;
        if *choice == DeviceChoice::Cpu { Ok(Device::cpu_with(&options)) } else { Device::gpu_with(&options) }
    }

    /// The options that [`open_choice`](Self::open_choice) uses.
    pub fn options(&self, choice: &DeviceChoice) -> Result<DeviceOptions> {
        let mut options = DeviceOptions::new().print_plans(self.print_plans);
        if let Some(is_on) = either(COOPERATIVE_MATRICES, self.cooperative_matrices, self.no_cooperative_matrices)? {
            options = options.cooperative_matrices(is_on);
        }
        if self.unchecked_bounds {
            options = options.unchecked_bounds(true);
        }
        if let Some(class) = self.policy {
            options = options.policy(class);
        }
        if let Some(bytes) = self.memory_budget {
            options = options.memory_budget(bytes.get());
        }
        Ok(match choice {
            DeviceChoice::Gpu | DeviceChoice::Cpu => options,
            DeviceChoice::Index(index) => options.adapter_index(*index),
            DeviceChoice::Name(name) => options.adapter_name(name),
        })
    }

    /// Runs `body`, under the profiler if that was asked for.
    pub fn profiled<R, E: From<Error>>(
        &self,
        device: &Device,
        frontend: &dyn Frontend,
        body: impl FnOnce() -> Result<R, E>,
    ) -> Result<R, E> {
        let Some(trace) = &self.profile else { return body() };
        // A path that cannot be written is better found before the work than after it.
        if let Some(path) = trace {
            let probe = std::fs::File::options().append(true).create(true).open(path);
            probe.map_err(|error| Error::file(path, error))?;
        }
        let (result, profile) = device.profile(body)?;
        frontend.note(&profile.to_string());
        if let Some(path) = trace {
            profile.write_trace(path)?;
        }
        result
    }
}

/// The GPU at `index` of [`Device::adapters`], as JSON.
pub fn describe_gpu(index: usize, gpu: &AdapterInfo) -> Value {
    let limits: Map<_, _> = gpu.limits.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
    json!({
        "index": index,
        "name": gpu.name,
        "backend": gpu.backend,
        "kind": format!("{:?}", gpu.kind).to_lowercase(),
        "class": gpu.class.to_string(),
        "driver": gpu.driver,
        "features": gpu.features,
        "limits": limits,
    })
}
