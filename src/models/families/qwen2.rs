//! Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.

use super::descriptor::Family;
use super::gguf::GgufFamily;
use super::parts::{
    Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, LayerType, Names, TransformerConfig,
};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "qwen2",
    build: |config, start| Qwen2Config::read(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily::plain("qwen2", |writer| writer.plain_llama(&Qwen2Config::read(writer.config)?.model()?)),
};

const NAMES: Names = Names { family: "Qwen2", class: "Qwen2ForCausalLM", usual_eos: None };

pub const DEFAULTS: Defaults = Defaults {
    vocab_size: 151_936,
    intermediate_size: 22_016,
    num_key_value_heads: Some(32),
    max_position_embeddings: 32_768,
    ..Defaults::LLAMA
};

struct Qwen2Config {
    common: CommonConfig,
    hidden_act: Activation,
    windows: Vec<Option<usize>>,
}

impl Qwen2Config {
    fn read(config: &Config) -> Result<Self> {
        let common = CommonConfig::read(config, &DEFAULTS)?;
        Ok(Self {
            hidden_act: Activation::read(config, "hidden_act", Activation::Silu)?,
            windows: read_windows(config, common.num_hidden_layers)?,
            common,
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let mut blocks = Vec::new();
        for &window in &self.windows {
            let attention = AttentionConfig { has_qkv_bias: true, ..self.common.attention(window)? };
            blocks.push(BlockConfig::new(attention, self.common.mlp(self.hidden_act)));
        }
        Ok(TransformerConfig::new(NAMES, &self.common, blocks))
    }
}

/// Each layer's sliding window. With `use_sliding_window`, those from `max_window_layers` on have one.
pub fn read_windows(config: &Config, layers: usize) -> Result<Vec<Option<usize>>> {
    let window = match config.flag("use_sliding_window")? {
        true => config.optional_size_or("sliding_window", Some(4096))?,
        false => None,
    };
    let first_sliding = config.get_or("max_window_layers", Some(28))?.unwrap_or(0);
    let usual = |layer| if window.is_some() && layer >= first_sliding { LayerType::Sliding } else { LayerType::Full };
    LayerType::read_windows(config, (0..layers).map(usual).collect(), window)
}
