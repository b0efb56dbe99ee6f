//! Adding tokens to a tokenizer.

use tokenizers::AddedToken;

use super::{TOKENIZER_FILE, Tokenizer, failed};
use crate::{Error, Result};

const OP: &str = "with_new_tokens";

/// A token that a tokenizer has been given, for [`LanguageModel::add_tokens`](crate::models::LanguageModel::add_tokens).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewToken {
    /// Its id.
    pub id: i32,
    /// The tokens that its text was before.
    pub pieces: Vec<i32>,
}

impl Tokenizer {
    /// Makes each of `texts` one token, in the files that are saved too. It also gives those that were not a token already.
    pub fn with_new_tokens(self, texts: &[impl AsRef<str>]) -> Result<(Self, Vec<NewToken>)> {
        let mut new: Vec<&str> = Vec::new();
        for text in texts.iter().map(|text| text.as_ref().trim_matches(' ')) {
            if text.trim().is_empty() {
                return Err(Error::invalid(OP, "a new token cannot be blank"));
            }
            if let Some(id) = self.token_id(text) {
                // A byte-level vocabulary spells its bytes with letters such as `é`, and a second token cannot have that spelling.
                if self.decode(&[id]).is_ok_and(|own| !own.is_empty() && own.trim() != text) {
                    return Err(Error::invalid(OP, format!("{text:?} is how this vocabulary spells another token")));
                }
            } else if !new.contains(&text) {
                new.push(text);
            }
        }
        if new.is_empty() {
            return Ok((self, Vec::new()));
        }
        let mut extended = self.clone();
        extended
            .inner
            .add_tokens(&Vec::from_iter(new.iter().map(|&text| AddedToken::from(text, false).normalized(false))));
        extended.files.insert(TOKENIZER_FILE.into(), extended.inner.to_string(false).map_err(failed(OP))?);
        let mut tokens = Vec::new();
        for text in new {
            let pieces = self.encode(text)?;
            let id = extended.token_id(text).filter(|_| !pieces.is_empty());
            tokens.push(NewToken {
                id: id.ok_or_else(|| Error::invalid(OP, format!("{text:?} cannot be a token")))?,
                pieces,
            });
        }
        Ok((extended, tokens))
    }
}
