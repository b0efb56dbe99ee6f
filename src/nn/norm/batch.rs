//! Batch normalisation, and its running statistics.

use super::{EPSILON, check_channels, scale_and_shift};
use crate::autograd::update_statistic;
use crate::error::ensure;
use crate::kernel::Reduction::Sum;
use crate::layout::Shape;
use crate::nn::{Layer, Mode, by_channel, module};
use crate::tensor::call::op;
use crate::tensor::fast::moments::{Moments, Running};
use crate::tensor::tape::{Context, Contributions, Reads, Rule, is_tracking, no_grad};
use crate::{DType, Device, Param, Result, Tensor};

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

    /// Sets the weight that each new batch has in the running statistics.
    #[must_use]
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Sets what is added under the square root.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    fn train(&self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        let buffers = [&self.running_mean, &self.running_var, &self.num_batches_tracked];
        let running = buffers.map(Param::value);
        let (moments, batch, [before, after]) = match Moments::measure(x, &running, self.epsilon, self.momentum)? {
            Some((moments, running)) => {
                let [mean, scale] = moments.mean_and_scale()?.map(|vector| by_channel(&vector, x.rank()));
                (Some(moments), Statistics { mean: mean?, scale: scale? }, running)
            }
            None => {
                let (batch, after) = no_grad(|| self.measure(x, &running))?;
                (None, batch, [running, after])
            }
        };
        let y = no_grad(|| batch.apply(x, weight, bias))?;
        let epsilon = self.epsilon;
        let rule = Rule::own(Reads::Inputs, move |context| {
            if is_tracking() {
                // The saved statistics are not on the tape, so a second derivative recomputes them.
                return gradients(context, &Statistics::of(&context.input(0)?, epsilon)?.0);
            }
            let fused = moments.as_ref().map(|moments| moments.gradients(context.dy, &context.input(1)?));
            match fused.transpose()?.flatten() {
                Some(all) => context.each(|index| Ok(all[index].clone())),
                None => gradients(context, &batch),
            }
        });
        let y = y.made_by(rule, &[x, weight, bias]);
        for ((buffer, before), after) in buffers.iter().zip(&before).zip(&after) {
            update_statistic(buffer, before, after, &y);
        }
        Ok(y)
    }

    /// The statistics of a batch, and the running ones after it.
    fn measure(&self, x: &Tensor, [mean, variance, batches]: &Running) -> Result<(Statistics, Running)> {
        let (batch, biased) = Statistics::of(x, self.epsilon)?;
        let count = x.count_along(&across_channels(x)) as f64;
        let blend = |running: &Tensor, seen: &Tensor| {
            running.mul(1.0 - self.momentum)?.add(seen.flatten(0)? * self.momentum)?.cast(running.dtype())
        };
        let after = [blend(mean, &batch.mean)?, blend(variance, &biased.mul(count / (count - 1.0))?)?, batches.add(1)?];
        Ok((batch, after))
    }
}

impl Layer for BatchNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        op("BatchNorm", &[x], || {
            let channels = check_channels(x, &self.weight)?;
            let x = x.as_float()?;
            let weight = self.weight.value();
            let bias = self.bias.value();
            if !self.mode.is_training() {
                let spread = |buffer: &Param| by_channel(&buffer.value().cast(DType::F32)?, x.rank());
                let scale = spread(&self.running_var)?.add(self.epsilon)?.rsqrt()?;
                return Statistics { mean: spread(&self.running_mean)?, scale }.apply(&x, &weight, &bias);
            }
            ensure!(x.len() > channels, "training needs more than one value for each channel");
            ensure!((0.0..=1.0).contains(&self.momentum), "momentum {} is not between 0 and 1", self.momentum);
            self.train(&x, &weight, &bias)
        })
    }
}

/// Each channel's mean, and the reciprocal of its standard deviation, in f32. They broadcast to the input.
struct Statistics {
    mean: Tensor,
    scale: Tensor,
}

impl Statistics {
    /// The statistics of a batch, and its biased variance.
    fn of(x: &Tensor, epsilon: f64) -> Result<(Self, Tensor)> {
        let axes = across_channels(x);
        let rough = x.cast(DType::F32)?.average(&axes)?;
        // A long sum's rounding shows in the gradients, so the pass for the variance also measures the mean's error.
        let centred = x.sub(&rough)?;
        let error = centred.average(&axes)?;
        let variance = centred.square()?.average(&axes)?.sub(error.square())?.maximum(0)?;
        Ok((Self { mean: rough.add(error)?, scale: variance.add(epsilon)?.rsqrt()? }, variance))
    }

    /// Each reader recomputes this, since a shared result would be stored in f32.
    fn normalise(&self, x: &Tensor) -> Result<Tensor> {
        x.sub(&self.mean)?.mul(&self.scale)
    }

    fn apply(&self, x: &Tensor, weight: &Tensor, bias: &Tensor) -> Result<Tensor> {
        self.normalise(x)?.mul(by_channel(weight, x.rank()))?.add(by_channel(bias, x.rank()))?.cast(x.dtype())
    }
}

fn across_channels(x: &Tensor) -> Shape {
    (0..x.rank()).filter(|&axis| axis != 1).collect()
}

fn gradients(context: &Context, batch: &Statistics) -> Result<Contributions> {
    let x = context.input(0)?;
    let weight = context.input(1)?;
    let dy = context.dy;
    let axes = across_channels(&x);
    let share = 1.0 / x.count_along(&across_channels(&x)) as f64;
    let d_bias = dy.cast(DType::F32)?.reduce(Sum, &axes)?;
    let d_weight = dy.mul(batch.normalise(&x))?.reduce(Sum, &axes)?;
    context.each(|index| match index {
        0 => {
            let explained = batch.normalise(&x)?.mul(&d_weight)?.add(&d_bias)?.mul(share)?;
            dy.sub(explained)?.mul(&batch.scale)?.mul(by_channel(&weight, x.rank()))
        }
        1 => d_weight.reshaped(weight.shape()),
        _ => d_bias.reshaped(context.shape(2)),
    })
}
