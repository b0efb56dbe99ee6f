//! How gradients are asked for, and the ways to change them.

use tilegrad::{
    Device, DeviceOptions, Error, KeepDims, Param, Result, Tensor, checkpoint, custom_gradient, detect_anomalies, grad,
    gradcheck, no_grad, value_and_grad,
};

use crate::array::Array;
use crate::devices::{both, open_both};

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
        let (x, weight) =
            (Array::random(1, &[512, 8]).on(&device), Param::new(&Array::random(2, &[8]).map(|x| x + 3.0).on(&device)));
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
        let ((plain, plain_peak), (saving, saving_peak)) = (run(false)?, run(true)?);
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
        let (forward, line) = (detect_anomalies(|| x.add(1)?.exp()?.mul(0)?.log()?.sin()), line!());
        let Err(Error::Anomaly { message, .. }) = forward else { panic!("{forward:?}") };
        assert!(message.starts_with(&format!("log made an infinity at {}:{line}:", file!())), "{message}");

        let (root, line) = (x.sqrt()?, line!());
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
