//! The job of `tilegrad evaluate --generate`: answering examples, and judging the answers.

use std::sync::Arc;

use super::{Reward, Rewards, Sample};
use crate::Result;
use crate::data::Question;
use crate::models::{ReplyOptions, Session};

/// How many answers a reward is given at once.
const SAMPLES_AT_ONCE: usize = 32;

/// A model's answer to one example.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Judged {
    /// The example and the answer.
    pub sample: Sample,
    /// Whether it is [exactly](Reward::Exact) the example's answer, if that has one.
    pub is_exact: Option<bool>,
    /// The sum of the rewards, if there are any.
    pub reward: Option<f64>,
}

/// A model's answers to some examples, in order.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Judgement {
    /// One for each example.
    pub answers: Vec<Judged>,
}

impl Judgement {
    /// Adds `session`'s answers to the `questions`, which [`read_questions`](crate::data::read_questions) gives. `report` is told the
    /// examples done and in all, and an error from it ends the work. After an error, the answers so far are still here.
    pub fn add(
        &mut self,
        session: &Session,
        questions: &[Question],
        options: &ReplyOptions,
        rewards: &mut Rewards,
        mut report: impl FnMut(usize, usize) -> Result<()>,
    ) -> Result<()> {
        let prompts = Vec::from_iter(questions.iter().map(|question| question.prompt.clone()));
        let replies = session.answer_all(&prompts, options)?;
        let mut exact_match = Rewards::start(&[Reward::Exact], None)?;
        let mut first_unscored = self.answers.len();
        for ((done, question), reply) in (1..).zip(questions).zip(replies) {
            let reply = reply?;
            let sample =
                Sample { question: Arc::new(question.clone()), completion: reply.text, tokens: reply.new_tokens };
            let exact = question.answer.as_ref().map(|_| exact_match.score(std::slice::from_ref(&sample)));
            let is_exact = exact.transpose()?.map(|score| score == [1.0]);
            self.answers.push(Judged { sample, is_exact, reward: None });
            report(done, questions.len())?;
            if !rewards.is_empty() && (done % SAMPLES_AT_ONCE == 0 || done == questions.len()) {
                let unscored = &mut self.answers[first_unscored..];
                let scores = rewards.score(&Vec::from_iter(unscored.iter().map(|judged| judged.sample.clone())))?;
                for (judged, score) in unscored.iter_mut().zip(scores) {
                    judged.reward = Some(score);
                }
                first_unscored = self.answers.len();
            }
        }
        Ok(())
    }

    /// The share of exact answers, among the examples that have one.
    pub fn exact_match(&self) -> Option<f64> {
        self.mean(|judged| judged.is_exact.map(f64::from))
    }

    /// The mean reward.
    pub fn reward(&self) -> Option<f64> {
        self.mean(|judged| judged.reward)
    }

    fn mean(&self, figure: impl Fn(&Judged) -> Option<f64>) -> Option<f64> {
        let figures = Vec::from_iter(self.answers.iter().filter_map(figure));
        (!figures.is_empty()).then(|| figures.iter().sum::<f64>() / figures.len() as f64)
    }
}
