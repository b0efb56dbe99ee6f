//! Dynamic loss scaling, for training in f16.

use super::Optimizer;
use crate::autograd::ByLeaf;
use crate::error::ensure;
use crate::nn::module;
use crate::tensor::call::named;
use crate::{Device, Gradients, Param, Result, Tensor};

const INITIAL_SCALE: f64 = 65536.0;
// Both limits are far inside f32's range, so that the scale can always recover.
const MIN_SCALE: f64 = 1.0 / INITIAL_SCALE;
const MAX_SCALE: f64 = INITIAL_SCALE * INITIAL_SCALE;

/// Scales a loss up so that small f16 gradients do not round to zero.
///
/// A step whose gradients overflow is skipped: it changes no weight, moment or running statistic, and halves the scale.
/// A run of good steps doubles it. The device decides all this, so nothing is read back. To save the state, treat it as
/// a [`Module`](crate::nn::Module).
///
/// ```
/// # use tilegrad::{DType, Device, Tensor, nn::{Layer, Linear, Module}, optim::{Adam, LossScaler}};
/// # let device = Device::cpu();
/// # let (x, y) = (Tensor::randn([8, 4], &device)?, Tensor::randn([8, 1], &device)?);
/// let model = Linear::new(4, 1, &device)?;
/// let mut adam = Adam::new(model.parameters(), 1e-3);
/// let scaler = LossScaler::new(&device)?;
/// let loss = model.forward(&x.cast(DType::F16)?)?.mse_loss(&y)?;
/// scaler.step(&mut adam, scaler.backward(&loss)?)?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct LossScaler {
    scale: Param,
    good_steps: Param,
    growth_interval: i32,
    /// If it is [halting](Self::halting), the steps from the overflow on.
    skipped: Option<Param>,
}
module!(LossScaler { scale, good_steps, .. });

impl LossScaler {
    /// A scale of 65,536 that doubles after 2,000 good steps.
    pub fn new(device: &Device) -> Result<Self> {
        let scale = Tensor::full([], INITIAL_SCALE as f32, device)?;
        let good_steps = Tensor::full([], 0, device)?;
        Ok(Self {
            scale: Param::buffer(&scale),
            good_steps: Param::buffer(&good_steps),
            growth_interval: 2000,
            skipped: None,
        })
    }

    /// Sets how many good steps in a row double the scale.
    #[must_use]
    pub fn growth_interval(self, steps: usize) -> Self {
        Self { growth_interval: steps.try_into().unwrap_or(i32::MAX), ..self }
    }

    /// Has it skip every step from an overflow on, and keep its scale, until it is [restarted](Self::restart). A loop that
    /// asks for the [`skipped_steps`](Self::skipped_steps) now and then can go back and redo them, as the trainer does.
    pub fn halting(self) -> Result<Self> {
        let skipped = Param::buffer(&Tensor::full([], 0, self.scale.device())?);
        Ok(Self { skipped: Some(skipped), ..self })
    }

    /// How many steps a [halting](Self::halting) scaler has skipped. This waits for the device.
    pub fn skipped_steps(&self) -> Result<usize> {
        self.skipped.as_ref().map_or(Ok(0), |skipped| Ok(skipped.value().item::<i32>()? as usize))
    }

    /// Sets the scale, and lets a [halting](Self::halting) scaler take steps again.
    pub fn restart(&self, scale: f32) -> Result<()> {
        let device = self.scale.device();
        self.scale.set(&Tensor::new(scale, device)?)?;
        self.skipped.as_ref().map_or(Ok(()), |skipped| skipped.set(&Tensor::new(0, device)?))
    }

    /// The present scale, an f32 scalar.
    pub fn scale(&self) -> Tensor {
        self.scale.value()
    }

    /// [`Tensor::backward`] through the scaled loss. The gradients are unscaled, ready to accumulate or clip.
    #[track_caller]
    pub fn backward(&self, loss: &Tensor) -> Result<Gradients> {
        self.backward_onto(loss, ByLeaf::new())
    }

    /// [`backward`](Self::backward), added to `earlier` gradients that still have this step's scale.
    #[track_caller]
    pub(crate) fn backward_onto(&self, loss: &Tensor, earlier: ByLeaf) -> Result<Gradients> {
        named("LossScaler::backward", &[loss], || {
            let scale = self.scale();
            let mut gradients = loss.mul(&scale)?.backward_onto(earlier)?;
            gradients.multiply(scale.reciprocal()?)?;
            gradients.transaction.get_mut().losses = vec![loss.detach()];
            Ok(gradients)
        })
    }

    /// Steps `optimizer` unless a gradient is infinite or NaN, and adjusts the scale.
    #[track_caller]
    pub fn step(&self, optimizer: &mut (impl Optimizer + ?Sized), mut gradients: Gradients) -> Result<()> {
        named("LossScaler::step", &[], || {
            ensure!(self.growth_interval > 0, "the growth interval must be positive");
            let mut overflowed = gradients.norm()?.is_finite()?.logical_not()?;
            let transaction = gradients.transaction.get_mut();
            if let Some(skipped) = &self.skipped {
                overflowed = overflowed.logical_or(skipped.value().gt(0)?)?;
                transaction.set(skipped, &overflowed.where_cond(skipped.value() + 1, 0)?);
            }
            let good_steps = overflowed.where_cond(0, self.good_steps.value() + 1)?;
            let grows = good_steps.ge(self.growth_interval)?;
            let backoff = if self.skipped.is_some() { 1.0 } else { 0.5 };
            let factor = overflowed.where_cond(backoff, grows.where_cond(2.0, 1.0))?;
            transaction.set(&self.scale, &self.scale().mul(factor)?.clamp(MIN_SCALE, MAX_SCALE)?);
            transaction.set(&self.good_steps, &grows.where_cond(0, good_steps)?);
            gradients.overflowed = Some(overflowed);
            Ok(())
        })
        .and_then(|()| optimizer.step(&gradients))
        .inspect_err(|_| gradients.transaction.lock().undo())
    }
}
