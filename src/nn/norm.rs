//! Normalisation layers. Each works out its statistics in f32, and answers in its input's float type.

use super::{Layer, Mode, by_channel, module};
use crate::error::ensure;
use crate::tensor::call::{named, op};
use crate::tensor::normalise::Statistics;
use crate::tensor::random::is_replaying;
use crate::{DType, Device, KeepDims, Param, Result, Tensor};

const EPSILON: f64 = 1e-5;

/// Gives the last axis mean 0 and variance 1, then a learned scale and shift.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::{Layer, LayerNorm}};
/// # let device = Device::cpu();
/// let norm = LayerNorm::new(8, &device)?.epsilon(1e-6);
/// assert_eq!(norm.forward(&Tensor::randn([2, 8], &device)?)?.shape(), [2, 8]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct LayerNorm {
    /// The scale, `[width]`.
    pub weight: Param,
    /// The shift, `[width]`.
    pub bias: Option<Param>,
    epsilon: f64,
}
module!(LayerNorm { weight, bias, .. });

impl LayerNorm {
    /// A layer for a last axis of size `width`, with an epsilon of 1e-5.
    #[track_caller]
    pub fn new(width: usize, device: &Device) -> Result<Self> {
        let [weight, bias] = scale_and_shift("LayerNorm::new", width, device)?;
        Ok(Self { weight, bias: Some(bias), epsilon: EPSILON })
    }

    /// Removes the shift.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

impl Layer for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        op("LayerNorm", &[x], || {
            check_width(x, &self.weight)?;
            let weight = self.weight.value();
            x.layer_norm(&weight, &self.bias.as_ref().map_or_else(|| weight.zeros_like(), Param::value), self.epsilon)
        })
    }
}

/// Divides the last axis by its root mean square, then applies a learned scale.
#[derive(Debug)]
pub struct RmsNorm {
    /// The scale, `[width]`.
    pub weight: Param,
    epsilon: f64,
}
module!(RmsNorm { weight, .. });

impl RmsNorm {
    /// A layer for a last axis of size `width`, with f32's machine epsilon.
    #[track_caller]
    pub fn new(width: usize, device: &Device) -> Result<Self> {
        let [weight, _] = scale_and_shift("RmsNorm::new", width, device)?;
        Ok(Self { weight, epsilon: f32::EPSILON.into() })
    }
}

impl Layer for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        op("RmsNorm", &[x], || {
            check_width(x, &self.weight)?;
            let wide = x.cast(DType::F32)?;
            let scale = wide.square()?.mean(KeepDims(-1))?.add(self.epsilon)?.rsqrt()?;
            wide.mul(scale)?.mul(self.weight.value())?.cast(x.dtype().or_float())
        })
    }
}

/// Normalises each channel of `[batch, channels, …]`: PyTorch's `BatchNorm1d`, `2d` and `3d`.
///
/// Training uses the batch's statistics and updates the running ones. Evaluation uses the running ones.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::{BatchNorm, Layer}};
/// # let device = Device::cpu();
/// let norm = BatchNorm::new(1, &device)?.momentum(0.5);
/// assert_eq!(norm.forward(&Tensor::new([[1.0], [3.0]], &device)?)?.round()?.to_vec::<f32>()?, [-1.0, 1.0]);
/// assert_eq!(norm.running_mean.value().item::<f32>()?, 1.0);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct BatchNorm {
    /// The scale, `[channels]`.
    pub weight: Param,
    /// The shift, `[channels]`.
    pub bias: Param,
    /// A buffer, `[channels]`.
    pub running_mean: Param,
    /// A buffer, `[channels]`.
    pub running_var: Param,
    num_batches_tracked: Param,
    epsilon: f64,
    momentum: f64,
    mode: Mode,
}
module!(BatchNorm { weight, bias, running_mean, running_var, num_batches_tracked, mode, .. });

impl BatchNorm {
    /// A layer with an epsilon of 1e-5 and a momentum of 0.1.
    #[track_caller]
    pub fn new(channels: usize, device: &Device) -> Result<Self> {
        let [weight, bias] = scale_and_shift("BatchNorm::new", channels, device)?;
        Ok(Self {
            running_mean: Param::buffer(&bias.value()),
            running_var: Param::buffer(&weight.value()),
            num_batches_tracked: Param::buffer(&Tensor::full([], 0, device)?),
            weight,
            bias,
            epsilon: EPSILON,
            momentum: 0.1,
            mode: Mode::default(),
        })
    }

    /// Sets the share that each batch has in the running statistics.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Takes in the statistics of `count` values for each channel.
    fn track(&self, Statistics { mean, variance }: Statistics, count: f64) -> Result<()> {
        for (running, seen) in [(&self.running_mean, mean), (&self.running_var, variance.mul(count / (count - 1.0))?)] {
            running.update(&running.value().mul(1.0 - self.momentum)?.add(seen.flatten(0)? * self.momentum)?);
        }
        self.num_batches_tracked.update(&self.num_batches_tracked.value().add(1)?);
        Ok(())
    }
}

impl Layer for BatchNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        op("BatchNorm", &[x], || {
            let channels = check_channels(x, &self.weight)?;
            if !self.mode.is_training() {
                let scale = self.running_var.value().add(self.epsilon)?.rsqrt()?;
                let centred = x.sub(by_channel(&self.running_mean.value(), x.rank()))?;
                return rescale(&centred.mul(by_channel(&scale, x.rank()))?, &self.weight, &self.bias, x.dtype());
            }
            ensure!(x.len() > channels, "training needs more than one value for each channel");
            ensure!((0.0..=1.0).contains(&self.momentum), "momentum {} is not between 0 and 1", self.momentum);
            let axes: Vec<usize> = (0..x.rank()).filter(|&axis| axis != 1).collect();
            let (normalised, statistics) = x.normalised(&axes, self.epsilon)?;
            let y = rescale(&normalised, &self.weight, &self.bias, x.dtype())?;
            if !is_replaying() {
                self.track(statistics, x.count_along(&axes) as f64)?;
            }
            Ok(y)
        })
    }
}

/// Normalises each group of channels in each example of `[batch, channels, …]`.
#[derive(Debug)]
pub struct GroupNorm {
    /// The scale, `[channels]`.
    pub weight: Param,
    /// The shift, `[channels]`.
    pub bias: Param,
    groups: usize,
    epsilon: f64,
}
module!(GroupNorm { weight, bias, .. });

impl GroupNorm {
    /// A layer with an epsilon of 1e-5.
    #[track_caller]
    pub fn new(groups: usize, channels: usize, device: &Device) -> Result<Self> {
        named("GroupNorm::new", &[], || {
            ensure!(groups > 0 && channels.is_multiple_of(groups), "{channels} channels do not make {groups} groups");
            let [weight, bias] = scale_and_shift("GroupNorm::new", channels, device)?;
            Ok(Self { weight, bias, groups, epsilon: EPSILON })
        })
    }
}

impl Layer for GroupNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        op("GroupNorm", &[x], || {
            check_channels(x, &self.weight)?;
            let grouped =
                x.reshape([x.shape()[0], self.groups, x.shape()[1..].iter().product::<usize>() / self.groups])?;
            rescale(&grouped.normalised(&[2], self.epsilon)?.0.reshape(x.shape())?, &self.weight, &self.bias, x.dtype())
        })
    }
}

macro_rules! epsilon_setters {
    ($($layer:ty),+) => {$(
        impl $layer {
            /// Sets what is added under the square root.
            #[must_use]
            pub fn epsilon(self, epsilon: f64) -> Self {
                Self { epsilon, ..self }
            }
        }
    )+};
}
epsilon_setters!(LayerNorm, RmsNorm, BatchNorm, GroupNorm);

#[track_caller]
fn scale_and_shift(name: &'static str, len: usize, device: &Device) -> Result<[Param; 2]> {
    named(name, &[], || Ok([Param::new(&Tensor::ones([len], device)?), Param::new(&Tensor::zeros([len], device)?)]))
}

fn check_width(x: &Tensor, weight: &Param) -> Result<()> {
    let width = weight.value().len();
    ensure!(x.shape().last() == Some(&width), "the last axis must have size {width}");
    Ok(())
}

fn check_channels(x: &Tensor, weight: &Param) -> Result<usize> {
    let channels = weight.value().len();
    ensure!(x.shape().get(1) == Some(&channels), "the input must be [batch, {channels}, …]");
    Ok(channels)
}

fn rescale(x: &Tensor, weight: &Param, bias: &Param, dtype: DType) -> Result<Tensor> {
    x.mul(by_channel(&weight.value(), x.rank()))?.add(by_channel(&bias.value(), x.rank()))?.cast(dtype.or_float())
}
