//! The names of files, columns and classes, as people write them.

use std::path::Path;

use unicode_normalization::UnicodeNormalization;

pub fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// A name in lower case, and in Unicode NFC, since macOS stores accents apart from their letters.
pub fn folded(name: &str) -> String {
    name.nfc().collect::<String>().to_lowercase()
}
