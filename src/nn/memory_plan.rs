//! How a step trades time for memory.

use crate::{Result, Tensor, checkpoint, checkpoint_on_host};

/// The memory savings of a step. None of them changes its result.
///
/// The trainer searches for the fastest plan that fits the device, and a model follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryPlan {
    /// How many of the longest examples go through the model at once. Their gradients are accumulated.
    pub micro_batch: usize,
    /// If they are packed into a row, the most tokens in that.
    pub row_tokens: usize,
    /// Gradient checkpointing: each block's activations are recomputed in the backward pass.
    pub recompute: bool,
    /// Selective checkpointing: so many of the last blocks keep their [expensive](Tensor::expensive) tensors.
    pub selective_blocks: usize,
    /// So many of those keep all their activations.
    pub kept_blocks: usize,
    /// Gradient checkpointing with activation offloading: each block's input also waits in host RAM.
    pub offload: bool,
    /// The most bytes of logits that a language model's loss makes at once.
    pub logit_bytes: usize,
    /// Layer streaming: this many frozen blocks stay in host RAM, and are uploaded as they are used. One past the last
    /// block takes the LM head too.
    pub stream_layers: usize,
    /// Frozen tables that are only looked up stay in host RAM, and just their rows are sent. Streaming layers implies it.
    pub stream_embeddings: bool,
    /// Micro-batches with up to so many tokens in all share one upload of each streamed layer.
    pub tokens_per_upload: usize,
    /// Whether each block is [staged](Tensor::staged), so that all share a few small plans. Streaming implies it.
    pub staged: bool,
}

/// No savings, but for the chunks of logits.
impl Default for MemoryPlan {
    fn default() -> Self {
        Self {
            micro_batch: usize::MAX,
            row_tokens: usize::MAX,
            recompute: false,
            selective_blocks: 0,
            kept_blocks: 0,
            offload: false,
            logit_bytes: 120 << 20,
            stream_layers: 0,
            stream_embeddings: false,
            tokens_per_upload: 1 << 14,
            staged: false,
        }
    }
}

impl MemoryPlan {
    /// Runs one block of a model on `x`, with the checkpointing that the plan asks for.
    pub fn run_block(
        &self,
        x: &Tensor,
        block: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        let y = if self.offload {
            checkpoint_on_host(&[x], move |inputs| block(&inputs[0]))
        } else if self.recompute {
            checkpoint(&[x], move |inputs| block(&inputs[0]))
        } else {
            block(x)
        };
        self.end_block(y?)
    }

    /// The most tokens in a micro-batch of `workload`, if its examples are sequences.
    pub fn tokens_at_once(&self, workload: &Workload) -> Option<usize> {
        Some(workload.tokens?.saturating_mul(workload.sequences_in(self.micro_batch)).min(self.row_tokens))
    }

    /// How many examples go through the model at once: all of a usual step's if they fit a row, and otherwise so many of the
    /// longest.
    pub fn examples_at_once(&self, workload: &Workload) -> usize {
        match workload.tokens.zip(workload.rows) {
            Some((longest, lengths)) if self.row_tokens < lengths.usual => {
                (self.row_tokens / workload.sequences_in(1).saturating_mul(longest)).clamp(1, self.micro_batch)
            }
            _ => self.micro_batch,
        }
    }

    /// Stages the result `y` of a block, if the plan asks for that.
    pub fn end_block(&self, y: Tensor) -> Result<Tensor> {
        if self.staged || self.stream_layers > 0 { y.staged() } else { Ok(y) }
    }
}

/// The savings that a model and its examples allow. The default allows none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Workload {
    /// Whether micro-batches give the result of a whole batch. With batch norm or in-batch negatives they do not.
    pub can_split_batches: bool,
    /// Whether its blocks go through [`MemoryPlan::run_block`], and have a backward pass.
    pub can_checkpoint: bool,
    /// Whether it follows [`MemoryPlan::selective_blocks`] and [`MemoryPlan::kept_blocks`].
    pub can_keep_blocks: bool,
    /// Whether it follows [`MemoryPlan::logit_bytes`].
    pub can_chunk_logits: bool,
    /// The number of its blocks.
    pub layers: usize,
    /// The mean size of a block's weights, if they are frozen and can be streamed.
    pub streamable_layer_bytes: Option<u64>,
    /// Whether those weights are routed experts, and the rest of a block is streamed only after them all.
    pub has_experts: bool,
    /// The length of the longest example, if they are sequences.
    pub tokens: Option<usize>,
    /// Set if it packs them, and follows [`MemoryPlan::row_tokens`].
    pub rows: Option<RowLengths>,
    /// Whether it follows [`MemoryPlan::tokens_per_upload`].
    pub can_share_uploads: bool,
    /// Set if each example becomes so many sequences of up to `tokens`, which need not go through the model together.
    pub samples: Option<usize>,
}

impl Workload {
    /// The most tokens that are worth an upload of their own. Their activations all wait together, so it is no more than a step's.
    pub fn tokens_per_upload(&self) -> usize {
        MemoryPlan::default().tokens_per_upload.min(self.rows.map_or(usize::MAX, |lengths| lengths.most))
    }

    /// How many sequences so many `examples` become.
    pub fn sequences_in(&self, examples: usize) -> usize {
        examples.saturating_mul(self.samples.unwrap_or(1))
    }
}

/// The lengths of packed rows that suit some examples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLengths {
    /// One that holds nearly any step's examples.
    pub usual: usize,
    /// The shortest that costs little more: it splits few steps, and repeats few shared prefixes.
    pub shortest: usize,
    /// The mean of a step's tokens.
    pub mean: usize,
    /// More tokens than a step is likely to have, ever.
    pub most: usize,
}
