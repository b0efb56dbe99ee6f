//! gpt-oss: a mixture of experts with a clamped SwiGLU, and attention with sinks, whose every other layer has a short window.

use serde_json::json;

use super::descriptor::Family;
use super::gguf::{GgufFamily, Layout, MetadataReader, MetadataWriter, TensorInfo, TensorName, TensorNames};
use super::parts::{
    Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, ExpertKind, ExpertsConfig, LayerType,
    MixtureConfig, MixtureNames, Names, RopeScaling, TransformerConfig,
};
use crate::Result;
use crate::io::Config;
use crate::nn::Join;

pub const FAMILY: Family = Family {
    model_type: "gpt_oss",
    build: |config, start| GptOssConfig::read(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily {
        read: read_gguf,
        names: TensorNames {
            in_blocks: &[BLOCK_TENSORS, TensorNames::EXPERTS, TensorNames::LLAMA_BLOCK],
            ..TensorNames::LLAMA
        },
        layout,
        gate_and_up: Join::Interleaved(1),
        ..GgufFamily::plain("gpt-oss", write_gguf)
    },
};

const NAMES: Names = Names { family: "gpt-oss", class: "GptOssForCausalLM", usual_eos: None };

const DEFAULTS: Defaults = Defaults {
    vocab_size: 201_088,
    hidden_size: 2880,
    intermediate_size: 2880,
    num_hidden_layers: 36,
    num_attention_heads: 64,
    num_key_value_heads: Some(8),
    head_dim: Some(64),
    max_position_embeddings: 131_072,
    rms_norm_eps: 1e-5,
    rope_theta: 150_000.0,
    ..Defaults::LLAMA
};

/// llama.cpp knows no other.
const USUAL_EXPERTS: ExpertKind = ExpertKind::ClampedSwiglu { alpha: 1.702, limit: 7.0 };

const BLOCK_TENSORS: &[TensorName] = &[
    TensorName::new("post_attention_norm", "post_attention_layernorm"),
    TensorName::new("attn_sinks.weight", "self_attn.sinks"),
    TensorName::new("ffn_gate_inp", "mlp.router"),
    TensorName::new("ffn_gate_up_exps.bias", "mlp.experts.gate_up_proj_bias"),
    TensorName::new("ffn_down_exps.bias", "mlp.experts.down_proj_bias"),
];

struct GptOssConfig {
    common: CommonConfig,
    attention_bias: bool,
    windows: Vec<Option<usize>>,
    experts: ExpertsConfig,
}

impl GptOssConfig {
    fn read(config: &Config) -> Result<Self> {
        let mut common = CommonConfig::read(config, &DEFAULTS)?;
        if ["rope_parameters", "rope_scaling"].iter().all(|key| config.entries.get(*key).is_none_or(|x| x.is_null())) {
            let usual =
                r#"{"rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096}"#;
            common.rope.rope_parameters = common.rope.rope_parameters.with_defaults(usual)?;
        }
        let usual = LayerType::Sliding.with_full_every(2, common.num_hidden_layers);
        let experts = ExpertsConfig {
            count: config.size_or("num_local_experts", config.size_or("num_experts", 128)?)?,
            top_k: config.size_or("num_experts_per_tok", 4)?,
            intermediate_size: common.intermediate_size,
            kind: ExpertKind::ClampedSwiglu {
                alpha: config.need_or("swiglu_alpha", 1.702)?,
                limit: config.need_or("swiglu_limit", 7.0)?,
            },
        };
        Ok(Self {
            common,
            attention_bias: config.need_or("attention_bias", true)?,
            windows: LayerType::read_windows(config, usual, config.optional_size_or("sliding_window", Some(128))?)?,
            experts: experts.checked(config)?,
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let names = MixtureNames { layer: "mlp", router: "router" };
        let mixture = MixtureConfig { names, experts: self.experts, renormalises: true, shared_expert: None };
        let mut blocks = Vec::new();
        for &window in &self.windows {
            let llamas = self.common.attention(window)?.with_bias(self.attention_bias);
            blocks.push(BlockConfig::new(AttentionConfig { has_sinks: true, ..llamas }, mixture));
        }
        // The experts' down projections overflow f16.
        Ok(TransformerConfig { outgrows_f16: true, ..TransformerConfig::new(NAMES, &self.common, blocks) })
    }
}

fn layout(tensor: TensorInfo, _: &Config) -> Result<Layout> {
    Ok(Layout { is_transposed: tensor.is_a_stack, ..Layout::default() })
}

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.llama()?;
    reader.copy("attention.sliding_window", "sliding_window")?;
    reader.experts(["num_local_experts", "num_experts_per_tok", "intermediate_size"])?;
    match reader.config.entries.get_mut("rope_scaling").and_then(|scaling| scaling.as_object_mut()) {
        // Older files do not say that the published models' ramp has fractional ends.
        Some(scaling) => drop(scaling.entry("truncate").or_insert(json!(false))),
        None => reader.config.set("rope_scaling", json!({ "rope_type": "default" })),
    }
    Ok(())
}

fn write_gguf(writer: &mut MetadataWriter) -> Result<()> {
    let config = GptOssConfig::read(writer.config)?;
    let model = config.model()?;
    if config.experts.kind != USUAL_EXPERTS || !config.attention_bias || writer.full_attention_interval(&model)? != 2 {
        return Err(writer.refusal("other experts, biases or windows than the published models'"));
    }
    let rope = writer.all_but_rope_scaling(&model, Activation::Silu)?;
    writer.mixtures(&model)?;
    writer.set("attention.sliding_window", config.windows[0]);
    let RopeScaling::Yarn { factor, betas, truncates, .. } = rope.scaling else { return writer.rope_scaling(rope) };
    if (1.0 + 0.1 * factor.ln() - rope.attention_factor).abs() > 1e-6 {
        return Err(writer.refusal("these rotary positions"));
    }
    writer.yarn(rope, factor, betas);
    writer.set("rope.scaling.yarn_truncate", truncates);
    Ok(())
}
