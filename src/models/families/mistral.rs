//! Mistral: Llama with sliding-window attention.

use super::descriptor::{Family, Multimodal};
use super::gguf::{GgufFamily, Layout};
use super::llama;
use super::parts::{Activation, BlockConfig, CommonConfig, Defaults, LayerType, Names, TransformerConfig};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "mistral",
    build: |config, start| MistralConfig::read(config)?.model()?.build(start),
    multimodal: Some(Multimodal {
        model_type: "mistral3",
        other_parts: &["vision_tower.", "multi_modal_projector."],
        is_loaded_whole: true,
    }),
    gguf: GgufFamily {
        layout: |tensor, config| Ok(Layout::with_interleaved_rope(tensor, MistralConfig::read(config)?.common.heads)),
        ..GgufFamily::plain("llama", |writer| llama::write_gguf(writer, &MistralConfig::read(writer.config)?.model()?))
    },
};

const NAMES: Names = Names { family: "Mistral", class: "MistralForCausalLM", usual_eos: Some(2) };

pub const DEFAULTS: Defaults = Defaults {
    intermediate_size: 14_336,
    num_key_value_heads: Some(8),
    max_position_embeddings: 131_072,
    ..Defaults::LLAMA
};

struct MistralConfig {
    common: CommonConfig,
    hidden_act: Activation,
    /// Each layer's sliding window.
    windows: Vec<Option<usize>>,
}

impl MistralConfig {
    fn read(config: &Config) -> Result<Self> {
        let common = CommonConfig::read(config, &DEFAULTS)?;
        let window = config.optional_size_or("sliding_window", Some(4096))?;
        let usual = if window.is_some() { LayerType::Sliding } else { LayerType::Full };
        Ok(Self {
            hidden_act: Activation::read(config, "hidden_act", Activation::Silu)?,
            windows: LayerType::read_windows(config, vec![usual; common.num_hidden_layers], window)?,
            common,
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let mut blocks = Vec::new();
        for &window in &self.windows {
            blocks.push(BlockConfig::new(self.common.attention(window)?, self.common.mlp(self.hidden_act)));
        }
        Ok(TransformerConfig::new(NAMES, &self.common, blocks))
    }
}
