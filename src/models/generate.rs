//! Decoding: generating a token at a time, with a KV cache.

use std::collections::BTreeSet;

use super::logit_bias::LogitBias;
use super::{LanguageModel, Sampling};
use crate::nn::KvCache;
use crate::{DType, Error, Result, Tensor};

/// The new tokens from [`LanguageModel::generate`]. Each is computed when it is asked for.
#[derive(Debug)]
#[must_use]
pub struct Generation<'a> {
    model: &'a LanguageModel,
    sequence: Sequence,
}

impl LanguageModel {
    /// Continues `prompt` for `count` tokens, or until a [stop token](Self::stop_tokens), which is then the last one
    /// given. When the context window fills, its older half is dropped, but for a BOS token. Tokens that the model's
    /// `generation_config.json` bans, as by `suppress_tokens` or `bad_words_ids`, are never chosen.
    ///
    /// A [`Session`](super::Session) does this for texts and chats.
    pub fn generate(&self, prompt: &[i32], count: usize, sampling: Sampling) -> Result<Generation<'_>> {
        let mut sequence = Sequence::default();
        sequence.start(self, prompt, count, sampling)?;
        Ok(Generation { model: self, sequence })
    }
}

impl Generation<'_> {
    /// Never drops the prompt's first `count` tokens, such as its system prompt, as far as they leave room to continue.
    pub fn keeping(mut self, count: usize) -> Self {
        self.sequence.keep(count);
        self
    }

    /// How many tokens have been dropped so far, since the context window was full.
    pub fn dropped_tokens(&self) -> usize {
        self.sequence.dropped
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<i32>;

    fn next(&mut self) -> Option<Result<i32>> {
        self.sequence.next_token(self.model)
    }
}

/// The state of decoding one sequence. Its KV cache serves the next prompt too.
#[derive(Debug)]
pub(super) struct Sequence {
    pub cache: KvCache,
    /// The tokens in the context window. The cache holds the first of them.
    tokens: Vec<i32>,
    sampling: Sampling,
    bias: LogitBias,
    pub stop_tokens: Vec<i32>,
    /// The most tokens that are still to come.
    remaining: usize,
    /// How many of the first tokens stay when the window fills.
    kept: usize,
    pub dropped: usize,
    /// For a repetition penalty: whether the text has each token of the vocabulary.
    seen: Option<Tensor>,
}

impl Default for Sequence {
    fn default() -> Self {
        Self {
            cache: KvCache::new(0),
            tokens: Vec::new(),
            sampling: Sampling::greedy(),
            bias: LogitBias::default(),
            stop_tokens: Vec::new(),
            remaining: 0,
            kept: 0,
            dropped: 0,
            seen: None,
        }
    }
}

impl Sequence {
    /// Gets ready for `count` tokens after `prompt`. The prefix that it shares with the cache needs no prefill.
    pub fn start(&mut self, model: &LanguageModel, prompt: &[i32], count: usize, sampling: Sampling) -> Result<()> {
        sampling.check()?;
        let len = prompt.len();
        let context = model.context_length();
        if len == 0 {
            return Err(invalid("the prompt is empty".into()));
        }
        if len > context {
            return Err(invalid(format!("the prompt's {len} tokens are past the context length, {context}")));
        }
        self.bias = match &model.generation {
            Some(settings) => LogitBias::read(settings, model.vocab_size(), model.stop_tokens(), len)?,
            None => LogitBias::default(),
        };
        // The last token is always read, for its logits.
        let shared = self.tokens.iter().zip(&prompt[..len - 1]).take_while(|(old, new)| old == new).count();
        // Past LongRoPE's threshold, even the first keys were rotated by other factors.
        let threshold = model.decoder.longrope_threshold().unwrap_or(usize::MAX);
        let crosses_threshold = (shared..self.cache.len()).contains(&threshold);
        self.cache.truncate(if crosses_threshold { 0 } else { shared });
        // A first prompt gets just the room that it needs. Later ones would each have the cache copied and planned again.
        let is_first = self.tokens.is_empty();
        self.cache.raise_capacity(if is_first { len.saturating_add(count).min(context) } else { context });
        self.tokens = prompt.to_vec();
        self.sampling = sampling;
        self.stop_tokens = model.stop_tokens().to_vec();
        self.remaining = count;
        self.kept = usize::from(model.bos_token() == Some(prompt[0]));
        self.dropped = 0;
        self.seen = None;
        Ok(())
    }

    pub fn keep(&mut self, count: usize) {
        self.kept = self.kept.max(count);
    }

    /// Prefills all but the prompt's last `count` tokens, and marks the cache so that recurrent states can go back there.
    pub fn mark_before_last(&mut self, model: &LanguageModel, count: usize) -> Result<()> {
        let unread = self.tokens.get(self.cache.len()..self.tokens.len().saturating_sub(count)).unwrap_or_default();
        if !unread.is_empty() {
            let tokens = Tensor::from_slice(unread, [1, unread.len()], model.device())?;
            drop(model.next_logits(&tokens, &mut self.cache)?);
            self.cache.mark();
        }
        Ok(())
    }

    /// `None` after the last token, a stop token or an error.
    pub fn next_token(&mut self, model: &LanguageModel) -> Option<Result<i32>> {
        self.remaining = self.remaining.checked_sub(1)?;
        let token = self.sample(model);
        let continues = token.as_ref().is_ok_and(|token| !self.stop_tokens.contains(token));
        if !continues {
            self.remaining = 0;
        }
        Some(token)
    }

    fn sample(&mut self, model: &LanguageModel) -> Result<i32> {
        self.shift_full_context(model.context_length());
        if let Some(threshold) = model.decoder.longrope_threshold()
            && (self.cache.len() > threshold) != (self.tokens.len() > threshold)
        {
            self.cache.clear();
        }
        let unread = &self.tokens[self.cache.len()..];
        let tokens = Tensor::from_slice(unread, [1, unread.len()], model.device())?;
        let penalty = self.sampling.penalty;
        if penalty != 1.0 {
            self.seen = Some(self.seen_with(&tokens, model)?);
        }
        let bias = self.bias.next(&self.tokens, &self.stop_tokens, model.device())?;
        // The read starts the work, which includes the cache's: one plan, and four bytes back.
        let token = self.cache.extend_and_read(unread.len(), |cache| {
            let mut logits = model.last_logits(&tokens, cache)?;
            if let Some(bias) = &bias {
                logits = logits.cast(DType::F32)?.add(bias)?;
            }
            if let Some(seen) = &self.seen {
                let wide = logits.cast(DType::F32)?;
                logits = seen.where_cond(wide.gt(0)?.where_cond(wide.div(penalty), wide.mul(penalty)), &wide)?;
            }
            let choice = self.sampling.choose(&logits)?;
            drop(logits);
            choice.item::<i32>()
        })?;
        if token < 0 {
            return Err(invalid("the logits are not finite: the weights are damaged, or f16 overflowed".into()));
        }
        self.tokens.push(token);
        Ok(token)
    }

    /// Drops the older half of the tokens that are not kept, if there are more than `context`.
    fn shift_full_context(&mut self, context: usize) {
        if self.tokens.len() > context {
            let kept = self.kept.min(context.saturating_sub(2));
            let newer_half = (context - kept).div_ceil(2);
            self.dropped += self.tokens.drain(kept..self.tokens.len() - newer_half).len();
            self.cache.clear();
        }
    }

    /// [`seen`](Self::seen), once the last of the `unread` tokens is in it.
    fn seen_with(&self, unread: &Tensor, model: &LanguageModel) -> Result<Tensor> {
        let vocabulary = model.outline().embedding.weight.shape()[0];
        if let Some(seen) = &self.seen {
            return seen.logical_or(Tensor::arange(0, vocabulary, 1, model.device())?.eq(unread.select(1, -1)));
        }
        let in_prompt: BTreeSet<usize> = self.tokens.iter().map(|&token| token as usize).collect();
        Tensor::new(Vec::from_iter((0..vocabulary).map(|token| in_prompt.contains(&token))), model.device())
    }
}

fn invalid(message: String) -> Error {
    Error::invalid("generate", message)
}
