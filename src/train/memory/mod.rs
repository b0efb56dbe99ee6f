//! Fitting work into a device's memory. Nothing is estimated: the work itself runs on a device that computes nothing,
//! with one more saving each time.

mod options;
mod search;
mod steps;
mod usage;

pub use options::{MemoryOptions, describe};
pub use search::{Found, Trial, search};
pub use steps::{StepCounts, TokenCounts};
pub use usage::{PlanReport, Shortage, StepUsage};
