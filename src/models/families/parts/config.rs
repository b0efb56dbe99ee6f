//! The keys of `config.json` that Llama and all its descendants have. A family reads its own keys itself, so those of
//! other families are ignored, as in `transformers`. A few that any `config.json` may have, and that say that the weights
//! are for another model, are refused instead: `layer_types`, `per_layer_config`, and those that change RoPE or the mask.

use serde_json::json;

use super::attention::{AttentionConfig, KvSource};
use super::heads::Heads;
use super::layer_types::LayerType;
use super::mlp::{Activation, MlpConfig};
use super::norm::NormConfig;
use super::rope_config::RopeKeys;
use crate::Result;
use crate::io::Config;
use crate::models::layer_count;

/// What a family's class in `transformers` takes for a key that is absent.
pub struct Defaults {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    /// `None` for one for each query head.
    pub num_key_value_heads: Option<usize>,
    /// `None` for an equal share of `hidden_size`.
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f64,
    pub tie_word_embeddings: bool,
    pub pad_token_id: Option<i32>,
}

impl Defaults {
    pub const LLAMA: Self = Self {
        vocab_size: 32_000,
        hidden_size: 4096,
        intermediate_size: 11_008,
        num_hidden_layers: 32,
        num_attention_heads: 32,
        num_key_value_heads: None,
        head_dim: None,
        max_position_embeddings: 2048,
        rms_norm_eps: 1e-6,
        rope_theta: 10_000.0,
        tie_word_embeddings: false,
        pad_token_id: None,
    };
}

#[derive(Clone, Debug)]
pub struct CommonConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub heads: Heads,
    pub max_position_embeddings: usize,
    pub norm: NormConfig,
    pub rope: RopeKeys,
    pub attention_dropout: f64,
    pub tie_word_embeddings: bool,
    pub pad_token_id: Option<i32>,
}

impl CommonConfig {
    /// For a family whose layers all have the same sizes.
    pub fn read(config: &Config, defaults: &Defaults) -> Result<Self> {
        config.only("per_layer_config", &[json!({})])?;
        Self::read_allowing_per_layer_config(config, defaults)
    }

    /// For a family that reads `per_layer_config` itself.
    pub fn read_allowing_per_layer_config(config: &Config, defaults: &Defaults) -> Result<Self> {
        config.only("rope_interleaved", &[json!(false)])?;
        config.only("use_bidirectional_attention", &[json!(false), json!("vision")])?;
        let hidden_size = config.size_or("hidden_size", defaults.hidden_size)?;
        let queries = config.size_or("num_attention_heads", defaults.num_attention_heads)?;
        let heads = Heads {
            queries,
            kv: config.optional_size_or("num_key_value_heads", defaults.num_key_value_heads)?.unwrap_or(queries),
            dim: config.optional_size_or("head_dim", defaults.head_dim)?.unwrap_or(hidden_size / queries),
        };
        let max_position_embeddings = config.size_or("max_position_embeddings", defaults.max_position_embeddings)?;
        let epsilon = config.need_or("rms_norm_eps", defaults.rms_norm_eps)?;
        Ok(Self {
            vocab_size: config.size_or("vocab_size", defaults.vocab_size)?,
            hidden_size,
            intermediate_size: config.size_or("intermediate_size", defaults.intermediate_size)?,
            num_hidden_layers: layer_count(config, "num_hidden_layers", defaults.num_hidden_layers)?,
            heads: heads.checked(config)?,
            max_position_embeddings,
            norm: NormConfig { epsilon, is_zero_centred: false },
            rope: RopeKeys::read(config, defaults.rope_theta, max_position_embeddings)?,
            attention_dropout: config.get("attention_dropout")?.unwrap_or(0.0),
            tie_word_embeddings: config.get_or("tie_word_embeddings", Some(defaults.tie_word_embeddings))?
                == Some(true),
            pad_token_id: config.get_or("pad_token_id", defaults.pad_token_id)?,
        })
    }

    /// Llama's attention with no biases, which a family then changes.
    pub fn attention(&self, window: Option<usize>) -> Result<AttentionConfig> {
        self.attention_with(self.heads, window)
    }

    /// The same, for a layer with heads of its own.
    pub fn attention_with(&self, heads: Heads, window: Option<usize>) -> Result<AttentionConfig> {
        let layer_type = if window.is_some() { LayerType::Sliding } else { LayerType::Full };
        Ok(AttentionConfig {
            heads,
            window,
            rope: Some(self.rope.resolve(layer_type, heads.dim)?),
            scale: (heads.dim as f64).powf(-0.5),
            dropout: self.attention_dropout,
            kv_source: KvSource::Projections,
            has_qkv_bias: false,
            has_output_bias: false,
            has_qk_norm: false,
            has_value_norm: false,
            has_output_gate: false,
            has_sinks: false,
            softcap: None,
        })
    }

    /// Llama's MLP with no biases.
    pub fn mlp(&self, activation: Activation) -> MlpConfig {
        MlpConfig { intermediate_size: self.intermediate_size, activation, has_bias: false, is_fused: false }
    }
}
