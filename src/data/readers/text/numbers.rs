//! JSON numbers that stand for texts. A parser gives `1.50` as 1.5, and a model is to learn it as it is written.

use serde_json::Value;

/// The fields that hold a text, or a list of messages or of their parts. A tool's arguments are in none of these.
#[rustfmt::skip]
const TEXTS: &[&str] = &[
    "text", "prompt", "completion", "instruction", "input", "context", "output", "response", "system", "system_prompt",
    "content", "value",
];
/// The fields that hold a list of messages, or a string of its JSON.
const CHATS: &[&str] = &["messages", "conversations", "conversation"];

/// Replaces each number that stands for a text by its spelling in `source`, the JSON that `examples` was parsed from.
pub fn keep_spelling(examples: &mut Value, source: &str) {
    let spelt = with_numbers_quoted(source).and_then(|quoted| serde_json::from_str(&quoted).ok());
    copy_spelling(examples, &spelt.unwrap_or_default());
}

fn copy_spelling(value: &mut Value, spelt: &Value) {
    match value {
        Value::Number(_) if spelt.is_string() => *value = spelt.clone(),
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                copy_spelling(item, &spelt[index]);
            }
        }
        Value::Object(fields) => {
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
                    copy_spelling(field, &spelt[name]);
                }
            }
        }
        _ => {}
    }
}

/// Valid JSON with each number as a string, or `None` if it has no numbers.
fn with_numbers_quoted(json: &str) -> Option<String> {
    let mut quoted = String::with_capacity(json.len());
    let mut letters = json.chars().peekable();
    let mut is_in_string = false;
    while let Some(letter) = letters.next() {
        let starts_number = !is_in_string && matches!(letter, '-' | '0'..='9');
        if starts_number {
            quoted.extend(['"', letter]);
            quoted.extend(std::iter::from_fn(|| letters.next_if(|&next| "0123456789.eE+-".contains(next))));
            quoted.push('"');
            continue;
        }
        quoted.push(letter);
        match letter {
            '"' => is_in_string = !is_in_string,
            '\\' => quoted.extend(letters.next()),
            _ => {}
        }
    }
    (quoted.len() > json.len()).then_some(quoted)
}
