//! What the program and the Python package share: each command's settings, declared once, and how they run its job.
//!
//! The program reads the settings from flags, and Python from [`Keywords`]. A [`Frontend`] shows the progress.

#[macro_use]
mod keywords;

mod device;
mod embed;
mod evaluate;
mod export;
mod finetune;
mod frontend;
mod language;
mod predict;
mod report;
mod rewards;
mod train;
mod training;
mod values;

pub use crate::printable::printable;
pub use device::{DeviceArgs, DeviceChoice, DryRun, describe_gpu};
pub use embed::EmbedArgs;
pub use evaluate::{EvaluateArgs, Evaluated, Scores};
pub use export::ExportArgs;
pub use finetune::{FinetuneArgs, describe_plan};
pub use frontend::{Bar, Frontend, downloads};
pub use keywords::{Keyword, Keywords};
pub use language::{LoadArgs, ReplyArgs, TemplateArgs, note_dropped, note_dropped_from};
pub use predict::{PredictArgs, Predicted};
pub use rewards::RewardArgs;
pub use train::TrainArgs;
pub use training::{Finished, TrainingArgs};
pub use values::{Count, Data};
