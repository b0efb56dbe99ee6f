//! All that the loader knows of a family of encoders.

use super::config::EncoderConfig;
use crate::Result;
use crate::io::Config;

#[derive(Debug)]
pub struct EncoderFamily {
    /// As in `config.json`.
    pub model_type: &'static str,
    pub modality: Modality,
    /// The class of its classifier in `transformers`.
    pub class: &'static str,
    /// What its parameters' names begin with, except for those of the head.
    pub prefix: &'static str,
    pub block_names: BlockNames,
    pub read: fn(&Config) -> Result<EncoderConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Modality {
    Text,
    Image,
}

/// What `transformers` calls the layers of a block.
#[derive(Debug)]
pub struct BlockNames {
    /// The list of blocks: what comes before a block's number.
    pub list: &'static str,
    pub query: &'static str,
    pub key: &'static str,
    pub value: &'static str,
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub mlp_up: &'static str,
    pub mlp_down: &'static str,
    pub mlp_norm: &'static str,
}
