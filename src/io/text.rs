//! Files of text, whole or in chunks.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use encoding_rs::{Decoder, UTF_8};

use super::file::{check_start, explain};
use crate::error::require;
use crate::{Error, Interrupt, Result};

const CHUNK_BYTES: u64 = 4 << 20;
/// The most text that is held whole.
const MAX_WHOLE_BYTES: usize = (2 << 30) - 1;

/// The text of a file in UTF-8, or in UTF-16 with a byte-order mark. Every line ends in `\n`.
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    TextChunks::new(path, Box::new(file))?.whole()
}

/// `text` without a byte-order mark, and with every line ending as `\n`.
pub fn plain_text(text: &str) -> String {
    let text = text.trim_start_matches('\u{feff}');
    if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text.to_owned() }
}

/// What [`read_text`] gives, a few megabytes at a time.
pub struct TextChunks {
    path: PathBuf,
    reader: Box<dyn Read>,
    decoder: Decoder,
    /// Empty at the end.
    next: String,
    /// The line that the chunk after that starts in, from 1.
    line: usize,
    /// Whether that chunk follows a carriage return.
    is_after_return: bool,
    has_ended: bool,
}

impl TextChunks {
    pub fn new(path: &Path, mut reader: Box<dyn Read>) -> Result<Self> {
        let bytes = read_chunk(path, &mut reader)?;
        check_start(path, &bytes)?;
        let mut chunks = Self {
            path: path.to_owned(),
            reader,
            decoder: UTF_8.new_decoder(),
            next: String::new(),
            line: 1,
            is_after_return: false,
            has_ended: false,
        };
        chunks.next = chunks.decode(&bytes)?;
        Ok(chunks)
    }

    /// The next chunk, which is empty at the end.
    pub fn peek(&self) -> &str {
        &self.next
    }

    pub fn next_chunk(&mut self) -> Result<Option<String>> {
        let mut following = String::new();
        if !self.has_ended {
            let bytes = read_chunk(&self.path, &mut self.reader)?;
            following = self.decode(&bytes)?;
        }
        Ok(Some(std::mem::replace(&mut self.next, following)).filter(|chunk| !chunk.is_empty()))
    }

    pub fn whole(mut self) -> Result<String> {
        let mut text = self.next_chunk()?.unwrap_or_default();
        while let Some(chunk) = self.next_chunk()? {
            let fits = text.len() + chunk.len() <= MAX_WHOLE_BYTES;
            require!(in &self.path, fits, "its text is past the limit of 2 GiB for one file; split it");
            require!(in &self.path, text.try_reserve(chunk.len()).is_ok(), "out of memory: there is no room for its text");
            text += &chunk;
        }
        require!(in &self.path, !text.trim().is_empty(), "the file is empty: it holds no text");
        Ok(text)
    }

    fn decode(&mut self, bytes: &[u8]) -> Result<String> {
        self.has_ended = (bytes.len() as u64) < CHUNK_BYTES;
        let mut text = String::with_capacity(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let (_, _, is_malformed) = self.decoder.decode_to_string(bytes, &mut text, self.has_ended);
        let cause = if text.contains('\0') {
            "the file has zero bytes: it is UTF-32, UTF-16 with no byte-order mark, or not text".into()
        } else if is_malformed && self.decoder.encoding() != UTF_8 {
            "the file is damaged UTF-16".into()
        } else if is_malformed {
            let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
            let line = self.line + before.matches('\n').count();
            format!("line {line} is not UTF-8: it may be Windows-1252 or another code page, or cut short")
        } else {
            let chunk = plain_text(text.strip_prefix('\n').filter(|_| self.is_after_return).unwrap_or(&text));
            self.is_after_return = text.ends_with('\r');
            self.line += count_lines(&chunk);
            return Ok(chunk);
        };
        Err(Error::file(&self.path, format_args!("{cause}; save it as UTF-8")))
    }
}

pub fn count_lines(text: &str) -> usize {
    text.bytes().filter(|&byte| byte == b'\n').count()
}

fn read_chunk(path: &Path, reader: &mut dyn Read) -> Result<Vec<u8>> {
    Interrupt::check()?;
    let mut bytes = Vec::new();
    reader.take(CHUNK_BYTES).read_to_end(&mut bytes).map_err(|error| match error.raw_os_error() {
        Some(_) => Error::file(path, error),
        None => Error::file(path, explain(error)),
    })?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_letter_or_a_line_end_may_straddle_two_chunks() {
        for (straddling, plain) in [("\r\n", "\n"), ("é", "é")] {
            let start = "a".repeat(CHUNK_BYTES as usize - 1);
            let bytes = std::io::Cursor::new(format!("{start}{straddling}b"));
            let text = TextChunks::new(Path::new("a"), Box::new(bytes)).unwrap().whole().unwrap();
            assert_eq!(text.strip_prefix(&start), Some(&*format!("{plain}b")));
        }
    }
}
