//! How gradients are asked for, and the ways to change them.

use std::f32::consts::E;

use tilegrad::{
    DType, Device, DeviceOptions, Error, KeepDims, Param, Result, Tensor, checkpoint, custom_gradient,
    detect_anomalies, eval, grad, gradcheck, no_grad, value_and_grad,
};

use crate::array::Array;
use crate::devices::{both, growth, open_both};

fn slope(y: &Tensor, x: &Tensor) -> Result<Vec<f32>> {
    y.sum(..)?.grad(&[x])?[0].to_vec()
}

#[test]
fn max_gives_each_tie_the_whole_gradient_and_amax_shares_it() -> Result<()> {
    for device in both() {
        let x = Tensor::new([3.0, 3.0, 1.0, 1.0], &device)?.with_grad()?;
        assert_eq!(slope(&x.max(..)?, &x)?, [1.0, 1.0, 0.0, 0.0]);
        assert_eq!(slope(&x.min(..)?, &x)?, [0.0, 0.0, 1.0, 1.0]);
        assert_eq!(slope(&x.amax(..)?, &x)?, [0.5, 0.5, 0.0, 0.0]);
        assert_eq!(slope(&x.amin(..)?, &x)?, [0.0, 0.0, 0.5, 0.5]);
        assert_eq!(slope(&x.reshape([2, 2])?.max_pool2d(2)?, &x)?, [1.0, 0.0, 0.0, 0.0]);
    }
    Ok(())
}

#[test]
fn the_maximum_of_a_fused_value_finds_its_element_again() -> Result<()> {
    for device in both() {
        let [a, b, c] = [1, 2, 3].map(|seed| Array::random(seed, &[50, 7]).on(&device).with_grad().unwrap());
        let best = a.mul(&b)?.add(&c)?.max(1)?;
        assert_eq!(best.sum(..)?.grad(&[&c])?[0].sum(1)?.to_vec::<f32>()?, [1.0; 50]);
    }
    Ok(())
}

#[test]
fn a_product_with_zeros_has_a_finite_gradient() -> Result<()> {
    let x = Tensor::new([[2.0, 0.0, 3.0], [0.0, 0.0, 5.0]], &Device::cpu())?.with_grad()?;
    assert_eq!(slope(&x.prod(1)?, &x)?, [0.0, 6.0, 0.0, 0.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn backward_works_once_and_grad_any_number_of_times() -> Result<()> {
    let x = Tensor::new(3.0, &Device::cpu())?.with_grad()?;
    let y = x.square()?;
    assert_eq!([slope(&y, &x)?, slope(&y, &x)?], [[6.0], [6.0]]);
    assert_eq!(y.backward()?.wrt(&x).unwrap().item::<f32>()?, 6.0);
    for again in [y.backward().map(drop), y.add(&x)?.backward().map(drop), y.grad(&[&x]).map(drop)] {
        assert!(again.unwrap_err().to_string().contains("an earlier backward has released"));
    }
    assert_eq!(y.item::<f32>()?, 9.0);
    Ok(())
}

#[test]
fn detach_and_no_grad_stop_the_gradient() -> Result<()> {
    let x = Tensor::new([3.0], &Device::cpu())?.with_grad()?;
    assert_eq!(slope(&x.mul(x.detach())?, &x)?, [3.0]);
    assert_eq!(slope(&x.mul(no_grad(|| x.square()))?, &x)?, [9.0]);
    // These have nothing to do at this shape, which must not let a gradient through.
    for same in no_grad(|| [x.sum(KeepDims(0)), x.reshape([1]), x.slice(0, ..), x.cast(x.dtype()), x.pad(&[], 0.0)]) {
        assert!(!same?.requires_grad());
    }
    assert!(!no_grad(|| x.split(0, [1]))?[0].requires_grad());
    assert!(no_grad(|| x.with_grad())?.requires_grad());
    Ok(())
}

#[test]
fn an_unused_input_gets_zeros_from_grad_and_nothing_from_backward() -> Result<()> {
    let [x, unused] = [2.0, 5.0].map(|value| Tensor::new(value, &Device::cpu()).unwrap().with_grad().unwrap());
    assert_eq!(slope(&x.exp()?, &unused)?, [0.0]);
    assert!(x.exp()?.backward()?.wrt(&unused).is_none());
    Ok(())
}

#[test]
fn nested_grads_keep_their_variables_apart() -> Result<()> {
    let x = Tensor::new(1.0, &Device::cpu())?;
    // d/dx (x · d/dy (x + y) at y = x) is 1, and 2 if the two are confused.
    let outer = |x: &[Tensor]| &x[0] * grad(&[&x[0]], |y| &x[0] + &y[0])?.remove(0);
    let (value, gradients) = value_and_grad(&[&x], outer)?;
    assert_eq!((value.item::<f32>()?, gradients[0].item::<f32>()?), (1.0, 1.0));
    Ok(())
}

#[test]
fn gradcheck_passes_a_right_custom_gradient_and_names_a_wrong_one() -> Result<()> {
    let cube = |factor: f32| {
        move |x: &[Tensor]| {
            custom_gradient(&[&x[0]], |x| x[0].pow(3), move |x, _, dy| Ok(vec![x[0].square()?.mul(factor)?.mul(dy)?]))
        }
    };
    for device in both() {
        let x = Tensor::new([0.0, 0.9], &device)?;
        gradcheck(&[&x], cube(3.0))?;
        assert!(gradcheck(&[&x], cube(3.1)).unwrap_err().to_string().contains("element 1 of input 0"));
        gradcheck(&[&x], |x| Ok(cube(3.0)(x)?.sum(..)?.grad(&[&x[0]])?.remove(0)))?;
    }
    Ok(())
}

#[test]
fn a_custom_gradient_of_the_wrong_shape_is_an_error() -> Result<()> {
    let x = Tensor::new([1.0, 2.0], &Device::cpu())?.with_grad()?;
    let y = custom_gradient(&[&x], |x| x[0].sum(..), |_, _, dy| Ok(vec![dy.clone()]))?;
    let message = y.backward().unwrap_err().to_string();
    assert!(message.contains("gave [f32 []] for inputs [f32 [2]]") && message.contains(file!()), "{message}");
    Ok(())
}

#[test]
fn checkpointing_gives_the_same_gradients_in_less_memory() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let x = Array::random(1, &[512, 8]).on(&device);
        let weight = Param::new(&Array::random(2, &[8]).map(|x| x + 3.0).on(&device));
        let block = {
            let weight = weight.clone();
            move |x: &[Tensor]| (0..6).try_fold(x[0].clone(), |x, _| x.mul(weight.value())?.mul(x.rand_like())?.tanh())
        };
        let run = |checkpointed: bool| -> Result<(Array, u64)> {
            device.set_seed(1);
            device.reset_peak_bytes();
            let mut y = x.clone();
            for _ in 0..6 {
                y = if checkpointed { checkpoint(&[&y], block.clone())? } else { block(&[y])? };
            }
            let gradients = y.square()?.sum(..)?.backward()?;
            Ok((Array::read(gradients.get(&weight).unwrap()), device.counters().peak_bytes))
        };
        let (plain, plain_peak) = run(false)?;
        let (saving, saving_peak) = run(true)?;
        assert!(plain.data.iter().any(|slope| slope.abs() > 0.1));
        assert_eq!(plain.mismatch(&saving, 1e-3), None);
        assert!(saving_peak * 2 < plain_peak, "{saving_peak} bytes against {plain_peak} on {device}");
    }
    Ok(())
}

#[test]
fn anomaly_mode_names_the_first_bad_op_and_its_line() -> Result<()> {
    for device in both() {
        let x = Tensor::new([0.0, 1.0], &device)?.with_grad()?;
        let line = line!() + 1;
        let forward = detect_anomalies(|| x.add(1)?.exp()?.mul(0)?.log()?.sin());
        let Err(Error::Anomaly { message, .. }) = forward else { panic!("{forward:?}") };
        assert!(message.starts_with(&format!("log made an infinity at {}:{line}:", file!())), "{message}");

        let line = line!() + 1;
        let root = x.sqrt()?;
        let message = detect_anomalies(|| root.mul(2)?.sum(..)?.backward()).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("the gradient of sqrt made an infinity at {}:{line}:", file!())),
            "{message}"
        );

        let masked = detect_anomalies(|| x.gt(0)?.where_cond(&x, f32::NEG_INFINITY)?.softmax(0))?;
        assert_eq!(masked.to_vec::<f32>()?, [0.0, 1.0]);
        assert_eq!(x.log()?.to_vec::<f32>()?, [f32::NEG_INFINITY, 0.0], "the mode ends with its scope");
    }
    Ok(())
}

#[test]
fn gradients_at_the_edges_of_domains_are_pytorchs() -> Result<()> {
    const NAN: f32 = f32::NAN;
    const INF: f32 = f32::INFINITY;
    type Case = (&'static str, fn(&Tensor) -> Result<Tensor>, [f32; 6]);
    let cases: [Case; 16] = [
        ("abs", Tensor::abs, [0.0, -1.0, -1.0, 0.0, 1.0, 1.0]),
        ("relu", Tensor::relu, [1.0, 0.0, 0.0, 0.0, 1.0, 1.0]),
        ("expm1", Tensor::expm1, [NAN, 0.0, 0.3679, 1.0, E, INF]),
        ("log", Tensor::log, [NAN, 0.0, -1.0, INF, 1.0, 0.0]),
        ("log1p", Tensor::log1p, [NAN, 0.0, INF, 1.0, 0.5, 0.0]),
        ("sqrt", Tensor::sqrt, [NAN, NAN, NAN, INF, 0.5, 0.0]),
        ("rsqrt", Tensor::rsqrt, [NAN, NAN, NAN, -INF, -0.5, 0.0]),
        ("tanh", Tensor::tanh, [NAN, 0.0, 0.42, 1.0, 0.42, 0.0]),
        ("softplus", Tensor::softplus, [NAN, 0.0, 0.2689, 0.5, 0.7311, 1.0]),
        ("reciprocal", Tensor::reciprocal, [NAN, 0.0, -1.0, -INF, -1.0, 0.0]),
        ("clamp", |x| x.clamp(-1, 1), [0.0, 0.0, 1.0, 1.0, 1.0, 0.0]),
        ("a lower bound", |x| x.full_like(0.5).clamp(x, 2), [0.0, 0.0, 0.0, 0.0, 1.0, 0.0]),
        ("maximum with NaN", |x| x.maximum(NAN), [1.0; 6]),
        ("minimum of NaN", |x| x.full_like(NAN.into()).minimum(x), [1.0; 6]),
        ("a power of 0", |x| x.zeros_like().pow(x), [NAN, -INF, -INF, 0.0, 0.0, 0.0]),
        ("the power 0", |x| x.pow(0), [0.0; 6]),
    ];
    for device in both() {
        let x = Tensor::new([NAN, -INF, -1.0, 0.0, 1.0, INF], &device)?.with_grad()?;
        for (name, function, slopes) in cases {
            let recorded = Array { shape: vec![6], data: slopes.map(f64::from).into() };
            recorded.assert_matches(&function(&x)?.sum(..)?.grad(&[&x])?[0], 1e-4, name);
        }
    }
    Ok(())
}

#[test]
fn an_f16_gradient_that_fits_does_not_overflow_on_the_way() -> Result<()> {
    type Case = (fn(&Tensor) -> Result<Tensor>, f64, f64, f64);
    // A function, its input, the gradient of its result, and that of its input.
    let cases: [Case; 5] = [
        (Tensor::rsqrt, 2.0_f64.powi(-14), 1.0 / 1024.0, -1024.0),
        (Tensor::reciprocal, 1.0 / 1024.0, 1.0 / 1024.0, -1024.0),
        (|x| x.pow(-2), 1.0 / 64.0, 1.0 / 64.0, -8192.0),
        (|x| x.mul(Tensor::new([1024.0, -1023.0], x.device())?.cast(DType::F16)), 1.0, 128.0, 128.0),
        (|x| x.broadcast_to([70_000])?.amax(0), 1.0, 4096.0, 4096.0),
    ];
    for device in both() {
        for (function, x, dy, dx) in cases {
            let x = Tensor::new(x as f32, &device)?.cast(DType::F16)?.with_grad()?;
            let y = function(&x)?;
            Array { shape: vec![], data: vec![dx] }.assert_matches(&y.vjp(&y.full_like(dy), &[&x])?[0], 1e-3, dx);
        }
    }
    Ok(())
}

#[test]
fn a_weight_is_narrowed_once_a_step_and_its_gradient_never() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let weight = Param::new(&Array::random(1, &[8, 8]).on(&device));
        let copies = || [0; 3].map(|_| weight.value_as(DType::F16).unwrap());
        assert_eq!(growth(&device, |counters| counters.dispatches, || eval(&copies()).unwrap()), 1);

        // Each sum is past f16's range, and is odd.
        let x = Tensor::full([33, 8], 2047.0, &device)?.cast(DType::F16)?;
        let uses = copies();
        let rows = uses[2].take(0, &Tensor::new([[0, 1, 2, 3, 4, 5, 6, 7]; 33], &device)?)?.mul(2047)?;
        let total = |y: Tensor| y.cast(DType::F32)?.sum(..);
        let loss = total(x.matmul(&uses[0])?)?.add(total(x.matmul(&uses[1].t()?)?))?.add(total(rows))?;
        assert_eq!(loss.backward()?.get(&weight).unwrap().to_vec::<f32>()?, [3.0 * 33.0 * 2047.0; 64]);

        weight.set(&Tensor::full([8, 8], 2.0, &device)?)?;
        assert_eq!(weight.value_as(DType::F16)?.to_vec::<f32>()?, [2.0; 64]);
    }
    Ok(())
}

#[test]
fn a_frozen_weight_keeps_no_copy() -> Result<()> {
    let device = Device::cpu_with(&DeviceOptions::new());
    let weight = Param::new(&Array::random(1, &[64, 64]).on(&device));
    let live = device.counters().live_bytes;
    weight.value_as(DType::F16)?.eval()?;
    weight.set_frozen(true);
    weight.value_as(DType::F16)?.eval()?;
    assert_eq!(device.counters().live_bytes, live);
    Ok(())
}

#[test]
fn slices_of_any_chain_of_views_add_up_to_the_gradient() -> Result<()> {
    let device = Device::cpu();
    let x = Tensor::arange(0, 48, 1, &device)?.cast(DType::F32)?.reshape([2, 4, 6])?.with_grad()?;
    for seed in 0..300 {
        let mut draws = Array::random(seed, &[40]).data.into_iter().map(|draw| (draw.abs() * 1e4) as usize);
        let mut draw = |below: usize| draws.next().unwrap() % below;
        let mut view = x.clone();
        for _ in 0..draw(5) {
            let axis = draw(view.rank()) as isize;
            view = match draw(5) {
                0 => view.transpose(axis, -1)?,
                1 => view.flip(axis)?,
                2 => view.slice_step(axis, draw(2).min(view.size(axis)? - 1).., 1 + draw(2))?,
                3 if view.len().is_multiple_of(6) => view.reshape([3, -1, 2])?,
                _ => view.flatten(axis)?,
            };
        }
        // Parts that leave no gap, that leave one, or that overlap.
        let axis = draw(view.rank()) as isize;
        let kind = draw(3);
        let places = (usize::from(kind == 1)..view.size(axis)?).chain((kind == 2).then_some(0));
        let mut loss = view.slice(axis, ..0)?.sum(..)?;
        let mut expected = [0.0; 48];
        for (turn, place) in places.enumerate() {
            let part = view.select(axis, place)?;
            let weights = Array::random(turn as u64, part.shape());
            // Each element of x is its own place.
            Array::read(&part).data.iter().zip(&weights.data).for_each(|(&at, weight)| expected[at as usize] += weight);
            loss = if turn == 0 { loss.detach() } else { loss }.add(part.mul(weights.on(&device))?.sum(..))?;
        }
        let expected = Array { shape: vec![2, 4, 6], data: expected.into() };
        expected.assert_matches(loss.backward()?.wrt(&x).unwrap(), 1e-6, seed);
    }
    Ok(())
}

#[test]
fn the_gradient_of_a_loop_over_steps_moves_memory_in_proportion_to_them() -> Result<()> {
    type Loop = fn(&Tensor, usize) -> Result<Tensor>;
    let loops: [(&str, Loop); 3] = [
        ("writes", |x, time| {
            let write = |y: Tensor, step: usize| y.slice_update(0, step, &x.slice(0, step..=step)?.tanh()?);
            (0..time).try_fold(x.zeros_like(), write)?.square()?.sum(..)
        }),
        ("reads of a permuted view", |x, time| {
            let read = |step: usize| x.permute([2, 1, 0])?.select(2, step)?.tanh()?.sum(..);
            (1..time).try_fold(read(0)?, |sum, step| sum + read(step))
        }),
        ("reads of a slice", |x, time| {
            let read = |step: usize| x.slice(1, 1..)?.unsqueeze(0)?.select(1, step)?.tanh()?.sum(..);
            (1..time).try_fold(read(0)?, |sum, step| sum + read(step))
        }),
    ];
    let device = Device::cpu_with(&DeviceOptions::new());
    for (name, program) in loops {
        let moved = |time: usize| -> Result<u64> {
            let x = Array::random(1, &[time, 4, 8]).on(&device).with_grad()?;
            let gradients = program(&x, time)?.backward()?;
            Ok(growth(&device, |counters| counters.moved_bytes, || gradients.wrt(&x).unwrap().eval().unwrap()))
        };
        let short = moved(10)?;
        let long = moved(100)?;
        assert!(long < 12 * short, "{name}: {short} and {long} bytes");
    }
    Ok(())
}
