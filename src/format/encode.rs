//! From floats to a file's blocks.

use half::{bf16, f16};

use super::Format;
use super::runs::RUN;
use crate::{Error, Result};

impl Format {
    /// The blocks that come nearest to `weights`, as a file has them. It writes the floats, Q8_0, Q5_0 and Q4_K.
    pub fn encode(self, weights: &[f32]) -> Result<Vec<u8>> {
        let refuse = |cause: String| Err(Error::invalid("encode", cause));
        let block: fn(&[f32], &mut [u8]) = match self {
            Self::F32 => return Ok(bytemuck::cast_slice(weights).to_vec()),
            Self::BF16 => return Ok(weights.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect()),
            Self::F16 => |x, bytes| bytes.copy_from_slice(&f16::from_f32(x[0]).to_le_bytes()),
            Self::Q8_0 => q8_0,
            Self::Q5_0 => q5_0,
            Self::Q4_K => q4_k,
            _ => return refuse(format!("{self} can be read but not written; use q8_0 or q4_k")),
        };
        if !weights.len().is_multiple_of(self.block_len()) {
            return refuse(format!("{} weights are not whole blocks of {self}", weights.len()));
        }
        let fits = |x: &f32| x.abs() < 65520.0 || (self == Self::F16 && !x.is_finite());
        if let Some(weight) = weights.iter().find(|x| !fits(x)) {
            return refuse(format!("a weight is {weight}, past the range of {self}"));
        }
        let mut bytes = vec![0; self.bytes(weights.len())];
        let pairs = weights.chunks(self.block_len()).zip(bytes.chunks_mut(self.spec().bytes));
        pairs.for_each(|(weights, bytes)| block(weights, bytes));
        Ok(bytes)
    }
}

/// The nearest integer within the bounds. Adding and taking away 1.5 · 2²³ rounds, and vectorises everywhere.
#[inline(always)]
fn nearest(x: f32, [least, most]: [f32; 2]) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    x.max(least).min(most) + ROUNDER - ROUNDER
}

fn inverse(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0.0 } else { 1.0 / x }
}

/// Writes a number as f16, and gives what it has become.
fn put_half(x: f32, bytes: &mut [u8]) -> f32 {
    let half = f16::from_f32(x);
    bytes[..2].copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}

fn furthest(weights: &[f32]) -> f32 {
    weights.iter().fold(0.0, |far, &x| if x.abs() > far.abs() { x } else { far })
}

fn q8_0(weights: &[f32], bytes: &mut [u8]) {
    let per_step = inverse(put_half(furthest(weights).abs() / 127.0, bytes));
    bytes[2..].iter_mut().zip(weights).for_each(|(byte, x)| *byte = nearest(x * per_step, [-127.0, 127.0]) as i8 as u8);
}

fn q5_0(weights: &[f32], bytes: &mut [u8]) {
    let per_step = inverse(put_half(furthest(weights) / -16.0, bytes));
    for (at, x) in weights.iter().enumerate() {
        let level = nearest(x * per_step + 16.0, [0.0, 31.0]) as u8;
        bytes[2 + at / 8] |= level >> 4 << (at % 8);
        bytes[6 + at % 16] |= (level & 15) << (at / 16 * 4);
    }
}

fn q4_k(weights: &[f32], bytes: &mut [u8]) {
    let runs = weights.as_chunks::<RUN>().0;
    let lines: [[f32; 2]; 8] = std::array::from_fn(|run| best_line(&runs[run]));
    let largest = |part: usize| lines.iter().fold(0.0_f32, |most, line| most.max(line[part]));
    let coarse = [0, 1].map(|part| put_half(largest(part) / 63.0, &mut bytes[2 * part..]));
    for (run, weights) in runs.iter().enumerate() {
        let fine = [0, 1].map(|part| nearest(lines[run][part] * inverse(coarse[part]), [0.0, 63.0]));
        for (part, number) in fine.map(|number| number as u8).into_iter().enumerate() {
            if run < 4 {
                bytes[4 + 4 * part + run] |= number;
            } else {
                bytes[8 + run] |= (number & 15) << (4 * part);
                bytes[4 * part + run] |= number >> 4 << 6;
            }
        }
        let (per_step, offset) = (inverse(coarse[0] * fine[0]), coarse[1] * fine[1]);
        for (byte, x) in bytes[16 + run / 2 * RUN..].iter_mut().zip(weights) {
            *byte |= (nearest((x + offset) * per_step, [0.0, 15.0]) as u8) << (run % 2 * 4);
        }
    }
}

/// The scale and the offset that suit a run. Each of several grids over its range gives levels, to which a line is then
/// fitted by least squares. Large weights count for more, since a model's outputs depend on them most.
fn best_line(x: &[f32; RUN]) -> [f32; 2] {
    let (low, high) = x.iter().fold((0.0_f32, f32::MIN), |(low, high), &x| (low.min(x), high.max(x)));
    let typical = (sum(|at| x[at] * x[at]) / RUN as f32).sqrt();
    let weight = x.map(|x| typical + x.abs());
    let (total, sum_x) = (sum(|at| weight[at]), sum(|at| weight[at] * x[at]));
    let mut best = (f32::INFINITY, [(high - low) / 15.0, -low]);
    for grid in 0..=20 {
        let per_step = (14.0 + 0.1 * grid as f32) * inverse(high - low);
        let level = x.map(|x| nearest((x - low) * per_step, [0.0, 15.0]));
        let (sum_l, sum_ll) = (sum(|at| weight[at] * level[at]), sum(|at| weight[at] * level[at] * level[at]));
        let sum_lx = sum(|at| weight[at] * level[at] * x[at]);
        let offset = ((sum_l * sum_lx - sum_ll * sum_x) / (total * sum_ll - sum_l * sum_l)).max(0.0);
        let scale = (sum_lx + offset * sum_l) / sum_ll;
        let miss = sum(|at| weight[at] * (scale * level[at] - offset - x[at]).powi(2));
        // A run of equal weights gives NaN, and keeps the first line.
        if miss < best.0 {
            best = (miss, [scale, offset]);
        }
    }
    best.1
}

/// In lanes that vectorise.
#[inline(always)]
fn sum(term: impl Fn(usize) -> f32) -> f32 {
    let mut lanes = [0.0; 4];
    for quad in 0..RUN / 4 {
        (0..4).for_each(|lane| lanes[lane] += term(4 * quad + lane));
    }
    lanes.iter().sum()
}
