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
}

impl LanguageModel {
    /// Goes on from `prompt` for `count` tokens, or until a [stop token](Self::stop_tokens), which is then the last
    /// one given. When the context fills, its older half is forgotten.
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
        Ok(Generation { model: self, cache, sampling, context: prompt.to_vec(), left: count })
    }
}

impl Generation<'_> {
    fn choose_next(&mut self) -> Result<i32> {
        let capacity = self.cache.capacity();
        if self.context.len() > capacity {
            self.context.drain(..self.context.len() - capacity.div_ceil(2));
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
        if !matches!(token, Ok(token) if !self.model.stop_tokens().contains(&token)) {
            self.left = 0;
        }
        Some(token)
    }
}

fn invalid(message: String) -> Error {
    Error::invalid("generate", message)
}
