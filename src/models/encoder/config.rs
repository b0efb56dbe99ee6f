//! The description of an encoder, which each family fills in from its own `config.json`.

use serde_json::json;

use crate::io::Config;
use crate::models::Start;
use crate::nn::LayerNorm;
use crate::{Result, Tensor};

pub struct EncoderConfig {
    pub hidden_size: usize,
    pub num_hidden_layers: usize,
    pub layer_norm_eps: f64,
    pub stem: StemConfig,
    pub embedding_dropout: f64,
    pub block: BlockConfig,
    pub head: HeadConfig,
}

impl EncoderConfig {
    pub fn layer_norm(&self, start: Start) -> Result<LayerNorm> {
        Ok(LayerNorm::new(self.hidden_size, start.device)?.epsilon(self.layer_norm_eps))
    }
}

pub enum StemConfig {
    Tokens(TokenConfig),
    Patches(PatchConfig),
}

pub struct TokenConfig {
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    /// 0 for a model with no token type embeddings.
    pub type_vocab_size: usize,
    pub position_ids: PositionIds,
}

#[derive(Clone, Copy, Debug)]
pub enum PositionIds {
    FromZero,
    /// RoBERTa's: they count from `pad_token_id + 1`, and skip padding tokens.
    AfterPadding {
        pad_token_id: usize,
    },
}

pub struct PatchConfig {
    pub image_size: usize,
    pub patch_size: usize,
    /// Whether the position embeddings are resized to fit images of any size.
    pub interpolates_positions: bool,
    pub has_mask_token: bool,
}

pub struct BlockConfig {
    pub num_attention_heads: usize,
    pub intermediate_size: usize,
    pub activation: Activation,
    pub norm_placement: NormPlacement,
    pub has_qkv_bias: bool,
    pub has_layer_scale: bool,
    /// On the attention probabilities.
    pub attention_dropout: f64,
    /// On the MLP's output.
    pub hidden_dropout: f64,
    /// Whether `hidden_dropout` applies to attention's output too.
    pub has_attention_output_dropout: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum NormPlacement {
    /// `x + f(norm(x))`, with a final norm after the last block.
    Pre,
    /// `norm(x + f(x))`.
    Post,
}

#[derive(Clone, Copy, Debug)]
pub enum Activation {
    Gelu,
    GeluTanh,
}

impl Activation {
    /// The one that `key` names. The default is the exact GELU.
    pub fn read(config: &Config, key: &str) -> Result<Self> {
        config.only(key, &[json!("gelu"), json!("gelu_new"), json!("gelu_pytorch_tanh")])?;
        match config.get::<String>(key)?.as_deref() {
            None | Some("gelu") => Ok(Self::Gelu),
            Some(_) => Ok(Self::GeluTanh),
        }
    }

    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Gelu => x.gelu(),
            Self::GeluTanh => x.gelu_tanh(),
        }
    }
}

/// The head of a classifier or a regressor.
pub struct HeadConfig {
    pub pooling: Pooling,
    pub pooler: Option<PoolerConfig>,
    pub dropout: f64,
    /// The name of the output layer.
    pub output_name: &'static str,
}

/// How the hidden states become one vector.
#[derive(Clone, Copy, Debug)]
pub enum Pooling {
    Cls,
    /// The CLS token's, concatenated with the mean of the patches'.
    ClsAndMean,
}

/// A hidden layer between the pooling and the output layer.
#[derive(Clone, Copy, Debug)]
pub struct PoolerConfig {
    pub name: &'static str,
    pub activation: PoolerActivation,
}

#[derive(Clone, Copy, Debug)]
pub enum PoolerActivation {
    Tanh,
    Relu,
}

impl PoolerActivation {
    pub fn apply(self, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Tanh => x.tanh(),
            Self::Relu => x.relu(),
        }
    }
}
