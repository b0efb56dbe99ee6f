//! BERT: post-norm blocks over token, position and token type embeddings, with a tanh pooler on the CLS token.

use serde_json::json;

use super::super::config::{
    EncoderConfig, HeadConfig, NormPlacement, PoolerActivation, PoolerConfig, Pooling, PositionIds, StemConfig,
    TokenConfig,
};
use super::super::descriptor::{BlockNames, EncoderFamily, Modality};
use super::common::{CommonConfig, Defaults};
use crate::Result;
use crate::io::Config;

pub const FAMILY: EncoderFamily = EncoderFamily {
    model_type: "bert",
    modality: Modality::Text,
    class: "BertForSequenceClassification",
    prefix: "bert.",
    block_names: BLOCK_NAMES,
    read: |config| Ok(BertConfig::read(config, VOCAB_SIZE)?.model()),
};

pub const BLOCK_NAMES: BlockNames = BlockNames {
    list: "encoder.layer",
    query: "attention.self.query",
    key: "attention.self.key",
    value: "attention.self.value",
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    mlp_up: "intermediate.dense",
    mlp_down: "output.dense",
    mlp_norm: "output.LayerNorm",
};

const DEFAULTS: Defaults = Defaults { dropout: 0.1, layer_norm_eps: 1e-12 };
const VOCAB_SIZE: usize = 30_522;

pub struct BertConfig {
    common: CommonConfig,
    vocab_size: usize,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    intermediate_size: usize,
    classifier_dropout: Option<f64>,
}

impl BertConfig {
    pub fn read(config: &Config, default_vocab_size: usize) -> Result<Self> {
        config.only("position_embedding_type", &[json!("absolute")])?;
        config.only("is_decoder", &[json!(false)])?;
        config.only("add_cross_attention", &[json!(false)])?;
        Ok(Self {
            common: CommonConfig::read(config, &DEFAULTS)?,
            vocab_size: config.size_or("vocab_size", default_vocab_size)?,
            max_position_embeddings: config.size_or("max_position_embeddings", 512)?,
            type_vocab_size: config.need_or("type_vocab_size", 2)?,
            intermediate_size: config.size_or("intermediate_size", 3072)?,
            classifier_dropout: config.get("classifier_dropout")?,
        })
    }

    pub fn stem(&self, position_ids: PositionIds) -> StemConfig {
        StemConfig::Tokens(TokenConfig {
            vocab_size: self.vocab_size,
            max_position_embeddings: self.max_position_embeddings,
            type_vocab_size: self.type_vocab_size,
            position_ids,
        })
    }

    pub fn model(&self) -> EncoderConfig {
        let block = self.common.block(NormPlacement::Post, self.intermediate_size);
        let head = HeadConfig {
            pooling: Pooling::Cls,
            pooler: Some(PoolerConfig { name: "bert.pooler.dense", activation: PoolerActivation::Tanh }),
            dropout: self.classifier_dropout.unwrap_or(self.common.hidden_dropout_prob),
            output_name: "classifier",
        };
        self.common.model(self.stem(PositionIds::FromZero), block, head)
    }
}
