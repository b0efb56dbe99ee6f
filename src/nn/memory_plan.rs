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
    /// Selective checkpointing: the last blocks keep their activations all the same. It is so many tokens in all of those
    /// blocks together, so a shorter batch keeps more of them.
    pub kept_tokens: usize,
    /// Gradient checkpointing with activation offloading: each block's input also waits in host RAM.
    pub offload: bool,
    /// The most bytes of logits that a language model's loss makes at once.
    pub logit_bytes: usize,
    /// Layer streaming: this many frozen blocks stay in host RAM, and are uploaded as they are used. Any count takes the
    /// tables that are only looked up, of which just the rows are sent. One past the last block takes the LM head too.
    pub stream_layers: usize,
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
            kept_tokens: 0,
            offload: false,
            logit_bytes: 120 << 20,
            stream_layers: 0,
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
        Some(workload.tokens?.saturating_mul(self.micro_batch).min(self.row_tokens))
    }

    /// How many examples go through the model at once: all of a usual step's if they fit a row, and otherwise so many of the
    /// longest.
    pub fn examples_at_once(&self, workload: &Workload) -> usize {
        match workload.tokens.zip(workload.row_tokens) {
            Some((longest, usual)) if self.row_tokens < usual => (self.row_tokens / longest).clamp(1, self.micro_batch),
            _ => self.micro_batch,
        }
    }

    /// How many blocks keep their activations under gradient checkpointing, in the longest micro-batch of `workload`.
    pub fn kept_blocks(&self, workload: &Workload) -> usize {
        self.tokens_at_once(workload).map_or(0, |tokens| (self.kept_tokens / tokens.max(1)).min(workload.layers))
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
    /// Whether it follows [`MemoryPlan::kept_tokens`].
    pub can_keep_blocks: bool,
    /// Whether it follows [`MemoryPlan::logit_bytes`].
    pub can_chunk_logits: bool,
    /// The number of its blocks.
    pub layers: usize,
    /// The mean size of a block's weights, if they are frozen and can be streamed.
    pub streamable_layer_bytes: Option<u64>,
    /// The length of the longest example, if they are sequences.
    pub tokens: Option<usize>,
    /// If it packs them and follows [`MemoryPlan::row_tokens`], a length of row that holds nearly any step's.
    pub row_tokens: Option<usize>,
}
