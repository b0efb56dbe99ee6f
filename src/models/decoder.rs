//! What an architecture has to give, to share the cache, the sampling loop, the loader and the trainer.

use std::fmt::Debug;

use super::{CONFIG_FILE, Json, WEIGHTS_FILE, Weights, config, write_text, write_weights};
use crate::nn::{Embedding, KvCache, Layer, Linear, Module, Visitor, value_for};
use crate::{DType, Device, Error, Result, Tensor, checkpoint, f16};

/// The standard deviation of new weights.
pub const SPREAD: f64 = 0.02;
const HEAD: &str = "lm_head.weight";

/// A causal language model, with the parameter names of its class in `transformers`.
pub trait Decoder: Module + Debug {
    fn outline(&self) -> Outline<'_>;

    /// The entries of `config.json`.
    fn config_entries(&self) -> Json;

    /// From tokens, `[batch, time]`, to what the output layer reads, `[batch, time, width]`.
    fn features(&self, tokens: &Tensor, pass: Pass) -> Result<Tensor>;
}

pub struct Outline<'a> {
    /// The family, as people write it.
    pub name: &'static str,
    pub layers: usize,
    pub heads: usize,
    pub context: usize,
    pub embedding: &'a Embedding,
    /// `None` if the output layer shares the embedding's weight.
    pub head: Option<&'a Linear>,
}

/// How a model is run.
#[derive(Clone, Copy, Debug)]
pub struct Style {
    /// The type of the activations.
    pub dtype: DType,
    pub recompute: bool,
}

/// One run through the blocks.
pub struct Pass<'a> {
    pub style: Style,
    pub cache: Option<&'a mut KvCache>,
}

impl Pass<'_> {
    /// The position of the first token.
    pub fn start(&self) -> usize {
        self.cache.as_ref().map_or(0, |cache| cache.len())
    }

    /// Runs a block, which may be run again for its gradient.
    pub fn block(
        &mut self,
        x: &Tensor,
        block: impl Fn(&Tensor, Option<&mut KvCache>) -> Result<Tensor> + Send + Sync + 'static,
    ) -> Result<Tensor> {
        match self.cache.as_deref_mut() {
            None if self.style.recompute => checkpoint(&[x], move |x| block(&x[0], None)),
            cache => block(x, cache),
        }
    }
}

/// How the matrices of a new model start.
#[derive(Clone, Copy)]
pub struct Start<'a> {
    /// Otherwise they are zeros, which take no time or memory, until they are loaded.
    pub random: bool,
    pub dtype: DType,
    pub device: &'a Device,
}

impl Start<'_> {
    pub fn matrix(&self, shape: [usize; 2], spread: f64) -> Result<Tensor> {
        if !self.random {
            return self.zeros(&shape);
        }
        let weights = Tensor::randn(shape, self.device)?.mul(spread)?.cast(self.dtype)?;
        weights.eval()?;
        Ok(weights)
    }

    pub fn zeros(&self, shape: &[usize]) -> Result<Tensor> {
        match self.dtype {
            DType::F16 => Tensor::full(shape, f16::ZERO, self.device),
            _ => Tensor::zeros(shape, self.device),
        }
    }

    pub fn linear(&self, inputs: usize, outputs: usize, bias: bool) -> Result<Linear> {
        let bias = bias.then(|| self.zeros(&[outputs])).transpose()?;
        Linear::from_weights(&self.matrix([outputs, inputs], SPREAD)?, bias.as_ref())
    }
}

impl dyn Decoder {
    pub fn device(&self) -> Device {
        self.outline().embedding.weight.value().device().clone()
    }

    /// The logits of every token, `[batch, time, vocabulary]`.
    pub fn all_logits(&self, tokens: &Tensor, style: Style) -> Result<Tensor> {
        self.check_tokens(tokens, 0)?;
        self.head(&self.features(tokens, Pass { style, cache: None })?)
    }

    /// The logits of the token to follow, `[batch, vocabulary]`, as one step of `cache`.
    pub fn next_logits(&self, tokens: &Tensor, style: Style, cache: &mut KvCache) -> Result<Tensor> {
        let time = self.check_tokens(tokens, cache.len())?;
        cache.extend(time, |cache| self.last_logits(tokens, style, cache))
    }

    pub fn last_logits(&self, tokens: &Tensor, style: Style, cache: &mut KvCache) -> Result<Tensor> {
        self.head(&self.features(tokens, Pass { style, cache: Some(cache) })?.select(1, -1)?)
    }

    fn head(&self, features: &Tensor) -> Result<Tensor> {
        match self.outline() {
            Outline { head: Some(head), .. } => head.forward(features),
            Outline { embedding, .. } => features.matmul(&value_for(&embedding.weight, features)?.t()?),
        }
    }

    /// The number of tokens in each row, if they fit after `seen` others.
    pub fn check_tokens(&self, tokens: &Tensor, seen: usize) -> Result<usize> {
        let context = self.outline().context;
        let message = match *tokens.shape() {
            [_, time] if seen + time > context => {
                format!("{} tokens are past the context length, {context}", seen + time)
            }
            [_, time] if time > 0 => return Ok(time),
            _ => format!("the tokens must be [batch, time], with one or more in a row, not {tokens:?}"),
        };
        Err(Error::invalid(self.outline().name, message))
    }

    pub fn check_activations(&self, dtype: DType) -> Result<()> {
        if dtype.is_float() {
            return Ok(());
        }
        Err(Error::invalid("with_activations", format!("activations cannot be {dtype}")))
    }

    /// Takes published weights, and goes into evaluation mode.
    pub fn load_weights(&self, weights: Weights) -> Result<()> {
        // Some files hold buffers that follow from the config: causal masks and rotary frequencies.
        const DERIVED: [&str; 3] = [".attn.bias", ".attn.masked_bias", "rotary_emb.inv_freq"];
        let Outline { embedding, head, .. } = self.outline();
        let mut named = self.named_parameters().into_iter();
        let table =
            named.find(|(_, param)| param.id() == embedding.weight.id()).map_or(String::new(), |(name, _)| name);
        // A file of the model without its head lacks the first part of each name.
        let prefix = table.split_inclusive('.').next().unwrap_or_default();
        let weights = weights.renamed(|name| match name {
            _ if DERIVED.iter().any(|ending| name.ends_with(ending)) => None,
            HEAD => Some(name.to_owned()),
            _ => Some(format!("{prefix}{}", name.trim_start_matches(prefix))),
        })?;
        weights.load_tied(self, head.is_none().then_some([HEAD, &table]))?;
        self.set_training(false);
        Ok(())
    }

    pub fn save_files(&self, folder: &std::path::Path) -> Result<()> {
        if Visitor::over(self).has_adapters() {
            return Err(Error::file(folder, "the model has adapters; save them with Lora::save, or merge them first"));
        }
        // The weights are what may fail, and an older model's must not be left beside a new config.
        write_weights(folder, WEIGHTS_FILE, &self.state_dict())?;
        let dtype = self.outline().embedding.weight.value().dtype();
        write_text(folder, CONFIG_FILE, &config::to_text(self.config_entries(), dtype))
    }
}
