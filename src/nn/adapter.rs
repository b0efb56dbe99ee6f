//! A linear layer's arithmetic, and the place where it keeps an adapter.

use std::sync::Arc;

use parking_lot::Mutex;

use super::Mode;
use crate::error::ensure;
use crate::tensor::products::LowRank;
use crate::{DType, Param, Result, Tensor};

/// A field that lets a linear layer of your own take an adapter from [`Lora`](super::Lora). Show it to the visitor with
/// [`Visitor::adapter_slot`](super::Visitor::adapter_slot), and compute the layer with [`affine`](Self::affine).
#[derive(Clone, Debug, Default)]
pub struct AdapterSlot(pub(super) Arc<Mutex<Option<Arc<Adapter>>>>);

/// A linear layer, as a visitor finds it.
#[derive(Debug)]
pub struct Site {
    pub name: String,
    /// Whether the weight is `[inputs, outputs]`.
    pub transposed: bool,
    pub weight: Param,
    pub is_tied: bool,
    pub slot: AdapterSlot,
}

#[derive(Debug)]
pub struct Adapter {
    /// `[rank, inputs]` and `[outputs, rank]`.
    pub down: Param,
    pub up: Param,
    pub scale: f64,
    pub dropout: f64,
    pub mode: Mode,
}

impl AdapterSlot {
    /// `x · weightᵀ + bias`, with the adapter's part if there is one. `weight` is `[outputs, inputs]`.
    pub fn affine(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let Some(adapter) = self.get() else { return affine(x, weight, bias) };
        check_inputs(x, weight)?;
        let drops = adapter.dropout > 0.0 && adapter.mode.is_training();
        let input = drops.then(|| x.dropped_out(adapter.dropout)).transpose()?;
        let (down, up) = (adapter.down.value_for(x)?, adapter.up.value_for(x)?);
        let product = LowRank { input, down, up, scale: adapter.scale }.added_to(x, weight)?;
        bias.map_or_else(|| Ok(product.clone()), |bias| product.add(bias))
    }

    pub(super) fn get(&self) -> Option<Arc<Adapter>> {
        self.0.lock().clone()
    }
}

impl Site {
    pub fn is_named(&self, target: &str) -> bool {
        self.name.strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
    }
}

impl Adapter {
    pub fn added_to(&self, weight: &Tensor, transposed: bool) -> Result<Tensor> {
        let (down, up) = (self.down.value(), self.up.value());
        let change = if transposed { down.matmul_transposed(&up, true, true)? } else { up.matmul(&down)? };
        weight.cast(DType::F32)?.add(change.mul(self.scale))?.cast(weight.dtype())
    }
}

/// `x · weightᵀ + bias`, for `x` of any rank.
pub fn affine(x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    check_inputs(x, weight)?;
    let product = if x.rank() == 1 { weight.dot(x)? } else { x.matmul_transposed(weight, false, true)? };
    bias.map_or_else(|| Ok(product.clone()), |bias| product.add(bias))
}

fn check_inputs(x: &Tensor, weight: &Tensor) -> Result<()> {
    let [_, inputs] = weight.dims()?;
    ensure!(x.shape().last() == Some(&inputs), "the last axis must have size {inputs}");
    Ok(())
}
