//! Sentence embeddings, from the files of `sentence-transformers`.

use std::path::Path;

use serde::Deserialize;

use super::labels::padded_len;
use super::{Encoder, Outputs, Repo, Start, Tokenizer};
use crate::io::{self, Config};
use crate::nn::{Layer, Linear, Module, Weights};
use crate::{DType, Device, Error, Param, Result, Tensor, no_grad};

const MODULES_FILE: &str = "modules.json";
const LENGTH_FILE: &str = "sentence_bert_config.json";
const PROMPTS_FILE: &str = "config_sentence_transformers.json";
/// The most tokens that go through the model at once, unless one text has more.
const BATCH_TOKENS: usize = 4096;

/// An encoder with its pooling, normalisation and truncation. One that is not a sentence model gets mean pooling.
#[derive(Debug)]
pub struct Embedder {
    encoder: Encoder,
    tokenizer: Tokenizer,
    device: Device,
    /// Their results are concatenated.
    poolings: Vec<Pooling>,
    post_pooling: Vec<PostPooling>,
    /// `truncate_dim`: how many of a vector's elements are kept, at most.
    max_width: usize,
    vocab_size: usize,
    /// What comes before each text.
    prompt: String,
    length: usize,
}

#[derive(Clone, Copy, Debug)]
enum Pooling {
    Cls,
    Max,
    Mean,
    /// The sum, over the square root of the length.
    MeanSqrtLen,
}

/// What is done to a pooled vector.
#[derive(Debug)]
enum PostPooling {
    Normalise,
    Dense { layer: Linear, has_tanh: bool },
}

struct PoolingName {
    pooling: Pooling,
    /// As a value of `pooling_mode`.
    mode: &'static str,
    /// Older files have a flag instead: `pooling_mode_` and this.
    flag: &'static str,
}

/// In the order in which the flagged ones are concatenated.
const POOLINGS: [PoolingName; 4] = [
    PoolingName { pooling: Pooling::Cls, mode: "cls", flag: "cls_token" },
    PoolingName { pooling: Pooling::Max, mode: "max", flag: "max_tokens" },
    PoolingName { pooling: Pooling::Mean, mode: "mean", flag: "mean_tokens" },
    PoolingName { pooling: Pooling::MeanSqrtLen, mode: "mean_sqrt_len_tokens", flag: "mean_sqrt_len_tokens" },
];

/// An entry of `modules.json`: one step of a sentence model.
#[derive(Deserialize)]
struct ModuleEntry {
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
        if Encoder::reads_images(&config)? {
            return Err(config.error("this model reads images, and not texts"));
        }
        let context = Encoder::check(&config, Outputs::None)?;
        let modules_file = repo.deciding_file(MODULES_FILE)?;
        let mut optional = |name| repo.optional_file(name)?.map_or(Ok(Config::default()), Config::load);
        let settings = optional(LENGTH_FILE)?;
        let prompts = optional(PROMPTS_FILE)?;
        let prompt: String = match prompts.get::<String>("default_prompt_name")? {
            Some(name) => prompts.section("prompts")?.need(&name)?,
            None => String::new(),
        };
        let modules = modules_file.as_deref().map(read_modules).transpose()?.unwrap_or_default();
        let mut poolings = vec![Pooling::Mean];
        let mut post_pooling = Vec::new();
        for ModuleEntry { path, class } in modules {
            match class.rsplit('.').next().unwrap_or_default() {
                "Transformer" if path.is_empty() => {}
                "Pooling" if post_pooling.is_empty() => {
                    let config = Config::load(repo.file(&format!("{path}/config.json"))?)?;
                    poolings = read_poolings(&config, &prompt)?;
                }
                "Dense" => post_pooling.push(load_dense(repo, &path, device)?),
                "Normalize" => post_pooling.push(PostPooling::Normalise),
                other => {
                    let cause = format_args!("its step {other} at {path:?} is not supported");
                    return Err(Error::file(modules_file.unwrap_or_default(), cause));
                }
            }
        }
        let mut tokenizer = Tokenizer::load(repo.tokenizer()?)?;
        if settings.flag("do_lower_case")? {
            tokenizer = tokenizer.lowercasing();
        }
        let vocab_size = Encoder::vocab_size(&config)?;
        tokenizer.check_embedding(vocab_size, &[])?;
        Ok(Self {
            length: settings.optional_size("max_seq_length")?.unwrap_or(tokenizer.max_length()).min(context),
            vocab_size,
            max_width: prompts.optional_size("truncate_dim")?.unwrap_or(usize::MAX),
            encoder: Encoder::load(repo.weights()?, Outputs::None, device)?,
            device: device.clone(),
            tokenizer,
            poolings,
            post_pooling,
            prompt,
        })
    }

    /// The length of a vector.
    pub fn width(&self) -> usize {
        let mut width = self.poolings.len() * self.encoder.width();
        for step in &self.post_pooling {
            if let PostPooling::Dense { layer, .. } = step {
                width = layer.weight.shape()[0];
            }
        }
        width.min(self.max_width)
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
            let (tokens, is_truncated) = self.tokenizer.encode_truncated(&text, self.length)?;
            self.tokenizer.check_embedding(self.vocab_size, &tokens)?;
            truncated += usize::from(is_truncated);
            rows.push((place, tokens));
        }
        // Texts of similar length share a batch, to keep padding low.
        rows.sort_by_key(|(_, tokens)| std::cmp::Reverse(tokens.len()));
        let width = self.width();
        let mut rest = &rows[..];
        let mut values = vec![0.0; texts.len() * width];
        while let Some((_, longest)) = rest.first() {
            let time = padded_len(longest.len().max(1)).min(self.length);
            let (batch, remaining) = rest.split_at((BATCH_TOKENS / time).clamp(1, rest.len()));
            rest = remaining;
            let mut padded = Vec::new();
            for (_, tokens) in batch {
                padded.extend(tokens.iter().copied().chain(std::iter::repeat(-1)).take(time));
            }
            let vectors = no_grad(|| self.pooled(&Tensor::from_slice(&padded, [batch.len(), time], &self.device)?))?;
            for ((place, _), vector) in batch.iter().zip(vectors.to_vec::<f32>()?.chunks(width)) {
                if !vector.iter().all(|x| x.is_finite()) {
                    return Err(self.not_finite(*place));
                }
                values[place * width..][..width].copy_from_slice(vector);
            }
            report(texts.len() - rest.len())?;
        }
        Ok(Vectors { values: Tensor::from_slice(&values, [texts.len(), width], &Device::cpu())?, truncated })
    }

    /// The error for a text whose vector is not finite, with the weight that is to blame if one is.
    fn not_finite(&self, place: usize) -> Error {
        let mut weights = self.encoder.named_parameters();
        for step in &self.post_pooling {
            if let PostPooling::Dense { layer, .. } = step {
                weights.extend(
                    layer.named_parameters().into_iter().map(|(name, param)| (format!("linear.{name}"), param)),
                );
            }
        }
        let is_damaged =
            |param: &Param| param.value().to_vec::<f32>().is_ok_and(|values| !values.iter().all(|x| x.is_finite()));
        let cause = match weights.iter().find(|(_, param)| is_damaged(param)) {
            Some((name, _)) => format!("the model's weights are damaged, since {name} holds NaN or an infinity"),
            None => "the model's activations overflow".to_owned(),
        };
        Error::job(format_args!("the vector of text {} is not finite: {cause}", place + 1))
    }

    fn pooled(&self, tokens: &Tensor) -> Result<Tensor> {
        let features = self.encoder.features(tokens, None)?.cast(DType::F32)?;
        let is_token = tokens.ne(-1)?.unsqueeze(-1)?;
        let sum = is_token.where_cond(&features, 0)?.sum(1)?;
        let count = is_token.sum(1)?.maximum(1)?.cast(DType::F32)?;
        let pool = |pooling: &Pooling| match pooling {
            Pooling::Cls => features.select(1, 0),
            Pooling::Max => is_token.where_cond(&features, f64::NEG_INFINITY)?.max(1),
            Pooling::Mean => sum.div(&count),
            Pooling::MeanSqrtLen => sum.div(count.sqrt()),
        };
        let pooled = self.poolings.iter().map(pool).collect::<Result<Vec<_>>>()?;
        let mut x = Tensor::concat(&pooled, 1)?;
        for step in &self.post_pooling {
            x = match step {
                PostPooling::Normalise => x.normalize(1)?,
                PostPooling::Dense { layer, has_tanh: true } => layer.forward(&x)?.tanh()?,
                PostPooling::Dense { layer, has_tanh: false } => layer.forward(&x)?,
            };
        }
        x.slice(1, ..self.width())
    }
}

fn load_dense(repo: &mut Repo, folder: &str, device: &Device) -> Result<PostPooling> {
    const TANH: &str = "torch.nn.modules.activation.Tanh";
    const IDENTITY: &str = "torch.nn.modules.linear.Identity";
    let config = Config::load(repo.file(&format!("{folder}/config.json"))?)?;
    config.only("activation_function", &[TANH.into(), IDENTITY.into()])?;
    config.only("use_residual", &[false.into()])?;
    let start = Start::unloaded(DType::F32, device);
    let inputs = config.size("in_features")?;
    let outputs = config.size("out_features")?;
    let has_bias = config.get("bias")?.unwrap_or(true);
    let layer = start.linear(inputs, outputs, has_bias)?;
    let path = repo.file(&format!("{folder}/{}", Weights::FILE))?;
    Weights::open(path.with_file_name(""))?
        .renamed(|name| Some(name.trim_start_matches("linear.").into()))?
        .load_into(&layer)?;
    let has_tanh = config.get::<String>("activation_function")?.is_none_or(|name| name == TANH);
    Ok(PostPooling::Dense { layer, has_tanh })
}

fn read_modules(path: &Path) -> Result<Vec<ModuleEntry>> {
    serde_json::from_str(&io::read_text(path)?)
        .map_err(|error| Error::file(path, format_args!("this is damaged: {error}")))
}

fn read_poolings(config: &Config, prompt: &str) -> Result<Vec<Pooling>> {
    if !prompt.is_empty() {
        config.only("include_prompt", &[true.into()])?;
    }
    let true_keys = config.entries.iter().filter(|(_, value)| **value == true).map(|(key, _)| key);
    let flags = true_keys.filter_map(|key| key.strip_prefix("pooling_mode_"));
    let mut names: Vec<String> = flags.map(Into::into).collect();
    names.sort_by_key(|name| POOLINGS.iter().position(|known| known.flag == name));
    match config.entries.get("pooling_mode") {
        Some(serde_json::Value::String(name)) => names = vec![name.clone()],
        Some(_) => names = config.need("pooling_mode")?,
        None if names.is_empty() => return Err(config.error("it names no pooling mode")),
        None => {}
    }
    let mut poolings = Vec::new();
    for name in names {
        let Some(known) = POOLINGS.iter().find(|known| name == known.mode || name == known.flag) else {
            return Err(config.error(format_args!("pooling by {name} is not supported")));
        };
        poolings.push(known.pooling);
    }
    Ok(poolings)
}
