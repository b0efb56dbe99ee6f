//! A linear recurrence of matrices, which carries the state of linear attention from one chunk of tokens to the next.

use super::Tensor;
use super::call::op;
use super::fast;
use super::tape::{Reads, Rule, no_grad};
use crate::error::ensure;
use crate::layout::count;
use crate::{DType, Result};

impl Tensor {
    /// The states `S[0] = self` and `S[t + 1] = transitions[t] · S[t] + inputs[t]`, as f32 `[…, steps + 1, n, m]`.
    ///
    /// `self` is `[…, n, m]`, `transitions` are `[…, steps, n, n]` and `inputs` are `[…, steps, n, m]`.
    ///
    /// ```
    /// # use tilegrad::{Device, Tensor};
    /// # let device = Device::cpu();
    /// let transitions = Tensor::new([[[2.0]], [[3.0]]], &device)?;
    /// let states = Tensor::new([[1.0]], &device)?.linear_recurrence(&transitions, &transitions.ones_like())?;
    /// assert_eq!(states.to_vec::<f32>()?, [1.0, 3.0, 10.0]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn linear_recurrence(&self, transitions: &Self, inputs: &Self) -> Result<Self> {
        op("linear_recurrence", &[self, transitions, inputs], || {
            ensure!(inputs.rank() >= 3, "the inputs must be […, steps, n, m]");
            let leading = &inputs.shape()[..inputs.rank() - 3];
            let [steps, height, width] = [inputs.size(-3)?, inputs.size(-2)?, inputs.size(-1)?];
            let shape = |last: &[usize]| [leading, last].concat();
            ensure!(
                self.shape() == shape(&[height, width]) && transitions.shape() == shape(&[steps, height, height]),
                "for inputs of […, steps, n, m], the state must be […, n, m] and the transitions […, steps, n, n]"
            );
            let batched =
                |x: &Self| x.cast(DType::F32)?.reshaped(&[&[count(leading)], &x.shape()[leading.len()..]].concat());
            states(&batched(self)?, &batched(transitions)?, &batched(inputs)?)?.reshaped(&shape(&[
                steps + 1,
                height,
                width,
            ]))
        })
    }
}

/// For operands with one batch axis.
fn states(initial: &Tensor, transitions: &Tensor, inputs: &Tensor) -> Result<Tensor> {
    let steps = inputs.shape()[1];
    let result = no_grad(|| match fast::recurrence::states(initial, transitions, inputs)? {
        Some(result) => Ok(result),
        None => composed(initial, transitions, inputs),
    })?;
    // The states' gradients follow the same recurrence backwards, through the transitions' transposes.
    let transitions_kept = transitions.clone();
    let rule = Rule::own(Reads::Result, move |context| {
        let backwards = transitions_kept.flip(1)?.transpose(-1, -2)?;
        let earlier = context.dy.narrow(1, 0, steps).flip(1)?;
        let gradients = states(&context.dy.select(1, steps)?, &backwards, &earlier)?.flip(1)?;
        let later = gradients.narrow(1, 1, steps);
        context.each(|index| match index {
            0 => gradients.select(1, 0),
            1 => later.matmul_transposed(&context.result()?.narrow(1, 0, steps), false, true),
            _ => Ok(later.clone()),
        })
    });
    Ok(result.made_by(rule, &[initial, transitions, inputs]))
}

fn composed(initial: &Tensor, transitions: &Tensor, inputs: &Tensor) -> Result<Tensor> {
    let mut states = vec![initial.detach()];
    for step in 0..inputs.shape()[1] {
        states.push(transitions.select(1, step)?.matmul(&states[step])?.add(inputs.select(1, step)?)?);
    }
    Tensor::stack(&states, 1)
}
