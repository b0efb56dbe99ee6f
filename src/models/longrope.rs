//! Padded batches under LongRoPE, whose factors depend on the length of the text.

use super::LanguageModel;
use super::labels::{IGNORED, Labels};
use crate::{Result, Tensor};

impl LanguageModel {
    /// The [hidden states](Self::hidden_states) that each row of `tokens` would have alone and with no padding. A row
    /// ends at its last label.
    pub(super) fn hidden_states_of_examples(&self, tokens: &Tensor, labels: &[i32]) -> Result<Tensor> {
        let [batch, time] = tokens.dims()?;
        let Some(threshold) = self.decoder.longrope_threshold().filter(|threshold| (1..time).contains(threshold))
        else {
            return self.hidden_states(tokens);
        };
        let is_long = |&row: &usize| labels[row * time..][threshold..time].iter().any(|&label| label != IGNORED);
        let (long, short): (Vec<usize>, Vec<usize>) = (0..batch).partition(is_long);
        if short.is_empty() {
            return self.hidden_states(tokens);
        }

        let values = tokens.on_host()?;
        let pass = |rows: &[usize], length: usize| {
            let chosen = Vec::from_iter(rows.iter().flat_map(|row| &values[row * time..][..length]).copied());
            self.hidden_states(&Tensor::from_slice(&chosen, [rows.len(), length], tokens.device())?)
        };
        let of_short = pass(&short, threshold)?.pad(&[[0, time - threshold], [0, 0]], 0.0)?;
        if long.is_empty() {
            return Ok(of_short);
        }
        let mut places = vec![0; batch];
        for (place, &row) in short.iter().chain(&long).enumerate() {
            places[row] = place;
        }
        Tensor::concat(&[of_short, pass(&long, time)?], 0)?.take(0, &Tensor::new(places, tokens.device())?)
    }
}
