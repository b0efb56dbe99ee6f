//! JSON numbers that stand for texts. A parser gives `1.50` as 1.5, and a model is to learn it as it is written.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

/// The fields that hold a text, or a list of messages or of their parts. A tool's arguments are in none of these.
#[rustfmt::skip]
const TEXTS: &[&str] = &[
    "text", "prompt", "completion", "instruction", "input", "context", "output", "response", "system", "system_prompt",
    "content", "value", "chosen", "rejected",
];
/// The fields that hold a list of messages, or a string of its JSON.
const CHATS: &[&str] = &["messages", "conversations", "conversation"];

/// Replaces each number that stands for a text by its spelling in `source`, the JSON that `value` was parsed from.
pub fn keep_spelling(value: &mut Value, source: &str) {
    match value {
        Value::Number(_) if !source.is_empty() => *value = source.trim().into(),
        Value::Array(items) => {
            let sources: Vec<&RawValue> = serde_json::from_str(source).unwrap_or_default();
            for (item, source) in items.iter_mut().zip(sources) {
                keep_spelling(item, source.get());
            }
        }
        Value::Object(fields) => {
            let sources: BTreeMap<String, &RawValue> = serde_json::from_str(source).unwrap_or_default();
            for (name, field) in fields {
                let key = name.trim().to_lowercase();
                let is_a_chat = CHATS.contains(&&*key);
                if is_a_chat
                    && let Value::String(source) = field
                    && let Ok(mut messages @ Value::Array(_)) = serde_json::from_str(source)
                {
                    keep_spelling(&mut messages, source);
                    *field = messages;
                } else if is_a_chat || TEXTS.contains(&&*key) {
                    keep_spelling(field, sources.get(name).map_or("", |source| source.get()));
                }
            }
        }
        _ => {}
    }
}
