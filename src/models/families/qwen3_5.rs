//! Qwen3.5: a hybrid, with three layers of Gated DeltaNet to each of gated attention. Its sparse models have a mixture of
//! experts in every block, beside a shared one.

use serde_json::json;

use super::descriptor::{Family, Multimodal};
use super::gguf::{
    Conversion, GgufFamily, Layout, MetadataReader, MetadataWriter, Order, TensorInfo, TensorName, TensorNames,
};
use super::parts::{
    Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, DeltaNetConfig, ExpertKind, ExpertsConfig,
    FeedForwardConfig, LayerType, MixerConfig, MixtureConfig, MlpConfig, Names, OutputGate, TransformerConfig,
};
use super::qwen3_moe::{EXPERT_KEYS, MIXTURE_NAMES};
use crate::Result;
use crate::io::Config;

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_text",
    build: |config, start| Qwen35Config::dense(config)?.model()?.build(start),
    // `mtp` is the head for multi-token prediction.
    multimodal: Some(Multimodal { model_type: "qwen3_5", other_parts: &["visual.", "mtp."], is_loaded_whole: false }),
    gguf: GgufFamily {
        read: read_gguf,
        names: TensorNames { in_blocks: &[BLOCK_TENSORS, TensorNames::LLAMA_BLOCK], ..TensorNames::LLAMA },
        layout,
        ..GgufFamily::plain("qwen35", |writer| write_gguf(writer, &Qwen35Config::dense(writer.config)?))
    },
};

pub const MIXTURE: Family = Family {
    model_type: "qwen3_5_moe_text",
    build: |config, start| Qwen35Config::sparse(config)?.model()?.build(start),
    multimodal: Some(Multimodal {
        model_type: "qwen3_5_moe",
        other_parts: &["visual.", "mtp."],
        is_loaded_whole: false,
    }),
    gguf: GgufFamily {
        read: read_sparse_gguf,
        names: TensorNames {
            in_blocks: &[BLOCK_TENSORS, TensorNames::EXPERTS, TensorNames::LLAMA_BLOCK],
            ..TensorNames::LLAMA
        },
        layout,
        ..GgufFamily::plain("qwen35moe", |writer| write_gguf(writer, &Qwen35Config::sparse(writer.config)?))
    },
};

const NAMES: Names = Names { family: "Qwen3.5", class: "Qwen3_5ForCausalLM", usual_eos: None };

const DEFAULTS: Defaults = Defaults {
    vocab_size: 248_320,
    intermediate_size: 12_288,
    num_attention_heads: 16,
    num_key_value_heads: Some(4),
    head_dim: Some(256),
    max_position_embeddings: 32_768,
    ..Defaults::LLAMA
};

pub const SPARSE_DEFAULTS: Defaults =
    Defaults { hidden_size: 2048, num_hidden_layers: 40, num_key_value_heads: Some(2), ..DEFAULTS };

pub struct Qwen35Config {
    pub names: Names,
    pub common: CommonConfig,
    pub feed_forward: FeedForwardConfig,
    attention_bias: bool,
    pub layer_types: Vec<LayerType>,
    pub delta_net: DeltaNetConfig,
}

impl Qwen35Config {
    fn dense(config: &Config) -> Result<Self> {
        Self::read(config, &DEFAULTS)
    }

    fn sparse(config: &Config) -> Result<Self> {
        let names = Names { class: "Qwen3_5MoeForCausalLM", ..NAMES };
        Ok(Self {
            names,
            feed_forward: read_mixture(config, [256, 8])?.into(),
            ..Self::read(config, &SPARSE_DEFAULTS)?
        })
    }

    pub fn read(config: &Config, defaults: &Defaults) -> Result<Self> {
        config.only("hidden_act", &[json!("silu"), json!("swish")])?;
        let mut common = CommonConfig::read(config, defaults)?;
        common.norm.is_zero_centred = true;
        common.rope.allows_partial_rotation = true;
        common.rope.partial_rotary_factor = config.get_or("partial_rotary_factor", Some(0.25))?;
        let interval = LayerType::read_interval(config, "full_attention_interval", 4)?;
        let usual = LayerType::Linear.with_full_every(interval, common.num_hidden_layers);
        Ok(Self {
            names: NAMES,
            feed_forward: common.mlp(Activation::Silu).into(),
            common,
            attention_bias: config.flag("attention_bias")?,
            layer_types: LayerType::read(config, usual, Some(LayerType::Linear))?,
            delta_net: read_delta_net(config)?,
        })
    }

    pub fn model(&self) -> Result<TransformerConfig> {
        let mut blocks = Vec::new();
        for &layer_type in &self.layer_types {
            let mixer = if layer_type == LayerType::Linear {
                MixerConfig::DeltaNet(self.delta_net)
            } else {
                let llamas = self.common.attention(None)?.with_bias(self.attention_bias);
                MixerConfig::Attention(AttentionConfig { has_qk_norm: true, has_output_gate: true, ..llamas })
            };
            blocks.push(BlockConfig::with_mixer(mixer, self.feed_forward));
        }
        Ok(TransformerConfig { outgrows_f16: true, ..TransformerConfig::new(self.names, &self.common, blocks) })
    }
}

/// With these defaults for the number of experts, and for how many a token goes to.
pub fn read_mixture(config: &Config, [count, top_k]: [usize; 2]) -> Result<MixtureConfig> {
    let experts = ExpertsConfig {
        count: config.size_or("num_experts", count)?,
        top_k: config.size_or("num_experts_per_tok", top_k)?,
        intermediate_size: config.size_or("moe_intermediate_size", 512)?,
        kind: ExpertKind::Gated(Activation::Silu),
    };
    let intermediate_size = config.size_or("shared_expert_intermediate_size", 512)?;
    Ok(MixtureConfig {
        names: MIXTURE_NAMES,
        experts: experts.checked(config)?,
        renormalises: true,
        shared_expert: Some(MlpConfig {
            intermediate_size,
            activation: Activation::Silu,
            has_bias: false,
            is_fused: false,
        }),
    })
}

fn read_delta_net(config: &Config) -> Result<DeltaNetConfig> {
    let small = |name: &str, default: usize| match config.size_or(name, default)? {
        size @ ..=4096 => Ok(size),
        size => Err(config.error(format_args!("{name} is {size}, and at most 4096 is supported"))),
    };
    let key_heads = small("linear_num_key_heads", 16)?;
    let value_heads = small("linear_num_value_heads", 32)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(config.error(format_args!("{value_heads} value heads cannot share {key_heads} key heads")));
    }
    Ok(DeltaNetConfig {
        key_heads,
        value_heads,
        key_dim: small("linear_key_head_dim", 128)?,
        value_dim: small("linear_value_head_dim", 128)?,
        conv_kernel: small("linear_conv_kernel_dim", 4)?,
        output_gate: OutputGate::Silu,
    })
}

pub const BLOCK_TENSORS: &[TensorName] = &[
    TensorName::new("post_attention_norm", "post_attention_layernorm"),
    TensorName::new("attn_qkv", "linear_attn.in_proj_qkv"),
    TensorName::new("attn_gate", "linear_attn.in_proj_z"),
    TensorName::new("ssm_alpha", "linear_attn.in_proj_a"),
    TensorName::new("ssm_beta", "linear_attn.in_proj_b"),
    TensorName::new("ssm_conv1d", "linear_attn.conv1d"),
    TensorName::new("ssm_norm", "linear_attn.norm"),
    TensorName::new("ssm_out", "linear_attn.out_proj"),
    TensorName::new("ssm_a", "linear_attn.A_log"),
    TensorName::new("ssm_dt.bias", "linear_attn.dt_bias"),
    // As Ollama has it.
    TensorName::new("ssm_dt", "linear_attn.dt_bias"),
];

/// These serve only images. A text has the same position in every section of multimodal RoPE.
const KEYS_FOR_IMAGES: [&str; 7] = [
    "rope.dimension_sections",
    "rope.mrope_section",
    "rope.mrope_interleaved",
    "mrope_sections",
    "image_token_id",
    "vision_start_token_id",
    "vision_end_token_id",
];

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.llama()?;
    reader.copy("full_attention_interval", "full_attention_interval")?;
    reader.copy("ssm.conv_kernel", "linear_conv_kernel_dim")?;
    reader.copy("ssm.state_size", "linear_key_head_dim")?;
    reader.copy("ssm.group_count", "linear_num_key_heads")?;
    reader.copy("ssm.time_step_rank", "linear_num_value_heads")?;
    if let Some(values_width) = reader.get::<usize>("ssm.inner_size")? {
        let value_heads = reader.config.size("linear_num_value_heads")?;
        reader.config.set("linear_value_head_dim", values_width / value_heads);
    }
    for name in KEYS_FOR_IMAGES {
        reader.ignore(name);
    }
    if reader.get("ssm.v_head_reordered")? == Some(false) {
        return Err(reader.config.error("qwen35.ssm.v_head_reordered is false, which is not supported"));
    }
    let prediction_layers = reader.get("nextn_predict_layers")?.unwrap_or(0);
    let layers = reader.config.size("num_hidden_layers")?.saturating_sub(prediction_layers);
    reader.config.set("num_hidden_layers", layers);
    if let Some(flags) = reader.layer_flags("attention.recurrent_layers")? {
        let layer_type = |&is_recurrent: &bool| if is_recurrent { LayerType::Linear } else { LayerType::Full };
        reader.config.set("layer_types", Vec::from_iter(flags.iter().take(layers).map(|flag| layer_type(flag).name())));
    }
    Ok(())
}

pub fn read_sparse_gguf(reader: &mut MetadataReader) -> Result<()> {
    read_gguf(reader)?;
    reader.copy("expert_shared_feed_forward_length", "shared_expert_intermediate_size")?;
    reader.experts(EXPERT_KEYS)
}

pub fn write_gguf(writer: &mut MetadataWriter, config: &Qwen35Config) -> Result<()> {
    let model = config.model()?;
    if model.blocks[0].mixture().is_some() {
        writer.mixtures(&model)?;
    }
    let rope = writer.all_but_rope_scaling(&model, Activation::Silu)?;
    writer.refuse_biases(&model)?;
    writer.set("full_attention_interval", writer.full_attention_interval(&model)?);
    let pairs = rope.factors.len();
    writer.set("rope.dimension_sections", [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0]);
    writer.set("ssm.conv_kernel", config.delta_net.conv_kernel);
    writer.set("ssm.state_size", config.delta_net.key_dim);
    writer.set("ssm.group_count", config.delta_net.key_heads);
    writer.set("ssm.time_step_rank", config.delta_net.value_heads);
    writer.set("ssm.inner_size", config.delta_net.values_width());
    writer.rope_scaling(rope)
}

pub fn layout(tensor: TensorInfo, config: &Config) -> Result<Layout> {
    let delta_net = read_delta_net(config)?;
    let TensorInfo { kind, rows, columns, .. } = tensor;
    let order = match kind {
        "attn_qkv" | "ssm_conv1d" => value_head_order(&delta_net, 0, rows, delta_net.values_width().min(rows)),
        "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt" => value_head_order(&delta_net, 0, rows, rows),
        "ssm_out" => value_head_order(&delta_net, 1, columns, columns),
        _ => None,
    };
    let conversion = match kind {
        "ssm_a" => Some(Conversion { from_file: |x| (-x).ln(), to_file: |x| -x.exp(), gain: 1.0 }),
        "ssm_norm" => None,
        _ => kind.ends_with("norm").then_some(Conversion::ZERO_CENTRED_NORM),
    };
    let is_squeezed = kind == "ssm_conv1d" || (kind == "ffn_gate_inp_shexp" && rows > 1);
    Ok(Layout { order, conversion, is_squeezed, ..Layout::default() })
}

/// The last `tail` of an axis's `len` places are value heads. `transformers` has those of one key head together, and
/// llama.cpp the first of each key head, then the second of each.
fn value_head_order(config: &DeltaNetConfig, axis: usize, len: usize, tail: usize) -> Option<Order> {
    let per_key_head = config.value_heads / config.key_heads;
    let start = len - tail;
    let dim = (tail / config.value_heads).max(1);
    let place = |at: usize| {
        let head = at / dim;
        start + (head % per_key_head * config.key_heads + head / per_key_head) * dim + at % dim
    };
    (per_key_head > 1).then(|| Order { axis, places: (0..start).chain((0..tail).map(place)).collect() })
}
