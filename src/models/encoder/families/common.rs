//! The keys of `config.json` that BERT, RoBERTa, ViT and DINOv2 share.

use super::super::config::{Activation, BlockConfig, EncoderConfig, HeadConfig, NormPlacement, StemConfig};
use crate::Result;
use crate::io::Config;
use crate::models::layer_count;

/// What a family's class in `transformers` takes for a key that is absent, where the families differ.
pub struct Defaults {
    /// For both `hidden_dropout_prob` and `attention_probs_dropout_prob`.
    pub dropout: f64,
    pub layer_norm_eps: f64,
}

pub struct CommonConfig {
    pub hidden_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: Activation,
    pub hidden_dropout_prob: f64,
    attention_probs_dropout_prob: f64,
    layer_norm_eps: f64,
}

impl CommonConfig {
    pub fn read(config: &Config, defaults: &Defaults) -> Result<Self> {
        Ok(Self {
            hidden_size: config.size_or("hidden_size", 768)?,
            num_hidden_layers: layer_count(config, "num_hidden_layers", 12)?,
            num_attention_heads: config.size_or("num_attention_heads", 12)?,
            hidden_act: Activation::read(config, "hidden_act")?,
            hidden_dropout_prob: config.need_or("hidden_dropout_prob", defaults.dropout)?,
            attention_probs_dropout_prob: config.need_or("attention_probs_dropout_prob", defaults.dropout)?,
            layer_norm_eps: config.need_or("layer_norm_eps", defaults.layer_norm_eps)?,
        })
    }

    /// A block with biases and no LayerScale, which a family then changes.
    pub fn block(&self, norm_placement: NormPlacement, intermediate_size: usize) -> BlockConfig {
        BlockConfig {
            num_attention_heads: self.num_attention_heads,
            intermediate_size,
            activation: self.hidden_act,
            norm_placement,
            has_qkv_bias: true,
            has_layer_scale: false,
            attention_dropout: self.attention_probs_dropout_prob,
            hidden_dropout: self.hidden_dropout_prob,
            has_attention_output_dropout: true,
        }
    }

    pub fn model(&self, stem: StemConfig, block: BlockConfig, head: HeadConfig) -> EncoderConfig {
        EncoderConfig {
            hidden_size: self.hidden_size,
            num_hidden_layers: self.num_hidden_layers,
            layer_norm_eps: self.layer_norm_eps,
            stem,
            embedding_dropout: self.hidden_dropout_prob,
            block,
            head,
        }
    }
}
