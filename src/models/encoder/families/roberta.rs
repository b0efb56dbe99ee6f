//! RoBERTa and XLM-RoBERTa: BERT with positions that count from after the padding token's id.

use super::super::config::{EncoderConfig, HeadConfig, PoolerActivation, PoolerConfig, PositionIds};
use super::super::descriptor::{EncoderFamily, Modality};
use super::bert::{self, BertConfig};
use crate::Result;
use crate::io::Config;

pub const FAMILY: EncoderFamily = EncoderFamily {
    model_type: "roberta",
    modality: Modality::Text,
    class: "RobertaForSequenceClassification",
    prefix: "roberta.",
    block_names: bert::BLOCK_NAMES,
    read: |config| Ok(RobertaConfig::read(config, VOCAB_SIZE)?.model()),
};

pub const XLM: EncoderFamily = EncoderFamily {
    model_type: "xlm-roberta",
    class: "XLMRobertaForSequenceClassification",
    read: |config| Ok(RobertaConfig::read(config, XLM_VOCAB_SIZE)?.model()),
    ..FAMILY
};

const VOCAB_SIZE: usize = 50_265;
const XLM_VOCAB_SIZE: usize = 30_522;

struct RobertaConfig {
    bert: BertConfig,
    pad_token_id: usize,
}

impl RobertaConfig {
    fn read(config: &Config, default_vocab_size: usize) -> Result<Self> {
        Ok(Self {
            bert: BertConfig::read(config, default_vocab_size)?,
            pad_token_id: config.need_or("pad_token_id", 1)?,
        })
    }

    fn model(&self) -> EncoderConfig {
        let bert = self.bert.model();
        let stem = self.bert.stem(PositionIds::AfterPadding { pad_token_id: self.pad_token_id });
        let head = HeadConfig {
            pooler: Some(PoolerConfig { name: "classifier.dense", activation: PoolerActivation::Tanh }),
            output_name: "classifier.out_proj",
            ..bert.head
        };
        EncoderConfig { stem, head, ..bert }
    }
}
