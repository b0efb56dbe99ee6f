//! Optimisers, learning-rate schedules and loss scaling. None of them reads anything back from the device.
//!
//! ```
//! use tilegrad::optim::{Optimizer, Sgd};
//! use tilegrad::{Device, Param, Tensor};
//!
//! let weight = Param::new(&Tensor::new(3.0, &Device::cpu())?);
//! let mut sgd = Sgd::new([weight.clone()], 0.25);
//! sgd.step(&weight.value().square()?.backward()?)?;
//! assert_eq!(weight.value().item::<f32>()?, 1.5);
//! # Ok::<(), tilegrad::Error>(())
//! ```

mod adam;
mod composed;
mod gradients;
mod scaler;
mod schedule;
mod sgd;
mod stepper;

pub use adam::{Adam, AdamW};
pub use scaler::LossScaler;
pub use schedule::Schedule;
pub use sgd::Sgd;
pub use stepper::ParamGroup;

use crate::nn::StateDict;
use crate::{Gradients, Result};

/// Updates parameters from their gradients.
pub trait Optimizer: Send {
    /// Updates each trainable parameter that has a gradient, and starts all the work that leads to that as one plan.
    /// It does not wait for the device. After an error, such as a lack of memory, nothing has changed.
    fn step(&mut self, gradients: &Gradients) -> Result<()>;

    /// The learning rate, before any group's scale.
    fn learning_rate(&self) -> f64;

    /// Sets the learning rate of the steps to come. Nothing is planned or compiled again.
    fn set_learning_rate(&mut self, rate: f64);

    /// The moments and step counts, named by each parameter's index: `0.exp_avg`, `0.step`. Settings are not included.
    fn state_dict(&self) -> StateDict;

    /// Resumes from a [`state_dict`](Self::state_dict), bit for bit.
    ///
    /// If any name is missing, unexpected or misshapen, the error lists them all and nothing changes.
    fn load_state_dict(&mut self, state: &StateDict) -> Result<()>;
}

macro_rules! forwarding {
    ($($pointer:ty),+) => {$(
        impl<O: Optimizer + ?Sized> Optimizer for $pointer {
            #[track_caller]
            fn step(&mut self, gradients: &Gradients) -> Result<()> {
                (**self).step(gradients)
            }

            fn learning_rate(&self) -> f64 {
                (**self).learning_rate()
            }

            fn set_learning_rate(&mut self, rate: f64) {
                (**self).set_learning_rate(rate);
            }

            fn state_dict(&self) -> StateDict {
                (**self).state_dict()
            }

            fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
                (**self).load_state_dict(state)
            }
        }
    )+};
}
forwarding!(Box<O>, &mut O);

/// Groups the items by key, in order of first appearance.
fn grouped<T, K: PartialEq>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups: Vec<(K, Vec<T>)> = Vec::new();
    for item in items {
        let key = key(&item);
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, group)) => group.push(item),
            None => groups.push((key, vec![item])),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}
