//! f16 where shaders lack the type, as on the class `other`. Halves are then packed in words.

use tilegrad::nn::{BatchNorm, Layer, Linear, Module};
use tilegrad::optim::{Adam, Optimizer};
use tilegrad::{AdapterClass, AttentionOptions, ConvOptions, DType, Device, DeviceOptions, Result, Tensor, no_grad};

use crate::array::Array;
use crate::devices::open;

/// Odd sizes throughout, so that neighbouring invocations write the two halves of one word.
fn results(device: &Device) -> Result<Vec<Tensor>> {
    let half = |seed: u64, shape: &[usize]| -> Result<Tensor> {
        let x = Array::random(seed, shape).on(device).cast(DType::F16)?;
        x.eval()?;
        x.with_grad()
    };
    let x = half(1, &[7, 9])?;
    let image = half(2, &[2, 3, 7, 7])?;
    let heads = half(3, &[1, 2, 21, 12])?;
    let mut results = vec![
        x.t()?.add(1)?.slice_update(0, 1, &half(4, &[3, 7])?)?,
        x.matmul_transposed(&half(5, &[75, 9])?, false, true)?.softmax(1)?,
        x.sum(0)?,
        x.sort(1)?.0,
        x.cumsum(1)?,
        x.take(0, &Tensor::new([6, 0, 3], device)?)?,
        x.cross_entropy(&Tensor::new([0, 1, 2, 3, 4, 5, 6], device)?)?,
        heads.detach().slice(2, ..1)?.attention(&heads.detach(), &heads.detach(), AttentionOptions::new())?,
    ];
    let features = image.conv2d(&half(6, &[5, 3, 3, 3])?, ConvOptions::new())?;
    let features = features.conv2d(&half(7, &[5, 1, 3, 3])?, ConvOptions::new().padding(1).groups(5))?;
    let pooled = BatchNorm::new(5, device)?.forward(&features)?.max_pool2d(2)?;
    let mixed = heads.attention(&heads, &heads, AttentionOptions::new().causal(true).bias(&half(8, &[21, 21])?))?;
    for (y, input) in [(pooled, &image), (mixed, &heads)] {
        results.extend(no_grad(|| y.vjp(&y.sin()?, &[input]))?);
        results.push(y);
    }
    let layer = Linear::from_weights(&Array::random(9, &[5, 9]).on(device), None)?;
    let mut adam = Adam::new(layer.parameters(), 0.1);
    for _ in 0..2 {
        adam.step(&layer.forward(&x.detach())?.square()?.sum(..)?.backward()?)?;
    }
    results.push(layer.forward(&x)?);
    Ok(results)
}

#[test]
fn every_family_of_kernels_agrees_with_the_cpu() -> Result<()> {
    let device = open(&DeviceOptions::new().policy(AdapterClass::Other));
    for (place, (got, want)) in results(&device)?.iter().zip(results(&Device::cpu())?).enumerate() {
        assert_eq!(got.dtype(), want.dtype());
        Array::read(&want).assert_matches(got, 1e-2, format!("result {place}"));
    }
    Ok(())
}

#[test]
fn special_values_are_kept_bit_for_bit() -> Result<()> {
    let values = [f32::INFINITY, -0.0, 6e-8, 1e5, -65504.0, 0.1, f32::NEG_INFINITY];
    let device = open(&DeviceOptions::new().policy(AdapterClass::Other));
    let stored = Tensor::new(values, &device)?.cast(DType::F16)?;
    stored.eval()?;
    let bits = |x: tilegrad::f16| x.to_bits();
    let got: Vec<u16> = stored.flip(0)?.to_vec()?.into_iter().rev().map(bits).collect();
    assert_eq!(got, values.map(tilegrad::f16::from_f32).map(bits));
    Ok(())
}
