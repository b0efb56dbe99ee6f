//! The known answer that attention must give before it is trusted on tensor cores.

use super::Fused;
use super::blocks::Blocks;
use super::problem::{Problem, Sizes};
use crate::{AttentionOptions, DType, Device, Result, Tensor};

/// Ragged for every tile, and long enough for a walk of several steps.
const TIME: usize = 72;

/// Compares the result and the gradients with the composed form on the CPU, for heads of the widths in `sizes`.
pub fn gives_known_answer(sizes: Sizes, device: &Device) -> Result<bool> {
    let cpu = Device::cpu();
    let noise =
        |key: u64, width| Tensor::hashed_places(&[1, 1, TIME, width], key << 32, &cpu)?.div(f64::from(i32::MAX));
    // Later keys are longer, so that the sums have to be rescaled on the way.
    let keys = noise(1, sizes.width)?.mul(Tensor::iota(&[TIME, 1], &cpu)?.square()?.div(256))?;
    let given = [noise(2, sizes.width)?, keys, noise(3, sizes.out)?, noise(4, sizes.out)?];
    let on = |device: &Device| -> Result<_> {
        let [queries, keys, values, dy] = given.each_ref().map(|x| x.cast(DType::F16)?.to_device(device));
        Ok((Problem::new([&queries?, &keys?, &values?], &AttentionOptions::new().causal(true))?.0, dy?))
    };

    let (problem, dy) = on(&cpu)?;
    let blocks = Blocks::new(&problem)?;
    let attended = blocks.forward()?;
    let mut known = blocks.backward(&attended, &dy, false)?;
    known.push(attended.result);

    let (problem, dy) = on(device)?;
    let Some((fused, attended)) = Fused::forward(&problem)? else { return Ok(false) };
    let Some(mut found) = fused.backward(&attended.result, &dy, false)? else { return Ok(false) };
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
