//! The subcommands for another language to call. They take the program's flags, and give what it prints with `--json`.

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Args, FromArgMatches, Parser};
use serde_json::Value;

use super::device_args::DeviceArgs;
use super::embed::EmbedderArgs;
use super::language_args::{ModelArgs, SamplingArgs};
use super::listener::Listener;
use super::values::at_least_one;
use super::{Cli, Command, devices, evaluate, export, finetune, predict, show_warnings, train};
use crate::Tensor;
use crate::data::messages;
use crate::models::{Dialogue, LanguageModel, Message, Tokenizer};
use crate::train::Work;

/// Its first paragraph, without the usage of a command that was never typed.
fn plainly(error: clap::Error) -> anyhow::Error {
    anyhow!(error.to_string().trim_start_matches("error: ").split("\n\n").next().unwrap_or_default().to_owned())
}

fn parse<A: Args + FromArgMatches>(flags: &[String]) -> Result<A> {
    show_warnings();
    let matches = A::augment_args(clap::Command::new("tilegrad").no_binary_name(true)).try_get_matches_from(flags);
    A::from_arg_matches(&matches.map_err(plainly)?).map_err(plainly)
}

/// Runs `train`, `finetune`, `predict`, `evaluate`, `export` or `devices`, which is the first of `arguments`.
pub fn call(arguments: &[String], listener: &dyn Listener) -> Result<Value> {
    show_warnings();
    match Cli::try_parse_from(["tilegrad"].into_iter().chain(arguments.iter().map(String::as_str)))
        .map_err(plainly)?
        .command
    {
        Command::Train(args) => train::call(*args, listener),
        Command::Finetune(args) => finetune::call(&args, listener),
        Command::Predict(args) => predict::call(&args, listener),
        Command::Evaluate(args) => evaluate::call(&args, listener),
        Command::Export(args) => export::run(args).map(|()| Value::Null),
        Command::Devices(_) => devices::call().map(Value::Array),
        _ => bail!("{} is only a command", arguments[0]),
    }
}

/// A row for each text, given the `flags` of `embed` that choose a model and a device.
pub fn embed(flags: &[String], texts: &[String], listener: &dyn Listener) -> Result<Tensor> {
    parse::<EmbedderArgs>(flags)?.embed(texts, listener)
}

#[derive(clap::Args)]
struct Loading {
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    device: DeviceArgs,
}

#[derive(clap::Args)]
struct Writing {
    #[arg(long, allow_hyphen_values = true)]
    system: Option<String>,
    #[arg(long, default_value_t = 1024, value_parser = at_least_one)]
    tokens: usize,
    #[command(flatten)]
    sampling: SamplingArgs,
}

/// A language model that stays loaded.
pub struct Talker(LanguageModel, Tokenizer);

impl Talker {
    /// Given the `flags` of `chat` that choose a model and a device.
    pub fn load(flags: &[String]) -> Result<Self> {
        show_warnings();
        let Loading { model, device } = parse(flags)?;
        model.load(&device.open()?, Work::CHAT).map(|(model, tokenizer)| Self(model, tokenizer))
    }

    /// Goes on from `prompt`, which is a text or a list of messages, with `chat`'s `flags` for sampling and `--tokens`.
    /// `take` gets each piece of the new text, until it says no more.
    pub fn write(&self, prompt: &Value, flags: &[String], mut take: impl FnMut(String) -> bool) -> Result<()> {
        let Self(model, tokenizer) = self;
        let Writing { system, tokens, sampling } = parse(flags)?;
        model.outline().embedding.weight.device().set_seed(sampling.seed);
        let Value::String(text) = prompt else {
            let mut dialogue = Dialogue::new(model, tokenizer, sampling.of(model)?);
            let mut all = Vec::from_iter(system.map(|text| Message::new("system", text)));
            all.extend(messages(prompt).map_err(|cause| anyhow!(cause))?);
            for piece in dialogue.answer(&all, tokens)? {
                if !take(piece?) {
                    break;
                }
            }
            return Ok(());
        };
        ensure!(system.is_none(), "--system is for a chat");
        let prompt = tokenizer.encode_with_special_tokens(text)?;
        let mut stream = tokenizer.stream(&prompt);
        for token in model.generate(&prompt, tokens, sampling.of(model)?)? {
            if !take(stream.push(token?)?) {
                return Ok(());
            }
        }
        take(stream.finish()?);
        Ok(())
    }
}
