//! `tilegrad generate`.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::ArgGroup;
use serde_json::json;

use super::output::print_data;
use super::terminal::Terminal;
use crate::commands::{LoadArgs, ReplyArgs, TemplateArgs, downloads, note_dropped, note_dropped_from};
use crate::data::{Columns, DataFiles, DataSource, read_questions};
use crate::io::plain_text;
use crate::models::{Chat, Message, Prompt, Reply, ReplyOptions, Session};
use crate::train::Work;

/// Continue a text, or answer it or a file of examples, with a language model
#[derive(clap::Args)]
#[command(group(ArgGroup::new("chats").args(["chat", "data"]).multiple(true)))]
#[command(mut_arg("chat_template_kwargs", |kwargs| kwargs.requires("chats")))]
pub struct Args {
    /// The text to continue, or with --chat to answer
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "data")]
    prompt: Option<String>,
    /// Examples, as `finetune` takes them. Each one's `prompt` or `messages` is answered, in order and many at once
    #[arg(long, value_name = "PATH|NAME", num_args = 1.., conflicts_with = "prompt")]
    data: Vec<PathBuf>,
    /// Which of their columns hold which fields, as in prompt=question
    #[arg(long, value_name = "FIELD=COLUMN,...", conflicts_with = "prompt")]
    columns: Option<Columns>,
    /// The most examples that are decoded at once; they are fewer if memory is short [default: 32]
    #[arg(long, value_name = "N", conflicts_with = "prompt", value_parser = clap::value_parser!(u16).range(1..))]
    batch: Option<u16>,
    /// Give the prompt as a user's message, in the model's chat template
    #[arg(long)]
    chat: bool,
    /// A system prompt to put before that message, or before each example that has none
    #[arg(long, value_name = "TEXT", requires = "chats", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    template: TemplateArgs,
    /// For each prompt, print one line of JSON with prompt_ids, new_ids, text and tokens_per_second
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
    #[command(flatten)]
    reply: ReplyArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let options = args.reply.over(ReplyOptions { tokens: 50, ..ReplyOptions::default() });
    match &args.prompt {
        Some(text) => args.answer_one(args.as_asked(Prompt::Text(text.clone())), options),
        None => args.answer_data(ReplyOptions { seed: options.seed.or(Some(0)), ..options }),
    }
}

impl Args {
    /// `prompt`, with what the flags add to it.
    fn as_asked(&self, prompt: Prompt) -> Prompt {
        let is_instruction = matches!(prompt, Prompt::Instruction(_));
        let mut chat = match prompt {
            Prompt::Text(_) if !self.chat && self.system.is_none() => return prompt,
            Prompt::Text(text) => Chat { messages: vec![Message::new("user", text)], variables: Default::default() },
            Prompt::Chat(chat) | Prompt::Instruction(chat) => chat,
        };
        if let Some(system) = self.system.as_ref().filter(|_| chat.messages[0].role != "system") {
            chat.messages.insert(0, Message::new("system", system));
        }
        for (name, value) in self.template.variables() {
            chat.variables.entry(name).or_insert(value);
        }
        if is_instruction { Prompt::Instruction(chat) } else { Prompt::Chat(chat) }
    }

    /// Loads the model with room for the longest of the `prompts`.
    fn session(&self, prompts: &[Prompt], options: &ReplyOptions, terminal: &Terminal) -> Result<Session> {
        let longest = prompts.iter().map(Prompt::whole_text).max_by_key(String::len).unwrap_or_default();
        let session = self.load.load(Work::Generate { prompt: &longest, tokens: options.tokens }, terminal)?;
        if prompts.iter().any(|prompt| !matches!(prompt, Prompt::Text(_))) {
            session.tokenizer().warn_of_unread_variables(&self.template.variables());
        }
        Ok(session)
    }

    fn answer_one(&self, prompt: Prompt, options: ReplyOptions) -> Result<()> {
        let terminal = Terminal::default();
        let session = self.session(std::slice::from_ref(&prompt), &options, &terminal)?;
        let device = session.model().device();
        let generate = || {
            let start = Instant::now();
            let mut reply = match &prompt {
                Prompt::Text(text) => session.generate(text, &options)?,
                Prompt::Chat(chat) | Prompt::Instruction(chat) => session.chat(chat, &options)?,
            };
            let text = read_reply(&mut reply, opening(&prompt), self.json)?;
            let rate = reply.new_tokens.len() as f64 / start.elapsed().as_secs_f64();
            anyhow::Ok((reply, text, rate))
        };
        let (reply, text, rate) = self.load.device.profiled(device, &terminal, generate)?;
        note_dropped(&reply, &terminal);
        if self.json {
            say!("{}", as_json(&reply.prompt, &reply.new_tokens, &text, rate));
        } else {
            note!("{} tokens, {rate:.1} tokens/s, on {device}", reply.new_tokens.len());
        }
        Ok(())
    }

    fn answer_data(&self, options: ReplyOptions) -> Result<()> {
        let terminal = Terminal::default();
        let files = DataFiles::find(&self.data, downloads(&terminal))?;
        let questions = read_questions(DataSource::Files(&files), &self.columns.clone().unwrap_or_default())?;
        let prompts = Vec::from_iter(questions.into_iter().map(|question| self.as_asked(question.prompt)));
        let session = self.session(&prompts, &options, &terminal)?;
        let device = session.model().device();
        let generate = || {
            let start = Instant::now();
            let mut answers = session.answer_all(&prompts, &options)?;
            if let Some(rows) = self.batch {
                answers = answers.at_once(rows.into());
            }
            let mut rate = 0.0;
            for prompt in &prompts {
                let Some(answer) = answers.next().transpose()? else { break };
                note_dropped_from(&answer, &terminal);
                rate = answers.generated_tokens() as f64 / start.elapsed().as_secs_f64();
                let text = opening(prompt) + &answer.text;
                if self.json {
                    say!("{}", as_json(&answer.prompt, &answer.new_tokens, &text, rate));
                } else {
                    print_data(&format!("{text}\n\n"))?;
                }
            }
            anyhow::Ok((answers.generated_tokens(), rate))
        };
        let (tokens, rate) = self.load.device.profiled(device, &terminal, generate)?;
        if !self.json {
            note!("{} answers, {tokens} tokens, {rate:.1} tokens/s, on {device}", prompts.len());
        }
        Ok(())
    }
}

/// What is shown before a reply: a text that it continues.
fn opening(prompt: &Prompt) -> String {
    match prompt {
        Prompt::Text(text) => plain_text(text),
        Prompt::Chat(_) | Prompt::Instruction(_) => String::new(),
    }
}

fn as_json(prompt: &[i32], new_tokens: &[i32], text: &str, rate: f64) -> serde_json::Value {
    json!({ "prompt_ids": prompt, "new_ids": new_tokens, "text": text, "tokens_per_second": rate })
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
