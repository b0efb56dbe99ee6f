//! Decoding: generating a token at a time, with a KV cache.

use super::continuation::{Continuation, common_prefix_len, with_seen};
use super::{LanguageModel, Sampling};
use crate::nn::KvCache;
use crate::{Result, Tensor};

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
        sequence.start(self, Continuation::new(self, prompt, count)?, sampling)?;
        Ok(Generation { model: self, sequence })
    }
}

impl Generation<'_> {
    /// Never drops the prompt's first `count` tokens, such as its system prompt, as far as they leave room to continue.
    pub fn keeping(mut self, count: usize) -> Self {
        self.sequence.text.keep(count);
        self
    }

    /// How many tokens have been dropped so far, since the context window was full.
    pub fn dropped_tokens(&self) -> usize {
        self.sequence.text.dropped.len()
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
    /// It holds the first tokens of the text.
    pub cache: KvCache,
    pub text: Continuation,
    sampling: Sampling,
    /// For a repetition penalty: whether the text has each token of the vocabulary.
    seen: Option<Tensor>,
}

impl Default for Sequence {
    fn default() -> Self {
        Self { cache: KvCache::new(0), text: Continuation::default(), sampling: Sampling::greedy(), seen: None }
    }
}

impl Sequence {
    /// Gets ready for `text`. The prefix that it shares with the cache needs no prefill.
    pub fn start(&mut self, model: &LanguageModel, text: Continuation, sampling: Sampling) -> Result<()> {
        sampling.check()?;
        // The last token is always read, for its logits.
        let shared = common_prefix_len(&self.text.tokens, &text.tokens[..text.tokens.len() - 1]);
        // Past LongRoPE's threshold, even the first keys were rotated by other factors.
        let threshold = model.decoder.longrope_threshold().unwrap_or(usize::MAX);
        let crosses_threshold = (shared..self.cache.len()).contains(&threshold);
        self.cache.truncate(if crosses_threshold { 0 } else { shared });
        // A first prompt gets just the room that it needs. Later ones would each have the cache copied and planned again.
        let is_first = self.text.tokens.is_empty();
        self.cache.raise_capacity(if is_first { text.longest(model) } else { model.context_length() });
        self.text = text;
        self.sampling = sampling;
        self.seen = None;
        Ok(())
    }

    /// Prefills all but the prompt's last `count` tokens, and marks the cache so that recurrent states can go back there.
    pub fn mark_before_last(&mut self, model: &LanguageModel, count: usize) -> Result<()> {
        let tokens = &self.text.tokens;
        if model.prefill(&tokens[..tokens.len().saturating_sub(count)], &mut self.cache)? > 0 {
            self.cache.mark();
        }
        Ok(())
    }

    /// `None` after the last token, a stop token or an error.
    pub fn next_token(&mut self, model: &LanguageModel) -> Option<Result<i32>> {
        (self.text.remaining > 0).then(|| self.sample(model).inspect_err(|_| self.text.remaining = 0))
    }

    fn sample(&mut self, model: &LanguageModel) -> Result<i32> {
        let was_long = model.decoder.longrope_threshold().is_some_and(|threshold| self.cache.len() > threshold);
        if self.text.shift_if_full(model.context_length()) || self.text.is_long(model) != was_long {
            self.cache.clear();
        }
        let unread = &self.text.tokens[self.cache.len()..];
        let tokens = Tensor::from_slice(unread, [1, unread.len()], model.device())?;
        if self.sampling.penalty != 1.0 {
            self.seen = Some(match &self.seen {
                Some(seen) => with_seen(seen, &tokens.slice(1, unread.len() - 1..)?)?,
                None => self.text.seen(model)?,
            });
        }
        let bias = self.text.next_bias(model)?;
        // The read starts the work, which includes the cache's: one plan, and four bytes back.
        let token = self.cache.extend_and_read(tokens.len(), |cache| {
            let logits =
                self.sampling.adjusted(model.last_logits(&tokens, cache)?, bias.as_ref(), self.seen.as_ref())?;
            let choice = self.sampling.choose(&logits)?;
            drop(logits);
            choice.item::<i32>()
        })?;
        self.text.push(token)?;
        Ok(token)
    }
}

impl LanguageModel {
    /// Reads those of `tokens` that come after the ones in `cache`, and gives their number.
    pub(super) fn prefill(&self, tokens: &[i32], cache: &mut KvCache) -> Result<usize> {
        let unread = tokens.get(cache.len()..).unwrap_or_default();
        if !unread.is_empty() {
            let unread = Tensor::from_slice(unread, [1, unread.len()], self.device())?;
            let last =
                |cache: &mut KvCache| self.decoder.features(&unread, self.blocks(Some(cache), None))?.select(1, -1);
            drop(cache.extend(self.check_tokens(&unread, cache.len())?, last)?);
        }
        Ok(unread.len())
    }
}
