//! Texts and chats, for a language model.

#[cfg(feature = "hub")]
mod corpus;
#[cfg(feature = "hub")]
mod layout;
#[cfg(feature = "hub")]
mod records;

#[cfg(feature = "hub")]
pub use corpus::Corpus;
#[cfg(feature = "cli")]
pub use records::messages;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// How a text or some chats became examples.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TextPreparation {
    /// The most tokens in an example.
    pub context: usize,
    /// Which are held out.
    pub validation: Validation,
    /// The day that the chat template was told, if it asks.
    pub date: Option<String>,
}

/// The examples to hold out from a text or some chats.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Validation {
    /// So many, drawn from the whole file by the run's seed. There may be none.
    Drawn(usize),
    /// The file's last so many.
    Last(usize),
    /// Those of another file.
    File(PathBuf),
}

/// A number, or else a file.
impl From<&str> for Validation {
    fn from(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::File(text.into()), Self::Drawn)
    }
}
