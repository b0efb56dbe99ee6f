//! The gradients that a backward pass gives. What optimisers do with them is in `optim`.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::{Param, Transaction};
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
    /// Unset while the gradients are held in `factored`.
    by_leaf: OnceLock<ByLeaf>,
    /// Set by a loss scaler: a bool scalar, true if the gradients overflowed and the step must be skipped.
    pub(crate) overflowed: Option<Tensor>,
    /// The gradients with a pending scale. It is applied once a gradient is handed out, or else each would be stored in
    /// both forms.
    factored: Mutex<Option<Factored>>,
    /// The cached global norm of the parameters' gradients.
    pub(crate) norm: Mutex<Option<Tensor>>,
    pub(crate) transaction: Mutex<Transaction>,
}

/// Gradients that are still to be multiplied by a common factor. Norms and updates multiply as they read, so unscaling
/// and clipping cost no pass over memory.
#[derive(Clone, Debug)]
struct Factored {
    raw: ByLeaf,
    /// An f32 scalar.
    factor: Tensor,
}

impl Gradients {
    pub(super) fn new(by_leaf: ByLeaf, transaction: Transaction) -> Self {
        Self { by_leaf: by_leaf.into(), transaction: Mutex::new(transaction), ..Self::default() }
    }

    /// The gradient of a parameter, if the loss depends on it.
    pub fn get(&self, param: &Param) -> Option<&Tensor> {
        self.by_leaf().get(&param.id())
    }

    /// The gradient of a tensor from [`with_grad`](Tensor::with_grad), if the loss depends on it.
    pub fn wrt(&self, leaf: &Tensor) -> Option<&Tensor> {
        self.by_leaf().get(&leaf.step()?.id)
    }

    /// Replaces the gradient of a parameter. It must have the parameter's shape, dtype and device.
    pub fn insert(&mut self, param: &Param, gradient: &Tensor) -> Result<()> {
        param.check_fits("Gradients::insert", gradient)?;
        self.by_leaf_mut().insert(param.id(), gradient.detach());
        Ok(())
    }

    /// The gradients, for changing. This drops the cached norm.
    pub(crate) fn by_leaf_mut(&mut self) -> &mut ByLeaf {
        self.by_leaf();
        *self.norm.get_mut() = None;
        self.by_leaf.get_mut().expect("it has just been filled")
    }

    pub(crate) fn by_leaf(&self) -> &ByLeaf {
        let multiply_out =
            |Factored { raw, factor }| raw.into_iter().map(|(id, raw)| (id, raw.times(&factor))).collect();
        self.by_leaf.get_or_init(|| self.factored.lock().take().map(multiply_out).unwrap_or_default())
    }

    /// The gradients, and what they are still to be multiplied by.
    pub(crate) fn raw_and_factor(&self) -> (ByLeaf, Option<Tensor>) {
        let factored = self.factored.lock().clone();
        factored.map_or_else(|| (self.by_leaf().clone(), None), |Factored { raw, factor }| (raw, Some(factor)))
    }

    pub(crate) fn set_raw_and_factor(&mut self, raw: ByLeaf, factor: Option<Tensor>) {
        match factor {
            Some(factor) => {
                self.by_leaf = OnceLock::new();
                *self.factored.get_mut() = Some(Factored { raw, factor });
            }
            None => {
                self.by_leaf = raw.into();
                *self.factored.get_mut() = None;
            }
        }
    }
}

impl Clone for Gradients {
    fn clone(&self) -> Self {
        let (raw, factor) = self.raw_and_factor();
        let mut clone = Self {
            overflowed: self.overflowed.clone(),
            norm: Mutex::new(self.norm.lock().clone()),
            transaction: Mutex::new(self.transaction.lock().clone()),
            ..Self::default()
        };
        clone.set_raw_and_factor(raw, factor);
        clone
    }
}
