//! Scaled dot-product attention and its gradient. The op chooses between the decoding kernel, flash attention and the
//! composed form.

use super::Tensor;
use super::call::op;
use super::fast::attention::problem::{Attended, Problem};
use super::fast::attention::{AttentionOptions, Blocks, FlashAttention};
use super::fast::decode;
use super::tape::{Context, Contributions, Reads, Rule, is_tracking, no_grad, will_track};
use crate::Result;

impl Tensor {
    /// Scaled dot-product attention, `softmax(self · keysᵀ / √width) · values`, for queries `[…, queries, width]`, keys
    /// `[…, keys, width]` and values `[…, keys, out]`. As in flash attention, memory grows linearly with the length,
    /// forward and backward. Scores and sums are f32.
    ///
    /// The leading axes broadcast. In `[batch, heads, time, width]` the keys and values may also have fewer heads than
    /// the queries (grouped-query attention): each KV head then serves an equal group of consecutive query heads.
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
        let optional = [&options.visible, &options.key_lengths, &options.bias, &options.sinks].into_iter().flatten();
        let optional = optional.chain(options.tree.as_ref().map(|tree| &tree.table));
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
    let (flash, Attended { result, row_max, log_total }) = no_grad(|| match FlashAttention::forward(problem)? {
        Some((flash, attended)) => Ok((Some(flash), attended)),
        None => Blocks::new(problem)?.forward().map(|attended| (None, attended)),
    })?;
    // The rule must not own the inputs' tape steps: dropping a long chain of them would recurse.
    let settings = problem.with_inputs(&inputs.iter().map(|x| x.detach()).collect::<Vec<_>>());
    let rule = Rule::own(Reads::Both, move |context| {
        let attended = Attended { result: context.result()?, row_max: row_max.clone(), log_total: log_total.clone() };
        gradients(context, &settings, flash.as_ref(), attended)
    });
    Ok(result.made_by(rule, &inputs))
}

fn gradients(
    context: &Context,
    settings: &Problem,
    flash: Option<&FlashAttention>,
    saved: Attended,
) -> Result<Contributions> {
    let inputs = (0..context.wanted.len()).map(|index| context.input(index)).collect::<Result<Vec<_>>>()?;
    // A bias that is the same for every key cancels in the softmax, so its gradient is zero.
    let wants_bias = context.wanted.get(3) == Some(&true) && inputs[3].shape()[3] > 1;
    let problem = settings.with_inputs(&inputs);
    // The saved forward results are not on the tape, so a second derivative recomputes them.
    let attended = if is_tracking() { Blocks::new(&problem)?.forward()? } else { saved };
    let from_kernels =
        flash.filter(|_| !is_tracking()).map(|flash| flash.backward(&attended.result, context.dy, wants_bias));
    let found = match from_kernels.transpose()?.flatten() {
        Some(found) => found,
        None => Blocks::new(&problem)?.backward(&attended, context.dy, wants_bias)?,
    };
    context.each(|index| match &problem.sinks {
        Some(sinks) if index + 1 == inputs.len() => attended.sink_gradient(sinks, context.dy),
        _ => Ok(found.get(index).cloned().unwrap_or_else(|| inputs[index].zeros_like())),
    })
}
