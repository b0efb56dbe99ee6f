//! Text as people save it.

use std::path::Path;

use anyhow::Result;
use tilegrad::Error;

/// The file's text, whether it is UTF-8, or UTF-16 with a byte-order mark.
pub fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).map_err(|error| Error::file(path, error))?;
    let text = decode(&bytes).map_err(|cause| Error::file(path, format_args!("{cause}; save it as UTF-8")))?;
    let text = clean(&text);
    if text.trim().is_empty() { Err(Error::file(path, "the file is empty: it holds no text").into()) } else { Ok(text) }
}

/// Without a byte-order mark, and with every line ending as `\n`.
pub fn clean(text: &str) -> String {
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}

fn decode(bytes: &[u8]) -> Result<String, String> {
    match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Err("the file is in UTF-32".into()),
        [0xff, 0xfe, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(bytes, u16::from_be_bytes),
        _ if bytes.contains(&0) => {
            Err("the file has zero bytes: it is UTF-16 with no byte-order mark, or not text".into())
        }
        _ => str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            let line = 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            match error.error_len() {
                Some(_) => format!("line {line} is not UTF-8: it may be Windows-1252, Latin-1 or another code page"),
                None => "the file is UTF-8 that stops inside a character, or else Windows-1252".into(),
            }
        }),
    }
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, rest) = bytes.as_chunks();
    let text = String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>());
    text.ok().filter(|_| rest.is_empty()).ok_or_else(|| "the file is damaged UTF-16".into())
}
