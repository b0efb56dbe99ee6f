//! The fields of an example's JSON object.

use serde_json::{Map, Value};

use crate::io::{Parsed, plain_text};
use crate::models::Message;
use crate::setting::COLUMNS;

/// The fields that hold what a model should read or write. It is an error if one of them would be lost.
#[rustfmt::skip]
pub const FIELDS: &[&str] = &[
    "text", "prompt", "completion", "instruction", "input", "output", "response", "messages", "conversations", "system",
    "system_prompt", "tools", "documents", "context", "history", "question", "answer", "chosen", "rejected", "reasoning",
    "reasoning_content", "thinking", "image", "images", "audio", "weight",
];

pub const MESSAGES: &[&str] = &["messages", "conversations", "conversation"];

/// The fields of an object that have yet to be read.
#[derive(Clone)]
pub struct Fields(pub Map<String, Value>);

impl Fields {
    /// Names are matched in any letter case. Nulls are dropped: a table exported as JSON has them for missing cells.
    pub fn of(value: &Value) -> Option<Self> {
        let present = value.as_object()?.iter().filter(|(_, value)| !value.is_null());
        Some(Self(present.map(|(name, value)| (name.trim().to_lowercase(), value.clone())).collect()))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    pub fn take(&mut self, names: &[&str]) -> Option<Value> {
        names.iter().find_map(|name| self.0.shift_remove(*name))
    }

    /// Takes the first of `names` that is present, as a string, which is empty if none is.
    pub fn text(&mut self, names: &[&str]) -> Parsed<String> {
        self.take(names).map_or(Ok(String::new()), |value| string(&value, names[0]))
    }

    /// Whether it has what only a chat template can show.
    pub fn has_system(&self) -> bool {
        ["system", "system_prompt", "tools"].iter().any(|name| self.0.get(*name).is_some_and(|value| !is_empty(value)))
    }

    /// Takes Alpaca's question.
    pub fn instruction(&mut self) -> Parsed<Message> {
        let asked = [self.text(&["instruction"])?, self.text(&["input", "context"])?];
        Ok(Message::new("user", Vec::from_iter(asked.into_iter().filter(|text| !text.trim().is_empty())).join("\n\n")))
    }
}

pub fn would_be_lost(name: &str) -> String {
    let left_out = COLUMNS.set_to(format_args!("{name}="));
    format!("its `{name}` would not be used; put that into the other fields, or leave it out with {left_out}")
}

/// Parses a string that holds JSON, which is how a CSV cell holds a list. Any other value is unchanged.
pub fn parse_embedded_json(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

pub fn is_empty(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim().is_empty()) || value.as_array().is_some_and(Vec::is_empty)
}

/// A field's text. A number is accepted too, since an answer may well be one.
pub fn string(value: &Value, name: &str) -> Parsed<String> {
    match value {
        Value::String(text) => Ok(plain_text(text)),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(format!("`{name}` must be a string")),
    }
}
