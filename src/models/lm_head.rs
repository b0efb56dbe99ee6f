//! The LM head: from hidden states to logits.

use std::sync::Arc;

use super::decoder::{Decoder, Outline};
use crate::nn::{AdapterSlot, Layer, Module, Visitor};
use crate::{Param, Result, Tensor};

/// A decoder's output layer, whether it has its own weight or is tied to the embedding. A clone is the same layer.
#[derive(Clone, Debug)]
pub struct LmHead {
    decoder: Arc<dyn Decoder>,
    /// For a LoRA adapter on a tied head, which has no `Linear` to hold one.
    tied_slot: AdapterSlot,
}

impl LmHead {
    pub fn of(decoder: Arc<dyn Decoder>) -> Self {
        Self { decoder, tied_slot: AdapterSlot::default() }
    }

    pub fn logits(&self, hidden_states: &Tensor) -> Result<Tensor> {
        let logits = match self.decoder.outline() {
            Outline { head: Some(head), .. } => head.forward(hidden_states),
            Outline { embedding, .. } => self.tied_slot.affine(hidden_states, &embedding.weight, None),
        };
        self.decoder.finish_logits(logits?)
    }

    /// All that the logits depend on.
    pub fn weights(&self) -> Vec<Param> {
        match self.decoder.outline() {
            Outline { head: Some(head), .. } => head.parameters(),
            Outline { embedding, .. } => [embedding.parameters(), self.parameters()].concat(),
        }
    }
}

/// Only what the decoder does not list itself: a tied head's slot.
impl Module for LmHead {
    fn visit(&self, visitor: &mut Visitor) {
        if let Outline { head: None, embedding, .. } = self.decoder.outline() {
            visitor.adapter_slot(&self.tied_slot, &embedding.weight);
        }
    }
}
