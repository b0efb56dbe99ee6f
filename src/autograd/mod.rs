//! Reverse-mode differentiation. Gradients are tensor expressions, so they run, fuse and differentiate like any other.

mod check;
mod elementwise;
mod extend;
mod fused_rules;
mod gradients;
mod param;
mod regions;
pub(crate) mod replay;
mod rules;
mod sum;
mod transaction;
mod walk;

pub use check::gradcheck;
pub use extend::{checkpoint, checkpoint_on_host, custom_gradient, selective_checkpoint};
pub(crate) use gradients::ByLeaf;
pub use gradients::Gradients;
pub use param::{Param, Snapshot};
pub(crate) use transaction::{Transaction, update_statistic};

use crate::error::ensure;
use crate::tensor::call::named;
use crate::tensor::tape::{Rule, no_grad, tracking};
use crate::{Result, Tensor};
use walk::Goal;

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
        self.backward_onto(ByLeaf::new())
    }

    /// [`backward`](Self::backward), added to `earlier` gradients.
    #[track_caller]
    pub(crate) fn backward_onto(&self, earlier: ByLeaf) -> Result<Gradients> {
        named("backward", &[self], || {
            ensure!(self.len() == 1, "needs a tensor with one element; reduce it first, or use vjp");
            ensure!(self.requires_grad(), "this depends on no trainable parameter and no tensor from with_grad");
            let walk = || no_grad(|| walk::backpropagate_onto(earlier, self, &self.ones_like(), Goal::Leaves));
            let (by_leaf, transaction) = Transaction::of_backward(self, walk)?;
            Ok(Gradients::new(by_leaf, transaction))
        })
    }

    /// The gradient of this one-element tensor with respect to each of `inputs`. It can be differentiated again, and is
    /// zeros for an input that this does not depend on.
    #[track_caller]
    pub fn grad(&self, inputs: &[&Self]) -> Result<Vec<Self>> {
        named("grad", &[self], || {
            ensure!(self.len() == 1, "needs a tensor with one element; reduce it first, or use vjp");
            self.vjp(&self.ones_like(), inputs)
        })
    }

    /// The vector-Jacobian product: [`grad`](Self::grad) for a tensor of any shape, given the upstream gradient `dy`.
    #[track_caller]
    pub fn vjp(&self, dy: &Self, inputs: &[&Self]) -> Result<Vec<Self>> {
        named("vjp", &[self, dy], || {
            ensure!(dy.shape() == self.shape(), "dy must have the result's shape");
            let steps: Vec<u64> = inputs.iter().filter_map(|input| Some(input.step()?.id)).collect();
            ensure!(steps.len() == inputs.len(), "an input needs no gradient; make it with with_grad");
            let found = walk::backpropagate(self, dy, Goal::Through(&steps))?;
            let or_zeros = |(id, input): (&u64, &&Self)| found.get(id).cloned().unwrap_or_else(|| input.zeros_like());
            Ok(steps.iter().zip(inputs).map(or_zeros).collect())
        })
    }
}

/// The value of a scalar `function` at `inputs`, and its gradient with respect to each.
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

/// The gradient of a scalar `function` with respect to each of `inputs`.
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
    let (_, gradients) = value_and_grad(inputs, function)?;
    Ok(gradients)
}
