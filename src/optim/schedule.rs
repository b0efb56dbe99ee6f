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
    warm_up: usize,
    curve: Curve,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Curve {
    Cosine { floor: f64, end: usize },
    Linear { floor: f64, end: usize },
    StepDecay { factor: f64, every: usize },
    OneCycle { steps: usize },
}

impl Schedule {
    /// The same rate at every step.
    pub fn constant(rate: f64) -> Self {
        Self::cosine(rate, rate, 0)
    }

    /// Cosine decay from `peak` to `floor`, which it reaches at step `end` and then keeps.
    pub fn cosine(peak: f64, floor: f64, end: usize) -> Self {
        Self { peak, warm_up: 0, curve: Curve::Cosine { floor, end } }
    }

    /// Linear decay from `peak` to `floor`, which it reaches at step `end` and then keeps.
    pub fn linear(peak: f64, floor: f64, end: usize) -> Self {
        Self { peak, warm_up: 0, curve: Curve::Linear { floor, end } }
    }

    /// Starts at `peak`, and is multiplied by `factor` after `every` steps, again and again: PyTorch's `StepLR`.
    /// If `every` is 0, it never is.
    pub fn step(peak: f64, factor: f64, every: usize) -> Self {
        Self { peak, warm_up: 0, curve: Curve::StepDecay { factor, every } }
    }

    /// The rates of PyTorch's `OneCycleLR`: up from `peak / 25` over the first 30% of `steps`, and then down to
    /// `peak / 250_000`, both along cosines. It leaves the momentum alone. A warm-up takes the place of the rise.
    pub fn one_cycle(peak: f64, steps: usize) -> Self {
        Self { peak, warm_up: 0, curve: Curve::OneCycle { steps } }
    }

    /// Adds a linear warm-up to the peak over the first `steps`. The decay starts after them.
    pub fn warm_up(self, steps: usize) -> Self {
        Self { warm_up: steps, ..self }
    }

    /// The rate of a step, counted from 0.
    pub fn rate(&self, step: usize) -> f64 {
        let Self { peak, warm_up, curve } = *self;
        if step < warm_up {
            return peak * (step + 1) as f64 / warm_up as f64;
        }
        let progress =
            |start: f64, end: f64| if step as f64 >= end { 1.0 } else { (step as f64 - start) / (end - start) };
        match curve {
            Curve::Cosine { floor, end } => wave(peak, floor, progress(warm_up as f64, end as f64)),
            Curve::Linear { floor, end } => floor + (peak - floor) * (1.0 - progress(warm_up as f64, end as f64)),
            Curve::StepDecay { factor, every } => {
                peak * libm::pow(factor, (step - warm_up).checked_div(every).unwrap_or(0) as f64)
            }
            Curve::OneCycle { steps } => {
                let top = if warm_up > 0 { warm_up as f64 } else { 0.3 * steps as f64 - 1.0 };
                if (step as f64) < top {
                    return wave(peak / 25.0, peak, progress(0.0, top));
                }
                wave(peak, peak / 250_000.0, progress(top, steps as f64 - 1.0))
            }
        }
    }
}

/// Half a cosine wave, as `progress` goes from 0 to 1.
fn wave(from: f64, to: f64, progress: f64) -> f64 {
    to + (from - to) * (1.0 + libm::cos(PI * progress)) / 2.0
}
