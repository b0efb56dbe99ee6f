//! The inputs and outputs of a gradient rule.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{Record, Step};
use crate::graph::View;
use crate::layout::Layout;
use crate::{DType, Error, Result, Tensor};

/// What a gradient rule can read.
pub struct Context<'a> {
    pub step: &'a Arc<Step>,
    pub record: &'a Record,
    /// The upstream gradient.
    pub dy: &'a Tensor,
    /// For each input, whether its gradient is needed.
    pub wanted: SmallVec<[bool; 4]>,
}

/// What a rule adds to an input's gradient.
pub enum Contribution {
    /// A gradient for the whole input, perhaps still broadcast, and of any float type.
    Whole(Tensor),
    /// A gradient for the whole input as a matrix: the sum of these pairs' matmuls. The pairs from all the layers that
    /// read one input are summed in one pass.
    Matmuls(Vec<[Tensor; 2]>),
    /// A gradient for a region of the input. Adding in place keeps many slices of one tensor cheap.
    Part(Layout, Tensor),
    /// Gradients for the positions along `axis` that `indices` name.
    Scattered { values: Tensor, indices: Tensor, axis: usize },
}

/// One for each input, or `None` where the gradient is zero or not wanted.
pub type Contributions = SmallVec<[Option<Contribution>; 2]>;

impl Context<'_> {
    pub fn input(&self, index: usize) -> Result<Tensor> {
        let input = &self.record.inputs[index];
        self.restore(input.value.as_ref(), input.step.as_ref())
    }

    pub fn result(&self) -> Result<Tensor> {
        self.restore(self.record.result.as_ref(), Some(self.step))
    }

    /// The shape of an input whose gradient is wanted.
    pub fn shape(&self, index: usize) -> &[usize] {
        self.record.inputs[index].step.as_ref().map_or(&[], |step| &step.shape)
    }

    /// The type in which an input's gradient is wanted: f32 for an f16 copy of an f32 parameter.
    pub fn dtype(&self, index: usize) -> DType {
        self.record.inputs[index].step.as_ref().map_or(self.dy.dtype(), |step| step.dtype)
    }

    /// Runs `rule` for each input whose gradient is wanted.
    pub fn each(&self, mut rule: impl FnMut(usize) -> Result<Tensor>) -> Result<Contributions> {
        let run = |(index, &wanted): (usize, &bool)| wanted.then(|| rule(index).map(Contribution::Whole)).transpose();
        self.wanted.iter().enumerate().map(run).collect()
    }

    fn restore(&self, value: Option<&View>, step: Option<&Arc<Step>>) -> Result<Tensor> {
        let value =
            value.ok_or_else(|| Error::invalid("", "a gradient rule reads a value that `Rule::reads` omits"))?;
        Ok(Tensor::from_parts(value.clone(), &self.step.device, step.cloned()))
    }
}
