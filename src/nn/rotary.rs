//! RoPE, the rotary position embedding.

use std::f64::consts::TAU;

use crate::error::ensure;
use crate::tensor::call::{named, op};
use crate::{Device, Result, Tensor};

/// RoPE, the rotary position embedding, as in the Llama family: features `i` and `i + width / 2` of a head are rotated
/// as a pair, by an angle in proportion to the token's position.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::Rotary};
/// # let device = Device::cpu();
/// let rotary = Rotary::new(&Rotary::frequencies(8, 10_000.0), &device)?;
/// // Made once for each pass, and shared by the layers.
/// let rotation = rotary.at(0, 5)?;
/// let queries = rotation.apply(&Tensor::randn([1, 2, 5, 8], &device)?)?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotary {
    /// `[2, width / 2]`. The first half's are negated, which gives the sines their signs.
    frequencies: Tensor,
}

/// The cosines and sines of a run of positions, from [`Rotary::at`].
#[derive(Clone, Debug)]
pub struct Rotation {
    /// Each table is `[time, 2, width / 2]`.
    cos: Tensor,
    sin: Tensor,
    neg_sin: Tensor,
}

impl Rotary {
    /// `frequencies` are in radians for each position, one for each pair of features.
    #[track_caller]
    pub fn new(frequencies: &[f64], device: &Device) -> Result<Self> {
        named("Rotary::new", &[], || {
            let usable = !frequencies.is_empty() && frequencies.iter().all(|x| x.is_finite());
            ensure!(usable, "there must be one or more frequencies, all finite");
            let signed = [-1.0, 1.0].map(|sign| frequencies.iter().map(|x| sign * x).collect::<Vec<f64>>());
            Ok(Self { frequencies: Tensor::new(signed, device)? })
        })
    }

    /// The usual frequencies for heads of `width`: from 1 down towards `1 / theta`.
    pub fn frequencies(width: usize, theta: f64) -> Vec<f64> {
        (0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64)).collect()
    }

    /// Llama 3's scaling of a frequency. One that makes fewer than `low` cycles in the original `context` is divided by
    /// `factor`, one that makes more than `high` is kept, and those between are blended.
    pub fn llama3_scaled(frequency: f64, factor: f64, [low, high]: [f64; 2], context: usize) -> f64 {
        let cycles = frequency * context as f64 / TAU;
        let kept = ((cycles - low) / (high - low)).clamp(0.0, 1.0);
        frequency * (kept + (1.0 - kept) / factor)
    }

    /// The rotation of `time` tokens, the first of which is at position `start`. Every `start` has the same plan.
    #[track_caller]
    pub fn at(&self, start: usize, time: usize) -> Result<Rotation> {
        named("Rotary::at", &[], || {
            self.at_positions(&Tensor::arange(start, start.saturating_add(time), 1, self.frequencies.device())?)
        })
    }

    /// The rotation of tokens that each have their own position, `[time]`, such as the [depths](crate::TokenTree::depths) of a
    /// packed row.
    #[track_caller]
    pub fn at_positions(&self, positions: &Tensor) -> Result<Rotation> {
        named("Rotary::at_positions", &[positions], || {
            let [time] = positions.dims()?;
            let angles = positions.reshape([time, 1, 1])?.mul(&self.frequencies)?;
            let cos = angles.cos()?;
            let sin = angles.sin()?;
            Ok(Rotation { cos, neg_sin: sin.neg()?, sin })
        })
    }
}

impl Rotation {
    /// Applies RoPE to queries or keys, `[…, time, width]`.
    #[track_caller]
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        op("Rotation::apply", &[x], || {
            let [time, _, pairs] = self.cos.dims()?;
            ensure!(x.shape().ends_with(&[time, 2 * pairs]), "the last two axes must be [{time}, {}]", 2 * pairs);
            x.cast(x.dtype().or_float())?.rotated_in_pairs([&self.cos, &self.sin, &self.neg_sin])
        })
    }
}
