//! Kahneman-Tversky optimisation (Ethayarajh and others, 2024).

use std::sync::Arc;

use super::{Objective, Policy, TaskData, TermBatch, Terms, weighted_terms};
use crate::data::TextExample;
use crate::models::Example;
use crate::train::{Loss, Metric, StepRequest};
use crate::{Result, Tensor, no_grad};

/// The share of answers that are on the right side of the reference point.
const ACCURACY: &str = "accuracy";
/// The mean implicit reward of the desirable answers, less that of the undesirable ones.
const MARGIN: &str = "margin";
/// The reference point, which estimates the KL divergence from the reference model.
const KL: &str = "kl";

pub struct Kto {
    beta: f64,
    /// These two belong to the whole step.
    reference_point: f64,
    desirable_share: f64,
}

impl Kto {
    pub fn new(beta: f64) -> Self {
        Self { beta, reference_point: 0.0, desirable_share: 0.0 }
    }
}

impl Objective for Kto {
    fn metrics(&self) -> Vec<Metric> {
        vec![Metric::mean(ACCURACY).per("answer"), Metric::mean(MARGIN), Metric::mean(KL)]
    }

    fn begin_step(&mut self, policy: &mut Policy, data: &TaskData, step: &StepRequest) -> Result<Terms> {
        let all = data.all_texts(step.split, step.indices)?;
        self.desirable_share = all.iter().filter(|example| example.good > 0).count() as f64 / all.len() as f64;
        self.reference_point = reference_point(policy, &all, step)?;
        let mut terms = weighted_terms(data, step, |_| 1.0)?;
        for term in terms.terms.iter_mut().filter(|term| term.example.good == 0) {
            term.factor = -1.0;
        }
        terms.share.figures.push((KL, self.reference_point));
        Ok(terms)
    }

    fn loss(&self, policy: &Policy, batch: &TermBatch) -> Result<Loss> {
        let signs = Tensor::new(&batch.factors, policy.model.device())?;
        let log_ratios = policy.log_ratios(&batch.sequences)?.sum(-1)?;
        let gains = log_ratios.sub(self.reference_point)?.mul(&signs)?.mul(self.beta)?;
        // A sigmoid would hide an overflow, which is to be redone.
        let losses = gains.is_finite()?.where_cond(gains.neg()?.sigmoid()?, f64::NAN)?;
        let share_of_kind = |&sign: &f32| if sign > 0.0 { self.desirable_share } else { self.desirable_share - 1.0 };
        let shares =
            Tensor::new(Vec::from_iter(batch.factors.iter().map(|sign| share_of_kind(sign) as f32)), signs.device())?;
        let margins = log_ratios.mul(self.beta)?.div(shares)?;
        Ok(Loss::new(losses.mean(..)?).with_metric(ACCURACY, gains.gt(0)?).with_metric(MARGIN, margins))
    }
}

/// The mean log-ratio of the step's answers when each is moved to the next prompt, and at least 0.
fn reference_point(policy: &Policy, all: &[Arc<TextExample>], step: &StepRequest) -> Result<f64> {
    let count = all.len();
    if count < 2 {
        return Ok(0.0);
    }
    let mismatched = |place: usize| with_answer_of(&all[place], &all[(place + count - 1) % count], policy.context);
    let own = Vec::from_iter(step.world.share(count).map(mismatched));
    let own = Vec::from_iter(&own);
    let mut sum = [0.0];
    for places in policy.batcher.groups(&own, usize::MAX) {
        let batch =
            policy.batcher.batch(&Vec::from_iter(places.iter().map(|&place| own[place])), policy.model.device())?;
        sum[0] += f64::from(no_grad(|| policy.log_ratios(&batch))?.sum(..)?.item::<f32>()?);
    }
    step.world.sum(&mut sum)?;
    // Unlike `max`, this keeps the NaN of an overflow.
    Ok((sum[0] / count as f64).clamp(0.0, f64::INFINITY))
}

/// The prompt of `asking`, and then what follows the prompt in `answering`.
fn with_answer_of(asking: &TextExample, answering: &TextExample, context: usize) -> TextExample {
    let [asking, answering] = [asking, answering].map(|example| &example.sequences[example.sequences.len() - 1]);
    let prompt_len =
        |sequence: &Example| 1 + sequence.is_answer[1..].iter().take_while(|&&is_answer| !is_answer).count();
    let mut joined = Example::new(asking.tokens[..prompt_len(asking)].to_vec(), usize::MAX);
    joined.tokens.extend(&answering.tokens[prompt_len(answering)..]);
    joined.is_answer.extend(&answering.is_answer[prompt_len(answering)..]);
    joined.tokens.truncate(context + 1);
    joined.is_answer.truncate(context + 1);
    TextExample::of(joined, context)
}
