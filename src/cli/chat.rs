//! `tilegrad chat`.

use std::io::{self, BufRead, IsTerminal, Write};

use anyhow::Result;
use serde_json::json;

use crate::cli::device_args::DeviceArgs;
use crate::cli::language_args::{ModelArgs, SamplingArgs};
use crate::cli::values::at_least_one;
use crate::io::plain_text;
use crate::models::{Dialogue, Message};
use crate::train::Work;

/// Talk with a language model
///
/// Each line is a message, and one that ends in \ goes on in the next. /clear forgets the conversation, and /exit or the
/// end of the input ends it.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: ModelArgs,
    /// A system message to begin with
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens in an answer
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = at_least_one)]
    tokens: usize,
    /// Print one line of JSON for each answer, with text, prompt_tokens and cached_tokens
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let device = args.device.open()?;
    let (model, tokenizer) = args.model.load(&device, Work::CHAT)?;
    // A model with no template is better refused before anything has been typed.
    tokenizer.chat_prompt(&[Message::new("user", "Hello")])?;
    device.set_seed(args.sampling.seed);
    let mut dialogue = Dialogue::new(&model, &tokenizer, args.sampling.of(&model)?);
    let start = Vec::from_iter(args.system.as_deref().map(|text| Message::new("system", plain_text(text))));
    let mut messages = start.clone();
    args.device.profiled(&device, || {
        while let Some(text) = read_message()? {
            match text.trim() {
                "" => {}
                "/exit" => break,
                "/clear" => messages = start.clone(),
                _ => {
                    messages.push(Message::new("user", text));
                    match answer(&mut dialogue, &messages, args) {
                        Ok(answer) => messages.push(Message::new("assistant", answer)),
                        // Someone who is typing keeps the conversation, and can try a shorter message.
                        Err(error) if io::stdin().is_terminal() && error.is::<crate::Error>() => {
                            note!("error: {error:#}");
                            messages.pop();
                        }
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        Ok(())
    })
}

fn answer(dialogue: &mut Dialogue, messages: &[Message], args: &Args) -> Result<String> {
    let mut answer = dialogue.answer(messages, args.tokens)?;
    let mut text = String::new();
    if answer.forgotten > 0 {
        note!(
            "the context is full, so the oldest {} messages are forgotten; any system text is kept",
            answer.forgotten
        );
    }
    for piece in answer.by_ref() {
        let piece = piece?;
        text += &piece;
        if !args.json {
            write!(io::stdout(), "{piece}").and(io::stdout().flush())?;
        }
    }
    let line = json!({ "text": text, "prompt_tokens": answer.prompt_len, "cached_tokens": answer.cached });
    say!("{}", if args.json { line.to_string() } else { String::new() });
    Ok(text)
}

/// `None` at the end of the input.
fn read_message() -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        if io::stdin().is_terminal() {
            write!(io::stderr(), "{} ", if message.is_empty() { '>' } else { '…' })?;
        }
        let Some(line) = io::stdin().lock().lines().next().transpose()? else {
            return Ok(Some(message).filter(|message| !message.is_empty()));
        };
        match line.strip_suffix('\\') {
            Some(start) => message += &format!("{start}\n"),
            None => return Ok(Some(plain_text(&(message + &line)))),
        }
    }
}
