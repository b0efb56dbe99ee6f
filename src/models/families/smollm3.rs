//! SmolLM3: Llama with NoPE, no position encoding, in every fourth layer.

use super::descriptor::Family;
use super::gguf::{GgufFamily, Layout, MetadataReader, MetadataWriter};
use super::parts::{Activation, BlockConfig, CommonConfig, Defaults, LayerType, MlpConfig, Names, TransformerConfig};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "smollm3",
    build: |config, start| SmolLm3Config::read(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily {
        read: read_gguf,
        layout: |tensor, config| Ok(Layout::with_interleaved_rope(tensor, SmolLm3Config::read(config)?.common.heads)),
        ..GgufFamily::plain("smollm3", write_gguf)
    },
};

const NAMES: Names = Names { family: "SmolLM3", class: "SmolLM3ForCausalLM", usual_eos: Some(128_001) };

const DEFAULTS: Defaults = Defaults {
    vocab_size: 128_256,
    hidden_size: 2048,
    num_hidden_layers: 36,
    num_attention_heads: 16,
    num_key_value_heads: Some(4),
    max_position_embeddings: 32_768,
    rope_theta: 2e6,
    tie_word_embeddings: true,
    pad_token_id: Some(128_004),
    ..Defaults::LLAMA
};

const NOPE_INTERVAL: usize = 4;

struct SmolLm3Config {
    common: CommonConfig,
    hidden_act: Activation,
    attention_bias: bool,
    mlp_bias: bool,
    /// For each layer.
    has_rope: Vec<bool>,
    windows: Vec<Option<usize>>,
}

impl SmolLm3Config {
    fn read(config: &Config) -> Result<Self> {
        let common = CommonConfig::read(config, &DEFAULTS)?;
        let count = common.num_hidden_layers;
        // Despite the key's name, a 1 marks a layer that has RoPE.
        let has_rope: Vec<bool> = match config.get::<Vec<u8>>("no_rope_layers")? {
            Some(flags) => flags.iter().take(count).map(|&flag| flag != 0).collect(),
            None => rope_but_in_every(config.size_or("no_rope_layer_interval", NOPE_INTERVAL)?, count),
        };
        if has_rope.len() < count {
            return Err(config.error(format_args!("no_rope_layers does not list {count} layers")));
        }
        let window = if config.flag("use_sliding_window")? { config.optional_size("sliding_window")? } else { None };
        let usual = |&has_rope: &bool| if window.is_some() && !has_rope { LayerType::Sliding } else { LayerType::Full };
        Ok(Self {
            common,
            hidden_act: Activation::read(config, "hidden_act", Activation::Silu)?,
            attention_bias: config.flag("attention_bias")?,
            mlp_bias: config.flag("mlp_bias")?,
            windows: LayerType::read_windows(config, has_rope.iter().map(usual).collect(), window)?,
            has_rope,
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let mlp = MlpConfig { has_bias: self.mlp_bias, ..self.common.mlp(self.hidden_act) };
        let mut blocks = Vec::new();
        for (&window, &has_rope) in self.windows.iter().zip(&self.has_rope) {
            let mut attention = self.common.attention(window)?.with_bias(self.attention_bias);
            if !has_rope {
                attention.rope = None;
            }
            blocks.push(BlockConfig::new(attention, mlp));
        }
        Ok(TransformerConfig::new(NAMES, &self.common, blocks))
    }
}

fn rope_but_in_every(interval: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(interval)).collect()
}

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.llama()?;
    if let Some(has_rope) = reader.layer_flags("attention.rope_pattern")? {
        reader.config.set("no_rope_layers", Vec::from_iter(has_rope.into_iter().map(u8::from)));
    }
    Ok(())
}

fn write_gguf(writer: &mut MetadataWriter) -> Result<()> {
    let config = SmolLm3Config::read(writer.config)?;
    if config.has_rope != rope_but_in_every(NOPE_INTERVAL, config.has_rope.len()) {
        return Err(writer.refusal("other no_rope_layers than every fourth"));
    }
    writer.plain_llama(&config.model()?)
}
