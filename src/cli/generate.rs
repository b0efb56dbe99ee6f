//! `tilegrad generate`.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use crate::cli::device_args::DeviceArgs;
use crate::cli::language_args::{ModelArgs, SamplingArgs};
use crate::cli::values::at_least_one;
use crate::io::plain_text;
use crate::models::Message;
use crate::train::Work;

/// Continue a text, or answer it, with a language model
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// The text to go on from, or with --chat to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Give the prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// A system message to put before it
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens to add. The model may end the text sooner
    #[arg(long, value_name = "N", default_value_t = 50, value_parser = at_least_one)]
    tokens: usize,
    /// Print one line of JSON with prompt_ids, new_ids, text and tokens_per_second
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let device = args.device.open()?;
    let work = Work::Generate(args.system.clone().unwrap_or_default() + &args.prompt, args.tokens);
    let (model, tokenizer) = args.model.load(&device, work)?;
    let prompt = plain_text(&args.prompt);
    let (prompt_ids, preamble, mut text) = if args.chat {
        let system = args.system.as_deref().map(|text| Message::new("system", plain_text(text)));
        let messages: Vec<_> = system.into_iter().chain([Message::new("user", prompt)]).collect();
        (tokenizer.chat_prompt(&messages)?, tokenizer.chat_preamble(&messages)?, String::new())
    } else {
        (tokenizer.encode_with_special_tokens(&prompt)?, 0, prompt)
    };
    let mut stream = tokenizer.stream(if args.chat { &[] } else { &prompt_ids });
    device.set_seed(args.sampling.seed);
    let sampling = args.sampling.of(&model)?;
    let end_of_turn = args.chat.then(|| tokenizer.end_of_turn().ok()).flatten().flatten();
    let mut generation = model.generate(&prompt_ids, args.tokens, sampling)?.keeping(preamble).stopping_at(end_of_turn);

    let show = |text: &str| if args.json { Ok(()) } else { write!(io::stdout(), "{text}").and(io::stdout().flush()) };
    show(&text)?;
    let mut add = |more: String| {
        text += &more;
        show(&more)
    };
    let mut new_ids = Vec::new();
    let start = Instant::now();
    let seconds = args.device.profiled(&device, || {
        for token in generation.by_ref() {
            let token = token?;
            new_ids.push(token);
            add(stream.push(token)?)?;
        }
        add(stream.finish()?)?;
        show("\n")?;
        Ok(start.elapsed().as_secs_f64())
    })?;

    if generation.forgotten() > 0 {
        let context = model.context_length();
        let forgotten = generation.forgotten();
        note!(
            "the context of {context} tokens filled, so {forgotten} older ones were forgotten; any start token and system text were kept"
        );
    }
    let rate = new_ids.len() as f64 / seconds;
    if args.json {
        say!("{}", json!({ "prompt_ids": prompt_ids, "new_ids": new_ids, "text": text, "tokens_per_second": rate }));
    } else {
        note!("{} tokens, {rate:.1} tokens/s, on {device}", new_ids.len());
    }
    Ok(())
}
