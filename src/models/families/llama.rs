//! Llama 2 and 3, and the models that share their architecture, such as SmolLM2.

use super::descriptor::Family;
use super::gguf::{GgufFamily, Layout, MetadataWriter, ROPE_FACTORS};
use super::parts::{
    Activation, BlockConfig, CommonConfig, Defaults, LayerType, MlpConfig, Names, RopeScaling, TransformerConfig,
};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "llama",
    build: |config, start| LlamaConfig::read(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily {
        layout: |tensor, config| Ok(Layout::with_interleaved_rope(tensor, LlamaConfig::read(config)?.common.heads)),
        ..GgufFamily::plain("llama", |writer| write_gguf(writer, &LlamaConfig::read(writer.config)?.model()?))
    },
};

const NAMES: Names = Names { family: "Llama", class: "LlamaForCausalLM", usual_eos: Some(2) };

struct LlamaConfig {
    common: CommonConfig,
    hidden_act: Activation,
    attention_bias: bool,
    mlp_bias: bool,
}

impl LlamaConfig {
    fn read(config: &Config) -> Result<Self> {
        let common = CommonConfig::read(config, &Defaults::LLAMA)?;
        LayerType::Full.require_of_all(config, common.num_hidden_layers)?;
        Ok(Self {
            common,
            hidden_act: Activation::read(config, "hidden_act", Activation::Silu)?,
            attention_bias: config.flag("attention_bias")?,
            mlp_bias: config.flag("mlp_bias")?,
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let attention = self.common.attention(None)?.with_bias(self.attention_bias);
        let mlp = MlpConfig { has_bias: self.mlp_bias, ..self.common.mlp(self.hidden_act) };
        let blocks = vec![BlockConfig::new(attention, mlp); self.common.num_hidden_layers];
        Ok(TransformerConfig::new(NAMES, &self.common, blocks))
    }
}

/// The metadata of llama.cpp's `llama` architecture.
pub fn write_gguf(writer: &mut MetadataWriter, model: &TransformerConfig) -> Result<()> {
    let rope = writer.all_but_rope_scaling(model, Activation::Silu)?;
    writer.limit_context_to_window(model);
    let is_only_factors = rope.long_factors.is_none() && rope.attention_factor == 1.0;
    if matches!(rope.scaling, RopeScaling::Llama3 | RopeScaling::LongRope) && is_only_factors {
        writer.tensors.push((ROPE_FACTORS, rope.factors.clone()));
        return Ok(());
    }
    writer.rope_scaling(rope)
}
