//! What a block's linear layers read, in mixed precision.

use crate::nn::{GroupedLinear, Layer, Linear};
use crate::{DType, Grouping, KeepDims, Result, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    /// The activations all have this type.
    Plain(DType),
    /// They may outgrow f16, so they are f32. Only a matmul's operands are f16, once they have been scaled to fit.
    Guarded,
}

pub struct Input {
    x: Tensor,
    /// What each row has been divided by.
    scale: Option<Tensor>,
}

impl Precision {
    pub fn input(self, x: &Tensor) -> Result<Input> {
        match self {
            Self::Plain(dtype) => Ok(Input { x: x.cast(dtype)?, scale: None }),
            Self::Guarded => {
                let scale = size_of(&x.detach().square()?.mean(KeepDims(-1))?)?;
                Ok(Input { x: x.div(&scale)?.cast(DType::F16)?, scale: Some(scale) })
            }
        }
    }
}

/// The root mean square, but never zero.
pub fn size_of(mean_square: &Tensor) -> Result<Tensor> {
    mean_square.add(1e-30)?.sqrt()
}

impl Input {
    pub fn through(&self, layer: &Linear) -> Result<Tensor> {
        self.scale.as_ref().map_or_else(|| layer.forward(&self.x), |scale| layer.forward_scaled(&self.x, scale))
    }

    pub fn through_experts(&self, layer: &GroupedLinear, grouping: &Grouping) -> Result<Tensor> {
        match &self.scale {
            Some(scale) => layer.forward_scaled(&self.x, scale, grouping),
            None => layer.forward(&self.x, grouping),
        }
    }
}
