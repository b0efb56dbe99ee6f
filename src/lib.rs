#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod autograd;
mod backend;
mod counters;
mod cpu;
pub mod data;
mod device;
pub mod distributed;
mod dtype;
mod error;
mod gpu;
mod graph;
pub mod io;
mod kernel;
mod layout;
mod memory;
pub mod models;
pub mod nn;
pub mod optim;
mod options;
mod plan;
mod profile;
mod tensor;
mod tune;
mod verdict;

pub use autograd::{Gradients, Param, checkpoint, custom_gradient, grad, gradcheck, value_and_grad};
pub use counters::Counters;
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use gpu::{AdapterInfo, AdapterKind, wgpu};
pub use half::f16;
pub use options::{DeviceOptions, Tiling};
pub use profile::Profile;
pub use tensor::{
    AttentionOptions, Axes, ConvOptions, CrossEntropyOptions, Int, Ints, KeepDims, Nested, Operand, Pair, PoolOptions,
    SliceRange, Tensor, WgslOp, detect_anomalies, eval, no_grad,
};
pub use tune::Tuned;

/// The manual's snippets, as doctests.
#[cfg(doctest)]
#[doc = concat!(
    include_str!("../docs/guide.md"),
    include_str!("../docs/ops.md"),
    include_str!("../docs/files.md"),
    include_str!("../docs/gpt2.md"),
    include_str!("../docs/browser.md"),
    include_str!("../docs/distributed.md")
)]
struct Manual;
