//! Qwen4's `config.json`.

use serde_json::Value;

use super::super::parts::{LayerType, MixtureConfig, OutputGate, TransformerConfig};
use super::super::qwen3_5::{Qwen35Config, SPARSE_DEFAULTS, read_mixture};
use super::ngram_hash::NgramHash;
use crate::Result;
use crate::io::Config;

/// Our own keys, for what a GGUF file gives in place of a seed and of the config's first EOS token.
pub const MULTIPLIERS_KEY: &str = "ple_layer_multipliers";
pub const BOUNDARY_KEY: &str = "ple_eos_token_id";

pub struct Qwen4Config {
    pub base: Qwen35Config,
    pub hyper_connections: HyperConnectionConfig,
    pub indexer: IndexerConfig,
    pub per_layer_embeddings: Vec<PerLayerEmbeddingConfig>,
}

#[derive(Clone, Copy, Debug)]
pub struct HyperConnectionConfig {
    /// The number of residual streams.
    pub streams: usize,
    /// The rank of the gate through which they are read.
    pub rank: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct IndexerConfig {
    pub heads: usize,
    pub head_dim: usize,
    /// The most tokens that a query sees in whole groups.
    pub budget: usize,
    /// The tokens in a group.
    pub group_size: usize,
}

#[derive(Clone, Debug)]
pub struct PerLayerEmbeddingConfig {
    pub layer: usize,
    pub hash: NgramHash,
    /// The rows of the table, of which the last few are padding.
    pub rows: usize,
    /// The width of each.
    pub head_dim: usize,
    pub conv_kernel: usize,
}

impl Qwen4Config {
    pub fn read(config: &Config) -> Result<Self> {
        let mut base = Qwen35Config::read(&with_plain_layer_types(config)?, &SPARSE_DEFAULTS)?;
        base.names.family = "Qwen4";
        base.common.rope.partial_rotary_factor = config.get("partial_rotary_factor")?;
        let renormalises = config.need_or("norm_topk_prob", true)?;
        base.feed_forward = MixtureConfig { renormalises, ..read_mixture(config, [512, 10])? }.into();
        config.only("output_gate_type", &["sigmoid".into(), "silu".into()])?;
        if config.get::<String>("output_gate_type")?.as_deref() == Some("sigmoid") {
            base.delta_net.output_gate = OutputGate::Sigmoid;
        }
        Ok(Self {
            hyper_connections: HyperConnectionConfig {
                streams: bounded_size(config, "hc_count", 4, 64)?,
                rank: config.size_or("hc_lowrank", 320)?,
            },
            indexer: read_indexer(config)?,
            per_layer_embeddings: read_per_layer_embeddings(config, &base)?,
            base,
        })
    }

    pub fn model(&self) -> Result<TransformerConfig> {
        Ok(TransformerConfig { has_final_norm: false, ..self.base.model()? })
    }
}

/// Every layer of attention has an indexer, whichever name it is listed under.
fn with_plain_layer_types(config: &Config) -> Result<Config> {
    let mut plain = config.clone();
    if let Some(names) = config.get::<Vec<String>>("layer_types")? {
        let rename = |name: &String| name.replace("indexed_attention", LayerType::Full.name());
        plain.set("layer_types", Vec::from_iter(names.iter().map(rename)));
    }
    Ok(plain)
}

fn bounded_size(config: &Config, name: &str, default: usize, most: usize) -> Result<usize> {
    match config.size_or(name, default)? {
        size if size <= most => Ok(size),
        size => Err(config.error(format_args!("{name} is {size}, and at most {most} is supported"))),
    }
}

fn read_indexer(config: &Config) -> Result<IndexerConfig> {
    config.only("indexer_kv_heads", &[1.into()])?;
    let budget = config.size_or("indexer_budget", 2048)?;
    let group_size = bounded_size(config, "indexer_compress_ratio", 4, 256)?;
    if !budget.is_multiple_of(group_size) {
        return Err(config.error(format_args!("indexer_budget is {budget}, which is no multiple of {group_size}")));
    }
    Ok(IndexerConfig {
        heads: bounded_size(config, "indexer_n_heads", 4, 256)?,
        head_dim: bounded_size(config, "indexer_head_dim", 256, 4096)?,
        budget,
        group_size,
    })
}

fn read_per_layer_embeddings(config: &Config, base: &Qwen35Config) -> Result<Vec<PerLayerEmbeddingConfig>> {
    let mut numbers: Vec<usize> = config.get("ple_layer_ids")?.unwrap_or_default();
    numbers.sort_unstable();
    numbers.dedup();
    let layers = base.common.num_hidden_layers;
    let read = |(table, number): (usize, usize)| {
        if !(1..=layers).contains(&number) {
            return Err(config.error(format_args!("ple_layer_ids has {number}, and the layers are 1 to {layers}")));
        }
        let hash = read_hash(config, table, base.common.vocab_size)?;
        let heads = hash.head_sizes.len();
        let width = config.size_or("ple_embed_dim", base.common.hidden_size)?;
        if heads == 0 || !width.is_multiple_of(heads) {
            return Err(config.error(format_args!("ple_embed_dim is {width}, which {heads} heads cannot share")));
        }
        Ok(PerLayerEmbeddingConfig {
            layer: number - 1,
            rows: hash.rows().next_multiple_of(config.size_or("make_ngram_vocab_size_divisible_by", 128)?),
            hash,
            head_dim: width / heads,
            conv_kernel: bounded_size(config, "ple_conv_kernel_size", 4, 64)?,
        })
    };
    numbers.into_iter().enumerate().map(read).collect()
}

/// The hash of the model's `table`th table.
fn read_hash(config: &Config, table: usize, vocab_size: usize) -> Result<NgramHash> {
    let order = bounded_size(config, "ngram_size", 3, 8)?;
    let heads = (order - 1) * bounded_size(config, "heads_per_ngram", 8, 64)?;
    let least_size = bounded_size(config, "ngram_vocab_size_base", 20_000_000, i32::MAX as usize)?;
    let multipliers = match config.get::<Vec<u64>>(MULTIPLIERS_KEY)? {
        Some(given) if given.len() == order => given,
        Some(_) => return Err(config.error(format_args!("{MULTIPLIERS_KEY} does not list {order} numbers"))),
        None => NgramHash::multipliers(order, config.need_or("seed", 1234)?, table, vocab_size),
    };
    let first_eos = match config.entries.get("eos_token_id") {
        Some(Value::Array(_)) => config.need::<Vec<i32>>("eos_token_id")?.first().copied(),
        _ => config.get("eos_token_id")?,
    };
    let boundary = config.get(BOUNDARY_KEY)?.or(first_eos);
    Ok(NgramHash {
        multipliers,
        head_sizes: NgramHash::head_sizes(least_size, table, heads),
        boundary: boundary.ok_or_else(|| config.error("it has no eos_token_id, at which n-grams start afresh"))?,
    })
}
