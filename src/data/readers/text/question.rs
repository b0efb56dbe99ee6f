//! What an example asks, and the answer that it expects.

use serde_json::Value;

use super::columns::suggestion;
use super::fields::{Fields, MESSAGES, is_empty, string, would_be_lost};
use super::label::{self, Label};
use super::messages::{messages, with_variables};
use super::pair;
use crate::data::Question;
use crate::io::{Parsed, plain_text};
use crate::models::{Chat, Message, Prompt};

const NEEDED: &str = "an example needs `prompt`, `instruction` or `messages`";
/// The fields that belong to the question.
const ASKING_FIELDS: &[&str] =
    &["instruction", "input", "context", "documents", "history", "question", "image", "images", "audio"];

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

/// Any answer that the example ends with is left out of the prompt, so a file that was trained on can be answered too.
pub fn question_of(object: &Value, location: String) -> Parsed<Question> {
    let mut fields = Fields::of(object).ok_or(NEEDED)?;
    if pair::is_a_pair(&fields) {
        [fields, _] = pair::sides(fields)?;
    }
    let given = fields.take(&["answer"]).filter(|answer| !is_empty(answer));
    let mut answer = given.clone();
    if let Some(completion) = fields.take(&["completion", "response", "output"]).filter(|_| answer.is_none()) {
        answer = messages(&completion).map_or(Some(completion), |turns| last_answer(&turns));
    }
    let mut unanswered = |mut turns: Vec<Message>, fields: &mut Fields| {
        answer = answer.take().or(last_answer(&turns));
        while turns.pop_if(|last| last.role == "assistant").is_some() {}
        if turns.is_empty() { Err("there is no message to answer".into()) } else { with_variables(turns, fields) }
    };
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
            None => return Err(format!("{NEEDED}, {}", suggestion(object, "answer"))),
        }
    };
    let asked = prompt.whole_text();
    let is_lost =
        |value: &Value| !is_empty(value) && value.as_str().is_none_or(|text| !asked.contains(plain_text(text).trim()));
    if let Some(name) = ASKING_FIELDS.iter().find(|name| fields.0.get(**name).is_some_and(is_lost)) {
        return Err(would_be_lost(name));
    }
    let is_labelled_bad = label::NAMES.iter().any(|name| fields.0.get(*name).map(Label::of) == Some(Label::Bad));
    let answer = if is_labelled_bad { given } else { answer };
    let mut fields = object.as_object().cloned().unwrap_or_default();
    if let Some(answer) = answer.as_ref().filter(|_| fields.get("answer").is_none_or(Value::is_null)) {
        fields.insert("answer".into(), answer.clone());
    }
    Ok(Question { prompt, answer, fields, location })
}

fn last_answer(turns: &[Message]) -> Option<Value> {
    let last = turns.last().filter(|last| last.role == "assistant")?;
    Some((last.content.clone() + &last.parts.concat()).into())
}
