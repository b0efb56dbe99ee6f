//! Choosing a token from its logits, on the device.

use crate::io::Config;
use crate::{DType, Error, KeepDims, Result, Tensor};

/// Other settings of `generation_config.json` that change a text, each with the value at which it does nothing.
const NOT_FOLLOWED: [(&str, f64); 7] = [
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("typical_p", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
];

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

    /// A draw from the softmax of the logits over `temperature`. Zero is greedy.
    pub fn temperature(temperature: f64) -> Self {
        Self { temperature, top_k: usize::MAX, top_p: 1.0, min_p: 0.0, penalty: 1.0 }
    }

    /// Draws among the `count` likeliest tokens alone.
    pub fn top_k(self, count: usize) -> Self {
        Self { top_k: count, ..self }
    }

    /// Draws among the fewest of the likeliest tokens that hold this share of the probability, after
    /// [`top_k`](Self::top_k).
    pub fn top_p(self, share: f64) -> Self {
        Self { top_p: share, ..self }
    }

    /// Draws only tokens that have at least this share of the likeliest one's probability.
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

    /// These settings, with those of a `generation_config.json` in their place.
    pub(super) fn following(self, file: &Config) -> Result<Self> {
        let draws: Option<bool> = file.get("do_sample")?;
        // What `transformers` takes for a key that is absent.
        let usual = if draws == Some(true) { Self::temperature(1.0).top_k(50) } else { self };
        for (key, _) in NOT_FOLLOWED.iter().filter(|(key, off)| file.get(key).ok().flatten().unwrap_or(*off) != *off) {
            log::warn!("the model's {key} is not followed");
        }
        Ok(Self {
            temperature: if draws == Some(false) { 0.0 } else { file.get("temperature")?.unwrap_or(usual.temperature) },
            top_k: file
                .get::<i64>("top_k")?
                .map_or(usual.top_k, |count| if count > 0 { count as usize } else { usize::MAX }),
            top_p: file.get("top_p")?.unwrap_or(usual.top_p),
            min_p: file.get("min_p")?.unwrap_or(usual.min_p),
            penalty: file.get("repetition_penalty")?.unwrap_or(usual.penalty),
        })
    }

    /// A token for each row of `logits`, `[…, vocabulary]`, as i32 `[…]`. A row with no finite maximum gives -1.
    pub fn choose(&self, logits: &Tensor) -> Result<Tensor> {
        self.check()?;
        let logits = logits.detach().cast(DType::F32)?;
        let vocabulary = logits.size(-1)?;
        let top = logits.max(KeepDims(-1))?;
        let count = self.top_k.min(vocabulary);
        // From the maximum, so that a low temperature cannot overflow.
        let scaled = |logits: &Tensor| logits.sub(&top)?.mul(self.temperature.recip().min(f32::MAX.into()));
        let token = if self.temperature == 0.0 || count == 1 {
            let places = Tensor::arange(0, vocabulary, 1, logits.device())?;
            logits.eq(&top)?.where_cond(places, i32::MAX)?.min(KeepDims(-1))?
        } else if count == vocabulary && self.top_p == 1.0 {
            self.within_min_p(scaled(&logits)?)?.categorical(-1)?.unsqueeze(-1)?
        } else {
            let (likeliest, tokens) = logits.topk(-1, count)?;
            let place = self.within_min_p(self.within_top_p(scaled(&likeliest)?)?)?.categorical(-1)?;
            tokens.take_along_axis(-1, &place.unsqueeze(-1)?)?
        };
        top.is_finite()?.where_cond(token, -1)?.squeeze(-1)
    }

    /// Hides each of these falling logits whose betters already hold the share.
    fn within_top_p(&self, logits: Tensor) -> Result<Tensor> {
        if self.top_p == 1.0 {
            return Ok(logits);
        }
        let shares = logits.softmax(-1)?;
        logits.masked_fill(&shares.cumsum(-1)?.sub(&shares)?.gt(self.top_p)?, f64::NEG_INFINITY)
    }

    /// The largest of these logits is 0.
    fn within_min_p(&self, logits: Tensor) -> Result<Tensor> {
        if self.min_p == 0.0 {
            return Ok(logits);
        }
        logits.masked_fill(&logits.lt(self.min_p.ln())?, f64::NEG_INFINITY)
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { temperature, top_k, top_p, min_p, penalty } = *self;
        let message = if top_k == 0 {
            "top-k must be 1 or more".into()
        } else if !(0.0..f64::INFINITY).contains(&temperature) {
            format!("the temperature must be 0 or more and finite, not {temperature}")
        } else if !(top_p > 0.0 && top_p <= 1.0) {
            format!("top-p must be above 0 and at most 1, not {top_p}")
        } else if !(0.0..=1.0).contains(&min_p) {
            format!("min-p must be from 0 to 1, not {min_p}")
        } else if !(penalty > 0.0 && penalty.is_finite()) {
            format!("the repetition penalty must be above 0 and finite, not {penalty}")
        } else {
            return Ok(());
        };
        Err(Error::invalid("generate", message))
    }
}
