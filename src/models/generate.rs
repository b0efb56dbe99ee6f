//! Writing a token at a time.

use std::collections::BTreeSet;

use super::{LanguageModel, Sampling};
use crate::nn::KvCache;
use crate::{DType, Error, Result, Tensor};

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
    /// For a repetition penalty: whether the text has each token of the vocabulary.
    seen: Option<Tensor>,
}

impl LanguageModel {
    /// Goes on from `prompt` for `count` tokens, or until a [stop token](Self::stop_tokens), which is then the last
    /// one given. When the context fills, its older half is forgotten, but for a start token.
    pub fn generate(&self, prompt: &[i32], count: usize, sampling: Sampling) -> Result<Generation<'_>> {
        sampling.check()?;
        let mut generation = Generation {
            kept: usize::from(self.start_token().is_some_and(|start| prompt.first() == Some(&start))),
            forgotten: 0,
            stop_tokens: self.stop_tokens().to_vec(),
            model: self,
            cache: KvCache::new(prompt.len().saturating_add(count).min(self.context_length())),
            sampling,
            context: Vec::new(),
            left: 0,
            seen: None,
        };
        generation.restart(prompt, count)?;
        Ok(generation)
    }
}

impl Generation<'_> {
    /// Goes on from another prompt. What the cache holds of its beginning is not read again. The context stays as long
    /// as the first prompt and count allowed.
    pub fn restart(&mut self, prompt: &[i32], count: usize) -> Result<()> {
        let len = prompt.len();
        let context = self.cache.capacity();
        if len == 0 {
            return Err(invalid("the prompt is empty".into()));
        }
        if len > context {
            return Err(invalid(format!("the prompt's {len} tokens are past the context length, {context}")));
        }
        self.cache.truncate(self.context.iter().zip(&prompt[..len - 1]).take_while(|(old, new)| old == new).count());
        self.context = prompt.to_vec();
        self.left = count;
        self.seen = None;
        Ok(())
    }

    /// How many tokens the cache holds, which need not be read again.
    pub fn cached(&self) -> usize {
        self.cache.len()
    }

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

    /// Reads all but the prompt's last `count` tokens, so that a recurrent model can restart from there.
    #[cfg(feature = "hub")]
    pub(super) fn mark_before(&mut self, count: usize) -> Result<()> {
        let unread = self.context.get(self.cache.len()..self.context.len().saturating_sub(count)).unwrap_or_default();
        if !unread.is_empty() && (self.cache.is_empty() || self.cache.has_states()) {
            let tokens = Tensor::from_slice(unread, [1, unread.len()], self.model.outline().embedding.weight.device())?;
            drop(self.model.next_logits(&tokens, &mut self.cache)?);
            self.cache.mark();
        }
        Ok(())
    }

    fn choose_next(&mut self) -> Result<i32> {
        let capacity = self.cache.capacity();
        if self.context.len() > capacity {
            let kept = self.kept.min(capacity.saturating_sub(2));
            self.forgotten += self.context.drain(kept..self.context.len() - (capacity - kept).div_ceil(2)).len();
            self.cache.clear();
        }
        if self
            .model
            .decoder
            .longest_short_text()
            .is_some_and(|most| (self.cache.len() > most) != (self.context.len() > most))
        {
            self.cache.clear();
        }
        let unread = &self.context[self.cache.len()..];
        let table = &self.model.outline().embedding.weight;
        let tokens = Tensor::from_slice(unread, [1, unread.len()], table.device())?;
        let penalty = self.sampling.penalty;
        self.seen = match &self.seen {
            _ if penalty == 1.0 => None,
            Some(seen) => {
                Some(seen.logical_or(Tensor::arange(0, seen.len(), 1, table.device())?.eq(tokens.select(1, -1)))?)
            }
            None => {
                let known: BTreeSet<usize> = self.context.iter().map(|&token| token as usize).collect();
                Some(Tensor::new(
                    Vec::from_iter((0..table.shape()[0]).map(|token| known.contains(&token))),
                    table.device(),
                )?)
            }
        };
        // The read starts the work, which includes the cache's: one plan, and four bytes back.
        let token = self.cache.extend_and_read(unread.len(), |cache| {
            let mut logits = self.model.last_logits(&tokens, cache)?;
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
