//! Lists of messages, as `trl`, ShareGPT and OpenAI write them.

use serde_json::{Map, Value};

use super::fields::{Fields, is_empty, parse_embedded_json, string};
use crate::io::Parsed;
use crate::models::{Chat, Message};

/// `messages`, with the system prompt and the template's variables that are among the `fields`.
pub fn with_variables(mut messages: Vec<Message>, fields: &mut Fields) -> Parsed<Chat> {
    let system = fields.text(&["system", "system_prompt"])?;
    if !system.trim().is_empty() && messages[0].content != system {
        if messages[0].role == "system" {
            return Err("it has a `system` field, and another system message; keep one".into());
        }
        messages.insert(0, Message::new("system", system));
    }
    let mut variables = Map::new();
    for name in ["chat_template_kwargs", "tools", "documents"] {
        match fields.take(&[name]).filter(|value| !is_empty(value)).map(|value| parse_embedded_json(&value)) {
            Some(Value::Object(entries)) if name == "chat_template_kwargs" => variables.extend(entries),
            Some(Value::Array(list)) if list.is_empty() => {}
            Some(list @ Value::Array(_)) => {
                variables.insert(name.to_owned(), list);
            }
            Some(_) => return Err(format!("its `{name}` is not of the form that templates take")),
            None => {}
        }
    }
    Ok(Chat { messages, variables })
}

pub fn messages(list: &Value) -> Parsed<Vec<Message>> {
    const FORM: &str = "messages must be a list of objects with `role` and `content`";
    let message = |turn: &Value| {
        let mut fields = Fields::of(turn).ok_or(FORM)?;
        let given_role = string(&fields.take(&["role", "from"]).ok_or(FORM)?, "role")?;
        let mut message = Message::new(role(&given_role)?, "");
        match fields.take(&["content", "value"]) {
            Some(Value::Array(parts)) => message.parts = parts.iter().map(text_part).collect::<Parsed<_>>()?,
            Some(text) => message.content = string(&text, "content")?,
            None if fields.has("tool_calls") => {}
            None => return Err(FORM.to_owned()),
        }
        let weight = fields.take(&["weight", "train", "loss"]);
        message.is_in_loss = match weight.map(|weight| weight.as_bool().map(f64::from).or(weight.as_f64())) {
            None | Some(Some(1.0)) => true,
            Some(Some(0.0)) => false,
            Some(_) => return Err("a message's `weight` must be 0 or 1".to_owned()),
        };
        if fields.has("function_call") {
            return Err("a message has a `function_call`; write it as `tool_calls`".to_owned());
        }
        message.fields = fields.0.into_iter().filter(|(_, value)| !is_empty(value)).collect();
        Ok(message)
    };
    parse_embedded_json(list).as_array().ok_or(FORM)?.iter().map(message).collect()
}

fn role(given: &str) -> Parsed<String> {
    Ok(match &*given.trim().to_lowercase() {
        "user" | "human" => "user".into(),
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "ai" => "assistant".into(),
        "tool" | "observation" | "function" => "tool".into(),
        role @ ("system" | "developer" | "ipython") => role.into(),
        _ => return Err(format!("the role `{given}` is not one of system, user, assistant and tool")),
    })
}

fn text_part(part: &Value) -> Parsed<String> {
    let text = if part.is_string() { Some(part) } else { part.get("text") };
    let not_text = || format!("a part of a `content` is of type {}, and only text can be read", part["type"]);
    string(text.ok_or_else(not_text)?, "text")
}
