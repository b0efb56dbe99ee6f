//! Group relative policy optimisation (Shao and others, 2024), with one update for each batch of samples and no KL term.

use std::sync::Arc;

use serde_json::{Value, json};

use super::sampling::{Simulation, complete_safely, simulate};
use super::{Objective, Policy, TaskData, Term, TermBatch, Terms};
use crate::data::TextExample;
use crate::kernel::math::mix;
use crate::models::{Example, Prompt, Rollout, Tokenizer};
use crate::train::jobs::subject::GrpoSpec;
use crate::train::jobs::{Rewards, Sample};
use crate::train::{Loss, Metric, Split, StepRequest, StepShare};
use crate::{Error, Result, Tensor};

const REWARD: &str = "reward";
const LENGTH: &str = "completion_tokens";
/// The share of groups whose rewards are all equal, and so teach nothing.
const TIED: &str = "tied_groups";
/// Added to a group's standard deviation.
const EPSILON: f64 = 1e-4;
/// About how many samples a reward is given at once.
const SAMPLES_AT_ONCE: usize = 64;
const TIED_STEPS_TO_WARN_OF: usize = 5;

pub struct Grpo {
    spec: GrpoSpec,
    source: RewardSource,
    /// The latest training step's number and terms. A step that is redone keeps its samples.
    latest: Option<(usize, Terms)>,
    /// How many training steps in a row have had only tied groups.
    tied_steps: usize,
}

pub enum RewardSource {
    Real {
        rewards: Rewards,
        tokenizer: Box<Tokenizer>,
    },
    /// In a dry run every sample has the most tokens, and no group is tied.
    DryRun(Simulation),
}

/// A prompt's samples.
struct Group {
    prompt: Arc<TextExample>,
    completions: Vec<Vec<i32>>,
    rewards: Vec<f64>,
    texts: Vec<String>,
}

impl Grpo {
    pub fn new(spec: GrpoSpec, source: RewardSource) -> Self {
        Self { spec, source, latest: None, tied_steps: 0 }
    }

    /// A validation prompt gets one greedy answer.
    fn sample(
        &self,
        policy: &mut Policy,
        prompts: Vec<(usize, Arc<TextExample>)>,
        step: &StepRequest,
    ) -> Result<Vec<Group>> {
        let GrpoSpec { samples, tokens, temperature, .. } = self.spec;
        let (samples, temperature) = if step.split == Split::Training { (samples, temperature) } else { (1, 0.0) };
        let mut rollouts = Vec::new();
        for (index, prompt) in &prompts {
            let seed_of =
                |place: usize| mix(mix(mix(step.seed).wrapping_add(*index as u64)).wrapping_add(place as u64));
            let prompt = &prompt.sequences[0].tokens;
            rollouts.extend((0..samples).map(|place| Rollout { prompt, max_tokens: tokens, seed: seed_of(place) }));
        }
        let completions = match self.source {
            RewardSource::Real { .. } => complete_safely(policy, &rollouts, temperature)?,
            RewardSource::DryRun(simulation) => simulate(policy, &rollouts, temperature, simulation)?,
        };
        let group = |((_, prompt), completions): ((usize, _), &[Vec<i32>])| Group {
            prompt,
            completions: completions.to_vec(),
            rewards: Vec::new(),
            texts: Vec::new(),
        };
        Ok(prompts.into_iter().zip(completions.chunks(samples)).map(group).collect())
    }

    fn score(&mut self, groups: &mut [Group], stop_tokens: &[i32]) -> Result<()> {
        let RewardSource::Real { rewards, tokenizer } = &mut self.source else {
            for group in groups {
                group.rewards = (0..group.completions.len()).map(|place| f64::from(place == 0)).collect();
            }
            return Ok(());
        };
        let samples_in_group = groups.first().map_or(1, |group| group.completions.len());
        for groups in groups.chunks_mut(SAMPLES_AT_ONCE.div_ceil(samples_in_group)) {
            let samples =
                groups.iter().map(|group| group.samples(tokenizer, stop_tokens)).collect::<Result<Vec<_>>>()?.concat();
            let scores = rewards.score(&samples)?;
            for ((group, scores), samples) in
                groups.iter_mut().zip(scores.chunks(samples_in_group)).zip(samples.chunks(samples_in_group))
            {
                group.rewards = scores.to_vec();
                group.texts = samples.iter().map(|sample| sample.completion.clone()).collect();
            }
        }
        Ok(())
    }
}

impl Objective for Grpo {
    fn metrics(&self) -> Vec<Metric> {
        vec![Metric::mean(REWARD).maximised(), Metric::mean(LENGTH), Metric::mean(TIED).training_only()]
    }

    fn begin_step(&mut self, policy: &mut Policy, data: &TaskData, step: &StepRequest) -> Result<Terms> {
        let is_training = step.split == Split::Training;
        if let Some((_, terms)) = self.latest.as_ref().filter(|(number, _)| is_training && *number == step.number) {
            return Ok(terms.clone());
        }
        let mut prompts = Vec::new();
        for &index in step.own_indices() {
            prompts.extend(data.texts(step.split, index)?.into_iter().map(|prompt| (index, prompt)));
        }
        let mut groups = self.sample(policy, prompts, step)?;
        step.agree(self.score(&mut groups, policy.model.stop_tokens()))?;

        let samples = groups.iter().map(|group| group.completions.len()).sum::<usize>() as f64;
        let tokens = groups.iter().flat_map(|group| &group.completions).map(Vec::len).sum::<usize>() as f64;
        let reward = groups.iter().flat_map(|group| &group.rewards).sum();
        let tied =
            groups.iter().filter(|group| group.is_tied()).map(|group| group.completions.len()).sum::<usize>() as f64;
        let mut sums = [samples, tokens, reward, tied];
        step.world.sum(&mut sums)?;
        let [all_samples, all_tokens, reward, tied] = sums;

        let terms = Vec::from_iter(groups.iter().flat_map(|group| group.terms(policy)));
        let share = StepShare {
            indices: Vec::new(),
            idle_weight: tokens - terms.iter().map(|term| term.weight).sum::<f64>(),
            total_weight: all_tokens,
            figures: vec![
                (REWARD, reward / all_samples),
                (LENGTH, all_tokens / all_samples),
                (TIED, tied / all_samples),
            ],
            samples: groups.iter().filter(|_| is_training).flat_map(Group::log).collect(),
        };
        let terms = Terms { terms, share };
        if is_training && matches!(self.source, RewardSource::Real { .. }) {
            self.latest = Some((step.number, terms.clone()));
            self.tied_steps = if tied == all_samples { self.tied_steps + 1 } else { 0 };
            if self.tied_steps == TIED_STEPS_TO_WARN_OF {
                let mean = reward / all_samples;
                log::warn!(
                    "for {TIED_STEPS_TO_WARN_OF} steps each prompt's samples have had equal rewards, now {mean} on average, so \
                     nothing was learnt: the task is too hard or too easy for the model"
                );
            }
        }
        Ok(terms)
    }

    /// The importance ratios are 1, with the gradients of the log-probabilities.
    fn loss(&self, policy: &Policy, batch: &TermBatch) -> Result<Loss> {
        let device = policy.model.device();
        let log_probabilities = policy.log_probabilities(&batch.sequences, self.spec.temperature)?.sum(-1)?;
        let ratio_sums =
            log_probabilities.sub(log_probabilities.detach())?.add(Tensor::new(&batch.weights, device)?)?;
        // Fast math may take `x - x` for 0, and an overflow is to be redone.
        let ratio_sums = log_probabilities.is_finite()?.where_cond(ratio_sums, f64::NAN)?;
        let tokens: f64 = batch.weights.iter().copied().map(f64::from).sum();
        ratio_sums.mul(Tensor::new(&batch.factors, device)?)?.sum(..)?.div(-tokens).map(Loss::new)
    }
}

impl Group {
    fn samples(&self, tokenizer: &Tokenizer, stop_tokens: &[i32]) -> Result<Vec<Sample>> {
        let question = self.prompt.question.clone().ok_or_else(|| Error::job("an example of GRPO has no prompt"))?;
        let is_text = matches!(*question.prompt.for_tokenizer(tokenizer), Prompt::Text(_));
        let before: &[i32] = if is_text { &self.prompt.sequences[0].tokens } else { &[] };
        let sample = |tokens: &Vec<i32>| {
            let completion = tokenizer.reply_text(before, tokens, stop_tokens)?;
            Ok(Sample { question: question.clone(), completion, tokens: tokens.clone() })
        };
        self.completions.iter().map(sample).collect()
    }

    fn is_tied(&self) -> bool {
        self.rewards.iter().all(|&reward| reward == self.rewards[0])
    }

    fn advantages(&self) -> Vec<f64> {
        if self.is_tied() {
            return vec![0.0; self.rewards.len()];
        }
        let count = self.rewards.len() as f64;
        let mean = self.rewards.iter().sum::<f64>() / count;
        let variance = self.rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (count - 1.0);
        self.rewards.iter().map(|reward| (reward - mean) / (variance.sqrt() + EPSILON)).collect()
    }

    /// A sample with no advantage has no gradient, and so no term.
    fn terms(&self, policy: &Policy) -> Vec<Term> {
        let prompt = &self.prompt.sequences[0].tokens;
        let term = |(completion, advantage): (&Vec<i32>, f64)| {
            // A plan's rows share no prompt, so they must have as many labels as rows that do.
            let masked = if policy.batcher.fills_rows { 0 } else { prompt.len() };
            let sequence = Example::new([&prompt[..], completion].concat(), masked);
            Term {
                example: Arc::new(TextExample::of(sequence, policy.context)),
                weight: completion.len() as f64,
                factor: advantage as f32,
            }
        };
        self.completions.iter().zip(self.advantages()).filter(|(_, advantage)| *advantage != 0.0).map(term).collect()
    }

    fn log(&self) -> Vec<Value> {
        let Some(question) = &self.prompt.question else { return Vec::new() };
        let prompt = question.prompt.as_json();
        let samples = self.texts.iter().zip(&self.rewards).zip(self.advantages()).zip(&self.completions);
        let line = |(((text, reward), advantage), tokens)| {
            json!({
                "reward": reward, "advantage": advantage, "prompt": prompt, "completion": text, "answer": question.answer,
                "completion_ids": tokens,
            })
        };
        samples.map(line).collect()
    }
}
