//! The LM head: from hidden states to logits.

use std::sync::{Arc, OnceLock};

use super::decoder::{Decoder, Outline};
use crate::nn::{AdapterSlot, Layer, Linear, Module, Visitor};
use crate::{DType, Param, Result, Tensor, no_grad};

/// A scale for the logits' gradient that keeps small probabilities from underflowing f16.
pub const GRADIENT_SCALE: f64 = 256.0;
/// The gradient of a hidden state is at most twice the largest weight. This leaves it half of f16's range.
const MAX_SCALED_WEIGHT: f64 = 16384.0;

/// A decoder's output layer, whether it has its own weight or is tied to the embedding. A clone is the same layer.
#[derive(Clone, Debug)]
pub struct LmHead {
    decoder: Arc<dyn Decoder>,
    /// For a LoRA adapter on a tied head, which has no `Linear` to hold one.
    tied_slot: AdapterSlot,
    /// In place of a tied head, once the two are to differ.
    untied: Option<Arc<Linear>>,
    gradient_scale: OnceLock<Tensor>,
}

impl LmHead {
    pub fn of(decoder: Arc<dyn Decoder>) -> Self {
        Self { decoder, tied_slot: AdapterSlot::default(), untied: None, gradient_scale: OnceLock::new() }
    }

    /// The decoder's, with this head.
    pub fn outline(&self) -> Outline<'_> {
        let outline = self.decoder.outline();
        Outline { head: self.untied.as_deref().or(outline.head), ..outline }
    }

    /// Gives a tied head its own copy of the embedding.
    pub fn untie(&mut self) -> Result<()> {
        if let Outline { head: None, embedding, .. } = self.outline() {
            let copy = Linear::from_weights(&embedding.weight.value().detach(), None)?;
            self.untied = Some(Arc::new(copy));
        }
        Ok(())
    }

    pub fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        let logits = match self.outline() {
            Outline { head: Some(head), .. } => head.forward(hidden_states),
            Outline { embedding, .. } => self.tied_slot.affine(hidden_states, &embedding.weight, None),
        };
        self.decoder.finish_logits(logits?)
    }

    /// All that the logits depend on.
    pub fn weights(&self) -> Vec<Param> {
        match self.outline() {
            Outline { head: Some(head), .. } => head.parameters(),
            Outline { embedding, .. } => [embedding.parameters(), self.parameters()].concat(),
        }
    }

    /// [`GRADIENT_SCALE`], or a lower power of two if with that the gradient of a hidden state could overflow f16. The first
    /// call reads the weights, in pieces of `piece_bytes`.
    pub fn gradient_scale(&self, piece_bytes: usize) -> Result<Tensor> {
        if let Some(scale) = self.gradient_scale.get() {
            return Ok(scale.clone());
        }
        let Outline { head, embedding, .. } = self.outline();
        let weight = head.map_or(&embedding.weight, |head| &head.weight);
        let rows = weight.shape()[0];
        let rows_per_piece = (piece_bytes / (4 * weight.shape()[1])).max(1);
        let mut largest = Tensor::full([], (MAX_SCALED_WEIGHT / GRADIENT_SCALE) as f32, weight.device())?;
        for start in (0..rows).step_by(rows_per_piece) {
            let piece = no_grad(|| weight.rows(start..rows.min(start + rows_per_piece)))?;
            largest = largest.maximum(piece.detach().abs()?.max(..)?.cast(DType::F32)?)?;
            drop(piece);
            largest.eval()?;
        }
        let mut scale = largest.full_like(GRADIENT_SCALE);
        for _ in 0..3 {
            scale = largest.mul(&scale)?.gt(MAX_SCALED_WEIGHT)?.where_cond(scale.mul(1.0 / 16.0)?, &scale)?;
        }
        scale.eval()?;
        Ok(self.gradient_scale.get_or_init(|| scale).clone())
    }
}

/// Only what the decoder does not list itself.
impl Module for LmHead {
    fn visit(&self, visitor: &mut Visitor) {
        if let Some(untied) = &self.untied {
            untied.visit(visitor);
        } else if let Outline { head: None, embedding, .. } = self.outline() {
            visitor.adapter_slot(&self.tied_slot, &embedding.weight);
        }
    }
}
