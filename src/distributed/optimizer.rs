//! An optimiser whose steps are shared by all ranks.

use super::World;
use crate::nn::StateDict;
use crate::optim::Optimizer;
use crate::{Error, Gradients, Param, Result};

/// Averages the gradients over the ranks before each step of another optimiser. See the [module](super)'s example.
///
/// With a [`LossScaler`](crate::optim::LossScaler), every rank must see the same overflow: call [`World::average`]
/// before its step, and do not wrap the optimiser.
#[derive(Debug)]
pub struct DataParallel<O> {
    inner: O,
    params: Vec<Param>,
    world: World,
    weight: f64,
    max_norm: Option<f64>,
}

impl<O: Optimizer> DataParallel<O> {
    /// Wraps the optimiser of `params`, and gives every rank the values that they have on rank 0.
    pub fn new(optimizer: O, params: impl IntoIterator<Item = Param>, world: &World) -> Result<Self> {
        let params: Vec<Param> = params.into_iter().collect();
        world.broadcast(&params)?;
        Ok(Self { inner: optimizer, params, world: world.clone(), weight: 1.0, max_norm: None })
    }

    /// Clips the averaged gradients to this global norm. Clipping on each rank first would give another result.
    #[must_use]
    pub fn clip_norm(self, max: f64) -> Self {
        Self { max_norm: Some(max), ..self }
    }

    /// Sets this rank's weight in the averages to come: its number of examples, where the shares can be unequal.
    pub fn set_weight(&mut self, weight: f64) {
        self.weight = weight;
    }
}

impl<O: Optimizer> Optimizer for DataParallel<O> {
    fn step(&mut self, gradients: &Gradients) -> Result<()> {
        if gradients.overflowed().is_some() && self.world.size() > 1 {
            let message = "the ranks could disagree on an overflow; call World::average, then LossScaler::step";
            return Err(Error::invalid("DataParallel::step", message));
        }
        let mut gradients = gradients.clone();
        gradients.retain(&self.params);
        self.world.average(&self.params, &mut gradients, self.weight)?;
        if let Some(max) = self.max_norm {
            gradients.clip_norm(max)?;
        }
        self.inner.step(&gradients)
    }

    fn learning_rate(&self) -> f64 {
        self.inner.learning_rate()
    }

    fn set_learning_rate(&mut self, rate: f64) {
        self.inner.set_learning_rate(rate);
    }

    fn state_dict(&self) -> StateDict {
        self.inner.state_dict()
    }

    fn load_state_dict(&mut self, state: &StateDict) -> Result<()> {
        self.inner.load_state_dict(state)
    }
}
