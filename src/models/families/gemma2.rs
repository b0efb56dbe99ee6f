//! Gemma 2: local and global attention by turns, with sandwich norms, and soft caps on the scores and the logits.

use super::descriptor::Family;
use super::gemma3;
use super::gguf::{Conversion, GgufFamily, Layout, MetadataReader, MetadataWriter, TensorInfo, TensorNames};
use super::parts::{
    Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, LayerType, Names, TransformerConfig,
};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "gemma2",
    build: |config, start| Gemma2Config::read(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily {
        read: read_gguf,
        names: TensorNames {
            in_blocks: &[TensorNames::SANDWICH_NORMS, TensorNames::LLAMA_BLOCK],
            ..TensorNames::LLAMA
        },
        layout,
        ..GgufFamily::plain("gemma2", write_gguf)
    },
};

const NAMES: Names = Names { family: "Gemma 2", class: "Gemma2ForCausalLM", usual_eos: Some(1) };

const DEFAULTS: Defaults =
    Defaults { vocab_size: 256_000, max_position_embeddings: 8192, rope_theta: 1e4, ..gemma3::DEFAULTS };

struct Gemma2Config {
    common: CommonConfig,
    hidden_activation: Activation,
    attention_bias: bool,
    query_pre_attn_scalar: f64,
    attn_logit_softcapping: Option<f64>,
    final_logit_softcapping: Option<f64>,
    windows: Vec<Option<usize>>,
}

impl Gemma2Config {
    fn read(config: &Config) -> Result<Self> {
        let mut common = CommonConfig::read(config, &DEFAULTS)?;
        common.norm.is_zero_centred = true;
        let usual = LayerType::Sliding.with_full_every(2, common.num_hidden_layers);
        Ok(Self {
            common,
            hidden_activation: Activation::read(config, "hidden_activation", Activation::GeluTanh)?,
            attention_bias: config.flag("attention_bias")?,
            query_pre_attn_scalar: config.need_or("query_pre_attn_scalar", 256.0)?,
            attn_logit_softcapping: config.get_or("attn_logit_softcapping", Some(50.0))?,
            final_logit_softcapping: config.get_or("final_logit_softcapping", Some(30.0))?,
            windows: LayerType::read_windows(config, usual, config.optional_size_or("sliding_window", Some(4096))?)?,
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let mut blocks = Vec::new();
        for &window in &self.windows {
            let attention = AttentionConfig {
                scale: self.query_pre_attn_scalar.powf(-0.5),
                softcap: self.attn_logit_softcapping,
                ..self.common.attention(window)?.with_bias(self.attention_bias)
            };
            blocks.push(BlockConfig {
                has_sandwich_norms: true,
                ..BlockConfig::new(attention, self.common.mlp(self.hidden_activation))
            });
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
    const LAYERS_OF_THE_27B: usize = 46;
    if common.num_hidden_layers == LAYERS_OF_THE_27B {
        common.hidden_size / common.heads.queries
    } else {
        common.heads.dim
    }
}

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.llama()?;
    reader.copy("attention.sliding_window", "sliding_window")?;
    reader.copy("attn_logit_softcapping", "attn_logit_softcapping")?;
    reader.copy("final_logit_softcapping", "final_logit_softcapping")?;
    let common = CommonConfig::read(&reader.config, &DEFAULTS)?;
    reader.config.set("query_pre_attn_scalar", query_scalar_in_gguf(&common));
    Ok(())
}

fn write_gguf(writer: &mut MetadataWriter) -> Result<()> {
    let config = Gemma2Config::read(writer.config)?;
    let model = config.model()?;
    let has_caps = config.attn_logit_softcapping.and(config.final_logit_softcapping).is_some();
    let has_usual_scalar = config.query_pre_attn_scalar == query_scalar_in_gguf(&config.common) as f64;
    if !has_caps || !has_usual_scalar || writer.full_attention_interval(&model)? != 2 {
        return Err(
            writer.refusal("no soft caps, or another query_pre_attn_scalar or pattern of windows than the usual")
        );
    }
    let rope = writer.all_but_rope_scaling(&model, Activation::GeluTanh)?;
    writer.refuse_biases(&model)?;
    writer.set("attention.sliding_window", config.windows[0]);
    writer.set("attn_logit_softcapping", config.attn_logit_softcapping);
    writer.set("final_logit_softcapping", config.final_logit_softcapping);
    writer.rope_scaling(rope)
}

fn layout(tensor: TensorInfo, _: &Config) -> Result<Layout> {
    Ok(Layout {
        conversion: tensor.kind.ends_with("norm").then_some(Conversion::ZERO_CENTRED_NORM),
        ..Layout::default()
    })
}
