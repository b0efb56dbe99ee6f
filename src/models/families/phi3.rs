//! Phi-3 and Phi-4: Llama with fused projections, partial RoPE and LongRoPE.

use super::descriptor::Family;
use super::gguf::{
    GgufFamily, MetadataReader, MetadataWriter, ROPE_LONG_FACTORS, ROPE_SHORT_FACTORS, TensorName, TensorNames,
};
use super::parts::{
    Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, KvSource, LayerType, MlpConfig, Names,
    RopeScaling, TransformerConfig,
};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "phi3",
    build: |config, start| Phi3Config::read(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily {
        read: read_gguf,
        names: TensorNames { in_blocks: &[FUSED_TENSORS, TensorNames::LLAMA_BLOCK], ..TensorNames::LLAMA },
        ..GgufFamily::plain("phi3", write_gguf)
    },
};

const NAMES: Names = Names { family: "Phi-3", class: "Phi3ForCausalLM", usual_eos: Some(32_000) };

const DEFAULTS: Defaults = Defaults {
    vocab_size: 32_064,
    hidden_size: 3072,
    intermediate_size: 8192,
    max_position_embeddings: 4096,
    rms_norm_eps: 1e-5,
    pad_token_id: Some(32_000),
    ..Defaults::LLAMA
};

struct Phi3Config {
    common: CommonConfig,
    hidden_act: Activation,
    sliding_window: Option<usize>,
    resid_pdrop: f64,
}

impl Phi3Config {
    fn read(config: &Config) -> Result<Self> {
        let mut common = CommonConfig::read(config, &DEFAULTS)?;
        common.rope.allows_partial_rotation = true;
        common.rope.yarn_is_longrope = true;
        common.rope.original_max_position_embeddings =
            config.optional_size_or("original_max_position_embeddings", Some(4096))?;
        let sliding_window = config.optional_size("sliding_window")?;
        let layer_type = if sliding_window.is_some() { LayerType::Sliding } else { LayerType::Full };
        layer_type.require_of_all(config, common.num_hidden_layers)?;
        Ok(Self {
            common,
            hidden_act: Activation::read(config, "hidden_act", Activation::Silu)?,
            sliding_window,
            resid_pdrop: config.get("resid_pdrop")?.unwrap_or(0.0),
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let attention =
            AttentionConfig { kv_source: KvSource::FusedWithQueries, ..self.common.attention(self.sliding_window)? };
        let mlp = MlpConfig { is_fused: true, ..self.common.mlp(self.hidden_act) };
        let block = BlockConfig { residual_dropout: self.resid_pdrop, ..BlockConfig::new(attention, mlp) };
        Ok(TransformerConfig::new(NAMES, &self.common, vec![block; self.common.num_hidden_layers]))
    }
}

const FUSED_TENSORS: &[TensorName] =
    &[TensorName::new("attn_qkv", "self_attn.qkv_proj"), TensorName::new("ffn_up", "mlp.gate_up_proj")];

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.llama()?;
    reader.copy("rope.scaling.original_context_length", "original_max_position_embeddings")?;
    if let Some(window) = reader.get::<usize>("attention.sliding_window")? {
        reader.config.set("sliding_window", Some(window).filter(|&window| window > 0));
    }
    Ok(())
}

const LLAMA_CPP_MIN_CONTEXT: usize = 256;

fn write_gguf(writer: &mut MetadataWriter) -> Result<()> {
    let config = Phi3Config::read(writer.config)?;
    let model = config.model()?;
    let rope = writer.all_but_rope_scaling(&model, Activation::Silu)?;
    writer.set("attention.sliding_window", config.sliding_window.unwrap_or(0));
    // llama.cpp reads that key, and ignores it. Nor can its context be as short as any window.
    if let Some(window) = config.sliding_window.filter(|&window| window < LLAMA_CPP_MIN_CONTEXT.min(model.context())) {
        return Err(writer.refusal(&format!("a sliding window of {window} tokens")));
    }
    writer.limit_context_to_window(&model);
    writer.set("rope.scaling.original_context_length", rope.original_context);
    if rope.scaling != RopeScaling::LongRope {
        return writer.rope_scaling(rope);
    }
    writer.set("rope.scaling.attn_factor", rope.attention_factor);
    writer.tensors.push((ROPE_SHORT_FACTORS, rope.factors.clone()));
    writer.tensors.push((ROPE_LONG_FACTORS, rope.long_factors.as_ref().unwrap_or(&rope.factors).clone()));
    Ok(())
}
