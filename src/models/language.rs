//! A language model of any supported architecture.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::blocks::{Blocks, RowLayout};
use super::decoder::{Architecture, Decoder, Outline, Start};
use super::expert_files::{is_a_stack, name_in_file};
use super::fused::Fused;
use super::lm_head::LmHead;
use super::multimodal::text_part;
use super::{GENERATION_FILE, LoadOptions, Sampling, built_in_decoder, generation_config};
use crate::io::{self, Config};
use crate::nn::{KvCache, Layer, Lora, MemoryPlan, Merged, Module, Visitor, Weights};
use crate::{DType, Device, Error, Result, Tensor};

const EOS_KEY: &str = "eos_token_id";

/// One of the families that are built in, as its `config.json` says, or a [`Decoder`] of your own.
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
    pub(super) name: String,
    pub(super) decoder: Arc<dyn Decoder>,
    pub(super) lm_head: LmHead,
    /// Whether `peft` knows its layers as those of `model.language_model`, as in a multimodal Gemma.
    pub(super) is_nested: bool,
    /// The tensors of its GGUF file that hold several of its layers.
    pub(super) fused: Vec<Fused>,
    /// Whether that file has each layer's gates and up projections of experts in one tensor.
    pub(super) has_fused_experts: bool,
    has_experts: bool,
    pub(super) activations: DType,
    pub(super) memory_plan: MemoryPlan,
    stop_tokens: Vec<i32>,
    /// `config.json` and `generation_config.json`, to be saved as they came.
    pub(super) config: Config,
    pub(super) generation: Option<Config>,
    /// A model with random weights has none.
    pub(super) source: Option<Source>,
}

/// The files that a model's weights were loaded from.
#[derive(Debug)]
pub(super) struct Source {
    /// Under the model's own names.
    pub weights: Weights,
    pub options: LoadOptions,
    pub is_gguf: bool,
    /// llama.cpp's number for the mix of formats.
    pub gguf_file_type: Option<u32>,
}

impl LanguageModel {
    /// A model with random weights of `dtype`, in training mode, from the text of a `config.json`.
    pub fn new(config: &str, dtype: DType, device: &Device) -> Result<Self> {
        Self::new_as(built_in_decoder, config, dtype, device)
    }

    /// [`new`](Self::new), for an architecture of your own.
    pub fn new_as(architecture: Architecture, config: &str, dtype: DType, device: &Device) -> Result<Self> {
        Self::build(architecture, Config::parse(config)?, Start::random(dtype, device))
    }

    pub(super) fn build(architecture: Architecture, config: Config, start: Start) -> Result<Self> {
        if !start.dtype.is_float() {
            return Err(Error::invalid("LanguageModel", format!("weights cannot be {}", start.dtype)));
        }
        let (config, is_nested) = text_part(config)?;
        let decoder: Arc<dyn Decoder> = architecture(&config, start).map_err(|error| config.blamed_for(error))?.into();
        let usual = decoder.outline().usual_end.filter(|_| !config.entries.contains_key(EOS_KEY));
        let stop_tokens = stop_tokens(&config)?.unwrap_or(Vec::from_iter(usual));
        Ok(Self {
            name: decoder.outline().name.into(),
            lm_head: LmHead::of(decoder.clone()),
            has_experts: decoder.parameters().iter().any(is_a_stack),
            has_fused_experts: false,
            decoder,
            is_nested,
            fused: Vec::new(),
            activations: start.dtype,
            memory_plan: MemoryPlan::default(),
            stop_tokens,
            generation: generation_config::from_model_config(&config),
            config,
            source: None,
        })
    }

    pub(super) fn set_generation(&mut self, generation: Config) -> Result<()> {
        if let Some(tokens) = stop_tokens(&generation)? {
            self.stop_tokens = tokens;
        }
        self.generation = Some(generation);
        Ok(())
    }

    /// Writes the model in `folder`, which is made if need be, for `transformers` or [`load`](Self::load).
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        if Lora::is_attached_to(self) {
            return Err(Error::file(
                folder,
                "the model has adapters; save them with save_adapters, or merge them first",
            ));
        }
        self.save_merged(folder)
    }

    /// [`save`](Self::save), with any LoRA adapters merged into the weights that are written. Quantised weights are
    /// dequantised a piece at a time, and the model does not change.
    pub fn save_merged(&self, folder: impl AsRef<Path>) -> Result<()> {
        // The weights are what may fail, and an older model's must not be left beside a new config.
        Merged::save(&self.weights_to_save()?, &folder, Weights::FILE)?;
        let suits_f16 = self.outline().embedding.weight.dtype() == DType::F16 && !self.decoder.outgrows_f16();
        self.save_config(folder.as_ref(), if suits_f16 { "float16" } else { "float32" })
    }

    /// [`save_merged`](Self::save_merged), in bf16.
    pub fn save_merged_in_bf16(&self, folder: impl AsRef<Path>) -> Result<()> {
        Merged::save_in_bf16(&self.weights_to_save()?, &folder, Weights::FILE)?;
        self.save_config(folder.as_ref(), "bfloat16")
    }

    fn weights_to_save(&self) -> Result<Vec<Merged>> {
        let mut weights = Merged::all(self)?;
        for weight in &mut weights {
            weight.name = name_in_file(&weight.name);
        }
        for (name, values) in self.decoder.constants() {
            weights.push(Merged::constant(name, values)?);
        }
        Ok(weights)
    }

    fn save_config(&self, folder: &Path, dtype: &str) -> Result<()> {
        let mut config = self.config.clone();
        config.set("architectures", vec![self.outline().class]);
        config.entries.shift_remove("quantization_config");
        // Where the config names no type, `transformers` takes that of the weights.
        if config.entries.contains_key("torch_dtype") {
            config.set("torch_dtype", dtype);
        }
        config.set("dtype", dtype);
        config.save(io::path_to_write(folder, Config::FILE)?)?;
        self.save_generation_settings(folder)
    }

    /// The names of the files that [`save`](Self::save) writes.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        [Weights::FILE, Config::FILE].into_iter().chain(self.generation.as_ref().map(|_| GENERATION_FILE))
    }

    /// Writes `generation_config.json` alone, as beside adapters, or removes it if the model has none.
    pub fn save_generation_settings(&self, folder: impl AsRef<Path>) -> Result<()> {
        let path = io::path_to_write(&folder, GENERATION_FILE)?;
        self.generation.as_ref().map_or_else(|| io::remove_file(&path), |generation| generation.save(&path))
    }

    /// Makes `token` a stop token, in the files that are saved too.
    pub fn add_stop_token(&mut self, token: i32) {
        if !self.stop_tokens.contains(&token) {
            self.stop_tokens.push(token);
            self.generation.get_or_insert_default().set(EOS_KEY, self.stop_tokens.clone());
        }
    }

    /// Takes the settings of another `generation_config.json` over its own, and stops at the tokens of both.
    pub(super) fn add_generation(&mut self, mut other: Config) -> Result<()> {
        for token in stop_tokens(&other)?.unwrap_or_default() {
            self.add_stop_token(token);
        }
        other.entries.shift_remove(EOS_KEY);
        self.generation.get_or_insert_default().entries.extend(other.entries);
        Ok(())
    }

    /// The name that a GGUF file of it gets: by default that of the file or folder that it was loaded from.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Changes its [`name`](Self::name).
    pub fn set_name(&mut self, name: impl Into<String>) {
        self.name = name.into();
    }

    /// Its `config.json`, or of a multimodal model the text part's.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The weights on disk that it was loaded from, under its own names.
    pub fn source_weights(&self) -> Option<&Weights> {
        self.source.as_ref().map(|source| &source.weights)
    }

    pub(super) fn bos_token(&self) -> Option<i32> {
        self.config.get("bos_token_id").ok().flatten()
    }

    /// Sets the float type of the activations and logits, and leaves the weights as they are.
    /// Training in f16 needs a [`LossScaler`](crate::optim::LossScaler).
    pub fn with_activations(mut self, dtype: DType) -> Result<Self> {
        self.set_activations(dtype).map(|()| self)
    }

    /// [`with_activations`](Self::with_activations), in place.
    pub fn set_activations(&mut self, dtype: DType) -> Result<()> {
        if !dtype.is_float() {
            return Err(Error::invalid("with_activations", format!("activations cannot be {dtype}")));
        }
        self.activations = dtype;
        Ok(())
    }

    /// The float type of the activations.
    pub fn activations(&self) -> DType {
        self.activations
    }

    /// The sampling that `generation_config.json` asks for, with `usual` for what it leaves open. It warns of each
    /// setting that is not followed.
    pub fn sampling(&self, usual: Sampling) -> Result<Sampling> {
        let Some(generation) = &self.generation else { return Ok(usual) };
        generation_config::warn_of_unfollowed(generation);
        usual.following(generation)
    }

    /// The model's sizes, and its first and last layers.
    pub fn outline(&self) -> Outline<'_> {
        self.lm_head.outline()
    }

    /// Whether it is a mixture of experts.
    pub fn has_experts(&self) -> bool {
        self.has_experts
    }

    /// The device that holds the model.
    pub fn device(&self) -> &Device {
        self.outline().embedding.weight.device()
    }

    /// The most tokens that the model can read.
    pub fn context_length(&self) -> usize {
        self.outline().context
    }

    /// The number of tokens that its embedding has.
    pub fn vocab_size(&self) -> usize {
        self.outline().embedding.weight.shape()[0]
    }

    /// The tokens that end a text: those of `generation_config.json`, or else of `config.json`.
    pub fn stop_tokens(&self) -> &[i32] {
        &self.stop_tokens
    }

    /// Reads `tokens`, `[batch, time]`, after those that `cache` has seen, and gives the logits of the token to
    /// follow, `[batch, vocabulary]`. It records no gradient. If memory runs out, fewer tokens can follow.
    pub fn next_logits(&self, tokens: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        cache.extend(self.check_tokens(tokens, cache.len())?, |cache| self.last_logits(tokens, cache))
    }

    pub(super) fn last_logits(&self, tokens: &Tensor, cache: &mut KvCache) -> Result<Tensor> {
        self.logits(&self.decoder.features(tokens, self.blocks(Some(cache), None))?.select(1, -1)?)
    }

    /// What the LM head reads for `tokens`, `[batch, time]`: the last block's output after its norm,
    /// `[batch, time, width]`. A reward model or a value head goes on top of it.
    pub fn hidden_states(&self, tokens: &Tensor) -> Result<Tensor> {
        self.check_tokens(tokens, 0)?;
        self.decoder.features(tokens, self.blocks(None, None))
    }

    /// The LM head on some [hidden states](Self::hidden_states), from `[…, width]` to `[…, vocabulary]`.
    pub fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        self.lm_head.logits(hidden_states)
    }

    pub(super) fn blocks<'a>(&'a self, cache: Option<&'a mut KvCache>, row: Option<&'a RowLayout>) -> Blocks<'a> {
        let remaining = self.outline().layers;
        Blocks { dtype: self.activations, plan: &self.memory_plan, cache, row, remaining, shared: None }
    }

    /// The number of tokens in each row, if they fit after `seen` others.
    pub(super) fn check_tokens(&self, tokens: &Tensor, seen: usize) -> Result<usize> {
        let Outline { name, context, .. } = self.outline();
        let message = match *tokens.shape() {
            [_, time] if seen + time > context => {
                format!("{} tokens are past the context length, {context}", seen + time)
            }
            [_, time] if time > 0 => return Ok(time),
            _ => format!("the tokens must be [batch, time], with one or more in a row, not {tokens:?}"),
        };
        Err(Error::invalid(name, message))
    }
}

/// One token or a list.
fn stop_tokens(config: &Config) -> Result<Option<Vec<i32>>> {
    match config.entries.get(EOS_KEY) {
        Some(Value::Array(_)) => config.get(EOS_KEY),
        _ => Ok(config.get(EOS_KEY)?.map(|token| vec![token])),
    }
}

impl Module for LanguageModel {
    fn visit(&self, visitor: &mut Visitor) {
        self.decoder.visit(visitor);
        visitor.child("lm_head", &self.lm_head);
    }
}

impl Layer for LanguageModel {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.logits(&self.hidden_states(tokens)?)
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
