//! `tilegrad finetune`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tilegrad::models::{Gpt2, Gpt2Config, Tokenizer};
use tilegrad::nn::{Layer, Module};
use tilegrad::{DType, Device, Tensor};

use crate::pretrained::{TINY, find_model};
use crate::text;
use crate::training::{self, Decay, Identity, Method, Settings, Setup, Split, Task, TrainingArgs, at_least_one};

const CONTEXT: usize = 128;
/// More would make each evaluation slower, and hardly more exact.
const MOST_HELD_OUT: usize = 256;

/// Train a GPT-2 model on a text file
///
/// The text is cut into examples of --context tokens, and its end is held out. The defaults are AdamW, clipping at 1
/// and a cosine schedule after a warm-up: 1 epoch at 1e-4 in batches of 4 for a pretrained model, and 300 steps at 3e-3
/// in batches of 4 for tiny. --out gets a model that `generate` and Hugging Face's transformers load.
#[derive(clap::Args)]
#[command(mut_arg("out", |out| out.required(true)))]
pub struct Args {
    /// A Hugging Face name such as distilbert/distilgpt2, a folder, or `tiny` for a new byte-level model
    #[arg(long, value_name = "NAME|DIR|tiny")]
    model: String,
    /// The text, in UTF-8 or UTF-16
    #[arg(long, value_name = "FILE.txt")]
    data: PathBuf,
    /// Tokens in an example [default: 128, or the model's context length if that is less]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    context: Option<usize>,
    /// Examples to hold out for validation [default: a tenth, up to 256]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    validation: Option<usize>,
    #[command(flatten)]
    training: TrainingArgs,
}

struct NextToken {
    model: Gpt2,
    source: Option<PathBuf>,
    tokenizer: Tokenizer,
    tokens: Vec<i32>,
    context: usize,
    /// The held-out examples follow the training ones.
    train: usize,
    held_out: usize,
    device: Device,
}

pub fn run(args: &Args) -> Result<()> {
    let shared =
        Settings { optimizer: Method::AdamW, schedule: Decay::Cosine, clip: 1.0, batch: 4, ..Settings::default() };
    let defaults = match &*args.model {
        TINY => Settings { epochs: None, steps: Some(300), lr: 3e-3, warmup: 20, ..shared },
        _ => Settings { epochs: Some(1), lr: 1e-4, warmup: 5, ..shared },
    };
    training::run(&args.training, defaults, |setup| NextToken::new(args, &setup))
}

impl NextToken {
    fn new(args: &Args, setup: &Setup) -> Result<Self> {
        let text = text::read(&args.data)?;
        let folder = (args.model != TINY).then(|| find_model(&args.model)).transpose()?;
        let (mut config, tokenizer) = match &folder {
            Some(folder) => (Gpt2Config::load(folder)?, Tokenizer::load(folder)?),
            None => (Gpt2Config::tiny(), Tokenizer::bytes()?),
        };
        let resumed = |key: &str| setup.resumed?.get(key)?.parse().ok();
        let context = args.context.or_else(|| resumed("context")).unwrap_or(CONTEXT.min(config.n_positions));
        if folder.is_none() {
            config.n_positions = context;
        }
        ensure!(
            context <= config.n_positions,
            "--context {context} is past the model's context length, {}",
            config.n_positions
        );

        let tokens = tokenizer.encode(&text)?;
        // An example's last label is the token after it.
        let examples = tokens.len().saturating_sub(1) / context;
        let held_out =
            args.validation.or_else(|| resumed("validation")).unwrap_or((examples / 10).clamp(1, MOST_HELD_OUT));
        ensure!(
            examples > held_out,
            "{} is too short: it has {} tokens, and one example of {context} to train on and {held_out} to validate on \
             need {}; give more text, or a lower --context",
            args.data.display(),
            tokens.len(),
            held_out.saturating_add(1).saturating_mul(context).saturating_add(1),
        );
        let model = folder
            .as_ref()
            .map_or_else(|| Gpt2::new(&config, setup.device), |folder| Gpt2::load(folder, setup.device))?;
        model.set_training(true);
        let (model, device) = (model.with_activations(setup.dtype)?, setup.device.clone());
        Ok(Self { model, source: folder, tokenizer, tokens, context, train: examples - held_out, held_out, device })
    }
}

impl Task for NextToken {
    const HELD_OUT: &str = "validation";

    fn model(&self) -> &dyn Module {
        &self.model
    }

    fn source(&self) -> Option<&Path> {
        self.source.as_deref()
    }

    fn identity(&self) -> Identity {
        let Gpt2Config { n_layer, n_embd, n_head, vocab_size, .. } = self.model.config();
        let mut checksum = flate2::Crc::new();
        self.tokens.iter().for_each(|token| checksum.update(&token.to_le_bytes()));
        let entries = [
            ("model", format!("GPT-2 of {n_layer} layers, width {n_embd}, {n_head} heads and {vocab_size} tokens")),
            ("data", format!("{} tokens with checksum {:08x}", self.tokens.len(), checksum.sum())),
            ("context", self.context.to_string()),
            ("validation", self.held_out.to_string()),
        ];
        entries.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()
    }

    fn examples(&self, split: Split) -> usize {
        if split == Split::Train { self.train } else { self.held_out }
    }

    fn batch(&self, split: Split, indices: &[usize]) -> Result<(Tensor, Tensor)> {
        let first = if split == Split::Train { 0 } else { self.train };
        let rows = |shift: usize| {
            let row = |index: &usize| &self.tokens[(first + index) * self.context + shift..][..self.context];
            let tokens: Vec<i32> = indices.iter().flat_map(row).copied().collect();
            Tensor::from_slice(&tokens, [indices.len(), self.context], &self.device)
        };
        Ok((rows(0)?, rows(1)?))
    }

    /// The model was given the run's dtype when it was built.
    fn logits(&self, inputs: &Tensor, _: DType) -> Result<Tensor> {
        Ok(self.model.forward(inputs)?)
    }

    fn export(&self, folder: &Path) -> Result<()> {
        self.tokenizer.save(folder)?;
        Ok(self.model.save(folder)?)
    }
}
