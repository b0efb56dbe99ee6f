//! Writing a token at a time.

use super::Sampling;
use super::decoder::{Decoder, Style};
use crate::nn::KvCache;
use crate::{Error, Result, Tensor};

/// The new tokens from [`LanguageModel::generate`](super::LanguageModel::generate). Each is worked out when it is
/// asked for.
#[derive(Debug)]
#[must_use]
pub struct Generation<'a> {
    model: &'a (dyn Decoder + 'static),
    style: Style,
    cache: KvCache,
    sampling: Sampling,
    stop_tokens: Vec<i32>,
    /// The tokens in the context. The cache holds the first of them.
    context: Vec<i32>,
    left: usize,
}

impl<'a> Generation<'a> {
    pub(super) fn new(
        model: &'a (dyn Decoder + 'static),
        style: Style,
        stop_tokens: Vec<i32>,
        prompt: &[i32],
        count: usize,
        sampling: Sampling,
    ) -> Result<Self> {
        let (len, context) = (prompt.len(), model.outline().context);
        if len == 0 {
            return Err(invalid("the prompt is empty".into()));
        }
        if len > context {
            return Err(invalid(format!("the prompt's {len} tokens are past the context length, {context}")));
        }
        sampling.check()?;
        let cache = KvCache::new(len.saturating_add(count).min(context));
        Ok(Self { model, style, cache, sampling, stop_tokens, context: prompt.to_vec(), left: count })
    }

    fn choose_next(&mut self) -> Result<i32> {
        let capacity = self.cache.capacity();
        if self.context.len() > capacity {
            self.context.drain(..self.context.len() - capacity.div_ceil(2));
            self.cache.clear();
        }
        let unread = &self.context[self.cache.len()..];
        let tokens = Tensor::from_slice(unread, [1, unread.len()], &self.model.device())?;
        // The read starts the work, which includes the cache's: one plan, and four bytes back.
        let token = self.cache.extend_and_read(unread.len(), |cache| {
            let choice = self.sampling.choose(&self.model.last_logits(&tokens, self.style, cache)?)?;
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
