//! What a fine-tune minimises. Each method is a function of the same per-token log-probabilities, on the same packed rows.

mod dpo;
mod grpo;
mod kto;
mod next_token;
mod sampling;

use std::sync::Arc;

pub use dpo::Dpo;
pub use grpo::{Grpo, RewardSource};
pub use kto::Kto;
pub use next_token::NextToken;
pub use sampling::Simulation;

use super::policy::Policy;
use crate::Result;
use crate::data::TextExample;
use crate::train::jobs::dataset::TaskData;
use crate::train::jobs::sequences::SequenceBatch;
use crate::train::{Loss, Metric, StepRequest, StepShare};

pub trait Objective {
    fn metrics(&self) -> Vec<Metric>;

    /// This rank's terms of a step's loss.
    fn begin_step(&mut self, policy: &mut Policy, data: &TaskData, step: &StepRequest) -> Result<Terms>;

    /// The weighted mean of a batch's terms.
    fn loss(&self, policy: &Policy, batch: &TermBatch) -> Result<Loss>;

    fn validate(&self, policy: &Policy, batch: &TermBatch) -> Result<Loss> {
        self.loss(policy, batch)
    }
}

/// The least that a micro-batch can have: an example, a pair or a sample.
#[derive(Clone)]
pub struct Term {
    pub example: Arc<TextExample>,
    /// Its weight in the mean loss.
    pub weight: f64,
    /// For KTO its sign, and for GRPO its advantage.
    pub factor: f32,
}

impl Term {
    fn of(example: Arc<TextExample>) -> Self {
        Self { example, weight: 1.0, factor: 1.0 }
    }
}

#[derive(Clone)]
pub struct Terms {
    pub terms: Vec<Term>,
    /// All but its indices, which are those of the terms.
    pub share: StepShare,
}

pub struct TermBatch {
    pub sequences: SequenceBatch,
    /// Those of its terms, in order.
    pub weights: Vec<f32>,
    pub factors: Vec<f32>,
}

/// This rank's terms, where each example has a `weight` that every rank knows.
fn weighted_terms(data: &TaskData, step: &StepRequest, weight: impl Fn(&TextExample) -> f64) -> Result<Terms> {
    let own = step.world.share(step.indices.len());
    let mut terms = Vec::new();
    let mut total_weight = 0.0;
    for (place, &index) in step.indices.iter().enumerate() {
        for example in data.texts(step.split, index)? {
            total_weight += weight(&example);
            if own.contains(&place) {
                terms.push(Term { weight: weight(&example), ..Term::of(example) });
            }
        }
    }
    Ok(Terms { terms, share: StepShare { total_weight, ..StepShare::default() } })
}
