//! Text from tokens as they come.

use std::ops::Deref;

use super::{Tokenizer, failed};
use crate::Result;

/// Decodes a token at a time. A token's text depends on those before it: it may begin with a space, or finish a
/// character.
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
}

impl<T: Deref<Target = Tokenizer> + Clone> TextStream<T> {
    /// [`Tokenizer::stream`], for a tokenizer behind any pointer, such as an `Arc`.
    pub fn new(tokenizer: T, prompt: &[i32]) -> Self {
        let ids = prompt.iter().map(|&token| token as u32).collect();
        Self { ids, prefix: tokenizer.decode(prompt).unwrap_or_default(), shown: prompt.len(), tokenizer }
    }

    /// The text that `token` completes, which may be none.
    pub fn push(&mut self, token: i32) -> Result<String> {
        let Self { tokenizer, ids, prefix, shown } = self;
        match tokenizers::step_decode_stream(&tokenizer.inner, vec![token as u32], true, ids, prefix, shown) {
            Ok(text) => Ok(text.unwrap_or_default()),
            // A stray byte can change the text that has already been returned.
            Err(_) => self.finish(),
        }
    }

    /// The text that has been held back, such as part of a character.
    pub fn finish(&mut self) -> Result<String> {
        let decode = |ids: &[u32]| self.tokenizer.inner.decode(ids, true).map_err(failed("TextStream"));
        let rest = match decode(&self.ids)?.strip_prefix(&self.prefix) {
            Some(rest) => rest.to_owned(),
            None => decode(&self.ids[self.shown..])?,
        };
        *self = Self::new(self.tokenizer.clone(), &[]);
        Ok(rest)
    }
}
