//! Quantising weights for a file, so that what fine-tuning has changed in them is kept.

use crate::cpu::threads;
use crate::kernel::math::mix;
use crate::tensor::packed::encode;
use crate::{Error, Format, Result};

/// The weights that share a thread and a seed.
const PART_LEN: usize = 1 << 14;

/// How [`quantize`] chooses levels. The same weights always get the same ones.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Rounding<'a> {
    /// To the nearest, on new scales.
    Nearest,
    /// The same, but for weights that gather at the levels. Those were quantised before they were changed, and are rounded
    /// stochastically.
    Automatic,
    /// Stochastically, on new scales: each weight is right on average.
    Stochastic,
    /// Stochastically, on the scales of these blocks, which held the weights before they were changed.
    OnScalesOf(&'a [u8]),
}

/// `weights` in `format`, as a GGUF file holds them. Only [`Rounding::OnScalesOf`] can write the formats that
/// [`Format::encode`] cannot, and they must [have scalar levels](Format::has_scalar_levels).
pub fn quantize(format: Format, weights: &[f32], rounding: Rounding) -> Result<Vec<u8>> {
    let mut blocks = match rounding {
        Rounding::OnScalesOf(blocks) => blocks.to_vec(),
        Rounding::Stochastic if format == Format::BF16 => return Ok(stochastic_bf16(weights)),
        Rounding::Automatic if format == Format::BF16 && were_bf16(weights) => return Ok(stochastic_bf16(weights)),
        Rounding::Nearest | Rounding::Automatic | Rounding::Stochastic => encode(format, weights)?,
    };
    let is_final = match rounding {
        Rounding::OnScalesOf(_) => false,
        _ if !format.is_quantized() => true,
        Rounding::Nearest => true,
        Rounding::Automatic => !were_quantized(format, &blocks, weights)?,
        Rounding::Stochastic => false,
    };
    if is_final {
        return Ok(blocks);
    }
    let fits = weights.len().is_multiple_of(format.block_len()) && blocks.len() == format.bytes(weights.len());
    if !fits || !format.has_scalar_levels() {
        let cause = format!("{} weights cannot be rounded onto {} bytes of {format}", weights.len(), blocks.len());
        return Err(Error::invalid("quantize", cause));
    }
    let parts = blocks.chunks_mut(format.bytes(PART_LEN)).zip(weights.chunks(PART_LEN));
    let round = |(blocks, weights): (&mut [u8], &[f32])| {
        let mut draw = draws_for(blocks);
        let uniform = || (draw() as f32 + 0.5) / 65536.0;
        match rounding {
            Rounding::OnScalesOf(_) => format.round_change(blocks, weights, uniform),
            _ => format.round_stochastically(blocks, weights, uniform),
        }
    };
    threads::map(parts.collect(), round).into_iter().collect::<Result<()>>()?;
    Ok(blocks)
}

fn were_quantized(format: Format, blocks: &[u8], weights: &[f32]) -> Result<bool> {
    let sample = &weights[..weights.len().min(4 * PART_LEN)];
    // Any weights gather a little, since the scales are chosen to suit them: Q4_K's most of all.
    let usual = if format == Format::Q4_K { 0.25 } else { 0.08 };
    let by_chance = 3.0 / (sample.len() as f32).sqrt();
    Ok(format.alignment(&blocks[..format.bytes(sample.len())], sample)? > usual + by_chance)
}

/// Of any other weights, half are within a quarter of a step from a level.
fn were_bf16(weights: &[f32]) -> bool {
    let sample = &weights[..weights.len().min(4 * PART_LEN)];
    let near = sample.iter().filter(|weight| (weight.to_bits() as i16).unsigned_abs() < 1 << 14).count();
    near as f32 / sample.len() as f32 > 0.52 + 2.0 / (sample.len() as f32).sqrt()
}

fn stochastic_bf16(weights: &[f32]) -> Vec<u8> {
    let mut draw = draws_for(bytemuck::cast_slice(weights));
    let round = |weight: &f32| (weight.to_bits().saturating_add(draw().into()) >> 16) as u16;
    weights.iter().map(round).flat_map(u16::to_le_bytes).collect()
}

/// Random numbers whose seed is a checksum, so that a model that is fine-tuned again gets others.
fn draws_for(bytes: &[u8]) -> impl FnMut() -> u16 + use<> {
    let mut checksum = flate2::Crc::new();
    checksum.update(bytes);
    let mut counter = u64::from(checksum.sum()) << 32;
    move || {
        counter += 1;
        mix(counter) as u16
    }
}
