//! The program's own jobs. Those that train are tasks like any other.

mod adapters;
mod classify;
mod dataset;
mod evaluate;
mod export;
mod files;
mod finetune;
mod inference;
mod judgement;
mod reward;
mod sequences;
mod subject;

pub use classify::{Classify, Confusion, Prediction, PredictionScore, Trained};
pub use evaluate::Evaluation;
pub use export::Export;
pub use finetune::Finetune;
pub use inference::{Inference, Work};
pub use judgement::{Judged, Judgement};
#[cfg(feature = "cli")]
pub(crate) use reward::kill_reward_commands;
pub use reward::{Reward, Rewards, Sample};
