//! Stochastic gradient descent.

use super::stepper::{Stepper, optimizer};
use crate::error::ensure;
use crate::tensor::fast::update::Method;
use crate::{Gradients, Param, Result};

/// Gradient descent, with momentum if asked for: `Sgd::new(params, 0.1).momentum(0.9)`.
#[derive(Debug)]
#[must_use]
pub struct Sgd {
    stepper: Stepper,
    rule: Rule,
}
optimizer!(Sgd);

impl Sgd {
    /// No momentum and no weight decay.
    pub fn new(params: impl IntoIterator<Item = Param>, learning_rate: f64) -> Self {
        Self { stepper: Stepper::new(params, learning_rate, 0.0), rule: Rule { momentum: 0.0, nesterov: false } }
    }

    /// Sets the share of the velocity that carries over to the next step.
    pub fn momentum(mut self, momentum: f64) -> Self {
        self.rule.momentum = momentum;
        self
    }

    /// Whether the momentum is Nesterov's.
    pub fn nesterov(mut self, on: bool) -> Self {
        self.rule.nesterov = on;
        self
    }
}

#[derive(Clone, Copy, Debug)]
struct Rule {
    momentum: f64,
    nesterov: bool,
}

impl Rule {
    fn moments(self) -> &'static [&'static str] {
        if self.momentum == 0.0 { &[] } else { &["momentum_buffer"] }
    }

    fn step(self, stepper: &mut Stepper, gradients: &Gradients) -> Result<()> {
        let Self { momentum, nesterov } = self;
        ensure!((0.0..=1.0).contains(&momentum), "momentum {momentum} is not between 0 and 1");
        ensure!(momentum > 0.0 || !nesterov, "Nesterov's method needs a momentum");
        stepper.step(gradients, Method::Sgd { momentum, nesterov }, self.moments().len())
    }
}
