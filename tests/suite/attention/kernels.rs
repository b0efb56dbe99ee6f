//! The fused and the decoding kernels, under the policies of real adapters. A shader depends on the dtype, the class of
//! the width and which options are given, so each test varies the rest.

use tilegrad::AdapterClass::{Amd, Apple, Browser, Lavapipe, Nvidia};
use tilegrad::{AdapterClass, AttentionOptions, DType, Device, DeviceOptions, Result, Tensor, eval, no_grad};

use super::case::{Case, PLAIN};
use super::{
    EVERYTHING, check_growing_cache, check_partly_hidden_junk, huge_scores, one_clear_winner, random_cases,
    with_hidden_junk,
};
use crate::devices::{dry_run, growth, open, with_policy};

const HALF: Case = Case { dtype: DType::F16, ..PLAIN };

/// A device whose counters no other test moves.
fn own(class: AdapterClass) -> Device {
    open(&DeviceOptions::new().policy(class))
}

/// Random sizes and windows, with the options of `like` that choose a shader.
fn variations(like: Case, count: usize, queries: usize, keys: usize) -> impl Iterator<Item = Case> {
    random_cases(count, queries, keys).map(move |case| {
        let varying = |wanted: Option<[bool; 4]>, drawn: Option<[bool; 4]>| wanted.and(drawn.or(wanted));
        let mask = varying(like.mask, case.mask);
        let bias = varying(like.bias, case.bias);
        Case { dtype: like.dtype, lengths: like.lengths, dropout: like.dropout, mask, bias, ..case }
    })
}

fn check_variations(like: Case, device: &Device) -> Result<()> {
    variations(like, 8, 70, 70).try_for_each(|case| with_hidden_junk(case.data()).check(device, true))
}

#[test]
fn plain_tiles_agree_with_f64() -> Result<()> {
    check_variations(EVERYTHING, &with_policy(Nvidia))?;
    let wide = Case { batch: 1, width: 48, out: 40, queries: 70, keys: 130, window: Some(100), ..PLAIN };
    check_partly_hidden_junk(wide, &with_policy(Nvidia), true)
}

/// A wrong answer at first use would leave the work to plain tiles, which pass the same checks.
fn check_on_tensor_cores(class: AdapterClass, check: impl Fn(&Device) -> Result<()>) -> Result<()> {
    let device = own(class);
    let adapter = device.adapter().unwrap();
    let has_them = device.has_tensor_cores();
    // A card may list only shapes of fragment that WGSL lacks.
    if adapter.class == Lavapipe {
        assert_eq!(has_them, adapter.features.iter().any(|name| name.contains("cooperative")));
    }
    check(&device)?;
    assert_eq!(device.counters().tensor_core_flops > 0, has_them);
    Ok(())
}

#[test]
fn every_width_fits_the_workgroup_memory_of_tensor_cores() -> Result<()> {
    // AMD's own driver and Metal have 32 KiB. A dry run refuses a shader that declares more, as they do.
    for class in [Amd, Apple, Nvidia] {
        let device = dry_run(class);
        for width in (16..=256).step_by(16).chain([40]) {
            let x = Tensor::rand([1, 1, 64, width], &device)?.cast(DType::F16)?.with_grad()?;
            let y = x.attention(&x, &x, AttentionOptions::new())?;
            eval(&no_grad(|| y.vjp(&y, &[&x]))?)?;
            let counters = device.counters();
            assert_eq!(counters.tensor_core_flops, counters.flops, "width {width} on {class}");
        }
    }
    Ok(())
}

#[test]
fn tensor_cores_agree_with_f64() -> Result<()> {
    check_on_tensor_cores(Nvidia, |device| check_variations(Case { dtype: DType::F16, ..EVERYTHING }, device))
}

#[test]
fn tensor_cores_neither_overflow_nor_spread_what_is_hidden() -> Result<()> {
    let case = Case { batch: 1, width: 32, out: 32, keys: 140, window: Some(100), ..HALF };
    check_partly_hidden_junk(case, &with_policy(Nvidia), true)?;
    one_clear_winner(case).check(&with_policy(Nvidia), false)?;
    huge_scores(case).check(&with_policy(Nvidia), true)?;
    // Scores that keep growing, so that the sums are rescaled at each step.
    let mut rising = Case { scale: Some(0.5), ..case }.data();
    for (place, x) in rising.keys.values.iter_mut().enumerate() {
        *x *= f64::from(1 << (place / 32 % 140 / 30));
    }
    rising.check(&with_policy(Nvidia), true)
}

#[test]
fn transposed_and_split_tiles_agree_with_f64() -> Result<()> {
    let case = Case { batch: 1, key_heads: 1, group: 2, keys: 90, width: 120, out: 72, window: Some(70), ..HALF };
    check_on_tensor_cores(Amd, |device| check_partly_hidden_junk(case, device, true))
}

/// The scale of a query's gradient is guessed from its result. Values that cancel make that far too small.
#[test]
fn gradients_on_tensor_cores_survive_a_result_that_cancels() -> Result<()> {
    let mut data = Case { batch: 1, width: 32, out: 32, keys: 64, ..HALF }.data();
    data.queries.values.fill(0.0);
    let rows = data.values.values.clone();
    for (place, x) in data.values.values.iter_mut().enumerate().filter(|(place, _)| place / 32 % 2 == 1) {
        *x = -rows[place - 32];
    }
    data.check(&with_policy(Nvidia), true)
}

#[test]
fn wide_heads_fit_small_workgroup_memory() -> Result<()> {
    let wide = Case { batch: 1, key_heads: 1, queries: 20, keys: 40, width: 136, out: 72, causal: true, ..PLAIN };
    wide.data().check(&with_policy(Browser), true)
}

#[test]
fn wide_heads_on_scalar_fragments_agree_with_f64() -> Result<()> {
    // Apple's registers hold the widest head in fragments of 8 × 8, but not in the 16 × 16 of other cards.
    let has_small_fragments = matches!(own(Apple).adapter().unwrap().class, Apple | Lavapipe);
    let width = if has_small_fragments { 256 } else { 128 };
    let wide = Case { batch: 1, key_heads: 1, queries: 20, keys: 40, width, out: 72, causal: true, ..HALF };
    check_on_tensor_cores(Apple, |device| wide.data().check(device, true))
}

#[test]
fn decoding_agrees_with_f64() -> Result<()> {
    for device in [Device::cpu(), own(Nvidia)] {
        let long = variations(EVERYTHING, 2, 2, 100).map(|case| Case { keys: case.keys + 1100, filled: None, ..case });
        for case in variations(EVERYTHING, 8, 6, 400).chain(long) {
            let case = Case { filled: case.filled.or(Some(case.keys)), ..case };
            with_hidden_junk(case.data()).check(&device, false)?;
        }
        let case = Case { queries: 3, keys: 300, causal: true, width: 64, ..HALF };
        check_partly_hidden_junk(case, &device, false)?;
        one_clear_winner(case).check(&device, false)?;
        check_growing_cache(&device, 1500)?;
    }
    Ok(())
}

#[test]
fn a_packed_projection_takes_three_dispatches_in_all() -> Result<()> {
    let run = |device: &Device| -> Result<(u64, Vec<f32>)> {
        let draw =
            |width: usize| Tensor::arange(0.0, (2 * 40 * width) as f64, 1.0, device)?.sin()?.reshape([2, 40, width]);
        let packed = draw(384)?.with_grad()?;
        let dy = draw(128)?;
        eval([&packed, &dy])?;
        let [queries, keys, values] = packed.reshape([2, 40, 6, 64])?.transpose(1, 2)?.chunk(1)?;
        let y = queries.attention(&keys, &values, AttentionOptions::new().causal(true))?.transpose(1, 2)?.flatten(2)?;
        let gradient = no_grad(|| y.vjp(&dy, &[&packed]))?.remove(0);
        let dispatches = growth(device, |counters| counters.dispatches, || eval([&y, &gradient]).unwrap());
        Ok((dispatches, gradient.to_vec()?))
    };
    let (dispatches, fused) = run(&own(Nvidia))?;
    let (_, composed) = run(&Device::cpu())?;
    assert_eq!(dispatches, 3);
    assert!(fused.iter().zip(composed).all(|(fused, composed)| (fused - composed).abs() < 1e-4));
    Ok(())
}

#[test]
fn every_width_has_a_fused_form_on_every_class() -> Result<()> {
    for (class, dtype) in [Nvidia, Amd, Apple, Browser].into_iter().flat_map(|x| [(x, DType::F32), (x, DType::F16)]) {
        let device = dry_run(class);
        for width in [8, 80, 128, 256] {
            let x = Tensor::randn([2, 4, 512, width], &device)?.cast(dtype)?;
            x.eval()?;
            let [queries, keys, values] = [x.with_grad()?, x.with_grad()?, x.with_grad()?];
            let before = device.counters();
            let y = queries.attention(&keys, &values, AttentionOptions::new().causal(true))?;
            eval(&no_grad(|| y.vjp(&x, &[&queries, &keys, &values]))?)?;
            let after = device.counters();
            let what = format!("{dtype} of width {width} on {class}");
            assert_eq!(after.dispatches - before.dispatches, 3, "{what}");
            // Nine products, of the scores on and below the diagonal.
            let flops = (9 * 2 * width * 2 * 4 * 512 * 513 / 2) as u64;
            assert_eq!(after.flops - before.flops, flops, "{what}");
            let on_cores = if dtype == DType::F16 && class != Browser { flops } else { 0 };
            assert_eq!(after.tensor_core_flops - before.tensor_core_flops, on_cores, "{what}");
        }
    }
    Ok(())
}

#[test]
fn passes_that_do_not_fit_are_composed() -> Result<()> {
    let device = open(&DeviceOptions::new().policy(Nvidia).constrained(true));
    Case { batch: 1, key_heads: 1, group: 4, queries: 40, keys: 40, ..PLAIN }.data().check(&device, true)
}

#[test]
fn sinks_and_soft_caps_agree_with_f64() -> Result<()> {
    let decoding = Case { queries: 2, filled: Some(60), causal: true, group: 3, sinks: true, ..PLAIN };
    for device in [Device::cpu(), with_policy(Nvidia)] {
        Case { sinks: true, ..EVERYTHING }.data().check(&device, true)?;
        Case { sinks: true, causal: true, ..HALF }.data().check(&device, true)?;
        with_hidden_junk(Case { softcap: Some(0.7), ..EVERYTHING }.data()).check(&device, true)?;
        for case in
            [decoding, Case { keys: 1500, filled: Some(1400), ..decoding }, Case { softcap: Some(0.7), ..decoding }]
        {
            case.data().check(&device, false)?;
        }
    }
    Ok(())
}
