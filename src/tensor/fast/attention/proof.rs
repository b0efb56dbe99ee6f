//! The known-answer test that flash attention must pass before it is trusted on tensor cores.

use super::FlashAttention;
use super::blocks::Blocks;
use super::problem::{Problem, Sizes};
use crate::{AttentionOptions, DType, Device, Result, Tensor};

/// A multiple of no tile's size, and long enough for several blocks of keys.
const TIME: usize = 72;

/// Compares the result and the gradients with the composed form on the CPU, for heads of the widths in `sizes`.
pub fn gives_known_answer(sizes: Sizes, device: &Device) -> Result<bool> {
    let cpu = Device::cpu();
    let noise =
        |key: u64, width| Tensor::hashed_indices(&[1, 1, TIME, width], key << 32, &cpu)?.div(f64::from(i32::MAX));
    // Later keys have larger norms, so that the online softmax has to rescale its sums.
    let keys = noise(1, sizes.width)?.mul(Tensor::iota(&[TIME, 1], &cpu)?.square()?.div(256))?;
    let given = [noise(2, sizes.width)?, keys, noise(3, sizes.out)?, noise(4, sizes.out)?];
    let on = |device: &Device| -> Result<_> {
        let [queries, keys, values, dy] = given.each_ref().map(|x| x.cast(DType::F16)?.to_device(device));
        let (problem, _) = Problem::new([&queries?, &keys?, &values?], &AttentionOptions::new().causal(true))?;
        Ok((problem, dy?))
    };

    let wants_bias = false;
    let (problem, dy) = on(&cpu)?;
    let blocks = Blocks::new(&problem)?;
    let attended = blocks.forward()?;
    let mut known = blocks.backward(&attended, &dy, wants_bias)?;
    known.push(attended.result);

    let (problem, dy) = on(device)?;
    let Some((flash, attended)) = FlashAttention::forward(&problem)? else { return Ok(false) };
    let Some(mut found) = flash.backward(&attended.result, &dy, wants_bias)? else { return Ok(false) };
    found.push(attended.result);
    for (found, known) in found.iter().zip(&known) {
        let found = found.to_vec::<f32>()?;
        let known = known.to_vec::<f32>()?;
        let tolerance = 0.02 * known.iter().fold(0.0, |largest, x| x.abs().max(largest));
        if !found.iter().zip(&known).all(|(found, known)| (found - known).abs() <= tolerance) {
            return Ok(false);
        }
    }
    Ok(true)
}
