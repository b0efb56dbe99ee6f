//! A linear layer with a matrix for each expert.

use super::{AdapterSlot, Module, Visitor, default_weights, evaluated};
use crate::error::ensure;
use crate::tensor::call::{check_same_device, named, op};
use crate::tensor::fast::grouped::Product;
use crate::tensor::grouped::Stack;
use crate::{DType, Device, Grouping, Param, Result, Tensor};

/// A [grouped matmul](Tensor::grouped_matmul) whose weights may be quantised, kept on the host, or given
/// [LoRA adapters](super::LoraOptions::expert_rank). Its parameter has the layer's own name, as in `transformers`.
#[derive(Debug)]
#[non_exhaustive]
pub struct GroupedLinear {
    /// `[experts, outputs, inputs]`, unless it is [transposed](Self::transposed).
    pub weight: Param,
    adapter: AdapterSlot,
}

impl Module for GroupedLinear {
    fn visit(&self, visitor: &mut Visitor) {
        self.weight.visit(visitor);
        visitor.adapter_slot(&self.adapter, &self.weight);
    }
}

impl GroupedLinear {
    /// Each matrix starts as a [`Linear`](super::Linear)'s does.
    #[track_caller]
    pub fn new(experts: usize, inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        named("GroupedLinear::new", &[], || Ok(Self::of(default_weights(&[experts, outputs, inputs], inputs, device)?)))
    }

    /// A layer that starts as `weight`.
    #[track_caller]
    pub fn from_weight(weight: &Tensor) -> Result<Self> {
        named("GroupedLinear::from_weight", &[weight], || {
            ensure!(weight.rank() == 3, "the weight must be [experts, outputs, inputs]");
            evaluated(weight.as_float()).map(Self::of)
        })
    }

    /// A weight of zeros that take no memory, to be loaded. In a [`Format`](crate::Format) it may be larger than a tensor can.
    #[track_caller]
    pub fn unloaded(shape: [usize; 3], dtype: DType, device: &Device) -> Result<Self> {
        named("GroupedLinear::unloaded", &[], || {
            let rows = shape[0].saturating_mul(shape[1]);
            let fits = rows <= i32::MAX as usize && rows.checked_mul(shape[2]).is_some_and(|len| len as u64 <= 1 << 36);
            ensure!(fits && dtype.is_float(), "experts cannot be {dtype} {shape:?}: that is past the limit");
            Ok(Self::of(Param::new(&Tensor::constant(0.0, dtype, &shape, device))))
        })
    }

    fn of(weight: Param) -> Self {
        Self { weight, adapter: AdapterSlot::default() }
    }

    /// Takes its weight to be `[experts, inputs, outputs]`.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { adapter: AdapterSlot::transposed(), ..self }
    }

    /// Applies each row's expert.
    #[track_caller]
    pub fn forward(&self, x: &Tensor, grouping: &Grouping) -> Result<Tensor> {
        op("GroupedLinear", &[x, grouping.indices()], || self.matmul(x, grouping, DType::F16))
    }

    /// As [`Linear::forward_scaled`](super::Linear::forward_scaled). `scale` has the shape of `x`, but for a last axis of 1.
    #[track_caller]
    pub fn forward_scaled(&self, x: &Tensor, scale: &Tensor, grouping: &Grouping) -> Result<Tensor> {
        op("GroupedLinear", &[x, scale, grouping.indices()], || {
            let y = self.matmul(x, grouping, DType::F32)?;
            y.mul(if scale.rank() < y.rank() { scale.unsqueeze(-1)? } else { scale.clone() })
        })
    }

    fn matmul(&self, x: &Tensor, grouping: &Grouping, min_dtype: DType) -> Result<Tensor> {
        check_same_device(x.device(), self.weight.device())?;
        let stack = match self.weight.packed() {
            Some(packed) => Stack::Packed(packed),
            None => Stack::Dense(self.weight.value_for(x)?),
        };
        let product = if self.adapter.is_transposed { Product::ByMatrices } else { Product::ByTransposes };
        let y = stack.matmul(x, grouping, product, min_dtype)?;
        let Some(adapter) = self.adapter.active() else { return Ok(y) };
        let [down, up] =
            adapter.by_expert([adapter.down.value_for(x)?, adapter.up.value_for(x)?], grouping.groups())?;
        let projected = x.grouped_matmul(&down, grouping)?.mul(adapter.scale)?;
        y.add(Stack::Dense(up).matmul(&projected, grouping, Product::ByTransposes, min_dtype)?)
    }
}
