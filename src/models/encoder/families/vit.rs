//! ViT: pre-norm blocks over an image's patches, with a linear head on the CLS token.

use serde_json::json;

use super::super::config::{BlockConfig, EncoderConfig, HeadConfig, NormPlacement, PatchConfig, Pooling, StemConfig};
use super::super::descriptor::{BlockNames, EncoderFamily, Modality};
use super::common::{CommonConfig, Defaults};
use crate::Result;
use crate::io::Config;

pub const FAMILY: EncoderFamily = EncoderFamily {
    model_type: "vit",
    modality: Modality::Image,
    class: "ViTForImageClassification",
    prefix: "vit.",
    block_names: BLOCK_NAMES,
    read: |config| Ok(VitConfig::read(config)?.model()),
};

pub const BLOCK_NAMES: BlockNames = BlockNames {
    list: "encoder.layer",
    query: "attention.attention.query",
    key: "attention.attention.key",
    value: "attention.attention.value",
    attention_output: "attention.output.dense",
    attention_norm: "layernorm_before",
    mlp_up: "intermediate.dense",
    mlp_down: "output.dense",
    mlp_norm: "layernorm_after",
};

pub const HEAD: HeadConfig =
    HeadConfig { pooling: Pooling::Cls, pooler: None, dropout: 0.0, output_name: "classifier" };

const DEFAULTS: Defaults = Defaults { dropout: 0.0, layer_norm_eps: 1e-12 };

struct VitConfig {
    common: CommonConfig,
    image_size: usize,
    patch_size: usize,
    intermediate_size: usize,
    qkv_bias: bool,
}

impl VitConfig {
    fn read(config: &Config) -> Result<Self> {
        config.only("num_channels", &[json!(3)])?;
        Ok(Self {
            common: CommonConfig::read(config, &DEFAULTS)?,
            image_size: config.size_or("image_size", 224)?,
            patch_size: config.size_or("patch_size", 16)?,
            intermediate_size: config.size_or("intermediate_size", 3072)?,
            qkv_bias: config.get_or("qkv_bias", Some(true))? == Some(true),
        })
    }

    fn model(&self) -> EncoderConfig {
        let stem = StemConfig::Patches(PatchConfig {
            image_size: self.image_size,
            patch_size: self.patch_size,
            interpolates_positions: false,
            has_mask_token: false,
        });
        let plain = self.common.block(NormPlacement::Pre, self.intermediate_size);
        let block = BlockConfig { has_qkv_bias: self.qkv_bias, ..plain };
        self.common.model(stem, block, HEAD)
    }
}
