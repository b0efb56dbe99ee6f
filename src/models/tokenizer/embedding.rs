//! Whether a model's embedding has a row for each token.

use super::{Message, Tokenizer};
use crate::{Error, Result};

impl Tokenizer {
    /// [`check_embedding`](Self::check_embedding), for the tokens that frame every text and every chat.
    pub fn check_embedding_for_chats(&self, rows: usize) -> Result<()> {
        let chat = self.chat_example(&[Message::new("user", "a"), Message::new("assistant", "b")]);
        self.check_embedding(rows, &self.encode_with_special_tokens("")?)?;
        self.check_embedding(rows, &chat.map_or(Vec::new(), |example| example.tokens))
    }

    /// Fails if an embedding of so many `rows` lacks one of `tokens`, or a part of the ordinary vocabulary. It may lack
    /// an added token that is not used, as a Gemma 3 for text lacks the token for images.
    pub fn check_embedding(&self, rows: usize, tokens: &[i32]) -> Result<()> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut past_the_end = (rows..self.inner.get_vocab_size(false)).map(|id| id as u32);
        let used = tokens.iter().map(|&token| token as u32).find(|&id| id as usize >= rows);
        let Some(id) = used.or_else(|| past_the_end.find(|id| !added.contains_key(id))) else { return Ok(()) };
        let advice = if added.contains_key(&id) {
            "it was added to the tokenizer, and the embedding was not resized"
        } else {
            "the tokenizer may be another model's"
        };
        Err(Error::job(format_args!(
            "the tokenizer has {} tokens, and the model's embedding only {rows} (vocab_size), so it lacks token {id}, \
             {:?}: {advice}",
            self.inner.get_vocab_size(true),
            self.inner.id_to_token(id).unwrap_or_default()
        )))
    }
}
