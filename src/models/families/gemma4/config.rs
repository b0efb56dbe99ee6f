//! Gemma 4's `config.json`.

use serde_json::json;

use super::super::gemma3;
use super::super::parts::{
    Activation, AttentionConfig, BlockConfig, CommonConfig, Defaults, ExpertKind, ExpertsConfig, Heads, KvSource,
    LayerType, Names, TransformerConfig,
};
use crate::Result;
use crate::io::Config;

#[derive(Clone, Copy, PartialEq)]
pub enum Variant {
    Standard,
    Unified,
}

const NAMES: Names = Names { family: "Gemma 4", class: "Gemma4ForCausalLM", usual_eos: Some(1) };
const UNIFIED_NAMES: Names = Names { class: "Gemma4UnifiedForCausalLM", ..NAMES };

const DEFAULTS: Defaults = Defaults { vocab_size: 262_144, num_hidden_layers: 30, rope_theta: 1e4, ..gemma3::DEFAULTS };
const UNIFIED_DEFAULTS: Defaults = Defaults { max_position_embeddings: 262_144, ..DEFAULTS };

pub struct Gemma4Config {
    names: Names,
    pub common: CommonConfig,
    pub hidden_activation: Activation,
    attention_bias: bool,
    pub final_logit_softcapping: Option<f64>,
    pub sliding_window: Option<usize>,
    use_double_wide_mlp: bool,
    pub per_layer_inputs: Option<PerLayerInputs>,
    pub experts: Option<ExpertsConfig>,
    pub layers: Vec<LayerConfig>,
}

/// The sizes of the per-layer embeddings.
#[derive(Clone, Copy)]
pub struct PerLayerInputs {
    pub vocab_size: usize,
    pub hidden_size: usize,
}

pub struct LayerConfig {
    pub window: Option<usize>,
    pub heads: Heads,
    pub kv_source: KvSource,
}

impl LayerConfig {
    pub fn shares_kv(&self) -> bool {
        matches!(self.kv_source, KvSource::SharedLayer(_))
    }
}

impl Gemma4Config {
    pub fn read(config: &Config, variant: Variant) -> Result<Self> {
        let is_unified = variant == Variant::Unified;
        let defaults = if is_unified { &UNIFIED_DEFAULTS } else { &DEFAULTS };
        let mut common = CommonConfig::read_allowing_per_layer_config(config, defaults)?;
        if !config.entries.contains_key("rope_parameters") {
            let global = json!({ "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6 });
            common.rope.rope_parameters.set(LayerType::Sliding.name(), json!({ "rope_theta": 1e4 }));
            common.rope.rope_parameters.set(LayerType::Full.name(), global);
        }
        let sliding_window = config.optional_size_or("sliding_window", Some(if is_unified { 1024 } else { 512 }))?;
        Ok(Self {
            names: if is_unified { UNIFIED_NAMES } else { NAMES },
            hidden_activation: Activation::read(config, "hidden_activation", Activation::GeluTanh)?,
            attention_bias: config.flag("attention_bias")?,
            final_logit_softcapping: config.get("final_logit_softcapping")?,
            sliding_window,
            use_double_wide_mlp: config.flag("use_double_wide_mlp")?,
            per_layer_inputs: if is_unified { None } else { read_per_layer_inputs(config)? },
            experts: if is_unified { None } else { read_experts(config)? },
            layers: read_layers(config, &common, sliding_window)?,
            common,
        })
    }

    /// All but the per-layer embeddings, the experts and the layers' scalars.
    pub fn model(&self) -> Result<TransformerConfig> {
        let mut blocks = Vec::new();
        for layer in &self.layers {
            let attention = AttentionConfig {
                scale: 1.0,
                kv_source: layer.kv_source,
                has_qk_norm: true,
                has_value_norm: true,
                ..self.common.attention_with(layer.heads, layer.window)?.with_bias(self.attention_bias)
            };
            let mut mlp = self.common.mlp(self.hidden_activation);
            if self.use_double_wide_mlp && layer.shares_kv() {
                mlp.intermediate_size = mlp.intermediate_size.saturating_mul(2);
            }
            blocks.push(BlockConfig { has_sandwich_norms: true, ..BlockConfig::new(attention, mlp) });
        }
        Ok(TransformerConfig {
            scales_embeddings: true,
            logit_softcap: self.final_logit_softcapping,
            outgrows_f16: true,
            ..TransformerConfig::new(self.names, &self.common, blocks)
        })
    }
}

fn read_per_layer_inputs(config: &Config) -> Result<Option<PerLayerInputs>> {
    match config.get_or("hidden_size_per_layer_input", Some(256))? {
        None | Some(0) => Ok(None),
        Some(hidden_size) => {
            Ok(Some(PerLayerInputs { vocab_size: config.size_or("vocab_size_per_layer_input", 262_144)?, hidden_size }))
        }
    }
}

fn read_experts(config: &Config) -> Result<Option<ExpertsConfig>> {
    if !config.flag("enable_moe_block")? {
        return Ok(None);
    }
    let experts = ExpertsConfig {
        count: config.size("num_experts")?,
        top_k: config.size("top_k_experts")?,
        intermediate_size: config.size("moe_intermediate_size")?,
        kind: ExpertKind::Gated(Activation::read(config, "hidden_activation", Activation::GeluTanh)?),
    };
    experts.checked(config).map(Some)
}

fn read_layers(config: &Config, common: &CommonConfig, window: Option<usize>) -> Result<Vec<LayerConfig>> {
    let count = common.num_hidden_layers;
    let mut windows = LayerType::read_windows(config, LayerType::Sliding.with_full_every(6, count), window)?;
    // The last layer is global, whatever is listed.
    windows[count - 1] = None;

    let first_sharing = count.saturating_sub(config.get("num_kv_shared_layers")?.unwrap_or(0));
    let keys_as_values = config.flag("attention_k_eq_v")?;
    let mut layers = Vec::new();
    for (layer, &window) in windows.iter().enumerate() {
        let layer_type = if window.is_some() { LayerType::Sliding } else { LayerType::Full };
        let kv_source = if layer >= first_sharing {
            let source = windows[..first_sharing].iter().rposition(|&other| other == window).ok_or_else(|| {
                config.error(format!("num_kv_shared_layers leaves no {} layer with keys of its own", layer_type.name()))
            })?;
            KvSource::SharedLayer(source)
        } else if keys_as_values && layer_type == LayerType::Full {
            KvSource::KeysAsValues
        } else {
            KvSource::Projections
        };
        let heads = read_heads(config, common.heads, layer, layer_type)?.checked(config)?;
        layers.push(LayerConfig { window, heads, kv_source });
    }
    Ok(layers)
}

/// Newer files list a layer's own sizes in `per_layer_config`. Older ones have keys for all the global layers.
fn read_heads(config: &Config, usual: Heads, layer: usize, layer_type: LayerType) -> Result<Heads> {
    let mut heads = usual;
    if config.entries.contains_key("per_layer_config") {
        let listed = config.section("per_layer_config")?;
        let Some(number) = listed.entries.keys().find(|key| key.parse() == Ok(layer)) else { return Ok(heads) };
        let own = listed.section(number)?;
        if let Some(name) =
            own.entries.keys().find(|name| !["head_dim", "num_key_value_heads"].contains(&name.as_str()))
        {
            return Err(config.error(format_args!("per_layer_config sets {name}, which is not supported")));
        }
        heads.dim = own.optional_size("head_dim")?.unwrap_or(usual.dim);
        heads.kv = own.optional_size("num_key_value_heads")?.unwrap_or(usual.kv);
    } else if layer_type == LayerType::Full {
        heads.dim = config.optional_size_or("global_head_dim", Some(512))?.unwrap_or(usual.dim);
        if config.flag("attention_k_eq_v")? {
            heads.kv = config.optional_size("num_global_key_value_heads")?.unwrap_or(usual.kv);
        }
    }
    Ok(heads)
}
