//! What a classifier's outputs mean: its loss, its score and its answers.

use crate::data::{Answer, Preparation, Scale};
use crate::train::{Loss, Metric};
use crate::{Result, Tensor};

const ACCURACY: &str = "accuracy";
const RMSE: &str = "rmse";

#[derive(Clone, Debug)]
pub enum Head {
    /// A logit for each of these classes.
    Classes(Vec<String>),
    /// One number: a quantity that has been standardised by this.
    Quantity(Scale),
}

impl Head {
    /// The head for examples that were prepared so, and that have this many `classes` unless their target is a quantity.
    pub fn new(preparation: &Preparation, classes: usize) -> Self {
        if let Preparation::Table(table) = preparation
            && let Some(scale) = table.target_scale()
        {
            return Self::Quantity(scale);
        }
        Self::Classes((0..classes).map(|class| preparation.class_name(class)).collect())
    }

    /// A quantity has none.
    pub fn classes(&self) -> &[String] {
        match self {
            Self::Classes(names) => names,
            Self::Quantity(_) => &[],
        }
    }

    pub fn outputs(&self) -> usize {
        self.classes().len().max(1)
    }

    pub fn loss(&self, outputs: &Tensor, targets: &Tensor) -> Result<Tensor> {
        match self {
            Self::Classes(_) => outputs.cross_entropy(targets),
            Self::Quantity(_) => outputs.mse_loss(targets),
        }
    }

    /// The figure that people judge the model by.
    pub fn score(&self) -> Metric {
        match self {
            Self::Classes(_) => Metric::mean(ACCURACY).maximised().validation_only(),
            Self::Quantity(scale) => Metric::root_mean(RMSE, scale.deviation).validation_only(),
        }
    }

    pub fn loss_with_score(&self, outputs: &Tensor, targets: &Tensor) -> Result<Loss> {
        let loss = self.loss(outputs, targets)?;
        Ok(match self {
            Self::Classes(_) => Loss::new(loss).with_metric(ACCURACY, outputs.argmax(-1)?.eq(targets)?),
            Self::Quantity(_) => Loss::new(loss.clone()).with_metric(RMSE, loss),
        })
    }

    /// The little that [`answers`](Self::answers) needs of a batch's outputs.
    pub fn summarise(&self, outputs: Tensor) -> Result<Summary> {
        let classes = outputs.argmax(-1)?;
        let values = match self {
            Self::Classes(_) => outputs.softmax(-1)?.max(-1)?,
            Self::Quantity(_) => outputs.max(-1)?,
        };
        Ok(Summary { classes, values })
    }

    /// Each example's answer, with its probability if it is a class.
    pub fn answers(&self, summary: &Summary) -> Result<Vec<(Answer, Option<f32>)>> {
        let answer = |(class, value): (i32, f32)| match self {
            Self::Classes(names) => {
                (Answer::Class(names.get(class as usize).cloned().unwrap_or_default()), Some(value))
            }
            Self::Quantity(scale) => (Answer::Value(scale.restore(value)), None),
        };
        Ok(summary.classes.to_vec()?.into_iter().zip(summary.values.to_vec()?).map(answer).collect())
    }
}

pub struct Summary {
    /// Each example's likeliest class.
    pub classes: Tensor,
    /// That class's probability, or the standardised quantity.
    pub values: Tensor,
}
