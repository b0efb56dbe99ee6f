//! Tokens whose loss is on their answers.

use crate::{Device, Result, Tensor};

/// The label that cross-entropy leaves out.
const IGNORED: i32 = -100;

/// Tokens to train on, of which only some count in the loss.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Example {
    /// The tokens.
    pub tokens: Vec<i32>,
    /// For each token, whether the model is to learn to write it.
    pub is_answer: Vec<bool>,
}

impl Example {
    /// Tokens of which the first `given` are a prompt, and the rest its answer.
    pub fn new(tokens: Vec<i32>, given: usize) -> Self {
        Self { is_answer: (0..tokens.len()).map(|place| place >= given).collect(), tokens }
    }

    /// How many tokens count in the loss. The first never does, since nothing comes before it.
    pub fn labels(&self) -> usize {
        self.is_answer.iter().skip(1).filter(|&&counts| counts).count()
    }

    /// The inputs and the labels of some examples, each i32 `[batch, time]`. A label is the next token, or -100
    /// where that is no part of an answer. `time` is 16, 32, 48, 64, 96, 128, 192…, so that batches share plans, but
    /// at most `context`, past which examples are cut.
    pub fn batch<'a>(
        examples: impl IntoIterator<Item = &'a Self>,
        context: usize,
        device: &Device,
    ) -> Result<(Tensor, Tensor)> {
        let examples: Vec<&Self> = examples.into_iter().collect();
        let longest = examples.iter().map(|example| example.tokens.len()).max().unwrap_or(0).max(2) - 1;
        let time = longest.next_multiple_of((longest.next_power_of_two() / 4).max(16)).min(context);
        let (mut inputs, mut labels) = (Vec::new(), Vec::new());
        for Self { tokens, is_answer } in &examples {
            // No token sees the padding, which comes after it.
            inputs.extend(tokens.iter().copied().chain(std::iter::repeat(0)).take(time));
            let next = tokens.iter().zip(is_answer).map(|(&token, &counts)| if counts { token } else { IGNORED });
            labels.extend(next.skip(1).chain(std::iter::repeat(IGNORED)).take(time));
        }
        let rows = |values: &[i32]| Tensor::from_slice(values, [examples.len(), time], device);
        Ok((rows(&inputs)?, rows(&labels)?))
    }
}
