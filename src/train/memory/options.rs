//! The memory savings, in the order that they are tried.

use crate::Result;
use crate::error::require;
use crate::nn::{MemoryPlan, Workload};
use crate::setting::{MICRO_BATCH, OFFLOAD, RECOMPUTE, STREAM_LAYERS};

/// More tokens in a micro-batch would make no device faster.
const MAX_TOKENS: usize = 1 << 17;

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
            tokens_per_upload: workload.tokens_per_upload(),
            ..plan
        };
        if let Some(tokens) = workload.tokens.filter(|_| workload.can_split_batches) {
            let examples = plan.micro_batch.min(MAX_TOKENS.div_ceil(tokens.max(1)));
            let most = workload.sequences_in(examples).saturating_mul(tokens);
            match workload.rows {
                Some(lengths) if self.micro_batch.is_none() => plan.row_tokens = lengths.usual.min(most),
                Some(_) => plan.row_tokens = most,
                None => plan.micro_batch = examples,
            }
        }
        Ok(plan)
    }

    /// `plan` with one more saving, if there is one. If that is streaming, it is of about `excess` bytes.
    pub(crate) fn next_smaller(&self, plan: MemoryPlan, workload: &Workload, excess: u64) -> Option<MemoryPlan> {
        if plan.selective_blocks > 0 {
            return Some(plan.keeping(workload, (plan.selective_blocks + plan.kept_blocks) / 2));
        }
        let shortest = workload.rows.map_or(0, |lengths| lengths.shortest);
        self.with_smaller_batches(plan, workload, shortest)
            .or_else(|| self.with_shorter_rows_for_experts(plan, workload))
            .or_else(|| self.with_less_on_the_device(plan, workload, excess))
            .or_else(|| with_fewer_tokens_per_upload(plan, workload))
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
        let Some(longest) = workload.tokens.filter(|_| workload.rows.is_some()) else {
            return (plan.micro_batch > 1).then(|| MemoryPlan { micro_batch: plan.micro_batch.div_ceil(2), ..plan });
        };
        // A mixture's rows are long, and hold many examples.
        let row_tokens = (plan.row_tokens / 2).next_multiple_of(if workload.has_experts { 256 } else { longest });
        let row_tokens = row_tokens.min(plan.row_tokens.saturating_sub(longest)).max(shortest).max(longest);
        (row_tokens < plan.row_tokens).then_some(MemoryPlan { row_tokens, ..plan })
    }

    /// Once all of a mixture's experts are streamed, shorter rows cost less than streaming what every token needs.
    fn with_shorter_rows_for_experts(&self, plan: MemoryPlan, workload: &Workload) -> Option<MemoryPlan> {
        let streams_all_experts = workload.has_experts && plan.stream_layers == workload.layers;
        self.with_smaller_batches(plan, workload, 0).filter(|_| streams_all_experts)
    }

    /// `plan`, which streams some blocks, with about `excess` bytes fewer on the device. `None` if that would cost much time.
    pub(super) fn with_room_for_buffers(
        &self,
        plan: MemoryPlan,
        workload: &Workload,
        excess: u64,
    ) -> Option<MemoryPlan> {
        if (1..workload.layers).contains(&plan.stream_layers) {
            self.with_more_streamed(plan, workload, excess)
        } else {
            self.with_shorter_rows_for_experts(plan, workload)
        }
    }

    /// Whether spare memory may be spent on keeping activations.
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
        self.with_more_streamed(plan, workload, excess)
    }

    fn with_more_streamed(&self, plan: MemoryPlan, workload: &Workload, excess: u64) -> Option<MemoryPlan> {
        let layer_bytes = workload.streamable_layer_bytes?;
        let keeps_weights_for_backward = workload.can_checkpoint && !plan.recompute;
        if self.stream_layers.is_some() || keeps_weights_for_backward || plan.stream_layers > workload.layers {
            return None;
        }
        let more = excess.div_ceil(layer_bytes.max(1)).clamp(1, workload.layers.max(1) as u64) as usize;
        // The embedding and the LM head are uploaded for every chunk of the loss, so they go after every block has.
        let most = workload.layers.max(plan.stream_layers + 1);
        Some(MemoryPlan { stream_layers: (plan.stream_layers + more).min(most), ..plan })
    }
}

/// `plan` with half as many micro-batches to an upload, whose activations all wait on the host together.
pub(crate) fn with_fewer_tokens_per_upload(plan: MemoryPlan, workload: &Workload) -> Option<MemoryPlan> {
    let shares_uploads = workload.can_share_uploads && plan.stream_layers > 0;
    let has_several = plan.tokens_at_once(workload).is_some_and(|tokens| plan.tokens_per_upload > tokens);
    (shares_uploads && has_several).then_some(MemoryPlan { tokens_per_upload: plan.tokens_per_upload / 2, ..plan })
}

impl MemoryPlan {
    /// The dial of recomputation, from 0 to twice the blocks. Expensive tensors save the most for their size, so every
    /// block keeps those before any keeps the rest.
    pub(super) fn keeping(self, workload: &Workload, level: usize) -> Self {
        Self {
            selective_blocks: level.min(workload.layers),
            kept_blocks: level.saturating_sub(workload.layers),
            ..self
        }
    }
}

/// A plan in words.
pub fn describe(plan: &MemoryPlan, workload: &Workload) -> String {
    let mut parts = vec![match workload.tokens {
        Some(_) if workload.rows.is_some() => format!("packed rows of up to {} tokens", plan.row_tokens),
        Some(tokens) => format!("micro-batches of {} × {tokens} tokens", plan.micro_batch),
        None => format!("micro-batches of {}", plan.micro_batch),
    }];
    let Workload { layers, .. } = workload;
    match (plan.selective_blocks, plan.kept_blocks) {
        _ if !plan.recompute => {}
        (0, _) => parts.push("gradient checkpointing".into()),
        (selective, 0) => parts.push(format!("gradient checkpointing, selective in {selective} of {layers} blocks")),
        (_, kept) => parts.push(format!("selective gradient checkpointing of {} of {layers} blocks", layers - kept)),
    }
    if plan.offload {
        parts.push("activations offloaded to the host".into());
    }
    if plan.stream_layers > workload.layers {
        parts.push("every frozen matrix streamed from the host".into());
    } else if plan.stream_layers > 0 {
        let whose = if workload.has_experts { "the experts of " } else { "" };
        parts.push(format!("{whose}{} of {layers} layers streamed from the host", plan.stream_layers));
    }
    if plan.tokens_per_upload < workload.tokens_per_upload() {
        parts.push(format!("an upload for every {} tokens", plan.tokens_per_upload));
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
