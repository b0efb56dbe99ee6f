//! Opening one file of data, whatever its format. It is read only once, so it may be a pipe.

use std::fs::File;
use std::io::{Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

pub use super::json::JsonRow;
use super::json::JsonRows;
use crate::data::readers::names::extension;
use crate::io::text::TextChunks;
use crate::{Error, Result};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const PARQUET_MAGIC: &[u8] = b"PAR1";
const ARROW_FILE_MAGIC: &[u8] = b"ARROW1";
const ARROW_STREAM_MAGIC: &[u8] = &[0xff; 4];
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";

/// What a file's extension says that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    Parquet,
    Arrow,
    Json,
    Csv,
    Document,
}

impl FileKind {
    /// Any `.gz` is passed over.
    pub fn by_name(path: &Path) -> Option<Self> {
        let unpacked = if extension(path) == "gz" { path.with_extension("") } else { path.to_owned() };
        match &*extension(&unpacked) {
            "parquet" | "pq" => Some(Self::Parquet),
            "arrow" | "arrows" | "feather" | "ipc" => Some(Self::Arrow),
            "jsonl" | "ndjson" | "json" => Some(Self::Json),
            "csv" | "tsv" | "tab" | "psv" => Some(Self::Csv),
            "txt" | "text" | "md" | "markdown" | "rst" | "adoc" | "org" | "tex" => Some(Self::Document),
            _ => None,
        }
    }
}

/// A file's path without its extension, and without any `.gz` after that.
pub fn stem(path: &str) -> &str {
    let extensions = 1 + usize::from(extension(path.as_ref()) == "gz");
    path.rsplitn(extensions + 1, '.').last().unwrap_or(path)
}

/// What is in a file.
pub enum Contents {
    /// JSON, Parquet or Arrow.
    Rows(Box<dyn Iterator<Item = Result<JsonRow>>>),
    /// A CSV table or a document.
    Text(TextChunks),
}

impl Contents {
    /// Its first bytes count for more than its name, since editors add `.txt`.
    pub fn open(path: &Path) -> Result<Self> {
        let unreadable = |error| Error::file(path, error);
        let mut file = File::open(path).map_err(unreadable)?;
        let mut magic = Vec::new();
        file.by_ref().take(8).read_to_end(&mut magic).map_err(unreadable)?;
        let is_read_from_its_end = magic.starts_with(PARQUET_MAGIC) || magic.starts_with(ARROW_FILE_MAGIC);
        if is_read_from_its_end && !file.metadata().map_err(unreadable)?.is_file() {
            return Err(Error::file(path, "Parquet and Feather cannot be read from a pipe; save it as a file"));
        }
        if magic.starts_with(PARQUET_MAGIC) {
            return columnar::parquet_rows(path, file).map(Self::Rows);
        }
        if magic.starts_with(ARROW_FILE_MAGIC) {
            return columnar::arrow_file_rows(path, file).map(Self::Rows);
        }
        if magic.starts_with(ZSTD_MAGIC) || magic.starts_with(ZIP_MAGIC) {
            return Err(Error::file(path, "this is a zstd or zip file, and only gzip is read; unpack it"));
        }
        let whole = Cursor::new(magic.clone()).chain(file);
        if magic.starts_with(ARROW_STREAM_MAGIC) {
            return columnar::arrow_stream_rows(path, whole).map(Self::Rows);
        }
        let is_packed = magic.starts_with(GZIP_MAGIC);
        let text =
            TextChunks::new(path, if is_packed { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) });
        match (FileKind::by_name(path), text) {
            (Some(kind @ (FileKind::Parquet | FileKind::Arrow)), _) if is_packed => {
                Err(Error::file(path, format_args!("{kind:?} is not read through gzip; unpack it")))
            }
            (Some(kind @ (FileKind::Parquet | FileKind::Arrow)), Err(_)) if !is_a_pointer_or_empty(&magic) => {
                Err(Error::file(path, format_args!("damaged: it does not start as a {kind:?} file does")))
            }
            (kind, text) => Ok(Self::of_text(path, kind, text?)),
        }
    }

    fn of_text(path: &Path, kind: Option<FileKind>, text: TextChunks) -> Self {
        let opening: String = text.peek().chars().filter(|letter| !letter.is_whitespace()).take(3).collect();
        let starts_as_json = opening.trim_start_matches('[').starts_with("{\"");
        let last_line = text.peek().trim_end().rsplit('\n').next().unwrap_or_default();
        let is_json = match kind {
            Some(FileKind::Json) => true,
            Some(FileKind::Csv) => false,
            // Prose may open with an object.
            Some(FileKind::Document) => starts_as_json && last_line.trim_start().starts_with(['{', '}', '[', ']', '"']),
            _ => starts_as_json,
        };
        if is_json { Self::Rows(Box::new(JsonRows::new(path, text))) } else { Self::Text(text) }
    }
}

/// Those have errors of their own.
fn is_a_pointer_or_empty(magic: &[u8]) -> bool {
    b"version ".starts_with(magic)
}

#[cfg(feature = "arrow")]
use super::columnar;

#[cfg(not(feature = "arrow"))]
mod columnar {
    use super::{Error, JsonRow, Path, Result};

    pub use {parquet_rows as arrow_file_rows, parquet_rows as arrow_stream_rows};

    pub fn parquet_rows<R>(path: &Path, _: R) -> Result<Box<dyn Iterator<Item = Result<JsonRow>>>> {
        Err(Error::file(path, "reading Parquet or Arrow needs tilegrad's `arrow` feature"))
    }
}
