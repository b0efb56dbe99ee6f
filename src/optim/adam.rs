//! Adam, with its weight decay coupled or not.

use rustc_hash::FxHashMap;

use super::stepper::{Stepper, Update, optimizer};
use crate::error::ensure;
use crate::{DType, Gradients, Param, Result, Tensor};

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

            /// Sets how slowly the means of the gradient and of its square forget.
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
    /// Adam. Its weight decay is a penalty that is added to the gradient.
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

    /// Adam with a weight decay that shrinks the weights directly.
    AdamW { weight_decay: 0.01, decoupled: true }
}

#[derive(Clone, Copy, Debug)]
struct Rule {
    betas: [f64; 2],
    epsilon: f64,
    decoupled: bool,
}

/// The factors of the mean and of epsilon that correct both moments' bias.
type Corrections = [Tensor; 2];

impl Rule {
    fn moments(self) -> &'static [&'static str] {
        &["exp_avg", "exp_avg_sq"]
    }

    fn step(self, stepper: &mut Stepper, gradients: &Gradients) -> Result<()> {
        let Self { betas: [first, second], epsilon, decoupled } = self;
        ensure!(self.betas.iter().all(|beta| (0.0..1.0).contains(beta)), "betas {:?} are not in [0, 1)", self.betas);
        ensure!((0.0..f64::INFINITY).contains(&epsilon), "epsilon must be 0 or more, not {epsilon}");
        let mut shared = FxHashMap::default();
        stepper.step(gradients, self.moments().len(), move |update| {
            let gradient = if decoupled { update.gradient.clone() } else { update.penalised_gradient()? };
            let mean = update.moments[0].mul(first)?.add(&gradient * (1.0 - first))?;
            let square = update.moments[1].mul(second)?.add(gradient.square()? * (1.0 - second))?;
            let [rate, floor] = match update.skipped {
                None => self.corrections(update),
                Some(skipped) => {
                    let key = (update.steps, update.rate.to_bits(), skipped.view().node.id);
                    shared.entry(key).or_insert_with(|| self.corrections_on_device(update, skipped)).clone()?
                }
            };
            if decoupled && update.weight_decay != 0.0 {
                update.value = update.value.mul(1.0 - update.rate * update.weight_decay)?;
            }
            update.value = update.value.sub(mean.mul(rate)? / square.sqrt()?.add(floor))?;
            update.moments = vec![mean, square];
            Ok(())
        })
    }

    fn corrections(self, update: &Update) -> Corrections {
        let [first, second] = self.betas.map(|beta| 1.0 - libm::pow(beta, update.steps.into()));
        [update.rate * second.sqrt() / first, self.epsilon * second.sqrt()]
            .map(|factor| Tensor::constant(factor, DType::F32, &[], update.value.device()))
    }

    /// The same for the steps that were really taken.
    fn corrections_on_device(self, update: &Update, skipped: &Tensor) -> Result<Corrections> {
        let steps = (update.steps - skipped)?.maximum(1)?;
        let [first, second] = self.betas.map(|beta| steps.mul(libm::log(beta))?.expm1()?.neg());
        let root = second?.sqrt()?;
        Ok([root.mul(update.rate)?.div(first)?, root.mul(self.epsilon)?])
    }
}
