//! Between text and tokens.

use std::fmt;
use std::path::Path;

use serde_json::json;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::{TOKENIZER_FILE, write_text};
use crate::{Error, Result};

/// Text is encoded in pieces of about this many bytes, since an encoding is a hundred times its text's size.
const PIECE: usize = 1 << 16;
const END_OF_TEXT: &str = "<|endoftext|>";

/// A Hugging Face tokenizer.
///
/// ```
/// let tokenizer = tilegrad::models::Tokenizer::bytes()?;
/// assert_eq!(tokenizer.encode("né")?, [110, 195, 169]);
/// assert_eq!(tokenizer.decode(&[110, 195, 169])?, "né");
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// Reads `tokenizer.json` in `folder`.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(TOKENIZER_FILE);
        let bytes = std::fs::read(&path).map_err(|error| Error::file(&path, error))?;
        let damaged = |error| Error::file(&path, format_args!("this is damaged or cut short: {error}"));
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(bytes).map_err(damaged)?;
        tokenizer.with_padding(None).with_truncation(None).map_err(damaged)?;
        Ok(Self(tokenizer))
    }

    /// The tokenizer whose tokens are the bytes of UTF-8.
    pub fn bytes() -> Result<Self> {
        // The byte-level alphabet keeps the visible Latin-1 characters, and numbers the rest from 256.
        let mut spare = '\u{100}'..;
        let symbol = |byte: u8| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some((char::from(byte).to_string(), u32::from(byte))),
            _ => Some((spare.next()?.to_string(), u32::from(byte))),
        };
        let model = BPE::builder().vocab_and_merges((0..=u8::MAX).filter_map(symbol).collect::<Vocab>(), Vec::new());
        let mut tokenizer = tokenizers::Tokenizer::new(model.build().map_err(failed("Tokenizer::bytes"))?);
        let byte_level = ByteLevel::new(false, false, false);
        tokenizer.with_pre_tokenizer(Some(byte_level)).with_decoder(Some(byte_level));
        Ok(Self(tokenizer))
    }

    /// Writes `tokenizer.json` and `tokenizer_config.json` in `folder`, which is made if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        write_text(folder.as_ref(), TOKENIZER_FILE, &self.0.to_string(false).map_err(failed("Tokenizer::save"))?)?;
        let end = self.0.token_to_id(END_OF_TEXT).map(|_| END_OF_TEXT);
        let config = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "bos_token": end, "eos_token": end });
        write_text(folder.as_ref(), "tokenizer_config.json", &format!("{config:#}"))
    }

    /// The tokens of `text`, with no special ones added.
    pub fn encode(&self, mut text: &str) -> Result<Vec<i32>> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            // No token spans the end of a word and the space after it.
            let ends_word = |pair: &[u8]| pair[0].is_ascii_graphic() && matches!(pair[1], b' ' | b'\n');
            let cut = text.as_bytes().windows(2).skip(PIECE).position(ends_word);
            let (piece, rest) = text.split_at(cut.map_or(text.len(), |place| PIECE + place + 1));
            let encoding = self.0.encode_fast(piece, false).map_err(failed("Tokenizer::encode"))?;
            tokens.extend(encoding.get_ids().iter().map(|&id| id as i32));
            text = rest;
        }
        Ok(tokens)
    }

    /// The text of `tokens`, without the special ones. Part of a character becomes U+FFFD.
    pub fn decode(&self, tokens: &[i32]) -> Result<String> {
        let ids: Vec<u32> = tokens.iter().map(|&token| token as u32).collect();
        self.0.decode(&ids, true).map_err(failed("Tokenizer::decode"))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.0.get_vocab_size(true))
    }
}

fn failed(op: &'static str) -> impl Fn(tokenizers::Error) -> Error {
    move |error| Error::invalid(op, error)
}
