//! The tuner's candidates, each forced on whatever GPU is here and compared with f64 loops.

use super::*;
use crate::{AdapterClass, DType, DeviceOptions, Tiling};

fn open(options: DeviceOptions) -> Device {
    Device::gpu_with(&options).unwrap()
}

/// Eighths, which f16 holds exactly, on the host and on the device.
fn matrix(rows: usize, columns: usize, device: &Device) -> (Vec<f64>, Tensor) {
    let values: Vec<f32> = (0..rows * columns).map(|place| (place * 7919 % 17) as f32 / 8.0 - 1.0).collect();
    (values.iter().map(|&value| value.into()).collect(), Tensor::from_slice(&values, [rows, columns], device).unwrap())
}

fn matmul_case([m, k, n]: [usize; 3], device: &Device) -> (Tensor, Tensor, Vec<f32>) {
    let (a, left) = matrix(m, k, device);
    let (b, right) = matrix(k, n, device);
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
    // No other class has a plain tile that this one lacks.
    let device = open(DeviceOptions::new().policy(AdapterClass::Nvidia));
    let (a, b, expected) = matmul_case([132, 36, 140], &device);
    assert_eq!(assert_every_candidate_is_right(&trial(&device, &|| a.matmul(&b), expected)), 4);
}

#[test]
fn register_tiles_of_every_height_are_right_when_a_is_transposed() {
    let device = open(DeviceOptions::new().tiling(Tiling::Register));
    for sizes in [[72, 8, 20], [67, 7, 18]] {
        let (a, b, expected) = matmul_case(sizes, &device);
        let stored = a.t().and_then(|a| a.copy()).unwrap();
        stored.eval().unwrap();
        let run = || stored.matmul_transposed(&b, true, false);
        let trial = trial(&device, &run, expected);
        let (class, _) = trial.classes().unwrap().remove(0);
        for rows in [8, 16, 32, 48, 64] {
            let tile = format!("{rows}x16x4 tiles, 8 threads, rows from operand 0");
            let (_, candidates) = trial.classes().unwrap().remove(0);
            assert!(candidates.contains(&tile), "{tile}");
            trial.choose(&class, &tile);
            assert!(trial.is_right().unwrap(), "{sizes:?}: {tile}");
        }
    }
}

#[test]
fn every_team_size_is_right_through_subgroups_and_workgroup_memory() {
    let device = open(DeviceOptions::new().tiling(Tiling::Workgroup));
    let (values, x) = matrix(5, 1024, &device);
    let expected = values.chunks(1024).map(|row| row.iter().sum::<f64>() as f32).collect();
    assert!(assert_every_candidate_is_right(&trial(&device, &|| x.sum(1), expected)) >= 6);
}

#[test]
fn cooperative_matrices_are_used_where_the_gpu_has_them() {
    let device = open(DeviceOptions::new().cooperative_matrices(true));
    let (a, b, expected) = matmul_case([70, 45, 132], &device);
    let dtype = DType::F16;
    let run = || a.cast(dtype)?.matmul(&b.cast(dtype)?);
    let rounded = expected.iter().map(|&x| crate::f16::from_f32(x).to_f32());
    let trial = trial(&device, &run, rounded.collect());
    let used = trial.classes().unwrap().iter().any(|(_, candidates)| candidates[0].contains("cooperative"));
    let offered = device.backend().gpu().unwrap().hardware().tensor_cores.is_some();
    assert_eq!(used, offered);
    assert_eq!(run().unwrap().to_vec::<f32>().unwrap(), trial.expected);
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

#[test]
fn a_file_that_cannot_be_written_is_refused_before_any_timing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let device = open(DeviceOptions::new().tuning_file(file.path().join("tuning.json")));
    let error = device.tune(|_| {}).unwrap_err();
    assert!(error.to_string().contains("tuning.json"), "{error}");
    assert_eq!(device.counters().dispatches, 0);
}
