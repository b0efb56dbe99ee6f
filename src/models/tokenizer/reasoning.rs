//! The tags around a model's reasoning and tool calls.

use super::{Message, harmony};

/// What a message's reasoning may be called. Templates read the first two.
pub const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub const THINK_END: &str = "</think>";

struct ThoughtTags {
    start: &'static str,
    end: &'static str,
}

const THOUGHT_TAGS: [ThoughtTags; 3] = [
    ThoughtTags { start: "<think>", end: THINK_END },
    ThoughtTags { start: "<|channel>thought", end: "<channel|>" },
    ThoughtTags { start: "[THINK]", end: "[/THINK]" },
];

/// Gemma 4's tags, which its `tokenizer.json` calls special, and llama.cpp's converter makes visible.
pub const GEMMA4_TAGS: [&str; 7] =
    ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];

/// Whether a token's text is that of a tag of reasoning or of a tool call.
pub fn is_tag(token: &str) -> bool {
    let words = ["think", "thought", "reason", "channel", "tool", "function", "python_tag"];
    let lower = token.to_lowercase();
    GEMMA4_TAGS.contains(&token) || words.iter().any(|word| lower.contains(word))
}

/// What a model's reply says after any thought that it has closed.
pub fn without_reasoning(reply: &str) -> &str {
    let mut ends = THOUGHT_TAGS.iter().map(|tags| tags.end).chain([harmony::FINAL]);
    ends.find_map(|end| reply.rsplit_once(end)).map_or(reply, |(_, answer)| answer)
}

pub fn opens_a_thought(prompt: &str) -> bool {
    THOUGHT_TAGS.iter().any(|tags| prompt.trim_end().ends_with(tags.start))
}

pub fn has_reasoning(message: &Message) -> bool {
    let in_fields = REASONING_KEYS.iter().filter_map(|key| message.fields.get(*key)?.as_str());
    let texts = message.parts.iter().chain([&message.content]);
    let in_texts = texts.filter_map(|text| split_thought(text)).map(|(thought, _)| thought);
    in_fields.chain(in_texts).any(|thought| !thought.trim().is_empty())
}

/// The reasoning in an answer's text, if it is in other tags than `<think>`, which templates take apart themselves.
pub fn thought_in_other_tags(message: &Message) -> Option<&str> {
    let (thought, _) = split_thought(&message.content)?;
    (message.is_answer() && !message.content.contains(THINK_END)).then_some(thought)
}

/// Whether a reply has ended a thought.
pub fn closes_a_thought(reply: &str) -> bool {
    THOUGHT_TAGS.iter().any(|tags| reply.contains(tags.end))
}

/// Moves the reasoning at the start of an answer's text into its `reasoning_content`.
pub fn move_thought_to_field(message: &mut Message) {
    let has_field = REASONING_KEYS.iter().any(|key| message.fields.contains_key(*key));
    if message.role == "assistant"
        && !has_field
        && let Some((thought, answer)) = split_thought(&message.content)
    {
        message.fields.insert(REASONING_KEYS[0].into(), thought.into());
        message.content = answer.into();
    }
}

/// The reasoning, and the answer after it. The opening tag may have been in the prompt.
fn split_thought(text: &str) -> Option<(&str, &str)> {
    if let Some(parts) = harmony::split(text) {
        return Some(parts);
    }
    THOUGHT_TAGS.iter().find_map(|tags| {
        let (thought, answer) = text.split_once(tags.end)?;
        let thought = thought.trim_start().strip_prefix(tags.start).unwrap_or(thought);
        (!thought.contains(tags.start)).then(|| (thought.trim(), answer.trim_start_matches('\n')))
    })
}
