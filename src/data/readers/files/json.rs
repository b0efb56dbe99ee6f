//! The rows of a JSON file, one at a time: JSON Lines, or any other sequence of objects and arrays of objects.

use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::value::RawValue;
use serde_json::{Deserializer, Value};

use crate::error::require;
use crate::io::text::{TextChunks, count_lines};
use crate::{Error, Result};

/// The most JSON in one row.
pub const MAX_ROW_BYTES: usize = 128 << 20;

/// A row of any format, as JSON.
pub struct JsonRow {
    /// Where it is in its file, such as `line 3`.
    pub location: String,
    pub json: String,
}

impl JsonRow {
    pub fn parse(json: &str, path: &Path, location: &str) -> Result<Value> {
        serde_json::from_str(json).map_err(|error| not_json(path, location, what_is_wrong(&error)))
    }
}

pub struct JsonRows {
    path: PathBuf,
    chunks: TextChunks,
    buffer: String,
    /// How much of the buffer has been read, and the line that this ends in.
    read: usize,
    line: usize,
    array: Option<OpenArray>,
    has_rows: bool,
}

#[derive(Clone, Copy)]
struct OpenArray {
    line: usize,
    items: usize,
}

impl JsonRows {
    pub fn new(path: &Path, chunks: TextChunks) -> Self {
        Self { path: path.to_owned(), chunks, buffer: String::new(), read: 0, line: 1, array: None, has_rows: false }
    }

    fn next_row(&mut self) -> Result<Option<JsonRow>> {
        loop {
            match (self.next_sign()?, self.array) {
                (None, None) if self.has_rows => return Ok(None),
                (None, None) => return Err(Error::file(&self.path, "the file is empty: it holds no examples")),
                (Some(b'['), None) => self.array = Some(OpenArray { line: self.line, items: 0 }),
                (Some(b']'), Some(_)) => self.array = None,
                (_, None) => return self.value(format!("line {}", self.line)).map(Some),
                (sign, Some(OpenArray { line, items })) => {
                    let location = format!("line {line}, item {}", items + 1);
                    if items > 0 {
                        if sign != Some(b',') {
                            let cause = format_args!("expected `,` or `]` at line {}", self.line);
                            return Err(not_json(&self.path, &location, cause));
                        }
                        self.advance(1);
                    }
                    self.array = Some(OpenArray { line, items: items + 1 });
                    return self.value(location).map(Some);
                }
            }
            self.advance(1);
        }
    }

    /// Passes over white space, and gives the byte after it.
    fn next_sign(&mut self) -> Result<Option<u8>> {
        loop {
            let unread = &self.buffer[self.read..];
            // Files that were joined repeat their byte-order mark.
            if let Some(spaces) = unread.find(|letter: char| !letter.is_ascii_whitespace() && letter != '\u{feff}') {
                self.advance(spaces);
                return Ok(Some(self.buffer.as_bytes()[self.read]));
            }
            if !self.read_more()? {
                return Ok(None);
            }
        }
    }

    fn value(&mut self, location: String) -> Result<JsonRow> {
        loop {
            let mut values = Deserializer::from_str(&self.buffer[self.read..]).into_iter::<&RawValue>();
            let cause = match values.next() {
                Some(Ok(value)) => {
                    let json = value.get().to_owned();
                    let end = values.byte_offset();
                    self.advance(end);
                    self.has_rows = true;
                    return Ok(JsonRow { location, json });
                }
                Some(Err(error)) if !error.is_eof() => {
                    format!("{} at line {}", what_is_wrong(&error), self.line + error.line().saturating_sub(1))
                }
                _ => match self.read_more()? {
                    true => continue,
                    false => "the file ends in the middle of it".into(),
                },
            };
            return Err(not_json(&self.path, &location, cause));
        }
    }

    fn advance(&mut self, bytes: usize) {
        self.line += count_lines(&self.buffer[self.read..][..bytes]);
        self.read += bytes;
    }

    /// At least doubles what is unread, so that a long row is parsed only a few times. It gives false at the end.
    fn read_more(&mut self) -> Result<bool> {
        self.buffer.drain(..std::mem::take(&mut self.read));
        let before = self.buffer.len();
        let line = self.line;
        require!(in &self.path, before < MAX_ROW_BYTES, "the example at line {line} is past the limit of 128 MiB");
        while self.buffer.len() <= (2 * before).min(MAX_ROW_BYTES)
            && let Some(chunk) = self.chunks.next_chunk()?
        {
            self.buffer.reserve_exact(chunk.len());
            self.buffer += &chunk;
        }
        Ok(self.buffer.len() > before)
    }
}

impl Iterator for JsonRows {
    type Item = Result<JsonRow>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_row().transpose()
    }
}

fn not_json(path: &Path, location: &str, cause: impl fmt::Display) -> Error {
    Error::file(path, format_args!("the example at {location} is not JSON: {cause}"))
}

/// The message without its position, which is not that in the file.
fn what_is_wrong(error: &serde_json::Error) -> String {
    let message = error.to_string();
    message.rsplit_once(" at line ").map_or(message.clone(), |(cause, _)| cause.to_owned())
}
