//! Normalisation layers. Each computes its statistics in f32, and returns its input's float type.

mod batch;

pub use batch::BatchNorm;

use super::{Layer, module};
use crate::error::ensure;
use crate::tensor::call::{named, op};
use crate::tensor::normalise::Rows;
use crate::{Device, Param, Result, Tensor};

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
            let bias = self.bias.as_ref().map(Param::value);
            Rows { rank: 1, centred: true, epsilon: self.epsilon }.normalise(x, &self.weight.value(), bias.as_ref())
        })
    }
}

/// Divides the last axis by its root mean square, then applies a learned scale.
#[derive(Debug)]
pub struct RmsNorm {
    is_zero_centred: bool,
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
        Ok(Self { weight, epsilon: f32::EPSILON.into(), is_zero_centred: false })
    }

    /// A norm that multiplies by one more than its weight, which starts as zeros, as Gemma 3's and Qwen3.5's do.
    pub fn zero_centred(self) -> Result<Self> {
        let weight = Param::new(&Tensor::zeros(self.weight.shape(), self.weight.device())?);
        Ok(Self { weight, is_zero_centred: true, ..self })
    }

    /// The scale that is applied: the weight, or one plus the weight if it is zero-centred.
    pub fn scale(&self) -> Result<Tensor> {
        if self.is_zero_centred { self.weight.value().add(1) } else { Ok(self.weight.value()) }
    }
}

impl Layer for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        op("RmsNorm", &[x], || {
            check_width(x, &self.weight)?;
            Rows { rank: 1, centred: false, epsilon: self.epsilon }.normalise(x, &self.scale()?, None)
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
            let group_size = check_channels(x, &self.weight)? / self.groups;
            let grouped = x.reshape([x.shape()[0], self.groups, group_size, x.shape()[2..].iter().product()])?;
            let by_group = |param: &Param| param.value().reshape([self.groups, group_size, 1]);
            let rows = Rows { rank: 2, centred: true, epsilon: self.epsilon };
            rows.normalise(&grouped, &by_group(&self.weight)?, Some(&by_group(&self.bias)?))?.reshape(x.shape())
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
epsilon_setters!(LayerNorm, RmsNorm, GroupNorm);

#[track_caller]
fn scale_and_shift(name: &'static str, len: usize, device: &Device) -> Result<[Param; 2]> {
    named(name, &[], || Ok([Param::new(&Tensor::ones([len], device)?), Param::new(&Tensor::zeros([len], device)?)]))
}

fn check_width(x: &Tensor, weight: &Param) -> Result<()> {
    let width: usize = weight.shape().iter().product();
    ensure!(x.shape().last() == Some(&width), "the last axis must have size {width}");
    Ok(())
}

fn check_channels(x: &Tensor, weight: &Param) -> Result<usize> {
    let channels = weight.shape().iter().product();
    ensure!(x.shape().get(1) == Some(&channels), "the input must be [batch, {channels}, …]");
    Ok(channels)
}
