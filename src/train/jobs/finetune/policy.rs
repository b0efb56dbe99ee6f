//! The model that a fine-tune trains, which is also its own reference model.

use crate::models::LanguageModel;
use crate::nn::{Module, without_adapters};
use crate::train::jobs::sequences::{Batcher, SequenceBatch};
use crate::{Result, Snapshot, Tensor};

pub struct Policy {
    pub model: LanguageModel,
    pub reference: Reference,
    pub batcher: Batcher,
    /// The most tokens that the model reads of one sequence.
    pub context: usize,
}

/// What makes the model as it was when the run began.
#[derive(Default)]
pub struct Reference {
    /// Of what is trained, apart from new adapters.
    pub snapshot: Snapshot,
    /// Those started at zero, so they are switched off.
    pub has_new_adapters: bool,
}

impl Policy {
    /// [`SequenceBatch::log_probabilities`], with no dropout: it would differ between the passes that are compared.
    pub fn log_probabilities(&self, batch: &SequenceBatch, temperature: f64) -> Result<Tensor> {
        self.model.set_training(false);
        batch.log_probabilities(&self.model, temperature)
    }

    /// Those, less the reference model's.
    pub fn log_ratios(&self, batch: &SequenceBatch) -> Result<Tensor> {
        let Reference { snapshot, has_new_adapters } = &self.reference;
        let of_the_model = || self.log_probabilities(batch, 1.0);
        let reference =
            snapshot.during(|| if *has_new_adapters { without_adapters(of_the_model) } else { of_the_model() })?;
        // Its activations are gone before the model's own are made.
        reference.eval()?;
        of_the_model()?.sub(reference)
    }
}
