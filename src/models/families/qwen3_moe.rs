//! Qwen3-MoE: Qwen3, with a mixture of experts in place of the MLP.

use super::descriptor::Family;
use super::gguf::{GgufFamily, MetadataReader, MetadataWriter, TensorNames};
use super::parts::{
    Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, ExpertKind, ExpertsConfig, LayerType,
    MixtureConfig, MixtureNames, Names, TransformerConfig,
};
use super::qwen2;
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    build: |config, start| Qwen3MoeConfig::read(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily {
        read: read_gguf,
        names: TensorNames { in_blocks: &[TensorNames::EXPERTS, TensorNames::LLAMA_BLOCK], ..TensorNames::LLAMA },
        ..GgufFamily::plain("qwen3moe", write_gguf)
    },
};

const NAMES: Names = Names { family: "Qwen3-MoE", class: "Qwen3MoeForCausalLM", usual_eos: None };

pub const MIXTURE_NAMES: MixtureNames = MixtureNames { layer: "mlp", router: "gate" };
/// The config's keys for the number of experts, how many a token goes to, and their width.
pub const EXPERT_KEYS: [&str; 3] = ["num_experts", "num_experts_per_tok", "moe_intermediate_size"];

const DEFAULTS: Defaults = Defaults {
    hidden_size: 2048,
    intermediate_size: 6144,
    num_hidden_layers: 24,
    num_key_value_heads: Some(4),
    ..qwen2::DEFAULTS
};

struct Qwen3MoeConfig {
    common: CommonConfig,
    hidden_act: Activation,
    attention_bias: bool,
    sliding_window: Option<usize>,
    mixture: MixtureConfig,
    decoder_sparse_step: usize,
    mlp_only_layers: Vec<usize>,
}

impl Qwen3MoeConfig {
    fn read(config: &Config) -> Result<Self> {
        let common = CommonConfig::read(config, &DEFAULTS)?;
        let hidden_act = Activation::read(config, "hidden_act", Activation::Silu)?;
        let has_window = config.flag("use_sliding_window")?;
        let sliding_window = config.optional_size_or("sliding_window", Some(4096))?.filter(|_| has_window);
        let layer_type = if sliding_window.is_some() { LayerType::Sliding } else { LayerType::Full };
        layer_type.require_of_all(config, common.num_hidden_layers)?;
        // `transformers` now saves the count under another key.
        let count = config.size_or("num_experts", config.size_or("num_local_experts", 128)?)?;
        let experts = ExpertsConfig {
            count,
            top_k: config.size_or("num_experts_per_tok", 8)?,
            intermediate_size: config.size_or("moe_intermediate_size", 768)?,
            kind: ExpertKind::Gated(hidden_act),
        };
        Ok(Self {
            common,
            hidden_act,
            attention_bias: config.flag("attention_bias")?,
            sliding_window,
            mixture: MixtureConfig {
                names: MIXTURE_NAMES,
                experts: experts.checked(config)?,
                renormalises: config.flag("norm_topk_prob")?,
                shared_expert: None,
            },
            decoder_sparse_step: config.size_or("decoder_sparse_step", 1)?,
            mlp_only_layers: config.get("mlp_only_layers")?.unwrap_or_default(),
        })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let llamas = self.common.attention(self.sliding_window)?.with_bias(self.attention_bias);
        let attention = AttentionConfig { has_qk_norm: true, ..llamas };
        let block = |layer: usize| {
            if (layer + 1).is_multiple_of(self.decoder_sparse_step) && !self.mlp_only_layers.contains(&layer) {
                BlockConfig::new(attention.clone(), self.mixture)
            } else {
                BlockConfig::new(attention.clone(), self.common.mlp(self.hidden_act))
            }
        };
        Ok(TransformerConfig::new(NAMES, &self.common, (0..self.common.num_hidden_layers).map(block).collect()))
    }
}

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.llama()?;
    reader.config.set("norm_topk_prob", true);
    reader.copy("norm_top_k_prob", "norm_topk_prob")?;
    reader.experts(EXPERT_KEYS)
}

fn write_gguf(writer: &mut MetadataWriter) -> Result<()> {
    let model = Qwen3MoeConfig::read(writer.config)?.model()?;
    writer.plain_llama(&model)?;
    writer.mixtures(&model)
}
