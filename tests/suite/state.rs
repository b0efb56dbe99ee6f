//! State stays whole when a step fails or is skipped, and under a checkpoint.

use std::sync::Arc;

use tilegrad::nn::{BatchNorm, Dropout, Layer, Linear, Module, Sequential, StateDict};
use tilegrad::optim::{LossScaler, Optimizer, Sgd};
use tilegrad::{AdapterClass, Device, DeviceOptions, Error, Gradients, Param, Result, Tensor, checkpoint, no_grad};

use crate::array::Array;
use crate::devices::open;
use crate::outcomes::assert_fails;

/// The CPU, with composed ops, and a GPU with the hand-written kernels.
fn devices(options: &DeviceOptions) -> [Device; 2] {
    [Device::cpu_with(options), open(&options.clone().policy(AdapterClass::Nvidia))]
}

fn values(state: StateDict) -> Result<Vec<Vec<f32>>> {
    state.values().map(Tensor::to_vec).collect()
}

fn network(width: usize, device: &Device) -> Result<(Sequential, Arc<BatchNorm>)> {
    device.set_seed(1);
    let norm = Arc::new(BatchNorm::new(width, device)?);
    Ok((Sequential::new().with(Linear::new(3, width, device)?).with(norm.clone()).with(Tensor::tanh), norm))
}

fn batch(rows: usize, factor: f64, device: &Device) -> Tensor {
    Array::random(rows as u64, &[rows, 3]).map(|x| x * factor).on(device)
}

#[test]
fn a_skipped_step_leaves_running_statistics_as_they_were() -> Result<()> {
    type Backward = fn(&dyn Fn(f64) -> Result<Tensor>, &LossScaler) -> Result<Gradients>;
    let ways: [Backward; 5] = [
        |loss, scaler| scaler.backward(&loss(f64::INFINITY)?),
        // The statistics are finite, and the gradients are not.
        |loss, scaler| scaler.backward(&loss(1.0)?.mul(f32::INFINITY)?),
        |loss, scaler| {
            let loss = loss(f64::INFINITY)?;
            assert!(loss.item::<f32>()?.is_nan());
            scaler.backward(&loss)
        },
        |loss, scaler| scaler.backward(&(loss(f64::INFINITY)? + loss(1.0))?),
        |loss, scaler| {
            let mut sum = Gradients::default();
            for factor in [1.0, f64::INFINITY, 1.0] {
                sum.accumulate(scaler.backward(&loss(factor)?)?)?;
            }
            Ok(sum)
        },
    ];
    for device in devices(&DeviceOptions::new()) {
        let (model, norm) = network(4, &device)?;
        let mut sgd = Sgd::new(model.parameters(), 0.1);
        let scaler = LossScaler::new(&device)?;
        let loss = |factor: f64| model.forward(&batch(8, factor, &device))?.square()?.mean(..);
        for (number, way) in ways.iter().enumerate() {
            // Neither a good step nor a pass that is no part of a step is undone.
            scaler.step(&mut sgd, scaler.backward(&loss(1.0)?)?)?;
            drop((loss(2.0)?, no_grad(|| loss(3.0))?));
            let before = values(model.state_dict())?;
            scaler.step(&mut sgd, way(&loss, &scaler)?)?;
            assert_eq!(values(model.state_dict())?, before, "way {number} on {device}");
            assert_eq!(norm.state_dict()["num_batches_tracked"].item::<i32>()?, 3 * (number as i32 + 1));
        }
    }
    Ok(())
}

#[test]
fn a_skipped_step_also_restores_the_statistics_of_frozen_and_checkpointed_layers() -> Result<()> {
    for (device, frozen) in devices(&DeviceOptions::new()).iter().flat_map(|device| [(device, true), (device, false)]) {
        let body = Arc::new(network(4, device)?.0);
        let head = Linear::new(4, 1, device)?;
        let before = values(body.state_dict())?;
        let x = batch(8, f64::INFINITY, device);
        let features = if frozen {
            body.freeze();
            body.forward(&x)?
        } else {
            let body = body.clone();
            checkpoint(&[&x], move |x| body.forward(&x[0]))?
        };
        let scaler = LossScaler::new(device)?;
        scaler.step(&mut Sgd::new(head.parameters(), 0.1), scaler.backward(&head.forward(&features)?.sum(..)?)?)?;
        assert_eq!(values(body.state_dict())?, before, "on {device}, frozen: {frozen}");
    }
    Ok(())
}

#[test]
fn a_read_that_runs_out_of_memory_leaves_no_statistics_behind() -> Result<()> {
    for device in devices(&DeviceOptions::new().memory_budget(1 << 20)) {
        let run = |fails: bool, looks: bool| -> Result<Vec<Vec<f32>>> {
            let model = network(256, &device)?.0;
            let mut sgd = Sgd::new(model.parameters(), 0.1);
            let loss = |rows: usize| model.forward(&batch(rows, 1.0, &device))?.square()?.mean(..);
            sgd.step(&loss(8)?.backward()?)?;
            let before = values(model.state_dict())?;
            let large = fails.then(|| loss(4096)).transpose()?;
            assert!(large.iter().all(|loss| matches!(loss.item::<f32>(), Err(Error::OutOfMemory { .. }))));
            if looks {
                assert_eq!(values(model.state_dict())?, before);
            }
            sgd.step(&loss(8)?.backward()?)?;
            values(model.state_dict())
        };
        let unharmed = run(false, false)?;
        assert_eq!([run(true, true)?, run(true, false)?], [unharmed.clone(), unharmed]);
    }
    Ok(())
}

#[test]
fn a_step_that_fails_after_its_loss_was_read_takes_its_statistics_back() -> Result<()> {
    for device in devices(&DeviceOptions::new()) {
        let (model, norm) = network(4, &device)?;
        let before = values(model.state_dict())?;
        let loss = model.forward(&batch(8, 1.0, &device))?.square()?.mean(..)?;
        tilegrad::eval(norm.state_dict().values().chain([&loss]))?;
        assert_ne!(values(model.state_dict())?, before);
        assert_fails(Sgd::new(model.parameters(), -1.0).step(&loss.backward()?), "the learning rate");
        assert_eq!(values(model.state_dict())?, before);
    }
    Ok(())
}

#[test]
fn a_checkpoint_gives_the_gradient_of_what_ran() -> Result<()> {
    let device = Device::cpu();
    type Change = fn(&Sequential);
    let changes: [(Change, Change); 5] = [
        (|_| {}, |_| {}),
        (|_| {}, |model| model.set_training(false)),
        (|model| model.set_training(false), |model| model.set_training(true)),
        (|_| {}, |model| model.freeze()),
        (|model| model.freeze(), |model| model.unfreeze()),
    ];
    for (number, (before, between)) in changes.into_iter().enumerate() {
        let run = |depth: usize| -> Result<Vec<Option<Vec<f32>>>> {
            let model = Arc::new(network(4, &device)?.0.with(Dropout::new(0.5)?));
            let calls = Param::buffer(&Tensor::new(1.0, &device)?);
            let inner = model.clone();
            let counter = calls.clone();
            let block = move |x: &[Tensor]| {
                counter.set(&counter.value().add(1)?)?;
                inner.forward(&x[0])?.mul(counter.value())?.sin()
            };
            before(&model);
            let x = batch(8, 1.0, &device).with_grad()?;
            let y = match depth {
                0 => block(std::slice::from_ref(&x))?,
                1 => checkpoint(&[&x], block)?,
                _ => checkpoint(&[&x], move |x| checkpoint(&[&x[0]], block.clone()))?,
            };
            between(&model);
            calls.set(&calls.value().mul(10)?)?;
            let gradients = y.square()?.sum(..)?.backward()?;
            let params = model.parameters();
            let state = model.state_dict();
            let all = params.iter().map(|param| gradients.get(param).cloned());
            let all = all.chain([gradients.wrt(&x).cloned(), Some(calls.value())]).chain(state.into_values().map(Some));
            all.map(|tensor| tensor.map(|tensor| tensor.to_vec()).transpose()).collect()
        };
        let plain = run(0)?;
        assert_eq!([run(1)?, run(2)?], [plain.clone(), plain], "change {number}");
    }
    Ok(())
}

#[test]
fn a_checkpoint_that_takes_another_path_the_second_time_is_an_error() -> Result<()> {
    let device = Device::cpu();
    let layers = [Linear::new(3, 3, &device)?, Linear::new(3, 3, &device)?];
    let calls = std::sync::atomic::AtomicUsize::new(0);
    let alternate = move |x: &[Tensor]| layers[calls.fetch_add(1, std::sync::atomic::Ordering::Relaxed)].forward(&x[0]);
    let y = checkpoint(&[&batch(2, 1.0, &device)], alternate)?;
    assert_fails(y.sum(..)?.backward(), "used other parameters or modules when it ran again");
    Ok(())
}
