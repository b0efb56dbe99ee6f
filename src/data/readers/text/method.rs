//! The ways to fine-tune, each of which has its own kind of example.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a language model learns from.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinetuneMethod {
    /// Supervised fine-tuning: predicting the tokens of good answers.
    #[default]
    Sft,
    /// Direct preference optimisation, on pairs of a `chosen` and a `rejected` answer.
    Dpo,
    /// Kahneman-Tversky optimisation, on answers whose `label` says whether they are desirable.
    Kto,
    /// Group relative policy optimisation: reinforcement learning from a reward for the model's own samples.
    Grpo,
}

impl fmt::Display for FinetuneMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
