//! A decoder block: a mixer of tokens and a feed-forward network, each of which adds to the residual stream.

use super::attention::{AttentionConfig, Pass};
use super::config::CommonConfig;
use super::mixture::MixtureConfig;
use super::mlp::MlpConfig;
use super::sublayers::{FeedForward, FeedForwardConfig, Mixer, MixerConfig};
use crate::models::Start;
use crate::nn::{Dropout, KvCache, Layer, Module, RmsNorm, Visitor};
use crate::{Error, Result, Tensor};

#[derive(Clone, Debug)]
pub struct BlockConfig {
    pub mixer: MixerConfig,
    pub feed_forward: FeedForwardConfig,
    /// Whether what the mixer and the MLP add is normalised too, as in Gemma.
    pub has_sandwich_norms: bool,
    pub residual_dropout: f64,
    /// What each of the two is multiplied by before it is added.
    pub residual_multiplier: f64,
}

impl BlockConfig {
    /// Llama's pre-norm block.
    pub fn new(attention: AttentionConfig, feed_forward: impl Into<FeedForwardConfig>) -> Self {
        Self::with_mixer(MixerConfig::Attention(attention), feed_forward)
    }

    pub fn with_mixer(mixer: MixerConfig, feed_forward: impl Into<FeedForwardConfig>) -> Self {
        let feed_forward = feed_forward.into();
        Self { mixer, feed_forward, has_sandwich_norms: false, residual_dropout: 0.0, residual_multiplier: 1.0 }
    }

    /// Its dense MLP, or else any shared expert.
    pub fn mlp(&self) -> Option<&MlpConfig> {
        match &self.feed_forward {
            FeedForwardConfig::Dense(mlp) => Some(mlp),
            FeedForwardConfig::Mixture(mixture) => mixture.shared_expert.as_ref(),
        }
    }

    pub fn mixture(&self) -> Option<&MixtureConfig> {
        if let FeedForwardConfig::Mixture(mixture) = &self.feed_forward { Some(mixture) } else { None }
    }

    pub fn attention(&self) -> Option<&AttentionConfig> {
        match &self.mixer {
            MixerConfig::Attention(attention) => Some(attention),
            MixerConfig::DeltaNet(_) => None,
        }
    }
}

#[derive(Debug)]
pub struct Block {
    before_mixer: RmsNorm,
    mixer: Mixer,
    before_mlp: RmsNorm,
    feed_forward: FeedForward,
    sandwich: Option<SandwichNorms>,
    dropout: Dropout,
    residual_multiplier: f64,
}

#[derive(Debug)]
struct SandwichNorms {
    after_mixer: RmsNorm,
    after_mlp: RmsNorm,
}

impl Block {
    pub fn new(config: &BlockConfig, layer: usize, common: &CommonConfig, start: Start) -> Result<Self> {
        let &CommonConfig { hidden_size, norm, .. } = common;
        let new_norm = || norm.build(hidden_size, start);
        let mixer = Mixer::new(&config.mixer, layer, common, start)?;
        let sandwich = match config.has_sandwich_norms {
            true => Some(SandwichNorms { after_mixer: new_norm()?, after_mlp: new_norm()? }),
            false => None,
        };
        Ok(Self {
            before_mixer: new_norm()?,
            mixer,
            before_mlp: new_norm()?,
            feed_forward: FeedForward::new(&config.feed_forward, hidden_size, start)?,
            residual_multiplier: config.residual_multiplier,
            sandwich,
            dropout: Dropout::new(config.residual_dropout)?,
        })
    }

    pub fn forward(&self, x: &Tensor, pass: &Pass, cache: Option<&mut KvCache>) -> Result<Tensor> {
        self.feed_forward(&self.mix(x, pass, cache)?, pass)
    }

    /// Its first half, in which tokens read one another.
    pub fn mix(&self, x: &Tensor, pass: &Pass, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let input = pass.precision.input(&self.before_mixer.forward(x)?)?;
        let mut mixed = self.mixer.forward(&input, pass, cache)?;
        if let Some(norms) = &self.sandwich {
            mixed = norms.after_mixer.forward(&mixed)?;
        }
        self.add_to_stream(x, &mixed)
    }

    pub fn feed_forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        self.feed_forward_and(x, pass, Ok)
    }

    /// The same, where `amend` has a say in what the feed-forward network gives.
    pub fn feed_forward_and(
        &self,
        x: &Tensor,
        pass: &Pass,
        amend: impl FnOnce(Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let input = self.before_mlp.forward(x)?;
        let mut change = amend(self.feed_forward.forward(&input, pass.precision)?)?;
        if let Some(norms) = &self.sandwich {
            change = norms.after_mlp.forward(&change)?;
        }
        self.add_to_stream(x, &change)
    }

    fn add_to_stream(&self, x: &Tensor, change: &Tensor) -> Result<Tensor> {
        let change = self.dropout.forward(change)?;
        if self.residual_multiplier == 1.0 {
            x + change
        } else {
            x + change.cast(x.dtype())?.mul(self.residual_multiplier)?
        }
    }

    /// Its keys and values as one tensor, for later layers to share.
    pub fn keys_and_values(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let input = pass.precision.input(&self.before_mixer.forward(x)?)?;
        let both = match &self.mixer {
            Mixer::Attention(attention) => attention.keys_and_values(&input, pass, false)?,
            Mixer::DeltaNet(_) => None,
        };
        Tensor::concat(&both.ok_or_else(|| Error::invalid("attention", "this layer has no keys to share"))?, 1)
    }
}

impl Module for Block {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("input_layernorm", &self.before_mixer);
        self.mixer.visit(visitor);
        // The files give one name to two different norms.
        match &self.sandwich {
            None => visitor.child("post_attention_layernorm", &self.before_mlp),
            Some(norms) => {
                visitor.child("post_attention_layernorm", &norms.after_mixer);
                visitor.child("pre_feedforward_layernorm", &self.before_mlp);
                visitor.child("post_feedforward_layernorm", &norms.after_mlp);
            }
        }
        self.feed_forward.visit(visitor);
        visitor.child("dropout", &self.dropout);
    }
}
