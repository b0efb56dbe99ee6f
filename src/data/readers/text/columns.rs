//! Giving a file's columns the names of an example's fields.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use super::fields::MESSAGES;
use crate::data::report::some_of;
use crate::io::Parsed;
use crate::setting::COLUMNS;

/// The fields that a column can become.
#[rustfmt::skip]
const TARGETS: &[&str] = &[
    "text", "prompt", "completion", "messages", "instruction", "input", "output", "system", "tools", "documents",
    "chat_template_kwargs", "chosen", "rejected", "label", "answer", "response", "conversations", "context",
];

/// Which of the data's columns hold which fields, as in `prompt=question,completion=answer`. `NAME=` leaves a column out.
///
/// ```
/// let columns: tilegrad::data::Columns = "prompt=question,completion=answer".parse()?;
/// # Ok::<(), String>(())
/// ```
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct Columns(BTreeMap<String, String>);

fn key(name: &str) -> String {
    name.trim().to_lowercase()
}

impl Columns {
    /// Each pair is a field, and then its column.
    pub fn new<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self, String> {
        let mut columns = BTreeMap::new();
        for (field, column) in pairs {
            if !TARGETS.contains(&&*key(field)) && !column.trim().is_empty() {
                let fields = TARGETS.join(", ");
                return Err(format!("{field:?} is not a field; the field comes first, and is one of {fields}"));
            }
            if columns.insert(key(field), column.trim().to_owned()).is_some() {
                return Err(format!("the field {field:?} is given twice"));
            }
        }
        Ok(Self(columns))
    }

    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The columns that it reads.
    pub(super) fn sources(&self) -> impl Iterator<Item = &str> {
        self.0.values().map(String::as_str).filter(|column| !column.is_empty())
    }

    /// Those of them that `object` lacks.
    pub(super) fn absent_from<'a>(&'a self, object: &Value) -> impl Iterator<Item = &'a str> {
        let names = Vec::from_iter(names_of(object).map(|name| key(name)));
        self.sources().filter(move |column| !names.contains(&key(column)))
    }

    /// The JSON of an object, with its columns renamed. Numbers keep their spelling.
    pub(super) fn apply(&self, json: &str) -> String {
        let Ok(given) = serde_json::from_str::<BTreeMap<String, &RawValue>>(json) else { return json.to_owned() };
        // Some sets also have the whole example as a chat, which would be read in place of the chosen columns.
        let is_chosen = |field: &&str| self.0.get(*field).is_some_and(|column| !column.is_empty());
        let replaces_chat = ["text", "prompt", "instruction"].iter().chain(MESSAGES).any(is_chosen);
        let is_taken = |name: &str| {
            let name = key(name);
            let is_replaced = self.0.contains_key(&name) || (replaces_chat && MESSAGES.contains(&&*name));
            is_replaced || self.sources().any(|column| key(column) == name)
        };
        let mut renamed = BTreeMap::from_iter(given.iter().filter(|(name, _)| !is_taken(name)));
        for (field, column) in self.0.iter().filter(|(_, column)| !column.is_empty()) {
            renamed.extend(given.iter().find(|(name, _)| key(name) == key(column)).map(|(_, value)| (field, value)));
        }
        serde_json::to_string(&renamed).unwrap_or_default()
    }
}

impl FromStr for Columns {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let pairs: Option<Vec<_>> = text.split(',').map(|pair| pair.split_once('=')).collect();
        Self::new(pairs.ok_or("expected FIELD=COLUMN, as in prompt=question,completion=answer")?)
    }
}

impl fmt::Display for Columns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(|(field, column)| format!("{field}={column}"))).join(","))
    }
}

fn names_of(object: &Value) -> impl Iterator<Item = &String> {
    object.as_object().into_iter().flat_map(|fields| fields.keys())
}

pub fn no_such_column<T>(column: &str, object: &Value) -> Parsed<T> {
    Err(format!("{COLUMNS} names {column:?}, and there is no such column, only {}", some_of(names_of(object))))
}

/// The end of the error for an `object` whose fields are unknown: its own, and a guess at what they hold. `answer_field` is the
/// field that its answer should become.
pub fn suggestion(object: &Value, answer_field: &str) -> String {
    const QUESTIONS: [&str; 7] = ["prompt", "question", "query", "problem", "instruction", "input", "source"];
    const ANSWERS: [&str; 8] = ["completion", "answer", "response", "output", "solution", "target", "reply", "summary"];
    let all = Vec::from_iter(names_of(object));
    let is_an_id = |name: &str| name == "id" || name.ends_with("_id");
    let texts = Vec::from_iter(all.iter().copied().filter(|name| object[name].is_string() && !is_an_id(&key(name))));
    let may_be_either =
        |name: &&String| !object[name].is_object() && !is_an_id(&key(name)) && !key(name).contains("system");
    let find = |is_it: &dyn Fn(&str) -> bool| all.iter().copied().filter(may_be_either).find(|name| is_it(&key(name)));
    let named = |words: &[&str]| {
        let exact = words.iter().find_map(|word| find(&|name| name == *word));
        exact.or_else(|| words.iter().find_map(|word| find(&|name| name.contains(word))))
    };
    let other_than = |taken: Option<&String>| texts.iter().copied().find(|name| Some(*name) != taken);
    let question = named(&QUESTIONS).or(other_than(named(&ANSWERS)));
    let answer = named(&ANSWERS).filter(|answer| Some(*answer) != question).or(other_than(question));
    let is_a_message = |item: &Value| ["role", "from"].iter().any(|name| item.get(name).is_some());
    let chat = all.iter().find(|name| is_a_message(&object[name][0]));
    if let Some(list) =
        all.iter().find(|name| object[name][0].is_object()).filter(|_| chat.is_none() && texts.len() < 2)
    {
        return format!("and this has {all:?}; if {list:?} is the list of examples, save that list alone");
    }
    let guess = match (chat, question, answer) {
        (Some(chat), ..) => vec![("messages", *chat)],
        (_, Some(question), Some(answer)) => vec![("prompt", question), (answer_field, answer)],
        (_, Some(only), None) | (_, None, Some(only)) => {
            vec![(if answer_field == "answer" { "prompt" } else { "text" }, only)]
        }
        (None, None, None) => Vec::new(),
    };
    let renames = guess.iter().filter(|(field, column)| *field != key(column));
    let renames = Vec::from_iter(renames.map(|(field, column)| format!("{field}={column}"))).join(",");
    if renames.is_empty() {
        return format!("and this has {all:?}");
    }
    format!("and this has {all:?}; say which is which, as in {}", COLUMNS.set_to(renames))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_likeliest_columns_are_suggested() {
        for (object, right) in [
            (json!({ "system_prompt": "a", "question": "b", "answer": "c" }), "prompt=question,completion=answer"),
            (json!({ "prompt_id": "a", "query": "b", "answers": {}, "reply": "c" }), "prompt=query,completion=reply"),
            (json!({ "id": 1, "dialog": [{ "role": "user" }] }), "messages=dialog"),
            (json!({ "version": "1", "data": [{ "text": "a" }] }), "save that list alone"),
        ] {
            let found = suggestion(&object, "completion");
            assert!(found.contains(right), "{found}");
        }
    }
}
