//! A language model's examples as batches: packed into rows, or else padded.

use crate::data::{Examples, permutation};
use crate::models::{Example, LanguageModel, PackedBatch, Packer, Score, padded_len};
use crate::train::TokenCounts;
use crate::{Device, Result, Tensor};

pub struct SequenceBatch {
    form: Form,
    tokens: usize,
}

enum Form {
    Packed(PackedBatch),
    Padded { inputs: Tensor, labels: Tensor },
}

impl SequenceBatch {
    pub fn packed(examples: &[&Example], packer: &Packer, max_tokens: usize, device: &Device) -> Result<Self> {
        let batch = packer.pack(examples.iter().copied(), max_tokens, device)?;
        Ok(Self { form: Form::Packed(batch), tokens: examples.iter().map(|example| example.tokens.len() - 1).sum() })
    }

    pub fn loss(&self, model: &LanguageModel) -> Result<Tensor> {
        match &self.form {
            Form::Packed(batch) => model.packed_loss(batch),
            Form::Padded { inputs, labels } => model.loss(inputs, labels),
        }
    }

    pub fn score(&self, model: &LanguageModel) -> Result<Score> {
        match &self.form {
            Form::Packed(batch) => model.packed_score(batch),
            Form::Padded { inputs, labels } => model.score(inputs, labels),
        }
    }

    pub fn token_counts(&self) -> TokenCounts {
        let computed_tokens = match &self.form {
            Form::Packed(batch) => batch.computed_tokens(),
            Form::Padded { inputs, .. } => inputs.len(),
        };
        TokenCounts { tokens: self.tokens, computed_tokens }
    }
}

/// Puts examples together, with up to `max_tokens` in a batch.
#[derive(Clone, Copy)]
pub struct Batcher {
    /// With none, batches are padded. Pieces of one text have nothing to gain by packing.
    pub packer: Option<Packer>,
    pub max_tokens: usize,
}

impl Batcher {
    pub fn groups(&self, examples: &Examples, indices: &[usize], max_examples: usize) -> Vec<Vec<usize>> {
        let Some(packer) = &self.packer else { return examples.grouped(indices, max_examples, self.max_tokens) };
        let groups = packer.groups(&chosen(examples, indices), max_examples, self.max_tokens);
        groups.into_iter().map(|places| places.into_iter().map(|place| indices[place]).collect()).collect()
    }

    pub fn batch(&self, examples: &Examples, indices: &[usize], device: &Device) -> Result<SequenceBatch> {
        let sequences = chosen(examples, indices);
        if let Some(packer) = &self.packer {
            return SequenceBatch::packed(&sequences, packer, self.max_tokens, device);
        }
        let (inputs, labels) = examples.batch(indices, device)?;
        let tokens = sequences.iter().map(|example| example.tokens.len() - 1).sum();
        Ok(SequenceBatch { form: Form::Padded { inputs, labels }, tokens })
    }
}

fn chosen<'a>(examples: &'a Examples, indices: &[usize]) -> Vec<&'a Example> {
    indices.iter().map(|&index| &examples.sequences()[index]).collect()
}

/// A length of row that holds all but a few steps of `batch` examples, and the `longest` example alone.
pub fn usual_row_len(examples: &Examples, packer: &Packer, batch: usize, longest: usize) -> usize {
    /// The steps that are tried, and how many of those may be longer.
    const STEPS: usize = 256;
    const LONGER: usize = 4;
    let orders = (0..STEPS as u64).map(|seed| permutation(examples.len(), seed));
    let steps = orders.flat_map(|order| Vec::from_iter(order.chunks(batch).take(STEPS).map(<[_]>::to_vec)));
    let mut lengths = Vec::from_iter(steps.take(STEPS).map(|indices| packer.row_len(chosen(examples, &indices))));
    lengths.sort_unstable();
    let usual = lengths.iter().nth_back(LONGER).copied().unwrap_or(0);
    padded_len(usual).min(batch.saturating_mul(longest)).max(longest)
}
