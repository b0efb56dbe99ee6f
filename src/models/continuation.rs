//! A text that is being continued, and the rules for when it ends.

use super::LanguageModel;
use super::logit_bias::LogitBias;
use crate::{Error, Result, Tensor};

#[derive(Debug, Default)]
pub struct Continuation {
    /// The tokens in the context window.
    pub tokens: Vec<i32>,
    pub stop_tokens: Vec<i32>,
    /// The most tokens that are still to come.
    pub remaining: usize,
    /// Those that were dropped as the window filled.
    pub dropped: Vec<i32>,
    /// How many of the first tokens stay then.
    kept: usize,
    bias: LogitBias,
}

impl Continuation {
    /// For up to `count` tokens after `prompt`.
    pub fn new(model: &LanguageModel, prompt: &[i32], count: usize) -> Result<Self> {
        let len = prompt.len();
        let context = model.context_length();
        if len == 0 {
            return Err(invalid("the prompt is empty".into()));
        }
        if len > context {
            return Err(invalid(format!("the prompt's {len} tokens are past the context length, {context}")));
        }
        let bias = match &model.generation {
            Some(settings) => LogitBias::read(settings, model.vocab_size(), model.stop_tokens(), len)?,
            None => LogitBias::default(),
        };
        Ok(Self {
            tokens: prompt.to_vec(),
            stop_tokens: model.stop_tokens().to_vec(),
            remaining: count,
            dropped: Vec::new(),
            kept: usize::from(model.bos_token() == Some(prompt[0])),
            bias,
        })
    }

    /// With none of the model's generation settings.
    pub fn unbiased(self, stop_tokens: &[i32]) -> Self {
        Self { bias: LogitBias::default(), stop_tokens: stop_tokens.to_vec(), ..self }
    }

    pub fn keep(&mut self, count: usize) {
        self.kept = self.kept.max(count);
    }

    /// The most tokens that its window will hold.
    pub fn longest(&self, model: &LanguageModel) -> usize {
        self.tokens.len().saturating_add(self.remaining).min(model.context_length())
    }

    /// Whether it has LongRoPE's long factors.
    pub fn is_long(&self, model: &LanguageModel) -> bool {
        model.decoder.longrope_threshold().is_some_and(|threshold| self.tokens.len() > threshold)
    }

    /// Drops the older half of the tokens that are not kept, if there are more than `context`, and says whether it did.
    pub fn shift_if_full(&mut self, context: usize) -> bool {
        let is_full = self.tokens.len() > context;
        if is_full {
            let kept = self.kept.min(context.saturating_sub(2));
            let newer_half = (context - kept).div_ceil(2);
            self.dropped.extend(self.tokens.drain(kept..self.tokens.len() - newer_half));
        }
        is_full
    }

    /// What is added to the next token's logits, if anything. Call it once for each token.
    pub fn next_bias(&mut self, model: &LanguageModel) -> Result<Option<Tensor>> {
        self.bias.next(&self.tokens, &self.stop_tokens, model.device())
    }

    /// Whether it has each token of the vocabulary, for a repetition penalty.
    pub fn seen(&self, model: &LanguageModel) -> Result<Tensor> {
        let mut is_seen = vec![false; model.vocab_size()];
        for &token in self.tokens.iter().chain(&self.dropped) {
            if let Some(is_seen) = is_seen.get_mut(token as usize) {
                *is_seen = true;
            }
        }
        Tensor::from_slice(&is_seen, [1, is_seen.len()], model.device())
    }

    /// Adds what [`Sampling::choose`](super::Sampling::choose) gave.
    pub fn push(&mut self, token: i32) -> Result<()> {
        if token < 0 {
            return Err(invalid("the logits are not finite: the weights are damaged, or f16 overflowed".into()));
        }
        self.tokens.push(token);
        self.remaining = if self.stop_tokens.contains(&token) { 0 } else { self.remaining - 1 };
        Ok(())
    }
}

/// `seen`, `[rows, vocabulary]`, once each row also has its one of `tokens`, `[rows, 1]`.
pub fn with_seen(seen: &Tensor, tokens: &Tensor) -> Result<Tensor> {
    seen.logical_or(Tensor::arange(0, seen.size(-1)?, 1, seen.device())?.eq(tokens))
}

pub fn common_prefix_len(first: &[i32], second: &[i32]) -> usize {
    first.iter().zip(second).take_while(|(own, other)| own == other).count()
}

fn invalid(message: String) -> Error {
    Error::invalid("generate", message)
}
