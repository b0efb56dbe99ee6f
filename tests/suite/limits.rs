//! Tensors past one binding, grids past one dispatch and loops past what a driver runs, on a constrained device,
//! where all of those are small.

use std::sync::OnceLock;

use tilegrad::{ConvOptions, DType, Device, DeviceOptions, Result, Tensor, Tiling};

use crate::array::Array;
use crate::devices::{both, open};

/// Five bindings' worth, in rows that do not divide a binding.
const LARGE: [usize; 2] = [1201, 257];
const TOLERANCE: f64 = 1e-5;

fn constrained() -> &'static [Device; 2] {
    static DEVICES: OnceLock<[Device; 2]> = OnceLock::new();
    let with_tiling = |tiling| open(&DeviceOptions::new().constrained(true).tiling(tiling));
    DEVICES.get_or_init(|| [Tiling::Register, Tiling::Workgroup].map(with_tiling))
}

#[test]
fn upload_readback_and_elementwise_ops_past_one_binding() -> Result<()> {
    let a = Array::random(1, &LARGE);
    let b = Array::random(2, &LARGE);
    let row = Array::random(3, &LARGE[1..]);
    let sum = a.zip(&b, |a, b| a * b).zip(&row, |x, y| x + y);
    let square = a.t().map(|x| x * x);
    for device in constrained() {
        let x = a.on(device);
        a.assert_matches(&x, 0.0, "a round trip");
        sum.assert_matches(&x.mul(b.on(device))?.add(row.on(device))?, TOLERANCE, "a fused sum");
        square.assert_matches(&x.t()?.square()?, TOLERANCE, "a transposed view");
        a.take(0, &[1200, 600, 0]).assert_matches(&x.flip(0)?.slice_step(0, .., 600)?, 0.0, "a flipped view");
        let joined = Tensor::concat(&[&x, &b.on(device)], 0)?;
        Array { shape: vec![2402, 257], data: [&a.data[..], &b.data].concat() }.assert_matches(&joined, 0.0, "concat");
    }
    Ok(())
}

#[test]
fn reductions_past_one_binding() -> Result<()> {
    let a = Array::random(1, &LARGE);
    let down = a.sum(0);
    let across = a.fold(1, -1.0, f64::max);
    let softmax = a.softmax(1);
    let lowest = (0..a.data.len()).min_by(|&first, &second| a.data[first].total_cmp(&a.data[second])).unwrap();
    for device in constrained() {
        let x = a.on(device);
        down.assert_matches(&x.sum(0)?.unsqueeze(0)?, TOLERANCE, "sums down");
        across.assert_matches(&x.max(1)?.unsqueeze(1)?, 0.0, "maxima across");
        down.sum(1).assert_matches(&x.sum(..)?.reshape([1, 1])?, TOLERANCE, "the sum of all");
        softmax.assert_matches(&x.softmax(1)?, 1e-7, "softmax");
        assert_eq!(x.argmin(..)?.item::<i32>()?, lowest as i32);
    }
    Ok(())
}

#[test]
fn matmul_and_its_gradients_past_one_binding() -> Result<()> {
    let x = Array::random(1, &[6, 257]);
    let table = Array::random(2, &LARGE);
    let dy = Array::random(3, &[6, 1201]);
    let product = x.matmul(&table.t());
    let by_x = dy.matmul(&table);
    let by_table = dy.t().matmul(&x);
    for device in constrained() {
        let x = x.on(device).with_grad()?;
        let table = table.on(device).with_grad()?;
        let y = x.matmul(&table.t()?)?;
        let gradients = y.vjp(&dy.on(device), &[&x, &table])?;
        product.assert_matches(&y, TOLERANCE, "the product");
        by_x.assert_matches(&gradients[0], TOLERANCE, "the small gradient");
        by_table.assert_matches(&gradients[1], TOLERANCE, "the large gradient");
    }
    Ok(())
}

#[test]
fn convolution_past_one_binding() -> Result<()> {
    let x = Array::random(1, &[5, 2, 90, 90]);
    let filters = Array::random(2, &[3, 2, 2, 2]);
    let want = Array::from_fn(&[5, 3, 89, 89], |at| {
        let tap = |[c, i, j]: [usize; 3]| x.at(&[at[0], c, at[2] + i, at[3] + j]) * filters.at(&[at[1], c, i, j]);
        (0..8).map(|bits| tap([bits >> 2, bits >> 1 & 1, bits & 1])).sum()
    });
    for device in constrained() {
        want.assert_matches(&x.on(device).conv2d(&filters.on(device), ConvOptions::new())?, TOLERANCE, "conv2d");
    }
    Ok(())
}

#[test]
fn take_and_its_gradient_past_one_binding() -> Result<()> {
    let table = Array::random(1, &LARGE);
    let rows: Vec<usize> = (0..300).map(|at| at * at * 7 % 1201).chain([1200, 0, 1200]).collect();
    let dy = Array::random(2, &[rows.len(), 257]);
    let mut by_table = table.map(|_| 0.0);
    for (place, slope) in dy.data.iter().enumerate() {
        by_table.data[rows[place / 257] * 257 + place % 257] += slope;
    }
    for device in constrained() {
        let x = table.on(device).with_grad()?;
        let y = x.take(0, &Tensor::new(rows.iter().map(|&row| row as i32).collect::<Vec<_>>(), device)?)?;
        table.take(0, &rows).assert_matches(&y, 0.0, "take");
        by_table.assert_matches(&y.vjp(&dy.on(device), &[&x])?[0], TOLERANCE, "the gradient of take");
    }
    Ok(())
}

#[test]
fn more_inputs_than_there_are_bindings() -> Result<()> {
    for device in constrained() {
        let parts = (1..=40).map(|value| Tensor::new([value], device)).collect::<Result<Vec<_>>>()?;
        assert_eq!(parts.iter().try_fold(parts[0].zeros_like(), |sum, part| sum + part)?.item::<i32>()?, 820);
        assert_eq!(Tensor::concat(&parts, 0)?.to_vec::<i32>()?, (1..=40).collect::<Vec<_>>());
    }
    Ok(())
}

/// Some drivers end a loop after 65,535 rounds without a word.
#[test]
fn sums_longer_than_a_shader_may_loop() -> Result<()> {
    const LEN: usize = 70_000;
    for device in constrained().iter().chain(&both()) {
        let ones = Tensor::from_slice(&vec![1.0; 2 * LEN], [LEN, 2], device)?;
        assert_eq!(ones.sum(0)?.to_vec::<f32>()?, [LEN as f32; 2]);
        assert_eq!(ones.t()?.matmul(&ones)?.to_vec::<f32>()?, [LEN as f32; 4]);
        assert_eq!(ones.sum(1)?.to_vec::<f32>()?, vec![2.0; LEN]);
        let row = ones.flatten(0)?;
        assert_eq!(row.softmax(0)?.select(0, -1)?.reciprocal()?.round()?.item::<f32>()?, 2.0 * LEN as f32);
        let all_at_one = Tensor::zeros([2], device)?.index_add(0, &row.cast(DType::I32)?, &row)?;
        assert_eq!(all_at_one.to_vec::<f32>()?, [0.0, 2.0 * LEN as f32]);
    }
    Ok(())
}

#[test]
fn empty_tensors_give_empty_results_and_identities() -> Result<()> {
    for device in constrained().iter().chain(&both()) {
        let x = Tensor::from_slice::<f32>(&[], [0, 3], device)?.with_grad()?;
        assert_eq!(x.exp()?.softmax(1)?.to_vec::<f32>()?.len(), 0);
        assert_eq!([x.sum(0)?.to_vec::<f32>()?, x.prod(0)?.to_vec()?], [[0.0; 3], [1.0; 3]]);
        assert_eq!(x.t()?.matmul(&x)?.to_vec::<f32>()?, [0.0; 9]);
        assert_eq!(x.sum(..)?.backward()?.wrt(&x).unwrap().shape(), [0, 3]);
    }
    Ok(())
}

#[test]
fn rank_eight_works_though_ops_add_axes_on_the_way() -> Result<()> {
    let a = Array::random(1, &[2; 8]);
    let transposed = (0..4).fold(a.clone(), |x, axis| x.transpose(axis, 7 - axis));
    let tiled = Array::from_fn(&[4; 8], |at| transposed.at(at));
    for device in both() {
        let x = a.on(&device);
        let reversed = x.permute([7, 6, 5, 4, 3, 2, 1, 0])?;
        a.zip(&transposed, |x, y| x + y).assert_matches(&x.add(&reversed)?, TOLERANCE, "add");
        transposed.matmul(&a).assert_matches(&reversed.matmul(&x)?, TOLERANCE, "matmul");
        tiled.assert_matches(&reversed.tile([2; 8])?, 0.0, "tile");
    }
    Ok(())
}

/// Metal allows 32 sets of 4,096 timestamps, so one set has to serve any number of batches.
#[test]
fn a_profile_times_more_batches_than_there_are_timestamps_for() -> Result<()> {
    let device = open(&DeviceOptions::new().fusion(false));
    let x = Tensor::new([1.0, 2.0], &device)?;
    let (outcome, profile) = device.profile(|| {
        (0..40).try_for_each(|_| x.sum(..)?.eval())?;
        (0..2500).try_fold(x.clone(), |x, _| x.add(1))?.exp()?.eval()
    })?;
    outcome?;
    assert_eq!(profile.kernels().map(|(_, counts)| counts.dispatches).sum::<u64>(), 40 + 2500 + 1);
    let folder = tempfile::tempdir()?;
    profile.write_trace(folder.path().join("trace.json"))?;
    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(folder.path().join("trace.json"))?).unwrap();
    let on_device = trace["traceEvents"].as_array().unwrap().iter().filter(|x| x["ph"] == "X" && x["tid"] == 2);
    let last: Vec<f64> = on_device.skip(40 + 2048).map(|event| event["ts"].as_f64().unwrap()).take(400).collect();
    assert!(last.is_sorted() && last[0] < last[399], "reused places hold new times");
    Ok(())
}
