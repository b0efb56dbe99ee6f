//! `tilegrad generate`.

use std::time::Instant;

use anyhow::Result;
use serde_json::json;

use super::output::print_data;
use super::terminal::Terminal;
use crate::commands::{LoadArgs, ReplyArgs, TemplateArgs, note_dropped};
use crate::io::plain_text;
use crate::models::{Chat, Message, Reply, ReplyOptions};
use crate::train::Work;

/// Continue a text, or answer it, with a language model
#[derive(clap::Args)]
#[command(mut_arg("chat_template_kwargs", |kwargs| kwargs.requires("chat")))]
pub struct Args {
    /// The text to continue, or with --chat to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Give the prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// A system prompt to put before that message
    #[arg(long, value_name = "TEXT", requires = "chat", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    template: TemplateArgs,
    /// Print one line of JSON with prompt_ids, new_ids, text and tokens_per_second
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    reply: ReplyArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let terminal = Terminal::default();
    let options = args.reply.over(ReplyOptions { tokens: 50, ..ReplyOptions::default() });
    let whole_prompt = args.system.clone().unwrap_or_default() + &args.prompt;
    let session = args.load.load(Work::Generate { prompt: &whole_prompt, tokens: options.tokens }, &terminal)?;
    let device = session.model().device();

    let generate = || {
        let start = Instant::now();
        let mut reply = if args.chat {
            let system = args.system.as_ref().map(|text| Message::new("system", text));
            let messages = system.into_iter().chain([Message::new("user", &args.prompt)]).collect();
            let variables = args.template.variables();
            session.tokenizer().warn_of_unread_variables(&variables);
            session.chat(&Chat { messages, variables }, &options)?
        } else {
            session.generate(&args.prompt, &options)?
        };
        let opening = if args.chat { String::new() } else { plain_text(&args.prompt) };
        let text = read_reply(&mut reply, opening, args.json)?;
        let rate = reply.new_tokens.len() as f64 / start.elapsed().as_secs_f64();
        anyhow::Ok((reply, text, rate))
    };
    let (reply, text, rate) = args.load.device.profiled(device, &terminal, generate)?;
    note_dropped(&reply, &terminal);
    if args.json {
        let Reply { prompt, new_tokens, .. } = &reply;
        say!("{}", json!({ "prompt_ids": prompt, "new_ids": new_tokens, "text": text, "tokens_per_second": rate }));
    } else {
        note!("{} tokens, {rate:.1} tokens/s, on {device}", reply.new_tokens.len());
    }
    Ok(())
}

/// `text` and all of `reply` after it. Unless it `is_quiet`, that is printed as it comes, as a line.
pub fn read_reply(reply: &mut Reply, mut text: String, is_quiet: bool) -> Result<String> {
    let show = |piece: &str| if is_quiet { Ok(()) } else { print_data(piece) };
    show(&text)?;
    for piece in reply {
        let piece = piece?;
        show(&piece)?;
        text += &piece;
    }
    show("\n")?;
    Ok(text)
}
