//! What a model learns to give, and how that is measured.

use crate::data::Dataset;
use crate::{DType, Result, Tensor};

/// The label that cross-entropy passes over: padding, or a prompt.
pub const IGNORED_LABEL: i32 = -100;

#[derive(Clone, Copy, Debug)]
pub enum Objective {
    /// Logits, for i32 labels.
    Classes,
    /// Numbers, for f32 targets of the same shape, which have been divided by `unit`.
    Values { unit: f64 },
}

impl Objective {
    pub fn of(data: &Dataset) -> Self {
        data.train.unit().map_or(Self::Classes, |unit| Self::Values { unit })
    }

    /// The mean loss.
    pub fn loss(self, outputs: &Tensor, targets: &Tensor) -> Result<Tensor> {
        match self {
            Self::Classes => outputs.cross_entropy(targets),
            Self::Values { .. } => outputs.mse_loss(targets),
        }
    }

    /// How many labels were predicted and how many were to be, as i32 `[2]`.
    pub fn tally(self, outputs: &Tensor, targets: &Tensor) -> Result<Tensor> {
        Ok(match self {
            Self::Classes => {
                Tensor::stack(&[outputs.argmax(-1)?.eq(targets)?.sum(..)?, targets.ne(IGNORED_LABEL)?.sum(..)?], 0)?
            }
            Self::Values { .. } => Tensor::zeros([2], outputs.device())?.cast(DType::I32)?,
        })
    }

    /// The figure that people judge a model by, from its mean loss and its [`tally`](Self::tally).
    pub fn score(self, loss: f64, [right, labels]: [f64; 2]) -> f64 {
        match self {
            Self::Classes => right / labels,
            Self::Values { unit } => loss.sqrt() * unit,
        }
    }
}
