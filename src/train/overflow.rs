//! Redoing what overflows f16, so that mixed precision loses no step.
//!
//! The host does not wait for each step. So from an overflow on, the device skips every step until the host notices and goes
//! back. The result is the same however late that is.

use serde::{Deserialize, Serialize};

use super::learner::{Learner, Means, Step};
use super::{Precision, Task};
use crate::Result;
use crate::optim::LossScaler;

/// A step whose gradients alone overflow is tried with the loss scale divided by each of these, and only then in f32.
const DIVISORS: [f32; 2] = [4.0, 16.0];
/// Below this, most gradients would underflow f16.
const MIN_SCALE: f32 = 1.0;

/// How many steps of a run overflowed in mixed precision, and were redone.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Redone {
    /// With a lower loss scale. A few are usual, while the scale settles.
    pub rescaled: usize,
    /// In f32.
    pub in_f32: usize,
}

impl Redone {
    /// Both kinds.
    pub fn steps(self) -> usize {
        self.rescaled + self.in_f32
    }

    pub(super) fn is_none(&self) -> bool {
        self.steps() == 0
    }
}

impl<T: Task> Learner<T> {
    /// How many of the latest steps have changed nothing, since the first of them overflowed. It waits for the device.
    pub fn skipped_steps(&self) -> Result<usize> {
        self.scaler.as_ref().map_or(Ok(0), LossScaler::skipped_steps)
    }

    /// Takes a step that has overflowed, in a safer way. It gives false if even f32 overflows.
    pub fn redo(&mut self, step: Step, redone: &mut Redone) -> Result<bool> {
        let Some(scaler) = &self.scaler else { return Ok(true) };
        let scale: f32 = scaler.scale().item()?;
        // No loss scale helps a forward pass.
        let has_finite_loss = self.read_steps(step.number..step.number + 1)?[0].loss.is_finite();
        let lower_scales = DIVISORS.map(|divisor| scale / divisor);
        for lower in lower_scales.into_iter().filter(|&lower| has_finite_loss && lower >= MIN_SCALE) {
            if self.succeeds_at(lower, step)? {
                redone.rescaled += 1;
                return Ok(true);
            }
        }
        if !self.in_f32(|learner| learner.succeeds_at(MIN_SCALE, step))? {
            return Ok(false);
        }
        redone.in_f32 += 1;
        // One odd example should not cost all the others their small gradients.
        self.restart_at(if has_finite_loss { (scale / 2.0).max(MIN_SCALE) } else { scale })?;
        Ok(true)
    }

    /// The means of the validation set, if there is one: in f32 if they overflow in mixed precision.
    pub fn validate_safely(
        &mut self,
        steps: usize,
        mut replanned: impl FnMut(&str) -> Result<()>,
    ) -> Result<Option<Means>> {
        let mut validate =
            |learner: &mut Self| learner.retrying_with_less_memory(&mut replanned, |own| own.validate(steps));
        match validate(self)? {
            Some(Means { loss, .. }) if !loss.is_finite() && self.scaler.is_some() => self.in_f32(validate),
            means => Ok(means),
        }
    }

    fn succeeds_at(&mut self, scale: f32, step: Step) -> Result<bool> {
        self.restart_at(scale)?;
        self.take_step(step, None, |_| Ok(()))?;
        Ok(self.skipped_steps()? == 0)
    }

    fn restart_at(&self, scale: f32) -> Result<()> {
        self.scaler.as_ref().map_or(Ok(()), |scaler| scaler.restart(scale))
    }

    /// f32 may need more memory savings, which mixed precision then gives up again.
    fn in_f32<R>(&mut self, work: impl FnOnce(&mut Self) -> Result<R>) -> Result<R> {
        let plan = self.plan;
        self.set_precision(Precision::F32)?;
        let result = work(self)?;
        self.set_precision(Precision::Mixed)?;
        self.set_plan(plan)?;
        Ok(result)
    }
}
