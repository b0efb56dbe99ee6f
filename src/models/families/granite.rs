//! Granite 3: Llama with four multipliers, and in its sparse models a mixture of experts in every block.

use super::descriptor::Family;
use super::gguf::{GgufFamily, Layout, MetadataReader, MetadataWriter, TensorInfo, TensorName, TensorNames};
use super::parts::{
    Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, ExpertKind, ExpertsConfig, FeedForwardConfig,
    LayerType, MixtureConfig, MixtureNames, MlpConfig, Names, TransformerConfig,
};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "granite",
    build: |config, start| GraniteConfig::dense(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily {
        read: read_gguf,
        layout,
        ..GgufFamily::plain("granite", |writer| write_gguf(writer, &GraniteConfig::dense(writer.config)?))
    },
};

pub const MIXTURE: Family = Family {
    model_type: "granitemoe",
    build: |config, start| GraniteConfig::sparse(config)?.model()?.build(start),
    multimodal: None,
    gguf: GgufFamily {
        read: |reader| {
            read_gguf(reader)
                .and_then(|()| reader.experts(["num_local_experts", "num_experts_per_tok", "intermediate_size"]))
        },
        names: TensorNames { in_blocks: &[EXPERT_TENSORS, TensorNames::LLAMA_BLOCK], ..TensorNames::LLAMA },
        layout,
        ..GgufFamily::plain("granitemoe", |writer| write_gguf(writer, &GraniteConfig::sparse(writer.config)?))
    },
};

const NAMES: Names = Names { family: "Granite", class: "GraniteForCausalLM", usual_eos: Some(2) };

const EXPERT_TENSORS: &[TensorName] = &[
    TensorName::new("ffn_gate_inp", "block_sparse_moe.router"),
    TensorName::new("ffn_gate_up_exps.weight", "block_sparse_moe.experts.gate_up_proj"),
    TensorName::new("ffn_down_exps.weight", "block_sparse_moe.experts.down_proj"),
];

struct GraniteConfig {
    names: Names,
    common: CommonConfig,
    attention_bias: bool,
    feed_forward: FeedForwardConfig,
    embedding_multiplier: f64,
    attention_multiplier: f64,
    residual_multiplier: f64,
    logits_scaling: f64,
}

impl GraniteConfig {
    fn dense(config: &Config) -> Result<Self> {
        let common = CommonConfig::read(config, &Defaults::LLAMA)?;
        LayerType::Full.require_of_all(config, common.num_hidden_layers)?;
        let activation = Activation::read(config, "hidden_act", Activation::Silu)?;
        Ok(Self {
            names: NAMES,
            attention_bias: config.flag("attention_bias")?,
            feed_forward: MlpConfig { has_bias: config.flag("mlp_bias")?, ..common.mlp(activation) }.into(),
            embedding_multiplier: config.need_or("embedding_multiplier", 1.0)?,
            attention_multiplier: config.need_or("attention_multiplier", 1.0)?,
            residual_multiplier: config.need_or("residual_multiplier", 1.0)?,
            logits_scaling: config.need_or("logits_scaling", 1.0)?,
            common,
        })
    }

    fn sparse(config: &Config) -> Result<Self> {
        let dense = Self::dense(config)?;
        let experts = ExpertsConfig {
            count: config.size_or("num_local_experts", 8)?,
            top_k: config.size_or("num_experts_per_tok", 2)?,
            intermediate_size: dense.common.intermediate_size,
            kind: ExpertKind::Gated(Activation::read(config, "hidden_act", Activation::Silu)?),
        };
        let mixture = MixtureConfig {
            names: MixtureNames { layer: "block_sparse_moe", router: "router" },
            experts: experts.checked(config)?,
            renormalises: true,
            shared_expert: None,
        };
        Ok(Self { names: Names { class: "GraniteMoeForCausalLM", ..NAMES }, feed_forward: mixture.into(), ..dense })
    }

    fn model(&self) -> Result<TransformerConfig> {
        let llamas = self.common.attention(None)?.with_bias(self.attention_bias);
        let attention = AttentionConfig { scale: self.attention_multiplier, ..llamas };
        let block = BlockConfig {
            residual_multiplier: self.residual_multiplier,
            ..BlockConfig::new(attention, self.feed_forward)
        };
        Ok(TransformerConfig {
            embedding_multiplier: self.embedding_multiplier,
            logit_divisor: self.logits_scaling,
            ..TransformerConfig::new(self.names, &self.common, vec![block; self.common.num_hidden_layers])
        })
    }
}

fn layout(tensor: TensorInfo, config: &Config) -> Result<Layout> {
    Ok(Layout::with_interleaved_rope(tensor, CommonConfig::read(config, &Defaults::LLAMA)?.heads))
}

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.llama()?;
    reader.copy("embedding_scale", "embedding_multiplier")?;
    reader.copy("residual_scale", "residual_multiplier")?;
    reader.copy("logit_scale", "logits_scaling")?;
    let usual_scale = (CommonConfig::read(&reader.config, &Defaults::LLAMA)?.heads.dim as f64).powf(-0.5);
    let scale = reader.get("attention.scale")?.filter(|&scale: &f64| scale != 0.0);
    reader.config.set("attention_multiplier", scale.unwrap_or(usual_scale));
    // For Granite alone, this key says whether there is RoPE at all.
    if reader.get("rope.scaling.finetuned")? == Some(false) {
        return Err(reader.config.error("it has no rotary positions, which is not supported"));
    }
    Ok(())
}

fn write_gguf(writer: &mut MetadataWriter, config: &GraniteConfig) -> Result<()> {
    let model = config.model()?;
    super::llama::write_gguf(writer, &model)?;
    if model.blocks[0].mixture().is_some() {
        writer.mixtures(&model)?;
    }
    writer.set("embedding_scale", config.embedding_multiplier);
    writer.set("attention.scale", config.attention_multiplier);
    writer.set("residual_scale", config.residual_multiplier);
    writer.set("logit_scale", config.logits_scaling);
    Ok(())
}
