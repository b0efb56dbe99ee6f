//! Writing a token at a time.

use super::{Gpt2, Gpt2Cache};
use crate::{Device, Error, Result, Tensor};

/// How each token is chosen. Draws follow [`Device::set_seed`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f64,
    top_k: usize,
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self::temperature(0.0)
    }

    /// A draw from the softmax of the logits over `temperature`. Zero is greedy.
    pub fn temperature(temperature: f64) -> Self {
        Self { temperature, top_k: usize::MAX }
    }

    /// Draws among the `count` likeliest tokens alone.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: count, ..self }
    }

    fn choose(&self, logits: &[f32], device: &Device) -> Result<i32> {
        if !logits.iter().all(|logit| logit.is_finite()) {
            return Err(invalid("the logits are not finite: the weights are damaged, or f16 overflowed".into()));
        }
        let count = if self.temperature == 0.0 { 1 } else { self.top_k.min(logits.len()) };
        let likelier = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
        let mut tokens: Vec<usize> = (0..logits.len()).collect();
        tokens.select_nth_unstable_by(count - 1, likelier);
        tokens.truncate(count);
        tokens.sort_unstable_by(likelier);
        if count == 1 {
            return Ok(tokens[0] as i32);
        }
        let weight = |&token: &usize| (f64::from(logits[token] - logits[tokens[0]]) / self.temperature).exp();
        let mut left = f64::from(Tensor::rand([], device)?.item::<f32>()?) * tokens.iter().map(weight).sum::<f64>();
        let drawn = tokens.iter().find(|token| {
            left -= weight(token);
            left < 0.0
        });
        Ok(*drawn.unwrap_or(&tokens[0]) as i32)
    }
}

/// The new tokens from [`Gpt2::generate`]. Each is worked out when it is asked for.
#[derive(Debug)]
#[must_use]
pub struct Generation<'a> {
    model: &'a Gpt2,
    cache: Gpt2Cache,
    sampling: Sampling,
    /// The tokens in the context. The cache holds the first of them.
    context: Vec<i32>,
    left: usize,
}

impl Gpt2 {
    /// Goes on from `prompt` for `count` tokens, or until the end-of-text token, which is then the last one given.
    /// When the context fills, its older half is forgotten.
    ///
    /// ```
    /// # use tilegrad::{Device, Result, models::{Gpt2, Gpt2Config, Sampling}};
    /// let model = Gpt2::new(&Gpt2Config::tiny(), &Device::cpu())?;
    /// let tokens: Result<Vec<i32>> = model.generate(&[104, 105], 5, Sampling::temperature(0.8).top_k(40))?.collect();
    /// assert_eq!(tokens?.len(), 5);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    pub fn generate(&self, prompt: &[i32], count: usize, sampling: Sampling) -> Result<Generation<'_>> {
        let (len, context) = (prompt.len(), self.config.n_positions);
        match sampling {
            _ if len == 0 => Err(invalid("the prompt is empty".into())),
            _ if len > context => {
                Err(invalid(format!("the prompt's {len} tokens are past the context length, {context}")))
            }
            Sampling { top_k: 0, .. } => Err(invalid("top-k must be 1 or more".into())),
            Sampling { temperature, .. } if !(0.0..f64::INFINITY).contains(&temperature) => {
                Err(invalid(format!("the temperature must be 0 or more and finite, not {temperature}")))
            }
            _ => {
                let cache = Gpt2Cache::new(self, 1, len.saturating_add(count))?;
                Ok(Generation { model: self, cache, sampling, context: prompt.to_vec(), left: count })
            }
        }
    }
}

impl Generation<'_> {
    fn choose_next(&mut self) -> Result<i32> {
        let (device, capacity) = (&self.model.device, self.cache.capacity());
        if self.context.len() > capacity {
            self.context.drain(..self.context.len() - capacity.div_ceil(2));
            self.cache.clear();
        }
        let unread = &self.context[self.cache.len()..];
        let logits =
            self.model.next_logits(&Tensor::from_slice(unread, [1, unread.len()], device)?, &mut self.cache)?;
        let token = self.sampling.choose(&logits.to_vec()?, device)?;
        self.context.push(token);
        Ok(token)
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<i32>;

    fn next(&mut self) -> Option<Result<i32>> {
        self.left = self.left.checked_sub(1)?;
        let token = self.choose_next();
        if !matches!(token, Ok(token) if Some(token) != self.model.config.eos_token_id) {
            self.left = 0;
        }
        Some(token)
    }
}

fn invalid(message: String) -> Error {
    Error::invalid("Gpt2::generate", message)
}
