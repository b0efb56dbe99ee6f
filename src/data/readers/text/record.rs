//! One example's fields, in the forms that `trl`, Alpaca, ShareGPT and OpenAI write.

use serde_json::{Map, Value};

use super::label::{self, Label};
use crate::io::{Parsed, plain_text};
use crate::models::{Chat, Example, Message, Prompt, Tokenizer, alpaca_prompt};

const FORMS: &str = "`text`, `prompt` and `completion`, `instruction` and `output`, `messages` or `conversations`";

/// The fields that hold what a model should read or write. It is an error if one of them would be lost.
#[rustfmt::skip]
pub const FIELDS: &[&str] = &[
    "text", "prompt", "completion", "instruction", "input", "output", "response", "messages", "conversations", "system",
    "system_prompt", "tools", "documents", "context", "history", "question", "answer", "chosen", "rejected", "reasoning",
    "reasoning_content", "thinking", "image", "images", "audio", "weight",
];

/// Those of them that belong to the question.
const ASKING_FIELDS: &[&str] =
    &["instruction", "input", "context", "documents", "history", "question", "image", "images", "audio"];
const MESSAGES: &[&str] = &["messages", "conversations", "conversation"];

#[derive(Debug)]
pub struct Record {
    form: Form,
    /// What it says of its answer, if it has one.
    pub label: Option<Label>,
    /// Its other fields, such as an id.
    pub unused: Vec<String>,
}

#[derive(Debug)]
enum Form {
    /// A text that is learnt whole.
    Document(String),
    /// A prompt, which may be empty, and the completion that the loss is computed on.
    Plain {
        prompt: String,
        completion: String,
    },
    Chat(Chat),
    /// A chat if the model has a template, and otherwise text under Alpaca's headings.
    Instruction(Chat),
}

/// The fields of an object that have yet to be read.
struct Fields(Map<String, Value>);

impl Fields {
    /// Names are matched in any letter case. Nulls are dropped: a table exported as JSON has them for missing cells.
    fn of(value: &Value) -> Option<Self> {
        let present = value.as_object()?.iter().filter(|(_, value)| !value.is_null());
        Some(Self(present.map(|(name, value)| (name.trim().to_lowercase(), value.clone())).collect()))
    }

    fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    fn take(&mut self, names: &[&str]) -> Option<Value> {
        names.iter().find_map(|name| self.0.shift_remove(*name))
    }

    /// Takes the first of `names` that is present, as a string, which is empty if none is.
    fn text(&mut self, names: &[&str]) -> Parsed<String> {
        self.take(names).map_or(Ok(String::new()), |value| string(&value, names[0]))
    }

    /// Whether it has what only a chat template can show.
    fn has_system(&self) -> bool {
        ["system", "system_prompt", "tools"].iter().any(|name| self.0.get(*name).is_some_and(|value| !is_empty(value)))
    }

    /// Takes Alpaca's question.
    fn instruction(&mut self) -> Parsed<Message> {
        let asked = [self.text(&["instruction"])?, self.text(&["input", "context"])?];
        Ok(Message::new("user", Vec::from_iter(asked.into_iter().filter(|text| !text.trim().is_empty())).join("\n\n")))
    }
}

impl Record {
    pub fn read(value: &Value) -> Parsed<Self> {
        let mut fields = Fields::of(value).ok_or_else(|| format!("an example must be an object with {FORMS}"))?;
        let form = Form::take_from(&mut fields)?;
        fields.0.retain(|_, value| !is_empty(value));
        let label = form.take_label(&mut fields);
        let texts = form.texts();
        // Some sets repeat a part of the example, or the whole of it, in a field of its own.
        let is_a_copy = |value: &Value| {
            let Some(copy) = value.as_str().map(plain_text) else { return false };
            let all = texts.iter().map(|text| text.trim());
            all.clone().any(|text| text == copy.trim()) || all.flat_map(str::lines).all(|line| copy.contains(line))
        };
        if let Some((name, _)) =
            fields.0.iter().find(|(name, value)| FIELDS.contains(&name.as_str()) && !is_a_copy(value))
        {
            return Err(would_be_lost(name));
        }
        Ok(Self { form, label, unused: fields.0.into_iter().map(|(name, _)| name).collect() })
    }

    pub fn is_a_document(&self) -> bool {
        matches!(self.form, Form::Document(_))
    }

    pub fn is_a_chat(&self, tokenizer: &Tokenizer) -> bool {
        matches!(self.form, Form::Chat(_))
            || (matches!(self.form, Form::Instruction(_)) && tokenizer.has_chat_template())
    }

    pub fn chat(&self) -> Option<&Chat> {
        if let Form::Chat(chat) | Form::Instruction(chat) = &self.form { Some(chat) } else { None }
    }

    pub fn examples(&self, tokenizer: &Tokenizer, context: usize) -> crate::Result<Vec<Example>> {
        let (prompt, completion) = match &self.form {
            Form::Document(text) => (String::new(), text.as_str()),
            Form::Plain { prompt, completion } => (prompt.clone(), completion.as_str()),
            Form::Instruction(Chat { messages, variables })
                if !self.is_a_chat(tokenizer) && messages.len() <= 3 && variables.is_empty() =>
            {
                let Some((answer, asked)) = messages.split_last() else { return Ok(Vec::new()) };
                (alpaca_prompt(asked).unwrap_or_default(), answer.content.as_str())
            }
            Form::Chat(chat) | Form::Instruction(chat) => return tokenizer.chat_examples(chat, context),
        };
        Ok(vec![tokenizer.completion_example(&prompt, completion)?])
    }
}

impl Form {
    fn take_from(fields: &mut Fields) -> Parsed<Self> {
        let has_lists = ["prompt", "completion"].iter().any(|name| fields.0.get(*name).is_some_and(Value::is_array));
        let has_system = fields.has_system();
        if let Some(all) = fields.take(MESSAGES) {
            Ok(Self::Chat(chat(messages(&all)?, fields)?))
        } else if fields.has("prompt") && (fields.has("completion") || fields.has("response")) {
            if !has_lists && !has_system {
                let prompt = fields.text(&["prompt"])?;
                let completion = fields.text(&["completion", "response"])?;
                return Ok(Self::Plain { prompt, completion });
            }
            let mut turns = |names: &[&str], role| match fields.take(names).unwrap_or_default() {
                list @ Value::Array(_) => messages(&list),
                text => Ok(vec![Message::new(role, string(&text, names[0])?)]),
            };
            let mut all = turns(&["prompt"], "user")?;
            let completion = turns(&["completion", "response"], "assistant")?;
            for message in &mut all {
                message.is_in_loss = false;
            }
            Ok(Self::Chat(chat([all, completion].concat(), fields)?))
        } else if fields.has("instruction") && (fields.has("output") || fields.has("response")) {
            let turns = vec![fields.instruction()?, Message::new("assistant", fields.text(&["output", "response"])?)];
            Ok(Self::Instruction(chat(turns, fields)?))
        } else if fields.has("text") {
            Ok(Self::Document(fields.text(&["text"])?))
        } else {
            Err(format!("an example needs {FORMS}, and this has {:?}", fields.0.keys().collect::<Vec<_>>()))
        }
    }

    /// A verdict of bad counts under either name, and on any of a chat's answers.
    fn take_label(&self, fields: &mut Fields) -> Option<Label> {
        let messages = match self {
            Self::Document(_) => return None,
            Self::Plain { .. } => &[][..],
            Self::Chat(chat) | Self::Instruction(chat) => &chat.messages,
        };
        let mut labels = Vec::new();
        for name in label::NAMES {
            let own = fields.0.get(name).map(Label::of);
            if matches!(own, Some(Label::Good | Label::Bad)) {
                fields.take(&[name]);
            }
            labels.extend(own);
            let answers = messages.iter().filter(|message| message.is_answer());
            labels.extend(answers.filter_map(|answer| answer.fields.get(name)).map(Label::of));
        }
        labels.iter().find(|&&label| label == Label::Bad).or(labels.first()).copied()
    }

    fn texts(&self) -> Vec<&str> {
        match self {
            Self::Document(text) => vec![text],
            Self::Plain { prompt, completion } => vec![prompt, completion],
            Self::Chat(chat) | Self::Instruction(chat) => {
                chat.messages.iter().map(|message| &*message.content).collect()
            }
        }
    }
}

/// A chat to train on.
fn chat(messages: Vec<Message>, fields: &mut Fields) -> Parsed<Chat> {
    if messages.iter().all(|message| message.role != "assistant") {
        return Err("no message has the role `assistant`, so there is no answer to learn".into());
    }
    with_variables(messages, fields)
}

/// Reads a chat for a model to answer. It is written as a training example is: an object with `messages`, and perhaps
/// `system`, `tools`, `documents` and `chat_template_kwargs`.
pub fn chat_to_answer(object: &Value) -> crate::Result<Chat> {
    let read = || {
        let mut fields = Fields::of(object).ok_or("it must be an object with `messages`")?;
        let messages = messages(&fields.take(&["messages"]).unwrap_or_default())?;
        if messages.is_empty() {
            return Err("there are no messages".to_owned());
        }
        with_variables(messages, &mut fields)
    };
    read().map_err(|cause| crate::Error::invalid("chat", cause))
}

/// What an example asks. Any answer that it ends with is left out, so a file that was trained on can be answered too.
pub fn prompt_of(object: &Value) -> Parsed<Prompt> {
    const NEEDED: &str = "an example needs `prompt`, `instruction` or `messages`";
    let mut fields = Fields::of(object).ok_or(NEEDED)?;
    let prompt = if let Some(all) = fields.take(MESSAGES) {
        Prompt::Chat(unanswered(messages(&all)?, &mut fields)?)
    } else {
        match fields.take(&["prompt"]) {
            Some(list @ Value::Array(_)) => Prompt::Chat(unanswered(messages(&list)?, &mut fields)?),
            Some(text) if fields.has_system() => {
                Prompt::Chat(unanswered(vec![Message::new("user", string(&text, "prompt")?)], &mut fields)?)
            }
            Some(text) => Prompt::Text(string(&text, "prompt")?),
            None if fields.has("instruction") => {
                Prompt::Instruction(unanswered(vec![fields.instruction()?], &mut fields)?)
            }
            None => return Err(format!("{NEEDED}, and this has {:?}", Vec::from_iter(fields.0.keys()))),
        }
    };
    let asked = prompt.whole_text();
    let is_lost =
        |value: &Value| !is_empty(value) && value.as_str().is_none_or(|text| !asked.contains(plain_text(text).trim()));
    match ASKING_FIELDS.iter().find(|name| fields.0.get(**name).is_some_and(is_lost)) {
        Some(name) => Err(would_be_lost(name)),
        None => Ok(prompt),
    }
}

fn unanswered(mut turns: Vec<Message>, fields: &mut Fields) -> Parsed<Chat> {
    while turns.pop_if(|last| last.role == "assistant").is_some() {}
    if turns.is_empty() {
        return Err("there is no message to answer".into());
    }
    with_variables(turns, fields)
}

fn would_be_lost(name: &str) -> String {
    format!("its `{name}` would not be used; put that into the other fields, or remove it")
}

/// `messages`, with the system prompt and the template's variables that are among the `fields`.
fn with_variables(mut messages: Vec<Message>, fields: &mut Fields) -> Parsed<Chat> {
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

fn messages(list: &Value) -> Parsed<Vec<Message>> {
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

/// Parses a string that holds JSON, which is how a CSV cell holds a list. Any other value is unchanged.
fn parse_embedded_json(value: &Value) -> Value {
    value.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_else(|| value.clone())
}

fn is_empty(value: &Value) -> bool {
    value.as_str().is_some_and(|text| text.trim().is_empty()) || value.as_array().is_some_and(Vec::is_empty)
}

/// A field's text. A number is accepted too, since an answer may well be one.
fn string(value: &Value, name: &str) -> Parsed<String> {
    match value {
        Value::String(text) => Ok(plain_text(text)),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(format!("`{name}` must be a string")),
    }
}
