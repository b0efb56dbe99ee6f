//! One conversation in a model's template: its text, and where the answers are in it.

use std::collections::BTreeMap;
use std::ops::Range;

use minijinja::Value;
use serde_json::{Map, Value as Json, json};

use super::marks::{Rendered, common_prefix_bytes, marked};
use super::reasoning::{REASONING_KEYS, THINK_END};
use super::template::{OP, Template};
use super::{Chat, Message};
use crate::setting::CHAT_TEMPLATE;
use crate::{Error, Result};

pub struct Conversation<'a> {
    /// The text of the token that it starts with, whether or not the template writes that.
    pub bos: Option<&'a str>,
    /// Whether training must show each answer after its own generation prompt, even if that takes a text for each.
    pub shows_each_prompt: bool,
    /// Whether the template gives only the last answer a token that stops generation.
    pub stops_only_at_the_end: bool,
    template: Template<'a>,
    messages: &'a [Message],
    variables: BTreeMap<String, Value>,
    /// The messages as the template gets them: as they are, and with marks.
    plain: Vec<Value>,
    marked: Vec<Value>,
    /// For each mark, the text that it is in.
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
    ToolCall,
}

/// A text to train on, and the byte ranges of it that count in the loss.
pub struct TrainingText {
    pub text: String,
    pub answers: Vec<Range<usize>>,
    /// Whether the ranges are known exactly, and were not found by comparing two renderings.
    pub is_exact: bool,
}

/// How a rendered conversation ends: `add_generation_prompt` in `transformers`.
#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    LastMessage,
    GenerationPrompt,
}

impl<'a> Conversation<'a> {
    pub fn new(template: Template<'a>, chat: &'a Chat, special_tokens: Map<String, Json>) -> Self {
        let absent = ["tools", "documents"].map(|name| (name.to_owned(), Json::Null));
        let variables = absent.into_iter().chain(special_tokens).chain(chat.variables.clone());
        let variables = variables.map(|(name, value)| (name, Value::from_serialize(value))).collect();
        let mut conversation = Self {
            bos: None,
            shows_each_prompt: false,
            stops_only_at_the_end: false,
            template,
            messages: &chat.messages,
            variables,
            plain: Vec::new(),
            marked: Vec::new(),
            pieces: Vec::new(),
        };
        let in_parts =
            chat.messages.iter().any(|message| !message.parts.is_empty()) && conversation.takes_content_parts();
        for (place, message) in chat.messages.iter().enumerate() {
            conversation.plain.push(as_value(message, in_parts, |text, _| text.to_owned()));
            conversation.marked.push(as_value(message, in_parts, |text, kind| {
                let Some(with_mark) = marked(text, conversation.pieces.len()) else { return text.to_owned() };
                conversation.pieces.push(Piece { message: place, kind });
                with_mark
            }));
        }
        conversation
    }

    /// Whether the template reads a list of content parts, and does not just print it.
    fn takes_content_parts(&self) -> bool {
        let turn = |role| json!({ "role": role, "content": [{ "type": "text", "text": "\u{e000}", "\u{e001}": 0 }] });
        let messages = ["user", "assistant"].map(|role| Value::from_serialize(turn(role)));
        let text = self.render_plain(&messages, Ending::LastMessage);
        text.is_ok_and(|text| text.matches('\u{e000}').count() == 2 && !text.contains('\u{e001}'))
    }

    fn render(&self, messages: Vec<Value>, ending: Ending, marks_generation: bool) -> Result<String> {
        let add_generation_prompt = ending == Ending::GenerationPrompt;
        let context = minijinja::context! { messages, add_generation_prompt, marks_generation };
        let text =
            self.template.render(minijinja::value::merge_maps([Value::from(self.variables.clone()), context]))?;
        Ok(match self.bos {
            Some(bos) if !text.starts_with(bos) => format!("{bos}{text}"),
            _ => text,
        })
    }

    pub fn text(&self, ending: Ending) -> Result<String> {
        self.render_plain(&self.plain, ending)
    }

    fn render_plain(&self, messages: &[Value], ending: Ending) -> Result<String> {
        let marks_generation = false;
        self.render(messages.to_vec(), ending, marks_generation)
    }

    fn render_marked(&self, turns: impl IntoIterator<Item = usize>, ending: Ending) -> Result<Rendered> {
        let messages = Vec::from_iter(turns.into_iter().map(|turn| self.marked[turn].clone()));
        let marks_generation = true;
        Ok(Rendered::read(&self.render(messages, ending, marks_generation)?))
    }

    /// [`render_marked`](Self::render_marked) for the first `count` messages, checking that the marks change nothing.
    fn render_checked(&self, count: usize, ending: Ending) -> Result<Rendered> {
        let text = self.render_plain(&self.plain[..count], ending)?;
        let rendered = self.render_marked(0..count, ending)?;
        let cause = "the model's chat template rewrites the messages' text, so the answers cannot be found in it";
        if rendered.text == text { Ok(rendered) } else { Err(Error::invalid(OP, cause)) }
    }

    /// The conversation with the generation prompt at its end.
    pub fn prompt(&self) -> Result<String> {
        let text = self.text(Ending::GenerationPrompt)?;
        let count = self.messages.len();
        // An earlier answer may be reasoning from start to end, in tags that only the template knows.
        let may_be_reasoning = |piece: &Piece| {
            let message = &self.messages[piece.message];
            message.role == "assistant" && !message.fields.contains_key("tool_calls")
        };
        if let Ok(rendered) = self.render_marked(0..count, Ending::GenerationPrompt)
            && rendered.text == text
            && let Some(piece) = self.dropped(&rendered, count, None).find(|piece| !may_be_reasoning(piece))
        {
            return Err(self.dropped_error(piece));
        }
        Ok(text)
    }

    /// The whole conversation. If the template writes some of it only at the end, as Mistral's does the system prompt
    /// and Qwen3's the reasoning, each answer gets a text of its own, after just the prompt that it will have in use.
    pub fn training_texts(&self) -> Result<Box<dyn Iterator<Item = Result<TrainingText>> + '_>> {
        let whole = self.render_checked(self.messages.len(), Ending::LastMessage)?;
        let answers = (0..self.messages.len()).filter(|&turn| self.messages[turn].is_answer());
        let is_needed = |piece: &Piece| piece.kind != Kind::Reasoning || self.messages[piece.message].is_answer();
        let has_all =
            self.pieces.iter().enumerate().all(|(mark, piece)| whole.marks.contains_key(&mark) || !is_needed(piece));
        let needs_its_own = |turn: usize| {
            (self.stops_only_at_the_end && turn + 1 < self.messages.len()) || self.loses_its_prompt(&whole, turn)
        };
        if has_all && !(self.shows_each_prompt && answers.clone().any(needs_its_own)) {
            return Ok(Box::new(std::iter::once(self.training_text(whole, answers.collect()))));
        }
        Ok(Box::new(answers.map(|turn| self.training_text_for_turn(turn))))
    }

    /// Whether the answer at `turn` follows its generation prompt as the last message, but not in the `whole` chat.
    fn loses_its_prompt(&self, whole: &Rendered, turn: usize) -> bool {
        let near = self.short_context(turn);
        let Ok(before) = self.render_marked(near.iter().copied(), Ending::GenerationPrompt) else { return false };
        let has_prompt = |rendered: &Rendered| {
            before.divergence_from(rendered, 0..self.marks_of(turn).start) == Some(before.text.len())
        };
        let through = || self.render_marked(near.into_iter().chain([turn]), Ending::LastMessage);
        !has_prompt(whole) && through().is_ok_and(|through| has_prompt(&through))
    }

    fn training_text_for_turn(&self, turn: usize) -> Result<TrainingText> {
        let through = self.render_checked(turn + 1, Ending::LastMessage)?;
        if self.dropped(&through, turn + 1, Some(turn)).next().is_none() {
            return self.training_text(through, vec![turn]);
        }
        let before = self.render_checked(turn, Ending::GenerationPrompt)?;
        let own = self.marks_of(turn).find(|mark| !through.marks.contains_key(mark)).map(|mark| self.pieces[mark]);
        if let Some(piece) = self.dropped(&before, turn, None).next().or(own) {
            return Err(self.dropped_error(piece));
        }
        let text = before.text.clone() + &through.text[self.answer_start(turn, &through, &before)..];
        Ok(TrainingText { answers: std::iter::once(before.text.len()..text.len()).collect(), text, is_exact: true })
    }

    fn training_text(&self, whole: Rendered, turns: Vec<usize>) -> Result<TrainingText> {
        if whole.generated.is_empty() {
            let answers = turns.into_iter().map(|turn| self.answer_range(&whole, turn)).collect::<Result<_>>()?;
            return Ok(TrainingText { text: whole.text, answers, is_exact: false });
        }
        // A `{% generation %}` block belongs to the message whose mark is in it, or else to the
        // assistant's turn before the next mark.
        let by_place: BTreeMap<usize, usize> =
            whole.marks.iter().filter_map(|(&mark, &at)| Some((at, self.pieces.get(mark)?.message))).collect();
        let is_in_loss = |block: &Range<usize>| {
            let end = match by_place.range(block.start + 1..).next() {
                Some((&at, &message)) => message + usize::from(at <= block.end),
                None => turns.last().max(by_place.values().max()).map_or(0, |last| last + 1),
            };
            let owner = self.messages[..end].iter().rposition(|message| message.role == "assistant");
            owner.is_some_and(|turn| turns.binary_search(&turn).is_ok())
        };
        Ok(TrainingText {
            answers: whole.generated.into_iter().filter(is_in_loss).collect(),
            text: whole.text,
            is_exact: true,
        })
    }

    /// From the end of the generation prompt for `turn` to the end of the turn. Both are found in a short conversation
    /// that ends with it, so that the time does not grow with the square of the turns.
    fn answer_range(&self, whole: &Rendered, turn: usize) -> Result<Range<usize>> {
        let near = self.short_context(turn);
        let before = match self.render_marked(near.iter().copied(), Ending::GenerationPrompt) {
            // Many templates fail on an empty conversation.
            Err(_) if turn == 0 => Rendered::default(),
            outcome => outcome?,
        };
        let through = self.render_marked(near.into_iter().chain([turn]), Ending::LastMessage)?;
        let start = self.answer_start(turn, whole, &before);
        let end = whole.divergence_from(&through, self.marks_of(turn)).unwrap_or_else(|| {
            let answer = &through.text[self.answer_start(turn, &through, &before)..];
            start + common_prefix_bytes(&whole.text[start..], answer)
        });
        Ok(start..end)
    }

    /// The system prompt, the last question, and what has come since the assistant last spoke.
    fn short_context(&self, turn: usize) -> Vec<usize> {
        let is_system = |message: &&Message| ["system", "developer"].contains(&&*message.role);
        let head = self.messages[..turn].iter().take_while(is_system).count();
        let last = |role: &str, from: usize| (from..turn).rfind(|&place| self.messages[place].role == role);
        let question = last("user", head).unwrap_or(head);
        let recent = last("assistant", question).unwrap_or(question);
        (0..head).chain((question..recent).take(1)).chain(recent..turn).collect()
    }

    fn answer_start(&self, turn: usize, rendered: &Rendered, before: &Rendered) -> usize {
        let from_a_mark = rendered.divergence_from(before, 0..self.marks_of(turn).start);
        from_a_mark.unwrap_or_else(|| common_prefix_bytes(&rendered.text, &before.text))
    }

    fn marks_of(&self, turn: usize) -> Range<usize> {
        let first_of = |turn: usize| self.pieces.partition_point(|piece| piece.message < turn);
        first_of(turn)..first_of(turn + 1)
    }

    /// The texts of the first `count` messages that are not in `rendered`. Only the `answer`'s reasoning has to be there.
    fn dropped(&self, rendered: &Rendered, count: usize, answer: Option<usize>) -> impl Iterator<Item = Piece> {
        let is_needed = move |piece: &Piece| {
            piece.message < count && (piece.kind != Kind::Reasoning || Some(piece.message) == answer)
        };
        let absent = self.pieces.iter().enumerate().filter(|(mark, _)| !rendered.marks.contains_key(mark));
        absent.map(|(_, piece)| *piece).filter(is_needed)
    }

    fn dropped_error(&self, Piece { message, kind }: Piece) -> Error {
        let part = match kind {
            Kind::Text => "text",
            Kind::Reasoning => "reasoning (its reasoning_content or <think> part)",
            Kind::ToolCall => "tool_calls",
        };
        let number = message + 1;
        let role = &self.messages[message].role;
        left_out(format_args!("the {part} of message {number}, whose role is `{role}`"))
    }
}

/// The error for a `part` of a chat that the template does not show.
pub fn left_out(part: std::fmt::Arguments) -> Error {
    let other = CHAT_TEMPLATE.set_to("chatml");
    Error::invalid(
        OP,
        format_args!("the model's chat template leaves out {part}; give one that shows it, such as {other}"),
    )
}

/// A message as a mapping, with each of its texts passed through `rewrite`, which is told its kind.
fn as_value(message: &Message, in_parts: bool, mut rewrite: impl FnMut(&str, Kind) -> String) -> Value {
    let mut fields = Map::from_iter([("role".to_owned(), json!(message.role)), ("content".to_owned(), Json::Null)]);
    fields.extend(message.fields.clone());
    if let Some(reasoning) = REASONING_KEYS.iter().find_map(|name| message.fields.get(*name)?.as_str()) {
        let reasoning = json!(rewrite(reasoning, Kind::Reasoning));
        fields.extend(REASONING_KEYS.iter().map(|name| (name.to_string(), reasoning.clone())));
    }
    let mut rewrite_content = |text: &str| match text.rsplit_once(THINK_END).filter(|_| message.role == "assistant") {
        Some((thought, answer)) => rewrite(thought, Kind::Reasoning) + THINK_END + &rewrite(answer, Kind::Text),
        None => rewrite(text, Kind::Text),
    };
    fields["content"] = if in_parts && !message.parts.is_empty() {
        message.parts.iter().map(|part| json!({ "type": "text", "text": rewrite_content(part) })).collect()
    } else {
        json!(rewrite_content(&(message.content.clone() + &message.parts.concat())))
    };
    for call in fields.get_mut("tool_calls").and_then(Json::as_array_mut).into_iter().flatten() {
        let pointer = if call.get("function").is_some() { "/function/name" } else { "/name" };
        if let Some(Json::String(name)) = call.pointer_mut(pointer) {
            *name = rewrite(name, Kind::ToolCall);
        }
    }
    Value::from_serialize(fields)
}
