//! Rules of arithmetic that hold across ops: f16's range, what is masked out, the edges of domains, and grouping.

use tilegrad::{ConvOptions, CrossEntropyOptions, DType, Device, KeepDims, PoolOptions, Result, Tensor, f16, no_grad};

use crate::array::Array;
use crate::devices::{both, gpu};

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

struct Case {
    name: &'static str,
    shapes: &'static [&'static [usize]],
    function: fn(&[Tensor]) -> Result<Tensor>,
}

macro_rules! cases {
    ($(|$($x:ident: $shape:tt),+| $body:expr;)+) => {
        &[$(Case {
            name: stringify!($body),
            shapes: &[$(&$shape),+],
            function: |inputs| {
                let [$($x),+] = inputs else { unreachable!() };
                $body
            },
        }),+]
    };
}

impl Case {
    /// The result, then the gradient by each input when the result's is `dy`. With `recorded` the gradients are made
    /// ready for a second derivative, which stores much of what is otherwise fused away.
    fn run(&self, inputs: &[Tensor], dy: impl Fn(&[usize]) -> Array, recorded: bool) -> Result<Vec<Array>> {
        let inputs = inputs.iter().map(Tensor::with_grad).collect::<Result<Vec<_>>>()?;
        let result = (self.function)(&inputs)?;
        let gradients = || result.vjp(&dy(result.shape()).on(result.device()), &inputs.iter().collect::<Vec<_>>());
        let gradients = if recorded { gradients()? } else { no_grad(gradients)? };
        Ok([&result].into_iter().chain(&gradients).map(Array::read).collect())
    }
}

fn labels(values: [i32; 3], like: &Tensor) -> Result<Tensor> {
    Tensor::new(values, like.device())
}

fn smoothed() -> CrossEntropyOptions {
    CrossEntropyOptions::new().label_smoothing(0.2)
}

/// Every op that takes more than one step.
const COMPOSED: &[Case] = cases! {
    |x: [6]| x.square();
    |x: [6]| x.reciprocal();
    |x: [6]| x.log_sigmoid();
    |x: [6]| x.elu();
    |x: [6]| x.leaky_relu(0.25);
    |x: [6], low: [6]| x.clamp(low, 40_000);
    |x: [6], end: [6]| x.lerp(end, x.full_like(0.25).with_grad());
    |x: [2, 9]| x.sum(1);
    |x: [2, 9]| x.mean(1);
    |x: [2, 9]| x.var(1, 1);
    |x: [2, 9]| x.std(1, 0);
    |x: [2, 9]| x.norm(1);
    |x: [2, 9]| x.logsumexp(1);
    |x: [2, 9]| x.amax(1);
    |x: [2, 9]| x.cumsum(1);
    |x: [3]| Tensor::concat(&[x, &x.reciprocal()?.detach()], 0)?.prod(0);
    |x: [3]| Tensor::concat(&[x, &x.reciprocal()?.detach()], 0)?.cumprod(0)?.select(0, -1);
    |x: [2, 9]| x.softmax(1);
    |x: [2, 9]| x.log_softmax(1);
    |x: [2, 9], weight: [9], bias: [9]| x.layer_norm(weight, bias, 1e-5);
    |x: [4, 4]| x.avg_pool2d(2);
    |x: [4, 4]| x.avg_pool2d(PoolOptions::new(3).stride(1).padding(1));
    |x: [5, 4]| x.adaptive_avg_pool2d([2, 3]);
    |x: [4, 4]| x.max_pool2d(PoolOptions::new(3).stride(1).padding(1));
    |x: [2, 3]| x.repeat_interleave(1, 5);
    |x: [2], more: [3]| x.index_add(0, &labels([1, 1, 1], x)?, more);
    |x: [2, 2]| x.take(0, &labels([1, 1, 1], x)?);
    |a: [2, 3], b: [3, 2], c: [2, 2]| Tensor::einsum("ij,jk,kl->il", &[a, b, &c.reciprocal()?.detach()]);
    |a: [2, 9], b: [2]| Tensor::einsum("ij,i->i", &[a, &b.reciprocal()?.detach()]);
    |x: [3, 5]| x.cross_entropy_with(&labels([4, -100, 0], x)?, smoothed());
    |x: [3, 5], y: [3, 5]| x.soft_cross_entropy(y);
    |x: [6], y: [6]| x.mse_loss(y);
    |x: [6], y: [6]| x.l1_loss(y);
    |x: [6], y: [6]| x.huber_loss(y, 500.0);
    |x: [6], y: [6]| x.binary_cross_entropy_with_logits(y);
};

fn largest(array: &Array) -> f64 {
    array.data.iter().fold(0.0, |most, x| if x.is_nan() { INF } else { x.abs().max(most) })
}

/// The answer is the same op on the same numbers as f32, which other tests hold to f64.
#[test]
fn an_f16_result_that_fits_is_right_whatever_lies_on_the_way() -> Result<()> {
    let halves = |seed, shape: &[usize], scale: f64| {
        // Away from zero, so that every reciprocal fits.
        Array::random(seed, shape).map(|x| f16::from_f64((0.3 * x.signum() + 0.7 * x) * scale).to_f64())
    };
    let [cpu, gpu] = [Device::cpu(), gpu()];
    for case in COMPOSED {
        let mut compared = 0;
        for (seed, scale, dy_scale) in [(0, 2e-4, 1e-3), (9, 9.0, 3e4), (18, 900.0, 900.0), (27, 6e4, 0.1)] {
            let arrays: Vec<Array> = (seed..).zip(case.shapes).map(|(seed, x)| halves(seed, x, scale)).collect();
            let run = |device: &Device, dtype, recorded| {
                let inputs = arrays.iter().map(|x| x.on(device).cast(dtype)).collect::<Result<Vec<_>>>()?;
                case.run(&inputs, |shape| halves(99, shape, dy_scale), recorded)
            };
            let wanted = run(&cpu, DType::F32, false)?;
            let mut runs = vec![run(&cpu, DType::F16, false)?, run(&cpu, DType::F16, true)?];
            runs.push(run(&gpu, DType::F16, false)?);
            let fits = |want: &Array| largest(want) < 65_000.0;
            for (place, want) in wanted.iter().enumerate().filter(|(_, want)| fits(want) && fits(&wanted[0])) {
                let allowed = 4e-3 * largest(want) + 1e-7;
                for got in runs.iter().map(|results| &results[place]) {
                    let error = largest(&got.zip(want, |got, want| got - want));
                    assert!(error <= allowed, "{} at {scale}, result {place}: {got:?}, not {want:?}", case.name);
                }
                compared += 1;
            }
        }
        assert!(compared > case.shapes.len(), "{} never fits", case.name);
    }
    Ok(())
}

/// Each leaves out the end of the last row of its input, a 3 × 4 matrix.
const MASKING: &[Case] = cases! {
    |x: [3, 4]| x.masked_fill(&labels([0, 0, 1], x)?.unsqueeze(1)?.gt(0)?, 2);
    |x: [3, 4]| x.tril(-1)?.exp();
    |x: [3, 4]| x.triu(2)?.exp();
    |x: [3, 4]| x.take(0, &labels([1, 0, 1], x)?);
    |x: [3, 4]| x.take_along_axis(1, &labels([3, 2, 1], x)?.unsqueeze(1)?);
    |x: [3, 4]| x.slice_update(0, 2, &x.slice(0, ..1)?);
    |x: [3, 4]| x.max_pool2d(2);
    |x: [3, 4]| x.avg_pool2d(2);
    |x: [3, 4]| x.cross_entropy(&labels([3, 0, -100], x)?);
    |x: [3, 4]| x.cross_entropy_with(&labels([3, 0, -100], x)?, smoothed());
    |x: [3, 4]| x.cross_entropy_with(&labels([3, 0, 1], x)?, smoothed().ignore(1).per_example(true));
    |x: [3, 4]| x.cross_entropy_with(&labels([3, 0, -100], x)?, smoothed())?.grad(&[x])?[0].square();
    |x: [3, 4]| x.soft_cross_entropy(&Tensor::new([[0.5], [0.1], [0.0]], x.device())?.broadcast_to([3, 4])?);
    |x: [3, 4]| x.adaptive_avg_pool2d([2, 3])?.slice(0, ..1);
    |x: [3, 4]| x.flatten(0)?.cumsum(0)?.slice(0, ..10);
    |x: [3, 4]| x.flatten(0)?.cumprod(0)?.slice(0, ..10)?.sum(0);
};

#[test]
fn what_is_masked_out_has_no_say() -> Result<()> {
    let clean = Array::random(3, &[3, 4]);
    for (device, case) in both().iter().flat_map(|device| MASKING.iter().map(move |case| (device, case))) {
        let run = |x: &Array| case.run(&[x.on(device)], |shape| Array::random(4, shape), false);
        let wanted = run(&clean)?;
        assert!(wanted.iter().all(|want| largest(want) > 0.0 && largest(want) < INF), "{}", case.name);
        for poison in [NAN, INF, -INF] {
            let poisoned = Array::from_fn(&[3, 4], |at| if at[0] == 2 && at[1] >= 2 { poison } else { clean.at(at) });
            for (got, want) in run(&poisoned)?.iter().zip(&wanted) {
                assert_eq!(want.mismatch(got, 1e-6), None, "{} with {poison} on {device}", case.name);
            }
        }
    }
    Ok(())
}

/// Asserts the values of `function` at the vector `x`, and the gradient of their sum, element by element.
#[track_caller]
fn assert_at(x: &[f64], function: impl Fn(&Tensor) -> Result<Tensor>, values: &[f64], slopes: &[f64]) -> Result<()> {
    for device in both() {
        let x = Tensor::new(x, &device)?.with_grad()?;
        let (y, sum) = function(&x).and_then(|y| Ok((y.clone(), y.sum(..)?)))?;
        let recorded = sum.grad(&[&x])?.remove(0);
        let lean = no_grad(|| sum.grad(&[&x]))?.remove(0);
        for (got, want) in [(y, values), (recorded, slopes), (lean, slopes)] {
            let got = Array::read(&got).data;
            let agree = |(got, want): (&f64, &f64)| {
                got == want || (got / want - 1.0).abs() < 1e-4 || (got.is_nan() && want.is_nan())
            };
            assert!(got.len() == want.len() && got.iter().zip(want).all(agree), "{got:?}, not {want:?}, on {device}");
        }
    }
    Ok(())
}

#[test]
fn padding_and_terms_of_no_weight_have_no_say() -> Result<()> {
    let pool = |x: &Tensor| x.reshape([2, 2])?.max_pool2d(PoolOptions::new(3).stride(1).padding(1));
    assert_at(&[-INF; 4], pool, &[-INF; 4], &[4.0, 0.0, 0.0, 0.0])?;
    let loss = |x: &Tensor| x.reshape([2, 2])?.cross_entropy_with(&Tensor::new([1, -100], x.device())?, smoothed());
    assert_at(&[0.0, 0.0, -INF, -INF], loss, &[2_f64.ln()], &[0.4, -0.4, 0.0, 0.0])?;
    let targets = |x: &Tensor| Tensor::new([1.0, 0.0], x.device());
    assert_at(&[INF, -INF], |x| x.binary_cross_entropy_with_logits(&targets(x)?), &[0.0], &[0.0; 2])?;
    assert_at(&[3.0, -INF], |x| x.soft_cross_entropy(&targets(x)?), &[0.0], &[0.0; 2])
}

/// The answers are PyTorch's.
#[test]
fn gradients_at_the_edge_of_a_domain() -> Result<()> {
    let loss = |x: &Tensor| x.binary_cross_entropy(&Tensor::new([1.0, 0.0, 0.0, 1.0, 1.0], x.device())?)?.mul(5);
    assert_at(&[0.0, 0.0, 1.0, 1.0, 1e-20], loss, &[246.0517], &[-1e12, 0.0, 1e12, 0.0, -1e12])?;
    assert_at(&[NAN, INF, -INF], |x| x.clamp(0, 1), &[NAN, 1.0, 0.0], &[0.0; 3])?;
    assert_at(&[1.0; 3], |x| x.std(0, 1), &[0.0], &[0.0; 3])?;
    assert_at(&[0.0; 3], |x| x.norm(KeepDims(0)), &[0.0], &[0.0; 3])?;
    assert_at(&[INF, 100.0, 0.0], |x| x.logsumexp(0), &[INF], &[NAN, 0.0, 0.0])?;
    assert_at(&[1.0, NAN, 2.0], |x| x.max(0), &[NAN], &[0.0; 3])?;
    assert_at(&[3.0, NAN, 2.0], |x| x.min(0), &[NAN], &[0.0; 3])?;
    let edges = [NAN, INF, -INF, 0.0];
    assert_at(&edges, Tensor::elu, &[NAN, INF, -1.0, 0.0], &[NAN, 1.0, 0.0, 1.0])?;
    assert_at(&edges, |x| x.leaky_relu(0.5), &edges, &[0.5, 1.0, 0.5, 0.5])?;
    assert_at(&edges, Tensor::log_sigmoid, &[NAN, 0.0, -INF, -(2_f64.ln())], &[NAN, 0.0, 1.0, 0.5])?;
    assert_at(&edges, Tensor::reciprocal, &[NAN, 0.0, 0.0, INF], &[NAN, 0.0, 0.0, -INF])?;
    assert_at(&edges, |x| x.l1_loss(&x.zeros_like()), &[NAN], &[0.0, 0.25, -0.25, 0.0])?;
    assert_at(&edges, |x| x.huber_loss(&x.zeros_like(), 1.0), &[NAN], &[NAN, 0.25, -0.25, 0.0])
}

#[test]
fn grouping_makes_no_nan() -> Result<()> {
    let cumprod = |x: &Tensor| x.cumprod(0);
    let prod = |x: &Tensor| x.prod(0);
    assert_at(&[0.0, 1e30, 1e30, 1e30], cumprod, &[0.0; 4], &[INF, 0.0, 0.0, 0.0])?;
    assert_at(&[0.0, 1e30, 1e30, 1e30], prod, &[0.0], &[INF, 0.0, 0.0, 0.0])?;
    assert_at(&[2.0, 0.0, 3.0, 0.0], cumprod, &[2.0, 0.0, 0.0, 0.0], &[1.0, 8.0, 0.0, 0.0])?;
    assert_at(&[1e30, 1e-30, 1e30, 1e-30], prod, &[1.0], &[1e-30, 1e30, 1e-30, 1e30])?;
    assert_at(&[0.0, INF, 2.0, 1.0], prod, &[NAN], &[INF, 0.0, NAN, NAN])?;
    assert_at(&[-INF, 3e38, 3e38, 3e38], |x| x.cumsum(0), &[-INF; 4], &[4.0, 3.0, 2.0, 1.0])?;
    assert_at(&[-3e38, 3e38, 3e38, -3e38], |x| x.cumsum(0), &[-3e38, 0.0, 3e38, 0.0], &[4.0, 3.0, 2.0, 1.0])
}

#[test]
fn a_sum_whose_parts_overflow_is_that_of_the_plain_order() -> Result<()> {
    let huge = 2_f64.powi(127);
    for len in [5, 101, 4097] {
        let x: Vec<f64> = (0..len).map(|at| [-huge, huge, huge, -huge][at % 4]).collect();
        assert_at(&x, |x| x.sum(0), &[-huge], &vec![1.0; len])?;
        assert_at(&x[..len - 1], |x| x.mean(0), &[0.0], &vec![1.0 / (len - 1) as f64; len - 1])?;
    }
    assert_at(&[-INF, 0.0, 3e38, 3e38], |x| x.sum(0), &[-INF], &[1.0; 4])
}

#[test]
fn overlapping_windows_are_added_in_f32() -> Result<()> {
    for device in both().iter() {
        let row = |values: &[f32]| Tensor::new(values, device)?.cast(DType::F16)?.reshape([1, 1, 1, values.len()]);
        let spread = row(&[400.0, 400.0])?;
        let filters = row(&[256.0, 0.0, -255.0])?;
        let options = ConvOptions::new().stride([1, 2]);
        assert_eq!(spread.conv_transpose2d(&filters, options)?.to_vec::<f32>()?[2], 400.0);
        let x = row(&[0.0; 5])?.with_grad()?;
        assert_eq!(x.conv2d(&filters, options)?.vjp(&spread, &[&x])?[0].to_vec::<f32>()?[2], 400.0);
    }
    Ok(())
}

#[test]
fn second_derivatives_of_products_are_right_at_zeros() -> Result<()> {
    let slope_by_last = |y: Tensor, x: &Tensor| y.sum(..)?.grad(&[x])?[0].select(0, -1);
    for device in both() {
        let x = Tensor::new([0.0, 3.0, 5.0], &device)?.with_grad()?;
        for y in [x.prod(0)?, x.cumprod(0)?] {
            assert_eq!(slope_by_last(y, &x)?.grad(&[&x])?[0].to_vec::<f32>()?, [3.0, 0.0, 0.0]);
        }
    }
    Ok(())
}

#[test]
fn a_scalar_in_a_comparison_takes_the_tensors_type() -> Result<()> {
    for device in both().iter() {
        let stored = Tensor::new([f16::from_f32(0.1)], device)?;
        let pending = Tensor::new([f16::ONE], device)?.mul(0.1)?;
        for x in [&pending, &stored, &stored.full_like(0.1)] {
            let answers = Tensor::concat(&[x.eq(0.1)?, x.le(0.1)?, x.ge(0.1)?, x.ne(0.1)?, x.lt(0.1)?, x.gt(0.1)?], 0)?;
            assert_eq!(answers.to_vec::<bool>()?, [true, true, true, false, false, false]);
        }
        assert!(Tensor::new(f16::from_f32(2048.0), device)?.eq(2049)?.item::<bool>()?);
        assert!(!Tensor::new(0, device)?.eq(0.5)?.item::<bool>()?);
    }
    Ok(())
}

#[test]
fn erf_and_gelu_keep_their_digits_into_the_tails() -> Result<()> {
    for device in both() {
        let x = Tensor::linspace(-8.0, 8.0, 4001, &device)?;
        let erf = x.erf()?.to_vec::<f32>()?;
        let gelu = x.gelu()?.to_vec::<f32>()?;
        for (at, x) in x.to_vec::<f32>()?.into_iter().map(f64::from).enumerate() {
            let is_near = |ours: f32, exact: f64, share: f64| (f64::from(ours) - exact).abs() <= share * exact.abs();
            let exact = 0.5 * x * libm::erfc(-x / 2_f64.sqrt());
            assert!(is_near(erf[at], libm::erf(x), 1e-6) && is_near(gelu[at], exact, 2e-5), "{x} on {device}");
        }
    }
    Ok(())
}

#[test]
fn a_difference_is_rounded_before_it_is_used() -> Result<()> {
    for device in both() {
        let x = Tensor::new([1.0, 3.0], &device)?;
        let large = Tensor::new([1e10, -1e10], &device)?;
        // A compiler that regroups this gives x back.
        assert_eq!(x.sub(&large)?.add(&large)?.to_vec::<f32>()?, [0.0, 0.0], "{device}");
        let logs = Tensor::new([1e7, 1e7], &device)?.log_softmax(0)?.to_vec::<f32>()?;
        assert!(logs.iter().all(|log| (log + 2.0_f32.ln()).abs() < 1e-6), "{logs:?} on {device}");
    }
    Ok(())
}
