//! `tilegrad finetune`.

mod adapters;
mod corpus;
mod records;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tilegrad::models::{Gpt2, Gpt2Config, LanguageModel, Tokenizer};
use tilegrad::nn::{Layer, Lora, Module};
use tilegrad::{DType, Device, Tensor};

use crate::pretrained::{self, TINY};
use crate::training::{self, Decay, Identity, Method, Settings, Setup, Split, Task, TrainingArgs, at_least_one};
use adapters::LoraArgs;
use corpus::{Corpus, Source};

/// More would make each evaluation slower, and hardly more exact.
const MOST_HELD_OUT: usize = 256;

/// Train a language model, or LoRA adapters for one, on a text or on examples in JSON Lines
///
/// A text is cut into examples of --context tokens. A line of JSON has `text`, `prompt` and `completion`, or
/// `messages`, and the loss is on its answers only. The last examples are held out. The defaults are AdamW, clipping at
/// 1, batches of 4 and a cosine schedule after a warm-up: 1 epoch at 1e-4, or at 5e-4 for adapters, and 300 steps at
/// 3e-3 for tiny. --out gets what `generate` loads, and so does Hugging Face's transformers or peft.
#[derive(clap::Args)]
#[command(mut_arg("out", |out| out.required(true)))]
pub struct Args {
    /// A Hugging Face name such as HuggingFaceTB/SmolLM2-135M-Instruct, a folder, or `tiny` for a new byte-level model
    #[arg(long, value_name = "NAME[@REVISION]|DIR|tiny")]
    model: String,
    /// A text or JSON Lines, in UTF-8 or UTF-16
    #[arg(long, value_name = "FILE.txt|FILE.jsonl")]
    data: PathBuf,
    /// Tokens in an example [default: 128 of a text, up to 1024 of a line of JSON, and no more than the model reads]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    context: Option<usize>,
    /// Examples to hold out for validation [default: a tenth, up to 256]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    validation: Option<usize>,
    /// Work each block's activations out again in the backward pass: less memory, and more time
    #[arg(long)]
    recompute: bool,
    #[command(flatten)]
    lora: LoraArgs,
    #[command(flatten)]
    training: TrainingArgs,
}

struct NextToken<'a> {
    args: &'a Args,
    model: LanguageModel,
    lora: Option<Lora>,
    source: Option<PathBuf>,
    tokenizer: Tokenizer,
    corpus: Corpus,
    /// The held-out examples follow the training ones.
    train: usize,
    identity: Identity,
    device: Device,
}

pub fn run(args: &Args) -> Result<()> {
    let shared =
        Settings { optimizer: Method::AdamW, schedule: Decay::Cosine, clip: 1.0, batch: 4, ..Settings::default() };
    let defaults = match &*args.model {
        TINY => Settings { epochs: None, steps: Some(300), lr: 3e-3, warmup: 20, ..shared },
        _ => Settings { epochs: Some(1), lr: if args.lora.is_wanted() { 5e-4 } else { 1e-4 }, warmup: 5, ..shared },
    };
    training::run(&args.training, defaults, |setup| NextToken::new(args, &setup))
}

impl<'a> NextToken<'a> {
    fn new(args: &'a Args, setup: &Setup) -> Result<Self> {
        let (data, lora_args) = (Source::read(&args.data)?, args.lora.or_resumed(setup.resumed)?);
        let folder = (args.model != TINY).then(|| pretrained::language_model(&args.model)).transpose()?;
        lora_args.check(folder.as_deref(), args.training.out.as_deref())?;
        let resumed = |key: &str| setup.resumed?.get(key)?.parse().ok();
        let context = args.context.or_else(|| resumed("context"));
        let (model, tokenizer) = match &folder {
            Some(folder) => {
                // Frozen weights need no copy in f32.
                let dtype = if lora_args.is_wanted() { setup.dtype } else { DType::F32 };
                (LanguageModel::load(folder, dtype, setup.device)?, Tokenizer::load(folder)?)
            }
            None => {
                let mut config = Gpt2Config::tiny();
                config.n_positions = context.unwrap_or(data.default_context());
                (Gpt2::new(&config, setup.device)?.into(), Tokenizer::bytes()?)
            }
        };
        let (model, longest) = (model.recomputing(args.recompute), data.default_context());
        let (most, model) = (model.context_length(), model.with_activations(setup.dtype)?);
        let context = context.unwrap_or(longest.min(most));
        ensure!(context <= most, "--context {context} is past the model's context length, {most}");

        let corpus = Corpus::new(data, &tokenizer, context, &args.data)?;
        let held_out = args.validation.or_else(|| resumed("validation"));
        let held_out = held_out.unwrap_or((corpus.len() / 10).clamp(1, MOST_HELD_OUT));
        ensure!(corpus.len() > held_out, "{} is too short: {}", args.data.display(), corpus.shortfall(held_out));
        let entries = [
            ("model", model.to_string()),
            ("data", corpus.to_string()),
            ("context", context.to_string()),
            ("validation", held_out.to_string()),
        ];
        let mut identity = entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect();
        let lora = lora_args.attach(&model, &mut identity)?;
        model.set_training(true);
        let (train, device) = (corpus.len() - held_out, setup.device.clone());
        Ok(Self { args, model, lora, source: folder, tokenizer, corpus, train, identity, device })
    }

    fn first(&self, split: Split) -> usize {
        if split == Split::Train { 0 } else { self.train }
    }
}

impl Task for NextToken<'_> {
    const HELD_OUT: &'static str = "validation";

    fn model(&self) -> &dyn Module {
        &self.model
    }

    fn saved(&self) -> &dyn Module {
        self.lora.as_ref().map_or(self.model(), |lora| lora)
    }

    fn source(&self) -> Option<&Path> {
        self.source.as_deref()
    }

    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn examples(&self, split: Split) -> usize {
        if split == Split::Train { self.train } else { self.corpus.len() - self.train }
    }

    fn weight(&self, split: Split, index: usize) -> usize {
        self.corpus.weight(self.first(split) + index)
    }

    fn batch(&self, split: Split, indices: &[usize]) -> Result<(Tensor, Tensor)> {
        let places: Vec<usize> = indices.iter().map(|index| self.first(split) + index).collect();
        Ok(self.corpus.batch(&places, &self.device)?)
    }

    /// The model was given the run's dtype when it was built.
    fn logits(&self, inputs: &Tensor, _: DType) -> Result<Tensor> {
        Ok(self.model.forward(inputs)?)
    }

    fn export(&self, folder: &Path) -> Result<()> {
        match &self.lora {
            Some(lora) if !self.args.lora.merge => return Ok(lora.save(folder, Some(&self.args.model))?),
            Some(lora) => lora.merge()?,
            None => {}
        }
        self.tokenizer.save(folder)?;
        Ok(self.model.save(folder)?)
    }
}
