//! `tilegrad chat`.

use anyhow::Result;
use serde_json::json;

use super::generate::read_reply;
use super::input::Input;
use super::terminal::Terminal;
use crate::commands::{LoadArgs, ReplyArgs, TemplateArgs, note_dropped};
use crate::models::{Chat, Message, ReplyOptions, Session};
use crate::train::Work;

const HELP: &str = "\
Each line is a message, and one that ends in \\ continues in the next.
At a terminal, the arrow keys edit a line and recall earlier ones, and Ctrl-R searches those.
  /clear  forget the conversation
  /exit   end it, as Ctrl-D or the end of the input does
  /help   show this";

/// Chat with a language model
#[derive(clap::Args)]
#[command(after_help = HELP)]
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
    let mut input = Input::new()?;
    if input.is_interactive() {
        note!("/help lists the commands");
    }
    while let Some(text) = input.message()? {
        match text.trim() {
            "" => continue,
            "/exit" => break,
            "/help" => {
                note!("{HELP}");
                continue;
            }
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
            Err(error) if input.is_interactive() && error.is::<crate::Error>() => {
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
