//! Products that share a pass or a dispatch on a card: adapters, layers that read one input, and one token's.

use tilegrad::AdapterClass::{Amd, Browser, Nvidia};
use tilegrad::nn::{Layer, Linear, Lora, LoraOptions, Module, RmsNorm, Rotary};
use tilegrad::{DType, Device, DeviceOptions, Param, Result, Tensor, eval, gradcheck, no_grad};

use crate::array::Array;
use crate::devices::{dry_run, gpu, growth, open};

const SCALE: f64 = 2.0;

/// From -1 to 1, and exact in f16.
fn exact(seed: u64, shape: &[usize]) -> Array {
    Array::random(seed, shape).map(|x| (x * 64.0).round() / 64.0)
}

/// Layers, their adapters' parameters, and each one's three matrices on the host.
type Adapted = (Vec<Linear>, Vec<Param>, Vec<[Array; 3]>);

/// Adapted layers of these widths, with each one's weight and its adapter's two matrices.
fn adapted(inputs: usize, widths: &[usize], rank: usize, device: &Device) -> Result<Adapted> {
    let draw = |(seed, &outputs): (u64, &usize)| {
        [(0, [outputs, inputs]), (1, [rank, inputs]), (2, [outputs, rank])]
            .map(|(part, shape)| exact(3 * seed + part, &shape).map(|x| x / 4.0))
    };
    let matrices: Vec<[Array; 3]> = (1..).zip(widths).map(draw).collect();
    let layers = matrices
        .iter()
        .map(|[weight, ..]| Linear::from_weights(&weight.on(device), None))
        .collect::<Result<Vec<_>>>()?;
    let params = Lora::attach(&layers, LoraOptions::new(rank))?.parameters();
    for (param, value) in params.iter().zip(matrices.iter().flat_map(|[_, down, up]| [down, up])) {
        param.set(&value.on(device))?;
    }
    Ok((layers, params, matrices))
}

fn check_adapted_layers(rows: usize, inputs: usize, rank: usize, dtype: DType, device: &Device) -> Result<()> {
    let widths = [72, 40, 40];
    let (layers, params, matrices) = adapted(inputs, &widths, rank, device)?;
    let given = exact(20, &[rows, inputs]);
    let slopes = [21, 22, 23].map(|seed| exact(seed, &[rows, widths[seed as usize - 21]]));
    let x = given.on(device).cast(dtype)?.with_grad()?;
    let results = layers.iter().map(|layer| layer.forward(&x)).collect::<Result<Vec<_>>>()?;
    let losses =
        results.iter().zip(&slopes).map(|(y, dy)| y.mul(dy.on(device))?.sum(..)).collect::<Result<Vec<_>>>()?;
    let gradients = Tensor::stack(&losses, 0)?.sum(..)?.backward()?;
    eval(params.iter().filter_map(|param| gradients.get(param)).chain(gradients.wrt(&x)).chain(&results))?;

    let what = format!("{rows} × {inputs} of {dtype} at rank {rank} on {device}");
    let expect = |want: Array, got: &Tensor| {
        let largest = want.data.iter().fold(1.0, |most: f64, x| most.max(x.abs()));
        let off = Array::read(got)
            .zip(&want, |got, want| (got - want).abs())
            .data
            .into_iter()
            .fold(0.0, |a, b| if b <= a { a } else { b });
        assert!(off <= largest * if dtype == DType::F16 { 2e-3 } else { 1e-5 }, "{what}: off by {off} of {largest}");
    };
    let mut by_x = given.map(|_| 0.0);
    for (place, ([weight, down, up], dy)) in matrices.iter().zip(&slopes).enumerate() {
        let whole = weight.zip(&up.matmul(down), |weight, change| weight + SCALE * change);
        let by_whole = dy.t().matmul(&given).map(|x| SCALE * x);
        expect(given.matmul(&whole.t()), &results[place]);
        expect(up.t().matmul(&by_whole), gradients.get(&params[2 * place]).unwrap());
        expect(by_whole.matmul(&down.t()), gradients.get(&params[2 * place + 1]).unwrap());
        by_x = by_x.zip(&dy.matmul(&whole), |a, b| a + b);
    }
    expect(by_x, gradients.wrt(&x).unwrap());
    Ok(())
}

#[test]
fn adapted_layers_agree_with_f64() -> Result<()> {
    let policy = |class| open(&DeviceOptions::new().policy(class));
    for device in [Device::cpu(), gpu()] {
        for (rows, rank) in [(70, 8), (1, 3), (5, 1)] {
            check_adapted_layers(rows, 56, rank, DType::F32, &device)?;
        }
    }
    check_adapted_layers(70, 56, 8, DType::F16, &Device::cpu())?;
    check_adapted_layers(70, 56, 8, DType::F16, &policy(Amd))?;
    check_adapted_layers(67, 51, 3, DType::F32, &policy(Nvidia))?;
    // It can bind too few buffers for all the products of the input's gradient.
    check_adapted_layers(70, 56, 8, DType::F32, &policy(Browser))
}

#[test]
fn adapters_and_rotations_have_second_derivatives() -> Result<()> {
    let device = Device::cpu();
    let (layers, params, _) = adapted(6, &[4], 2, &device)?;
    let rotation = Rotary::new(&Rotary::frequencies(4, 100.0), &device)?.at(2, 3)?;
    let slope = |x: &[Tensor]| {
        let y = rotation.apply(&layers[0].forward(&x[0])?)?.sin()?.sum(..)?;
        let wanted = [params[0].value(), params[1].value()];
        let parts = y.grad(&[&wanted[0], &wanted[1]])?;
        parts[0].square()?.sum(..)? + parts[1].square()?.sum(..)?
    };
    gradcheck(&[&exact(9, &[3, 6]).on(&device)], slope)
}

#[test]
fn layers_on_one_input_share_their_dispatches() -> Result<()> {
    let device = dry_run(Nvidia);
    let (layers, params, _) = adapted(256, &[256, 256, 256], 8, &device)?;
    let x = Tensor::randn([1024, 256], &device)?.cast(DType::F16)?.with_grad()?;
    let step = || -> Result<()> {
        let results = Tensor::stack(&layers.iter().map(|layer| layer.forward(&x)).collect::<Result<Vec<_>>>()?, 0)?;
        let wanted: Vec<Tensor> = params.iter().map(Param::value).chain([x.clone()]).collect();
        let gradients = no_grad(|| results.vjp(&results, &Vec::from_iter(&wanted)))?;
        drop(results);
        eval(&gradients)
    };
    step()?;
    let (outcome, profile) = device.profile(step)?;
    outcome?;
    let products = profile.kernels().filter(|(name, _)| name.contains("matmul"));
    // Forward, the narrow products and the three wide ones. Back, the narrow ones, the matrices' and the input's.
    assert_eq!(products.map(|(_, counts)| counts.dispatches).sum::<u64>(), 1 + 3 + 3);
    Ok(())
}

#[test]
fn a_token_takes_its_norm_and_its_projections_in_one_dispatch() -> Result<()> {
    let device = open(&DeviceOptions::new().policy(Nvidia));
    let x = Array::random(1, &[1, 1, 96]);
    let scale = Array::random(2, &[96]);
    let weights = [(3, 80), (4, 80), (5, 24)].map(|(seed, outputs)| Array::random(seed, &[outputs, 96]));
    let stored = [&x, &scale].map(|x| x.on(&device));
    let on_device = weights.each_ref().map(|x| x.on(&device));
    let results = {
        let norm = RmsNorm::new(96, &device)?.epsilon(1e-12);
        let normal = no_grad(|| norm.forward(&stored[0]))?.mul(&stored[1])?;
        let [gate, up, other] = on_device.each_ref().map(|weight| normal.matmul_transposed(weight, false, true));
        [(gate?.relu()? * up?)?, other?]
    };
    assert_eq!(growth(&device, |counters| counters.dispatches, || eval(&results).unwrap()), 1);

    let size = (x.data.iter().map(|x| x * x).sum::<f64>() / 96.0).sqrt();
    let [gate, up, other] = weights.map(|weight| x.zip(&scale, |x, scale| x / size * scale).matmul(&weight.t()));
    gate.zip(&up, |gate, up| gate.max(0.0) * up).assert_matches(&results[0], 1e-4, "gated");
    other.assert_matches(&results[1], 1e-4, "other");
    Ok(())
}
