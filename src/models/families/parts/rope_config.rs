//! From the RoPE keys of a `config.json` to each frequency's factor.

use std::f64::consts::TAU;

use super::layer_types::LayerType;
use crate::Result;
use crate::io::Config;
use crate::nn::Rotary;

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// The RoPE of one layer.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeConfig {
    pub scaling: RopeScaling,
    pub theta: f64,
    /// What each plain frequency is divided by. There is one for each pair of features that are rotated.
    pub factors: Vec<f64>,
    /// The factors for a text that is longer than `original_context`, if they differ.
    pub long_factors: Option<Vec<f64>>,
    /// The context that it was first trained with.
    pub original_context: usize,
    /// The context that it is stretched to.
    pub context: usize,
    /// What the rotated features are multiplied by.
    pub attention_factor: f64,
    /// Llama 4's temperature: a query grows by this times the log of how many original contexts it has reached.
    pub query_growth: f64,
}

/// Its `rope_type`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RopeScaling {
    Default,
    Linear,
    /// Gemma 4's: the frequencies are those of a whole head, and the lowest are zero.
    Proportional,
    Llama3,
    Yarn {
        factor: f64,
        /// Whether all its other settings are those of the paper.
        is_standard: bool,
        /// `beta_fast` and `beta_slow`.
        betas: [f64; 2],
        truncates: bool,
    },
    LongRope,
}

impl RopeConfig {
    pub fn rotary_dim(&self) -> usize {
        2 * self.factors.len()
    }
}

/// What a `config.json` says of RoPE. Older files have `rope_theta` and `rope_scaling`. Newer ones have it all in
/// `rope_parameters`, perhaps by layer type. A family changes the public fields where it differs from Llama.
#[derive(Clone, Debug)]
pub struct RopeKeys {
    rope_scaling: Config,
    pub rope_parameters: Config,
    rope_theta: Option<f64>,
    /// The theta of sliding layers, which `rope_scaling` then leaves alone.
    pub rope_local_base_freq: Option<f64>,
    pub partial_rotary_factor: Option<f64>,
    /// Whether the family can rotate just a part of each head.
    pub allows_partial_rotation: bool,
    /// Whether `yarn` is an old name for `longrope`.
    pub yarn_is_longrope: bool,
    /// Whether the family reads `llama_4_scaling_beta`.
    pub has_query_growth: bool,
    pub original_max_position_embeddings: Option<usize>,
    max_position_embeddings: usize,
}

impl RopeKeys {
    pub fn read(config: &Config, usual_theta: f64, max_position_embeddings: usize) -> Result<Self> {
        Ok(Self {
            rope_scaling: config.section("rope_scaling")?,
            rope_parameters: config.section("rope_parameters")?,
            rope_theta: config.get_or("rope_theta", Some(usual_theta))?,
            rope_local_base_freq: None,
            partial_rotary_factor: config.get("partial_rotary_factor")?,
            allows_partial_rotation: false,
            yarn_is_longrope: false,
            has_query_growth: false,
            original_max_position_embeddings: config.optional_size(ORIGINAL_CONTEXT)?,
            max_position_embeddings,
        })
    }

    pub fn resolve(&self, layer_type: LayerType, head_dim: usize) -> Result<RopeConfig> {
        let keys = self.keys_of(layer_type)?;
        let rope_type = keys.get::<String>("rope_type")?.or(keys.get("type")?).unwrap_or("default".into());
        let theta = positive(&keys, "rope_theta", None)?;
        let share = positive(&keys, "partial_rotary_factor", Some(1.0))?;
        let pairs = (head_dim as f64 * share + 1e-9) as usize / 2;
        let may_be_partial = self.allows_partial_rotation || rope_type == "proportional";
        if share > 1.0 || pairs == 0 || (share < 1.0 && !may_be_partial) {
            let cause =
                format!("partial_rotary_factor is {share}, which does not suit this family's heads of {head_dim}");
            return Err(keys.error(cause));
        }
        let context = self.max_position_embeddings;
        let original_context = self.original_max_position_embeddings.or(keys.optional_size(ORIGINAL_CONTEXT)?);
        let plain = RopeConfig {
            scaling: RopeScaling::Default,
            theta,
            factors: vec![1.0; pairs],
            long_factors: None,
            original_context: original_context.unwrap_or(context),
            context,
            attention_factor: 1.0,
            query_growth: if self.has_query_growth { keys.get("llama_4_scaling_beta")?.unwrap_or(0.0) } else { 0.0 },
        };
        match &*rope_type {
            "default" => Ok(plain),
            "linear" => {
                let factors = vec![positive(&keys, "factor", None)?; pairs];
                Ok(RopeConfig { scaling: RopeScaling::Linear, factors, ..plain })
            }
            "proportional" => {
                let mut factors = vec![positive(&keys, "factor", Some(1.0))?; pairs];
                factors.resize(head_dim / 2, f64::INFINITY);
                Ok(RopeConfig { scaling: RopeScaling::Proportional, factors, ..plain })
            }
            "llama3" => llama3(plain, &keys),
            "yarn" if !self.yarn_is_longrope => yarn(plain, &keys),
            "longrope" | "su" | "yarn" => longrope(plain, &keys),
            other => {
                let known = "default, linear, llama3, yarn, longrope and proportional";
                Err(keys.error(format_args!("rope_type is \"{other}\", and only {known} are supported")))
            }
        }
    }

    /// All that applies to layers of one type, as `rope_parameters` would have it.
    fn keys_of(&self, layer_type: LayerType) -> Result<Config> {
        let parameters = &self.rope_parameters;
        let name = layer_type.name();
        let mut keys = match parameters.entries.iter().find(|(_, value)| value.is_object()) {
            Some((other, _)) if !parameters.entries.contains_key(name) => {
                let cause = format!("rope_parameters has settings for {other} alone, and none for {name}");
                return Err(parameters.error(cause));
            }
            Some(_) => parameters.section(name)?,
            None if self.rope_scaling.entries.is_empty() => parameters.clone(),
            None => Config::from_entries(parameters.path(), Default::default()),
        };
        let local_theta = self.rope_local_base_freq.filter(|_| layer_type == LayerType::Sliding);
        if local_theta.is_none() {
            keys.entries.extend(self.rope_scaling.entries.clone());
        }
        keys.entries.entry("rope_theta").or_insert(local_theta.or(self.rope_theta).into());
        keys.entries.entry("partial_rotary_factor").or_insert(self.partial_rotary_factor.into());
        Ok(keys)
    }
}

fn positive(keys: &Config, name: &str, default: Option<f64>) -> Result<f64> {
    let value = keys.get(name)?.or(default).filter(|&x| x > 0.0);
    value.ok_or_else(|| keys.error(format_args!("the rotary {name} must be above 0")))
}

/// How many times as long as the original the context is.
fn stretch(plain: &RopeConfig, keys: &Config) -> Result<f64> {
    positive(keys, "factor", Some(plain.context as f64 / plain.original_context as f64))
}

fn llama3(plain: RopeConfig, keys: &Config) -> Result<RopeConfig> {
    let factor = positive(keys, "factor", None)?;
    let band = [positive(keys, "low_freq_factor", None)?, positive(keys, "high_freq_factor", None)?];
    let frequencies = Rotary::frequencies(plain.rotary_dim(), plain.theta).into_iter();
    let factors = frequencies.map(|x| x / Rotary::llama3_scaled(x, factor, band, plain.original_context)).collect();
    Ok(RopeConfig { scaling: RopeScaling::Llama3, factors, ..plain })
}

fn yarn(plain: RopeConfig, keys: &Config) -> Result<RopeConfig> {
    const BETA_FAST: f64 = 32.0;
    const BETA_SLOW: f64 = 1.0;
    let factor = stretch(&plain, keys)?;
    let magnitude = |mscale: f64| 1.0 + 0.1 * mscale * factor.ln().max(0.0);
    let usual_attention_factor = match (keys.get::<f64>("mscale")?, keys.get::<f64>("mscale_all_dim")?) {
        (Some(mscale), Some(all_dim)) if mscale * all_dim != 0.0 => magnitude(mscale) / magnitude(all_dim),
        _ => magnitude(1.0),
    };
    let attention_factor = positive(keys, "attention_factor", Some(usual_attention_factor))?;

    // Pairs up to `low` keep their frequencies, and those from `high` are slowed by the whole factor.
    let pairs = plain.factors.len();
    let original = plain.original_context as f64;
    let pair_that_rotates = |times: f64| pairs as f64 * (original / (times * TAU)).ln() / plain.theta.ln();
    let beta_fast = positive(keys, "beta_fast", Some(BETA_FAST))?;
    let beta_slow = positive(keys, "beta_slow", Some(BETA_SLOW))?;
    let truncates = keys.get("truncate")?.unwrap_or(true);
    let low = pair_that_rotates(beta_fast);
    let low = if truncates { low.floor() } else { low }.max(0.0);
    let high = pair_that_rotates(beta_slow);
    let high = if truncates { high.ceil() } else { high }.min(2.0 * pairs as f64 - 1.0);
    let ramp_width = if high == low { 1e-3 } else { high - low };
    let factor_of = |pair: usize| {
        let ramp = ((pair as f64 - low) / ramp_width).clamp(0.0, 1.0);
        1.0 / (1.0 - ramp + ramp / factor)
    };

    let has_usual_ramp = truncates && beta_fast == BETA_FAST && beta_slow == BETA_SLOW;
    let is_standard = has_usual_ramp && (1.0 + 0.1 * factor.ln() - attention_factor).abs() < 1e-6;
    // Qwen's models are given YaRN with no change to max_position_embeddings.
    let stretched = (original * factor).min(i32::MAX.into()) as usize;
    Ok(RopeConfig {
        scaling: RopeScaling::Yarn { factor, is_standard, betas: [beta_fast, beta_slow], truncates },
        factors: (0..pairs).map(factor_of).collect(),
        context: plain.context.max(stretched),
        attention_factor,
        ..plain
    })
}

fn longrope(plain: RopeConfig, keys: &Config) -> Result<RopeConfig> {
    let usual = (1.0 + stretch(&plain, keys)?.ln().max(0.0) / (plain.original_context as f64).ln()).sqrt();
    let attention_factor = positive(keys, "attention_factor", Some(usual))?;
    let short: Vec<f64> = keys.need("short_factor")?;
    let long: Vec<f64> = keys.need("long_factor")?;
    let pairs = plain.factors.len();
    if short.len() != pairs || long.len() != pairs || short.iter().chain(&long).any(|&factor| factor <= 0.0) {
        return Err(keys.error(format_args!("short_factor and long_factor must each have {pairs} numbers above 0")));
    }
    let long_factors = Some(long).filter(|long| *long != short);
    Ok(RopeConfig { scaling: RopeScaling::LongRope, factors: short, long_factors, attention_factor, ..plain })
}
