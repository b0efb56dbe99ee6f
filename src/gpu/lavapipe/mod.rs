//! What serves an adapter whose workgroups are vectors on a processor's cores, as lavapipe's are.

mod panels;
pub mod rows;
#[cfg(target_os = "linux")]
pub mod threads;

pub use panels::into_panels;
