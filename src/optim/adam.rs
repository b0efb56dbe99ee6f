//! Adam, with its weight decay coupled or not.

use super::stepper::{Stepper, optimizer};
use crate::error::ensure;
use crate::tensor::fast::update::Method;
use crate::{Gradients, Param, Result};

macro_rules! adams {
    ($($(#[$doc:meta])+ $name:ident { weight_decay: $decay:literal, decoupled: $decoupled:literal })+) => {$(
        $(#[$doc])+
        #[derive(Debug)]
        #[must_use]
        pub struct $name {
            stepper: Stepper,
            rule: Rule,
        }
        optimizer!($name);

        impl $name {
            #[doc = concat!("Betas of 0.9 and 0.999, an epsilon of 1e-8 and a weight decay of ", $decay, ".")]
            pub fn new(params: impl IntoIterator<Item = Param>, learning_rate: f64) -> Self {
                let rule = Rule { betas: [0.9, 0.999], epsilon: 1e-8, decoupled: $decoupled };
                Self { stepper: Stepper::new(params, learning_rate, $decay), rule }
            }

            /// Sets the decay rates of the moving averages of the gradient and of its square.
            pub fn betas(mut self, first: f64, second: f64) -> Self {
                self.rule.betas = [first, second];
                self
            }

            /// Sets what is added to the denominator.
            pub fn epsilon(mut self, epsilon: f64) -> Self {
                self.rule.epsilon = epsilon;
                self
            }
        }
    )+};
}

adams! {
    /// Adam. Its weight decay is an L2 penalty that is added to the gradient.
    ///
    /// ```
    /// # use tilegrad::{Device, Param, Tensor, optim::{Adam, Optimizer}};
    /// # let device = Device::cpu();
    /// let weight = Param::new(&Tensor::new(1.0, &device)?);
    /// let mut adam = Adam::new([weight.clone()], 0.1).betas(0.9, 0.95);
    /// adam.step(&weight.value().square()?.backward()?)?;
    /// assert!((weight.value().item::<f32>()? - 0.9).abs() < 1e-6);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    Adam { weight_decay: 0.0, decoupled: false }

    /// Adam with decoupled weight decay, which shrinks the weights directly.
    AdamW { weight_decay: 0.01, decoupled: true }
}

#[derive(Clone, Copy, Debug)]
struct Rule {
    betas: [f64; 2],
    epsilon: f64,
    decoupled: bool,
}

impl Rule {
    fn moments(self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_sq"]
    }

    fn step(self, stepper: &mut Stepper, gradients: &Gradients) -> Result<()> {
        let Self { betas, epsilon, decoupled } = self;
        ensure!(betas.iter().all(|beta| (0.0..1.0).contains(beta)), "betas {betas:?} are not in [0, 1)");
        ensure!((0.0..f64::INFINITY).contains(&epsilon), "epsilon must be 0 or more, not {epsilon}");
        stepper.step(gradients, Method::Adam { betas, epsilon, decoupled }, self.moments().len())
    }
}
