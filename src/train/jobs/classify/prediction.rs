//! What a classifier says of an example.

use crate::data::Answer;

/// What a model says of one example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The image's path, or the row's number.
    pub name: String,
    /// The likeliest class, or the quantity.
    pub answer: Answer,
    /// The probability of that class.
    pub probability: Option<f32>,
    /// The right answer, if the data has it.
    pub truth: Option<Answer>,
}

/// How good some predictions are.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct PredictionScore {
    /// `accuracy` or `rmse`.
    pub metric: &'static str,
    /// That metric's value.
    pub value: f64,
    /// How many of the predictions have a known truth.
    pub examples: usize,
}

impl Prediction {
    /// The score of those whose truth is known, if there are any.
    pub fn score(predictions: &[Self]) -> Option<PredictionScore> {
        let mut are_quantities = false;
        let mut sum = 0.0;
        let mut examples = 0;
        for Self { answer, truth, .. } in predictions {
            sum += match (answer, truth) {
                (Answer::Value(given), Some(Answer::Value(right))) => {
                    are_quantities = true;
                    (given - right).powi(2)
                }
                (given, Some(right)) => f64::from(given == right),
                (_, None) => continue,
            };
            examples += 1;
        }
        let mean = sum / examples as f64;
        let (metric, value) = if are_quantities { ("rmse", mean.sqrt()) } else { ("accuracy", mean) };
        (examples > 0).then_some(PredictionScore { metric, value, examples })
    }
}
