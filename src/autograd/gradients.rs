//! The gradients that a backward pass gives. What optimisers do with them is in `optim`.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::{Param, Statistic};
use crate::{Result, Tensor};

/// By the id of the leaf's step, and so oldest first, which fixes the order of sums.
pub type ByLeaf = BTreeMap<u64, Tensor>;

/// The gradients from [`Tensor::backward`]: one for each [`Param`], and each tensor from
/// [`with_grad`](Tensor::with_grad), that the loss depends on.
///
/// ```
/// # use tilegrad::{Device, Param, Tensor};
/// # let device = Device::cpu();
/// let weight = Param::new(&Tensor::new([3.0, 4.0], &device)?);
/// let gradients = weight.value().square()?.sum(..)?.backward()?;
/// assert_eq!(gradients.get(&weight).unwrap().to_vec::<f32>()?, [6.0, 8.0]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use = "gradients change nothing until an optimiser takes them"]
pub struct Gradients {
    pub(crate) by_leaf: ByLeaf,
    /// Evaluated with the update, so that reading a loss afterwards reruns nothing.
    pub(crate) losses: Vec<Tensor>,
    /// Set by a loss scaler: whether the step must change nothing.
    pub(crate) overflowed: Option<Tensor>,
    /// Dropped once a gradient is handed out, or else each would be stored in both forms.
    pub(crate) factored: Mutex<Option<Factored>>,
    /// Of the parameters' gradients, once it has been asked for.
    pub(crate) norm: Mutex<Option<Tensor>>,
    /// What the forward passes have moved, until a step takes them.
    pub(crate) statistics: Mutex<Vec<Statistic>>,
}

/// The same gradients as products that are yet to be taken. Norms and updates multiply as they read, so unscaling
/// and clipping cost no pass over memory.
#[derive(Clone, Debug)]
pub struct Factored {
    pub raw: ByLeaf,
    /// An f32 scalar.
    pub factor: Tensor,
}

impl Gradients {
    pub(super) fn new(by_leaf: ByLeaf, loss: Tensor, statistics: Vec<Statistic>) -> Self {
        Self { by_leaf, losses: vec![loss], statistics: Mutex::new(statistics), ..Self::default() }
    }

    /// The gradient of a parameter, if the loss depends on it.
    pub fn get(&self, param: &Param) -> Option<&Tensor> {
        self.hand_out(param.id())
    }

    /// The gradient of a tensor from [`with_grad`](Tensor::with_grad), if the loss depends on it.
    pub fn wrt(&self, leaf: &Tensor) -> Option<&Tensor> {
        self.hand_out(leaf.step()?.id)
    }

    /// Replaces the gradient of a parameter. It must have the parameter's shape, dtype and device.
    pub fn insert(&mut self, param: &Param, gradient: &Tensor) -> Result<()> {
        param.check_fits("Gradients::insert", gradient)?;
        self.changed().insert(param.id(), gradient.detach());
        Ok(())
    }

    /// The gradients, for a change that outdates what was worked out from them.
    pub(crate) fn changed(&mut self) -> &mut ByLeaf {
        (*self.factored.get_mut(), *self.norm.get_mut()) = (None, None);
        &mut self.by_leaf
    }

    fn hand_out(&self, id: u64) -> Option<&Tensor> {
        *self.factored.lock() = None;
        self.by_leaf.get(&id)
    }
}

impl Clone for Gradients {
    fn clone(&self) -> Self {
        Self {
            by_leaf: self.by_leaf.clone(),
            losses: self.losses.clone(),
            overflowed: self.overflowed.clone(),
            factored: Mutex::new(self.factored.lock().clone()),
            norm: Mutex::new(self.norm.lock().clone()),
            statistics: Mutex::new(self.statistics.lock().clone()),
        }
    }
}
