//! Sampling from the model that is being trained, with its adapters as they are.

use super::Policy;
use crate::models::Rollout;
use crate::nn::Module;
use crate::{DType, Error, Result};

/// The KV cache may hold this many times the tokens of a row in training, which takes about as much memory.
const CACHED_ROWS: usize = 4;
const MAX_ROWS: usize = 64;

fn complete(policy: &Policy, rollouts: &[Rollout], temperature: f64, stop_tokens: &[i32]) -> Result<Vec<Vec<i32>>> {
    policy.model.set_training(false);
    let generation = policy.model.sample_batch(rollouts, temperature, stop_tokens)?;
    generation.at_once(rows_at_once(policy, rollouts)).collect()
}

/// It follows from the memory plan, so that a resumed run decodes the same batches.
fn rows_at_once(policy: &Policy, rollouts: &[Rollout]) -> usize {
    let longest =
        rollouts.iter().map(|rollout| rollout.prompt.len().saturating_add(rollout.max_tokens)).max().unwrap_or(1);
    (policy.batcher.max_tokens.saturating_mul(CACHED_ROWS) / longest.min(policy.context)).clamp(1, MAX_ROWS)
}

/// In f32, if the logits overflow f16.
pub fn complete_safely(policy: &mut Policy, rollouts: &[Rollout], temperature: f64) -> Result<Vec<Vec<i32>>> {
    let stop_tokens = policy.model.stop_tokens().to_vec();
    match complete(policy, rollouts, temperature, &stop_tokens) {
        Err(Error::Invalid { op: "generate", .. }) if policy.model.activations() == DType::F16 => {
            policy.model.set_activations(DType::F32)?;
            let completions = complete(policy, rollouts, temperature, &stop_tokens);
            policy.model.set_activations(DType::F16).and(completions)
        }
        completions => completions,
    }
}

#[derive(Clone, Copy)]
pub struct Simulation {
    /// If not, only the last tokens are sampled, which take the most memory.
    pub is_whole: bool,
    /// Those of a real step on this rank, of which a plan tries fewer.
    pub samples_in_step: usize,
}

/// Does the work of sampling on a dry-run device, and makes up completions that differ from their first token on.
pub fn simulate(
    policy: &Policy,
    rollouts: &[Rollout],
    temperature: f64,
    simulation: Simulation,
) -> Result<Vec<Vec<i32>>> {
    const LAST_TOKENS: usize = 2;
    let len_of = |rollout: &Rollout| rollout.max_tokens.min(policy.context + 1 - rollout.prompt.len());
    if simulation.is_whole {
        complete(policy, rollouts, temperature, &[])?;
    } else if let Some(longest) = rollouts.iter().max_by_key(|rollout| rollout.prompt.len()) {
        let max_tokens = LAST_TOKENS.min(len_of(longest));
        let prompt = vec![0; longest.prompt.len() + len_of(longest) - max_tokens];
        let rows = rows_at_once(policy, rollouts).min(simulation.samples_in_step);
        complete(policy, &vec![Rollout { prompt: &prompt, max_tokens, seed: 0 }; rows], temperature, &[])?;
    }
    let made_up = |(place, rollout)| vec![(place % policy.model.vocab_size()) as i32; len_of(rollout)];
    Ok(rollouts.iter().enumerate().map(made_up).collect())
}
