//! Examples in JSON Lines.

use std::path::Path;

use serde_json::{Deserializer, Map, Value};

use crate::models::{Example, Message, Tokenizer};

const FORMS: &str = "`text`, `prompt` and `completion`, or `messages`";

/// A prompt, which may be empty, and what is to be learnt after it.
#[derive(Debug)]
pub enum Record {
    Plain(String, String),
    Chat(Vec<Message>, Vec<Message>),
}

impl Record {
    pub fn example(&self, tokenizer: &Tokenizer) -> crate::Result<Example> {
        match self {
            Self::Plain(prompt, completion) => tokenizer.completion_example(prompt, completion),
            Self::Chat(prompt, completion) => tokenizer.chat_completion_example(prompt, completion),
        }
    }
}

/// By its name, or by its first line, since editors add `.txt`.
pub fn is_json(path: &Path, text: &str) -> bool {
    let named = |ending: &str| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(ending));
    let first = text.trim_start().lines().next().and_then(|line| serde_json::from_str(line).ok());
    ["jsonl", "ndjson", "json"].into_iter().any(named) || first.is_some_and(|first| record(&first).is_ok())
}

/// Objects one after another, or in a list, each with the line at which it or its list begins.
pub fn parse(text: &str) -> Result<Vec<(usize, Record)>, String> {
    let (mut values, mut records) = (Deserializer::from_str(text).into_iter::<Value>(), Vec::new());
    let (mut line, mut counted) = (1, 0);
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        (line, counted) = (line + text[counted..start].matches('\n').count(), start);
        match values.next().transpose().map_err(|error| format!("the example at line {line} is not JSON: {error}"))? {
            None => return Ok(records),
            Some(Value::Array(items)) => {
                for (place, item) in (1..).zip(&items) {
                    records.push((line, record(item).map_err(|cause| format!("line {line}, item {place}: {cause}"))?));
                }
            }
            Some(value) => records.push((line, record(&value).map_err(|cause| format!("line {line}: {cause}"))?)),
        }
    }
}

fn record(value: &Value) -> Result<Record, String> {
    let fields = value.as_object().ok_or_else(|| format!("an example must be an object with {FORMS}"))?;
    let record = match ["messages", "prompt", "completion", "text"].map(|name| field(fields, name)) {
        [Some(all), ..] => Record::Chat(Vec::new(), messages(all)?),
        [_, Some(prompt @ Value::Array(_)), Some(answer), _] => Record::Chat(messages(prompt)?, messages(answer)?),
        [_, Some(prompt), Some(answer), _] => Record::Plain(string(prompt, "prompt")?, string(answer, "completion")?),
        [.., Some(text)] => Record::Plain(String::new(), string(text, "text")?),
        _ => {
            let present = fields.iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name);
            return Err(format!("an example needs {FORMS}, and this has {:?}", present.collect::<Vec<_>>()));
        }
    };
    match &record {
        Record::Chat(_, turns) if turns.iter().all(|turn| turn.role != "assistant") => {
            Err("no message has the role `assistant`, so there is no answer to learn".into())
        }
        _ => Ok(record),
    }
}

fn messages(value: &Value) -> Result<Vec<Message>, String> {
    const FORM: &str = "messages must be a list of objects with `role` and `content`";
    let message = |turn: &Value| {
        let fields = turn.as_object().ok_or(FORM)?;
        if field(fields, "tool_calls").is_some() {
            return Err("`tool_calls` are not supported; write them into `content`".to_owned());
        }
        let (role, content) = field(fields, "role").zip(field(fields, "content")).ok_or(FORM)?;
        Ok(Message::new(string(role, "role")?.trim().to_lowercase(), string(content, "content")?))
    };
    value.as_array().ok_or(FORM)?.iter().map(message).collect()
}

/// In any letter case. A table that is written as JSON has null for what a row lacks.
fn field<'a>(fields: &'a Map<String, Value>, name: &str) -> Option<&'a Value> {
    let found = fields.iter().find(|(key, value)| key.trim().eq_ignore_ascii_case(name) && !value.is_null());
    found.map(|(_, value)| value)
}

/// A number will do, since an answer may well be one.
fn string(value: &Value, name: &str) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(crate::io::plain_text(text)),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(format!("`{name}` must be a string")),
    }
}
