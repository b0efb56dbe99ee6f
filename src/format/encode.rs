//! Quantisation: from floats to a file's blocks.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use pulp::{Arch, Simd, WithSimd};

use super::Format;
use super::runs::RUN;
use crate::{Error, Result};

impl Format {
    pub(super) fn can_encode(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16 | Self::Q8_0 | Self::Q5_0 | Self::Q4_K)
    }

    /// Quantises `weights` into blocks, in their layout in a file. It can write the float formats, Q8_0, Q5_0 and Q4_K.
    pub fn encode(self, weights: &[f32]) -> Result<Vec<u8>> {
        let refuse = |cause: String| Err(Error::invalid("encode", cause));
        match self {
            Self::F32 => return Ok(bytemuck::cast_slice(weights).to_vec()),
            Self::BF16 => return Ok(weights.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect()),
            _ if self.can_encode() => {}
            _ => return refuse(format!("{self} can be read but not written; use q8_0 or q4_k")),
        }
        if !weights.len().is_multiple_of(self.block_len()) {
            return refuse(format!("{} weights are not whole blocks of {self}", weights.len()));
        }
        let fits = |x: &f32| x.abs() < 65520.0 || (self == Self::F16 && !x.is_finite());
        if let Some(weight) = weights.iter().find(|x| !fits(x)) {
            return refuse(format!("a weight is {weight}, past the range of {self}"));
        }
        if self == Self::F16 {
            let mut halves = vec![f16::ZERO; weights.len()];
            halves.convert_from_f32_slice(weights);
            return Ok(bytemuck::cast_slice(&halves).to_vec());
        }
        let mut bytes = vec![0; self.bytes(weights.len())];
        for (weights, bytes) in weights.chunks(self.block_len()).zip(bytes.chunks_mut(self.spec().bytes)) {
            match self {
                Self::Q8_0 => q8_0(weights, bytes),
                Self::Q5_0 => q5_0(weights, bytes),
                _ => q4_k(weights, bytes),
            }
        }
        Ok(bytes)
    }
}

/// The nearest integer within the bounds. Adding and taking away 1.5 · 2²³ rounds, and vectorises everywhere.
#[inline(always)]
fn nearest(x: f32, [least, most]: [f32; 2]) -> f32 {
    const ROUNDER: f32 = 12_582_912.0;
    let x = if x > least { x } else { least };
    (if x < most { x } else { most }) + ROUNDER - ROUNDER
}

fn inverse(x: f32) -> f32 {
    if x.abs() < f32::MIN_POSITIVE { 0.0 } else { 1.0 / x }
}

/// Writes a number as f16, and gives the rounded value.
fn put_half(x: f32, bytes: &mut [u8]) -> f32 {
    let half = f16::from_f32(x);
    bytes[..2].copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}

fn largest_by_magnitude(weights: &[f32]) -> f32 {
    weights.iter().fold(0.0, |far, &x| if x.abs() > far.abs() { x } else { far })
}

fn q8_0(weights: &[f32], bytes: &mut [u8]) {
    let per_step = inverse(put_half(largest_by_magnitude(weights).abs() / 127.0, bytes));
    for (byte, x) in bytes[2..].iter_mut().zip(weights) {
        *byte = nearest(x * per_step, [-127.0, 127.0]) as i8 as u8;
    }
}

fn q5_0(weights: &[f32], bytes: &mut [u8]) {
    let per_step = inverse(put_half(largest_by_magnitude(weights) / -16.0, bytes));
    for (at, x) in weights.iter().enumerate() {
        let level = nearest(x * per_step + 16.0, [0.0, 31.0]) as u8;
        bytes[2 + at / 8] |= level >> 4 << (at % 8);
        bytes[6 + at % 16] |= (level & 15) << (at / 16 * 4);
    }
}

fn q4_k(weights: &[f32], bytes: &mut [u8]) {
    let runs = weights.as_chunks::<RUN>().0;
    let [scales, offsets] = Arch::new().dispatch(BestLines(runs));
    let largest = |lanes: Lanes| lanes.into_iter().fold(0.0, f32::max);
    let coarse_scale = put_half(largest(scales) / 63.0, bytes);
    let coarse_offset = put_half(largest(offsets) / 63.0, &mut bytes[2..]);
    for (run, weights) in runs.iter().enumerate() {
        let fine_scale = nearest(scales[run] * inverse(coarse_scale), [0.0, 63.0]);
        let fine_offset = nearest(offsets[run] * inverse(coarse_offset), [0.0, 63.0]);
        for (part, number) in [fine_scale as u8, fine_offset as u8].into_iter().enumerate() {
            if run < 4 {
                bytes[4 + 4 * part + run] |= number;
            } else {
                bytes[8 + run] |= (number & 15) << (4 * part);
                bytes[4 * part + run] |= number >> 4 << 6;
            }
        }
        let per_step = inverse(coarse_scale * fine_scale);
        let offset = coarse_offset * fine_offset;
        for (byte, x) in bytes[16 + run / 2 * RUN..].iter_mut().zip(weights) {
            *byte |= (nearest((x + offset) * per_step, [0.0, 15.0]) as u8) << (run % 2 * 4);
        }
    }
}

/// Finds the scale and the offset that suit each of a block's runs. Each of several grids over a run's range gives levels,
/// to which a line is then fitted by least squares. Large weights count for more, since outputs depend on them most.
struct BestLines<'a>(&'a [[f32; RUN]]);

/// One number for each run, so that the runs are the lanes of a vector.
type Lanes = [f32; 8];

#[inline(always)]
fn each(value: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; 8];
    for (run, lane) in lanes.iter_mut().enumerate() {
        *lane = value(run);
    }
    lanes
}

impl WithSimd for BestLines<'_> {
    type Output = [Lanes; 2];

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> [Lanes; 2] {
        let x: [Lanes; RUN] = std::array::from_fn(|at| each(|run| self.0[run][at]));
        let low = each(|run| self.0[run].iter().fold(0.0, |low: f32, &x| low.min(x)));
        let range = each(|run| self.0[run].iter().fold(f32::MIN, |high, &x| high.max(x)) - low[run]);
        let typical = each(|run| (self.0[run].iter().map(|x| x * x).sum::<f32>() / RUN as f32).sqrt());
        let weight = x.map(|x| each(|run| typical[run] + x[run].abs()));
        let total = each(|run| (0..RUN).map(|at| weight[at][run]).sum());
        let sum_x = each(|run| (0..RUN).map(|at| weight[at][run] * x[at][run]).sum());
        let mut least_error = [f32::INFINITY; 8];
        let mut best_scales = each(|run| range[run] / 15.0);
        let mut best_offsets = each(|run| -low[run]);
        for grid in 0..=20 {
            let per_step = each(|run| (14.0 + 0.1 * grid as f32) * inverse(range[run]));
            let [mut sum_l, mut sum_ll, mut sum_lx] = [[0.0; 8]; 3];
            for (x, weight) in x.iter().zip(&weight) {
                for run in 0..8 {
                    let level = nearest((x[run] - low[run]) * per_step[run], [0.0, 15.0]);
                    sum_l[run] += weight[run] * level;
                    sum_ll[run] += weight[run] * level * level;
                    sum_lx[run] += weight[run] * level * x[run];
                }
            }
            for run in 0..8 {
                let l = sum_l[run];
                let ll = sum_ll[run];
                let lx = sum_lx[run];
                let offset = ((l * lx - ll * sum_x[run]) / (total[run] * ll - l * l)).max(0.0);
                let scale = (lx + offset * l) / ll;
                // The weighted squared error, less a constant term. A run of zeros gives NaN.
                let error =
                    scale * (scale * ll - 2.0 * (lx + offset * l)) + offset * (offset * total[run] + 2.0 * sum_x[run]);
                if error < least_error[run] && scale >= 0.0 {
                    least_error[run] = error;
                    best_scales[run] = scale;
                    best_offsets[run] = offset;
                }
            }
        }
        [best_scales, best_offsets]
    }
}
