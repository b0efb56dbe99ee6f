//! DistilBERT: BERT with no token types, no dropout on attention's output, and a ReLU in its head.

use super::super::config::{
    Activation, BlockConfig, EncoderConfig, HeadConfig, NormPlacement, PoolerActivation, PoolerConfig, Pooling,
    PositionIds, StemConfig, TokenConfig,
};
use super::super::descriptor::{BlockNames, EncoderFamily, Modality};
use crate::Result;
use crate::io::Config;
use crate::models::layer_count;

pub const FAMILY: EncoderFamily = EncoderFamily {
    model_type: "distilbert",
    modality: Modality::Text,
    class: "DistilBertForSequenceClassification",
    prefix: "distilbert.",
    block_names: BlockNames {
        list: "transformer.layer",
        query: "attention.q_lin",
        key: "attention.k_lin",
        value: "attention.v_lin",
        attention_output: "attention.out_lin",
        attention_norm: "sa_layer_norm",
        mlp_up: "ffn.lin1",
        mlp_down: "ffn.lin2",
        mlp_norm: "output_layer_norm",
    },
    read: |config| Ok(DistilBertConfig::read(config)?.model()),
};

/// No key sets it.
const LAYER_NORM_EPS: f64 = 1e-12;

struct DistilBertConfig {
    vocab_size: usize,
    max_position_embeddings: usize,
    dim: usize,
    n_layers: usize,
    n_heads: usize,
    hidden_dim: usize,
    activation: Activation,
    dropout: f64,
    attention_dropout: f64,
    seq_classif_dropout: f64,
}

impl DistilBertConfig {
    fn read(config: &Config) -> Result<Self> {
        // `transformers` knows three sizes by BERT's names too, and those take precedence.
        let key_or_alias = |key, alias| if config.entries.contains_key(alias) { alias } else { key };
        Ok(Self {
            vocab_size: config.size_or("vocab_size", 30_522)?,
            max_position_embeddings: config.size_or("max_position_embeddings", 512)?,
            dim: config.size_or(key_or_alias("dim", "hidden_size"), 768)?,
            n_layers: layer_count(config, key_or_alias("n_layers", "num_hidden_layers"), 6)?,
            n_heads: config.size_or(key_or_alias("n_heads", "num_attention_heads"), 12)?,
            hidden_dim: config.size_or("hidden_dim", 3072)?,
            activation: Activation::read(config, "activation")?,
            dropout: config.need_or("dropout", 0.1)?,
            attention_dropout: config.need_or("attention_dropout", 0.1)?,
            seq_classif_dropout: config.need_or("seq_classif_dropout", 0.2)?,
        })
    }

    fn model(&self) -> EncoderConfig {
        EncoderConfig {
            hidden_size: self.dim,
            num_hidden_layers: self.n_layers,
            layer_norm_eps: LAYER_NORM_EPS,
            stem: StemConfig::Tokens(TokenConfig {
                vocab_size: self.vocab_size,
                max_position_embeddings: self.max_position_embeddings,
                type_vocab_size: 0,
                position_ids: PositionIds::FromZero,
            }),
            embedding_dropout: self.dropout,
            block: BlockConfig {
                num_attention_heads: self.n_heads,
                intermediate_size: self.hidden_dim,
                activation: self.activation,
                norm_placement: NormPlacement::Post,
                has_qkv_bias: true,
                has_layer_scale: false,
                attention_dropout: self.attention_dropout,
                hidden_dropout: self.dropout,
                has_attention_output_dropout: false,
            },
            head: HeadConfig {
                pooling: Pooling::Cls,
                pooler: Some(PoolerConfig { name: "pre_classifier", activation: PoolerActivation::Relu }),
                dropout: self.seq_classif_dropout,
                output_name: "classifier",
            },
        }
    }
}
