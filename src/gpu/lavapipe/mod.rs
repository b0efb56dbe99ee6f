//! Optimisations for lavapipe, which runs each workgroup as one SIMD vector on a CPU core.

mod panels;
pub mod rows;
#[cfg(target_os = "linux")]
pub mod threads;

pub use panels::into_panels;
