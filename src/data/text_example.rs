//! A language model's example, once it is tokenised.

use std::sync::Arc;

use serde_json::{Map, Value};

use super::length::Length;
use crate::models::{Example, Packer, Prompt, padded_len};

/// An example for a model to answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Question {
    /// What it asks, as training would show it.
    pub prompt: Prompt,
    /// Its `answer`, or else the completion or the assistant's turn that it ends with, unless that is labelled false.
    pub answer: Option<Value>,
    /// All of its fields, as the data has them, with that `answer` if it has none.
    pub fields: Map<String, Value>,
    /// Its file and its place there, for messages.
    pub location: String,
}

#[derive(Debug)]
pub struct TextExample {
    /// One, or the parts of a chat that is split by answer, or those of both sides of a preference pair.
    pub sequences: Vec<Example>,
    /// How many of the first sequences have a good answer. The others are rejected, or undesirable.
    pub good: usize,
    /// Set if its one sequence is a prompt to sample answers to.
    pub question: Option<Arc<Question>>,
    /// The room that it takes in a batch.
    pub length: Length,
}

impl TextExample {
    /// For batches that `packer` packs, or that with none are padded, to at most `context` tokens in a sequence.
    pub fn new(good: Vec<Example>, bad: Vec<Example>, packer: Option<Packer>, context: usize) -> Self {
        let good_count = good.len();
        let sequences = Vec::from_iter(good.into_iter().chain(bad));
        let length = match packer.filter(|_| sequences.len() > 1).map(|packer| packer.row_len(&sequences)) {
            Some(len) => Length { unpadded: len, padded: padded_len(len).min(context.max(len)) },
            None => Length {
                unpadded: sequences.iter().map(|sequence| sequence.tokens.len().saturating_sub(1)).sum(),
                padded: sequences.len() * sequences.iter().map(|x| x.padded_len(context)).max().unwrap_or(0),
            },
        };
        Self { sequences, good: good_count, question: None, length }
    }

    /// One good sequence.
    pub fn of(sequence: Example, context: usize) -> Self {
        Self::new(vec![sequence], Vec::new(), None, context)
    }

    /// A prompt to sample answers to. A dry run's has no question.
    pub fn of_prompt(tokens: Vec<i32>, question: Option<Arc<Question>>) -> Self {
        let length = Length { unpadded: tokens.len(), padded: tokens.len() };
        Self { sequences: vec![Example::new(tokens, usize::MAX)], good: 1, question, length }
    }

    pub fn labels(&self) -> usize {
        self.sequences.iter().map(Example::labels).sum()
    }
}
