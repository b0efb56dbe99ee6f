//! The memory savings, in the order that they are tried.

use crate::Result;
use crate::error::require;
use crate::nn::{MemoryPlan, Workload};
use crate::setting::{MICRO_BATCH, OFFLOAD, RECOMPUTE, STREAM_LAYERS};

/// More tokens in a micro-batch would make no device faster.
const MAX_TOKENS: usize = 1 << 17;
/// In a shorter row, reading the weights takes more time than gradient checkpointing does.
const SHORT_ROW: usize = 512;
/// Every row has the streamed layers uploaded again, so they make it worth the memory of a longer one.
const STREAMED_ROW: usize = 2048;

/// The parts of a [`MemoryPlan`] that the user decides. What is `None` is left to the search.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryOptions {
    /// See [`MemoryPlan::micro_batch`].
    pub micro_batch: Option<usize>,
    /// See [`MemoryPlan::recompute`].
    pub recompute: Option<bool>,
    /// See [`MemoryPlan::offload`].
    pub offload: Option<bool>,
    /// See [`MemoryPlan::stream_layers`].
    pub stream_layers: Option<usize>,
}

impl MemoryOptions {
    pub(crate) fn check(&self) -> Result<()> {
        require!(self.micro_batch != Some(0), "{MICRO_BATCH} must be 1 or more");
        require!(
            !self.needs_recompute() || self.recompute != Some(false),
            "{OFFLOAD} and {STREAM_LAYERS} need {RECOMPUTE}"
        );
        Ok(())
    }

    /// Without it, a streamed weight would stay on the device from its use until its gradient's.
    fn needs_recompute(&self) -> bool {
        self.offload == Some(true) || self.streams()
    }

    pub(crate) fn streams(&self) -> bool {
        self.stream_layers.is_some_and(|count| count > 0)
    }

    /// For a device whose memory is host RAM, where moving things to the host saves nothing.
    pub(crate) fn on_the_cpu(self) -> Self {
        Self { offload: self.offload.or(Some(false)), stream_layers: self.stream_layers.or(Some(0)), ..self }
    }

    /// The fastest plan that they allow, before the task is known.
    pub(crate) fn fastest(&self) -> MemoryPlan {
        MemoryPlan {
            micro_batch: self.micro_batch.unwrap_or(usize::MAX),
            recompute: self.recompute.unwrap_or(self.needs_recompute()),
            offload: self.offload.unwrap_or(false),
            stream_layers: self.stream_layers.unwrap_or(0),
            staged: true,
            ..MemoryPlan::default()
        }
    }

    /// The fastest plan for `workload`, in batches of `batch`. It is an error if they ask for a saving that it lacks.
    pub(crate) fn fastest_for(&self, workload: &Workload, batch: usize) -> Result<MemoryPlan> {
        let plan = self.fastest();
        require!(
            workload.can_split_batches || plan.micro_batch >= batch,
            "{MICRO_BATCH} would change this task's result"
        );
        require!(
            workload.streamable_layer_bytes.is_some() || !self.streams(),
            "{STREAM_LAYERS} is for a task whose layers are frozen"
        );
        require!(workload.can_checkpoint || !plan.recompute, "{RECOMPUTE} is for a task that has blocks to checkpoint");
        let mut plan = MemoryPlan {
            micro_batch: plan.micro_batch.min(batch),
            stream_layers: plan.stream_layers.min(workload.layers + 1),
            ..plan
        };
        if let Some(tokens) = workload.tokens.filter(|_| workload.can_split_batches) {
            let examples = plan.micro_batch.min(MAX_TOKENS.div_ceil(tokens.max(1)));
            match workload.row_tokens {
                Some(_) => plan.row_tokens = examples * tokens,
                None => plan.micro_batch = examples,
            }
        }
        Ok(plan)
    }

    /// `plan` with one more saving, if there is one. If that is streaming, it is of about `excess` bytes.
    pub(crate) fn next_smaller(&self, plan: MemoryPlan, workload: &Workload, excess: u64) -> Option<MemoryPlan> {
        if plan.kept_tokens > 0 {
            let kept_tokens = if plan.kept_blocks(workload) > 1 { plan.kept_tokens / 2 } else { 0 };
            return Some(MemoryPlan { kept_tokens, ..plan });
        }
        let is_streaming_by_need = plan.stream_layers > 0 && self.stream_layers.is_none();
        let smaller = self.with_smaller_batches(plan, workload, SHORT_ROW).filter(|_| !is_streaming_by_need);
        smaller
            .or_else(|| self.with_less_on_the_device(plan, workload, excess))
            .or_else(|| self.with_smaller_batches(plan, workload, 0))
    }

    /// `plan` with about half as much in a micro-batch, but with packed rows of at least `shortest` tokens.
    pub(super) fn with_smaller_batches(
        &self,
        plan: MemoryPlan,
        workload: &Workload,
        shortest: usize,
    ) -> Option<MemoryPlan> {
        if !workload.can_split_batches || self.micro_batch.is_some() {
            return None;
        }
        let Some((longest, usual)) = workload.tokens.zip(workload.row_tokens) else {
            return (plan.micro_batch > 1).then(|| MemoryPlan { micro_batch: plan.micro_batch.div_ceil(2), ..plan });
        };
        let halved = (plan.row_tokens / longest).div_ceil(2).max(shortest.div_ceil(longest)).max(1) * longest;
        let row_tokens = if plan.row_tokens > usual { usual } else { halved };
        (row_tokens < plan.row_tokens).then_some(MemoryPlan { row_tokens, ..plan })
    }

    /// Whether spare memory may be spent on keeping some blocks' activations.
    pub(super) fn may_keep_blocks(&self, plan: &MemoryPlan, workload: &Workload) -> bool {
        let is_all_on_the_device = !plan.offload && plan.stream_layers == 0;
        workload.can_keep_blocks && plan.recompute && self.recompute.is_none() && is_all_on_the_device
    }

    fn with_less_on_the_device(&self, plan: MemoryPlan, workload: &Workload, excess: u64) -> Option<MemoryPlan> {
        if workload.can_checkpoint && self.recompute.is_none() && !plan.recompute {
            return Some(MemoryPlan { recompute: true, ..plan });
        }
        if workload.can_chunk_logits && plan.logit_bytes == MemoryPlan::default().logit_bytes {
            return Some(MemoryPlan { logit_bytes: plan.logit_bytes / 4, ..plan });
        }
        if plan.recompute && self.offload.is_none() && !plan.offload {
            return Some(MemoryPlan { offload: true, ..plan });
        }
        let layer_bytes = workload.streamable_layer_bytes?;
        let keeps_weights_for_backward = workload.can_checkpoint && !plan.recompute;
        if self.stream_layers.is_some() || keeps_weights_for_backward || plan.stream_layers > workload.layers {
            return None;
        }
        let more = excess.div_ceil(layer_bytes.max(1)).clamp(1, workload.layers.max(1) as u64) as usize;
        // The embedding and the LM head are uploaded for every chunk of the loss, so they go after every block has.
        let most = workload.layers.max(plan.stream_layers + 1);
        let row_tokens = match workload.tokens.zip(workload.row_tokens).filter(|_| self.micro_batch.is_none()) {
            Some((_, usual)) if usual <= STREAMED_ROW => usual,
            Some((longest, _)) => (STREAMED_ROW / longest).max(1) * longest,
            None => plan.row_tokens,
        };
        Some(MemoryPlan { stream_layers: (plan.stream_layers + more).min(most), row_tokens, ..plan })
    }
}

/// A plan in words.
pub fn describe(plan: &MemoryPlan, workload: &Workload) -> String {
    let mut parts = vec![match workload.tokens {
        Some(_) if workload.row_tokens.is_some() => format!("packed rows of up to {} tokens", plan.row_tokens),
        Some(tokens) => format!("micro-batches of {} × {tokens} tokens", plan.micro_batch),
        None => format!("micro-batches of {}", plan.micro_batch),
    }];
    match plan.kept_blocks(workload) {
        _ if !plan.recompute => {}
        0 => parts.push("gradient checkpointing".into()),
        kept => {
            parts.push(format!("gradient checkpointing of {} of {} blocks", workload.layers - kept, workload.layers))
        }
    }
    if plan.offload {
        parts.push("activations offloaded to the host".into());
    }
    if plan.stream_layers > workload.layers {
        parts.push("every frozen matrix streamed from the host".into());
    } else if plan.stream_layers > 0 {
        parts.push(format!("{} of {} layers streamed from the host", plan.stream_layers, workload.layers));
    }
    parts.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_savings_come_cheapest_first_and_end() {
        let workload = Workload {
            can_split_batches: true,
            can_checkpoint: true,
            can_chunk_logits: true,
            layers: 3,
            streamable_layer_bytes: Some(10),
            ..Workload::default()
        };
        let options = MemoryOptions::default();
        let first = options.fastest_for(&workload, 3).unwrap();
        let plans = std::iter::successors(Some(first), |&plan| options.next_smaller(plan, &workload, 15));
        let seen =
            Vec::from_iter(plans.map(|plan| (plan.micro_batch, plan.recompute, plan.offload, plan.stream_layers)));
        let expected = [
            (3, false, false, 0),
            (2, false, false, 0),
            (1, false, false, 0),
            (1, true, false, 0),
            (1, true, false, 0),
            (1, true, true, 0),
            (1, true, true, 2),
            (1, true, true, 3),
            (1, true, true, 4),
        ];
        assert_eq!(seen, expected);
        assert_eq!(options.next_smaller(first, &Workload::default(), 15), None);
    }
}
