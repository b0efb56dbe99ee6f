//! Fitting work into a device's memory. Nothing is estimated: the work itself runs on a device that computes nothing,
//! with one more saving each time.

mod options;
mod reservation;
mod search;
mod steps;
mod uploads;
mod usage;

pub(crate) use options::with_fewer_tokens_per_upload;
pub use options::{MemoryOptions, describe};
pub use reservation::Reservation;
pub use search::{Found, RepeatedTrial, Replayed, Trial, search, with_spare_memory};
pub use steps::{StepCounts, TokenCounts};
pub use uploads::batch_to_match_uploads;
pub use usage::{PlanReport, Shortage, StepUsage};
