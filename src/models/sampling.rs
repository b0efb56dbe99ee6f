//! Choosing a token from its logits, on the device.

use crate::io::Config;
use crate::setting::{TEMPERATURE, TOP_K, TOP_P};
use crate::{DType, Error, KeepDims, Result, Tensor};

/// How each token is chosen. Draws follow [`Device::set_seed`](crate::Device::set_seed).
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Sampling {
    temperature: f64,
    top_k: usize,
    top_p: f64,
    min_p: f64,
    pub(super) penalty: f64,
}

impl Sampling {
    /// Always the likeliest token.
    pub fn greedy() -> Self {
        Self::temperature(0.0)
    }

    /// Samples from the softmax of the logits divided by `temperature`. Zero is greedy.
    pub fn temperature(temperature: f64) -> Self {
        Self { temperature, top_k: usize::MAX, top_p: 1.0, min_p: 0.0, penalty: 1.0 }
    }

    /// Samples only from the `count` likeliest tokens.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: count, ..self }
    }

    /// Nucleus sampling: from the fewest of the likeliest tokens that hold this share of the probability, after
    /// [`top_k`](Self::top_k).
    pub fn top_p(self, share: f64) -> Self {
        Self { top_p: share, ..self }
    }

    /// Samples only tokens that have at least this share of the likeliest one's probability.
    pub fn min_p(self, share: f64) -> Self {
        Self { min_p: share, ..self }
    }

    /// The same, at another temperature.
    pub fn at_temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// In a [`Generation`](super::Generation), makes each token that the text already has less likely: a positive logit
    /// is divided by this, and a negative one multiplied.
    pub fn repetition_penalty(self, penalty: f64) -> Self {
        Self { penalty, ..self }
    }

    /// These settings, overridden by those of a `generation_config.json`.
    pub(super) fn following(self, file: &Config) -> Result<Self> {
        let do_sample: Option<bool> = file.get("do_sample")?;
        // What `transformers` takes for a key that is absent.
        let defaults = if do_sample == Some(true) { Self::temperature(1.0).top_k(50) } else { self };
        let temperature =
            if do_sample == Some(false) { 0.0 } else { file.get("temperature")?.unwrap_or(defaults.temperature) };
        let top_k = match file.get::<i64>("top_k")? {
            None => defaults.top_k,
            Some(..=0) => usize::MAX,
            Some(count) => count as usize,
        };
        Ok(Self {
            temperature,
            top_k,
            top_p: file.get("top_p")?.unwrap_or(defaults.top_p),
            min_p: file.get("min_p")?.unwrap_or(defaults.min_p),
            penalty: file.get("repetition_penalty")?.unwrap_or(defaults.penalty),
        })
    }

    /// A token for each row of `logits`, `[…, vocabulary]`, as i32 `[…]`. A row with no finite maximum gives -1.
    pub fn choose(&self, logits: &Tensor) -> Result<Tensor> {
        self.choose_by(logits, |logits| logits.categorical(-1))
    }

    /// `logits` with each token's `bias`, and with the repetition penalty on those that the text has `seen`.
    pub(super) fn adjusted(&self, mut logits: Tensor, bias: Option<&Tensor>, seen: Option<&Tensor>) -> Result<Tensor> {
        if let Some(bias) = bias {
            logits = logits.cast(DType::F32)?.add(bias)?;
        }
        let Some(seen) = seen else { return Ok(logits) };
        let wide = logits.cast(DType::F32)?;
        seen.where_cond(wide.gt(0)?.where_cond(wide.div(self.penalty), wide.mul(self.penalty)), &wide)
    }

    /// [`choose`](Self::choose), with `draw` in place of [`Tensor::categorical`].
    pub(super) fn choose_by(&self, logits: &Tensor, draw: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        self.check()?;
        let logits = logits.detach().cast(DType::F32)?;
        let vocabulary = logits.size(-1)?;
        let top = logits.max(KeepDims(-1))?;
        let count = self.top_k.min(vocabulary);
        // The maximum is subtracted first, so that a low temperature cannot overflow.
        let scaled = |logits: &Tensor| logits.sub(&top)?.mul(self.temperature.recip().min(f32::MAX.into()));
        let token = if self.temperature == 0.0 || count == 1 {
            let places = Tensor::arange(0, vocabulary, 1, logits.device())?;
            logits.eq(&top)?.where_cond(places, i32::MAX)?.min(KeepDims(-1))?
        } else if count == vocabulary && self.top_p == 1.0 {
            draw(&self.apply_min_p(scaled(&logits)?)?)?.unsqueeze(-1)?
        } else {
            let (likeliest, tokens) = logits.topk(-1, count)?;
            let nucleus = self.apply_top_p(scaled(&likeliest)?)?;
            let place = draw(&self.apply_min_p(nucleus)?)?;
            tokens.take_along_axis(-1, &place.unsqueeze(-1)?)?
        };
        top.is_finite()?.where_cond(token, -1)?.squeeze(-1)
    }

    /// Masks each token whose likelier ones already hold more than `top_p`. `logits` are in descending order.
    fn apply_top_p(&self, logits: Tensor) -> Result<Tensor> {
        if self.top_p == 1.0 {
            return Ok(logits);
        }
        let probabilities = logits.softmax(-1)?;
        let mass_before = probabilities.cumsum(-1)?.sub(&probabilities)?;
        logits.masked_fill(&mass_before.gt(self.top_p)?, f64::NEG_INFINITY)
    }

    /// Masks the tokens below `min_p`. The largest of `logits` must be 0.
    fn apply_min_p(&self, logits: Tensor) -> Result<Tensor> {
        if self.min_p == 0.0 {
            return Ok(logits);
        }
        logits.masked_fill(&logits.lt(self.min_p.ln())?, f64::NEG_INFINITY)
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, min_p, penalty } = *self;
        let message = if top_k == 0 {
            format!("{TOP_K} must be 1 or more")
        } else if !(0.0..f64::INFINITY).contains(&temperature) {
            format!("{TEMPERATURE} must be 0 or more and finite, not {temperature}")
        } else if !(top_p > 0.0 && top_p <= 1.0) {
            format!("{TOP_P} must be above 0 and at most 1, not {top_p}")
        } else if !(0.0..=1.0).contains(&min_p) {
            format!("min_p must be from 0 to 1, not {min_p}")
        } else if !(penalty > 0.0 && penalty.is_finite()) {
            format!("the repetition penalty must be above 0 and finite, not {penalty}")
        } else {
            return Ok(());
        };
        Err(Error::invalid("sampling", message))
    }
}
