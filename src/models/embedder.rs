//! Vectors for texts, from the files of `sentence-transformers`.

use std::path::Path;

use serde::Deserialize;

use super::labels::padded_len;
use super::{Encoder, Outputs, Repo, Start, Tokenizer};
use crate::io::{self, Config};
use crate::nn::{Layer, Linear, Weights};
use crate::{DType, Device, Error, Result, Tensor, no_grad};

const MODULES_FILE: &str = "modules.json";
const LENGTH_FILE: &str = "sentence_bert_config.json";
const PROMPTS_FILE: &str = "config_sentence_transformers.json";
/// The most tokens that go through the model at once, unless one text has more.
const BATCH_TOKENS: usize = 4096;

/// An encoder with its own way to pool, normalise and cut. One that is no sentence model gives the mean of its features.
#[derive(Debug)]
pub struct Embedder {
    encoder: Encoder,
    tokenizer: Tokenizer,
    device: Device,
    /// Their results are joined.
    poolings: Vec<Pooling>,
    finishes: Vec<Finish>,
    /// The most of a vector's elements that are kept.
    most_width: usize,
    lowers_case: bool,
    /// What comes before each text.
    prompt: String,
    length: usize,
}

#[derive(Clone, Copy, Debug)]
enum Pooling {
    First,
    Largest,
    Mean,
    /// The sum, over the root of the length.
    RootMean,
}

/// What is done to a pooled vector.
#[derive(Debug)]
enum Finish {
    Normalise,
    Dense { layer: Linear, has_tanh: bool },
}

/// Each one's name, and its flag in older files, in the order that they are joined.
const POOLINGS: [(Pooling, &str, &str); 4] = [
    (Pooling::First, "cls", "cls_token"),
    (Pooling::Largest, "max", "max_tokens"),
    (Pooling::Mean, "mean", "mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
];

/// A step of a sentence model.
#[derive(Deserialize)]
struct Step {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

/// The vectors of some texts.
#[derive(Debug)]
#[non_exhaustive]
pub struct Vectors {
    /// f32 `[texts, width]`, on the CPU.
    pub values: Tensor,
    /// How many of the texts were longer than the model reads, and were truncated.
    pub truncated: usize,
}

impl Embedder {
    /// Fetches and loads a model. One that is not supported is refused before its weights are fetched.
    pub fn load(repo: &mut Repo, device: &Device) -> Result<Self> {
        let config = Config::load(repo.file(Config::FILE)?)?;
        if Encoder::reads_pictures(&config)? {
            return Err(config.error("this model reads pictures, and not texts"));
        }
        let context = Encoder::check(&config, Outputs::None)?;
        let listed = repo.deciding_file(MODULES_FILE)?;
        let mut optional = |name| repo.optional_file(name)?.map_or(Ok(Config::default()), Config::load);
        let settings = optional(LENGTH_FILE)?;
        let prompts = optional(PROMPTS_FILE)?;
        let prompt = prompts.get::<String>("default_prompt_name")?.map(|name| prompts.section("prompts")?.need(&name));
        let prompt: String = prompt.transpose()?.unwrap_or_default();
        let mut poolings = vec![Pooling::Mean];
        let mut finishes = Vec::new();
        for Step { path, class } in listed.as_deref().map(steps).transpose()?.unwrap_or_default() {
            match class.rsplit('.').next().unwrap_or_default() {
                "Transformer" if path.is_empty() => {}
                "Pooling" if finishes.is_empty() => {
                    poolings = poolings_of(&Config::load(repo.file(&format!("{path}/config.json"))?)?, &prompt)?;
                }
                "Dense" => finishes.push(dense(repo, &path, device)?),
                "Normalize" => finishes.push(Finish::Normalise),
                other => {
                    let cause = format_args!("its step {other} at {path:?} is not supported");
                    return Err(Error::file(listed.unwrap_or_default(), cause));
                }
            }
        }
        let tokenizer = Tokenizer::load(repo.tokenizer()?)?;
        Ok(Self {
            length: settings.optional_size("max_seq_length")?.unwrap_or(tokenizer.max_length()).min(context),
            lowers_case: settings.flag("do_lower_case")?,
            most_width: prompts.optional_size("truncate_dim")?.unwrap_or(usize::MAX),
            encoder: Encoder::load(repo.weights()?, Outputs::None, device)?,
            device: device.clone(),
            tokenizer,
            poolings,
            finishes,
            prompt,
        })
    }

    /// The length of a vector.
    pub fn width(&self) -> usize {
        let after = |width, finish: &Finish| match finish {
            Finish::Normalise => width,
            Finish::Dense { layer, .. } => layer.weight.shape()[0],
        };
        self.finishes.iter().fold(self.poolings.len() * self.encoder.width(), after).min(self.most_width)
    }

    /// The most tokens of a text that are read.
    pub fn length(&self) -> usize {
        self.length
    }

    /// A vector for each text, in order. `report` is told how many are done, and an error from it ends the work.
    pub fn embed(&self, texts: &[impl AsRef<str>], mut report: impl FnMut(usize) -> Result<()>) -> Result<Vectors> {
        let mut rows = Vec::new();
        let mut truncated = 0;
        for (place, text) in texts.iter().enumerate() {
            let text = format!("{}{}", self.prompt, text.as_ref());
            let text = if self.lowers_case { text.to_lowercase() } else { text };
            let (tokens, is_cut) = self.tokenizer.encode_within(&text, self.length)?;
            truncated += usize::from(is_cut);
            rows.push((place, tokens));
        }
        // Texts of like length go together, so that little is padding.
        rows.sort_by_key(|(_, tokens)| std::cmp::Reverse(tokens.len()));
        let width = self.width();
        let mut rest = &rows[..];
        let mut values = vec![0.0; texts.len() * width];
        while let Some((_, longest)) = rest.first() {
            let time = padded_len(longest.len().max(1)).min(self.length);
            let batch;
            (batch, rest) = rest.split_at((BATCH_TOKENS / time).clamp(1, rest.len()));
            let padded =
                batch.iter().flat_map(|(_, tokens)| tokens.iter().copied().chain(std::iter::repeat(-1)).take(time));
            let vectors = no_grad(|| {
                self.pooled(&Tensor::from_slice(&Vec::from_iter(padded), [batch.len(), time], &self.device)?)
            })?;
            for ((place, _), vector) in batch.iter().zip(vectors.to_vec::<f32>()?.chunks(width)) {
                values[place * width..][..width].copy_from_slice(vector);
            }
            report(texts.len() - rest.len())?;
        }
        Ok(Vectors { values: Tensor::from_slice(&values, [texts.len(), width], &Device::cpu())?, truncated })
    }

    fn pooled(&self, tokens: &Tensor) -> Result<Tensor> {
        let features = self.encoder.features(tokens, None)?.cast(DType::F32)?;
        let is_there = tokens.ne(-1)?.unsqueeze(-1)?;
        let sum = is_there.where_cond(&features, 0)?.sum(1)?;
        let count = is_there.sum(1)?.maximum(1)?.cast(DType::F32)?;
        let pool = |pooling: &Pooling| match pooling {
            Pooling::First => features.select(1, 0),
            Pooling::Largest => is_there.where_cond(&features, f64::NEG_INFINITY)?.max(1),
            Pooling::Mean => sum.div(&count),
            Pooling::RootMean => sum.div(count.sqrt()),
        };
        let joined = Tensor::concat(&self.poolings.iter().map(pool).collect::<Result<Vec<_>>>()?, 1)?;
        let finish = |x: Tensor, finish: &Finish| match finish {
            Finish::Normalise => x.normalize(1),
            Finish::Dense { layer, has_tanh: true } => layer.forward(&x)?.tanh(),
            Finish::Dense { layer, .. } => layer.forward(&x),
        };
        self.finishes.iter().try_fold(joined, finish)?.slice(1, ..self.width())
    }
}

fn dense(repo: &mut Repo, folder: &str, device: &Device) -> Result<Finish> {
    const ACTIVATIONS: [&str; 2] = ["torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"];
    let config = Config::load(repo.file(&format!("{folder}/config.json"))?)?;
    config.only("activation_function", &ACTIVATIONS.map(Into::into))?;
    config.only("use_residual", &[false.into()])?;
    let start = Start::unloaded(DType::F32, device);
    let layer =
        start.linear(config.size("in_features")?, config.size("out_features")?, config.get("bias")?.unwrap_or(true))?;
    let path = repo.file(&format!("{folder}/{}", Weights::FILE))?;
    Weights::open(path.with_file_name(""))?
        .renamed(|name| Some(name.trim_start_matches("linear.").into()))?
        .load_into(&layer)?;
    let has_tanh = config.get::<String>("activation_function")?.is_none_or(|name| name == ACTIVATIONS[0]);
    Ok(Finish::Dense { layer, has_tanh })
}

fn steps(path: &Path) -> Result<Vec<Step>> {
    serde_json::from_str(&io::read_text(path)?)
        .map_err(|error| Error::file(path, format_args!("this is damaged: {error}")))
}

fn poolings_of(config: &Config, prompt: &str) -> Result<Vec<Pooling>> {
    if !prompt.is_empty() {
        config.only("include_prompt", &[true.into()])?;
    }
    let flags = config
        .entries
        .iter()
        .filter(|(_, value)| **value == true)
        .filter_map(|(key, _)| key.strip_prefix("pooling_mode_"));
    let mut names: Vec<String> = flags.map(Into::into).collect();
    names.sort_by_key(|name| POOLINGS.iter().position(|(.., flag)| flag == name));
    match config.entries.get("pooling_mode") {
        Some(serde_json::Value::String(name)) => names = vec![name.clone()],
        Some(_) => names = config.need("pooling_mode")?,
        None if names.is_empty() => return Err(config.error("it names no way to pool")),
        None => {}
    }
    let find = |given: &String| {
        POOLINGS.iter().find(|(_, name, flag)| given == name || given == flag).map(|(pooling, ..)| *pooling)
    };
    names
        .iter()
        .map(|name| find(name).ok_or_else(|| config.error(format_args!("pooling by {name} is not supported"))))
        .collect()
}
