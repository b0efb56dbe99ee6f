//! NaN, infinities and extremes go through ops as IEEE 754 has it, whatever the driver's fast math does.

use tilegrad::{DType, Device, KeepDims, PoolOptions, Result, Tensor};

use crate::array::Array;
use crate::devices::{both, on_every_tiling};
use crate::outcomes::assert_fails;

const NAN: f64 = f64::NAN;
const INF: f64 = f64::INFINITY;

on_every_tiling!(a_nan_anywhere_wins_a_reduction, extremes_start_from_no_made_up_bound);

fn array(data: &[f64]) -> Array {
    Array { shape: vec![data.len()], data: data.iter().map(|&x| f64::from(x as f32)).collect() }
}

/// Compares element by element, so that a huge value cannot hide an error in a tiny one.
#[track_caller]
fn assert_each(name: &str, got: &Tensor, want: &Array) {
    for (place, (&value, &want)) in Array::read(got).data.iter().zip(&want.data).enumerate() {
        let want = f64::from(want as f32);
        let near = want.is_finite() && (value - want).abs() <= 1e-4 * want.abs() + 1e-30;
        let agree = near || value == want || (value.is_nan() && want.is_nan());
        assert!(agree, "{name} on {}, element {place}: got {value}, want {want}", got.device());
    }
}

#[test]
fn unary_ops() -> Result<()> {
    type Row = (&'static str, fn(&Tensor) -> Result<Tensor>, fn(f64) -> f64);
    let rows: [Row; 14] = [
        ("relu", Tensor::relu, |x| if x < 0.0 { 0.0 } else { x }),
        ("clamp", |x| x.clamp(-1, 1), |x| x.clamp(-1.0, 1.0)),
        ("exp", Tensor::exp, f64::exp),
        ("expm1", Tensor::expm1, f64::exp_m1),
        ("log", Tensor::log, f64::ln),
        ("log1p", Tensor::log1p, f64::ln_1p),
        ("sqrt", Tensor::sqrt, f64::sqrt),
        ("tanh", Tensor::tanh, f64::tanh),
        ("sigmoid", Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        ("softplus", Tensor::softplus, |x| if x > 50.0 { x } else { x.exp().ln_1p() }),
        ("is_nan", Tensor::is_nan, |x| x.is_nan().into()),
        ("is_finite", Tensor::is_finite, |x| x.is_finite().into()),
        ("cast to bool", |x| x.cast(DType::Bool), |x| (x != 0.0).into()),
        ("cast to i32", |x| x.cast(DType::I32), |x| (x as i32).into()),
    ];
    let x = array(&[
        NAN, INF, -INF, 0.0, 1e-8, -1e-8, 1e-4, 1.0, -1.0, 20.0, -20.0, 60.0, -60.0, 200.0, -200.0, 3e38, -3e38,
    ]);
    for device in both() {
        for (name, op, answer) in rows {
            assert_each(name, &op(&x.on(&device))?, &x.map(answer));
        }
    }
    Ok(())
}

#[test]
fn sine_and_cosine_are_accurate_at_every_scale() -> Result<()> {
    let draws = Array::random(1, &[160, 32]);
    let x = array(&Array::from_fn(&draws.shape, |at| draws.at(at) * 2_f64.powi(at[0] as i32 - 32)).data);
    for device in both() {
        x.map(f64::sin).assert_matches(&x.on(&device).sin()?, 3e-7, "sin");
        x.map(f64::cos).assert_matches(&x.on(&device).cos()?, 3e-7, "cos");
        assert_each("sin", &array(&[NAN, INF, -1e-20]).on(&device).sin()?, &array(&[NAN, NAN, -1e-20]));
    }
    Ok(())
}

#[test]
fn binary_ops() -> Result<()> {
    type Row = (&'static str, fn(&Tensor, &Tensor) -> Result<Tensor>, fn(f64, f64) -> f64);
    let rows: [Row; 10] = [
        ("eq", |a, b| a.eq(b), |a, b| (a == b).into()),
        ("ne", |a, b| a.ne(b), |a, b| (a != b).into()),
        ("lt", |a, b| a.lt(b), |a, b| (a < b).into()),
        ("ge", |a, b| a.ge(b), |a, b| (a >= b).into()),
        ("maximum", |a, b| a.maximum(b), |a, b| if a.is_nan() || a > b { a } else { b }),
        ("minimum", |a, b| a.minimum(b), |a, b| if a.is_nan() || a < b { a } else { b }),
        ("mul", |a, b| a * b, |a, b| a * b),
        ("div", |a, b| a / b, |a, b| a / b),
        ("pow", |a, b| a.pow(b), f64::powf),
        ("where", |a, b| a.gt(0)?.where_cond(a, b), |a, b| if a > 0.0 { a } else { b }),
    ];
    let b = array(&[NAN, INF, -INF, 0.0, 1.0, -1.0, 0.5, -2.0, 3.0]);
    let a = Array { shape: vec![b.data.len(), 1], ..b.clone() };
    for device in both() {
        for (name, op, answer) in rows {
            assert_each(name, &op(&a.on(&device), &b.on(&device))?, &a.zip(&b, answer));
        }
    }
    Ok(())
}

fn a_nan_anywhere_wins_a_reduction(device: &Device) -> Result<()> {
    for len in [3, 5000] {
        let places = [0, len / 2, len - 1];
        let rows =
            Array::from_fn(
                &[3, len],
                |at| if at[1] >= places[at[0]] && at[1] <= places[at[0]] + 1 { NAN } else { INF },
            );
        for (x, axis) in [(rows.on(device), 1), (rows.t().on(device), 0)] {
            assert_each("max", &x.max(axis)?, &array(&[NAN; 3]));
            assert_each("min", &x.min(axis)?, &array(&[NAN; 3]));
            assert_eq!(x.argmax(axis)?.to_vec::<i32>()?, places.map(|place| place as i32));
        }
    }
    Ok(())
}

fn extremes_start_from_no_made_up_bound(device: &Device) -> Result<()> {
    let x = Tensor::new([[-INF, -INF, -INF], [INF, INF, INF], [-3e38, -3.1e38, -3e38]], device)?;
    assert_each("max", &x.max(1)?, &array(&[-INF, INF, -3e38]));
    assert_each("min", &x.min(1)?, &array(&[-INF, INF, -3.1e38]));
    assert_eq!(x.argmin(1)?.to_vec::<i32>()?, [0, 0, 1]);
    let integers = Tensor::new([[i32::MIN; 2], [i32::MAX; 2]], device)?;
    assert_eq!([integers.max(1)?.to_vec::<i32>()?, integers.min(1)?.to_vec()?], [[i32::MIN, i32::MAX]; 2]);
    let flags = Tensor::new([[false; 2], [true; 2]], device)?;
    assert_eq!([flags.max(1)?.to_vec::<bool>()?, flags.min(1)?.to_vec()?], [[false, true]; 2]);
    assert_eq!(flags.max_pool2d(PoolOptions::new(2).padding(1))?.to_vec::<bool>()?, [false, false, true, true]);
    Ok(())
}

#[test]
fn softmax_and_its_kin_survive_extreme_rows() -> Result<()> {
    for device in both() {
        let x = Tensor::new([[1e30, 0.0], [-1e30, -1e30], [-INF, 0.0], [NAN, 0.0], [-INF, -INF]], &device)?;
        assert_each("softmax", &x.softmax(1)?, &array(&[1.0, 0.0, 0.5, 0.5, 0.0, 1.0, NAN, NAN, NAN, NAN]));
        assert_each("logsumexp", &x.logsumexp(KeepDims(1))?, &array(&[1e30, -1e30, 0.0, NAN, -INF]));
        let loss = x.slice(0, ..3)?.cross_entropy(&Tensor::new([0, 0, 1], &device)?)?;
        assert_each("cross_entropy", &loss, &array(&[2_f64.ln() / 3.0]));
    }
    Ok(())
}

#[test]
fn saturated_activations_have_finite_gradients() -> Result<()> {
    type Row = (fn(&Tensor) -> Result<Tensor>, f64);
    let rows: [Row; 7] = [
        (Tensor::tanh, 0.0),
        (Tensor::sigmoid, 0.0),
        (Tensor::softplus, 1.0),
        (Tensor::silu, 1.0),
        (Tensor::elu, 1.0),
        (Tensor::gelu, 1.0),
        (Tensor::gelu_tanh, 1.0),
    ];
    for device in both() {
        let x = Tensor::new([-1e30, -100.0, 100.0, 1e30], &device)?.with_grad()?;
        for (row, (op, far_slope)) in rows.into_iter().enumerate() {
            let slopes = op(&x)?.sum(..)?.grad(&[&x])?.remove(0);
            array(&[0.0, 0.0, far_slope, far_slope]).assert_matches(&slopes, 1e-6, format!("row {row}"));
        }
    }
    Ok(())
}

#[test]
fn integers_wrap_and_never_trap() -> Result<()> {
    for device in both() {
        let a = Tensor::new([i32::MAX, i32::MIN, -7, 7], &device)?;
        let b = Tensor::new([1, -1, 2, 0], &device)?;
        assert_eq!(a.add(&b)?.to_vec::<i32>()?, [i32::MIN, i32::MAX, -5, 7]);
        assert_eq!(a.floor_div(&b)?.to_vec::<i32>()?, [i32::MAX, i32::MIN, -4, 0]);
        assert_eq!(a.remainder(&b)?.to_vec::<i32>()?, [0, 0, 1, 0]);
    }
    Ok(())
}

#[test]
fn scatter_keeps_the_last_of_several_values_for_one_place() -> Result<()> {
    for device in both() {
        let x = Tensor::new([1, 2, 3, 4], &device)?;
        let values = Tensor::new([10, 20, 30, 40], &device)?;
        assert_eq!(x.scatter(0, &Tensor::new([2, 0, 2, -4], &device)?, &values)?.to_vec::<i32>()?, [40, 2, 30, 4]);
        assert_fails(x.scatter(0, &Tensor::new([2, 0], &device)?, &values), "the values their shape");
    }
    Ok(())
}
