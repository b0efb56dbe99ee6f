//! Gemma 3: five layers of local attention to each global one, with QK-norm and sandwich norms.

use serde_json::{Value, json};

use super::descriptor::{Family, Multimodal};
use super::gguf::{Conversion, GgufFamily, Layout, MetadataReader, MetadataWriter, TensorInfo, TensorNames};
use super::parts::{
    Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, LayerType, Names, TransformerConfig,
};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "gemma3_text",
    build: |config, start| Gemma3Config::read(config)?.model()?.build(start),
    multimodal: Some(Multimodal {
        model_type: "gemma3",
        other_parts: &["vision_tower.", "multi_modal_projector."],
        is_loaded_whole: true,
    }),
    gguf: GgufFamily {
        read: read_gguf,
        names: TensorNames {
            in_blocks: &[TensorNames::SANDWICH_NORMS, TensorNames::LLAMA_BLOCK],
            ..TensorNames::LLAMA
        },
        layout,
        // The 4B, the 12B and the 27B have a vision tower, and the smaller ones do not.
        was_multimodal: |config| Ok(matches!(config.get("num_hidden_layers")?, Some(34 | 48 | 62))),
        ..GgufFamily::plain("gemma3", write_gguf)
    },
};

const NAMES: Names = Names { family: "Gemma 3", class: "Gemma3ForCausalLM", usual_eos: Some(1) };

pub const DEFAULTS: Defaults = Defaults {
    vocab_size: 262_208,
    hidden_size: 2304,
    intermediate_size: 9216,
    num_hidden_layers: 26,
    num_attention_heads: 8,
    num_key_value_heads: Some(4),
    head_dim: Some(256),
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-6,
    rope_theta: 1e6,
    tie_word_embeddings: true,
    pad_token_id: Some(0),
};

struct Gemma3Config {
    common: CommonConfig,
    hidden_activation: Activation,
    attention_bias: bool,
    query_pre_attn_scalar: f64,
    final_logit_softcapping: Option<f64>,
    sliding_window: Option<usize>,
    windows: Vec<Option<usize>>,
}

impl Gemma3Config {
    fn read(config: &Config) -> Result<Self> {
        config.only("attn_logit_softcapping", &[])?;
        let mut common = CommonConfig::read(config, &DEFAULTS)?;
        common.norm.is_zero_centred = true;
        common.rope.rope_local_base_freq = config.get_or("rope_local_base_freq", Some(10_000.0))?;
        let sliding_window = config.optional_size_or("sliding_window", Some(4096))?;
        let interval = LayerType::read_interval(config, "sliding_window_pattern", 6)?;
        let usual = LayerType::Sliding.with_full_every(interval, common.num_hidden_layers);
        Ok(Self {
            common,
            hidden_activation: Activation::read(config, "hidden_activation", Activation::GeluTanh)?,
            attention_bias: config.flag("attention_bias")?,
            query_pre_attn_scalar: config.need_or("query_pre_attn_scalar", 256.0)?,
            final_logit_softcapping: config.get("final_logit_softcapping")?,
            sliding_window,
            windows: LayerType::read_windows(config, usual, sliding_window)?,
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let mut blocks = Vec::new();
        for &window in &self.windows {
            let attention = AttentionConfig {
                scale: self.query_pre_attn_scalar.powf(-0.5),
                has_qk_norm: true,
                ..self.common.attention(window)?.with_bias(self.attention_bias)
            };
            let mlp = self.common.mlp(self.hidden_activation);
            blocks.push(BlockConfig { has_sandwich_norms: true, ..BlockConfig::new(attention, mlp) });
        }
        Ok(TransformerConfig {
            scales_embeddings: true,
            logit_softcap: self.final_logit_softcapping,
            outgrows_f16: true,
            ..TransformerConfig::new(NAMES, &self.common, blocks)
        })
    }
}

/// What llama.cpp takes for `query_pre_attn_scalar`, which no file holds.
fn query_scalar_in_gguf(common: &CommonConfig) -> usize {
    const LAYERS_OF_THE_27B: usize = 62;
    if common.num_hidden_layers == LAYERS_OF_THE_27B {
        common.hidden_size / common.heads.queries
    } else {
        common.heads.dim
    }
}

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.llama()?;
    read_windows(reader)?;
    reader.copy("rope.freq_base_swa", "rope_local_base_freq")?;
    reader.copy("final_logit_softcapping", "final_logit_softcapping")?;
    // llama.cpp's converter always writes the first of these keys, and never the others.
    if !reader.has_any("rope.freq_base") || ["rope.local.", "rope.global.", "mm."].iter().any(|x| reader.has_any(x)) {
        read_ollamas_settings(reader)?;
    }
    let common = CommonConfig::read(&reader.config, &DEFAULTS)?;
    reader.config.set("query_pre_attn_scalar", query_scalar_in_gguf(&common));
    Ok(())
}

fn read_windows(reader: &mut MetadataReader) -> Result<()> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let window = reader.get::<usize>("attention.sliding_window")?.filter(|&window| window > 0);
    reader.config.set("sliding_window", window);
    match reader.get::<Value>(PATTERN)? {
        _ if window.is_none() => reader.config.set("sliding_window_pattern", 1),
        Some(Value::Array(_)) => {
            let layer_type = |is_sliding| if is_sliding { LayerType::Sliding } else { LayerType::Full }.name();
            let layer_types = Vec::from_iter(reader.layer_flags(PATTERN)?.into_iter().flatten().map(layer_type));
            reader.config.set("layer_types", layer_types);
        }
        _ => reader.copy(PATTERN, "sliding_window_pattern")?,
    }
    Ok(())
}

/// Ollama's files name the thetas differently, and have two faults that it mends as it loads them.
fn read_ollamas_settings(reader: &mut MetadataReader) -> Result<()> {
    const CONTEXT_OF_THE_1B: usize = 32_768;
    const LAYERS_OF_THE_1B: usize = 26;
    const SCALED_CONTEXT: usize = 131_072;
    reader.copy("rope.global.freq_base", "rope_theta")?;
    reader.copy("rope.local.freq_base", "rope_local_base_freq")?;
    // The scaling of the 4B, the 12B and the 27B is left out. The first files of those have no RoPE key at all, and a
    // shorter context.
    let context = reader.config.size_or("max_position_embeddings", SCALED_CONTEXT)?;
    let has_theta = reader.config.get::<f64>("rope_theta")?.is_some();
    let is_large = context >= SCALED_CONTEXT || (!has_theta && context != CONTEXT_OF_THE_1B);
    if is_large && !reader.has_any("rope.scal") {
        reader.config.set("rope_scaling", json!({ "rope_type": "linear", "factor": 8.0 }));
    }
    // The 1B is given Gemma 2's soft cap.
    if reader.config.get("num_hidden_layers")? == Some(LAYERS_OF_THE_1B) {
        reader.config.set("final_logit_softcapping", Value::Null);
    }
    Ok(())
}

fn write_gguf(writer: &mut MetadataWriter) -> Result<()> {
    let config = Gemma3Config::read(writer.config)?;
    let model = config.model()?;
    let rope = writer.all_but_rope_scaling(&model, Activation::GeluTanh)?;
    writer.refuse_biases(&model)?;
    writer.set("attention.sliding_window", config.sliding_window);
    writer.set("attention.sliding_window_pattern", writer.full_attention_interval(&model)?);
    writer.set("final_logit_softcapping", config.final_logit_softcapping);
    writer.sliding_rope(&model)?;
    writer.rope_scaling(rope)
}

fn layout(tensor: TensorInfo, config: &Config) -> Result<Layout> {
    let mut conversion = Conversion::ZERO_CENTRED_NORM;
    if tensor.kind == "attn_q_norm" {
        let config = Gemma3Config::read(config)?;
        conversion.gain = (query_scalar_in_gguf(&config.common) as f64 / config.query_pre_attn_scalar).sqrt() as f32;
    }
    Ok(Layout { conversion: tensor.kind.ends_with("norm").then_some(conversion), ..Layout::default() })
}
