//! Layers that are one matrix.

use super::{AdapterSlot, Layer, Module, Visitor, default_weights, evaluated, module};
use crate::error::ensure;
use crate::tensor::call::{check_same_device, named, op};
use crate::{DType, Device, Param, Result, Tensor};

/// `x · weightᵀ + bias`, from `[…, inputs]` to `[…, outputs]`.
///
/// ```
/// # use tilegrad::{Device, nn::{Embedding, Linear}};
/// # let device = Device::cpu();
/// // An output layer that shares its weight with an embedding.
/// let embedding = Embedding::new(100, 16, &device)?;
/// let mut head = Linear::new(16, 100, &device)?.without_bias();
/// head.weight = embedding.weight.clone();
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Linear {
    /// `[outputs, inputs]`.
    pub weight: Param,
    /// `[outputs]`.
    pub bias: Option<Param>,
    adapter: AdapterSlot,
}

impl Module for Linear {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
        visitor.adapter_slot(&self.adapter, &self.weight);
    }
}

impl Linear {
    /// A layer with a bias.
    #[track_caller]
    pub fn new(inputs: usize, outputs: usize, device: &Device) -> Result<Self> {
        named("Linear::new", &[], || {
            let weight = default_weights(&[outputs, inputs], inputs, device)?;
            Ok(Self {
                weight,
                bias: Some(default_weights(&[outputs], inputs, device)?),
                adapter: AdapterSlot::default(),
            })
        })
    }

    /// The same layer, which gets a LoRA adapter only if [`LoraOptions::targets`](super::LoraOptions::targets) names it.
    #[must_use]
    pub fn adapted_only_if_named(mut self) -> Self {
        self.adapter.only_if_named = true;
        self
    }

    /// A layer that starts as `weight`, `[outputs, inputs]`, and `bias`, `[outputs]`, in their dtypes.
    #[track_caller]
    pub fn from_weights(weight: &Tensor, bias: Option<&Tensor>) -> Result<Self> {
        named("Linear::from_weights", &[weight].into_iter().chain(bias).collect::<Vec<_>>(), || {
            ensure!(weight.rank() == 2, "the weight must be [outputs, inputs]");
            ensure!(bias.is_none_or(|bias| bias.shape() == &weight.shape()[..1]), "the bias must be [outputs]");
            let bias = bias.map(|bias| evaluated(bias.as_float())).transpose()?;
            Ok(Self { weight: evaluated(weight.as_float())?, bias, adapter: AdapterSlot::default() })
        })
    }

    /// Applies the layer to `x · scale` and returns f32, where `x` is f16 and the f32 `scale` has one number for each
    /// of its rows. The matmul runs in f16, though the scaled input and the result may be past f16's range.
    #[track_caller]
    pub fn forward_scaled(&self, x: &Tensor, scale: &Tensor) -> Result<Tensor> {
        op("Linear", &[x, scale], || {
            let y = self.adapter.matmul(x, &self.weight, DType::F32)?.mul(scale)?;
            self.bias.as_ref().map_or(Ok(y.clone()), |bias| y.add(bias.value()))
        })
    }

    /// Removes the bias.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { bias: None, ..self }
    }
}

impl Layer for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        op("Linear", &[x], || self.adapter.affine(x, &self.weight, self.bias.as_ref()))
    }
}

/// A table of vectors, from i32 indices `[…]` to `[…, width]`.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::{Embedding, Layer}};
/// # let device = Device::cpu();
/// let table = Embedding::new(10, 4, &device)?;
/// assert_eq!(table.forward(&Tensor::new([[1, 2, 3]], &device)?)?.shape(), [1, 3, 4]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Embedding {
    /// `[count, width]`.
    pub weight: Param,
}
module!(Embedding { weight });

impl Embedding {
    /// `count` standard normal vectors.
    #[track_caller]
    pub fn new(count: usize, width: usize, device: &Device) -> Result<Self> {
        named("Embedding::new", &[], || Ok(Self { weight: evaluated(Tensor::randn([count, width], device))? }))
    }

    /// A table of zeros that take no memory, to be loaded. If it is then stored in a [`Format`](crate::Format), it may
    /// have more elements than a tensor can.
    #[track_caller]
    pub fn unloaded(count: usize, width: usize, dtype: DType, device: &Device) -> Result<Self> {
        named("Embedding::unloaded", &[], || {
            let fits = count <= i32::MAX as usize && count.checked_mul(width).is_some_and(|len| len as u64 <= 1 << 36);
            ensure!(fits && dtype.is_float(), "a table cannot be {dtype} [{count}, {width}]: that is past the limit");
            Ok(Self { weight: Param::new(&Tensor::constant(0.0, dtype, &[count, width], device)) })
        })
    }

    /// A table that starts as `weight`, `[count, width]`.
    #[track_caller]
    pub fn from_weight(weight: &Tensor) -> Result<Self> {
        named("Embedding::from_weight", &[weight], || {
            ensure!(weight.rank() == 2, "the table must be [count, width]");
            Ok(Self { weight: evaluated(weight.as_float())? })
        })
    }
}

impl Layer for Embedding {
    fn forward(&self, indices: &Tensor) -> Result<Tensor> {
        op("Embedding", &[indices], || {
            // `take` alone would read a negative index from the end.
            let indices = indices.checked_indices(0..self.weight.shape()[0] as i64, None)?;
            let Some(packed) = self.weight.packed() else { return self.weight.value().take(0, &indices) };
            check_same_device(indices.device(), self.weight.device())?;
            let shape = [indices.shape(), &self.weight.shape()[1..]].concat();
            packed.rows(&indices.reshaped(&[indices.len()])?, self.weight.dtype())?.reshape(&shape[..])
        })
    }
}
