//! Matrix products against f64 loops.

use tilegrad::{DType, Device, DeviceOptions, Result, Tensor, Tiling, eval};

use crate::array::Array;
use crate::devices::{growth, on_every_tiling, open};

const TOLERANCE: f64 = 1e-5;
const TRANSPOSES: [(bool, bool); 4] = [(false, false), (false, true), (true, false), (true, true)];

on_every_tiling!(every_transpose_and_broadcast, every_kind_of_size, strided_views, integers_are_exact, vectors);

fn stored(x: &Array, transposed: bool) -> Array {
    if transposed { x.t() } else { x.clone() }
}

/// Checks one product. Its gradients are more products, each with shaders of its own, so a GPU checks only those that
/// sum both operands over a batch.
fn check(device: &Device, batches: [&[usize]; 2], [m, k, n]: [usize; 3], transposes: (bool, bool)) -> Result<()> {
    let a = Array::random(1, &[batches[0], &[m, k]].concat());
    let b = Array::random(2, &[batches[1], &[k, n]].concat());
    let (ta, tb) = transposes;
    let left = stored(&a, ta).on(device).with_grad()?;
    let right = stored(&b, tb).on(device).with_grad()?;
    let what = format!("{left:?} by {right:?}, transposed {transposes:?}");

    let product = left.matmul_transposed(&right, ta, tb)?;
    a.matmul(&b).assert_matches(&product, TOLERANCE, &what);
    if device.adapter().is_some() && batches != [&[2, 1][..], &[3]] {
        return Ok(());
    }
    let dy = Array::random(3, product.shape());
    let gradients = product.vjp(&dy.on(device), &[&left, &right])?;
    stored(&dy.matmul(&b.t()).sum_to(&a.shape), ta).assert_matches(&gradients[0], TOLERANCE, format!("da of {what}"));
    stored(&a.t().matmul(&dy).sum_to(&b.shape), tb).assert_matches(&gradients[1], TOLERANCE, format!("db of {what}"));
    Ok(())
}

fn every_transpose_and_broadcast(device: &Device) -> Result<()> {
    let batches: [&[usize]; 6] = [&[], &[1], &[3], &[2, 1], &[1, 3], &[2, 3]];
    for transposes in TRANSPOSES {
        for a in batches {
            for b in batches {
                check(device, [a, b], [5, 7, 6], transposes)?;
            }
        }
    }
    Ok(())
}

fn every_kind_of_size(device: &Device) -> Result<()> {
    let empty = [[0, 3, 2], [2, 0, 3], [2, 3, 0]];
    let thin = [[1, 1, 1], [9, 1, 7], [1, 70, 33], [33, 70, 1], [2, 5000, 3]];
    let tiled = [[32, 32, 32], [67, 35, 41]];
    for [m, k, n] in [&empty[..], &thin, &tiled].concat() {
        let a = Array::random(1, &[m, k]);
        let b = Array::random(2, &[k, n]);
        let want = a.matmul(&b);
        for (ta, tb) in TRANSPOSES {
            let product = stored(&a, ta).on(device).matmul_transposed(&stored(&b, tb).on(device), ta, tb)?;
            want.assert_matches(&product, TOLERANCE, format!("{m}x{k}x{n}, transposed {ta} {tb}"));
        }
    }
    Ok(())
}

fn strided_views(device: &Device) -> Result<()> {
    let a = Array::random(1, &[20, 30]);
    let b = Array::random(2, &[12, 1]);
    let left = a.on(device).slice_step(1, 3..27, 2)?.flip(0)?;
    let right = b.on(device).broadcast_to([12, 9])?;
    let a = Array::from_fn(&[20, 12], |at| a.at(&[19 - at[0], 3 + 2 * at[1]]));
    a.matmul(&Array::from_fn(&[12, 9], |at| b.at(at))).assert_matches(&left.matmul(&right)?, TOLERANCE, "views");
    a.t().matmul(&a).assert_matches(&left.t()?.matmul(&left)?, TOLERANCE, "one view on both sides");
    Ok(())
}

fn integers_are_exact(device: &Device) -> Result<()> {
    // Past 2²⁴, where a detour through f32 would lose the last digits.
    let a = Tensor::new([[40_001, 3], [-7, 20_003]], device)?;
    let product = a.matmul(&a)?;
    assert_eq!(product.dtype(), DType::I32);
    assert_eq!(product.to_vec::<i32>()?, [1_600_079_980, 180_012, -420_028, 400_119_988]);
    let mixed = Tensor::new([[true, false]], device)?.matmul(&Tensor::new([[0.5], [9.0]], device)?)?;
    assert_eq!((mixed.dtype(), mixed.item::<f32>()?), (DType::F32, 0.5));
    Ok(())
}

fn vectors(device: &Device) -> Result<()> {
    let v = Tensor::new([1.0, 2.0], device)?;
    let m = Tensor::new([[1.0, 2.0], [3.0, 4.0]], device)?;
    let read = |x: Tensor| Ok::<_, tilegrad::Error>((x.shape().to_vec(), x.to_vec::<f32>()?));
    assert_eq!(read(v.dot(&v)?)?, (vec![], vec![5.0]));
    assert_eq!(read(v.dot(&m)?)?, (vec![2], vec![7.0, 10.0]));
    assert_eq!(read(m.dot(&v)?)?, (vec![2], vec![5.0, 11.0]));
    assert_eq!(read(v.outer(&v)?)?, (vec![2, 2], vec![1.0, 2.0, 2.0, 4.0]));
    Ok(())
}

#[test]
fn factors_whose_terms_conflict_in_a_cache_are_copied_into_panels() -> Result<()> {
    let device = open(&DeviceOptions::new().tiling(Tiling::Register));
    // Rows of 1,024 and 1,536 elements, of which the product takes a part, in a batch that one factor lacks.
    for (m, n, copies) in [(1024, 128, 1), (1024, 1024, 2), (1000, 128, 0)] {
        let a = Array::random(1, &[3, 1024]);
        let b = Array::random(2, &[2, 3, 1536]);
        let left = a.on(&device).slice(1, ..m)?;
        let right = b.on(&device).slice(2, 9..9 + n)?.slice(0, ..1 + copies % 2)?;
        let product = left.matmul_transposed(&right, true, false)?.relu()?;
        let dispatches = growth(&device, |c| c.dispatches, || product.eval().unwrap());
        let term = |at: &[usize], k| a.at(&[k, at[1]]) * b.at(&[at[0], k, 9 + at[2]]);
        let want = Array::from_fn(product.shape(), |at| (0..3).map(|k| term(at, k)).sum::<f64>().max(0.0));
        want.assert_matches(&product, TOLERANCE, format!("{m}x3x{n}"));
        // A constrained device cuts the product up first.
        assert!(
            dispatches == 1 + copies as u64 || std::env::var_os("TILEGRAD_CONSTRAINED").is_some(),
            "{m}x3x{n}: {dispatches}"
        );
    }
    Ok(())
}

#[test]
fn the_four_transposes_are_four_pipelines_built_once() -> Result<()> {
    let device = open(&DeviceOptions::new());
    for pipelines in [1, 0] {
        let a = Array::random(1, &[32, 32]).on(&device);
        let b = Array::random(2, &[32, 32]).on(&device);
        for (ta, tb) in TRANSPOSES {
            let product = a.matmul_transposed(&b, ta, tb)?;
            assert_eq!(
                growth(&device, |c| c.pipelines_built, || product.eval().unwrap()),
                pipelines,
                "transposed {ta} {tb}"
            );
        }
    }
    Ok(())
}

#[test]
fn the_gradient_is_two_dispatches_and_no_transposed_copy() -> Result<()> {
    // A card's policy may put both products in one dispatch, which would hide a copy.
    let device = open(&DeviceOptions::new().policy(tilegrad::AdapterClass::Lavapipe));
    let [a, b, dy] = [1, 2, 3].map(|seed| Array::random(seed, &[32, 32]).on(&device).with_grad().unwrap());
    for (ta, tb) in TRANSPOSES {
        let gradients = a.matmul_transposed(&b, ta, tb)?.vjp(&dy, &[&a, &b])?;
        device.reset_peak_bytes();
        let before = device.counters();
        eval(&gradients)?;
        // Reading a transposed view would take a dispatch of its own.
        gradients.iter().try_for_each(|gradient| gradient.to_vec::<f32>().map(drop))?;
        let after = device.counters();
        assert_eq!(after.dispatches - before.dispatches, 2, "transposed {ta} {tb}");
        assert_eq!(after.peak_bytes - before.live_bytes, 2 * 32 * 32 * 4, "transposed {ta} {tb}");
    }
    Ok(())
}

#[test]
fn a_few_rows_by_a_large_matrix_agree_with_a_loop_on_the_cpu() -> tilegrad::Result<()> {
    let device = tilegrad::Device::cpu();
    let value = |at: usize| (at * at % 11) as f32 - 5.0;
    for (rows, terms, outputs) in [(2, 256, 301), (7, 48, 1400), (13, 256, 257), (32, 160, 500), (49, 512, 131)] {
        let numbers = Vec::from_iter((0..(rows + outputs) * terms).map(value));
        let all = tilegrad::Tensor::from_slice(&numbers, [rows + outputs, terms], &device)?;
        let sums = all.slice(0, ..rows)?.matmul(&all.slice(0, rows..)?.t()?)?;
        let (x, weights) = numbers.split_at(rows * terms);
        let dots = |x: &[f32]| {
            Vec::from_iter(weights.chunks(terms).map(|row| row.iter().zip(x).map(|(a, b)| a * b).sum::<f32>()))
        };
        assert_eq!(sums.to_vec::<f32>()?, Vec::from_iter(x.chunks(terms).flat_map(dots)), "{rows} rows");
    }
    Ok(())
}
