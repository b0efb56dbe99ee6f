//! Conversations as tokens, by the model's own template, and examples whose loss is on their answers.

use std::ops::Range;

use jiff::fmt::strtime::{self, BrokenDownTime, PosixCustom};
use minijinja::{Environment, ErrorKind};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{TEMPLATE_FILE, Tokenizer, failed, special_text};
use crate::{Device, Error, Result, Tensor};

const OP: &str = "Tokenizer::chat";
/// The label that cross-entropy leaves out.
const IGNORED: i32 = -100;

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant`.
    pub role: String,
    /// What is said.
    pub content: String,
}

impl Message {
    /// A turn of `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into() }
    }
}

/// Tokens to train on, of which only some count in the loss.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Example {
    /// The tokens.
    pub tokens: Vec<i32>,
    /// For each token, whether the model is to learn to write it.
    pub is_answer: Vec<bool>,
}

impl Example {
    /// Tokens of which the first `given` are a prompt, and the rest its answer.
    pub fn new(tokens: Vec<i32>, given: usize) -> Self {
        Self { is_answer: (0..tokens.len()).map(|place| place >= given).collect(), tokens }
    }

    /// How many tokens count in the loss. The first never does, since nothing comes before it.
    pub fn labels(&self) -> usize {
        self.is_answer.iter().skip(1).filter(|&&counts| counts).count()
    }

    /// The inputs and the labels of some examples, each i32 `[batch, time]`. A label is the next token, or -100
    /// where that is no part of an answer. `time` is 16, 32, 48, 64, 96, 128, 192…, so that batches share plans, but
    /// at most `context`, past which examples are cut.
    pub fn batch<'a>(
        examples: impl IntoIterator<Item = &'a Self>,
        context: usize,
        device: &Device,
    ) -> Result<(Tensor, Tensor)> {
        let examples: Vec<&Self> = examples.into_iter().collect();
        let longest = examples.iter().map(|example| example.tokens.len()).max().unwrap_or(0).max(2) - 1;
        let time = longest.next_multiple_of((longest.next_power_of_two() / 4).max(16)).min(context);
        let (mut inputs, mut labels) = (Vec::new(), Vec::new());
        for Self { tokens, is_answer } in &examples {
            // No token sees the padding, which comes after it.
            inputs.extend(tokens.iter().copied().chain(std::iter::repeat(0)).take(time));
            let next = tokens.iter().zip(is_answer).map(|(&token, &counts)| if counts { token } else { IGNORED });
            labels.extend(next.skip(1).chain(std::iter::repeat(IGNORED)).take(time));
        }
        let rows = |values: &[i32]| Tensor::from_slice(values, [examples.len(), time], device);
        Ok((rows(&inputs)?, rows(&labels)?))
    }
}

impl Tokenizer {
    /// The tokens of a conversation, up to where the assistant begins to answer.
    pub fn chat_prompt(&self, messages: &[Message]) -> Result<Vec<i32>> {
        self.encode(&self.render(&self.template()?, messages, true)?)
    }

    /// A conversation whose answers are the assistant's turns, each with the tokens that end it.
    pub fn chat_example(&self, messages: &[Message]) -> Result<Example> {
        self.chat_completion_example(&[], messages)
    }

    /// [`chat_example`](Self::chat_example) of `prompt` and then `completion`, with no answers in `prompt`.
    pub fn chat_completion_example(&self, prompt: &[Message], completion: &[Message]) -> Result<Example> {
        let (template, messages) = (self.template()?, [prompt, completion].concat());
        let text = self.render(&template, &messages, false)?;
        let mut answers = Vec::new();
        for turn in (prompt.len()..messages.len()).filter(|&turn| messages[turn].role == "assistant") {
            let before = if turn == 0 { String::new() } else { self.render(&template, &messages[..turn], true)? };
            let through = self.render(&template, &messages[..=turn], false)?;
            answers.push(answer_in(&text, &before, &through, messages[turn].content.trim()));
        }
        let encoding = self.inner.encode(text, false).map_err(failed(OP))?;
        let is_answer = |&(from, to): &(usize, usize)| answers.iter().any(|span| to > span.start && from < span.end);
        Ok(Example {
            tokens: encoding.get_ids().iter().map(|&id| id as i32).collect(),
            is_answer: encoding.get_offsets().iter().map(is_answer).collect(),
        })
    }

    /// Plain text whose answer is `completion` and the end-of-text token. `prompt` may be empty.
    pub fn completion_example(&self, prompt: &str, completion: &str) -> Result<Example> {
        let mut tokens = self.encode_with_special_tokens(&format!("{prompt}{completion}"))?;
        tokens.extend(self.special_token("eos_token").filter(|end| tokens.last() != Some(end)));
        let given = common_start(&tokens, &self.encode_with_special_tokens(prompt)?);
        Ok(Example::new(tokens, given))
    }

    /// The template, set up as `transformers` sets up Jinja.
    fn template(&self) -> Result<Environment<'_>> {
        let in_settings = || match self.settings.entries.get("chat_template")? {
            Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
            text => text.as_str(),
        };
        let source = self.files.get(TEMPLATE_FILE).map(String::as_str).or_else(in_settings);
        let source = source.ok_or_else(|| Error::invalid(OP, "the model has no chat template; it takes plain text"))?;
        let mut jinja = Environment::new();
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| -> Result<String, minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", now);
        // Jinja reads every kind of line ending as `\n`.
        jinja.add_template_owned("chat", source.replace("\r\n", "\n")).map_err(template_failed)?;
        Ok(jinja)
    }

    fn render(&self, jinja: &Environment, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        let special = self.settings.entries.iter().filter(|(name, _)| name.ends_with("_token"));
        let mut variables: Map<String, Value> =
            special.filter_map(|(name, entry)| Some((name.clone(), json!(special_text(entry)?)))).collect();
        variables.insert("messages".into(), json!(messages));
        variables.insert("add_generation_prompt".into(), json!(add_generation_prompt));
        variables.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        jinja.get_template("chat").and_then(|template| template.render(variables)).map_err(template_failed)
    }
}

/// Where a turn is in `text`, given the conversation's text before its `content` and through its end.
fn answer_in(text: &str, before: &str, through: &str, content: &str) -> Range<usize> {
    let start = common_start(text.as_bytes(), before.as_bytes());
    if text.starts_with(through) {
        return start..through.len();
    }
    // Some templates write the last turn in another way, as with its reasoning. It still closes alike.
    let content = content.rsplit("</think>").next().unwrap_or(content).trim();
    let found = text.get(start..).and_then(|rest| rest.find(content)).zip(through.rfind(content));
    let Some((here, there)) = found else { return start..start };
    start..start + here + common_start(&text.as_bytes()[start + here..], &through.as_bytes()[there..])
}

fn common_start<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    first.iter().zip(second).take_while(|(a, b)| a == b).count()
}

fn template_failed(error: minijinja::Error) -> Error {
    Error::invalid(OP, format_args!("the model's chat template failed: {error}"))
}

/// The local time, in the codes of Python's `strftime`, which knows no zone here and counts microseconds.
fn now(format: &str) -> Result<String, minijinja::Error> {
    let in_our_codes = |part: &str| part.replace("%f", "%6f").replace("%z", "").replace("%Z", "");
    let format = format.split("%%").map(in_our_codes).collect::<Vec<_>>().join("%%");
    BrokenDownTime::from(&jiff::ZonedDateTime::now())
        .to_string_with_config(&strtime::Config::new().custom(PosixCustom::new()).lenient(true), format)
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
