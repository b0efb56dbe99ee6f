//! Qwen3: Qwen2 with QK-norm in place of the biases.

use super::descriptor::Family;
use super::gguf::GgufFamily;
use super::parts::{Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, Names, TransformerConfig};
use super::qwen2;
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "qwen3",
    build: |config, start| Qwen3Config::read(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily::plain("qwen3", |writer| writer.plain_llama(&Qwen3Config::read(writer.config)?.model()?)),
};

const NAMES: Names = Names { family: "Qwen3", class: "Qwen3ForCausalLM", usual_eos: None };

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

struct Qwen3Config {
    common: CommonConfig,
    hidden_act: Activation,
    attention_bias: bool,
    windows: Vec<Option<usize>>,
}

impl Qwen3Config {
    fn read(config: &Config) -> Result<Self> {
        let common = CommonConfig::read(config, &DEFAULTS)?;
        Ok(Self {
            hidden_act: Activation::read(config, "hidden_act", Activation::Silu)?,
            attention_bias: config.flag("attention_bias")?,
            windows: qwen2::read_windows(config, common.num_hidden_layers)?,
            common,
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let mut blocks = Vec::new();
        for &window in &self.windows {
            let llamas = self.common.attention(window)?.with_bias(self.attention_bias);
            let attention = AttentionConfig { has_qk_norm: true, ..llamas };
            blocks.push(BlockConfig::new(attention, self.common.mlp(self.hidden_act)));
        }
        Ok(TransformerConfig::new(NAMES, &self.common, blocks))
    }
}
