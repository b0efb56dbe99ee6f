//! Qwen4 in a GGUF file.

use super::super::gguf::{
    Conversion, GgufFamily, Layout, MetadataReader, MetadataWriter, SplitTensor, TensorInfo, TensorName, TensorNames,
};
use super::super::parts::{LayerType, OutputGate};
use super::super::qwen3_5;
use super::config::{BOUNDARY_KEY, MULTIPLIERS_KEY, PerLayerEmbeddingConfig, Qwen4Config};
use crate::Result;
use crate::io::Config;

pub const FAMILY: GgufFamily = GgufFamily {
    read,
    names: TensorNames {
        in_blocks: &[BLOCK_TENSORS, qwen3_5::BLOCK_TENSORS, TensorNames::EXPERTS, TensorNames::LLAMA_BLOCK],
        outside_blocks: &[END_TENSORS, TensorNames::LLAMA_OUTSIDE],
        ..TensorNames::LLAMA
    },
    layout,
    moved_out_of_a_block: Some(table_names),
    split: Some(SplitTensor { whole: "indexer.qk_proj", parts: ["indexer.q_proj", "indexer.k_proj"], first_rows }),
    ..GgufFamily::plain("qwen4exp", write)
};

const BLOCK_TENSORS: &[TensorName] = &[
    TensorName::new("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    TensorName::new("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
    TensorName::new("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    TensorName::new("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
    TensorName::new("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    TensorName::new("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    TensorName::new("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    TensorName::new("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    TensorName::new("indexer.qk_proj", "self_attn.indexer.index_qk_proj"),
    TensorName::new("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    TensorName::new("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    TensorName::new("ple_key", "ple.key_proj"),
    TensorName::new("ple_value", "ple.value_proj"),
    TensorName::new("ple_norm_key", "ple.norm_key"),
    TensorName::new("ple_norm_query", "ple.norm_query"),
    TensorName::new("ple_norm_conv", "ple.norm_conv"),
    TensorName::new("ple_conv1d", "ple.conv1d"),
];

const END_TENSORS: &[TensorName] = &[
    TensorName::new("output_hc_norm", "model.hyper_connection_mixer.hc_norm"),
    TensorName::new("output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down"),
    TensorName::new("output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up"),
];

const TABLE: &str = "per_layer_token_embd.weight";

fn table_names(config: &Config) -> Result<[String; 2]> {
    let layer = config.get::<Vec<usize>>("ple_layer_ids")?.and_then(|numbers| numbers.first()?.checked_sub(1));
    Ok([TABLE.into(), format!("model.layers.{}.ple.ple_embedding.ngram_embedding.weight", layer.unwrap_or(0))])
}

fn first_rows(config: &Config) -> Result<usize> {
    let indexer = Qwen4Config::read(config)?.indexer;
    Ok(indexer.heads * indexer.head_dim)
}

fn layout(tensor: TensorInfo, config: &Config) -> Result<Layout> {
    let conversion = tensor.kind.starts_with("ple_norm").then_some(Conversion::ZERO_CENTRED_NORM);
    match tensor.kind {
        kind if kind.starts_with("ple_") => {
            Ok(Layout { conversion, is_squeezed: kind == "ple_conv1d", ..Layout::default() })
        }
        _ => qwen3_5::layout(tensor, config),
    }
}

fn read(reader: &mut MetadataReader) -> Result<()> {
    qwen3_5::read_sparse_gguf(reader)?;
    reader.config.set("output_gate_type", "sigmoid");
    reader.copy("hyper_connection.count", "hc_count")?;
    reader.copy("hyper_connection.low_rank", "hc_lowrank")?;
    reader.copy("attention.indexer.head_count", "indexer_n_heads")?;
    reader.copy("attention.indexer.key_length", "indexer_head_dim")?;
    reader.copy("attention.indexer.top_k", "indexer_budget")?;
    let mut group_sizes: Vec<usize> = reader.get("attention.compress_ratios")?.unwrap_or_default();
    group_sizes.retain(|&size| size != 0);
    group_sizes.dedup();
    if group_sizes.len() > 1 {
        return Err(reader
            .config
            .error("attention.compress_ratios differ from layer to layer, which is not supported"));
    }
    if let Some(&size) = group_sizes.first() {
        reader.config.set("indexer_compress_ratio", size);
    }
    match reader.get::<Vec<usize>>("ple.layers")?.as_deref() {
        None | Some([]) => Ok(()),
        Some(&[layer]) => read_per_layer_embedding(reader, layer),
        Some(_) => Err(reader.config.error("ple.layers lists several layers, and a file has a table for only one")),
    }
}

fn read_per_layer_embedding(reader: &mut MetadataReader, layer: usize) -> Result<()> {
    reader.config.set("ple_layer_ids", [layer.saturating_add(1)]);
    reader.copy("ple.ngram_size", "ngram_size")?;
    reader.copy("ple.heads_per_ngram", "heads_per_ngram")?;
    reader.copy("ple.conv_kernel", "ple_conv_kernel_size")?;
    reader.copy("ple.eos_token_id", BOUNDARY_KEY)?;
    reader.copy("ple.layer_multipliers", MULTIPLIERS_KEY)?;
    reader.ignore("ple.image_token_id");
    reader.ignore("embedding_length_per_layer_input");
    let sizes: Vec<usize> = reader.need("ple.head_vocab_sizes")?;
    let offsets: Vec<usize> = reader.need("ple.head_offsets")?;
    let Some(&[rows, head_dim]) = reader.file.shape(TABLE) else {
        return Err(reader.config.error(format_args!("it has no matrix {TABLE}")));
    };
    reader.config.set("ngram_vocab_size_base", sizes.first().copied());
    reader.config.set("ple_embed_dim", sizes.len().saturating_mul(head_dim));
    // The table's own length is a divisor that gives it its padding.
    reader.config.set("make_ngram_vocab_size_divisible_by", rows);
    let is_as_given = |own: &PerLayerEmbeddingConfig| own.hash.head_sizes == sizes && own.hash.offsets() == offsets;
    if !Qwen4Config::read(&reader.config)?.per_layer_embeddings.iter().all(is_as_given) {
        return Err(reader.config.error("the heads of its n-gram table are not consecutive primes, one after another"));
    }
    Ok(())
}

fn write(writer: &mut MetadataWriter) -> Result<()> {
    let config = Qwen4Config::read(writer.config)?;
    if config.base.delta_net.output_gate != OutputGate::Sigmoid {
        return Err(writer.refusal("an output_gate_type other than sigmoid"));
    }
    qwen3_5::write_gguf(writer, &config.base)?;
    writer.set("hyper_connection.count", config.hyper_connections.streams);
    writer.set("hyper_connection.low_rank", config.hyper_connections.rank);
    writer.set("attention.indexer.head_count", config.indexer.heads);
    writer.set("attention.indexer.key_length", config.indexer.head_dim);
    writer.set("attention.indexer.top_k", config.indexer.budget);
    let group_size = |&layer: &LayerType| if layer == LayerType::Full { config.indexer.group_size } else { 0 };
    writer.set("attention.compress_ratios", Vec::from_iter(config.base.layer_types.iter().map(group_size)));
    match &config.per_layer_embeddings[..] {
        [] => {}
        [embedding] => write_per_layer_embedding(writer, embedding),
        _ => return Err(writer.refusal("several n-gram tables")),
    }
    Ok(())
}

fn write_per_layer_embedding(writer: &mut MetadataWriter, embedding: &PerLayerEmbeddingConfig) {
    let hash = &embedding.hash;
    writer.set("ple.layers", [embedding.layer]);
    writer.set("ple.ngram_size", hash.multipliers.len());
    writer.set("ple.heads_per_ngram", hash.head_sizes.len() / hash.reach());
    writer.set("ple.conv_kernel", embedding.conv_kernel);
    writer.set("ple.eos_token_id", hash.boundary);
    writer.set("ple.layer_multipliers", hash.multipliers.clone());
    writer.set("ple.head_offsets", hash.offsets());
    writer.set("ple.head_vocab_sizes", hash.head_sizes.clone());
    writer.set("embedding_length_per_layer_input", embedding.head_dim);
}
