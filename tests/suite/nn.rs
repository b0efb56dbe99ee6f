//! Modules: names, loading, modes, freezing, tying and bad input. `pytorch` checks the layers' values.

use std::sync::Arc;

use tilegrad::nn::*;
use tilegrad::optim::{Optimizer, Sgd};
use tilegrad::{
    AdapterClass, AttentionOptions, ConvOptions, DType, Device, DeviceOptions, Param, Result, Tensor, checkpoint, eval,
    gradcheck,
};

use crate::array::{Array, indices};
use crate::devices::{both, growth, open, with_policy};
use crate::outcomes::{assert_fails, assert_within};

struct Tied {
    table: Embedding,
    norms: Vec<BatchNorm>,
    head: Linear,
}
module!(Tied { table, norms, head });

fn tied(device: &Device) -> Result<Tied> {
    let table = Embedding::new(3, 2, device)?;
    let mut head = Linear::new(2, 3, device)?.without_bias();
    head.weight = table.weight.clone();
    Ok(Tied { table, norms: vec![BatchNorm::new(2, device)?], head })
}

#[test]
fn parameters_are_listed_once_and_the_state_under_every_name() -> Result<()> {
    let model = tied(&Device::cpu())?;
    let names: Vec<String> = model.named_parameters().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["table.weight", "norms.0.weight", "norms.0.bias"]);
    let norm =
        ["bias", "num_batches_tracked", "running_mean", "running_var", "weight"].map(|name| format!("norms.0.{name}"));
    let expected = [&["head.weight".to_owned()][..], &norm, &["table.weight".to_owned()]].concat();
    assert!(model.state_dict().keys().eq(&expected));
    Ok(())
}

#[test]
fn a_tied_weight_gets_both_gradients_and_one_update() -> Result<()> {
    for device in both() {
        let model = tied(&device)?;
        model.table.weight.set(&Tensor::new([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], &device)?)?;
        // The sum of row 0's products with every row.
        let loss = model.head.forward(&model.table.forward(&Tensor::new([0], &device)?)?)?.sum(..)?;
        Sgd::new([model.table.weight.clone(), model.head.weight.clone()], 1.0).step(&loss.backward()?)?;
        assert_eq!(model.head.weight.value().to_vec::<f32>()?, [-9.0, -12.0, 2.0, 2.0, 4.0, 4.0]);
    }
    Ok(())
}

#[test]
fn a_state_that_does_not_fit_lists_every_fault_and_changes_nothing() -> Result<()> {
    let device = Device::cpu();
    let model = tied(&device)?;
    let before = model.table.weight.value().to_vec::<f32>()?;
    let mut state = tied(&device)?.state_dict();
    state.remove("norms.0.bias");
    state.insert("extra".into(), Tensor::zeros([1], &device)?);
    state.insert("norms.0.weight".into(), Tensor::zeros([5], &device)?);
    let faults = "missing: norms.0.bias; unexpected: extra; misshapen: norms.0.weight is [5] instead of [2]";
    assert_fails(model.load_state_dict(&state), faults);
    assert_eq!(model.table.weight.value().to_vec::<f32>()?, before);
    Ok(())
}

#[test]
fn a_state_moves_between_devices() -> Result<()> {
    let [first, second] = [Device::cpu(), crate::devices::gpu()];
    let from = Linear::new(3, 2, &first)?;
    let to = Linear::new(3, 2, &second)?.without_bias();
    to.weight.set(&to.weight.value().zeros_like())?;
    to.load_state_dict(&[("weight".to_owned(), from.weight.value())].into())?;
    assert_eq!(to.weight.value().to_vec::<f32>()?, from.weight.value().to_vec::<f32>()?);
    Ok(())
}

#[test]
fn a_frozen_layer_stays_put_until_it_is_unfrozen() -> Result<()> {
    let device = Device::cpu();
    let first = std::sync::Arc::new(Linear::new(2, 2, &device)?);
    let model = Sequential::new().with(first.clone()).with(Linear::new(2, 1, &device)?);
    let mut sgd = Sgd::new(model.parameters(), 0.1).weight_decay(0.1);
    let mut moved = || -> Result<Vec<bool>> {
        let values =
            || model.parameters().iter().map(|param| param.value().to_vec()).collect::<Result<Vec<Vec<f32>>>>();
        let before = values()?;
        sgd.step(&model.forward(&Tensor::ones([1, 2], &device)?)?.backward()?)?;
        Ok(before.iter().zip(values()?).map(|(before, after)| *before != after).collect())
    };
    first.freeze();
    assert_eq!(moved()?, [false, false, true, true]);
    first.unfreeze();
    assert_eq!(moved()?, [true; 4]);
    Ok(())
}

#[test]
fn initial_weights_fill_pytorchs_ranges() -> Result<()> {
    let device = Device::cpu();
    let grouped = ConvOptions::new().groups(2);
    let lstm = Lstm::new(9, 25, &device)?;
    let cases: [(Param, f32); 5] = [
        (Linear::new(100, 30, &device)?.weight, 0.1),
        (Conv2d::new(8, 64, 5, grouped, &device)?.weight, 0.1),
        (ConvTranspose2d::new(64, 8, 5, grouped, &device)?.weight, 0.1),
        (lstm.parameters().remove(0), 0.2),
        (MultiHeadAttention::new(24, 2, &device)?.in_proj_weight, 0.25),
    ];
    for (param, bound) in cases {
        let low = param.value().min(..)?.item::<f32>()?;
        let high = param.value().max(..)?.item::<f32>()?;
        assert!([-low, high].iter().all(|end| (0.98 * bound..=bound).contains(end)), "{param:?}: {low} to {high}");
    }
    Ok(())
}

#[test]
fn dropout_keeps_the_mean_in_training_and_everything_in_evaluation() -> Result<()> {
    for device in both() {
        let model = Sequential::new().with(Dropout::new(0.75)?);
        let x = Tensor::ones([4000], &device)?.with_grad()?;
        let y = model.forward(&x)?;
        let values = y.to_vec::<f32>()?;
        assert!(values.iter().all(|&value| value == 0.0 || value == 4.0));
        assert!((y.mean(..)?.item::<f32>()? - 1.0).abs() < 0.1);
        assert_eq!(y.sum(..)?.grad(&[&x])?[0].to_vec::<f32>()?, values);
        assert_ne!(model.forward(&x)?.to_vec::<f32>()?, values);
        assert_eq!(Dropout::new(1.0)?.forward(&x)?.to_vec::<f32>()?, [0.0; 4000]);
        model.set_training(false);
        assert_eq!(model.forward(&x)?.to_vec::<f32>()?, [1.0; 4000]);
    }
    Ok(())
}

#[test]
fn checkpointed_batch_norm_counts_a_batch_once() -> Result<()> {
    let device = Device::cpu();
    let norm = Arc::new(BatchNorm::new(1, &device)?);
    let inside = norm.clone();
    let y = checkpoint(&[&Tensor::new([[10.0], [30.0]], &device)?], move |x| inside.forward(&x[0]))?;
    drop(y.square()?.sum(..)?.backward()?);
    assert_within(&norm.running_mean.value(), &Tensor::new([2.0], &device)?, 1e-6, "the running mean");
    Ok(())
}

#[test]
fn losses_and_masks_stay_finite_at_the_extremes() -> Result<()> {
    for device in both() {
        let certain = Tensor::new([0.0, 1.0, 0.0, 1.0], &device)?.with_grad()?;
        let loss = certain.binary_cross_entropy(&Tensor::new([0.0, 1.0, 1.0, 0.0], &device)?)?;
        assert_eq!(loss.item::<f32>()?, 50.0);
        assert!(loss.grad(&[&certain])?[0].to_vec::<f32>()?.iter().all(|slope| slope.is_finite()));

        let masked = Tensor::new([0.0, f32::NEG_INFINITY], &device)?;
        assert_eq!(masked.soft_cross_entropy(&Tensor::new([1.0, 0.0], &device)?)?.item::<f32>()?, 0.0);

        let x = Tensor::randn([1, 2, 4], &device)?;
        let nothing = Tensor::new(false, &device)?;
        let y =
            MultiHeadAttention::new(4, 2, &device)?.attend(&x, &x, &x, AttentionOptions::new().visible(&nothing))?;
        assert_eq!(y.to_vec::<f32>()?, [0.0; 8]);
    }
    Ok(())
}

#[test]
fn bad_input_names_the_layer_and_the_shapes() -> Result<()> {
    let device = &Device::cpu();
    let x = &Tensor::zeros([1, 3], device)?;
    let plain = ConvOptions::new();
    assert_fails(Linear::new(4, 2, device)?.forward(x), "Linear: the last axis must have size 4; given f32 [1, 3]");
    assert_fails(Linear::new(3, 2, &Device::cpu())?.forward(x), "Linear: the tensors are on two devices");
    assert_fails(Linear::new(usize::MAX, 2, device), "Linear::new: shape");
    assert_fails(Conv2d::new(3, 4, 3, plain, device)?.forward(x), "Conv2d: the input and the filters must have rank 4");
    assert_fails(Conv2d::new(3, 4, 3, plain.groups(2), device), "3 and 4 channels do not both divide into 2 groups");
    assert_fails(Conv1d::new(3, 4, 0, plain, device), "Conv1d::new: filters of size [0] are empty");
    assert_fails(LayerNorm::new(4, device)?.forward(x), "LayerNorm: the last axis must have size 4");
    assert_fails(RmsNorm::new(1, device)?.forward(x), "RmsNorm: the last axis must have size 1");
    assert_fails(BatchNorm::new(1, device)?.forward(x), "BatchNorm: the input must be [batch, 1, …]");
    assert_fails(BatchNorm::new(3, device)?.forward(x), "more than one value for each channel");
    assert_fails(GroupNorm::new(2, 3, device), "3 channels do not make 2 groups");
    assert_fails(MultiHeadAttention::new(6, 0, device), "width 6 does not divide into 0 heads");
    assert_fails(Dropout::new(1.5), "probability 1.5");
    assert_fails(x.mse_loss(&x.squeeze(0)?), "mse_loss: the predictions and the targets must have the same shape");
    for index in [-1, 5] {
        let message = format!("Embedding: index {index} is out of range for size 5");
        assert_fails(Embedding::new(5, 2, device)?.forward(&Tensor::new([index], device)?), &message);
    }
    let lstm = Lstm::new(3, 2, device)?;
    let sequence = x.unsqueeze(0)?;
    assert_fails(lstm.forward(x), "Lstm: the input must be [batch, time, inputs]");
    assert_fails(lstm.run(&sequence, Some(&Tensor::new([2], device)?), None), "Lstm: the lengths must be from 0 to 1");
    Ok(())
}

#[test]
fn anomaly_mode_sees_inside_an_lstm() -> Result<()> {
    let device = Device::cpu();
    let lstm = Lstm::new(2, 3, &device)?;
    let x = Tensor::ones([1, 4, 2], &device)?;
    drop(tilegrad::detect_anomalies(|| lstm.forward(&x))?);
    let weight = &lstm.parameters()[0];
    weight.set(&weight.value().mul(f32::NAN)?)?;
    assert_fails(tilegrad::detect_anomalies(|| lstm.forward(&x)), "Lstm made a NaN");
    Ok(())
}

/// Batch normalisation in f64: the result, the three gradients, and the running mean and variance.
fn batch_norm_by_hand(x: &Array, dy: &Array, weight: &Array) -> [Array; 6] {
    let mean_of = |term: &dyn Fn(&[usize]) -> f64| {
        let mut means = vec![0.0; x.shape[1]];
        indices(&x.shape).for_each(|at| means[at[1]] += term(&at) * x.shape[1] as f64 / x.data.len() as f64);
        Array { shape: vec![x.shape[1]], data: means }
    };
    let count = (x.data.len() / x.shape[1]) as f64;
    let mean = mean_of(&|at| x.at(at));
    let variance = mean_of(&|at| (x.at(at) - mean.data[at[1]]).powi(2));
    let scale = variance.map(|variance| (variance + 1e-5).sqrt().recip());
    let unit = Array::from_fn(&x.shape, |at| (x.at(at) - mean.data[at[1]]) * scale.data[at[1]]);
    let shift = mean_of(&|at| dy.at(at));
    let stretch = mean_of(&|at| dy.at(at) * unit.at(at));
    let by_x = |at: &[usize]| {
        (dy.at(at) - shift.data[at[1]] - unit.at(at) * stretch.data[at[1]]) * scale.data[at[1]] * weight.data[at[1]]
    };
    [
        Array::from_fn(&x.shape, |at| unit.at(at) * weight.data[at[1]]),
        Array::from_fn(&x.shape, by_x),
        stretch.map(|mean| mean * count),
        shift.map(|mean| mean * count),
        mean.map(|mean| 0.1 * mean),
        variance.map(|variance| 0.9 + 0.1 * variance * count / (count - 1.0)),
    ]
}

#[test]
fn batch_norm_matches_f64_in_every_layout_and_far_from_zero() -> Result<()> {
    let shapes: [&[usize]; 6] = [&[2, 1], &[700, 3], &[3, 5, 611], &[5, 72, 3, 4], &[40, 8, 5, 5], &[2, 67, 2, 1]];
    for device in [Device::cpu(), with_policy(AdapterClass::Nvidia)] {
        for (shape, channels_last) in shapes.into_iter().flat_map(|shape| [(shape, false), (shape, true)]) {
            let x = Array::random(1, shape).map(|x| f64::from(x as f32 + 100.0));
            let dy = Array::random(2, shape);
            let weight = Array::random(3, &shape[1..2]);
            let norm = BatchNorm::new(shape[1], &device)?;
            norm.weight.set(&weight.on(&device))?;
            let mut input = x.on(&device);
            if channels_last {
                let order: Vec<usize> = [0].into_iter().chain(2..shape.len()).chain([1]).collect();
                let back: Vec<usize> = [0, shape.len() - 1].into_iter().chain(1..shape.len() - 1).collect();
                input = Array::read(&input.permute(order)?).on(&device).permute(back)?;
            }
            let input = input.with_grad()?;
            let y = norm.forward(&input)?;
            let gradients = y.mul(dy.on(&device))?.sum(..)?.backward()?;
            let slopes = [gradients.wrt(&input), gradients.get(&norm.weight), gradients.get(&norm.bias)];
            let running = [norm.running_mean.value(), norm.running_var.value()];
            let ours = [&y].into_iter().chain(slopes.into_iter().flatten()).chain(&running);
            for (place, (ours, expected)) in ours.zip(batch_norm_by_hand(&x, &dy, &weight)).enumerate() {
                expected.assert_matches(ours, 2e-4, format!("result {place} of {shape:?}, last: {channels_last}"));
            }
        }
    }
    Ok(())
}

#[test]
fn batch_norm_with_a_residual_and_an_activation_is_three_dispatches_each_way() -> Result<()> {
    let device = open(&DeviceOptions::new().dry_run(AdapterClass::Nvidia));
    for (channels_last, dtype) in [(false, DType::F32), (true, DType::F16)] {
        let stored = || {
            let x =
                Tensor::randn(if channels_last { [32, 28, 28, 64] } else { [32, 64, 28, 28] }, &device)?.cast(dtype)?;
            x.eval()?;
            if channels_last { x.permute([0, 3, 1, 2]) } else { Ok(x) }?.with_grad()
        };
        let norm = BatchNorm::new(64, &device)?;
        let x = stored()?;
        let residual = stored()?;
        let dy = stored()?;
        norm.load_state_dict(&norm.state_dict().into_iter().map(|(name, x)| (name, x.add(1).unwrap())).collect())?;
        let y = norm.forward(&x)?.add(&residual)?.relu()?;
        let state = norm.state_dict();
        assert_eq!(growth(&device, |c| c.dispatches, || eval(state.values().chain([&y])).unwrap()), 3);
        let inputs = [&x, &residual, &norm.weight.value(), &norm.bias.value()];
        let gradients = tilegrad::no_grad(|| y.vjp(&dy, &inputs))?;
        assert_eq!(growth(&device, |c| c.dispatches, || eval(&gradients).unwrap()), 3);
    }
    Ok(())
}

fn norms(device: &Device) -> Result<[Box<dyn Layer>; 4]> {
    Ok([
        Box::new(LayerNorm::new(4, device)?),
        Box::new(RmsNorm::new(4, device)?),
        Box::new(BatchNorm::new(4, device)?),
        Box::new(GroupNorm::new(2, 4, device)?),
    ])
}

#[test]
fn norms_have_second_derivatives() -> Result<()> {
    let device = Device::cpu();
    let x = Array::random(1, &[2, 4, 4]).on(&device);
    for norm in norms(&device)? {
        gradcheck(&[&x], |x| Ok(norm.forward(&x[0])?.sin()?.sum(..)?.grad(&[&x[0]])?.remove(0)))?;
    }
    Ok(())
}

#[test]
fn f16_norms_do_not_overflow_on_the_way() -> Result<()> {
    for device in both() {
        // The squares overflow, as do the gradient times the weight, and the sums for the parameters.
        let large = |seed| Array::random(seed, &[8, 4, 4]).map(|x| x * 6e4).on(&device).cast(DType::F16);
        let x = large(1)?;
        let dy = large(2)?;
        for (place, norm) in norms(&device)?.iter().enumerate() {
            let weight = &norm.parameters()[0];
            weight.set(&weight.value().mul(100)?)?;
            let run = |dtype: DType| -> Result<Vec<Tensor>> {
                let x = x.cast(dtype)?.with_grad()?;
                let y = norm.forward(&x)?;
                Ok([tilegrad::no_grad(|| y.vjp(&dy, &[&x, &weight.value()]))?, vec![y]].concat())
            };
            for (half, single) in run(DType::F16)?.iter().zip(run(DType::F32)?) {
                Array::read(&single).assert_matches(half, 1e-3, format!("norm {place}"));
            }
        }
    }
    Ok(())
}
