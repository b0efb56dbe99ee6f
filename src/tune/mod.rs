//! Timing the candidate shapes of each kernel family on typical work, and keeping the fastest.

#[cfg(test)]
mod tests;

use std::path::PathBuf;
use std::time::Duration;

use web_time::Instant;

use crate::gpu::tuning::Tuning;
use crate::{AdapterKind, ConvOptions, DType, Device, Error, Result, Tensor};

/// Candidates come in the order of their estimated cost, so the later ones rarely win.
const MAX_CANDIDATES: usize = 6;
/// A candidate must beat the default by this factor, or the difference may be noise.
const MIN_GAIN: f64 = 1.05;
const TIME_FOR_EACH: Duration = Duration::from_millis(100);

/// What [`Device::tune`] found for one class of kernel. The names are for people to read, and may change.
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
    dtype: DType,
    run: fn(&Tensor, &Tensor) -> Result<Tensor>,
}

/// `large` is the side of the largest matrices.
fn workloads(large: usize) -> Vec<Workload> {
    let work = |a: &[usize], b: &[usize], run| Workload { shapes: [a.into(), b.into()], dtype: DType::F32, run };
    let mut all = Vec::new();
    for side in [256, large] {
        let square = [side, side];
        all.push(work(&square, &square, |a, b| a.matmul(b)));
        all.push(work(&square, &square, |a, b| a.matmul_transposed(b, false, true)));
        all.push(work(&square, &square, |a, b| a.matmul_transposed(b, true, false)));
    }
    all.push(work(&[large, large], &[large, large], |a, b| a.matmul_transposed(b, true, true)));
    all.push(Workload { dtype: DType::F16, ..work(&[large, large], &[large, large], |a, b| a.matmul(b)) });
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
    /// Times the candidate kernel shapes on this GPU, checks each against the CPU, and saves the winners for this GPU
    /// and driver. Devices opened later use them. It gives the file's path, and calls `report` as it goes.
    ///
    /// It takes a minute or so, during which nothing else should use the device or the machine.
    pub fn tune(&self, mut report: impl FnMut(&Tuned)) -> Result<PathBuf> {
        let gpu = self.backend().gpu().map_err(|_| Error::invalid("tune", "only a GPU has kernels to tune"))?;
        let tuning = &gpu.hardware().tuning;
        let cpu = Self::cpu();
        // A file that cannot be written is better found now than at the end.
        tuning.save()?;
        tuning.table().winners.clear();
        let all = workloads(if gpu.info().kind == AdapterKind::Discrete { 2048 } else { 1024 });
        for Workload { shapes, dtype, run } in all {
            let [a, b] = shapes.map(|shape| Tensor::uniform(shape, -1.0, 1.0, &cpu)?.cast(dtype));
            let a = a?;
            let b = b?;
            let inputs = [a.to_device(self)?, b.to_device(self)?];
            let expected = run(&a, &b)?.to_vec::<f32>()?;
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
    /// The classes of kernel that the workload uses, each with its candidates.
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

    /// Checks and times each candidate, and keeps the winner.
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
        let result = (self.run)()?;
        // Sums in another order may round to neighbouring f16 values.
        let precision = if result.dtype() == DType::F16 { crate::f16::EPSILON.to_f32() } else { 1e-4 };
        let allowed = precision * self.expected.iter().fold(1.0_f32, |most, value| most.max(value.abs()));
        Ok(result.to_vec::<f32>()?.iter().zip(&self.expected).all(|(got, want)| (got - want).abs() <= allowed))
    }

    fn best_seconds(&self) -> Result<f64> {
        let mut times = Vec::new();
        let started = Instant::now();
        while times.len() < 3 || started.elapsed() < TIME_FOR_EACH {
            let start = Instant::now();
            (self.run)()?.eval()?;
            self.device.synchronize()?;
            times.push(start.elapsed().as_secs_f64());
        }
        Ok(times.into_iter().fold(f64::INFINITY, f64::min))
    }
}
