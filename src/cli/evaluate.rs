//! `tilegrad evaluate`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::device_args::DeviceArgs;
use crate::cli::language_args::ModelArgs;
use crate::cli::listener::{Listener, Nobody, progress};
use crate::cli::values::at_least_one;
use crate::train::{Evaluation, Work};

/// Measure a language model's loss and perplexity on a file
///
/// The file is read as `finetune` reads it, and the same tokens are scored: all of a text, or an example's answers.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// A text, JSON Lines, a JSON array or a CSV table, in UTF-8 or UTF-16
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Tokens in an example [default: 128 of a text, up to 1024 of a line of JSON, and no more than the model reads]
    #[arg(long, value_name = "N", value_parser = at_least_one)]
    context: Option<usize>,
    /// Print one line of JSON with loss, perplexity and tokens
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn call(args: &Args, listener: &dyn Listener) -> Result<Value> {
    let device = args.device.open()?;
    let (model, tokenizer) = args.model.load(&device, Work::Evaluate(args.context))?;
    let measure = || Ok(Evaluation::of(&model, &tokenizer, &args.data, args.context, progress(listener))?);
    let measured = args.device.profiled(&device, measure)?;
    measured.notes.iter().for_each(|note| note!("{note}"));
    Ok(json!({ "loss": measured.loss, "perplexity": measured.perplexity(), "tokens": measured.tokens }))
}

pub fn run(args: &Args) -> Result<()> {
    let line = call(args, &Nobody)?;
    let [loss, perplexity] = ["loss", "perplexity"].map(|name| line[name].as_f64().unwrap_or(f64::INFINITY));
    if args.json {
        say!("{line}");
    } else {
        say!("loss {loss:.4}  perplexity {perplexity:.3}  on {} tokens", line["tokens"]);
    }
    Ok(())
}
