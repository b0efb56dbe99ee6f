//! The kinds of rotary positions, from a config to frequencies.

use std::f64::consts::TAU;

use serde_json::json;

use crate::io::Config;
use crate::nn::{Rotary, Rotation};
use crate::{Device, Result, Tensor};

const ORIGINAL: &str = "original_max_position_embeddings";

#[derive(Clone, Debug, PartialEq)]
pub struct Positions {
    /// Its `rope_type`.
    pub kind: String,
    pub theta: f64,
    /// What each plain frequency is divided by. There is one for each pair of features that are turned.
    pub factors: Vec<f64>,
    /// Those of a text that is longer than `original`, if they differ.
    pub long_factors: Option<Vec<f64>>,
    /// The context that it was first trained with.
    pub original: usize,
    /// The context that it is stretched to.
    pub context: usize,
    /// What the turned features are multiplied by.
    pub gain: f64,
}

impl Positions {
    /// Those of the layers of one `kind`, with heads of `width`.
    pub fn read(config: &Config, kind: &str, width: usize) -> Result<Self> {
        let (rope, context) = (section(config, kind)?, config.size("max_position_embeddings")?);
        let positive = |name: &str, default: Option<f64>| {
            let value = rope.get(name)?.or(default).filter(|&x| x > 0.0);
            value.ok_or_else(|| config.error(format_args!("the rotary {name} must be above 0")))
        };
        let (theta, share) = (positive("rope_theta", None)?, positive("partial_rotary_factor", Some(1.0))?);
        let pairs = (width as f64 * share + 1e-9) as usize / 2;
        let original = config.optional_size(ORIGINAL)?.or(rope.optional_size(ORIGINAL)?).unwrap_or(context);
        let stretch = || positive("factor", Some(context as f64 / original as f64));
        let kind = match rope.get::<String>("rope_type")?.or(rope.get("type")?).unwrap_or("default".into()) {
            kind if kind == "su" || (kind == "yarn" && config.flag("yarn_is_longrope")?) => "longrope".into(),
            kind => kind,
        };
        if share > 1.0 || pairs == 0 || (share < 1.0 && kind != "proportional" && !config.flag("turns_part")?) {
            let cause =
                format_args!("partial_rotary_factor is {share}, which does not suit this family's heads of {width}");
            return Err(config.error(cause));
        }
        // Qwen's models are given yarn with no change to max_position_embeddings.
        let stretched = if kind == "yarn" { (original as f64 * stretch()?).min(i32::MAX.into()) as usize } else { 0 };
        let (plain, mut long_factors, mut gain) = (Rotary::frequencies(2 * pairs, theta).into_iter(), None, 1.0);
        let factors = match &*kind {
            "default" => vec![1.0; pairs],
            "linear" => vec![positive("factor", None)?; pairs],
            "proportional" => {
                [vec![positive("factor", Some(1.0))?; pairs], vec![f64::INFINITY; width / 2 - pairs]].concat()
            }
            "llama3" => {
                let (by, turns) = (
                    positive("factor", None)?,
                    [positive("low_freq_factor", None)?, positive("high_freq_factor", None)?],
                );
                plain.map(|x| x / Rotary::llama3_scaled(x, by, turns, original)).collect()
            }
            "yarn" => {
                let (by, cuts) = (stretch()?, rope.get("truncate")?.unwrap_or(true));
                let gain_at = |slope: f64| 1.0 + 0.1 * slope * by.ln().max(0.0);
                let slopes =
                    rope.get::<f64>("mscale")?.zip(rope.get::<f64>("mscale_all_dim")?).filter(|(a, b)| a * b != 0.0);
                gain =
                    positive("attention_factor", Some(slopes.map_or(gain_at(1.0), |(a, b)| gain_at(a) / gain_at(b))))?;
                // The pair that makes so many turns in the original context.
                let pair_of = |turns: f64| pairs as f64 * (original as f64 / (turns * TAU)).ln() / theta.ln();
                let [low, high] = [positive("beta_fast", Some(32.0))?, positive("beta_slow", Some(1.0))?].map(pair_of);
                let [low, high] = if cuts { [low.floor(), high.ceil()] } else { [low, high] };
                let (low, high) = (low.max(0.0), high.min(2.0 * pairs as f64 - 1.0));
                let slowed =
                    |pair: usize| ((pair as f64 - low) / if high == low { 1e-3 } else { high - low }).clamp(0.0, 1.0);
                (0..pairs).map(|pair| 1.0 / (1.0 - slowed(pair) + slowed(pair) / by)).collect()
            }
            "longrope" => {
                gain = positive(
                    "attention_factor",
                    Some((1.0 + stretch()?.ln().max(0.0) / (original as f64).ln()).sqrt()),
                )?;
                let [short, long]: [Vec<f64>; 2] = [rope.need("short_factor")?, rope.need("long_factor")?];
                if short.len() != pairs || long.len() != pairs || short.iter().chain(&long).any(|&factor| factor <= 0.0)
                {
                    return Err(config
                        .error(format_args!("short_factor and long_factor must each have {pairs} numbers above 0")));
                }
                long_factors = Some(long).filter(|long| *long != short);
                short
            }
            other => {
                let known = "default, linear, llama3, yarn, longrope and proportional";
                return Err(config.error(format_args!("rope_type is \"{other}\", and only {known} are supported")));
            }
        };
        Ok(Self { kind, theta, factors, long_factors, original, context: context.max(stretched), gain })
    }
}

/// Older files have `rope_theta` and `rope_scaling`. Newer ones have it all in `rope_parameters`, perhaps by kind of layer.
fn section(config: &Config, kind: &str) -> Result<Config> {
    let (scaling, newer) = (config.section("rope_scaling")?, config.section("rope_parameters")?);
    let local_theta = config.entries.get("rope_local_base_freq").filter(|_| kind == "sliding_attention");
    let mut rope = match newer.entries.iter().find(|(_, value)| value.is_object()) {
        Some((other, _)) if !newer.entries.contains_key(kind) => {
            return Err(
                config.error(format_args!("rope_parameters has settings for {other} alone, and none for {kind}"))
            );
        }
        Some(_) => newer.section(kind)?,
        None if scaling.entries.is_empty() => newer,
        None => newer.section("")?,
    };
    if local_theta.is_none() {
        rope.entries.extend(scaling.entries);
    }
    rope.entries.entry("rope_theta").or_insert(json!(local_theta.or(config.entries.get("rope_theta"))));
    rope.entries.entry("partial_rotary_factor").or_insert(json!(config.entries.get("partial_rotary_factor")));
    Ok(rope)
}

/// [`Positions`] on a device.
#[derive(Debug)]
pub struct Turner {
    usual: Rotary,
    /// For a text that is longer than so many tokens.
    pub long: Option<(usize, Rotary)>,
    width: usize,
    gain: f64,
}

/// The turn of the tokens of one pass.
#[derive(Clone)]
pub struct Turn {
    rotation: Rotation,
    /// The features that are turned, which come first in a head.
    width: usize,
    gain: f64,
}

impl Turner {
    pub fn new(
        Positions { theta, factors, long_factors, original, gain, .. }: &Positions,
        device: &Device,
    ) -> Result<Self> {
        let rotary = |factors: &Vec<f64>| {
            let plain = Rotary::frequencies(2 * factors.len(), *theta);
            Rotary::new(&Vec::from_iter(plain.iter().zip(factors).map(|(x, factor)| x / factor)), device)
        };
        let long = long_factors.as_ref().map(rotary).transpose()?.map(|long| (*original, long));
        Ok(Self { usual: rotary(factors)?, long, width: 2 * factors.len(), gain: *gain })
    }

    pub fn at(&self, start: usize, time: usize) -> Result<Turn> {
        let rotary = self.long.as_ref().filter(|(most, _)| start + time > *most).map_or(&self.usual, |(_, long)| long);
        Ok(Turn { rotation: rotary.at(start, time)?, width: self.width, gain: self.gain })
    }
}

impl Turn {
    /// Turns `[batch, heads, time, width]`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let turned = self.rotation.apply(&x.slice(-1, ..self.width)?)?;
        let turned = if self.gain == 1.0 { turned } else { turned.mul(self.gain)? };
        if x.size(-1)? == self.width { Ok(turned) } else { Tensor::concat(&[turned, x.slice(-1, self.width..)?], -1) }
    }
}
