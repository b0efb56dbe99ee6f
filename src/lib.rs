//! Train neural networks on any GPU, through WebGPU. A fast CPU path has the same API.
//!
//! ```
//! use tilegrad::nn::{Layer, Linear, Module};
//! use tilegrad::optim::{Optimizer, Sgd};
//! use tilegrad::{Device, Tensor};
//!
//! let device = Device::gpu()?;
//! let x = Tensor::randn([64, 1], &device)?;
//! let y = x.mul(3)?.add(1)?;
//! let model = Linear::new(1, 1, &device)?;
//! let mut sgd = Sgd::new(model.parameters(), 0.2);
//! for _ in 0..50 {
//!     sgd.step(&model.forward(&x)?.mse_loss(&y)?.backward()?)?;
//! }
//! assert!((model.weight.value().item::<f32>()? - 3.0).abs() < 1e-3);
//! # Ok::<(), tilegrad::Error>(())
//! ```
//!
//! A [`Tensor`] is an immutable array on a [`Device`]. Its ops are recorded, and run as fused kernels at a read, an
//! optimiser's step or an [`eval`]. Weights live in [`Param`]s, and [`Tensor::backward`] gives their [`Gradients`].
//! Whatever can fail gives a [`Result`], whose error names the op, its shapes and the cause.
//!
//! The manual is in the package's `docs` folder, and its guide lists the cargo features.
//! Begin there with `guide.md`; `ops.md` gives each op's name in PyTorch and TensorFlow.js.

#![warn(missing_docs)]

mod adapter_class;
mod autograd;
mod backend;
#[cfg(feature = "cli")]
pub mod cli;
#[cfg(feature = "cli")]
pub mod commands;
mod counters;
mod cpu;
pub mod data;
mod device;
pub mod distributed;
mod dtype;
mod error;
mod format;
mod gpu;
mod graph;
mod interrupt;
pub mod io;
mod kernel;
mod layout;
mod memory;
#[cfg(feature = "models")]
pub mod models;
pub mod nn;
pub mod optim;
mod options;
mod plan;
mod printable;
mod profile;
pub mod setting;
mod tensor;
#[cfg(feature = "train")]
pub mod train;
mod tune;
mod verdict;

pub use adapter_class::AdapterClass;
pub use autograd::{
    Gradients, Param, Snapshot, checkpoint, checkpoint_on_host, custom_gradient, grad, gradcheck, selective_checkpoint,
    value_and_grad,
};
pub use counters::Counters;
pub use device::Device;
pub use dtype::{DType, Element};
pub use error::{Error, Result};
pub use format::Format;
pub use gpu::{AdapterInfo, AdapterKind, wgpu};
pub use half::f16;
pub use interrupt::Interrupt;
pub use options::{DeviceOptions, Tiling};
pub use profile::{KernelCounts, Profile};
pub use tensor::{
    AttentionOptions, Axes, ConvOptions, CrossEntropyOptions, Grouping, Int, Ints, KeepDims, Nested, Operand, Pair,
    PoolOptions, SliceRange, Tensor, TokenTree, WgslOp, detect_anomalies, eval, no_grad,
};
pub use tune::Tuned;

/// The manual's snippets, as doctests.
#[cfg(doctest)]
#[doc = concat!(
    include_str!("../README.md"),
    include_str!("../docs/guide.md"),
    include_str!("../docs/ops.md"),
    include_str!("../docs/files.md"),
    include_str!("../docs/language-models.md"),
    include_str!("../docs/preferences.md"),
    include_str!("../docs/your-data.md"),
    include_str!("../docs/browser.md"),
    include_str!("../docs/distributed.md")
)]
struct Manual;
