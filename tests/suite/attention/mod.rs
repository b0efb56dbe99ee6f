//! Attention's options, against loops in f64.

mod case;
mod kernels;
mod trees;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tilegrad::nn::{Layer, Module, MultiHeadAttention};
use tilegrad::{AttentionOptions, DType, Device, DeviceOptions, Result, Tensor, eval, gradcheck, no_grad};

use crate::devices::{growth, open_both};
use crate::outcomes::assert_fails;
use case::{Case, Data, PLAIN};

const EVERYTHING: Case = Case {
    group: 2,
    keys: 150,
    window: Some(90),
    filled: Some(140),
    lengths: true,
    mask: Some([true, false, true, true]),
    bias: Some([false, true, true, true]),
    scale: Some(0.9),
    dropout: 0.25,
    ..PLAIN
};

/// Cases of every size up to `queries` and `keys`, the same in each run.
fn random_cases(count: usize, queries: usize, keys: usize) -> impl Iterator<Item = Case> {
    let sizes = (1..=3_usize, 1..=2_usize, 1..=3_usize, 1..=queries, 0..keys, 1..=12_usize, 1..=12_usize);
    let sometimes = |most: usize| prop::option::weighted(0.3, 1..=most);
    let varying = || prop::option::weighted(0.4, any::<[bool; 4]>());
    let options = (any::<[bool; 5]>(), sometimes(keys), sometimes(keys), varying(), varying());
    let cases = (sizes, options).prop_map(|(sizes, (flags, window, spare, mask, bias))| {
        let (batch, key_heads, group, queries, more, width, out) = sizes;
        let [half, causal, lengths, scaled, drops] = flags;
        let keys = queries + more + spare.unwrap_or(0);
        let filled = spare.map(|_| queries + more);
        let scale = scaled.then_some(-1.5);
        let dropout = if drops { 0.3 } else { 0.0 };
        let dtype = if half { DType::F16 } else { DType::F32 };
        let sized = Case { dtype, batch, key_heads, group, queries, keys, width, out, ..PLAIN };
        Case { causal, window, filled, lengths, mask, bias, scale, dropout, ..sized }
    });
    let mut runner = TestRunner::deterministic();
    (0..count).map(move |_| cases.new_tree(&mut runner).unwrap().current())
}

/// Fills the keys that no query sees, and the queries that see no key, with NaN and infinities.
fn with_hidden_junk(mut data: Data) -> Data {
    let clean = data.clone();
    let case = data.case;
    let mut junk = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY].into_iter().cycle();
    let mut seen = std::collections::HashSet::new();
    for row @ [batch, head, query] in clean.rows() {
        let keys: Vec<_> = (0..case.keys).filter(|&key| clean.sees([batch, head, query, key])).collect();
        if keys.is_empty() {
            data.queries.row_mut(row).iter_mut().chain(data.dy.row_mut(row)).zip(&mut junk).for_each(|(x, y)| *x = y);
        }
        seen.extend(keys.into_iter().map(|key| [batch, head / case.group, key]));
    }
    for row in 0..case.batch * case.key_heads * case.keys {
        let row = [row / case.keys / case.key_heads, row / case.keys % case.key_heads, row % case.keys];
        if !seen.contains(&row) {
            data.keys.row_mut(row).iter_mut().chain(data.values.row_mut(row)).zip(&mut junk).for_each(|(x, y)| *x = y);
        }
    }
    data
}

/// One NaN in each input in turn, which some queries see and others do not.
fn check_partly_hidden_junk(case: Case, device: &Device, gradients: bool) -> Result<()> {
    for input in 0..4 {
        let mut data = case.data();
        let grid = [&mut data.queries, &mut data.keys, &mut data.values, &mut data.dy].into_iter().nth(input).unwrap();
        let rows = grid.shape[2];
        grid.row_mut([0, 0, rows - rows.min(2)])[3] = f64::NAN;
        // A value's NaN goes into the weights, and so further into the gradients than it must.
        data.check(device, gradients && input < 2)?;
    }
    Ok(())
}

/// f16 inputs whose scores, and the scores' gradients, are far past the largest f16.
fn huge_scores(case: Case) -> Data {
    let mut data = Case { dtype: DType::F16, scale: Some(1.0 / 1024.0), ..case }.data();
    data.queries.values.iter_mut().chain(&mut data.keys.values).for_each(|x| *x /= 8.0);
    data.values.values.iter_mut().chain(&mut data.dy.values).for_each(|x| *x *= 2048.0);
    data
}

fn one_clear_winner(case: Case) -> Data {
    let mut data = Case { dtype: DType::F16, ..case }.data();
    data.queries.values.fill(2560.0 / case.width as f64);
    data.keys.values.fill(39.0);
    data.rows().for_each(|[batch, head, _]| data.keys.row_mut([batch, head, case.keys / 2]).fill(40.0));
    data
}

#[test]
fn random_options_agree_with_f64_whatever_is_hidden() -> Result<()> {
    let short = random_cases(60, 6, 12);
    let long = random_cases(12, 60, 200);
    short.chain(long).try_for_each(|case| with_hidden_junk(case.data()).check(&Device::cpu(), true))
}

#[test]
fn all_options_at_once_agree_with_f64() -> Result<()> {
    for device in open_both(&DeviceOptions::new()) {
        with_hidden_junk(EVERYTHING.data()).check(&device, true)?;
    }
    Ok(())
}

#[test]
fn a_nan_reaches_only_what_sees_it() -> Result<()> {
    check_partly_hidden_junk(Case { window: Some(9), ..PLAIN }, &Device::cpu(), true)
}

#[test]
fn f16_does_not_overflow_on_the_way() -> Result<()> {
    for case in [Case { keys: 2, width: 64, mask: Some([false; 4]), ..PLAIN }, Case { keys: 300, width: 64, ..PLAIN }] {
        one_clear_winner(case).check(&Device::cpu(), false)?;
        huge_scores(case).check(&Device::cpu(), true)?;
    }
    Ok(())
}

#[test]
fn second_derivatives_match_finite_differences() -> Result<()> {
    let small = Case { batch: 1, key_heads: 1, group: 2, queries: 2, keys: 3, width: 2, out: 2, ..PLAIN };
    let data = Case { causal: true, bias: Some([false, true, false, true]), ..small }.data();
    let cpu = Device::cpu();
    let grids = [&data.queries, &data.keys, &data.values, data.bias.as_ref().unwrap()];
    let inputs = grids.map(|grid| grid.tensor(DType::F32, &cpu).unwrap().clamp(-1, 1).unwrap());
    gradcheck(&inputs.each_ref(), |x| {
        let slopes = tilegrad::grad(&x.iter().collect::<Vec<_>>(), |x| {
            x[0].attention(&x[1], &x[2], data.options(&cpu)?.bias(&x[3]))?.square()?.sum(..)
        })?;
        Tensor::concat(&slopes.iter().map(|slope| slope.flatten(0)).collect::<Result<Vec<_>>>()?, 0)
    })
}

#[test]
fn a_hidden_nan_has_no_say_in_second_derivatives() -> Result<()> {
    let cpu = Device::cpu();
    let curvature = |hidden: f32| -> Result<Vec<f32>> {
        let queries = Tensor::new([[0.5, -1.0], [1.0, 0.25]], &cpu)?;
        let held = Tensor::new([[1.0, 2.0], [-0.5, 0.5], [hidden; 2]], &cpu)?;
        let options = AttentionOptions::new().visible(&Tensor::new([true, true, false], &cpu)?);
        let first = |x: &[Tensor]| {
            tilegrad::grad(&[&x[0], &x[1], &x[2]], |x| x[0].attention(&x[1], &x[2], options.clone())?.square()?.sum(..))
        };
        let second = tilegrad::grad(&[&queries, &held, &held], |x| Tensor::concat(&first(x)?, 0)?.square()?.sum(..))?;
        Tensor::concat(&second, 0)?.to_vec()
    };
    assert_eq!(curvature(f32::NAN)?, curvature(0.0)?);
    assert!(curvature(0.0)?.iter().any(|&x| x != 0.0));
    Ok(())
}

#[test]
fn dropout_keeps_its_share_and_draws_afresh() -> Result<()> {
    let cpu = Device::cpu();
    let flat = Tensor::zeros([100, 1], &cpu)?;
    let columns = Tensor::eye(100, &cpu)?;
    let draw = |rate| flat.attention(&flat, &columns, AttentionOptions::new().dropout(rate))?.gt(0)?.cast(DType::F32);
    let first = draw(0.3)?;
    let second = draw(0.3)?;
    let share = |kept: Result<Tensor>| kept?.mean(..)?.item::<f32>();
    assert!((share(Ok(first.clone()))? - 0.7).abs() < 0.02);
    for both in [&first * second, &first * first.flip(0), &first * first.flip(1)] {
        assert!((share(both)? - 0.49).abs() < 0.03);
    }
    assert_eq!(share(draw(1.0))?, 0.0);

    let layer = MultiHeadAttention::new(8, 2, &cpu)?.dropout(0.5)?;
    let x = Tensor::randn([1, 6, 8], &cpu)?;
    let run = || layer.forward(&x)?.to_vec::<f32>();
    assert_ne!(run()?, run()?);
    layer.set_training(false);
    assert_eq!(run()?, run()?);
    Ok(())
}

fn check_growing_cache(device: &Device, capacity: usize) -> Result<()> {
    let token = |filled| Case { queries: 1, group: 3, keys: capacity, filled: Some(filled), causal: true, ..PLAIN };
    let check = |filled| with_hidden_junk(token(filled).data()).check(device, false);
    check(5)?;
    let built = growth(
        device,
        |counters| counters.plans_built + counters.pipelines_built,
        || {
            [1, 6, capacity - 1, capacity].into_iter().try_for_each(check).unwrap();
        },
    );
    assert_eq!(built, 0, "{device}");
    Ok(())
}

#[test]
fn a_growing_cache_replays_one_plan() -> Result<()> {
    open_both(&DeviceOptions::new()).iter().try_for_each(|device| check_growing_cache(device, 70))
}

#[test]
fn memory_is_linear_with_every_option() -> Result<()> {
    let cpu = Device::cpu();
    let peak = |time: usize| -> Result<u64> {
        let x = Tensor::randn([1, 1, time, 4], &cpu)?.with_grad()?;
        let bias = Tensor::randn([time], &cpu)?.with_grad()?;
        let mask = Tensor::bernoulli([time], 0.5, &cpu)?;
        let options = AttentionOptions::new().visible(&mask).bias(&bias).dropout(0.1);
        let y = x.attention(&x, &x, options.key_lengths(&Tensor::new([time - 1], &cpu)?))?;
        cpu.reset_peak_bytes();
        eval(&no_grad(|| y.vjp(&y, &[&x, &bias]))?)?;
        Ok(cpu.counters().peak_bytes)
    };
    let short = peak(256)?;
    let long = peak(1024)?;
    assert!(long < 6 * short, "{short} bytes grew to {long}");
    Ok(())
}

#[test]
fn nothing_to_attend_to_gives_zeros() -> Result<()> {
    let cpu = Device::cpu();
    for [batch, heads, queries, keys] in [[2, 2, 3, 0], [2, 2, 0, 3], [0, 2, 3, 3], [2, 0, 3, 3]] {
        let [x, held] = [queries, keys].map(|time| Tensor::ones([batch, heads, time, 4], &cpu)?.with_grad());
        let x = x?;
        let held = held?;
        let y = x.attention(&held, &held, AttentionOptions::new().causal(true))?;
        for (got, like) in y.vjp(&y.ones_like(), &[&x, &held])?.iter().chain([&y]).zip([&x, &held, &x]) {
            assert_eq!((got.shape(), got.to_vec::<f32>()?), (like.shape(), vec![0.0; like.len()]));
        }
    }
    Ok(())
}

#[test]
fn bad_options_are_named() -> Result<()> {
    let cpu = Device::cpu();
    let options = AttentionOptions::new;
    let x = Tensor::zeros([2, 4, 5, 8], &cpu)?;
    for (options, message) in [
        (options().filled(6), "6 keys cannot be filled, of 5"),
        (options().filled(3).causal(true), "the first of 5 queries would see none of the 3 keys"),
        (options().window(0), "the window must hold at least one key"),
        (options().scale(f64::NAN), "the scale must be finite"),
        (options().dropout(1.5), "dropout 1.5 is not between 0 and 1"),
        (options().bias(&Tensor::zeros([3, 5], &cpu)?), "the bias must be float and broadcast to [2, 4, 5, 5]"),
        (options().visible(&Tensor::zeros([5], &cpu)?), "the mask must be bool"),
        (options().key_lengths(&Tensor::new([1, 2, 3], &cpu)?), "must be i32 and broadcast to [2]"),
        (options().key_lengths(&Tensor::new([1, 6], &cpu)?), "a length of 6 is not between 0 and the 5 keys"),
    ] {
        assert_fails(x.attention(&x, &x, options), message);
    }
    let three = x.slice(1, ..3)?;
    assert_fails(x.attention(&three, &three, options()), "nor do the keys' heads divide the queries'");
    Ok(())
}
