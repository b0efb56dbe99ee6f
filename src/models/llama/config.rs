//! The `config.json` of the Llama family. An absent key has the default of its class in `transformers`.

use serde_json::json;

use crate::models::Json;
use crate::models::config::{only, setting, stop_tokens};
use crate::nn::Rotary;

/// Far past any published model, and small enough for no product of sizes to overflow.
const MAX_HEADS: usize = 1 << 15;

#[derive(Debug)]
pub struct Config {
    pub name: &'static str,
    pub vocabulary: usize,
    pub width: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    pub context: usize,
    pub epsilon: f64,
    pub frequencies: Vec<f64>,
    pub attention_dropout: f64,
    pub input_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// Whether each head's queries and keys are normalised.
    pub head_norms: bool,
    pub tied: bool,
    /// Looking it up gives the embedding no gradient.
    pub pad_token: Option<i32>,
    pub stop_tokens: Vec<i32>,
    window: Option<usize>,
    /// Which layers have the window: those listed, or else all from one on.
    layer_types: Option<Vec<String>>,
    first_windowed: usize,
    /// The whole file, to be saved as it came.
    pub entries: Json,
}

impl Config {
    pub fn parse(family: &str, entries: Json) -> Result<Self, String> {
        let (name, mut all) = defaults(family);
        all.extend(entries.clone());
        only(&all, "hidden_act", &[json!("silu"), json!("swish")])?;
        only(&all, "rope_interleaved", &[json!(false)])?;
        let optional_size = |name: &str| match setting::<usize>(&all, name)? {
            Some(0) => Err(format!("{name} must be 1 or more")),
            size => Ok(size),
        };
        let size = |name: &str| optional_size(name)?.ok_or_else(|| format!("{name} is null"));
        let flag = |name: &str| setting::<bool>(&all, name).map(Option::unwrap_or_default);

        let (width, heads) = (size("hidden_size")?, size("num_attention_heads")?);
        let key_heads = optional_size("num_key_value_heads")?.unwrap_or(heads);
        if heads > MAX_HEADS || !heads.is_multiple_of(key_heads) {
            return Err(format!("num_attention_heads {heads} cannot be shared among num_key_value_heads {key_heads}"));
        }
        let head_width = optional_size("head_dim")?.unwrap_or(width / heads);
        if !(2..=MAX_HEADS).contains(&head_width) || !head_width.is_multiple_of(2) {
            return Err(format!("head_dim is {head_width}, and must be even and from 2 to {MAX_HEADS}"));
        }
        let (is_qwen, context) = (family.starts_with("qwen"), size("max_position_embeddings")?);
        let has_window = family == "mistral" || (is_qwen && flag("use_sliding_window")?);
        let output_bias = matches!(family, "llama" | "qwen3") && flag("attention_bias")?;
        let config = Self {
            vocabulary: size("vocab_size")?,
            inner: size("intermediate_size")?,
            layers: size("num_hidden_layers")?,
            epsilon: setting(&all, "rms_norm_eps")?.unwrap_or(1e-6),
            frequencies: frequencies(&all, head_width, context)?,
            attention_dropout: setting(&all, "attention_dropout")?.unwrap_or(0.0),
            input_bias: output_bias || family == "qwen2",
            mlp_bias: family == "llama" && flag("mlp_bias")?,
            head_norms: family == "qwen3",
            tied: flag("tie_word_embeddings")?,
            pad_token: setting(&all, "pad_token_id")?,
            stop_tokens: stop_tokens(&all)?.unwrap_or_default(),
            window: if has_window { optional_size("sliding_window")? } else { None },
            layer_types: setting(&all, "layer_types")?,
            first_windowed: if is_qwen { setting(&all, "max_window_layers")?.unwrap_or(28) } else { 0 },
            name,
            width,
            heads,
            key_heads,
            head_width,
            context,
            output_bias,
            entries,
        };
        config.check_layer_types().map(|()| config)
    }

    fn check_layer_types(&self) -> Result<(), String> {
        let Some(types) = &self.layer_types else { return Ok(()) };
        let known = |kind: &String| kind == "full_attention" || (kind == "sliding_attention" && self.window.is_some());
        match types.iter().find(|kind| !known(kind)) {
            Some(kind) => Err(format!("layer_types has {kind}, which is not supported with these settings")),
            None if types.len() != self.layers => Err(format!("layer_types does not list {} layers", self.layers)),
            None => Ok(()),
        }
    }

    /// How many keys a query of this layer sees, if not all before it.
    pub fn window(&self, layer: usize) -> Option<usize> {
        match &self.layer_types {
            Some(types) => self.window.filter(|_| types[layer] == "sliding_attention"),
            None => self.window.filter(|_| layer >= self.first_windowed),
        }
    }
}

fn defaults(family: &str) -> (&'static str, Json) {
    let (name, vocabulary, inner, context, key_heads, end) = match family {
        "llama" => ("Llama", 32_000, 11_008, 2048, None, Some(2)),
        "mistral" => ("Mistral", 32_000, 14_336, 131_072, Some(8), Some(2)),
        "qwen2" => ("Qwen2", 151_936, 22_016, 32_768, Some(32), None),
        _ => ("Qwen3", 151_936, 22_016, 32_768, Some(32), None),
    };
    let entries = [
        ("vocab_size", Some(vocabulary)),
        ("hidden_size", Some(4096)),
        ("intermediate_size", Some(inner)),
        ("num_hidden_layers", Some(32)),
        ("num_attention_heads", Some(32)),
        ("num_key_value_heads", key_heads),
        ("head_dim", (family == "qwen3").then_some(128)),
        ("max_position_embeddings", Some(context)),
        ("sliding_window", Some(4096)),
        ("eos_token_id", end),
    ];
    (name, entries.into_iter().map(|(key, value)| (key.to_owned(), json!(value))).collect())
}

/// Older files have `rope_theta` and `rope_scaling`, and newer ones have it all in `rope_parameters`.
fn frequencies(config: &Json, head_width: usize, context: usize) -> Result<Vec<f64>, String> {
    let scaling = setting::<Json>(config, "rope_scaling")?.filter(|scaling| !scaling.is_empty());
    let mut rope = scaling.or(setting(config, "rope_parameters")?).unwrap_or_default();
    if let Some((kind, _)) = rope.iter().find(|(_, value)| value.is_object()) {
        return Err(format!("rope_parameters has settings for {kind} alone, which is not supported"));
    }
    for name in ["rope_theta", "partial_rotary_factor"] {
        rope.entry(name).or_insert(json!(config.get(name)));
    }
    only(&rope, "partial_rotary_factor", &[json!(1.0), json!(1)])?;
    let positive = |name: &str, default: Option<f64>| {
        setting(&rope, name)?
            .or(default)
            .filter(|&x| x > 0.0)
            .ok_or_else(|| format!("the rotary {name} must be above 0"))
    };
    let plain = Rotary::frequencies(head_width, positive("rope_theta", Some(10_000.0))?).into_iter();
    match setting::<String>(&rope, "rope_type")?.or(setting(&rope, "type")?).as_deref() {
        None | Some("default") => Ok(plain.collect()),
        Some("linear") => positive("factor", None).map(|factor| plain.map(|x| x / factor).collect()),
        Some("llama3") => {
            const ORIGINAL: &str = "original_max_position_embeddings";
            let original = setting(config, ORIGINAL)?.or(setting(&rope, ORIGINAL)?).unwrap_or(context);
            let turns = [positive("low_freq_factor", None)?, positive("high_freq_factor", None)?];
            positive("factor", None).map(|by| plain.map(|x| Rotary::llama3_scaled(x, by, turns, original)).collect())
        }
        Some(other) => Err(format!("rope_type is \"{other}\", and only default, linear and llama3 are supported")),
    }
}
