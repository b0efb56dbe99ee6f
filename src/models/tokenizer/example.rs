//! A training example: tokens with a loss mask.

use crate::models::labels::{IGNORED, padded_len};
use crate::{Device, Result, Tensor};

/// Tokens to train on, of which only some count in the loss.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Example {
    /// The tokens.
    pub tokens: Vec<i32>,
    /// The loss mask: for each token, whether the model learns to predict it.
    pub is_answer: Vec<bool>,
}

impl Example {
    /// Tokens of which the first `prompt_len` are a prompt, and the rest its answer.
    pub fn new(tokens: Vec<i32>, prompt_len: usize) -> Self {
        Self { is_answer: (0..tokens.len()).map(|place| place >= prompt_len).collect(), tokens }
    }

    /// How many tokens count in the loss. The first never does, since nothing comes before it.
    pub fn labels(&self) -> usize {
        self.is_answer.iter().skip(1).filter(|&&is_in_loss| is_in_loss).count()
    }

    /// The `time` of a [`batch`](Self::batch) in which this is the longest.
    pub fn padded_len(&self, context: usize) -> usize {
        padded_len(self.tokens.len().max(2) - 1).min(context)
    }

    /// The inputs and the labels of some examples, each i32 `[batch, time]`. A label is the next token, or -100
    /// where the loss mask is off. `time` is rounded up by 8 or by under an eighth, so that batches share plans, but is
    /// at most `context`, past which examples are truncated.
    pub fn batch<'a>(
        examples: impl IntoIterator<Item = &'a Self>,
        context: usize,
        device: &Device,
    ) -> Result<(Tensor, Tensor)> {
        let examples: Vec<&Self> = examples.into_iter().collect();
        let time = examples.iter().map(|example| example.padded_len(context)).max().unwrap_or(1);
        let mut inputs = Vec::new();
        let mut labels = Vec::new();
        for Self { tokens, is_answer } in &examples {
            // Attention is causal, so no token sees the padding.
            inputs.extend(tokens.iter().copied().chain(std::iter::repeat(0)).take(time));
            let next =
                tokens.iter().zip(is_answer).map(|(&token, &is_in_loss)| if is_in_loss { token } else { IGNORED });
            labels.extend(next.skip(1).chain(std::iter::repeat(IGNORED)).take(time));
        }
        let rows = |values: &[i32]| Tensor::from_slice(values, [examples.len(), time], device);
        Ok((rows(&inputs)?, rows(&labels)?))
    }
}
