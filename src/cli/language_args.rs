//! The flags that choose a language model and its sampling, shared by the subcommands that run one.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::cli::downloads;
use crate::cli::values::{at_least_one, format_among};
use crate::models::{LanguageModel, LoadOptions, Sampling, Storage, Tokenizer};
use crate::train::{Finetune, Inference, Work};
use crate::{DType, Device, Format};

#[derive(clap::Args)]
pub struct ModelArgs {
    /// A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct or OWNER/NAME:Q4_K_M, a GGUF file, or a folder such as the --out of `finetune`
    #[arg(long, value_name = "NAME[@REVISION]|FILE|DIR")]
    model: String,
    /// LoRA adapters to apply, such as the --out of `finetune --lora`
    #[arg(long, value_name = "NAME|DIR")]
    adapter: Option<String>,
    /// The type that the weights compute in, and that of the activations
    #[arg(long, default_value = "f32", value_parser = format_among(&["f32", "f16"]), ignore_case = true)]
    dtype: Format,
    /// Round the weights to fewer bits as they are loaded
    #[arg(long, value_parser = format_among(&["q8_0", "q4_k"]), ignore_case = true)]
    quantize: Option<Format>,
}

impl ModelArgs {
    pub fn load(&self, device: &Device, work: Work) -> Result<(LanguageModel, Tokenizer)> {
        ensure!(
            self.model != Finetune::TINY || Path::new(Finetune::TINY).is_dir(),
            "the tiny model has no weights until it is trained; run `tilegrad finetune --model tiny`, and give its --out here"
        );
        let path = downloads::open(&self.model)?.language_model()?;
        let dtype = if self.dtype == Format::F16 { DType::F16 } else { DType::F32 };
        let storage = self.quantize.map_or(Storage::Compact, Storage::Rounded);
        let adapter = self.adapter.as_ref().map(|name| downloads::open(name)?.adapters()).transpose()?;
        let options = LoadOptions { dtype, storage, ..LoadOptions::default() };
        Ok(Inference { model: path, name: Some(self.model.clone()), adapter, options, work }.load(device)?)
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling, by default as the model's generation_config.json says")]
pub struct SamplingArgs {
    /// Higher is more adventurous; 0 always takes the likeliest token, with no penalty unless one is given [else: 0.8]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draw among this many of the likeliest tokens [else: 40]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    top_k: Option<usize>,
    /// And of those, among the fewest that hold this share of the probability [else: 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// Above 1, make the tokens that the text already has less likely [else: 1]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f64>,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

impl SamplingArgs {
    pub fn of(&self, model: &LanguageModel) -> Result<Sampling> {
        let mut sampling = match self.temperature {
            Some(0.0) => Sampling::greedy(),
            _ => model.sampling(Sampling::temperature(0.8).top_k(40))?,
        };
        sampling = self.temperature.into_iter().fold(sampling, Sampling::at_temperature);
        sampling = self.top_k.into_iter().fold(sampling, Sampling::top_k);
        sampling = self.top_p.into_iter().fold(sampling, Sampling::top_p);
        Ok(self.repetition_penalty.into_iter().fold(sampling, Sampling::repetition_penalty))
    }
}
