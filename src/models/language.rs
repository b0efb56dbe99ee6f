//! A language model of any supported architecture.

use std::fmt;
use std::path::Path;

use serde_json::Value;

use super::decoder::{Decoder, Outline, Start, Style};
use super::llama::{self, Llama};
use super::{CONFIG_FILE, GENERATION_FILE, Generation, Gpt2, Gpt2Config, Json, Sampling, Weights};
use super::{config, read_json, remove_file, write_text};
use crate::nn::{KvCache, Layer, Module, Visitor};
use crate::{DType, Device, Error, Result, Tensor};

/// GPT-2 or one of the Llama family, as its `config.json` says: Llama 2 and 3, SmolLM2, Mistral, Qwen2 or Qwen3.
/// As a [`Layer`] it maps i32 tokens `[batch, time]` to logits `[batch, time, vocabulary]`.
///
/// ```
/// use tilegrad::models::{LanguageModel, Sampling};
/// use tilegrad::{DType, Device, Result};
///
/// let config = r#"{"model_type": "llama", "vocab_size": 256, "hidden_size": 32, "intermediate_size": 64,
///     "num_hidden_layers": 2, "num_attention_heads": 4, "eos_token_id": null}"#;
/// let model = LanguageModel::new(config, DType::F32, &Device::cpu())?;
/// let tokens: Vec<i32> = model.generate(&[104, 105], 5, Sampling::greedy())?.collect::<Result<_>>()?;
/// assert_eq!(tokens.len(), 5);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct LanguageModel {
    decoder: Box<dyn Decoder>,
    style: Style,
    stop_tokens: Vec<i32>,
    /// `generation_config.json`, to be saved as it came.
    generation: Option<Json>,
}

pub enum Config {
    Gpt2(Gpt2Config),
    Llama(llama::Config),
}

impl Config {
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG_FILE);
        Self::parse(read_json(&path)?).map_err(|message| Error::file(&path, message))
    }

    fn parse(entries: Json) -> Result<Self, String> {
        match config::architecture(&entries, &["gpt2", "llama", "mistral", "qwen2", "qwen3"])? {
            "gpt2" => Gpt2Config::parse(entries).map(Self::Gpt2),
            family => llama::Config::parse(family, entries).map(Self::Llama),
        }
    }

    fn layers(&self) -> usize {
        match self {
            Self::Gpt2(config) => config.n_layer,
            Self::Llama(config) => config.layers,
        }
    }

    fn build(self, start: Start) -> Result<LanguageModel> {
        let dtype = start.dtype;
        if !dtype.is_float() {
            return Err(Error::invalid("LanguageModel", format!("weights cannot be {dtype}")));
        }
        let (stop_tokens, decoder): (_, Box<dyn Decoder>) = match self {
            Self::Gpt2(config) => (config.stop_tokens(), Box::new(Gpt2::build(&config, start)?)),
            Self::Llama(config) => (config.stop_tokens.clone(), Box::new(Llama::build(config, start)?)),
        };
        Ok(LanguageModel { decoder, style: Style { dtype, recompute: false }, stop_tokens, generation: None })
    }
}

impl LanguageModel {
    /// A model with random weights of `dtype`, in training mode, from the text of a `config.json`.
    pub fn new(config: &str, dtype: DType, device: &Device) -> Result<Self> {
        let config = serde_json::from_str(config).map_err(|error| error.to_string()).and_then(Config::parse);
        let config = config.map_err(|message| Error::invalid("LanguageModel::new", message))?;
        config.build(Start { random: true, dtype, device })
    }

    /// Reads a folder that `transformers` or [`save`](Self::save) wrote, in evaluation mode.
    ///
    /// The weights and the activations are `dtype`, but for the norms' few weights, which are f32. Weights in f16 are
    /// for generating and for [`Lora`](crate::nn::Lora); to train them all, load f32.
    pub fn load(folder: impl AsRef<Path>, dtype: DType, device: &Device) -> Result<Self> {
        let (config, weights) = (Config::load(folder.as_ref())?, Weights::open(&folder)?);
        weights.check_layers(config.layers())?;
        let mut model = config.build(Start { random: false, dtype, device })?;
        let path = folder.as_ref().join(GENERATION_FILE);
        if path.exists() {
            let entries = read_json(&path)?;
            let stop_tokens = config::stop_tokens(&entries).map_err(|message| Error::file(&path, message))?;
            (model.stop_tokens, model.generation) = (stop_tokens.unwrap_or(model.stop_tokens), Some(entries));
        }
        model.decoder.load_weights(weights)?;
        Ok(model)
    }

    /// Writes the model in `folder`, which is made if need be, for `transformers` or [`load`](Self::load).
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let folder = folder.as_ref();
        self.decoder.save_files(folder)?;
        match self.generation.clone().map(Value::Object) {
            Some(entries) => write_text(folder, GENERATION_FILE, &format!("{entries:#}")),
            None => remove_file(&folder.join(GENERATION_FILE)),
        }
    }

    /// Sets the float type of the activations and logits, and leaves the weights as they are.
    /// Training in f16 needs a [`LossScaler`](crate::optim::LossScaler).
    pub fn with_activations(self, dtype: DType) -> Result<Self> {
        self.decoder.check_activations(dtype)?;
        Ok(Self { style: Style { dtype, ..self.style }, ..self })
    }

    /// Whether each block's activations are worked out again in the backward pass, to save their memory.
    #[must_use]
    pub fn recomputing(self, recompute: bool) -> Self {
        Self { style: Style { recompute, ..self.style }, ..self }
    }

    /// The most tokens that the model can read.
    pub fn context_length(&self) -> usize {
        self.decoder.outline().context
    }

    /// Reads `tokens`, `[batch, time]`, after those that `cache` has seen, and gives the logits of the token to
    /// follow, `[batch, vocabulary]`. It records no gradient. If memory runs out, fewer tokens can follow.
    pub fn next_logits(&self, tokens: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.decoder.next_logits(tokens, self.style, cache)
    }

    /// Goes on from `prompt` for `count` tokens, or until a stop token of `generation_config.json` or else of
    /// `config.json`, which is then the last one given. When the context fills, its older half is forgotten.
    pub fn generate(&self, prompt: &[i32], count: usize, sampling: Sampling) -> Result<Generation<'_>> {
        Generation::new(&*self.decoder, self.style, self.stop_tokens.clone(), prompt, count, sampling)
    }
}

impl From<Gpt2> for LanguageModel {
    fn from(model: Gpt2) -> Self {
        let (style, stop_tokens) = (model.style(), model.config().stop_tokens());
        Self { decoder: Box::new(model), style, stop_tokens, generation: None }
    }
}

impl Module for LanguageModel {
    fn visit(&self, visitor: &mut Visitor) {
        self.decoder.visit(visitor);
    }
}

impl Layer for LanguageModel {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.decoder.all_logits(tokens, self.style)
    }
}

/// The family and its sizes.
impl fmt::Display for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outline { name, layers, heads, embedding, .. } = self.decoder.outline();
        let table = embedding.weight.shape();
        write!(f, "{name} of {layers} layers, width {}, {heads} heads and {} tokens", table[1], table[0])
    }
}
