//! Direct preference optimisation (Rafailov and others, 2023).

use super::{Objective, Policy, TaskData, TermBatch, Terms, weighted_terms};
use crate::Result;
use crate::train::{Loss, Metric, StepRequest};

/// The share of pairs that are ranked rightly: those whose margin is above 0.
const ACCURACY: &str = "accuracy";
/// The chosen answer's implicit reward, less the rejected one's.
const MARGIN: &str = "margin";

pub struct Dpo {
    pub beta: f64,
}

impl Objective for Dpo {
    fn metrics(&self) -> Vec<Metric> {
        vec![Metric::mean(ACCURACY).per("pair"), Metric::mean(MARGIN)]
    }

    fn begin_step(&mut self, _: &mut Policy, data: &TaskData, step: &StepRequest) -> Result<Terms> {
        weighted_terms(data, step, |_| 1.0)
    }

    fn loss(&self, policy: &Policy, batch: &TermBatch) -> Result<Loss> {
        let [chosen, rejected] = policy.log_ratios(&batch.sequences)?.chunk(1)?;
        let margins = chosen.sub(rejected)?.mul(self.beta)?;
        let loss = margins.neg()?.softplus()?.mean(..)?;
        Ok(Loss::new(loss).with_metric(ACCURACY, margins.gt(0)?).with_metric(MARGIN, margins))
    }
}
