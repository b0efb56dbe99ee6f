//! Optimiser state, clipping, accumulation and loss scaling. `pytorch` checks the update rules.

use tilegrad::nn::{BatchNorm, Layer, Linear, Module, Sequential, StateDict};
use tilegrad::optim::{Adam, AdamW, LossScaler, Optimizer, ParamGroup, Schedule, Sgd};
use tilegrad::{AdapterClass, DType, Device, DeviceOptions, Error, Gradients, Param, Result, Tensor};

use crate::array::Array;
use crate::devices::{growth, open, open_both};
use crate::outcomes::{assert_fails, assert_within};

fn network(device: &Device) -> Result<Sequential> {
    device.set_seed(1);
    Ok(Sequential::new().with(Linear::new(3, 5, device)?).with(Tensor::tanh).with(Linear::new(5, 2, device)?))
}

fn loss(model: &impl Layer, rows: std::ops::Range<usize>, device: &Device) -> Result<Tensor> {
    let x = Tensor::linspace(0.0, 20.0, 24, device)?.sin()?.reshape([8, 3])?.slice(0, rows)?;
    model.forward(&x)?.mse_loss(&x.slice(1, ..2)?)
}

fn bits(state: &StateDict) -> Result<Vec<Vec<u32>>> {
    state.values().map(|value| Ok(value.to_vec::<f32>()?.into_iter().map(f32::to_bits).collect())).collect()
}

#[test]
fn a_resumed_optimiser_goes_on_bit_for_bit() -> Result<()> {
    type Maker = fn(Vec<Param>) -> Box<dyn Optimizer>;
    let makers: [Maker; 2] =
        [|params| Box::new(Sgd::new(params, 0.1).momentum(0.9)), |params| Box::new(AdamW::new(params, 0.1))];
    for (device, make) in open_both(&DeviceOptions::new()).iter().flat_map(|device| makers.map(|make| (device, make))) {
        let run = |resume_at: Option<usize>| {
            let model = network(device)?;
            let mut optimizer = make(model.parameters());
            for step in 0..6 {
                if resume_at == Some(step) {
                    let state = optimizer.state_dict();
                    let on_host = state.into_iter().map(|(name, value)| Ok((name, value.to_device(&Device::cpu())?)));
                    optimizer = make(model.parameters());
                    optimizer.load_state_dict(&on_host.collect::<Result<_>>()?)?;
                }
                optimizer.step(&loss(&model, 0..8, device)?.backward()?)?;
            }
            bits(&model.state_dict())
        };
        assert_eq!(run(None)?, run(Some(3))?);
    }
    Ok(())
}

#[test]
fn clipping_bounds_the_norm_of_the_parameters_gradients() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let a = Param::new(&Tensor::new(0.0, &device)?);
        let b = Param::new(&Tensor::new([0.0], &device)?);
        for (max, expected) in [(1.0, [0.6, 0.8]), (10.0, [3.0, 4.0])] {
            // An input's gradient is not a parameter's, and must not count.
            let x = Tensor::new(0.0, &device)?.with_grad()?;
            let mut gradients = a.value().mul(3)?.add(b.value() * 4)?.add(&x * 100)?.backward()?;
            assert_eq!(gradients.norm()?.item::<f32>()?, 5.0);
            gradients.clip_norm(max)?;
            let clipped = Tensor::concat(&[&gradients.get(&a).unwrap().reshape(1)?, gradients.get(&b).unwrap()], 0)?;
            assert_within(&clipped, &Tensor::new(expected, &device)?, 1e-6, "the clipped gradients");
            gradients.retain(std::slice::from_ref(&b));
            assert_within(&gradients.norm()?, &Tensor::new(expected[1], &device)?, 1e-6, "the norm of one");
        }
    }
    Ok(())
}

#[test]
fn accumulated_halves_give_the_whole_batchs_gradient() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let model = network(&device)?;
        let mut sum = Gradients::default();
        for rows in [0..4, 4..8] {
            sum.accumulate(loss(&model, rows, &device)?.backward()?)?;
        }
        sum.scale(0.5)?;
        let whole = loss(&model, 0..8, &device)?.backward()?;
        for (name, param) in model.named_parameters() {
            assert_within(sum.get(&param).unwrap(), whole.get(&param).unwrap(), 1e-6, &name);
        }
    }
    Ok(())
}

#[test]
fn a_full_step_reads_nothing_back_and_settles_into_one_plan() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let model = network(&device)?.with(BatchNorm::new(2, &device)?);
        let mut adam = AdamW::new(model.parameters(), 0.0);
        let scaler = LossScaler::new(&device)?;
        let mut counters = Vec::new();
        for step in 0..12 {
            adam.set_learning_rate(Schedule::cosine(0.01, 0.0, 12).warm_up(6).rate(step));
            let mut gradients = scaler.backward(&loss(&model, 0..8, &device)?)?;
            gradients.clip_norm(1.0)?;
            scaler.step(&mut adam, gradients)?;
            device.synchronize()?;
            counters.push(device.counters());
        }
        let early = counters[3];
        let late = counters[11];
        assert_eq!(late.readbacks, 0);
        assert_eq!((early.plans_built, early.live_bytes), (late.plans_built, late.live_bytes));
    }
    Ok(())
}

#[test]
fn an_overflowed_step_is_as_if_it_never_happened() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let plain = network(&device)?;
        let scaled = network(&device)?;
        let mut reference = AdamW::new(plain.parameters(), 0.1);
        let mut adam = AdamW::new(scaled.parameters(), 0.1);
        let scaler = LossScaler::new(&device)?.growth_interval(2);
        let moments =
            |adam: &AdamW| adam.state_dict().into_iter().filter(|(name, _)| name.contains("exp_avg")).collect();
        for (factor, doublings) in [(f32::INFINITY, 15), (1.0, 15), (f32::NAN, 14), (1.0, 14), (1.0, 15), (1.0, 15)] {
            let before = (bits(&scaled.state_dict())?, bits(&moments(&adam))?);
            let mut gradients = scaler.backward(&loss(&scaled, 0..8, &device)?.mul(factor)?)?;
            gradients.clip_norm(100.0)?;
            scaler.step(&mut adam, gradients)?;
            assert_eq!(scaler.scale().item::<f32>()?, (1 << doublings) as f32);
            if factor.is_finite() {
                reference.step(&loss(&plain, 0..8, &device)?.backward()?)?;
            } else {
                assert_eq!((bits(&scaled.state_dict())?, bits(&moments(&adam))?), before);
            }
            // The saved counts leave out the skipped steps.
            let state = adam.state_dict();
            adam = AdamW::new(scaled.parameters(), 0.1);
            adam.load_state_dict(&state)?;
        }
        for (name, value) in scaled.state_dict() {
            assert_within(&value, &plain.state_dict()[&name], 1e-5, &name);
        }
    }
    Ok(())
}

#[test]
fn scaling_rescues_small_f16_gradients_and_backs_off_from_large_ones() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let weight = Param::new(&Tensor::new(1.0, &device)?);
        let scaler = LossScaler::new(&device)?;
        let loss = |slope: f64| weight.value().cast(DType::F16)?.cast(DType::F32)?.mul(slope);
        assert_eq!(loss(1e-8)?.backward()?.get(&weight).unwrap().item::<f32>()?, 0.0);
        let rescued = scaler.backward(&loss(1e-8)?)?.get(&weight).unwrap().item::<f32>()?;
        assert!((rescued / 1e-8 - 1.0).abs() < 1e-3, "{rescued}");

        let mut sgd = Sgd::new([weight.clone()], 0.25);
        for expected in [1.0, 1.0, 0.5] {
            scaler.step(&mut sgd, scaler.backward(&loss(2.0)?)?)?;
            assert_eq!(weight.value().item::<f32>()?, expected);
        }
    }
    Ok(())
}

#[test]
fn bad_settings_and_states_are_errors_that_change_nothing() -> Result<()> {
    let device = Device::cpu();
    let model = network(&device)?;
    let before = bits(&model.state_dict())?;
    let mut gradients = loss(&model, 0..8, &device)?.backward()?;
    let params = || model.parameters();
    assert_fails(Adam::new(params(), f64::NAN).step(&gradients), "Adam::step: the learning rate must be 0 or more");
    assert_fails(AdamW::new(params(), 0.1).betas(1.0, 0.9).step(&gradients), "AdamW::step: betas [1.0, 0.9]");
    assert_fails(Sgd::new(params(), 0.1).nesterov(true).step(&gradients), "needs a momentum");
    assert_fails(Sgd::new(network(&device)?.parameters(), 0.1).step(&gradients), "none of this optimiser's 4");
    assert_fails(gradients.clip_norm(-1.0), "Gradients::clip_norm: the norm must be positive");
    let other = Sgd::new(params(), 0.1).momentum(0.9).state_dict();
    assert_fails(Adam::new(params(), 0.1).load_state_dict(&other), "missing: 0.exp_avg, 0.exp_avg_sq, 1.exp_avg");
    assert_eq!(bits(&model.state_dict())?, before);
    Ok(())
}

#[test]
fn a_parameter_that_missed_the_skipped_steps_is_corrected_for_its_own() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let [early, late] = [Tensor::new(0.0, &device)?, Tensor::new(0.0, &device)?].map(|zero| Param::new(&zero));
        let mut adam: Box<dyn Optimizer> = Box::new(Adam::new([early.clone(), late.clone()], 1.0));
        let scaler = LossScaler::new(&device)?;
        for _ in 0..5 {
            scaler.step(&mut adam, scaler.backward(&early.value().mul(f32::INFINITY)?)?)?;
        }
        for _ in 0..6 {
            scaler.step(&mut adam, scaler.backward(&(early.value() + late.value())?)?)?;
        }
        // Under a constant gradient, each of Adam's steps is as long as the learning rate.
        for param in [early, late] {
            assert_within(&param.value(), &Tensor::new(-6.0, &device)?, 1e-3, "six steps");
        }
        assert_eq!(adam.state_dict()["0.step"].item::<i32>()?, 6);
    }
    Ok(())
}

#[test]
fn a_step_that_runs_out_of_memory_changes_nothing_and_a_smaller_one_follows() -> Result<()> {
    for device in open_both(&DeviceOptions::new().memory_budget(1 << 20)) {
        let run = |failures: &[usize]| {
            device.set_seed(1);
            let model = Sequential::new().with(Linear::new(3, 256, &device)?).with(BatchNorm::new(256, &device)?);
            let mut adam = Adam::new(model.parameters(), 0.1);
            let scaler = LossScaler::new(&device)?.growth_interval(2);
            let mut step = |rows: usize| {
                let x = Tensor::linspace(0.0, 20.0, 3 * rows, &device)?.sin()?.reshape([rows, 3])?;
                scaler.step(&mut adam, scaler.backward(&model.forward(&x)?.tanh()?.square()?.mean(..)?)?)
            };
            for number in 0..3 {
                if failures.contains(&number) {
                    assert!(matches!(step(4096), Err(Error::OutOfMemory { .. })));
                }
                step(8)?;
            }
            [model.state_dict(), adam.state_dict(), scaler.state_dict()].iter().map(bits).collect::<Result<Vec<_>>>()
        };
        assert_eq!(run(&[0, 2])?, run(&[])?);
    }
    Ok(())
}

#[test]
fn a_failed_step_can_be_repeated_and_keeps_what_the_user_set() -> Result<()> {
    // Without the hog there is room for the gradient too, which a card's update reads from a buffer.
    for device in open_both(&DeviceOptions::new().memory_budget(512 << 10)) {
        let hog = Tensor::from_slice(&vec![0.0; 100_000], [100_000], &device)?;
        let weight = Param::new(&Tensor::ones([40_000], &device)?);
        weight.set(&weight.value().mul(3)?)?;
        let mut sgd = Sgd::new([weight.clone()], 1.0);
        let gradients = weight.value().sum(..)?.backward()?;
        assert!(matches!(sgd.step(&gradients), Err(Error::OutOfMemory { .. })));
        drop(hog);
        sgd.step(&gradients)?;
        assert_eq!(weight.value().to_vec::<f32>()?, vec![2.0; 40_000]);
    }
    Ok(())
}

#[test]
fn a_failed_accumulation_or_custom_step_is_undone() -> Result<()> {
    for device in open_both(&DeviceOptions::new().memory_budget(1 << 20)) {
        let weight = Param::new(&Tensor::new(0.0, &device)?);
        let last = Param::buffer(&Tensor::new(7.0, &device)?);
        let gradients = |len: usize| {
            let wide = Tensor::ones([len], &device)?.cumsum(0)?.sign()?;
            weight.value().mul(wide)?.sum(..)?.backward()
        };
        let mut sum = Gradients::default();
        for len in [1 << 20, 2, 1 << 20, 3] {
            assert_eq!(sum.accumulate(gradients(len)?).is_ok(), len < 10);
        }
        assert_eq!(sum.get(&weight).unwrap().item::<f32>()?, 5.0);

        let large = gradients(1 << 20)?;
        assert!(matches!(
            large.apply([(last.clone(), large.get(&weight).unwrap().clone())]),
            Err(Error::OutOfMemory { .. })
        ));
        assert_eq!(last.value().item::<f32>()?, 7.0);

        let scaler = LossScaler::new(&device)?.growth_interval(1);
        assert_fails(scaler.step(&mut Sgd::new([weight.clone()], -1.0), gradients(2)?), "the learning rate");
        assert_eq!(scaler.scale().item::<f32>()?, 65536.0);
    }
    Ok(())
}

#[test]
fn a_failed_step_keeps_statistics_that_were_already_computed() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        let norm = BatchNorm::new(1, &device)?;
        let before = norm.state_dict();
        drop(norm.forward(&Tensor::new([[9.0], [11.0]], &device)?)?);
        let mean = || norm.state_dict()["running_mean"].item::<f32>();
        assert_eq!(mean()?, 1.0);
        let weight = Param::new(&Tensor::new(1.0, &device)?);
        assert_fails(Sgd::new([weight.clone()], -1.0).step(&weight.value().square()?.backward()?), "learning rate");
        assert_eq!((before["running_mean"].item::<f32>()?, mean()?), (0.0, 1.0));
    }
    Ok(())
}

#[test]
fn a_value_that_cannot_be_computed_fails_one_step_on_its_device_and_none_elsewhere() -> Result<()> {
    let small = Device::cpu_with(&DeviceOptions::new().memory_budget(1 << 20));
    let other = Device::cpu();
    let weights = [&other, &small].map(|device| Param::new(&Tensor::new(4.0, device).unwrap()));
    let stuck = Param::buffer(&Tensor::new(0.0, &small)?);
    stuck.set(&Tensor::ones([1 << 20], &small)?.cumsum(0)?.sum(..)?)?;
    let step = |weight: &Param| Sgd::new([weight.clone()], 0.25).step(&weight.value().square()?.backward()?);
    step(&weights[0])?;
    assert!(matches!(step(&weights[1]), Err(Error::OutOfMemory { .. })));
    step(&weights[1])?;
    assert_eq!(weights.map(|weight| weight.value().item::<f32>().unwrap()), [2.0, 2.0]);
    Ok(())
}

#[test]
fn an_optimiser_of_ones_own_skips_an_overflowed_step() -> Result<()> {
    struct Plain(Param);
    impl Optimizer for Plain {
        fn step(&mut self, gradients: &Gradients) -> Result<()> {
            gradients.apply([(self.0.clone(), (self.0.value() - gradients.get(&self.0).unwrap())?)])
        }
        fn learning_rate(&self) -> f64 {
            1.0
        }
        fn set_learning_rate(&mut self, _: f64) {}
        fn state_dict(&self) -> StateDict {
            StateDict::new()
        }
        fn load_state_dict(&mut self, _: &StateDict) -> Result<()> {
            Ok(())
        }
    }
    for device in open_both(&DeviceOptions::new()) {
        let mut plain = Plain(Param::new(&Tensor::new(5.0, &device)?));
        let scaler = LossScaler::new(&device)?;
        for (slope, expected) in [(1e36, 5.0), (2.0, 3.0)] {
            let gradients = scaler.backward(&plain.0.value().mul(slope)?)?;
            scaler.step(&mut plain, gradients)?;
            assert_eq!(plain.0.value().item::<f32>()?, expected);
        }
    }
    Ok(())
}

#[test]
fn schedules_give_pytorchs_rates() {
    let one_cycle = [
        0.02,
        0.174894827,
        0.43964258,
        0.497207718,
        0.466506485,
        0.405872827,
        0.323689499,
        0.231318551,
        0.141530499,
        0.066738765,
        0.017283494,
        2e-6,
        2e-6,
    ];
    let cases: [(Schedule, &[f64]); 6] = [
        (Schedule::linear(0.5, 0.1, 4), &[0.5, 0.4, 0.3, 0.2, 0.1, 0.1]),
        (Schedule::step(0.5, 0.1, 2), &[0.5, 0.5, 0.05, 0.05, 0.005, 0.005]),
        (Schedule::one_cycle(0.5, 12), &one_cycle),
        (Schedule::linear(0.5, 0.0, 4).warm_up(2), &[0.25, 0.5, 0.5, 0.25, 0.0]),
        (Schedule::step(0.5, 0.1, 0), &[0.5, 0.5]),
        (Schedule::one_cycle(0.5, 0), &[2e-6]),
    ];
    for (schedule, rates) in cases {
        for (step, rate) in rates.iter().enumerate() {
            assert!((schedule.rate(step) - rate).abs() < 1e-9, "{schedule:?} gives {} at {step}", schedule.rate(step));
        }
    }
}

/// Parameters of these shapes, and three steps with gradients that are given, of which the second overflows.
fn after_steps(shapes: &[&[usize]], kind: usize, device: &Device) -> Result<Vec<Param>> {
    let params: Vec<Param> =
        (0..).zip(shapes).map(|(at, shape)| Param::new(&Array::random(at, shape).on(device))).collect();
    let slow = ParamGroup::new([params[0].clone()]).learning_rate_scale(0.5).weight_decay(0.0);
    let mut optimizer: Box<dyn Optimizer> = match kind {
        0 => Box::new(Sgd::new(params.clone(), 0.1).weight_decay(0.2).group(slow)),
        1 => Box::new(Sgd::new(params.clone(), 0.1).weight_decay(0.2).momentum(0.5).group(slow)),
        _ => Box::new(AdamW::new(params.clone(), 0.1).weight_decay(0.2).betas(0.5, 0.75).epsilon(0.01).group(slow)),
    };
    let scaler = LossScaler::new(device)?;
    for (step, factor) in [1.0, f32::NAN, 1.0].into_iter().enumerate() {
        let term = |(at, param): (usize, &Param)| {
            let slopes = Array::random((100 * (step + 1) + at) as u64, param.shape()).on(device);
            // Read backwards, so that a gradient is a view.
            let reversed: Vec<usize> = (0..slopes.rank()).rev().collect();
            let slopes = Array::read(&slopes.permute(&reversed[..])?).on(device);
            param.value().permute(reversed)?.mul(slopes)?.sum(..)
        };
        let terms = params.iter().enumerate().map(term).collect::<Result<Vec<_>>>()?;
        let mut gradients = scaler.backward(&Tensor::stack(&terms, 0)?.sum(..)?.mul(factor)?)?;
        gradients.scale(0.5)?;
        gradients.clip_norm(20.0)?;
        scaler.step(&mut optimizer, gradients)?;
    }
    Ok(params)
}

#[test]
fn many_parameters_in_one_dispatch_move_as_a_loop_in_f64_moves_them() -> Result<()> {
    let shapes: [&[usize]; 8] = [&[3, 5], &[], &[20_011], &[0], &[2048], &[1], &[7, 2], &[2049]];
    let devices = [Device::cpu(), open(&DeviceOptions::new().policy(AdapterClass::Apple))];
    for (device, kind) in devices.iter().flat_map(|device| [0, 1, 2].map(|kind| (device, kind))) {
        let slopes = |step: usize, at: usize| Array::random((100 * (step + 1) + at) as u64, shapes[at]).data;
        let norm = |step| (0..shapes.len()).flat_map(|at| slopes(step, at)).map(|x| x * x).sum::<f64>().sqrt();
        let factors = [0, 2].map(|step| (step, 0.5 * (20.0 / (0.5 * norm(step))).min(1.0)));
        assert!(factors[0].1 < 0.5, "the gradients must be clipped");
        for (at, param) in after_steps(&shapes, kind, device)?.iter().enumerate() {
            let (rate, decay) = if at == 0 { (0.05, 0.0) } else { (0.1, 0.2) };
            let mut expected = Array::random(at as u64, shapes[at]);
            let mut moments = vec![(0.0, 0.0); expected.data.len()];
            for (taken, (step, factor)) in (1..).zip(factors) {
                for ((value, (mean, square)), slope) in expected.data.iter_mut().zip(&mut moments).zip(slopes(step, at))
                {
                    let slope = slope * factor;
                    if kind < 2 {
                        *mean = *mean * 0.5 * kind as f64 + slope + decay * *value;
                        *value -= rate * *mean;
                        continue;
                    }
                    *mean = 0.5 * *mean + 0.5 * slope;
                    *square = 0.75 * *square + 0.25 * slope * slope;
                    let size = (*square / (1.0 - 0.75_f64.powi(taken))).sqrt() + 0.01;
                    *value = *value * (1.0 - rate * decay) - rate * *mean / (1.0 - 0.5_f64.powi(taken)) / size;
                }
            }
            expected.assert_matches(&param.value(), 1e-5, format!("parameter {at} of optimiser {kind}"));
        }
    }
    Ok(())
}

#[test]
fn the_update_keeps_f16_copies_fresh() -> Result<()> {
    let device = open(&DeviceOptions::new().policy(AdapterClass::Nvidia));
    let wide = Array::random(1, &[999]).on(&device);
    let half = Array::random(2, &[7]).on(&device).cast(DType::F16)?;
    let params = [Param::new(&wide), Param::new(&half)];
    let mut sgd = Sgd::new(params.clone(), 0.125);
    for _ in 0..2 {
        let [first, second] = params.each_ref().map(|param| param.value_as(DType::F16)?.sum(..));
        sgd.step(&first?.add(second)?.backward()?)?;
    }
    assert_eq!(growth(&device, |c| c.dispatches, || params[0].value_as(DType::F16).unwrap().eval().unwrap()), 0);
    assert_eq!(params[0].value_as(DType::F16)?.to_vec::<f32>()?, params[0].value().cast(DType::F16)?.to_vec::<f32>()?);
    assert_within(&params[0].value(), &wide.sub(0.25)?, 1e-6, "the f32 weight");
    assert_within(&params[1].value(), &half.sub(0.25)?, 1e-3, "the f16 weight");
    Ok(())
}

#[test]
fn a_scaled_and_clipped_step_of_148_parameters_takes_few_dispatches_and_reads_each_gradient_twice() -> Result<()> {
    const LEN: usize = 1 << 16;
    for (class, most) in [(AdapterClass::Nvidia, 25), (AdapterClass::Apple, 45)] {
        let device = open(&DeviceOptions::new().dry_run(class));
        let stored = |_| Tensor::from_slice(&vec![0.0; LEN], [LEN], &device);
        let params: Vec<Param> = (0..148).map(|at| Ok(Param::new(&stored(at)?))).collect::<Result<_>>()?;
        let mut adam = AdamW::new(params.clone(), 1e-3);
        let scaler = LossScaler::new(&device)?;
        let mut counts = Vec::new();
        for _ in 0..4 {
            let mut gradients = Gradients::default();
            for (at, param) in params.iter().enumerate() {
                drop(param.value_as(DType::F16)?);
                gradients.insert(param, &stored(at)?)?;
            }
            gradients.scale(0.5)?;
            gradients.clip_norm(1.0)?;
            let before = device.counters();
            scaler.step(&mut adam, gradients)?;
            let after = device.counters();
            let built = after.plans_built + after.pipelines_built - before.plans_built - before.pipelines_built;
            counts.push((after.dispatches - before.dispatches, after.moved_bytes - before.moved_bytes, built));
        }
        // An element's gradient twice, its value and moments, and its f16 copy. Those that are written count twice.
        let (dispatches, moved, built) = counts[3];
        let needed = (148 * LEN * (2 * 4 + 2 * (3 * 4 + 2))) as u64;
        assert!(dispatches <= most && moved <= needed + needed / 100 && built == 0, "{class}: {counts:?}");
    }
    Ok(())
}

#[test]
fn a_steady_step_with_batch_norm_builds_nothing_with_or_without_a_scaler() -> Result<()> {
    for (class, dtype) in [(AdapterClass::Nvidia, DType::F16), (AdapterClass::Apple, DType::F32)] {
        let device = open(&DeviceOptions::new().dry_run(class));
        let block =
            |model: Sequential, _| Ok(model.with(Linear::new(32, 32, &device)?).with(BatchNorm::new(32, &device)?));
        let model: Result<Sequential> = (0..6).try_fold(Sequential::new(), block);
        let model = model?;
        let x = Array::random(1, &[64, 32]).on(&device).cast(dtype)?;
        let mut adam = AdamW::new(model.parameters(), 1e-3);
        let scaler = LossScaler::new(&device)?;
        let mut built = Vec::new();
        for _ in 0..12 {
            let loss = model.forward(&x)?.cast(DType::F32)?.square()?.mean(..)?;
            let mut gradients = if dtype == DType::F16 { scaler.backward(&loss)? } else { loss.backward()? };
            gradients.clip_norm(1.0)?;
            if dtype == DType::F16 {
                scaler.step(&mut adam, gradients)?
            } else {
                adam.step(&gradients)?
            }
            let counters = device.counters();
            built.push([
                counters.plans_built,
                counters.pipelines_built,
                counters.allocations,
                counters.bind_groups_built,
            ]);
        }
        assert_eq!(built[4], built[11], "{class}: {built:?}");
    }
    Ok(())
}
