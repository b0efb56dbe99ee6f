//! Texts and chats, for a language model.

#[cfg(feature = "hub")]
mod corpus;
#[cfg(feature = "hub")]
mod records;

#[cfg(feature = "hub")]
pub use corpus::Corpus;
use serde::{Deserialize, Serialize};

/// How a text or some chats became examples.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TextPreparation {
    /// The most tokens in an example.
    pub context: usize,
    /// How many examples are held out.
    pub validation: usize,
}
