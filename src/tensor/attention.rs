//! Scaled dot-product attention: the op, which chooses between the kernels and the composed form, and its gradient.

use super::Tensor;
use super::call::op;
use super::fast::attention::problem::{Attended, Problem};
use super::fast::attention::{AttentionOptions, Blocks, Fused};
use super::fast::decode;
use super::tape::{Context, Contributions, Reads, Rule, is_tracking, no_grad, will_track};
use crate::Result;

impl Tensor {
    /// `softmax(self · keysᵀ / √width) · values`, for queries `[…, queries, width]`, keys `[…, keys, width]` and
    /// values `[…, keys, out]`. Memory grows linearly with the length, forward and backward. Scores and sums are f32.
    ///
    /// The leading axes broadcast. In `[batch, heads, time, width]` the keys and values may also have fewer heads than
    /// the queries: each then serves an equal run of them.
    ///
    /// ```
    /// # use tilegrad::{AttentionOptions, Device, Tensor};
    /// let x = Tensor::randn([2, 4, 5, 8], &Device::cpu())?;
    /// let shared = x.slice(1, ..2)?;
    /// assert_eq!(x.attention(&shared, &shared, AttentionOptions::new().causal(true))?.shape(), [2, 4, 5, 8]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[doc(alias = "scaled_dot_product_attention")]
    #[track_caller]
    pub fn attention(&self, keys: &Self, values: &Self, options: AttentionOptions) -> Result<Self> {
        let given = [self, keys, values];
        let optional = [&options.visible, &options.key_lengths, &options.bias].into_iter().flatten();
        op("attention", &given.into_iter().chain(optional).collect::<Vec<_>>(), || {
            let (problem, shape) = Problem::new(given, &options)?;
            attend(&problem)?.reshaped(&shape)
        })
    }
}

fn attend(problem: &Problem) -> Result<Tensor> {
    let inputs = problem.inputs();
    if !will_track(&inputs)
        && let Some(result) = decode::attend(problem)?
    {
        return Ok(result);
    }
    let (fused, Attended { result, top, log_total }) = no_grad(|| match Fused::forward(problem)? {
        Some((fused, attended)) => Ok((Some(fused), attended)),
        None => Blocks::new(problem)?.forward().map(|attended| (None, attended)),
    })?;
    // The rule must not own the inputs' steps: a long chain of them would be dropped by recursion.
    let settings = problem.with_inputs(&inputs.iter().map(|x| x.detach()).collect::<Vec<_>>());
    let rule = Rule::own(Reads::Both, move |context| {
        let attended = Attended { result: context.result()?, top: top.clone(), log_total: log_total.clone() };
        gradients(context, &settings, fused.as_ref(), attended)
    });
    Ok(result.made_by(rule, &inputs))
}

fn gradients(context: &Context, settings: &Problem, fused: Option<&Fused>, kept: Attended) -> Result<Contributions> {
    let inputs = (0..context.wanted.len()).map(|place| context.input(place)).collect::<Result<Vec<_>>>()?;
    // What is added to all of a query's scores changes none of its weights.
    let of_bias = context.wanted.get(3) == Some(&true) && inputs[3].shape()[3] > 1;
    let by_kernels = fused.filter(|_| !is_tracking()).map(|fused| fused.backward(&kept.result, context.dy, of_bias));
    let found = match by_kernels.transpose()?.flatten() {
        Some(found) => found,
        None => {
            let problem = settings.with_inputs(&inputs);
            let blocks = Blocks::new(&problem)?;
            // What the forward pass kept has no gradient of its own, which a second derivative needs.
            blocks.backward(&if is_tracking() { blocks.forward()? } else { kept }, context.dy, of_bias)?
        }
    };
    context.each(|place| Ok(found.get(place).cloned().unwrap_or_else(|| inputs[place].zeros_like())))
}
