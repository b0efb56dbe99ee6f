//! `tilegrad chat`.

use std::io::{self, BufRead, IsTerminal, Write};

use anyhow::Result;
use serde_json::json;

use super::generate::read_reply;
use super::terminal::Terminal;
use crate::commands::{LoadArgs, ReplyArgs, TemplateArgs, note_dropped};
use crate::models::{Chat, Message, ReplyOptions, Session};
use crate::train::Work;

/// Chat with a language model
///
/// Each line is a message, and one that ends in \ continues in the next. /clear forgets the conversation, and /exit or the
/// end of the input ends it.
#[derive(clap::Args)]
pub struct Args {
    /// A system prompt to begin with
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    template: TemplateArgs,
    /// Print one line of JSON for each answer, with text, prompt_tokens and cached_tokens
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    reply: ReplyArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let terminal = Terminal::default();
    let session = args.load.load(Work::Chat, &terminal)?;
    // A model with no template is better refused before anything has been typed.
    let greeting = Chat { messages: vec![Message::new("user", "Hello")], variables: args.template.variables() };
    session.tokenizer().chat_prompt_with(&greeting)?;
    session.tokenizer().warn_of_unread_variables(&greeting.variables);
    args.load.device.profiled(session.model().device(), &terminal, || converse(&session, args))
}

fn converse(session: &Session, args: &Args) -> Result<()> {
    let system = Vec::from_iter(args.system.as_ref().map(|text| Message::new("system", text)));
    let mut chat = Chat { messages: system.clone(), variables: args.template.variables() };
    let mut options = args.reply.over(ReplyOptions::default());
    while let Some(text) = read_message()? {
        match text.trim() {
            "" => continue,
            "/exit" => break,
            "/clear" => {
                chat.messages = system.clone();
                continue;
            }
            _ => chat.messages.push(Message::new("user", text)),
        }
        match answer(session, &chat, &options, args.json) {
            Ok(answer) => {
                chat.messages.push(answer);
                // The seed is for the whole conversation.
                options.seed = None;
            }
            // Someone who is typing keeps the conversation, and can try a shorter message.
            Err(error) if io::stdin().is_terminal() && error.is::<crate::Error>() => {
                note!("error: {error:#}");
                chat.messages.pop();
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

fn answer(session: &Session, chat: &Chat, options: &ReplyOptions, json: bool) -> Result<Message> {
    let mut reply = session.chat(chat, options)?;
    let text = read_reply(&mut reply, String::new(), json)?;
    note_dropped(&reply, &Terminal::default());
    if json {
        say!("{}", json!({ "text": text, "prompt_tokens": reply.prompt.len(), "cached_tokens": reply.cached_tokens }));
    }
    Ok(reply.as_message(&text)?)
}

/// `None` at the end of the input.
fn read_message() -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        if io::stdin().is_terminal() {
            write!(io::stderr(), "{} ", if message.is_empty() { '>' } else { '…' })?;
        }
        let Some(line) = read_line()? else {
            return Ok(Some(message).filter(|message| !message.is_empty()));
        };
        match line.strip_suffix('\\') {
            Some(start) => message += &format!("{start}\n"),
            None => return Ok(Some(crate::io::plain_text(&(message + &line)))),
        }
    }
}

/// A line without its end. Erasing a letter at some terminals leaves a part of its UTF-8 behind.
fn read_line() -> Result<Option<String>> {
    let Some(bytes) = io::stdin().lock().split(b'\n').next().transpose()? else { return Ok(None) };
    if str::from_utf8(&bytes).is_err() {
        note!("the line is not UTF-8, so its other bytes are read as \u{fffd}");
    }
    Ok(Some(String::from_utf8_lossy(bytes.strip_suffix(b"\r").unwrap_or(&bytes)).into_owned()))
}
