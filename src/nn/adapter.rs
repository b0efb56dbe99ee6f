//! A linear layer's arithmetic, and the slot for its LoRA adapter.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Mode;
use crate::autograd::replay;
use crate::error::ensure;
use crate::tensor::call::{check_same_device, scoped};
use crate::tensor::linear::{LoraTerm, Matrix};
use crate::{DType, Param, Result, Tensor};

thread_local! {
    static ADAPTERS_ARE_ON: Cell<bool> = const { Cell::new(true) };
}

/// Runs `body` with every LoRA adapter switched off on this thread, so that a model gives its base model's outputs. That
/// is the reference model of DPO, with no second copy of the weights. Adapters that have been merged stay in.
///
/// An iterator of new tokens runs the model as it is read, so read it within `body`.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::{Layer, Linear, Lora, LoraOptions, Sequential, without_adapters}};
/// # let device = Device::cpu();
/// # let model = Sequential::new().with(Linear::new(4, 4, &device)?);
/// # let x = Tensor::ones([1, 4], &device)?;
/// Lora::attach(&model, LoraOptions::new(2))?;
/// assert!(!without_adapters(|| model.forward(&x))?.requires_grad());
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub fn without_adapters<R>(body: impl FnOnce() -> R) -> R {
    scoped(&ADAPTERS_ARE_ON, false, body)
}

/// A field that lets a linear layer of your own take a LoRA adapter from [`Lora`](super::Lora). Show it to the visitor with
/// [`Visitor::adapter_slot`](super::Visitor::adapter_slot), and compute the layer with [`affine`](Self::affine).
#[derive(Clone, Debug, Default)]
pub struct AdapterSlot {
    pub(super) adapter: Arc<Mutex<Option<Arc<Adapter>>>>,
    /// Whether the layer's weight is `[inputs, outputs]`.
    pub(super) is_transposed: bool,
    /// Whether LoRA's default targets leave the layer out.
    pub(super) only_if_named: bool,
}

/// A linear layer, as a visitor finds it.
#[derive(Debug)]
pub struct Site {
    pub name: String,
    pub weight: Param,
    pub is_tied: bool,
    pub slot: AdapterSlot,
}

#[derive(Debug)]
pub struct Adapter {
    /// LoRA's A, `[rank, inputs]`. For experts it is `[experts · rank, inputs]`, as in `peft`.
    pub down: Param,
    /// LoRA's B, `[outputs, rank]`. For experts it is `[outputs, rank · experts]`.
    pub up: Param,
    pub scale: f64,
    pub dropout: f64,
    pub mode: Mode,
}

impl AdapterSlot {
    /// The slot of a layer whose weight is `[inputs, outputs]`. By default it is `[outputs, inputs]`.
    pub fn transposed() -> Self {
        Self { is_transposed: true, ..Self::default() }
    }

    /// `x · weightᵀ + bias`, with the adapter's part if there is one.
    pub fn affine(&self, x: &Tensor, weight: &Param, bias: Option<&Param>) -> Result<Tensor> {
        let product = self.matmul(x, weight, DType::F16)?;
        bias.map_or_else(|| Ok(product.clone()), |bias| product.add(bias.value_for(x)?))
    }

    /// The result has the factors' type, or `min_dtype` if that is wider.
    pub(super) fn matmul(&self, x: &Tensor, weight: &Param, min_dtype: DType) -> Result<Tensor> {
        ensure!(weight.shape().len() == 2, "the weight must be a matrix");
        let inputs = weight.shape()[usize::from(!self.is_transposed)];
        ensure!(x.shape().last() == Some(&inputs), "the last axis must have size {inputs}");
        check_same_device(x.device(), weight.device())?;
        let matrix = match (weight.packed(), self.is_transposed) {
            (Some(packed), false) => Matrix::Packed(packed.on_device()?),
            (Some(packed), true) => Matrix::Packed(packed.on_device()?.transposed()),
            (None, false) => Matrix::Dense(weight.value_for(x)?),
            (None, true) => Matrix::Dense(weight.value_for(x)?.t()?),
        };
        match (self.active(), matrix) {
            (None, Matrix::Dense(weight)) if min_dtype == DType::F16 => affine(x, &weight, None),
            (None, matrix) => matrix.matmul(&x.as_float()?, min_dtype),
            (Some(adapter), matrix) => {
                let drops = adapter.dropout > 0.0 && adapter.mode.is_training();
                let input = drops.then(|| x.dropped_out(adapter.dropout)).transpose()?;
                let down = adapter.down.value_for(x)?;
                let up = adapter.up.value_for(x)?;
                LoraTerm { input, down, up, scale: adapter.scale }.matmul_with(x, matrix, min_dtype)
            }
        }
    }

    pub(super) fn get(&self) -> Option<Arc<Adapter>> {
        self.adapter.lock().clone()
    }

    /// Its adapter, unless adapters are switched off.
    pub(super) fn active(&self) -> Option<Arc<Adapter>> {
        // A checkpointed block may be recomputed outside the scope that it first ran in.
        self.get().filter(|_| replay::mode(ADAPTERS_ARE_ON.get()))
    }
}

impl Adapter {
    /// The values of an expert adapter's A and B, as `[experts, rank, inputs]` and `[experts, outputs, rank]`.
    pub fn by_expert(&self, [down, up]: [Tensor; 2], experts: usize) -> Result<[Tensor; 2]> {
        let rank = down.shape()[0] / experts;
        Ok([
            down.reshape([experts, rank, down.shape()[1]])?,
            up.reshape([up.shape()[0], rank, experts])?.permute([2, 0, 1])?,
        ])
    }
}

impl Site {
    pub fn is_named(&self, target: &str) -> bool {
        self.name.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
    }

    /// How many matrices it has, if it is a [`GroupedLinear`](super::GroupedLinear).
    pub fn experts(&self) -> Option<usize> {
        self.weight.shape().first().copied().filter(|_| self.weight.shape().len() == 3)
    }

    /// Some rows of the weight, with the adapter's part.
    pub fn merged_rows(&self, rows: Range<usize>) -> Result<Tensor> {
        let weight = self.weight.rows(rows.clone())?;
        let Some(adapter) = self.slot.get() else { return Ok(weight) };
        let down = adapter.down.value();
        let up = adapter.up.value();
        let [down, up] = match self.experts() {
            Some(experts) => adapter.by_expert([down, up], experts)?,
            None => [down, up],
        };
        let [left, right] =
            if self.slot.is_transposed { [down.transpose(-1, -2)?, up.transpose(-1, -2)?] } else { [up, down] };
        let right = if self.experts().is_some() { right.slice(0, rows.clone())? } else { right };
        weight.cast(DType::F32)?.add(left.slice(0, rows)?.matmul(&right)?.mul(adapter.scale))?.cast(weight.dtype())
    }
}

/// `x · weightᵀ + bias`, for `x` of any rank.
pub fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let [_, inputs] = weight.dims()?;
    ensure!(x.shape().last() == Some(&inputs), "the last axis must have size {inputs}");
    let product = if x.rank() == 1 { weight.dot(x)? } else { x.matmul_transposed(weight, false, true)? };
    bias.map_or_else(|| Ok(product.clone()), |bias| product.add(bias))
}
