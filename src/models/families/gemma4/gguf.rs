//! Gemma 4 as llama.cpp stores it.

use serde_json::{Value, json};

use super::super::gguf::{GgufFamily, MetadataReader, MetadataWriter, ROPE_FACTORS, TensorName, TensorNames};
use super::super::parts::{Activation, LayerType, RopeScaling};
use super::config::{Gemma4Config, Variant};
use crate::Result;

pub const FAMILY: GgufFamily = GgufFamily {
    read,
    names: TensorNames {
        in_blocks: &[BLOCK_TENSORS, TensorNames::SANDWICH_NORMS, TensorNames::LLAMA_BLOCK],
        outside_blocks: &[PER_LAYER_TENSORS, TensorNames::LLAMA_OUTSIDE],
        ..TensorNames::LLAMA
    },
    was_multimodal: |_| Ok(true),
    ignores_lora_on: &["per_layer_model_proj"],
    ..GgufFamily::plain("gemma4", |writer| write(writer, Variant::Standard))
};

pub const UNIFIED: GgufFamily = GgufFamily { write: |writer| write(writer, Variant::Unified), ..FAMILY };

const BLOCK_TENSORS: &[TensorName] = &[
    TensorName::new("inp_gate", "per_layer_input_gate"),
    TensorName::new("proj", "per_layer_projection"),
    TensorName::new("post_norm", "post_per_layer_input_norm"),
    TensorName::new("layer_output_scale.weight", "layer_scalar"),
    TensorName::new("ffn_gate_inp.scale", "router.scale"),
    TensorName::new("ffn_down_exps.scale", "router.per_expert_scale"),
    TensorName::new("ffn_gate_inp", "router.proj"),
    TensorName::new("ffn_gate_up_exps.weight", "experts.gate_up_proj"),
    TensorName::new("ffn_down_exps.weight", "experts.down_proj"),
    TensorName::new("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    TensorName::new("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    TensorName::new("post_ffw_norm_2", "post_feedforward_layernorm_2"),
];

const PER_LAYER_TENSORS: &[TensorName] = &[
    TensorName::new("per_layer_token_embd", "model.embed_tokens_per_layer"),
    TensorName::new("per_layer_model_proj", "model.per_layer_model_projection"),
    TensorName::new("per_layer_proj_norm", "model.per_layer_projection_norm"),
];

/// The RoPE factor of a pair of features that is not rotated.
const UNROTATED: f64 = 1e30;

/// The keys that hold the width of a global layer's heads, and those for a sliding layer's.
const GLOBAL_HEAD_DIM: [&str; 3] = ["attention.key_length", "attention.value_length", "rope.dimension_count"];
const SLIDING_HEAD_DIM: [&str; 3] =
    ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"];

fn read(reader: &mut MetadataReader) -> Result<()> {
    reader.common()?;
    reader.copy("attention.sliding_window", "sliding_window")?;
    reader.copy("final_logit_softcapping", "final_logit_softcapping")?;
    reader.copy("attention.shared_kv_layers", "num_kv_shared_layers")?;
    reader.copy("embedding_length_per_layer_input", "hidden_size_per_layer_input")?;
    reader.experts(["num_experts", "top_k_experts", "moe_intermediate_size"])?;
    reader.config.set("enable_moe_block", reader.has_tensor("blk.0.ffn_gate_inp.weight"));
    for name in GLOBAL_HEAD_DIM {
        reader.copy(name, "global_head_dim")?;
    }
    for name in SLIDING_HEAD_DIM {
        reader.copy(name, "head_dim")?;
    }

    let is_sliding: Vec<bool> = reader.need("attention.sliding_window_pattern")?;
    let layer_type = |&is_sliding: &bool| if is_sliding { LayerType::Sliding } else { LayerType::Full }.name();
    reader.config.set("layer_types", Vec::from_iter(is_sliding.iter().map(layer_type)));
    let first_sliding = is_sliding.iter().position(|&is_sliding| is_sliding).unwrap_or(0);
    let first_global = is_sliding.iter().position(|&is_sliding| !is_sliding).unwrap_or(0);
    let last = is_sliding.len().saturating_sub(1);

    // Each of these two is given once, or for each layer.
    let of_layer = |sizes: &Value, layer: usize| if sizes.is_array() { sizes[layer].clone() } else { sizes.clone() };
    let mlp_sizes: Value = reader.need("feed_forward_length")?;
    let kv_heads: Value = reader.get("attention.head_count_kv")?.unwrap_or_default();
    reader.config.set("intermediate_size", of_layer(&mlp_sizes, 0));
    reader.config.set("use_double_wide_mlp", of_layer(&mlp_sizes, last) != of_layer(&mlp_sizes, 0));
    reader.config.set("num_key_value_heads", of_layer(&kv_heads, first_sliding));
    reader.config.set("num_global_key_value_heads", of_layer(&kv_heads, first_global));
    let has_values =
        ["attn_v", "attn_qkv"].iter().any(|kind| reader.has_tensor(&format!("blk.{first_global}.{kind}.weight")));
    reader.config.set("attention_k_eq_v", !has_values);
    let per_layer_table = reader.file.shape("per_layer_token_embd.weight");
    reader.config.set("vocab_size_per_layer_input", per_layer_table.and_then(<[_]>::first).copied().unwrap_or(1));

    let factors = reader.rope_factors(ROPE_FACTORS)?;
    let rotated = factors.iter().filter(|&&factor| f64::from(factor) < UNROTATED / 2.0).count();
    let global = json!({
        "rope_type": "proportional",
        "partial_rotary_factor": rotated as f64 / factors.len() as f64,
        "factor": factors.first(),
        "rope_theta": reader.get::<f64>("rope.freq_base")?,
    });
    let sliding = json!({ "rope_type": "default", "rope_theta": reader.get("rope.freq_base_swa")?.unwrap_or(1e4) });
    reader.config.set("rope_parameters", json!({ LayerType::Full.name(): global, LayerType::Sliding.name(): sliding }));
    Ok(())
}

fn write(writer: &mut MetadataWriter, variant: Variant) -> Result<()> {
    let config = Gemma4Config::read(writer.config, variant)?;
    let model = config.model()?;
    let layers = &config.layers;
    let rope = writer.all_but_rope_scaling(&model, Activation::GeluTanh)?;
    writer.refuse_biases(&model)?;
    writer.set("attention.sliding_window", config.sliding_window);
    writer.set("attention.sliding_window_pattern", Vec::from_iter(layers.iter().map(|layer| layer.window.is_some())));
    writer.set("final_logit_softcapping", config.final_logit_softcapping);
    writer.set("attention.shared_kv_layers", layers.iter().filter(|layer| layer.shares_kv()).count());
    writer.set("embedding_length_per_layer_input", config.per_layer_inputs.map_or(0, |inputs| inputs.hidden_size));
    writer.set(
        "feed_forward_length",
        Vec::from_iter(model.blocks.iter().filter_map(|block| Some(block.mlp()?.intermediate_size))),
    );
    if let Some(experts) = &config.experts {
        writer.experts(experts);
    }
    writer.set("attention.head_count_kv", Vec::from_iter(layers.iter().map(|layer| layer.heads.kv)));
    for (names, is_sliding) in [(GLOBAL_HEAD_DIM, false), (SLIDING_HEAD_DIM, true)] {
        let first = layers.iter().find(|layer| layer.window.is_some() == is_sliding).unwrap_or(&layers[0]);
        for name in names {
            writer.set(name, first.heads.dim);
        }
    }

    writer.sliding_rope(&model)?;
    if !matches!(rope.scaling, RopeScaling::Default | RopeScaling::Proportional) {
        return Err(writer.refusal("these rotary positions"));
    }
    writer.tensors.push((ROPE_FACTORS, rope.factors.iter().map(|factor| factor.min(UNROTATED)).collect()));
    Ok(())
}
