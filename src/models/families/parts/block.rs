//! A decoder block: a mixer of tokens and an MLP, each of which adds to the residual stream.

use super::attention::{Attention, AttentionConfig, Pass};
use super::config::CommonConfig;
use super::delta_net::{DeltaNet, DeltaNetConfig};
use super::mlp::{Mlp, MlpConfig};
use crate::models::Start;
use crate::nn::{Dropout, KvCache, Layer, Module, RmsNorm, Visitor};
use crate::{Error, Result, Tensor};

#[derive(Clone, Debug)]
pub struct BlockConfig {
    pub mixer: MixerConfig,
    pub mlp: MlpConfig,
    /// Whether what the mixer and the MLP add is normalised too, as in Gemma.
    pub has_sandwich_norms: bool,
    pub residual_dropout: f64,
}

#[derive(Clone, Debug)]
pub enum MixerConfig {
    Attention(AttentionConfig),
    DeltaNet(DeltaNetConfig),
}

impl BlockConfig {
    /// Llama's pre-norm block.
    pub fn new(attention: AttentionConfig, mlp: MlpConfig) -> Self {
        Self::with_mixer(MixerConfig::Attention(attention), mlp)
    }

    pub fn with_mixer(mixer: MixerConfig, mlp: MlpConfig) -> Self {
        Self { mixer, mlp, has_sandwich_norms: false, residual_dropout: 0.0 }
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
    mlp: Mlp,
    sandwich: Option<SandwichNorms>,
    dropout: Dropout,
}

#[derive(Debug)]
enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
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
        let mixer = match &config.mixer {
            MixerConfig::Attention(own) => {
                Mixer::Attention(Attention::new(own, layer, hidden_size, norm, start)?.into())
            }
            MixerConfig::DeltaNet(own) => {
                Mixer::DeltaNet(DeltaNet::new(own, layer, hidden_size, norm.epsilon, start)?.into())
            }
        };
        let sandwich = match config.has_sandwich_norms {
            true => Some(SandwichNorms { after_mixer: new_norm()?, after_mlp: new_norm()? }),
            false => None,
        };
        Ok(Self {
            before_mixer: new_norm()?,
            mixer,
            before_mlp: new_norm()?,
            mlp: Mlp::new(&config.mlp, hidden_size, start)?,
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
        let mut mixed = match &self.mixer {
            Mixer::Attention(attention) => attention.forward(&input, pass, cache)?,
            Mixer::DeltaNet(delta_net) => delta_net.forward(&input, pass.precision, pass.tree.as_ref(), cache)?,
        };
        if let Some(norms) = &self.sandwich {
            mixed = norms.after_mixer.forward(&mixed)?;
        }
        x + self.dropout.forward(&mixed)?
    }

    pub fn feed_forward(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let mut change = self.mlp.forward(&self.before_mlp.forward(x)?, pass.precision)?;
        if let Some(norms) = &self.sandwich {
            change = norms.after_mlp.forward(&change)?;
        }
        x + self.dropout.forward(&change)?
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
        match &self.mixer {
            Mixer::Attention(attention) => visitor.child("self_attn", &**attention),
            Mixer::DeltaNet(delta_net) => visitor.child("linear_attn", &**delta_net),
        }
        // The files give one name to two different norms.
        match &self.sandwich {
            None => visitor.child("post_attention_layernorm", &self.before_mlp),
            Some(norms) => {
                visitor.child("post_attention_layernorm", &norms.after_mixer);
                visitor.child("pre_feedforward_layernorm", &self.before_mlp);
                visitor.child("post_feedforward_layernorm", &norms.after_mlp);
            }
        }
        visitor.child("mlp", &self.mlp);
        visitor.child("dropout", &self.dropout);
    }
}
