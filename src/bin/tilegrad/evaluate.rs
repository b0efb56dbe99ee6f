//! `tilegrad evaluate`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;
use tilegrad::models::Thrift;
use tilegrad::train::Evaluation;

use crate::device_args::DeviceArgs;
use crate::language_args::ModelArgs;
use crate::values::at_least_one;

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

pub fn run(args: &Args) -> Result<()> {
    let device = args.device.open()?;
    let (mut model, tokenizer) = args.model.load(&device)?;
    model.set_thrift(Thrift { staged: true, ..Thrift::default() });
    let measured =
        args.device.profiled(&device, || Ok(Evaluation::of(&model, &tokenizer, &args.data, args.context)?))?;
    let (loss, perplexity, tokens) = (measured.loss, measured.perplexity(), measured.tokens);
    measured.notes.iter().for_each(|note| note!("{note}"));
    if args.json {
        say!("{}", json!({ "loss": loss, "perplexity": perplexity, "tokens": tokens }));
    } else {
        say!("loss {loss:.4}  perplexity {perplexity:.3}  on {tokens} tokens");
    }
    Ok(())
}
