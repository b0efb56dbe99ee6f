//! Sorting, selection, scans, scatter-add, max-pooling and cross-entropy on their own kernels, against plain loops.

use std::cmp::Ordering;

use tilegrad::{
    AdapterClass, CrossEntropyOptions, DType, Device, DeviceOptions, PoolOptions, Result, Tensor, Tiling, f16, no_grad,
};

use crate::array::{Array, indices, with};
use crate::devices::{dry_run, growth, on_every_tiling, open};

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

on_every_tiling!(sorts, selections, scans, long_scans_make_no_nan, scatters, max_pools, cross_entropies);

/// Noise with many ties, both zeros, infinities and NaN.
fn awkward(seed: u64, shape: &[usize]) -> Array {
    let specials = [NAN, INF, -INF, -0.0, 0.0, -NAN];
    Array::random(seed, shape).map(|x| *specials.get(((x + 1.0) * 90.0) as usize).unwrap_or(&(x * 300.0).round()))
}

/// The same values, in memory that runs backwards with the axes reversed.
fn strided(x: &Array, device: &Device) -> Result<Tensor> {
    let last = x.shape.len() - 1;
    let backwards: Vec<usize> = (0..x.shape[0]).rev().collect();
    x.take(0, &backwards).transpose(0, last).on(device).transpose(0, -1)?.flip(0)
}

/// Checks the first `keep` of each row of the matrix `x`.
fn assert_first(x: &Array, (values, places): (Tensor, Tensor), keep: usize, descending: bool) -> Result<()> {
    let compare = |a: f64, b: f64| a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()));
    let mut want_values = Vec::new();
    let mut want_places = Vec::new();
    for row in x.data.chunks(x.shape[1]) {
        let mut order: Vec<usize> = (0..row.len()).collect();
        let direction = if descending { Ordering::reverse } else { std::convert::identity };
        order.sort_by(|&a, &b| direction(compare(row[a], row[b])));
        want_values.extend(order[..keep].iter().map(|&at| row[at]));
        want_places.extend(order[..keep].iter().map(|&at| at as i32));
    }
    assert!(places.to_vec::<i32>()? == want_places, "{keep} of {:?} on {}", x.shape, places.device());
    Array { shape: vec![x.shape[0], keep], data: want_values }.assert_matches(&values, 0.0, "the values");
    Ok(())
}

fn sorts(device: &Device) -> Result<()> {
    for (seed, shape) in (0..).zip([[3, 1], [70, 7], [2, 32], [3, 33], [2, 300], [2, 1024], [2, 1025], [1, 5003]]) {
        let x = awkward(seed, &shape);
        assert_first(&x, x.on(device).sort(1)?, shape[1], false)?;
        assert_first(&x, strided(&x, device)?.topk(1, shape[1])?, shape[1], true)?;
    }
    let x = Array::random(1, &[2, 300]).map(|x| (x * 2e9) as f32 as f64).map(f64::trunc);
    assert_first(&x, x.on(device).cast(DType::I32)?.sort(1)?, 300, false)?;
    let x = awkward(2, &[2, 300]);
    assert_first(&x, x.on(device).cast(DType::F16)?.sort(1)?, 300, false)?;
    assert_eq!(Tensor::ones([3], device)?.sort(0)?.1.to_vec::<i32>()?, [0, 1, 2]);
    Ok(())
}

fn selections(device: &Device) -> Result<()> {
    for (seed, (shape, k)) in
        (0..).zip([([5, 20], 3), ([3, 700], 1), ([2, 9001], 40), ([1, 9001], 256), ([2, 2100], 300)])
    {
        // Rising values pass every bar, and equal ones are told apart by their places alone.
        let rising = Array::from_fn(&shape, |at| (at[1] / 3) as f64);
        for x in [awkward(seed, &shape), Array::random(seed, &shape), rising.map(|_| -INF), rising] {
            assert_first(&x, x.on(device).topk(1, k)?, k, true)?;
        }
    }
    Ok(())
}

fn running(x: &Array, axis: usize, combine: impl Fn(f64, f64) -> f64) -> Array {
    let mut totals = x.clone();
    let step = x.shape[axis + 1..].iter().product::<usize>();
    for place in (0..x.data.len()).filter(|place| place / step % x.shape[axis] > 0) {
        totals.data[place] = combine(totals.data[place - step], x.data[place]);
    }
    totals
}

fn scans(device: &Device) -> Result<()> {
    let cases: [(&[usize], usize); 5] =
        [(&[70, 9], 1), (&[3, 1100], 1), (&[20_001], 0), (&[700, 17], 0), (&[2, 300, 3], 1)];
    for (seed, (shape, axis)) in (0..).zip(cases) {
        let x = Array::random(seed, shape);
        running(&x, axis, |a, b| a + b).assert_matches(&strided(&x, device)?.cumsum(axis as isize)?, 1e-5, "cumsum");
        let factors = x.map(|x| f64::from((1.0 + x / 64.0).copysign(x + 0.9) as f32));
        running(&factors, axis, |a, b| a * b).assert_matches(
            &factors.on(device).cumprod(axis as isize)?,
            1e-4,
            "cumprod",
        );
    }
    let odd: Vec<i32> = Array::random(1, &[20_001]).data.iter().map(|x| (x * 2e9) as i32 | 1).collect();
    let wrapping = |combine: fn(i32, i32) -> i32| {
        let mut totals = odd.clone();
        (1..totals.len()).for_each(|at| totals[at] = combine(totals[at - 1], odd[at]));
        totals
    };
    let x = Tensor::new(&odd, device)?;
    assert!(x.cumsum(0)?.to_vec::<i32>()? == wrapping(i32::wrapping_add));
    assert!(x.cumprod(0)?.to_vec::<i32>()? == wrapping(i32::wrapping_mul));
    Ok(())
}

fn long_scans_make_no_nan(device: &Device) -> Result<()> {
    let row = |first, element: fn(usize) -> f64| {
        Array::from_fn(&[20_001], |at| if at[0] == 0 { first } else { element(at[0]) })
    };
    let huge = 2_f64.powi(100);
    for x in [row(0.0, |_| 1e30), row(huge, |at| 2_f64.powi([-100, -100, 100, 100][(at - 1) % 4])), row(INF, |_| 1e-30)]
    {
        let got = Array::read(&x.on(device).cumprod(0)?);
        assert!(got.data == running(&x, 0, |a, b| a * b).data, "cumprod from {} on {device}", x.data[0]);
    }
    let large = 2_f64.powi(127);
    for x in [row(-INF, |_| 3e38), row(-large, |at| 2_f64.powi(127) * [1.0, 1.0, -1.0, -1.0][(at - 1) % 4])] {
        let got = Array::read(&x.on(device).cumsum(0)?);
        assert!(got.data == running(&x, 0, |a, b| a + b).data, "cumsum from {} on {device}", x.data[0]);
    }
    Ok(())
}

/// Indices of both signs into an axis of `size`, most of which are one and the same.
fn crowded(seed: u64, shape: &[usize], size: usize) -> Array {
    Array::random(seed, shape).map(|x| if x.abs() < 0.6 { 2.0 } else { (x * 1e4 % size as f64).trunc() })
}

fn scatters(device: &Device) -> Result<()> {
    // The shapes of the table, of the indices before they are broadcast, and of the values.
    let cases = [
        ([1, 50, 3], [1, 4500, 1], [1, 4500, 3]),
        ([2, 7, 2], [2, 4100, 1], [2, 4100, 2]),
        ([3, 9, 3], [2, 4097, 2], [2, 4097, 2]),
        ([2, 400, 2], [1, 300, 2], [2, 300, 2]),
    ];
    for (seed, (table, distinct, shape)) in (0..).zip(cases) {
        let places = crowded(seed, &distinct, table[1]);
        let dy = Array::random(seed + 9, &shape);
        let mut want = Array::from_fn(&table, |_| 0.0);
        for at in indices(&shape) {
            let entry = want.place(&with(&at, 1, places.at(&at).rem_euclid(table[1] as f64) as usize));
            want.data[entry] += dy.at(&at);
        }
        let x = Tensor::zeros(table, device)?.with_grad()?;
        let taken = x.take_along_axis(1, &places.on(device).cast(DType::I32)?.broadcast_to(shape)?)?;
        want.assert_matches(&taken.vjp(&strided(&dy, device)?, &[&x])?[0], 1e-5, format!("into {table:?}"));
    }
    let places: Vec<i32> = (0..5000).map(|at| if at % 10 == 0 { -1 } else { 1 }).collect();
    let sums = Tensor::new([[7, 8], [9, 10], [11, 12]], device)?;
    let sums = sums.index_add(0, &Tensor::new(&places, device)?, &Tensor::full([5000, 2], 3, device)?)?;
    assert_eq!(sums.to_vec::<i32>()?, [7, 8, 13_509, 13_510, 1511, 1512]);
    Ok(())
}

fn max_pools(device: &Device) -> Result<()> {
    let cases =
        [([3, 3], [2, 2], [1, 1]), ([2, 3], [1, 4], [1, 0]), ([4, 2], [3, 1], [2, 1]), ([2, 4], [2, 4], [0, 0])];
    for (seed, (size, stride, padding)) in (0..).zip(cases) {
        let x = awkward(seed, &[2, 3, 6, 8]).map(|x| if x < 50.0 { -INF } else { (x / 50.0).round() });
        let count = |axis: usize| (x.shape[axis + 2] + 2 * padding[axis] - size[axis]) / stride[axis] + 1;
        let dy = Array::random(seed, &[2, 3, count(0), count(1)]).map(|x| (x * 64.0).round());
        let mut maxima = dy.clone();
        let mut gradient = x.map(|_| 0.0);
        for at in indices(&dy.shape) {
            let inside = |tap: Vec<usize>| {
                let [down, across] =
                    [0, 1].map(|axis| (at[axis + 2] * stride[axis] + tap[axis]).wrapping_sub(padding[axis]));
                (down < x.shape[2] && across < x.shape[3]).then(|| x.place(&[at[0], at[1], down, across]))
            };
            let wins = |new: f64, old: f64| !old.is_nan() && (new.is_nan() || new > old);
            let taps = indices(&size).filter_map(inside);
            let best = taps.reduce(|best, tap| if wins(x.data[tap], x.data[best]) { tap } else { best }).unwrap();
            maxima.data[dy.place(&at)] = x.data[best];
            gradient.data[best] += dy.at(&at);
        }
        let options = PoolOptions::new(size).stride(stride).padding(padding);
        let channels_last = x.transpose(1, 2).transpose(2, 3).on(device).permute([0, 3, 1, 2])?;
        let mut inputs = vec![x.on(device), channels_last, strided(&x, device)?];
        inputs.push(x.on(device).cast(DType::F16)?);
        for input in inputs {
            maxima.assert_matches(&input.max_pool2d(options)?, 0.0, format!("{options:?}"));
            let input = input.with_grad()?;
            let pooled = input.max_pool2d(options)?;
            gradient.assert_matches(&pooled.vjp(&dy.on(device), &[&input])?[0], 0.0, format!("{options:?}"));
            maxima.assert_matches(&pooled, 0.0, format!("{options:?}"));
        }
    }
    Ok(())
}

fn cross_entropies(device: &Device) -> Result<()> {
    for (seed, (classes, smoothing, dtype)) in
        (0..).zip([(257, 0.0, DType::F32), (5003, 0.2, DType::F32), (5003, 0.0, DType::F16)])
    {
        let noise = Array::random(seed, &[4, classes]).map(|x| f16::from_f64(9.0 * x).to_f64());
        // The second row is left out. Without smoothing, the third has most of its classes masked.
        let x = Array::from_fn(&noise.shape, |at| match at {
            [1, _] => NAN,
            [2, ..200] if smoothing == 0.0 => -INF,
            _ => noise.at(at),
        });
        let labels = [0, -100, 200, classes as i32 - 1];
        let probabilities = x.softmax(1);
        let target =
            |at: &[usize]| f64::from(labels[at[0]] == at[1] as i32) * (1.0 - smoothing) + smoothing / classes as f64;
        let counted = |term: &dyn Fn(f64, f64) -> f64| {
            Array::from_fn(&x.shape, |at| if at[0] == 1 { 0.0 } else { term(probabilities.at(at), target(at)) })
        };
        let losses = counted(&|p, target| if target == 0.0 { 0.0 } else { -target * p.ln() }).sum(1);
        let input = if smoothing > 0.0 { strided(&x, device)? } else { x.on(device) }.cast(dtype)?.with_grad()?;
        let options = CrossEntropyOptions::new().label_smoothing(smoothing).per_example(true);
        let got = input.cross_entropy_with(&Tensor::new(labels, device)?, options)?;
        losses.assert_matches(&got.unsqueeze(1)?, 1e-5, "the losses");
        let gradient = no_grad(|| got.vjp(&got.ones_like(), &[&input]))?.remove(0);
        let tolerance = if dtype == DType::F16 { 1e-3 } else { 1e-6 };
        counted(&|p, target| p - target).assert_matches(&gradient, tolerance, "the gradient");
    }
    Ok(())
}

#[test]
fn dispatches_are_few() -> Result<()> {
    for class in [AdapterClass::Nvidia, AdapterClass::Browser, AdapterClass::Lavapipe] {
        let device = dry_run(class);
        let stored = |shape: &[usize]| Tensor::rand(shape, &device).and_then(|x| x.eval().map(|()| x));
        let dispatches = |result: Tensor| growth(&device, |counters| counters.dispatches, || result.eval().unwrap());
        assert!(dispatches(stored(&[1 << 17])?.sort(0)?.0) <= 14);
        assert!(dispatches(stored(&[64, 50_257])?.topk(1, 40)?.0) <= 2);
        assert!(dispatches(stored(&[1 << 24])?.cumsum(0)?) <= 3);
        assert!(dispatches(stored(&[1 << 24])?.cumprod(0)?) <= 3);
        let places = Tensor::new(vec![1; 1 << 17], &device)?;
        let values = stored(&[1 << 17, 8])?;
        // The sort, two dispatches for the sums, and a copy of the table.
        assert!(dispatches(stored(&[1000, 8])?.index_add(0, &places, &values)?) <= 14 + 3);
    }
    Ok(())
}

/// The most that is held, beyond `x`, while the gradient of `loss` at twice `x` is found, in units of `x`'s size.
fn peak_of_gradient(device: &Device, x: &Array, loss: impl Fn(&Tensor) -> Result<Tensor>) -> Result<f64> {
    let input = x.on(device).with_grad()?;
    let before = device.counters().live_bytes;
    device.reset_peak_bytes();
    let gradients = loss(&input.mul(2)?)?.backward()?;
    gradients.wrt(&input).unwrap().eval()?;
    Ok((device.counters().peak_bytes - before) as f64 / (4 * x.data.len()) as f64)
}

#[test]
fn gradients_hold_no_windows_and_no_second_copy_of_the_logits() -> Result<()> {
    for device in [Device::cpu_with(&DeviceOptions::new()), open(&DeviceOptions::new().tiling(Tiling::Workgroup))] {
        let x = Array::random(1, &[32, 512]);
        let wide = PoolOptions::new(7).stride(1).padding(3);
        let peak = peak_of_gradient(&device, &x, |x| x.max_pool2d(wide)?.square()?.sum(..))?;
        assert!(peak <= 4.0, "pooling held {peak} images on {device}");
        let labels = Tensor::new([5; 32], &device)?;
        let peak = peak_of_gradient(&device, &x, |x| x.cross_entropy(&labels))?;
        assert!(peak < 1.5, "cross-entropy held {peak} sets of logits on {device}");
    }
    Ok(())
}
