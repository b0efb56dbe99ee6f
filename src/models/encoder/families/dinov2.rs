//! DINOv2: ViT with LayerScale, interpolated position embeddings, and a head that also reads the patches' mean.

use serde_json::json;

use super::super::config::{BlockConfig, EncoderConfig, HeadConfig, NormPlacement, PatchConfig, Pooling, StemConfig};
use super::super::descriptor::{BlockNames, EncoderFamily, Modality};
use super::common::{CommonConfig, Defaults};
use super::vit;
use crate::Result;
use crate::io::Config;

pub const FAMILY: EncoderFamily = EncoderFamily {
    model_type: "dinov2",
    modality: Modality::Image,
    class: "Dinov2ForImageClassification",
    prefix: "dinov2.",
    block_names: BlockNames {
        attention_norm: "norm1",
        mlp_up: "mlp.fc1",
        mlp_down: "mlp.fc2",
        mlp_norm: "norm2",
        ..vit::BLOCK_NAMES
    },
    read: |config| Ok(Dinov2Config::read(config)?.model()),
};

const DEFAULTS: Defaults = Defaults { dropout: 0.0, layer_norm_eps: 1e-6 };

struct Dinov2Config {
    common: CommonConfig,
    image_size: usize,
    patch_size: usize,
    mlp_ratio: f64,
    qkv_bias: bool,
    use_mask_token: bool,
}

impl Dinov2Config {
    fn read(config: &Config) -> Result<Self> {
        config.only("num_channels", &[json!(3)])?;
        config.only("drop_path_rate", &[json!(0.0), json!(0)])?;
        config.only("use_swiglu_ffn", &[json!(false)])?;
        Ok(Self {
            common: CommonConfig::read(config, &DEFAULTS)?,
            image_size: config.size_or("image_size", 224)?,
            patch_size: config.size_or("patch_size", 14)?,
            mlp_ratio: config.need_or("mlp_ratio", 4.0)?,
            qkv_bias: config.get_or("qkv_bias", Some(true))? == Some(true),
            use_mask_token: config.get("use_mask_token")?.unwrap_or(true),
        })
    }

    fn model(&self) -> EncoderConfig {
        let stem = StemConfig::Patches(PatchConfig {
            image_size: self.image_size,
            patch_size: self.patch_size,
            interpolates_positions: true,
            has_mask_token: self.use_mask_token,
        });
        let intermediate_size = (self.common.hidden_size as f64 * self.mlp_ratio) as usize;
        let plain = self.common.block(NormPlacement::Pre, intermediate_size);
        let block = BlockConfig { has_qkv_bias: self.qkv_bias, has_layer_scale: true, ..plain };
        let head = HeadConfig { pooling: Pooling::ClsAndMean, ..vit::HEAD };
        self.common.model(stem, block, head)
    }
}
