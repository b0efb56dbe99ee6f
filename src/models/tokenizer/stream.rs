//! Text from tokens as they come.

use std::ops::Deref;

use super::conversation::Ending;
use super::{Message, Tokenizer, failed, harmony, reasoning};
use crate::Result;

/// Decodes a token at a time. A token's text depends on those before it: it may begin with a space, or finish a
/// character. Special tokens have no text, but for the tags of reasoning and tool calls.
///
/// ```
/// let tokenizer = tilegrad::models::Tokenizer::bytes()?;
/// let mut stream = tokenizer.stream(&[110]);
/// assert_eq!([stream.push(195)?, stream.push(169)?, stream.finish()?], ["", "é", ""]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct TextStream<T> {
    tokenizer: T,
    /// The latest tokens. The first `shown` of them have been returned, as `prefix`.
    ids: Vec<u32>,
    prefix: String,
    shown: usize,
}

impl Tokenizer {
    /// A decoder of the tokens that follow `prompt`.
    pub fn stream(&self, prompt: &[i32]) -> TextStream<&Self> {
        TextStream::new(self, prompt)
    }

    /// Whether `token` was added to the vocabulary as a whole, special or not.
    pub(in crate::models) fn is_added(&self, token: i32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&(token as u32))
    }

    /// The text of a special token.
    fn special(&self, id: u32) -> Option<&str> {
        let added = self.inner.get_added_vocabulary();
        let token = added.get_added_tokens_decoder().get(&id)?;
        added.is_special_token(&token.content).then_some(&token.content)
    }

    /// Whether a special token is a part of what a model says. It is if its name tells so, or if a template knows it and
    /// does not frame a plain chat with it.
    fn is_said(&self, token: &str) -> bool {
        if harmony::TAGS.contains(&token) && self.templates.values().any(|source| harmony::is_used_by(source)) {
            return true;
        }
        let turns = ["system", "user", "assistant"].map(|role| Message::new(role, "a"));
        let is_content = |source: &String| {
            let plain = [&turns[..], &turns[1..]].map(|turns| self.probe(source, turns, Ending::LastMessage));
            !plain.iter().flatten().any(|text| text.contains(token))
        };
        reasoning::is_tag(token) || self.templates.values().filter(|source| source.contains(token)).any(is_content)
    }
}

impl<T: Deref<Target = Tokenizer> + Clone> TextStream<T> {
    /// [`Tokenizer::stream`], for a tokenizer behind any pointer, such as an `Arc`.
    pub fn new(tokenizer: T, prompt: &[i32]) -> Self {
        let ids = prompt.iter().map(|&token| token as u32).filter(|&id| tokenizer.special(id).is_none());
        let ids = Vec::from_iter(ids);
        Self { prefix: tokenizer.decode(prompt).unwrap_or_default(), shown: ids.len(), ids, tokenizer }
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: i32) -> Result<String> {
        let Self { tokenizer, ids, prefix, shown } = self;
        if tokenizer.special(token as u32).is_some_and(|text| !tokenizer.is_said(text)) {
            return Ok(String::new());
        }
        match tokenizers::step_decode_stream(&tokenizer.inner, vec![token as u32], false, ids, prefix, shown) {
            Ok(text) => Ok(text.unwrap_or_default()),
            // A stray byte can change the text that has already been returned.
            Err(_) => self.finish(),
        }
    }

    /// The text that has been held back, such as part of a character.
    pub fn finish(&mut self) -> Result<String> {
        let decode = |ids: &[u32]| self.tokenizer.inner.decode(ids, false).map_err(failed("TextStream"));
        let rest = match decode(&self.ids)?.strip_prefix(&self.prefix) {
            Some(rest) => rest.to_owned(),
            None => decode(&self.ids[self.shown..])?,
        };
        *self = Self::new(self.tokenizer.clone(), &[]);
        Ok(rest)
    }
}
