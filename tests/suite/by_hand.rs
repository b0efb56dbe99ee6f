//! Ops and options whose answers are worked out by hand.

use std::collections::BTreeMap;
use std::sync::Arc;

use tilegrad::data::{Dataset, pad_sequences_to};
use tilegrad::nn::{BatchNorm, Layer, LayerNorm, Linear, Module, MultiHeadAttention, Sequential};
use tilegrad::{
    AttentionOptions, ConvOptions, CrossEntropyOptions, Device, DeviceOptions, Error, Param, Result, Tensor, checkpoint,
};

use crate::array::Array;
use crate::devices::both;
use crate::outcomes::{assert_fails, assert_within};

#[test]
fn sort_and_topk_work_along_any_axis_and_keep_the_order_of_ties() -> Result<()> {
    for device in both() {
        let x = Tensor::new([[2.0, f32::NAN], [1.0, 5.0], [2.0, -1.0]], &device)?;
        let (values, places) = x.sort(0)?;
        assert_eq!(places.to_vec::<i32>()?, [1, 2, 0, 1, 2, 0]);
        assert_eq!(values.to_vec::<f32>()?[..5], [1.0, -1.0, 2.0, 5.0, 2.0]);
        assert_eq!(x.topk(0, 2)?.1.to_vec::<i32>()?, [0, 0, 2, 1]);
        assert_eq!(x.slice(0, ..0)?.sort(0)?.1.shape(), [0, 2]);
    }
    Ok(())
}

#[test]
fn random_integers_fill_their_range_evenly() -> Result<()> {
    for device in both() {
        let draws = Tensor::randint([7000], -3..4, &device)?.to_vec::<i32>()?;
        let counts: Vec<usize> = (-3..4).map(|value| draws.iter().filter(|&&draw| draw == value).count()).collect();
        assert!(
            counts.iter().sum::<usize>() == 7000 && counts.iter().all(|count| count.abs_diff(1000) < 120),
            "{counts:?}"
        );
        assert_fails(Tensor::randint([1], 2..2, &device), "randint: 2..2 must hold from 1 to");
        assert_fails(Tensor::randint([1], i32::MIN..i32::MAX, &device), "must hold from 1 to");
    }
    Ok(())
}

#[test]
fn cross_entropy_can_be_smoothed_and_given_for_each_example() -> Result<()> {
    for device in both() {
        let logits = Tensor::new([[1.0, 3.0], [1.0, 1.0], [5.0, 1.0]], &device)?.log()?.with_grad()?;
        let labels = Tensor::new([1, 7, 0], &device)?;
        let options = CrossEntropyOptions::new().ignore(7).label_smoothing(0.2);
        let smoothed = |p: f32| -0.9 * p.ln() - 0.1 * (1.0 - p).ln();
        let each = logits.cross_entropy_with(&labels, options.clone().per_example(true))?;
        assert_within(&each, &Tensor::new([smoothed(0.75), 0.0, smoothed(5.0 / 6.0)], &device)?, 1e-5, "each loss");
        let slopes = logits.cross_entropy_with(&labels, options)?.grad(&[&logits])?.remove(0);
        let expected = Tensor::new([[0.075, -0.075], [0.0, 0.0], [-1.0 / 30.0, 1.0 / 30.0]], &device)?;
        assert_within(&slopes, &expected, 1e-5, "the gradient");
    }
    Ok(())
}

#[test]
fn attention_averages_the_visible_values() -> Result<()> {
    for device in both() {
        let flat = Tensor::zeros([3, 2], &device)?;
        let values = Tensor::new([[1.0], [2.0], [6.0]], &device)?;
        let options = AttentionOptions::new().visible(&Tensor::new([false, true, true], &device)?);
        for (causal, expected) in [(false, [[4.0]; 3]), (true, [[0.0], [2.0], [4.0]])] {
            let mixed = flat.attention(&flat, &values, options.clone().causal(causal))?;
            assert_within(&mixed, &Tensor::new(expected, &device)?, 1e-5, "masked attention");
        }
        let narrow = flat.slice(1, ..0)?;
        let mean = Tensor::new([[3.0]; 3], &device)?;
        assert_within(&narrow.attention(&narrow, &values, AttentionOptions::new())?, &mean, 1e-5, "width 0");
        let keys = flat.slice(0, 1..)?;
        let causal = AttentionOptions::new().causal(true);
        assert_fails(flat.attention(&keys, &keys, causal), "the first of 3 queries would see none of the 2 keys");
    }
    Ok(())
}

#[test]
fn small_ops_give_their_plain_answers() -> Result<()> {
    let device = Device::cpu();
    let x = Tensor::new([1.0, -2.0, 6.0], &device)?;
    assert_eq!(x.masked_fill(&x.lt(0)?, 9)?.to_vec::<f32>()?, [1.0, 9.0, 6.0]);
    assert!(tilegrad::detect_anomalies(|| x.masked_fill(&x.lt(0)?, f32::NEG_INFINITY)).is_ok());
    assert_eq!(x.cumprod(0)?.to_vec::<f32>()?, [1.0, -2.0, -12.0]);
    assert_eq!((1.0 - &x)?.lerp(&x, 0.25)?.to_vec::<f32>()?, [0.25, 1.75, -2.25]);
    assert_eq!(x.l1_loss(&x.zeros_like())?.item::<f32>()?, 3.0);
    assert_eq!([x.slice(0, 1..=1)?.len(), x.slice(0, ..=-1)?.len(), x.slice(0, ..=-2)?.len()], [1, 3, 2]);
    assert_eq!(
        [Tensor::arange(0_f32, 0.3, 0.1, &device)?.len(), Tensor::arange(0_f32, 0.31, 0.1, &device)?.len()],
        [3, 4]
    );
    assert_fails(x.sum(..)?.item::<i32>(), "item: ");
    let image = x.reshape([1, 1, 1, 3])?;
    assert_fails(image.conv2d(&image, ConvOptions::new().output_padding(1)), "is for transposed convolutions");
    Ok(())
}

#[test]
fn a_checkpoint_refuses_a_parameter_that_has_changed() -> Result<()> {
    let device = Device::cpu();
    let x = Tensor::new(1.0, &device)?.with_grad()?;
    let weight = Param::new(&Tensor::new(2.0, &device)?);
    let inner = weight.clone();
    let y = checkpoint(&[&x], move |x| &x[0] * inner.value())?;
    weight.set(&Tensor::new(5.0, &device)?)?;
    assert_fails(y.backward(), "a parameter has changed since the checkpointed function");
    Ok(())
}

#[test]
fn containers_name_their_parts_and_biases_can_be_left_out() -> Result<()> {
    let device = Device::cpu();
    let shared = Arc::new(BatchNorm::new(2, &device)?);
    let map = BTreeMap::from([("a", shared.clone()), ("b", shared)]);
    assert!(map.named_parameters().iter().map(|(name, _)| name).eq(["a.weight", "a.bias"]));
    assert_eq!((map.buffers().len(), map.state_dict().len()), (3, 10));

    let attention = MultiHeadAttention::new(2, 1, &device)?.without_bias();
    assert!(attention.state_dict().keys().eq(["in_proj_weight", "out_proj.weight"]));
    assert_eq!(attention.forward(&Tensor::zeros([1, 1, 2], &device)?)?.to_vec::<f32>()?, [0.0; 2]);
    let norm = LayerNorm::new(2, &device)?.without_bias();
    assert!(norm.state_dict().keys().eq(["weight"]));
    assert_within(
        &norm.forward(&Tensor::new([3.0, 7.0], &device)?)?,
        &Tensor::new([-1.0, 1.0], &device)?,
        1e-5,
        "norm",
    );
    Ok(())
}

#[test]
fn batches_can_drop_the_short_one_and_skip_without_uploading() -> Result<()> {
    let examples = Dataset::digits().test;
    let device = Device::cpu();
    let mut whole = examples.batches(100, &device).drop_last();
    assert_eq!((examples.len(), whole.len()), (359, 3));
    let (_, labels) = whole.nth(2).unwrap()?;
    assert_eq!(labels.to_vec::<i32>()?, examples.labels()[200..300]);
    assert!(whole.next().is_none() && whole.nth(usize::MAX).is_none());
    assert_eq!(device.counters().allocations, 2);
    Ok(())
}

#[test]
fn categorical_draws_follow_the_softmax() -> Result<()> {
    for device in both() {
        let logits = Tensor::new([[1.0], [0.0], [3.0]], &device)?.log()?.broadcast_to([3, 8000])?;
        let shares = logits.categorical(0)?.one_hot(3)?.mean(0)?.to_vec::<f32>()?;
        assert!(shares[1] == 0.0 && (shares[0] - 0.25).abs() < 0.02, "{shares:?}");
    }
    Ok(())
}

#[test]
fn a_usize_is_an_i32_if_it_fits() -> Result<()> {
    let device = Device::cpu();
    let len = 3_usize;
    let huge = 1_usize << 31;
    let places = Tensor::arange(0, len, 1, &device)?;
    assert_eq!(places.mul(len)?.add(Tensor::new(vec![len; 3], &device))?.to_vec::<i32>()?, [3, 6, 9]);
    assert_eq!(Tensor::randint([1], len..len + 1, &device)?.item::<i32>()?, 3);
    assert_eq!(Tensor::ones([], &device)?.mul(huge)?.item::<f32>()?, 2_f32.powi(31));
    let too_large = [
        places.add(huge),
        Tensor::new([huge], &device),
        Tensor::full([1], huge, &device),
        Tensor::arange(0, huge, 1, &device),
        Tensor::randint([1], huge..huge + 1, &device),
    ];
    too_large.into_iter().for_each(|result| assert_fails(result, "fit in an i32"));
    Ok(())
}

#[test]
fn sequences_are_padded_to_a_set_length() -> Result<()> {
    let sequences = [vec![7, 8], vec![9]];
    let device = Device::cpu();
    let (tokens, lengths) = pad_sequences_to(&sequences, 3, -1, &device)?;
    assert_eq!((tokens.to_vec::<i32>()?, lengths.to_vec::<i32>()?), (vec![7, 8, -1, 9, -1, -1], vec![2, 1]));
    assert_fails(pad_sequences_to(&sequences, 1, 0, &device), "sequence 0 has 2 elements, past 1");
    assert_fails(pad_sequences_to(&sequences, usize::MAX, 0, &device), "past the limit");
    Ok(())
}

#[test]
fn an_error_knows_its_line_and_its_layer() -> Result<()> {
    for device in both() {
        let x = Tensor::ones([2], &device)?;
        let model = Sequential::new().with(Tensor::relu).with(Linear::new(3, 1, &device)?);
        assert_fails(model.forward(&x), "; in layer 1 of a Sequential");
        let outside = Tensor::new([1], &device)?.add(1)?;
        for (line, result) in [
            (line!(), Tensor::from_slice(&[1], [2], &device)),
            (line!(), model.forward(&x)),
            (line!(), x.sum(1)),
            (line!(), x.take(0, &outside)),
        ] {
            let error = result.and_then(|y| y.to_vec::<f32>()).unwrap_err();
            let Error::Invalid { location: Some(location), .. } = error else { panic!("{error:?}") };
            assert_eq!((location.file(), location.line()), (file!(), line));
        }
    }
    Ok(())
}

#[test]
fn norms_rolls_and_repeats() -> Result<()> {
    for device in both() {
        let x = Tensor::new([[3, 4, 0], [1, 2, 2]], &device)?;
        assert_within(&x.norm(1)?, &Tensor::new([5.0, 3.0], &device)?, 1e-6, "norm");
        assert_eq!(x.roll(1, 7)?.to_vec::<i32>()?, [0, 3, 4, 2, 1, 2]);
        assert_eq!(x.roll(-1, -1)?.to_vec::<i32>()?, [4, 0, 3, 2, 2, 1]);
        assert_eq!(x.repeat_interleave(0, 2)?.to_vec::<i32>()?, [3, 4, 0, 3, 4, 0, 1, 2, 2, 1, 2, 2]);
        assert_eq!(x.repeat_interleave(1, 0)?.shape(), [2, 0]);
    }
    Ok(())
}

#[test]
fn adaptive_pooling_takes_pytorchs_windows() -> Result<()> {
    let x = Array::random(1, &[2, 6, 7]);
    for (device, size) in both().iter().flat_map(|x| [[1, 1], [3, 7], [4, 3], [8, 2]].map(|size| (x, size))) {
        let want = Array::from_fn(&[2, size[0], size[1]], |at| {
            let [down, across] = [1, 2].map(|axis| {
                let from = x.shape[axis];
                let to = size[axis - 1];
                at[axis] * from / to..((at[axis] + 1) * from).div_ceil(to)
            });
            let count = (down.len() * across.len()) as f64;
            down.flat_map(|i| across.clone().map(move |j| [at[0], i, j])).map(|at| x.at(&at) / count).sum()
        });
        want.assert_matches(&x.on(device).adaptive_avg_pool2d(size)?, 1e-6, format!("to {size:?}"));
    }
    Ok(())
}

#[test]
fn einsum_holds_no_more_than_a_good_order_needs() -> Result<()> {
    const SIDE: usize = 24;
    let [a, b, c] = [1, 2, 3].map(|seed| Array::random(seed, &[SIDE, SIDE]));
    let device = Device::cpu_with(&DeviceOptions::new());
    let product = Tensor::einsum("ij,kl,jk->il", &[a.on(&device), c.on(&device), b.on(&device)])?;
    a.matmul(&b).matmul(&c).assert_matches(&product, 1e-5, "einsum");
    assert!(device.counters().peak_bytes < (4 * SIDE.pow(3)) as u64, "{:?}", device.counters());
    Ok(())
}
