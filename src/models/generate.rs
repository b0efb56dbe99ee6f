//! Writing a token at a time.

use super::{LanguageModel, Sampling};
use crate::nn::KvCache;
use crate::{Error, Result, Tensor};

/// The new tokens from [`LanguageModel::generate`]. Each is worked out when it is
/// asked for.
#[derive(Debug)]
#[must_use]
pub struct Generation<'a> {
    model: &'a LanguageModel,
    cache: KvCache,
    sampling: Sampling,
    /// The tokens in the context. The cache holds the first of them.
    context: Vec<i32>,
    left: usize,
    /// How many of them stay when it fills, and how many others have been dropped.
    kept: usize,
    forgotten: usize,
    stop_tokens: Vec<i32>,
}

impl LanguageModel {
    /// Goes on from `prompt` for `count` tokens, or until a [stop token](Self::stop_tokens), which is then the last
    /// one given. When the context fills, its older half is forgotten, but for a start token.
    pub fn generate(&self, prompt: &[i32], count: usize, sampling: Sampling) -> Result<Generation<'_>> {
        let (len, context) = (prompt.len(), self.context_length());
        if len == 0 {
            return Err(invalid("the prompt is empty".into()));
        }
        if len > context {
            return Err(invalid(format!("the prompt's {len} tokens are past the context length, {context}")));
        }
        sampling.check()?;
        let cache = KvCache::new(len.saturating_add(count).min(context));
        let (kept, stop_tokens) = (usize::from(self.start_token() == Some(prompt[0])), self.stop_tokens().to_vec());
        Ok(Generation {
            kept,
            forgotten: 0,
            stop_tokens,
            model: self,
            cache,
            sampling,
            context: prompt.to_vec(),
            left: count,
        })
    }
}

impl Generation<'_> {
    /// Never forgets the prompt's first `count` tokens, such as its system text, as far as they leave room to go on.
    pub fn keeping(self, count: usize) -> Self {
        Self { kept: self.kept.max(count), ..self }
    }

    /// Also stops at these tokens, such as the end of a turn.
    pub fn stopping_at(mut self, tokens: impl IntoIterator<Item = i32>) -> Self {
        self.stop_tokens.extend(tokens);
        self
    }

    /// How many tokens have been forgotten so far, since the context was full.
    pub fn forgotten(&self) -> usize {
        self.forgotten
    }

    fn choose_next(&mut self) -> Result<i32> {
        let capacity = self.cache.capacity();
        if self.context.len() > capacity {
            let kept = self.kept.min(capacity.saturating_sub(2));
            self.forgotten += self.context.drain(kept..self.context.len() - (capacity - kept).div_ceil(2)).len();
            self.cache.clear();
        }
        let unread = &self.context[self.cache.len()..];
        let tokens =
            Tensor::from_slice(unread, [1, unread.len()], self.model.outline().embedding.weight.value().device())?;
        // The read starts the work, which includes the cache's: one plan, and four bytes back.
        let token = self.cache.extend_and_read(unread.len(), |cache| {
            let choice = self.sampling.choose(&self.model.last_logits(&tokens, cache)?)?;
            choice.item::<i32>()
        })?;
        if token < 0 {
            return Err(invalid("the logits are not finite: the weights are damaged, or f16 overflowed".into()));
        }
        self.context.push(token);
        Ok(token)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<i32>;

    fn next(&mut self) -> Option<Result<i32>> {
        self.left = self.left.checked_sub(1)?;
        let token = self.choose_next();
        if !matches!(token, Ok(token) if !self.stop_tokens.contains(&token)) {
            self.left = 0;
        }
        Some(token)
    }
}

fn invalid(message: String) -> Error {
    Error::invalid("generate", message)
}
