//! Reverse-mode differentiation. Gradients are tensor expressions, so they run, fuse and differentiate like any other.

mod check;
mod context;
mod earlier;
mod extend;
mod fused_rules;
mod param;
mod rules;
mod walk;

use rustc_hash::FxHashMap;

pub use check::gradcheck;
pub(crate) use earlier::Earlier;
pub use extend::{checkpoint, custom_gradient};
pub use param::Param;
pub(crate) use param::{eval_with_state, undo_updates};

use crate::error::ensure;
use crate::tensor::call::named;
use crate::tensor::tape::{Rule, no_grad, tracking};
use crate::{Result, Tensor};
use walk::Goal;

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
#[derive(Clone, Debug, Default)]
#[must_use = "gradients change nothing until an optimiser takes them"]
pub struct Gradients {
    /// By the id of the leaf's step.
    pub(crate) by_leaf: FxHashMap<u64, Tensor>,
    /// Evaluated with the update, so that reading a loss afterwards reruns nothing.
    pub(crate) losses: Vec<Tensor>,
    /// Set by a loss scaler: whether the step must change nothing.
    pub(crate) overflowed: Option<Tensor>,
}

impl Gradients {
    /// The gradient of a parameter, if the loss depends on it.
    pub fn get(&self, param: &Param) -> Option<&Tensor> {
        self.by_leaf.get(&param.id())
    }

    /// The gradient of a tensor from [`with_grad`](Tensor::with_grad), if the loss depends on it.
    pub fn wrt(&self, leaf: &Tensor) -> Option<&Tensor> {
        self.by_leaf.get(&leaf.step()?.id)
    }

    /// Replaces the gradient of a parameter. It must have the parameter's shape, dtype and device.
    pub fn insert(&mut self, param: &Param, gradient: &Tensor) -> Result<()> {
        param.check_fits("Gradients::insert", gradient)?;
        self.by_leaf.insert(param.id(), gradient.detach());
        Ok(())
    }
}

impl Tensor {
    /// The gradients of this one-element tensor. It releases what was saved for them, so it works once.
    ///
    /// ```
    /// # use tilegrad::{Device, Tensor};
    /// let x = Tensor::new([1.0, 2.0], &Device::cpu())?.with_grad()?;
    /// let gradients = x.square()?.sum(..)?.backward()?;
    /// assert_eq!(gradients.wrt(&x).unwrap().to_vec::<f32>()?, [2.0, 4.0]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn backward(&self) -> Result<Gradients> {
        named("backward", &[self], || {
            ensure!(self.len() == 1, "needs a tensor with one element; reduce it first, or use vjp");
            ensure!(self.requires_grad(), "this depends on no trainable parameter and no tensor from with_grad");
            let by_leaf = no_grad(|| walk::backpropagate(self, &self.ones_like(), Goal::Leaves))?;
            Ok(Gradients { by_leaf, losses: vec![self.detach()], overflowed: None })
        })
    }

    /// The gradient of this one-element tensor by each of `inputs`, which can be differentiated again.
    /// It is zeros for an input that this does not depend on.
    #[track_caller]
    pub fn grad(&self, inputs: &[&Self]) -> Result<Vec<Self>> {
        named("grad", &[self], || {
            ensure!(self.len() == 1, "needs a tensor with one element; reduce it first, or use vjp");
            self.vjp(&self.ones_like(), inputs)
        })
    }

    /// The vector-Jacobian product: [`grad`](Self::grad) for a tensor of any shape, whose own gradient is `dy`.
    #[track_caller]
    pub fn vjp(&self, dy: &Self, inputs: &[&Self]) -> Result<Vec<Self>> {
        named("vjp", &[self, dy], || {
            ensure!(dy.shape() == self.shape(), "dy must have the result's shape");
            let steps: Vec<u64> = inputs.iter().filter_map(|input| Some(input.step()?.id)).collect();
            ensure!(steps.len() == inputs.len(), "an input needs no gradient; make it with with_grad");
            let found = walk::backpropagate(self, &dy.cast(self.dtype())?, Goal::Through(&steps))?;
            let or_zeros = |(id, input): (&u64, &&Self)| found.get(id).cloned().unwrap_or_else(|| input.zeros_like());
            Ok(steps.iter().zip(inputs).map(or_zeros).collect())
        })
    }
}

/// The value of a scalar `function` at `inputs`, and its gradient by each.
///
/// Calls can be nested, for higher derivatives.
#[track_caller]
pub fn value_and_grad(
    inputs: &[&Tensor],
    function: impl FnOnce(&[Tensor]) -> Result<Tensor>,
) -> Result<(Tensor, Vec<Tensor>)> {
    // An input that already has a gradient gets a step of its own, so that only this function's use of it counts.
    let fresh =
        |x: &&Tensor| if x.requires_grad() { Ok(x.detach().made_by(Rule::Identity, &[x])) } else { x.with_grad() };
    let inputs = tracking(true, || inputs.iter().map(fresh).collect::<Result<Vec<_>>>())?;
    let value = tracking(true, || function(&inputs))?;
    let gradients = value.grad(&inputs.iter().collect::<Vec<_>>())?;
    Ok((value, gradients))
}

/// The gradient of a scalar `function` by each of `inputs`.
///
/// ```
/// # use tilegrad::{Device, Tensor, grad};
/// let x = Tensor::new(3.0, &Device::cpu())?;
/// let slope = |x: &[Tensor]| Ok(grad(&[&x[0]], |x| x[0].pow(3))?.remove(0));
/// assert_eq!(grad(&[&x], slope)?[0].item::<f32>()?, 18.0);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[track_caller]
pub fn grad(inputs: &[&Tensor], function: impl FnOnce(&[Tensor]) -> Result<Tensor>) -> Result<Vec<Tensor>> {
    Ok(value_and_grad(inputs, function)?.1)
}
