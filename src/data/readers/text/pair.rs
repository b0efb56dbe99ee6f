//! A preference pair, as two ordinary examples that share their prompt.

use serde_json::{Value, json};

use super::fields::{Fields, MESSAGES, is_empty, parse_embedded_json, string, would_be_lost};
use super::messages::messages;
use crate::io::{Parsed, plain_text};

const SIDES: [&str; 2] = ["chosen", "rejected"];

pub fn is_a_pair(fields: &Fields) -> bool {
    SIDES.iter().all(|side| fields.has(side))
}

/// The fields of the chosen side and of the rejected one, each with a `completion` or an `output`.
pub fn sides(mut fields: Fields) -> Parsed<[Fields; 2]> {
    let mut answers = SIDES.map(|side| as_answer(fields.take(&[side]).unwrap_or_default()));
    if let Some(name) = ["completion", "output"].iter().find(|name| fields.0.get(**name).is_some_and(|x| !is_empty(x)))
    {
        return Err(would_be_lost(name));
    }
    // Some sets repeat the chosen conversation, and some have the prompt there.
    if let Some(all) = fields.take(MESSAGES).map(|all| parse_embedded_json(&all)).filter(|all| *all != answers[0])
        && fields.0.insert("prompt".into(), all).is_some()
    {
        return Err(would_be_lost("prompt"));
    }
    let is_asked = fields.has("prompt") || fields.has("instruction");
    match &mut answers {
        [Value::Array(chosen), Value::Array(rejected)] if !is_asked || !starts_with_an_answer(chosen)? => {
            let prompt = take_common_messages(chosen, rejected)?;
            if let Some(given) = fields.0.insert("prompt".into(), prompt.clone())
                && !is_within(&given, &prompt)?
            {
                return Err("its `prompt` is not the one that `chosen` and `rejected` begin with".into());
            }
        }
        [chosen, rejected] if !is_asked => {
            let texts = [string(chosen, SIDES[0])?, string(rejected, SIDES[1])?];
            let (prompt, _) = texts[0].split_at(common_beginning(&texts[0], &texts[1]));
            [*chosen, *rejected] = [0, 1].map(|side| json!(texts[side][prompt.len()..]));
            fields.0.insert("prompt".into(), json!(prompt));
        }
        _ => {}
    }
    if !fields.has("prompt") && answers.iter().any(Value::is_array) {
        let question = fields.instruction()?.content;
        fields.0.insert("prompt".into(), json!(question));
    }
    let name = if fields.has("prompt") { "completion" } else { "output" };
    Ok(answers.map(|answer| {
        let mut side = fields.clone();
        side.0.insert(name.into(), answer);
        side
    }))
}

/// A list of messages if it is that or one message, even in a table's cell. Otherwise it is a text.
fn as_answer(value: Value) -> Value {
    let list = match parse_embedded_json(&value) {
        message @ Value::Object(_) => json!([message]),
        other => other,
    };
    let is_a_chat = messages(&list).is_ok_and(|all| !all.is_empty());
    if is_a_chat || !value.is_string() { list } else { value }
}

fn starts_with_an_answer(turns: &[Value]) -> Parsed<bool> {
    Ok(messages(&json!(turns))?.first().is_some_and(|first| first.role == "assistant"))
}

/// Each keeps at least its last message.
fn take_common_messages(chosen: &mut Vec<Value>, rejected: &mut Vec<Value>) -> Parsed<Value> {
    let first = messages(&json!(chosen))?;
    let second = messages(&json!(rejected))?;
    let most = first.len().min(second.len()).saturating_sub(1);
    let common = first.iter().zip(&second).take(most).take_while(|(own, other)| own == other).count();
    if common == 0 || [&first, &second].iter().any(|side| side[common].role != "assistant") {
        return Err("`chosen` and `rejected` must begin with the same prompt, and then have an answer each".into());
    }
    rejected.drain(..common);
    Ok(chosen.drain(..common).collect())
}

/// Whether the prompt that is `given` adds nothing to the messages that were `found`.
fn is_within(given: &Value, found: &Value) -> Parsed<bool> {
    let found = messages(found)?;
    Ok(match given.as_str().map(plain_text) {
        Some(text) => {
            found.iter().any(|message| (message.content.clone() + &message.parts.concat()).contains(text.trim()))
        }
        None => found.starts_with(&messages(given)?),
    })
}

/// Its length in bytes. As in `trl`, a space at its end goes with the answers.
fn common_beginning(first: &str, second: &str) -> usize {
    let common = first.chars().zip(second.chars()).take_while(|(own, other)| own == other);
    let beginning = &first[..common.map(|(letter, _)| letter.len_utf8()).sum()];
    beginning.strip_suffix(' ').unwrap_or(beginning).len()
}
