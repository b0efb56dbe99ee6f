//! The two halves of a block, without their norms: a mixer of tokens, and a feed-forward network.

use super::attention::{Attention, AttentionConfig, Pass};
use super::config::CommonConfig;
use super::delta_net::{DeltaNet, DeltaNetConfig};
use super::mixture::{Mixture, MixtureConfig};
use super::mlp::{Mlp, MlpConfig};
use super::precision::{Input, Precision};
use crate::models::Start;
use crate::nn::{KvCache, Module, Visitor};
use crate::{Result, Tensor};

#[derive(Clone, Debug)]
pub enum MixerConfig {
    Attention(AttentionConfig),
    DeltaNet(DeltaNetConfig),
}

#[derive(Debug)]
pub enum Mixer {
    Attention(Box<Attention>),
    DeltaNet(Box<DeltaNet>),
}

impl Mixer {
    pub fn new(config: &MixerConfig, layer: usize, common: &CommonConfig, start: Start) -> Result<Self> {
        let &CommonConfig { hidden_size, norm, .. } = common;
        Ok(match config {
            MixerConfig::Attention(own) => {
                Self::Attention(Attention::new(own, layer, hidden_size, norm, start)?.into())
            }
            MixerConfig::DeltaNet(own) => {
                Self::DeltaNet(DeltaNet::new(own, layer, hidden_size, norm.epsilon, start)?.into())
            }
        })
    }

    pub fn forward(&self, x: &Input, pass: &Pass, cache: Option<&mut KvCache>) -> Result<Tensor> {
        match self {
            Self::Attention(attention) => attention.forward(x, pass, cache),
            Self::DeltaNet(delta_net) => delta_net.forward(x, pass.precision, pass.tree.as_ref(), cache),
        }
    }
}

impl Module for Mixer {
    fn visit(&self, visitor: &mut Visitor) {
        match self {
            Self::Attention(attention) => visitor.child("self_attn", &**attention),
            Self::DeltaNet(delta_net) => visitor.child("linear_attn", &**delta_net),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum FeedForwardConfig {
    Dense(MlpConfig),
    Mixture(MixtureConfig),
}

impl From<MlpConfig> for FeedForwardConfig {
    fn from(config: MlpConfig) -> Self {
        Self::Dense(config)
    }
}

impl From<MixtureConfig> for FeedForwardConfig {
    fn from(config: MixtureConfig) -> Self {
        Self::Mixture(config)
    }
}

#[derive(Debug)]
pub enum FeedForward {
    Dense(Mlp),
    Mixture(Box<Mixture>),
}

impl FeedForward {
    pub fn new(config: &FeedForwardConfig, hidden_size: usize, start: Start) -> Result<Self> {
        Ok(match config {
            FeedForwardConfig::Dense(own) => Self::Dense(Mlp::new(own, hidden_size, start)?),
            FeedForwardConfig::Mixture(own) => Self::Mixture(Mixture::new(own, hidden_size, start)?.into()),
        })
    }

    pub fn forward(&self, x: &Tensor, precision: Precision) -> Result<Tensor> {
        match self {
            Self::Dense(mlp) => mlp.forward(x, precision),
            Self::Mixture(mixture) => mixture.forward(x, precision),
        }
    }
}

impl Module for FeedForward {
    fn visit(&self, visitor: &mut Visitor) {
        match self {
            Self::Dense(mlp) => visitor.child("mlp", mlp),
            Self::Mixture(mixture) => visitor.child(mixture.config.names.layer, &**mixture),
        }
    }
}
