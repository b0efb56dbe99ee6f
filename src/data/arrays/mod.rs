//! Data sets that are arrays of numbers.

#[cfg(feature = "data")]
mod files;
mod preparation;

pub use preparation::ArrayPreparation;
