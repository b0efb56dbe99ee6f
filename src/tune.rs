//! Timing the candidate shapes of each kernel family on typical work, and keeping the fastest.

use std::path::PathBuf;
use std::time::Duration;

use web_time::Instant;

use crate::gpu::tuning::Tuning;
use crate::{AdapterKind, ConvOptions, Device, Error, Result, Tensor};

/// Candidates come in the order of their estimated cost, so the later ones rarely win.
const MAX_CANDIDATES: usize = 6;
/// A candidate must beat the default by this factor, or the difference may be noise.
const MIN_GAIN: f64 = 1.05;
const TIME_FOR_EACH: Duration = Duration::from_millis(100);

/// What [`Device::tune`] found for one class of kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuned {
    /// The kernel family and the class of sizes.
    pub class: String,
    /// The shape that is now used.
    pub winner: String,
    /// How many times as fast as the default that is.
    pub speedup: f64,
    /// The candidates whose results differed from the CPU's. Any is a fault worth reporting.
    pub wrong: Vec<String>,
}

struct Workload {
    shapes: [Vec<usize>; 2],
    run: fn(&Tensor, &Tensor) -> Result<Tensor>,
}

/// `large` is the side of the largest matrices.
fn workloads(large: usize) -> Vec<Workload> {
    let work = |a: &[usize], b: &[usize], run| Workload { shapes: [a.into(), b.into()], run };
    let mut all = Vec::new();
    for side in [256, large] {
        let square = [side, side];
        all.push(work(&square, &square, |a, b| a.matmul(b)));
        all.push(work(&square, &square, |a, b| a.matmul_transposed(b, false, true)));
        all.push(work(&square, &square, |a, b| a.matmul_transposed(b, true, false)));
    }
    all.push(work(&[128, 1024], &[256, 1024], |a, b| a.matmul_transposed(b, false, true)));
    all.push(work(&[64, 128, 64], &[64, 64, 128], |a, b| a.matmul(b)));
    all.push(work(&[32, 16, 16, 16], &[32, 16, 3, 3], |a, b| a.conv2d(b, ConvOptions::new())));
    for shape in [[1024, 256], [2 * large, 2 * large]] {
        all.push(work(&shape, &shape, |a, b| a.mul(b)));
        all.push(work(&shape, &[], |a, _| a.sum(1)));
        all.push(work(&shape, &[], |a, _| a.sum(0)));
    }
    all
}

impl Device {
    /// Times the candidate kernel shapes on this GPU, checks each against the CPU, and saves the winners for this
    /// adapter and driver. Devices opened later use them. It gives the file's path, and calls `report` as it goes.
    ///
    /// It takes a minute or so, during which nothing else should use the device or the machine.
    pub fn tune(&self, mut report: impl FnMut(&Tuned)) -> Result<PathBuf> {
        let gpu = self.backend().gpu().map_err(|_| Error::invalid("tune", "only a GPU has kernels to tune"))?;
        let (tuning, cpu) = (&gpu.hardware().tuning, Self::cpu());
        tuning.table().winners.clear();
        for Workload { shapes, run } in workloads(if gpu.info().kind == AdapterKind::Discrete { 2048 } else { 1024 }) {
            let [a, b] = shapes.map(|shape| Tensor::uniform(shape, -1.0, 1.0, &cpu));
            let (a, b) = (a?, b?);
            let (inputs, expected) = ([a.to_device(self)?, b.to_device(self)?], run(&a, &b)?.to_vec::<f32>()?);
            let trial = Trial { device: self, tuning, run: &|| run(&inputs[0], &inputs[1]), expected };
            for (class, candidates) in trial.classes()? {
                if !tuning.table().winners.contains_key(&class) {
                    report(&trial.contest(class, &candidates[..candidates.len().min(MAX_CANDIDATES)])?);
                }
            }
        }
        tuning.save()
    }
}

struct Trial<'a> {
    device: &'a Device,
    tuning: &'a Tuning,
    run: &'a dyn Fn() -> Result<Tensor>,
    expected: Vec<f32>,
}

impl Trial<'_> {
    /// The classes of kernel that the work uses, each with its candidates.
    fn classes(&self) -> Result<Vec<(String, Vec<String>)>> {
        self.tuning.table().seen = Some(Default::default());
        self.device.forget_plans();
        let outcome = (self.run)().and_then(|result| result.eval());
        let seen = self.tuning.table().seen.take();
        outcome.map(|()| seen.into_iter().flatten().collect())
    }

    fn choose(&self, class: &str, candidate: &str) {
        self.tuning.table().winners.insert(class.into(), candidate.into());
        self.device.forget_plans();
    }

    fn contest(&self, class: String, candidates: &[String]) -> Result<Tuned> {
        let mut seconds = Vec::new();
        for candidate in candidates {
            self.choose(&class, candidate);
            seconds.push(if self.is_right()? { self.best_seconds()? } else { f64::INFINITY });
        }
        let fastest = (0..seconds.len()).min_by(|&a, &b| seconds[a].total_cmp(&seconds[b])).unwrap_or(0);
        let winner = if seconds[0] > MIN_GAIN * seconds[fastest] { fastest } else { 0 };
        self.choose(&class, &candidates[winner]);
        let wrong =
            candidates.iter().zip(&seconds).filter(|(_, time)| time.is_infinite()).map(|(name, _)| name.clone());
        Ok(Tuned {
            class,
            winner: candidates[winner].clone(),
            speedup: seconds[0] / seconds[winner],
            wrong: wrong.collect(),
        })
    }

    fn is_right(&self) -> Result<bool> {
        let allowed = 1e-4 * self.expected.iter().fold(1.0_f32, |most, value| most.max(value.abs()));
        Ok((self.run)()?.to_vec::<f32>()?.iter().zip(&self.expected).all(|(got, want)| (got - want).abs() <= allowed))
    }

    fn best_seconds(&self) -> Result<f64> {
        let (mut times, started) = (Vec::new(), Instant::now());
        while times.len() < 3 || started.elapsed() < TIME_FOR_EACH {
            let start = Instant::now();
            (self.run)()?.eval()?;
            self.device.synchronize()?;
            times.push(start.elapsed().as_secs_f64());
        }
        Ok(times.into_iter().fold(f64::INFINITY, f64::min))
    }
}

/// The paths for real GPUs, each forced on whatever adapter is here and compared with f64 loops.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, DeviceOptions, Tiling};

    fn open(options: DeviceOptions) -> Device {
        Device::gpu_with(&options).unwrap()
    }

    /// Eighths, which f16 holds exactly, on the host and on the device.
    fn matrix(rows: usize, columns: usize, device: &Device) -> (Vec<f64>, Tensor) {
        let values: Vec<f32> = (0..rows * columns).map(|place| (place * 7919 % 17) as f32 / 8.0 - 1.0).collect();
        (
            values.iter().map(|&value| value.into()).collect(),
            Tensor::from_slice(&values, [rows, columns], device).unwrap(),
        )
    }

    fn product([m, k, n]: [usize; 3], device: &Device) -> (Tensor, Tensor, Vec<f32>) {
        let ((a, left), (b, right)) = (matrix(m, k, device), matrix(k, n, device));
        let sum = |at: usize| (0..k).map(|term| a[at / n * k + term] * b[term * n + at % n]).sum::<f64>() as f32;
        (left, right, (0..m * n).map(sum).collect())
    }

    fn trial<'a>(device: &'a Device, run: &'a dyn Fn() -> Result<Tensor>, expected: Vec<f32>) -> Trial<'a> {
        Trial { device, tuning: &device.backend().gpu().unwrap().hardware().tuning, run, expected }
    }

    /// How many shapes were tried.
    fn assert_every_candidate_is_right(trial: &Trial) -> usize {
        let classes = trial.classes().unwrap();
        for (class, candidates) in &classes {
            for candidate in candidates {
                trial.choose(class, candidate);
                assert!(trial.is_right().unwrap(), "{class}: {candidate}");
            }
        }
        classes.iter().map(|(_, candidates)| candidates.len()).sum()
    }

    #[test]
    fn every_workgroup_tile_is_right() {
        let device = open(DeviceOptions::new().tiling(Tiling::Workgroup));
        let (a, b, expected) = product([132, 36, 140], &device);
        assert!(assert_every_candidate_is_right(&trial(&device, &|| a.matmul(&b), expected)) >= 6);
    }

    #[test]
    fn every_team_size_is_right_through_subgroups_and_workgroup_memory() {
        let device = open(DeviceOptions::new().tiling(Tiling::Workgroup));
        let (values, x) = matrix(5, 1024, &device);
        let expected = values.chunks(1024).map(|row| row.iter().sum::<f64>() as f32).collect();
        assert!(assert_every_candidate_is_right(&trial(&device, &|| x.sum(1), expected)) >= 6);
    }

    #[test]
    fn a_long_inner_size_is_split_and_gives_the_same_bits_again() {
        let device = open(DeviceOptions::new().tiling(Tiling::Workgroup));
        let (a, b, expected) = product([8, 5000, 12], &device);
        for _ in 0..2 {
            assert_eq!(a.matmul(&b).unwrap().to_vec::<f32>().unwrap(), expected);
        }
        assert!(device.counters().dispatches >= 4);
    }

    #[test]
    fn unchecked_bounds_change_no_result() {
        for tiling in [Tiling::Workgroup, Tiling::Register] {
            let device = open(DeviceOptions::new().tiling(tiling).unchecked_bounds(true));
            let (a, b, expected) = product([33, 19, 35], &device);
            assert_eq!(a.matmul(&b).unwrap().to_vec::<f32>().unwrap(), expected);
        }
    }

    #[test]
    fn cooperative_matrices_are_used_where_the_adapter_has_them() {
        let device = open(DeviceOptions::new().cooperative_matrices(true));
        let (a, b, expected) = product([70, 45, 132], &device);
        let dtype = if device.supports(DType::F16) { DType::F16 } else { DType::F32 };
        let run = || a.cast(dtype)?.matmul(&b.cast(dtype)?);
        let rounded = expected.iter().map(|&x| if dtype == DType::F16 { crate::f16::from_f32(x).to_f32() } else { x });
        let trial = trial(&device, &run, rounded.collect());
        let used = trial.classes().unwrap().iter().any(|(_, candidates)| candidates[0].contains("cooperative"));
        let offered = device.backend().gpu().unwrap().hardware().cooperative.is_some();
        eprintln!("cooperative matrices on {device}: {offered}");
        assert_eq!(used, offered);
        assert!(trial.is_right().unwrap());
    }

    #[test]
    fn a_candidate_with_a_wrong_result_is_reported() {
        let device = open(DeviceOptions::new());
        let (_, x) = matrix(2, 3, &device);
        let run = || x.sum(1);
        let trial = trial(&device, &run, vec![100.0; 2]);
        let (class, candidates) = trial.classes().unwrap().remove(0);
        assert_eq!(trial.contest(class, &candidates).unwrap().wrong, candidates);
    }
}
