//! A long text as examples.

use crate::Result;
use crate::models::{Example, Tokenizer};

#[derive(Clone, Copy)]
pub struct Splitter {
    /// The most labels in a piece.
    pub context: usize,
    /// What each piece starts with. Without it, a piece starts with the last token of the one before.
    pub bos: Option<i32>,
}

impl Splitter {
    /// Pieces in which every token but the first is a label once. The last may be short.
    pub fn pieces(self, tokens: &[i32]) -> Vec<Example> {
        let labels = tokens.get(1..).unwrap_or_default().chunks(self.context);
        let piece =
            |(labels, &before): (&[i32], &i32)| Example::new([&[self.bos.unwrap_or(before)], labels].concat(), 0);
        labels.zip(tokens.iter().step_by(self.context)).map(piece).collect()
    }
}

/// The token that `tokenizer` puts before a text, if it adds one.
pub fn added_bos(tokenizer: &Tokenizer) -> Result<Option<i32>> {
    let bare = tokenizer.encode("a")?;
    Ok(tokenizer.encode_with_special_tokens("a")?.first().copied().filter(|first| Some(first) != bare.first()))
}
