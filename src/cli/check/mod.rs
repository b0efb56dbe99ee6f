//! `tilegrad check`.

mod attention;
mod ops;
mod probes;
mod step;

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::commands::{DeviceArgs, DeviceChoice};
use crate::{AdapterClass, DType, Device, DeviceOptions, Tensor, Tiling};
use probes::{Probe, ProbeGroup};

/// Run every kind of kernel on a GPU, compare with the CPU, and print a report to paste into a bug report
#[derive(clap::Args)]
#[command(mut_arg("profile", |profile| profile.hide(true)))]
pub struct Args {
    /// Check only the families whose name contains one of these words, such as matmul
    #[arg(value_name = "FAMILY")]
    only: Vec<String>,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let choice = args.device.choice();
    ensure!(choice != DeviceChoice::Cpu, "check compares a GPU with the CPU, so --device cannot be cpu");
    ensure!(args.device.profile.is_none(), "check times nothing, so it takes no --profile");
    let is_chosen =
        |family: &&ProbeGroup| args.only.is_empty() || args.only.iter().any(|word| family.name.contains(word));
    let all = || [probes::GROUPS, attention::GROUPS, ops::GROUPS, step::GROUPS].into_iter().flatten();
    let families: Vec<&ProbeGroup> = all().filter(is_chosen).collect();
    ensure!(!families.is_empty(), "the families are {}", all().map(|x| x.name).collect::<Vec<_>>().join(", "));

    compare(&families, args.device.options(&choice)?)
}

fn compare(families: &[&ProbeGroup], options: DeviceOptions) -> Result<()> {
    let start = Instant::now();
    let default = Device::gpu_with(&options)?;
    // lavapipe stands in for an NVIDIA GPU, so that the shaders for tensor cores are checked too.
    let stands_in = options.policy.is_none() && default.adapter().is_some_and(|x| x.class == AdapterClass::Lavapipe);
    let workgroup_options = if stands_in { options.clone().policy(AdapterClass::Nvidia) } else { options.clone() };
    let workgroup = Device::gpu_with(&workgroup_options.tiling(Tiling::Workgroup))?;
    let register = Device::gpu_with(&options.clone().tiling(Tiling::Register))?;
    let constrained = Device::gpu_with(&options.constrained(true))?;
    describe(&default)?;
    let variants =
        [("default", default), ("workgroup", workgroup), ("register", register), ("constrained", constrained)];
    say!("\n{:20}{}", "", variants.iter().map(|(name, _)| format!("{name:>13}")).collect::<String>());

    let cpu = Device::cpu();
    let mut failures = Vec::new();
    let mut total = 0;
    for family in families {
        let probes = (family.probes)();
        let expected = probes.iter().map(|probe| probe.results(&cpu)).collect::<Result<Vec<_>>>()?;
        let mut row = format!("{:20}", family.name);
        for (variant, device) in &variants {
            let mut passed = 0;
            for (probe, expected) in probes.iter().zip(&expected) {
                match agree(probe, device, expected, family.dtype) {
                    Ok(()) => passed += 1,
                    Err(why) => failures.push(format!("FAIL {}, {} ({variant}): {why:#}", family.name, probe.name)),
                }
            }
            row += &format!("{:>13}", format!("{passed}/{}", probes.len()));
            total += probes.len();
        }
        say!("{row}");
    }
    // A tensor-core shader that fails its self-test falls back to plain tiling, so no probe would show the failure.
    for (variant, device) in &variants {
        for self_test in device.backend().gpu()?.failed_self_tests() {
            failures.push(format!("FAIL tensor cores ({variant}): {self_test}"));
            total += 1;
        }
    }
    say!("");
    for failure in &failures {
        say!("{failure}");
    }
    say!("passed {} of {total} in {:.0} s", total - failures.len(), start.elapsed().as_secs_f64());
    ensure!(failures.is_empty(), "this GPU does not agree with the CPU; please report the text above");
    Ok(())
}

fn describe(device: &Device) -> Result<()> {
    say!("tilegrad {} on {} {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH);
    if let Some(adapter) = device.adapter() {
        let limits: Vec<String> = adapter.limits.iter().map(|(name, value)| format!("{name} {value}")).collect();
        say!("adapter   {adapter}\ndriver    {}", adapter.driver);
        say!("features  {}\nlimits    {}", adapter.features.join(", "), limits.join("\n          "));
    }
    Ok(())
}

fn agree(probe: &Probe, device: &Device, expected: &[Tensor], precision: DType) -> Result<()> {
    for (which, (got, want)) in probe.results(device)?.iter().zip(expected).enumerate() {
        let mismatch = if got.dtype().is_float() {
            let tolerance = if precision == DType::F16 { 4e-3 } else { 1e-4 };
            first_mismatch(&got.to_vec()?, &want.to_vec()?, tolerance, probe.extra_tolerance)
        } else {
            let mut pairs = got.to_vec::<i32>()?.into_iter().zip(want.to_vec::<i32>()?).enumerate();
            pairs.find(|(_, (got, want))| got != want).map(|(index, (got, want))| (index, got.into(), want.into()))
        };
        if let Some((index, value, wanted)) = mismatch {
            anyhow::bail!("element {index} of result {which}, {got:?}, is {value}, and {wanted} on the CPU");
        }
    }
    Ok(())
}

/// The first element that is off by more than `tolerance` times its own size plus that of a typical element, and
/// `extra_tolerance` times the largest.
fn first_mismatch(got: &[f32], want: &[f32], tolerance: f32, extra_tolerance: f32) -> Option<(usize, f64, f64)> {
    let mut sizes: Vec<f32> = want.iter().map(|x| x.abs()).filter(|size| size.is_normal()).collect();
    sizes.sort_unstable_by(f32::total_cmp);
    let typical = sizes.get(sizes.len() / 2).copied().unwrap_or(0.0);
    let floor = extra_tolerance * sizes.last().unwrap_or(&0.0);
    let near =
        |got: f32, want: f32| want.is_finite() && (got - want).abs() <= tolerance * (want.abs() + typical) + floor;
    let agree = |got: f32, want: f32| got == want || near(got, want) || (got.is_nan() && want.is_nan());
    let index = got.iter().zip(want).position(|(&got, &want)| !agree(got, want))?;
    Some((index, got[index].into(), want[index].into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrong_tensor_cores_fail_though_plain_tiles_give_the_right_product() -> Result<()> {
        let probes = || {
            let matmul = |[a]: &[Tensor; 1]| Ok(vec![a.cast(DType::F16)?.matmul(&a.cast(DType::F16)?.t()?)?]);
            vec![probes::probe("matmul", [&[32, 64]], matmul)]
        };
        let family = ProbeGroup { name: "f16", dtype: DType::F16, probes };
        let sound = DeviceOptions::new().policy(AdapterClass::Nvidia);
        let has_tensor_cores = Device::gpu_with(&sound)?.has_tensor_cores();
        let faulty = DeviceOptions { spoils_tensor_cores: true, ..sound.clone() };
        compare(&[&family], sound)?;
        assert_eq!(compare(&[&family], faulty).is_err(), has_tensor_cores);
        Ok(())
    }

    #[test]
    fn a_wrong_element_is_found_beside_huge_and_special_ones() {
        let want = [1e30, f32::NAN, f32::INFINITY, 1.0, 2.0, 0.5];
        assert_eq!(first_mismatch(&want.map(|x| x * 1.00001), &want, 1e-4, 0.0), None);
        for index in 0..want.len() {
            for wrong in [0.0, f32::NEG_INFINITY] {
                let mut got = want;
                got[index] = wrong;
                assert_eq!(first_mismatch(&got, &want, 1e-4, 0.0).map(|(index, ..)| index), Some(index));
            }
        }
    }
}
