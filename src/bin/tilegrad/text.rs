//! Text as people save it.

use std::path::Path;

use anyhow::Result;
use encoding_rs::UTF_8;
use tilegrad::Error;

/// The file's text, whether it is UTF-8, or UTF-16 with a byte-order mark.
pub fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
    let (text, encoding, is_malformed) = UTF_8.decode(&bytes);
    let cause = if text.contains('\0') {
        "the file has zero bytes: it is UTF-32, UTF-16 with no byte-order mark, or not text".into()
    } else if is_malformed && encoding != UTF_8 {
        "the file is damaged UTF-16".into()
    } else if is_malformed {
        let line = 1 + text.chars().take_while(|&x| x != char::REPLACEMENT_CHARACTER).filter(|&x| x == '\n').count();
        format!("line {line} is not UTF-8: it may be Windows-1252 or another code page, or cut short")
    } else if text.trim().is_empty() {
        return Err(Error::file(path, "the file is empty: it holds no text").into());
    } else {
        return Ok(clean(&text));
    };
    Err(Error::file(path, format_args!("{cause}; save it as UTF-8")).into())
}

/// Without a byte-order mark, and with every line ending as `\n`.
pub fn clean(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}
