//! Supervised fine-tuning: the cross-entropy of the answers' tokens.

use super::{Objective, Policy, TaskData, TermBatch, Terms, weighted_terms};
use crate::Result;
use crate::train::{Loss, Metric, StepRequest};

/// The share of the scored tokens that are the model's likeliest.
const ACCURACY: &str = "accuracy";

pub struct NextToken;

impl Objective for NextToken {
    fn metrics(&self) -> Vec<Metric> {
        vec![Metric::mean(ACCURACY).per("token").validation_only()]
    }

    fn begin_step(&mut self, _: &mut Policy, data: &TaskData, step: &StepRequest) -> Result<Terms> {
        weighted_terms(data, step, |example| example.labels() as f64)
    }

    fn loss(&self, policy: &Policy, batch: &TermBatch) -> Result<Loss> {
        batch.sequences.loss(&policy.model).map(Loss::new)
    }

    fn validate(&self, policy: &Policy, batch: &TermBatch) -> Result<Loss> {
        let score = batch.sequences.score(&policy.model)?;
        Ok(Loss::new(score.loss).with_metric_sum(ACCURACY, score.correct))
    }
}
