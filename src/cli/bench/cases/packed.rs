//! A linear layer, or a stack of experts, whose weight is quantised.

use anyhow::{Result, ensure};

use super::{Setup, Work, compare, noise};
use crate::nn::{GroupedLinear, Layer, Linear};
use crate::{DType, Device, Format, Grouping, Tensor, no_grad};

/// A layer of random blocks.
pub fn layer(format: Format, [outputs, inputs]: [usize; 2], device: &Device) -> crate::Result<Linear> {
    let layer = Linear::from_weights(&Tensor::zeros([outputs, inputs], device)?, None)?;
    layer.weight.set_blocks(format, &random_blocks(format, outputs * inputs)?)?;
    Ok(layer)
}

/// The same for a stack of experts.
pub fn experts(format: Format, shape: [usize; 3], device: &Device) -> crate::Result<GroupedLinear> {
    let layer = GroupedLinear::unloaded(shape, DType::F32, device)?;
    layer.weight.set_blocks(format, &random_blocks(format, shape.iter().product())?)?;
    Ok(layer)
}

/// For `len` weights, which are below 4.
pub fn random_blocks(format: Format, len: usize) -> crate::Result<Vec<u8>> {
    /// This many blocks are drawn, and then repeated. It is prime, so that rows differ.
    const DISTINCT_BLOCKS: usize = 509;
    let block_bytes = format.bytes(format.block_len());
    let mut blocks = Vec::new();
    let mut state = 1_u32;
    while blocks.len() < DISTINCT_BLOCKS * block_bytes {
        let byte = |_| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 24) as u8
        };
        let block: Vec<u8> = (0..block_bytes).map(byte).collect();
        let weights = format.decode(&block)?;
        if weights.iter().all(|x| x.abs() < 4.0) && weights.iter().any(|x| x.abs() > 0.1) {
            blocks.extend(block);
        }
    }
    Ok(blocks.into_iter().cycle().take(format.bytes(len)).collect())
}

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    Forward,
    /// The gradient of the layer's input.
    Backward,
}

type Forward = Box<dyn Fn(&Tensor) -> crate::Result<Tensor>>;

/// With a number of `experts`, the rows go to each in turn, and the last row to the last.
pub fn linear(
    format: Format,
    sizes: [usize; 3],
    experts: Option<usize>,
    dtype: DType,
    direction: Direction,
    device: &Device,
) -> Result<Setup> {
    let [rows, inputs, outputs] = sizes;
    ensure!(format.suits(inputs), "{format} cannot hold rows of {inputs}");
    let (forward, last_matrix): (Forward, _) = match experts {
        None => {
            let layer = layer(format, [outputs, inputs], device)?;
            let matrix = layer.weight.value();
            (Box::new(move |x| layer.forward(x)), matrix)
        }
        Some(count) => {
            let layer = self::experts(format, [count, outputs, inputs], device)?;
            let matrix = layer.weight.rows(count - 1..count)?.squeeze(0)?;
            let indices = Tensor::new(Vec::from_iter((0..rows).rev().map(|row| count - 1 - row % count)), device)?;
            (Box::new(move |x| layer.forward(x, &Grouping::new(&indices, count)?)), matrix)
        }
    };
    let (terms, last_weights) = match direction {
        Direction::Forward => (inputs, last_matrix.select(0, -1)?),
        Direction::Backward => (outputs, last_matrix.select(1, -1)?),
    };
    let given = Tensor::from_slice(&noise(1, &[rows, terms])?, [rows, terms], device)?.cast(dtype)?;
    let last = given.select(0, -1)?.to_vec::<f32>()?;
    let expected =
        last.iter().zip(last_weights.to_vec::<f32>()?).map(|(&x, weight)| f64::from(x) * f64::from(weight)).sum();
    let tolerance = (terms as f64).sqrt() * if dtype == DType::F16 { 1e-2 } else { 1e-4 };
    let check = move |result: &[f32]| compare(result.last().copied(), &[expected], tolerance);
    let work = Work::Flops(2.0 * rows as f64 * inputs as f64 * outputs as f64);
    let record = move || match direction {
        Direction::Forward => forward(&given),
        Direction::Backward => {
            // Nothing reads the forward pass, so it never runs.
            let x = Tensor::zeros([rows, inputs], given.device())?.cast(dtype)?.with_grad()?;
            let y = forward(&x)?;
            Ok(no_grad(|| y.vjp(&given, &[&x]))?.remove(0))
        }
    };
    Ok(Setup { record: Box::new(record), check: Box::new(check), work: Some(work) })
}
