//! Loading a language model to run it, within the memory that its device has free.

use std::path::PathBuf;

use super::Evaluation;
use crate::models::{LanguageModel, LoadOptions, Thrift, Tokenizer};
use crate::nn::{KvCache, Lora, Module};
use crate::{Device, Result, Tensor};

/// The most tokens that are planned for. A longer text is not worth streaming every layer for before it is there.
const MOST_TOKENS: usize = 1 << 13;
/// For what a chat template adds to a prompt.
const TEMPLATE_TOKENS: usize = 128;

/// What a model is loaded with room for.
#[derive(Clone, Debug)]
pub enum Work {
    /// Reading a text, and writing so many tokens more.
    Generate(String, usize),
    /// An [`Evaluation`] with this `context`.
    Evaluate(Option<usize>),
}

impl Work {
    /// A conversation of a usual length.
    pub const CHAT: Self = Self::Generate(String::new(), 2048 - TEMPLATE_TOKENS);
}

/// Loads a language model and its adapters for generating or evaluating. If the device cannot hold it, as few layers as
/// need be are [streamed](LanguageModel::stream_layers) from the host.
#[derive(Clone, Debug)]
pub struct Inference {
    /// A model's folder or GGUF file, as from [`Repo::language_model`](crate::models::Repo::language_model).
    pub model: PathBuf,
    /// The model as the user named it, for a warning if the adapters name another.
    pub name: Option<String>,
    /// The folder of adapters to apply.
    pub adapter: Option<PathBuf>,
    /// How it is loaded, with the least number of streamed layers.
    pub options: LoadOptions,
    /// What it is for.
    pub work: Work,
}

impl Inference {
    /// Loads it, and its tokenizer.
    pub fn load(&self, device: &Device) -> Result<(LanguageModel, Tokenizer)> {
        // A fault of the model says more than one of its tokenizer, so that waits.
        let tokenizer = Tokenizer::load(&self.model);
        let tokens = match &self.work {
            Work::Generate(text, count) => {
                let prompt = tokenizer.iter().flat_map(|tokenizer| tokenizer.encode(text)).flatten().count();
                count.saturating_add(prompt + TEMPLATE_TOKENS)
            }
            Work::Evaluate(context) => context.unwrap_or(0).max(Evaluation::BATCH_TOKENS),
        };
        let streamed_layers = match device.adapter().and(device.free_bytes()) {
            Some(free) => self.layers_to_stream(&device.dry_run_twin()?, tokens.min(MOST_TOKENS), free)?,
            None => self.options.streamed_layers,
        };
        let (model, lora) = self.streaming(streamed_layers, device)?;
        if streamed_layers > self.options.streamed_layers {
            let layers = model.outline().layers;
            let streamed = streamed_layers.min(layers);
            log::warn!(
                "the model does not fit the device, so {streamed} of {layers} layers are streamed from the host"
            );
        }
        if let Some(lora) = lora {
            self.name.iter().for_each(|name| lora.warn_of_other_base(name));
            // Merging is quicker, but would expand weights that are stored in fewer bits.
            if lora.check_can_merge().is_ok() && model.parameters().iter().all(|param| param.format().is_none()) {
                lora.merge()?;
            }
        }
        Ok((model, tokenizer?))
    }

    fn streaming(&self, streamed_layers: usize, device: &Device) -> Result<(LanguageModel, Option<Lora>)> {
        let mut model = LanguageModel::load_with(&self.model, LoadOptions { streamed_layers, ..self.options }, device)?;
        let staged = streamed_layers > 0 || matches!(self.work, Work::Evaluate(_));
        let logit_bytes = Thrift::default().logit_bytes / if streamed_layers > 0 { 4 } else { 1 };
        model.set_thrift(Thrift { staged, logit_bytes, ..Thrift::default() });
        let lora = self.adapter.as_ref().map(|folder| model.load_adapters(folder)).transpose()?;
        Ok((model, lora))
    }

    /// Found by trials on `dry`, a device that computes nothing.
    fn layers_to_stream(&self, dry: &Device, tokens: usize, free: u64) -> Result<usize> {
        let least = self.options.streamed_layers;
        let (layers, weights) = {
            let (model, _) = self.streaming(least, dry)?;
            (model.outline().layers, dry.counters().live_bytes)
        };
        let fits = |count: usize| self.peak_bytes(count, tokens, dry).is_ok_and(|bytes| bytes <= free);
        // Streaming so little would free too little to matter.
        if weights <= free / 4 || fits(least) {
            return Ok(least);
        }
        Ok(least + 1 + Vec::from_iter(least + 1..=layers).partition_point(|&count| !fits(count)))
    }

    fn peak_bytes(&self, streamed_layers: usize, tokens: usize, dry: &Device) -> Result<u64> {
        dry.reset_peak_bytes();
        let (model, _) = self.streaming(streamed_layers, dry)?;
        let time = tokens.min(model.context_length());
        let blank = |rows: usize| Tensor::from_slice(&vec![0; rows * time], [rows, time], dry);
        match self.work {
            Work::Generate(..) => drop(model.next_logits(&blank(1)?, &mut KvCache::new(time))?),
            // Short examples go through together.
            Work::Evaluate(_) => drop(model.score(&blank(tokens / time)?, &vec![0; tokens / time * time])?),
        }
        Ok(dry.counters().peak_bytes)
    }
}
