//! Quantising changed weights, in every format whose scales can be kept.

use tilegrad::io::{Rounding, quantize};
use tilegrad::nn::Weights;
use tilegrad::{Device, Format, Result, Tensor, f16};

use crate::outcomes::assert_fails;

const LEN: usize = 1 << 17;

fn normal(seed: u64) -> Result<Vec<f32>> {
    let device = Device::cpu();
    device.set_seed(seed);
    Tensor::randn([LEN], &device)?.to_vec()
}

/// The recorded blocks, over and over.
fn blocks(format: Format) -> Result<Vec<u8>> {
    let file = Weights::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/files/formats.gguf"))?;
    let mut blocks = file.blocks(&format.to_string(), 0..2)?;
    if format == Format::Q2_K {
        blocks.chunks_mut(format.bytes(256)).for_each(centre_q2_k);
    }
    Ok(blocks.into_iter().cycle().take(format.bytes(LEN)).collect())
}

/// Puts a block's levels on both sides of zero, as a model's are. The recorded bytes are random, and no stretch of four
/// levels on one side reaches the other.
fn centre_q2_k(block: &mut [u8]) {
    for scale_and_offset in &mut block[..16] {
        *scale_and_offset = (*scale_and_offset & 15) * 0x11;
    }
    let scale = f16::from_le_bytes([block[80], block[81]]);
    block[82..].copy_from_slice(&f16::from_f32(1.5 * scale.to_f32()).to_le_bytes());
}

/// Noise of `steps` times each 16 weights' range over the format's number of levels, about.
fn change_of(format: Format, base: &[f32], steps: f32) -> Result<Vec<f32>> {
    let levels = 2_f32.powi(format.bits_per_weight() as i32);
    let range =
        |part: &[f32]| part.iter().fold(f32::MIN, |a, &b| a.max(b)) - part.iter().fold(f32::MAX, |a, &b| a.min(b));
    let sizes = base.chunks(16).flat_map(|part| [steps * range(part) / levels; 16]);
    Ok(sizes.zip(normal(1)?).map(|(size, noise)| size * noise).collect())
}

fn sum(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

/// How much of `change` is in what `base` became, by least squares.
fn kept(base: &[f32], change: &[f32], result: &[f32]) -> f64 {
    let along: f64 = (0..LEN).map(|at| f64::from(change[at]) * f64::from(result[at] - base[at])).sum();
    along / change.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>()
}

#[test]
fn a_change_of_any_size_is_kept_on_average() -> Result<()> {
    for format in Format::all().filter(|format| format.has_scalar_levels()) {
        let blocks = blocks(format)?;
        let base = format.decode(&blocks)?;
        let round = |weights: &[f32]| quantize(format, weights, Rounding::OnScalesOf(&blocks));
        let moved = format.decode(&round(&base)?)?.iter().zip(&base).filter(|(new, old)| new != old).count();
        // Q8_0's level -128 is not written, and f32 cannot place a weight whose offset dwarfs its scale.
        assert!(moved <= if format == Format::Q8_0 { LEN / 4 } else { LEN / 1000 }, "{format}: {moved}");
        for steps in [0.1, 1.0, 10.0] {
            let change = change_of(format, &base, steps)?;
            let changed = round(&sum(&base, &change))?;
            let share = kept(&base, &change, &format.decode(&changed)?);
            assert!((0.9..1.1).contains(&share), "{format}, {steps} steps: {share}");
            assert!(changed == round(&sum(&base, &change))?);
        }
    }
    Ok(())
}

#[test]
fn new_scales_keep_the_change_of_weights_that_were_quantised_and_round_others_to_nearest() -> Result<()> {
    let weights = normal(0)?;
    for format in [Format::Q8_0, Format::Q5_0, Format::Q4_K] {
        assert!(quantize(format, &weights, Rounding::Automatic)? == format.encode(&weights)?, "{format}");
        let base = format.decode(&format.encode(&weights)?)?;
        let change = change_of(format, &base, 0.1)?;
        let changed = sum(&base, &change);
        assert!(kept(&base, &change, &format.decode(&format.encode(&changed)?)?) < 0.5, "{format}");
        for rounding in [Rounding::Automatic, Rounding::Stochastic] {
            let share = kept(&base, &change, &format.decode(&quantize(format, &changed, rounding)?)?);
            assert!((0.9..1.1).contains(&share), "{format}, {rounding:?}: {share}");
        }
    }
    let base = Format::BF16.decode(&Format::BF16.encode(&weights)?)?;
    let change = Vec::from_iter(base.iter().zip(normal(1)?).map(|(weight, noise)| 5e-4 * weight * noise));
    let rounded = Format::BF16.decode(&quantize(Format::BF16, &sum(&base, &change), Rounding::Stochastic)?)?;
    assert!((0.9..1.1).contains(&kept(&base, &change, &rounded)));
    assert_fails(quantize(Format::Q4_K, &weights, Rounding::OnScalesOf(&[0; 144])), "cannot be rounded onto 144 bytes");
    Ok(())
}
