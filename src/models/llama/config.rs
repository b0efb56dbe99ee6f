//! The `config.json` of the Llama family. An absent key has the default of its class in `transformers`.

use serde_json::json;

use crate::Result;
use crate::io::Config;
use crate::models::decoder::layer_count;
use crate::nn::Rotary;

/// Far past any published model, and small enough for no product of sizes to overflow.
const MAX_HEADS: usize = 1 << 15;

const USUAL_THETA: f64 = 10_000.0;

const DEFAULTS: &str = r#"{"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6,
    "sliding_window": 4096, "max_window_layers": 0}"#;

/// What tells one family from another.
#[derive(Debug)]
pub struct Family {
    /// In lower case, this is its `model_type`.
    pub name: &'static str,
    pub class: &'static str,
    pub usual_end: Option<i32>,
    defaults: &'static str,
    /// Settings that its class does not read, with the values that it acts as if they had.
    fixed: &'static str,
}

const FAMILIES: [Family; 4] = [
    Family {
        name: "Llama",
        class: "LlamaForCausalLM",
        usual_end: Some(2),
        defaults: r#"{"vocab_size": 32000, "intermediate_size": 11008, "max_position_embeddings": 2048}"#,
        fixed: r#"{"use_sliding_window": false, "input_bias": false, "head_norms": false}"#,
    },
    Family {
        name: "Mistral",
        class: "MistralForCausalLM",
        usual_end: Some(2),
        defaults: r#"{"vocab_size": 32000, "intermediate_size": 14336, "max_position_embeddings": 131072,
            "num_key_value_heads": 8}"#,
        fixed: r#"{"use_sliding_window": true, "max_window_layers": 0, "attention_bias": false, "mlp_bias": false,
            "input_bias": false, "head_norms": false}"#,
    },
    Family {
        name: "Qwen2",
        class: "Qwen2ForCausalLM",
        usual_end: None,
        defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
            "num_key_value_heads": 32, "max_window_layers": 28}"#,
        fixed: r#"{"attention_bias": false, "mlp_bias": false, "input_bias": true, "head_norms": false}"#,
    },
    Family {
        name: "Qwen3",
        class: "Qwen3ForCausalLM",
        usual_end: None,
        defaults: r#"{"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768,
            "num_key_value_heads": 32, "max_window_layers": 28, "head_dim": 128}"#,
        fixed: r#"{"mlp_bias": false, "input_bias": false, "head_norms": true}"#,
    },
];

#[derive(Debug)]
pub struct Settings {
    pub family: &'static Family,
    pub vocabulary: usize,
    pub width: usize,
    pub inner: usize,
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
    /// For each layer, how many keys a query sees, if not all before it.
    pub windows: Vec<Option<usize>>,
}

impl Settings {
    pub fn read(given: &Config) -> Result<Self> {
        let model_type: String = given.need("model_type")?;
        let family = FAMILIES.iter().find(|family| family.name.to_lowercase() == model_type).unwrap_or(&FAMILIES[0]);
        let mut config = given.with_defaults(family.defaults)?.with_defaults(DEFAULTS)?;
        config.entries.extend(Config::parse(family.fixed)?.entries);
        config.only("hidden_act", &[json!("silu"), json!("swish")])?;
        config.only("rope_interleaved", &[json!(false)])?;

        let (width, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
        let key_heads = config.optional_size("num_key_value_heads")?.unwrap_or(heads);
        if heads > MAX_HEADS || !heads.is_multiple_of(key_heads) {
            return Err(config.error(format_args!(
                "num_attention_heads {heads} cannot be shared among num_key_value_heads {key_heads}"
            )));
        }
        let head_width = config.optional_size("head_dim")?.unwrap_or(width / heads);
        if !(2..=MAX_HEADS).contains(&head_width) || !head_width.is_multiple_of(2) {
            return Err(
                config.error(format_args!("head_dim is {head_width}, and must be even and from 2 to {MAX_HEADS}"))
            );
        }
        let (context, output_bias) = (config.size("max_position_embeddings")?, config.flag("attention_bias")?);
        Ok(Self {
            vocabulary: config.size("vocab_size")?,
            inner: config.size("intermediate_size")?,
            epsilon: config.need("rms_norm_eps")?,
            frequencies: frequencies(&config, head_width, context)?,
            attention_dropout: config.get("attention_dropout")?.unwrap_or(0.0),
            input_bias: output_bias || config.flag("input_bias")?,
            mlp_bias: config.flag("mlp_bias")?,
            head_norms: config.flag("head_norms")?,
            tied: config.flag("tie_word_embeddings")?,
            pad_token: config.get("pad_token_id")?,
            windows: windows(&config)?,
            family,
            width,
            heads,
            key_heads,
            head_width,
            context,
            output_bias,
        })
    }
}

/// The config with the values that others imply, and `rope_factors`: what each plain rotary frequency is divided by.
pub fn resolved(given: &Config) -> Result<Config> {
    let (settings, mut config) = (Settings::read(given)?, given.clone());
    let rope = rope_section(given)?;
    let theta = rope.get("rope_theta")?.unwrap_or(USUAL_THETA);
    let plain = Rotary::frequencies(settings.head_width, theta);
    // Where a window cannot be said, it holds for as long as no token leaves it.
    let context = settings.windows.iter().flatten().fold(settings.context, |context, &window| context.min(window));
    let values = json!({
        "vocab_size": settings.vocabulary, "hidden_size": settings.width, "intermediate_size": settings.inner,
        "num_hidden_layers": settings.windows.len(), "num_attention_heads": settings.heads,
        "num_key_value_heads": settings.key_heads, "head_dim": settings.head_width, "rms_norm_eps": settings.epsilon,
        "max_position_embeddings": context, "rope_theta": theta,
        "rope_factors": Vec::from_iter(plain.iter().zip(&settings.frequencies).map(|(plain, own)| plain / own)),
    });
    config.entries.extend(values.as_object().cloned().unwrap_or_default());
    Ok(config)
}

/// The layers with a window are those that are listed, or else all from one on.
fn windows(config: &Config) -> Result<Vec<Option<usize>>> {
    let (layers, first) = (layer_count(config, "num_hidden_layers")?, config.get("max_window_layers")?.unwrap_or(0));
    let window = if config.flag("use_sliding_window")? { config.optional_size("sliding_window")? } else { None };
    let Some(types) = config.get::<Vec<String>>("layer_types")? else {
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first)).collect());
    };
    let of_type = |kind: &String| match &**kind {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        _ => Err(config.error(format_args!("layer_types has {kind}, which is not supported with these settings"))),
    };
    let windows = types.iter().map(of_type).collect::<Result<Vec<_>>>()?;
    if windows.len() == layers {
        Ok(windows)
    } else {
        Err(config.error(format_args!("layer_types does not list {layers} layers")))
    }
}

/// Older files have `rope_theta` and `rope_scaling`, and newer ones have it all in `rope_parameters`.
fn rope_section(config: &Config) -> Result<Config> {
    let scaling = config.section("rope_scaling")?;
    let mut rope = if scaling.entries.is_empty() { config.section("rope_parameters")? } else { scaling };
    if let Some((kind, _)) = rope.entries.iter().find(|(_, value)| value.is_object()) {
        return Err(config.error(format_args!("rope_parameters has settings for {kind} alone, which is not supported")));
    }
    for name in ["rope_theta", "partial_rotary_factor"] {
        rope.entries.entry(name).or_insert(json!(config.entries.get(name)));
    }
    Ok(rope)
}

fn frequencies(config: &Config, head_width: usize, context: usize) -> Result<Vec<f64>> {
    let rope = rope_section(config)?;
    rope.only("partial_rotary_factor", &[json!(1.0), json!(1)])?;
    let positive = |name: &str, default: Option<f64>| {
        let value = rope.get(name)?.or(default).filter(|&x| x > 0.0);
        value.ok_or_else(|| config.error(format_args!("the rotary {name} must be above 0")))
    };
    let plain = Rotary::frequencies(head_width, positive("rope_theta", Some(USUAL_THETA))?).into_iter();
    match rope.get::<String>("rope_type")?.or(rope.get("type")?).as_deref() {
        None | Some("default") => Ok(plain.collect()),
        Some("linear") => positive("factor", None).map(|factor| plain.map(|x| x / factor).collect()),
        Some("llama3") => {
            const ORIGINAL: &str = "original_max_position_embeddings";
            let original = config.get(ORIGINAL)?.or(rope.get(ORIGINAL)?).unwrap_or(context);
            let turns = [positive("low_freq_factor", None)?, positive("high_freq_factor", None)?];
            positive("factor", None).map(|by| plain.map(|x| Rotary::llama3_scaled(x, by, turns, original)).collect())
        }
        Some("longrope") if rope.entries.get("short_factor") == rope.entries.get("long_factor") => {
            rope.with_defaults(r#"{"attention_factor": "implied"}"#)?.only("attention_factor", &[json!(1.0)])?;
            let factors: Vec<f64> = rope.need("short_factor")?;
            match factors.len() == plain.len() {
                true => Ok(plain.zip(factors).map(|(x, factor)| x / factor).collect()),
                false => {
                    Err(config
                        .error(format_args!("there are {} rotary factors for heads of {head_width}", factors.len())))
                }
            }
        }
        Some(other) => {
            Err(config
                .error(format_args!("rope_type is \"{other}\", and only default, linear and llama3 are supported")))
        }
    }
}
