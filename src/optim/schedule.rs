//! Learning-rate schedules.

use std::f64::consts::PI;

/// A learning rate for each step: `optimizer.set_learning_rate(schedule.rate(step))`. It has no state to save.
///
/// ```
/// # use tilegrad::optim::Schedule;
/// let schedule = Schedule::cosine(1.0, 0.0, 12).warm_up(2);
/// assert_eq!([0, 1, 2, 12].map(|step| schedule.rate(step)), [0.5, 1.0, 1.0, 0.0]);
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f64,
    floor: f64,
    warm_up: usize,
    end: usize,
}

impl Schedule {
    /// The same rate at every step.
    pub fn constant(rate: f64) -> Self {
        Self::cosine(rate, rate, 0)
    }

    /// Half a cosine wave that falls from `peak` to reach `floor` at step `end`, and stays there.
    pub fn cosine(peak: f64, floor: f64, end: usize) -> Self {
        Self { peak, floor, warm_up: 0, end }
    }

    /// Rises in a line to the peak over the first `steps`. The fall starts after them.
    pub fn warm_up(self, steps: usize) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// The rate of a step, counted from 0.
    pub fn rate(&self, step: usize) -> f64 {
        if step < self.warm_up {
            return self.peak * (step + 1) as f64 / self.warm_up as f64;
        }
        if step >= self.end {
            return self.floor;
        }
        let progress = (step - self.warm_up) as f64 / (self.end - self.warm_up) as f64;
        self.floor + (self.peak - self.floor) * (1.0 + libm::cos(PI * progress)) / 2.0
    }
}
