//! Layers, and the traits that make a struct a model.
//!
//! Parameter names, shapes and initial values follow PyTorch, so weights move both ways. Parameters are f32; a layer
//! that is given f16 computes and answers in f16, which is how mixed precision works. The losses are methods of
//! [`Tensor`], such as [`cross_entropy`](Tensor::cross_entropy) and [`mse_loss`](Tensor::mse_loss).
//!
//! ```
//! use tilegrad::nn::{Layer, Linear, Module, Sequential};
//! use tilegrad::{Device, Tensor};
//!
//! let device = Device::cpu();
//! let model = Sequential::new().with(Linear::new(4, 8, &device)?).with(Tensor::relu).with(Linear::new(8, 2, &device)?);
//! assert_eq!(model.forward(&Tensor::randn([5, 4], &device)?)?.shape(), [5, 2]);
//! assert!(model.state_dict().keys().eq(["0.bias", "0.weight", "2.bias", "2.weight"]));
//! # Ok::<(), tilegrad::Error>(())
//! ```

mod adapter;
mod attention;
mod conv;
mod dropout;
mod grouped_linear;
mod gru;
mod kv_cache;
mod linear;
mod lora;
mod loss;
mod lstm;
mod memory_plan;
mod merged;
mod mixture;
mod mode;
mod module;
mod norm;
mod rotary;
mod sequential;
mod shared_uploads;
pub(crate) mod state;
mod weights;

pub use adapter::{AdapterSlot, without_adapters};
pub use attention::MultiHeadAttention;
pub use conv::{Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d};
pub use dropout::Dropout;
pub use grouped_linear::GroupedLinear;
pub use gru::{Gru, GruOptions};
pub use kv_cache::KvCache;
pub use linear::{Embedding, Linear};
pub use lora::{AdapterInfo, BaseModel, Lora, LoraOptions};
pub use lstm::{Lstm, LstmOptions, LstmState};
pub use memory_plan::{MemoryPlan, RowLengths, Workload};
pub use merged::Merged;
pub use mixture::{MixtureOfExperts, Routing};
pub use mode::Mode;
pub use module::{Layer, Module, Visitor};
pub use norm::{BatchNorm, GroupNorm, LayerNorm, RmsNorm};
pub use rotary::{Rotary, Rotation};
pub use sequential::Sequential;
pub use shared_uploads::SharedUploads;
pub use state::StateDict;
pub use weights::{Join, Placement, Weights};

pub use crate::module;

use crate::{Device, Param, Result, Tensor};

/// A parameter whose value is computed now, so that no step has to plan its initialisation.
fn evaluated(value: Result<Tensor>) -> Result<Param> {
    let value = value?;
    value.eval()?;
    Ok(Param::new(&value))
}

/// PyTorch's default: uniform within `1 / √fan_in` of zero.
fn default_weights(shape: &[usize], fan_in: usize, device: &Device) -> Result<Param> {
    let bound = if fan_in == 0 { 0.0 } else { (fan_in as f64).sqrt().recip() };
    evaluated(Tensor::uniform(shape, -bound, bound, device))
}

/// A vector with one value for each channel, shaped to broadcast along axis 1 of a tensor of `rank`.
fn by_channel(vector: &Tensor, rank: usize) -> Result<Tensor> {
    let mut shape = vec![1; rank - 1];
    shape[0] = vector.len();
    vector.reshape(shape)
}
