//! Examples for a trained model to predict.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::data::Examples;

/// A model's prediction for an example, or the ground truth.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Answer {
    /// A class, by its name in the training data.
    Class(String),
    /// A regression value, in the target's original units.
    Value(f64),
}

/// Images, rows or test arrays, prepared as a model's training examples were.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PredictionInputs {
    /// The inputs.
    pub examples: Examples,
    /// A file's path or a row's number, for each input.
    pub names: Vec<String>,
    /// The ground truth, where the data has it.
    pub answers: Vec<Option<Answer>>,
    /// What was decided about the data, or skipped.
    pub notes: Vec<String>,
    /// The file or folder of the inputs, for messages.
    pub source: PathBuf,
}

impl PredictionInputs {
    pub(super) fn numbered(
        source: &Path,
        answers: Vec<Option<Answer>>,
        examples: Examples,
        notes: Vec<String>,
    ) -> Self {
        Self {
            names: (1..=answers.len()).map(|row| row.to_string()).collect(),
            source: source.into(),
            examples,
            answers,
            notes,
        }
    }
}
