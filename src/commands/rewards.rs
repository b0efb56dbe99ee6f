//! The settings that score a model's answers, for `finetune` and `evaluate`.

use std::time::Duration;

use super::values::{Positive, RewardName};
use crate::train::Reward;

declare! {
    #[command(next_help_heading = "Rewards")]
    pub struct RewardArgs {
        /// Score an answer 1 if it matches the example's `answer`: as text, by its last number, or as JSON. Rewards are added up
        #[arg(long, value_name = "exact|number|json")]
        reward: Vec<RewardName>,
        /// A program that scores answers. It is started once, with no shell. For each answer it reads a line of JSON, with the
        /// example's fields and `completion`, and writes a number on a line
        #[arg(long, value_name = "CMD")]
        reward_command: Option<String>,
        /// The longest wait for a reward's answer [default: 60]
        #[arg(long, value_name = "SECONDS")]
        reward_timeout: Option<Positive>,
    }
}

impl RewardArgs {
    /// These, and then the front end's own `function`.
    pub(super) fn rewards(&self, function: Option<Reward>) -> Vec<Reward> {
        let built_in = self.reward.iter().map(|name| name.0.clone());
        built_in.chain(self.reward_command.clone().map(Reward::Command)).chain(function).collect()
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        self.reward_timeout.map(|seconds| Duration::try_from_secs_f64(seconds.get()).unwrap_or(Duration::MAX))
    }
}
