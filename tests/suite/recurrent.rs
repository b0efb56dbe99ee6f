//! Recurrent layers. `pytorch` checks an LSTM's values.

use tilegrad::nn::{Gru, GruOptions, Layer, Lstm, LstmOptions, LstmState, Module};
use tilegrad::{AdapterClass, DType, Device, DeviceOptions, Result, Tensor, eval, gradcheck, no_grad};

use crate::array::Array;
use crate::devices::{both, growth, open, with_policy};
use crate::outcomes::{assert_fails, assert_within};

/// `sin(0.7 i + k) / 2` for element `i` of parameter `k`.
fn fill_with_waves(model: &impl Module, device: &Device) -> Result<()> {
    model.parameters().iter().enumerate().try_for_each(|(place, param)| {
        let wave = (0..param.value().len()).map(|at| (at as f32 * 0.7 + place as f32).sin() / 2.0);
        param.set(&Tensor::from_slice(&wave.collect::<Vec<_>>(), param.shape(), device)?)
    })
}

#[test]
fn a_deep_gru_on_packed_sequences_gives_pytorchs_values_and_gradients() -> Result<()> {
    #[rustfmt::skip]
    let recorded: [&[f32]; 4] = [
        &[
            0.2123, 0.19858, -0.44516, -0.65878, 0.21419, 0.29029, -0.28417, -0.67353, 0.10317, 0.37444, -0.15211,
            -0.54917, 0.1546, 0.24358, -0.41515, -0.59271, 0.12719, 0.35201, -0.20858, -0.49673, 0.0, 0.0, 0.0, 0.0,
        ],
        &[
            -0.43963, -0.47757, -0.582, -0.09323, 0.17513, -0.10811, 0.01771, -0.28179, 0.10317, 0.37444, 0.12719,
            0.35201, -0.44516, -0.65878, -0.41515, -0.59271,
        ],
        &[0.08612, 0.06444, -0.20887, -0.17056, -0.19992, -0.01864, 0.08748, 0.12124, -0.00231, 0.12989, 0.0, 0.0],
        &[-0.09153, -0.00457, 0.15652, 0.34953, 0.79987, 0.86194],
    ];
    for device in both() {
        let gru = Gru::with_options(2, 2, GruOptions::new().layers(2).bidirectional(true), &device)?;
        fill_with_waves(&gru, &device)?;
        let x = Array::from_fn(&[2, 3, 2], |at| (0.9 * (6 * at[0] + 2 * at[1] + at[2]) as f64).cos());
        let x = x.on(&device).with_grad()?;
        let (y, last) = gru.run(&x, Some(&Tensor::new([3, 2], &device)?), None)?;
        let gradients = y.square()?.sum(..)?.add(last.sum(..))?.backward()?;
        let (name, bias) = &gru.named_parameters()[3];
        assert_eq!(name, "bias_hh_l0");
        for (ours, theirs) in [&y, &last, gradients.wrt(&x).unwrap(), gradients.get(bias).unwrap()].iter().zip(recorded)
        {
            assert_within(ours, &Tensor::from_slice(theirs, ours.shape(), &device)?, 2e-5, "a GRU");
        }
        assert_fails(gru.run(&x, None, Some(&x)), "Gru: the state must have shape [4, 2, 2]");
    }
    Ok(())
}

#[test]
fn what_the_padding_holds_has_no_say() -> Result<()> {
    let device = Device::cpu();
    let options = LstmOptions::new().bidirectional(true);
    let lstm = Lstm::with_options(2, 3, options, &device)?;
    let gru = Gru::with_options(2, 3, options, &device)?;
    let lengths = [2, 0, 3];
    let run = |padding: f64| -> Result<Vec<Vec<f32>>> {
        let noise = Array::random(1, &[3, 3, 2]);
        let x = Array::from_fn(&[3, 3, 2], |at| if at[1] < lengths[at[0]] { noise.at(at) } else { padding });
        let x = x.on(&device).with_grad()?;
        let lengths = Tensor::new(lengths.map(|len| len as i32), &device)?;
        let (y, last) = lstm.run(&x, Some(&lengths), None)?;
        let (z, end) = gru.run(&x, Some(&lengths), None)?;
        let gradients = (y + z)?.sum(..)?.add((last.cell + end)?.sum(..))?.backward()?;
        let params = [lstm.parameters(), gru.parameters()].concat();
        let all = params.iter().map(|param| gradients.get(param)).chain([gradients.wrt(&x)]);
        all.map(|gradient| gradient.unwrap().to_vec()).collect()
    };
    let clean = run(0.5)?;
    assert!(clean.iter().all(|gradient| gradient.iter().any(|&slope| slope != 0.0)));
    assert_eq!([run(f64::NAN)?, run(f64::INFINITY)?], [clean.clone(), clean]);
    Ok(())
}

#[test]
fn an_lstms_gradients_by_its_input_and_state_match_differences_to_the_second_order() -> Result<()> {
    let device = Device::cpu();
    let lstm = Lstm::with_options(2, 2, LstmOptions::new().bidirectional(true), &device)?;
    let inputs =
        [(1, [2, 3, 2]), (2, [2, 2, 2]), (3, [2, 2, 2])].map(|(seed, at)| Array::random(seed, &at).on(&device));
    let lengths = Tensor::new([1, 3], &device)?;
    let run = |x: &[Tensor]| {
        let (y, last) =
            lstm.run(&x[0], Some(&lengths), Some(&LstmState { hidden: x[1].clone(), cell: x[2].clone() }))?;
        Tensor::concat(&[y.flatten(0)?, last.hidden.flatten(0)?, last.cell.flatten(0)?], 0)
    };
    gradcheck(&inputs.each_ref(), run)?;
    gradcheck(&inputs.each_ref(), |x| Ok(run(x)?.square()?.sum(..)?.grad(&[&x[0]])?.remove(0)))?;
    Ok(())
}

#[test]
fn an_lstms_own_rule_agrees_with_those_of_its_ops() -> Result<()> {
    let gradients = |device: &Device, own: bool| -> Result<Vec<Tensor>> {
        let lstm = Lstm::with_options(2, 3, LstmOptions::new().bidirectional(true), device)?;
        fill_with_waves(&lstm, device)?;
        let noise = |seed, shape: &[usize]| Array::random(seed, shape).on(device).with_grad();
        let x = noise(1, &[2, 4, 2])?;
        let start = LstmState { hidden: noise(2, &[2, 2, 3])?, cell: noise(3, &[2, 2, 3])? };
        let (y, last) = lstm.run(&x, Some(&Tensor::new([2, 4], device)?), Some(&start))?;
        let loss = y.sin()?.sum(..)?.add(last.hidden.mul(last.cell)?.sum(..))?;
        let inputs = [&x, &start.hidden, &start.cell, &lstm.parameters()[1].value(), &lstm.parameters()[5].value()];
        // Under `no_grad`, as in training, no gradient is itself recorded.
        let found = if own { no_grad(|| loss.grad(&inputs)) } else { loss.grad(&inputs) }?;
        eval(&found).map(|()| found)
    };
    let composed = gradients(&Device::cpu(), false)?;
    for device in [Device::cpu(), with_policy(AdapterClass::Nvidia)] {
        gradients(&device, true)?
            .iter()
            .zip(&composed)
            .for_each(|(own, composed)| assert_within(own, composed, 1e-5, "LSTM"));
    }
    Ok(())
}

#[test]
fn a_step_of_an_lstm_is_two_dispatches_each_way() -> Result<()> {
    let machines = [(AdapterClass::Lavapipe, 8, 16), (AdapterClass::Nvidia, 8, 16), (AdapterClass::Nvidia, 64, 512)];
    for ((class, batch, width), padded) in machines.into_iter().flat_map(|machine| [(machine, false), (machine, true)])
    {
        let device = &open(&DeviceOptions::new().dry_run(class));
        let lstm = Lstm::new(4, width, device)?;
        let dispatches = |time: usize| -> Result<u64> {
            let x = Array::random(1, &[batch, time, 4]).on(device).with_grad()?;
            let lengths = Tensor::new(vec![3; batch], device)?;
            let gradients = lstm.run(&x, padded.then_some(&lengths), None)?.0.square()?.sum(..)?.backward()?;
            let params = lstm.parameters();
            let all = params.iter().map(|param| gradients.get(param).unwrap()).chain(gradients.wrt(&x));
            Ok(growth(device, |counters| counters.dispatches, || eval(all).unwrap()))
        };
        let short = dispatches(64)?;
        let long = dispatches(96)?;
        // On a card, the tests of the lengths make the gates' gradient too large for one kernel.
        let most = 4 + u64::from(padded && class != AdapterClass::Lavapipe);
        assert!((long - short) / 32 <= most, "{short} and {long} on {class} at width {width}, padded: {padded}");
    }
    Ok(())
}

#[test]
fn a_gru_given_f16_answers_in_f16() -> Result<()> {
    let device = Device::cpu();
    let gru = Gru::new(3, 4, &device)?;
    let x = Array::random(1, &[2, 5, 3]).on(&device);
    let y = gru.forward(&x.cast(DType::F16)?)?;
    assert_eq!(y.dtype(), DType::F16);
    assert_within(&y, &gru.forward(&x)?, 5e-3, "a GRU in f16");
    Ok(())
}
