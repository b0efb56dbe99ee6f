//! Texts and chats, for a language model.

mod columns;
mod corpus;
mod dataset;
mod fields;
mod label;
mod messages;
mod method;
mod numbers;
mod pair;
mod pieces;
mod question;
mod record;
mod rows;
mod spool;
mod tokenize;
mod tokens;

use std::path::PathBuf;

pub use columns::Columns;
pub use corpus::{Corpus, CorpusOptions};
pub use method::FinetuneMethod;
pub use question::chat_to_answer;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{DataSource, Records};
use crate::Result;
use crate::data::Question;
use crate::error::require;
use crate::models::{ChatTemplates, Prompt, Tokenization};

/// Each example's `prompt`, `instruction` or `messages`, as training would show it, without any answer that it ends with.
pub fn read_prompts(source: DataSource) -> Result<Vec<Prompt>> {
    Ok(read_questions(source, &Columns::default())?.into_iter().map(|question| question.prompt).collect())
}

/// [`read_prompts`], with each example's answer and other fields.
pub fn read_questions(source: DataSource, columns: &Columns) -> Result<Vec<Question>> {
    let reader = CorpusOptions { columns: columns.clone(), ..CorpusOptions::default() }.reader();
    let mut questions = Vec::new();
    reader.read(&source.locate()?, |row| reader.question(&row).map(|question| questions.push(question)))?;
    require!(in source.name(), !questions.is_empty(), "it has no examples");
    Ok(questions)
}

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
    /// The columns that were renamed.
    #[serde(default, skip_serializing_if = "Columns::is_empty")]
    pub columns: Columns,
    /// The chat templates that replaced the model's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chat_templates: Option<ChatTemplates>,
    /// The tokens that were added to the tokenizer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub new_tokens: Vec<String>,
}

impl TextPreparation {
    fn new(context: usize) -> Self {
        Self {
            context,
            validation: Validation::Drawn(0),
            date: None,
            chat_template_kwargs: Map::new(),
            tokenization: Tokenization::default(),
            columns: Columns::default(),
            chat_templates: None,
            new_tokens: Vec::new(),
        }
    }
}

/// The validation set of a text or some chats.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Validation {
    /// This many examples, drawn from the whole file by the run's seed. There may be none.
    Drawn(usize),
    /// This share of the examples, below 1, drawn likewise.
    Share(f64),
    /// This many examples from the file's end.
    Last(usize),
    /// The examples of another file, folder or split.
    File(PathBuf),
    /// Other examples, from memory.
    Records(Records),
}

/// Parses a number or a share of the examples to draw, or else takes the text as a file's path.
impl From<&str> for Validation {
    fn from(text: &str) -> Self {
        match (text.parse(), text.parse::<f64>()) {
            (Ok(count), _) => Self::Drawn(count),
            (_, Ok(share)) if share.is_finite() => Self::Share(share),
            _ => Self::File(text.into()),
        }
    }
}
