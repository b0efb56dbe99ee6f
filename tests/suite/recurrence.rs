//! The linear recurrence of matrices, against loops in f64 and finite differences.

use tilegrad::{AdapterClass, Device, Result, Tensor, gradcheck};

use crate::devices::{dry_run, gpu, growth, with_policy};
use crate::outcomes::{assert_fails, assert_within};

fn operands([batch, steps, height, width]: [usize; 4], device: &Device) -> Result<[Tensor; 3]> {
    Ok([
        Tensor::randn([batch, height, width], device)?,
        Tensor::randn([batch, steps, height, height], device)?.div((height as f64).sqrt())?,
        Tensor::randn([batch, steps, height, width], device)?,
    ])
}

fn by_loops(operands: &[Tensor; 3]) -> Result<Tensor> {
    let [batch, steps, height, width] = operands[2].dims()?;
    let [initial, transitions, inputs] = operands.each_ref().map(|x| x.to_vec::<f32>().unwrap());
    let len = height * width;
    let mut states: Vec<f64> = Vec::new();
    for sequence in 0..batch {
        states.extend(initial[sequence * len..][..len].iter().map(|&x| f64::from(x)));
        for step in sequence * steps..(sequence + 1) * steps {
            let before = states.len() - len;
            for (row, column) in (0..len).map(|at| (at / width, at % width)) {
                let factors = &transitions[(step * height + row) * height..];
                let term = |k: usize| f64::from(factors[k]) * states[before + k * width + column];
                let product: f64 = (0..height).map(term).sum();
                states.push(product + f64::from(inputs[step * len + row * width + column]));
            }
        }
    }
    Tensor::new(states, operands[0].device())?.reshape([batch, steps + 1, height, width])
}

#[test]
fn the_states_are_those_of_loops() -> Result<()> {
    for device in [Device::cpu(), gpu(), with_policy(AdapterClass::Nvidia)] {
        for sizes in [[1, 1, 1, 1], [2, 0, 3, 4], [3, 5, 33, 20], [2, 4, 7, 5], [1, 2, 128, 16]] {
            let all = operands(sizes, &device)?;
            let states = all[0].linear_recurrence(&all[1], &all[2])?;
            assert_within(&states, &by_loops(&all)?, 1e-4, &format!("{sizes:?} on {device}"));
        }
    }
    Ok(())
}

#[test]
fn first_and_second_derivatives_are_right() -> Result<()> {
    for device in [Device::cpu(), with_policy(AdapterClass::Nvidia)] {
        let all = operands([1, 3, 2, 4], &device)?;
        let states = |given: &[Tensor]| given[0].linear_recurrence(&given[1], &given[2])?.mul(0.3)?.sin();
        gradcheck(&all.each_ref(), states)?;
        gradcheck(&all.each_ref(), |given| states(given)?.sum(..)?.grad(&[&given[1]])?[0].square())?;
    }
    Ok(())
}

#[test]
fn a_card_takes_as_few_dispatches_for_many_steps() -> Result<()> {
    let device = dry_run(AdapterClass::Nvidia);
    let dispatches = |steps| {
        let [initial, transitions, inputs] = operands([4, steps, 128, 128], &device).unwrap();
        tilegrad::eval([&initial, &transitions, &inputs]).unwrap();
        let states = initial.linear_recurrence(&transitions, &inputs).unwrap();
        growth(&device, |counters| counters.dispatches, || states.eval().unwrap())
    };
    assert_eq!(dispatches(64), dispatches(2));
    Ok(())
}

#[test]
fn shapes_that_disagree_are_named() -> Result<()> {
    let [initial, transitions, inputs] = operands([1, 3, 2, 4], &Device::cpu())?;
    assert_fails(initial.linear_recurrence(&inputs, &transitions), "the transitions […, steps, n, n]");
    Ok(())
}
