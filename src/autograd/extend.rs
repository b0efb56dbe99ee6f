//! Ways for a user to change how a function is differentiated.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::replay;
use super::walk::{Goal, ancestry, backpropagate};
use crate::backend::Upload;
use crate::error::ensure;
use crate::tensor::call::{Call, op};
use crate::tensor::offloaded::Offloaded;
use crate::tensor::random::with_keys;
use crate::tensor::tape::{Context, Contribution, Contributions, Reads, Record, Rule, Saved, Step, no_grad, tracking};
use crate::{Result, Tensor};

/// Runs `forward` on `inputs`, and uses `backward(inputs, y, dy)` as its gradient: one tensor for each input.
///
/// Gradients flow to `inputs` alone, so pass every tensor that needs one.
///
/// ```
/// # use tilegrad::{Device, Tensor, custom_gradient};
/// // A straight-through estimator: round, but let the gradient pass.
/// let x = Tensor::new(0.7, &Device::cpu())?.with_grad()?;
/// let y = custom_gradient(&[&x], |x| x[0].round(), |_, _, dy| Ok(vec![dy.clone()]))?;
/// assert_eq!(y.grad(&[&x])?[0].item::<f32>()?, 1.0);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[track_caller]
pub fn custom_gradient(
    inputs: &[&Tensor],
    forward: impl FnOnce(&[Tensor]) -> Result<Tensor>,
    backward: impl Fn(&[Tensor], &Tensor, &Tensor) -> Result<Vec<Tensor>> + Send + Sync + 'static,
) -> Result<Tensor> {
    let result = no_grad(|| forward(&inputs.iter().map(|input| input.detach()).collect::<Vec<_>>()))?;
    let together: Vec<&Tensor> = inputs.iter().copied().chain([&result]).collect();
    let rule = Rule::own(Reads::Both, move |context| custom_rule(context, &backward));
    crate::tensor::call::named("custom_gradient", &together, || Ok(result.detach().made_by(rule, inputs)))
}

fn custom_rule(
    context: &Context,
    rule: impl Fn(&[Tensor], &Tensor, &Tensor) -> Result<Vec<Tensor>>,
) -> Result<Contributions> {
    let inputs = (0..context.wanted.len()).map(|index| context.input(index)).collect::<Result<Vec<_>>>()?;
    let gradients = rule(&inputs, &context.result()?, context.dy)?;
    let location = context.record.call.location;
    let fit = gradients.len() == inputs.len()
        && gradients.iter().zip(&inputs).all(|(dx, x)| dx.shape() == x.shape() && dx.device() == x.device());
    ensure!(fit, "the custom gradient at {location} gave {gradients:?} for inputs {inputs:?}, or another device");
    context.each(|index| Ok(gradients[index].clone()))
}

/// Gradient checkpointing: runs `function` now, stores none of its activations, and recomputes them during the backward
/// pass. Parameters that it uses get their gradients.
///
/// The second run sees the random draws, buffers, modes and frozen parameters of the first, and sets no [`Param`].
/// A change to a trainable parameter between the two is an error.
///
/// [`Param`]: crate::Param
///
/// ```
/// # use tilegrad::{Device, Tensor, checkpoint};
/// let x = Tensor::new(0.0, &Device::cpu())?.with_grad()?;
/// let y = checkpoint(&[&x], |x| x[0].tanh()?.exp())?;
/// assert_eq!(y.grad(&[&x])?[0].item::<f32>()?, 1.0);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[track_caller]
pub fn checkpoint(
    inputs: &[&Tensor],
    function: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    recomputed(inputs, function, Keep::Inputs)
}

/// [`checkpoint`], with the inputs offloaded to host RAM until the backward pass. It blocks until they are computed.
#[track_caller]
pub fn checkpoint_on_host(
    inputs: &[&Tensor],
    function: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    recomputed(inputs, function, Keep::InputsOnHost)
}

/// Selective checkpointing: [`checkpoint`], but the activations that are marked [expensive](Tensor::expensive) are stored,
/// and only the others are recomputed.
///
/// ```
/// # use tilegrad::{Device, Tensor, selective_checkpoint};
/// let x = Tensor::randn([4, 4], &Device::cpu())?.with_grad()?;
/// let y = selective_checkpoint(&[&x], |x| x[0].matmul(&x[0])?.expensive().tanh()?.sum(..))?;
/// y.backward()?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[track_caller]
pub fn selective_checkpoint(
    inputs: &[&Tensor],
    function: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    recomputed(inputs, function, Keep::InputsAndExpensive)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Keep {
    Inputs,
    InputsOnHost,
    InputsAndExpensive,
}

/// An input of a checkpoint, between its two runs.
enum SavedInput {
    OnDevice(Tensor),
    OnHost(Offloaded, Option<Arc<Step>>),
}

impl SavedInput {
    fn fetch(&self) -> Result<Tensor> {
        match self {
            Self::OnDevice(input) => Ok(input.clone()),
            Self::OnHost(offloaded, step) => Ok(offloaded.fetch(Upload::Streamed)?.with_step(step.clone())),
        }
    }
}

#[track_caller]
fn recomputed(
    inputs: &[&Tensor],
    function: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static,
    kept: Keep,
) -> Result<Tensor> {
    let inputs: Vec<Tensor> = inputs.iter().map(|&input| input.clone()).collect();
    let start = Step::next_id();
    let is_selective = kept == Keep::InputsAndExpensive;
    let ((result, keys), seen) = replay::recording(is_selective, || with_keys(None, || function(&inputs)));
    let result = result?;
    let Some(root) = result.step() else { return Ok(result) };
    let outside = ancestry(root, |step| step.id < start).into_iter().map(|(step, _)| step);
    let outside: Vec<Arc<Step>> = outside.filter(|step| step.id < start).collect();
    let is_input = |step: &Arc<Step>| inputs.iter().filter_map(Tensor::step).any(|input| input.id == step.id);
    let read_inside = outside.iter().filter(|step| !is_input(step));
    let versions: Vec<_> = read_inside.map(|step| (step.clone(), step.version.load(Relaxed))).collect();
    let keep = |input: Tensor| match kept {
        Keep::InputsOnHost => Ok(SavedInput::OnHost(Offloaded::of(&input)?, input.step().cloned())),
        Keep::Inputs | Keep::InputsAndExpensive => Ok(SavedInput::OnDevice(input)),
    };
    let saved_inputs = inputs.into_iter().map(keep).collect::<Result<Vec<_>>>()?;
    let rule = Rule::own(Reads::Nothing, move |context| {
        let inputs = saved_inputs.iter().map(SavedInput::fetch).collect::<Result<Vec<_>>>()?;
        let unchanged = versions.iter().all(|(step, version)| step.version.load(Relaxed) == *version);
        ensure!(unchanged, "a parameter has changed since the checkpointed function that uses it ran");
        let recompute = || {
            let (result, _) = with_keys(Some(&keys), || tracking(true, || function(&inputs)));
            result
        };
        recomputed_rule(context, &replay::replaying(&seen, recompute)?)
    });
    let outside = outside.into_iter().map(|step| Saved { value: None, step: Some(step) }).collect();
    let call = Call { name: "checkpoint", location: std::panic::Location::caller() };
    let record = Record { rule, call, inputs: outside, result: None, kept: Vec::new() };
    Ok(result.detach().made_from(record, result.dtype()))
}

impl Tensor {
    /// The same tensor, marked as one that takes much arithmetic for its size, as a matmul's result does. Only
    /// [`selective_checkpoint`] heeds the mark.
    pub fn expensive(self) -> Self {
        replay::kept(self)
    }

    /// The same tensor, marked as a boundary between plans in both passes: its pending work starts now, and the
    /// backward pass starts its own pending work on reaching it. Placed between a model's blocks, this lets them all
    /// reuse a few small plans.
    #[track_caller]
    pub fn staged(self) -> Result<Self> {
        op("staged", &[&self], || {
            self.eval()?;
            Ok(self.detach().made_by(Rule::Stage, &[&self]))
        })
    }
}

fn recomputed_rule(context: &Context, result: &Tensor) -> Result<Contributions> {
    ensure!(result.shape() == context.dy.shape(), "a checkpointed function gave another shape when it ran again");
    let ids: Vec<u64> = context.record.inputs.iter().filter_map(|input| Some(input.step.as_ref()?.id)).collect();
    let mut found = backpropagate(result, context.dy, Goal::UpTo(&ids))?;
    Ok(ids.iter().map(|id| found.remove(id).map(Contribution::Whole)).collect())
}
