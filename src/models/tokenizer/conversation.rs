//! One conversation in a model's template: its text, and where the answers are in it.

use std::collections::BTreeMap;
use std::ops::Range;

use minijinja::Value;
use serde_json::{Map, Value as Json, json};

use super::marks::{END_OF_THOUGHT, Written, common_bytes, marked};
use super::template::{OP, Template};
use super::{Chat, Message};
use crate::{Error, Result};

/// What a message's reasoning may be called. Templates read the first two.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub struct Conversation<'a> {
    template: Template<'a>,
    messages: &'a [Message],
    variables: BTreeMap<String, Value>,
    /// The messages as the template gets them: as they are, and with marks.
    plain: Vec<Value>,
    marked: Vec<Value>,
    /// What each mark is in.
    pieces: Vec<Piece>,
}

#[derive(Clone, Copy)]
struct Piece {
    message: usize,
    kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Reasoning,
    /// The name in a tool call.
    Call,
}

/// A text to train on, and the parts of it that are learnt.
pub struct Lesson {
    pub text: String,
    pub answers: Vec<Range<usize>>,
    /// Whether the template itself has said where they are.
    pub is_exact: bool,
}

impl<'a> Conversation<'a> {
    pub fn new(template: Template<'a>, chat: &'a Chat, special_tokens: Map<String, Json>) -> Self {
        let absent = ["tools", "documents"].map(|name| (name.to_owned(), Json::Null));
        let variables = absent.into_iter().chain(special_tokens).chain(chat.variables.clone());
        let variables = variables.map(|(name, value)| (name, Value::from_serialize(value))).collect();
        let mut own = Self {
            template,
            messages: &chat.messages,
            variables,
            plain: Vec::new(),
            marked: Vec::new(),
            pieces: Vec::new(),
        };
        let in_parts = chat.messages.iter().any(|message| !message.parts.is_empty()) && own.takes_parts();
        for (place, message) in chat.messages.iter().enumerate() {
            own.plain.push(as_value(message, in_parts, |text, _| text.to_owned()));
            own.marked.push(as_value(message, in_parts, |text, kind| {
                let with_mark = marked(text, own.pieces.len());
                own.pieces.extend(with_mark.is_some().then_some(Piece { message: place, kind }));
                with_mark.unwrap_or_else(|| text.to_owned())
            }));
        }
        own
    }

    fn takes_parts(&self) -> bool {
        let turn = |role| json!({ "role": role, "content": [{ "type": "text", "text": "\u{e000}", "\u{e001}": 0 }] });
        let text =
            self.render(["user", "assistant"].map(|role| Value::from_serialize(turn(role))).into(), false, false);
        text.is_ok_and(|text| text.matches('\u{e000}').count() == 2 && !text.contains('\u{e001}'))
    }

    fn render(&self, messages: Vec<Value>, add_generation_prompt: bool, marks_generation: bool) -> Result<String> {
        let own = minijinja::context! { messages, add_generation_prompt, marks_generation };
        self.template.render(minijinja::value::merge_maps([Value::from(self.variables.clone()), own]))
    }

    fn write(&self, turns: impl IntoIterator<Item = usize>, add_generation_prompt: bool) -> Result<Written> {
        let messages = turns.into_iter().map(|turn| self.marked[turn].clone()).collect();
        Ok(Written::read(&self.render(messages, add_generation_prompt, true)?))
    }

    /// [`write`](Self::write) for the first `count` messages, once the marks are known to change nothing.
    fn write_exactly(&self, count: usize, add_generation_prompt: bool) -> Result<Written> {
        let text = self.render(self.plain[..count].to_vec(), add_generation_prompt, false)?;
        let written = self.write(0..count, add_generation_prompt)?;
        let cause = "the model's chat template rewrites the messages' text, so the answers cannot be found in it";
        if written.text == text { Ok(written) } else { Err(Error::invalid(OP, cause)) }
    }

    /// The text up to where the assistant begins to answer.
    pub fn prompt(&self) -> Result<String> {
        let text = self.render(self.plain.clone(), true, false)?;
        let count = self.messages.len();
        let written = self.write(0..count, true).ok().filter(|written| written.text == text);
        written.and_then(|written| self.dropped(&written, count, None)).map_or(Ok(text), |piece| Err(self.lacks(piece)))
    }

    /// The whole conversation. If the template writes some of it only at the end, as Mistral's does the system text and
    /// Qwen3's the reasoning, each answer gets a lesson of its own, after just the prompt that it will have in use.
    pub fn lessons(&self) -> Result<Box<dyn Iterator<Item = Result<Lesson>> + '_>> {
        let whole = self.write_exactly(self.messages.len(), false)?;
        let answers = (0..self.messages.len()).filter(|&turn| self.messages[turn].is_answer());
        let is_needed = |piece: &Piece| piece.kind != Kind::Reasoning || self.messages[piece.message].is_answer();
        if self.pieces.iter().enumerate().all(|(mark, piece)| whole.marks.contains_key(&mark) || !is_needed(piece)) {
            return Ok(Box::new(std::iter::once(self.lesson(whole, answers.collect()))));
        }
        Ok(Box::new(answers.map(|turn| self.lesson_of(turn))))
    }

    fn lesson_of(&self, turn: usize) -> Result<Lesson> {
        let through = self.write_exactly(turn + 1, false)?;
        if self.dropped(&through, turn + 1, Some(turn)).is_none() {
            return self.lesson(through, vec![turn]);
        }
        let before = self.write_exactly(turn, true)?;
        let own = self.marks_of(turn).find(|mark| !through.marks.contains_key(mark)).map(|mark| self.pieces[mark]);
        if let Some(piece) = self.dropped(&before, turn, None).or(own) {
            return Err(self.lacks(piece));
        }
        let text = before.text.clone() + &through.text[self.start_of(turn, &through, &before)..];
        Ok(Lesson { answers: std::iter::once(before.text.len()..text.len()).collect(), text, is_exact: true })
    }

    fn lesson(&self, whole: Written, turns: Vec<usize>) -> Result<Lesson> {
        if whole.generated.is_empty() {
            let answers = turns.into_iter().map(|turn| self.answer_in(&whole, turn)).collect::<Result<_>>()?;
            return Ok(Lesson { text: whole.text, answers, is_exact: false });
        }
        // A block is of the message whose mark is in it, or else of the assistant's turn before the next mark.
        let by_place: BTreeMap<usize, usize> =
            whole.marks.iter().filter_map(|(&mark, &at)| Some((at, self.pieces.get(mark)?.message))).collect();
        let is_in_loss = |block: &Range<usize>| {
            let end = match by_place.range(block.start + 1..).next() {
                Some((&at, &message)) => message + usize::from(at <= block.end),
                None => turns.last().map_or(0, |last| last + 1).max(by_place.values().max().map_or(0, |last| last + 1)),
            };
            let owner = self.messages[..end].iter().rposition(|message| message.role == "assistant");
            owner.is_some_and(|turn| turns.binary_search(&turn).is_ok())
        };
        Ok(Lesson {
            answers: whole.generated.into_iter().filter(is_in_loss).collect(),
            text: whole.text,
            is_exact: true,
        })
    }

    /// From where the prompt for `turn` would end, through the turn's closing. Those are found in a short conversation
    /// that ends with it, so that the time does not grow with the square of the turns.
    fn answer_in(&self, whole: &Written, turn: usize) -> Result<Range<usize>> {
        let near = self.lead_up_to(turn);
        let before = self
            .write(near.iter().copied(), true)
            .or_else(|error| if turn == 0 { Ok(Written::default()) } else { Err(error) })?;
        let through = self.write(near.into_iter().chain([turn]), false)?;
        let start = self.start_of(turn, whole, &before);
        let without_a_mark =
            || start + common_bytes(&whole.text[start..], &through.text[self.start_of(turn, &through, &before)..]);
        Ok(start..whole.parting_from(&through, self.marks_of(turn)).unwrap_or_else(without_a_mark))
    }

    /// The system text, the last question, and what has come since the assistant last spoke.
    fn lead_up_to(&self, turn: usize) -> Vec<usize> {
        let head = self.messages[..turn]
            .iter()
            .take_while(|message| ["system", "developer"].contains(&&*message.role))
            .count();
        let last = |role: &str, from: usize| (from..turn).rfind(|&place| self.messages[place].role == role);
        let question = last("user", head).unwrap_or(head);
        let recent = last("assistant", question).unwrap_or(question);
        (0..head).chain((question..recent).take(1)).chain(recent..turn).collect()
    }

    fn start_of(&self, turn: usize, written: &Written, before: &Written) -> usize {
        let from_a_mark = written.parting_from(before, 0..self.marks_of(turn).start);
        from_a_mark.unwrap_or_else(|| common_bytes(&written.text, &before.text))
    }

    fn marks_of(&self, turn: usize) -> Range<usize> {
        let first_of = |turn: usize| self.pieces.partition_point(|piece| piece.message < turn);
        first_of(turn)..first_of(turn + 1)
    }

    /// A text of the first `count` messages that is not in `written`. Only the `answer`'s reasoning has to be there.
    fn dropped(&self, written: &Written, count: usize, answer: Option<usize>) -> Option<Piece> {
        let is_needed =
            |piece: &Piece| piece.message < count && (piece.kind != Kind::Reasoning || Some(piece.message) == answer);
        self.pieces
            .iter()
            .enumerate()
            .find(|(mark, piece)| is_needed(piece) && !written.marks.contains_key(mark))
            .map(|(_, piece)| *piece)
    }

    fn lacks(&self, Piece { message, kind }: Piece) -> Error {
        let part = match kind {
            Kind::Text => "text",
            Kind::Reasoning => "reasoning (its reasoning_content or <think> part)",
            Kind::Call => "tool_calls",
        };
        let number = message + 1;
        let role = &self.messages[message].role;
        Error::invalid(
            OP,
            format_args!("the model's chat template leaves out the {part} of message {number}, whose role is `{role}`"),
        )
    }
}

/// A message as a mapping, with each of its texts passed through `rewrite`, which is told its kind.
fn as_value(message: &Message, in_parts: bool, mut rewrite: impl FnMut(&str, Kind) -> String) -> Value {
    let mut fields = Map::from_iter([("role".to_owned(), json!(message.role)), ("content".to_owned(), Json::Null)]);
    fields.extend(message.fields.clone());
    if let Some(reasoning) = REASONING.iter().find_map(|name| message.fields.get(*name)?.as_str()) {
        let reasoning = json!(rewrite(reasoning, Kind::Reasoning));
        fields.extend(REASONING.iter().map(|name| (name.to_string(), reasoning.clone())));
    }
    let mut said = |text: &str| match text.rsplit_once(END_OF_THOUGHT).filter(|_| message.role == "assistant") {
        Some((thought, answer)) => rewrite(thought, Kind::Reasoning) + END_OF_THOUGHT + &rewrite(answer, Kind::Text),
        None => rewrite(text, Kind::Text),
    };
    fields["content"] = match in_parts && !message.parts.is_empty() {
        true => message.parts.iter().map(|part| json!({ "type": "text", "text": said(part) })).collect(),
        false => json!(said(&(message.content.clone() + &message.parts.concat()))),
    };
    for call in fields.get_mut("tool_calls").and_then(Json::as_array_mut).into_iter().flatten() {
        let pointer = if call.get("function").is_some() { "/function/name" } else { "/name" };
        if let Some(Json::String(name)) = call.pointer_mut(pointer) {
            *name = rewrite(name, Kind::Call);
        }
    }
    Value::from_serialize(fields)
}
