//! `tilegrad generate`.

use std::io::{self, Write};
use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::json;
use tilegrad::models::{Gpt2, Sampling, Tokenizer};

use crate::device_args::DeviceArgs;
use crate::pretrained::{TINY, find_model};
use crate::text;
use crate::training::at_least_one;

/// Continue a text with a GPT-2 model
#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face name such as distilbert/distilgpt2, or a folder such as the --out of `finetune`
    #[arg(long, value_name = "NAME|DIR")]
    model: String,
    /// The text to go on from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// The most tokens to add. The model may end the text sooner
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = at_least_one)]
    tokens: usize,
    /// Higher is more adventurous; 0 always takes the likeliest token
    #[arg(long, value_name = "X", default_value_t = 0.8, allow_negative_numbers = true)]
    temperature: f64,
    /// Draw among this many of the likeliest tokens
    #[arg(long, value_name = "N", default_value_t = 40, value_parser = at_least_one)]
    top_k: usize,
    /// Decides the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print one line of JSON with prompt_ids, new_ids, text and tokens_per_second
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        args.model != TINY || Path::new(TINY).is_dir(),
        "the tiny model has no weights until it is trained; run `tilegrad finetune --model tiny`, and give its --out here"
    );
    let (device, folder) = (args.device.open()?, find_model(&args.model)?);
    let (model, tokenizer) = (Gpt2::load(&folder, &device)?, Tokenizer::load(&folder)?);
    let prompt = text::clean(&args.prompt);
    let prompt_ids = tokenizer.encode(&prompt)?;
    device.set_seed(args.seed);
    let generation =
        model.generate(&prompt_ids, args.tokens, Sampling::temperature(args.temperature).top_k(args.top_k))?;

    let show = |text: &str| if args.json { Ok(()) } else { write!(io::stdout(), "{text}").and(io::stdout().flush()) };
    show(&prompt)?;
    let (mut new_ids, mut shown, start) = (Vec::new(), 0, Instant::now());
    let seconds = args.device.profiled(&device, || {
        for token in generation {
            new_ids.push(token?);
            // A character can span tokens, and waits until it is whole.
            let text = tokenizer.decode(&new_ids[shown..])?;
            if !text.ends_with(char::REPLACEMENT_CHARACTER) {
                show(&text)?;
                shown = new_ids.len();
            }
        }
        show(&(tokenizer.decode(&new_ids[shown..])? + "\n"))?;
        Ok(start.elapsed().as_secs_f64())
    })?;

    let rate = new_ids.len() as f64 / seconds;
    if args.json {
        let text = prompt + &tokenizer.decode(&new_ids)?;
        say!("{}", json!({ "prompt_ids": prompt_ids, "new_ids": new_ids, "text": text, "tokens_per_second": rate }));
    } else {
        eprintln!("{} tokens, {rate:.1} tokens/s, on {device}", new_ids.len());
    }
    Ok(())
}
