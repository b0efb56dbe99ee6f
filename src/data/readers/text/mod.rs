//! Texts and chats, for a language model.

mod corpus;
mod label;
mod layout;
mod numbers;
mod pieces;
mod prompts;
mod record;
mod tokens;

use std::path::PathBuf;

pub use corpus::Corpus;
pub use prompts::read_prompts;
pub use record::chat_to_answer;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Records;
use crate::models::Tokenization;

/// How a text or some chats became examples.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TextPreparation {
    /// The context length: the most tokens in an example.
    pub context: usize,
    /// The validation set.
    pub validation: Validation,
    /// The date given to the chat template, if it uses one.
    pub date: Option<String>,
    /// The defaults that were given to the chat template's variables.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub chat_template_kwargs: Map<String, Value>,
    /// The rules by which it was tokenised.
    #[serde(default)]
    pub tokenization: Tokenization,
}

/// The validation set of a text or some chats.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Validation {
    /// This many examples, drawn from the whole file by the run's seed. There may be none.
    Drawn(usize),
    /// This many examples from the file's end.
    Last(usize),
    /// The examples of another file.
    File(PathBuf),
    /// Other examples, from memory.
    Records(Records),
}

/// Parses a number of examples to draw, or else takes the text as a file's path.
impl From<&str> for Validation {
    fn from(text: &str) -> Self {
        text.parse().map_or_else(|_| Self::File(text.into()), Self::Drawn)
    }
}
