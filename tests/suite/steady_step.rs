//! What a training step costs once it has run a few times, by the device's own counters.

use tilegrad::nn::{Conv2d, Layer, Linear, Module, Sequential};
use tilegrad::optim::{Adam, AdamW, Optimizer, Sgd};
use tilegrad::{ConvOptions, Counters, Device, DeviceOptions, Result, Tensor, eval};

use crate::array::Array;
use crate::devices::{growth, open_both};

fn mlp([inputs, hidden, classes]: [usize; 3], device: &Device) -> Result<Sequential> {
    let first = Sequential::new().with(Linear::new(inputs, hidden, device)?).with(Tensor::relu);
    Ok(first.with(Linear::new(hidden, classes, device)?))
}

fn cnn(device: &Device) -> Result<Sequential> {
    let convolution = Conv2d::new(1, 8, 3, ConvOptions::new().padding(1), device)?;
    let features = Sequential::new().with(convolution).with(|x: &Tensor| x.relu()?.max_pool2d(2)?.flatten(1));
    Ok(features.with(Linear::new(8 * 8 * 8, 10, device)?))
}

/// The loss on a batch that is uploaded now, as in real training.
fn loss(model: &Sequential, inputs: &Array, device: &Device) -> Result<Tensor> {
    let labels: Vec<i32> = (0..10).cycle().take(inputs.shape[0]).collect();
    model.forward(&inputs.on(device))?.cross_entropy(&Tensor::new(labels, device)?)
}

#[test]
fn it_reads_plans_compiles_and_allocates_nothing() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let model = mlp([20, 32, 10], &device)?;
        let inputs = Array::random(1, &[16, 20]);
        let mut adam = Adam::new(model.parameters(), 1e-2);
        let mut train = |steps: std::ops::Range<i32>| -> Result<(Tensor, Counters)> {
            let mut last = Tensor::zeros([], &device)?;
            for step in steps {
                adam.set_learning_rate(1e-2 * 0.999_f64.powi(step));
                last = loss(&model, &inputs, &device)?;
                adam.step(&last.backward()?)?;
            }
            device.synchronize()?;
            Ok((last, device.counters()))
        };
        let (early_loss, early) = train(0..10)?;
        assert_eq!(early.readbacks, 0);
        let early_loss = { early_loss }.item::<f32>()?;
        let (late_loss, late) = train(10..200)?;

        let costs = |c: Counters| (c.live_bytes, c.plans_built, c.pipelines_built, c.allocations, c.bind_groups_built);
        assert_eq!(costs(late), costs(early), "on {device}");
        assert_eq!(late.readbacks, 1);
        assert!(late_loss.item::<f32>()? < early_loss / 10.0, "the steps must really train");
        assert_eq!(device.counters().dispatches, late.dispatches, "reading the loss reruns nothing");
    }
    Ok(())
}

#[test]
fn an_update_is_at_most_one_dispatch_for_each_parameter_and_in_place() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let inputs = Array::random(1, &[16, 20]);
        for kind in 0..3 {
            let model = mlp([20, 32, 10], &device)?;
            let mut optimizer: Box<dyn Optimizer> = match kind {
                0 => Box::new(Sgd::new(model.parameters(), 0.1).momentum(0.9)),
                1 => Box::new(Adam::new(model.parameters(), 1e-3)),
                _ => Box::new(AdamW::new(model.parameters(), 1e-3)),
            };
            optimizer.step(&loss(&model, &inputs, &device)?.backward()?)?;

            let loss = loss(&model, &inputs, &device)?;
            let gradients = loss.backward()?;
            eval(model.parameters().iter().filter_map(|param| gradients.get(param)).chain([&loss]))?;
            device.reset_peak_bytes();
            let live = device.counters().live_bytes;
            let dispatches = growth(&device, |c| c.dispatches, || optimizer.step(&gradients).unwrap());
            // With its gradient, Adam's update needs four buffers, which even a constrained device binds at once.
            assert!((1..=4).contains(&dispatches), "optimiser {kind} took {dispatches} dispatches on {device}");
            assert_eq!(device.counters().peak_bytes, live, "optimiser {kind} on {device}");
        }
    }
    Ok(())
}

#[test]
fn peak_memory_is_within_a_quarter_of_a_count_by_hand() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        // What the gradients need: the inputs, what ReLU gave and the logits; for the CNN also the pooled values and
        // their places.
        let mlp_saves = 128 * (784 + 256 + 10);
        let cnn_saves = 32 * (16 * 16 + 8 * 16 * 16 + 2 * 8 * 8 * 8 + 10);
        for (is_mlp, shape, saved) in [(true, &[128, 784][..], mlp_saves), (false, &[32, 1, 16, 16], cnn_saves)] {
            let model = if is_mlp { mlp([784, 256, 10], &device)? } else { cnn(&device)? };
            let mut adam = Adam::new(model.parameters(), 1e-3);
            let inputs = Array::random(1, shape);
            for _ in 0..3 {
                device.reset_peak_bytes();
                adam.step(&loss(&model, &inputs, &device)?.backward()?)?;
            }
            // Each weight has a value, a gradient and two moments.
            let weights: usize = model.parameters().iter().map(|param| param.value().len()).sum();
            let counted = 4 * (4 * weights + saved) as u64;
            let peak = device.counters().peak_bytes;
            assert!(peak * 4 <= counted * 5, "{peak} bytes against {counted} for inputs {shape:?} on {device}");
        }
    }
    Ok(())
}

#[test]
fn an_index_from_the_device_is_checked_with_no_readback_or_submit_of_its_own() -> tilegrad::Result<()> {
    use tilegrad::{DeviceOptions, Tensor};
    let device = crate::devices::open(&DeviceOptions::new());
    let x = Tensor::randn([4, 6], &device)?;
    let ops: [fn(&Tensor, &Tensor) -> tilegrad::Result<Tensor>; 5] = [
        |_, indices| indices.one_hot(6),
        |x, indices| x.take(1, indices),
        |x, indices| x.take_along_axis(1, &indices.unsqueeze(1)?),
        |x, indices| x.index_add(1, indices, &x.slice(1, ..4)?),
        |x, indices| x.cross_entropy(indices),
    ];
    for op in ops {
        let indices = x.argmax(1)?;
        indices.eval()?;
        let before = device.counters();
        op(&x, &indices)?.to_vec::<f32>()?;
        let after = device.counters();
        assert_eq!([after.readbacks - before.readbacks, after.submits - before.submits], [1, 1]);
        // It is still checked, even after its own plan has long gone.
        let bad = op(&x, &indices.add(6)?)?;
        bad.eval()?;
        op(&x, &indices)?.to_vec::<f32>()?;
        crate::outcomes::assert_fails(bad.to_vec::<f32>(), "out of range");
    }
    Ok(())
}
