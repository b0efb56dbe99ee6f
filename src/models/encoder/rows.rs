//! Unpadding: a batch's tokens as the rows of one matrix. Only attention needs `[batch, time]`, so only it pays for
//! padding.

use crate::models::padded_len;
use crate::{Result, Tensor};

pub struct Rows {
    batch: usize,
    time: usize,
    /// `None` if the padding is kept.
    packing: Option<Packing>,
    /// The length of each text before its padding.
    pub lengths: Option<Tensor>,
}

/// Indices between the rows and the positions of the flattened batch.
struct Packing {
    position_of_row: Tensor,
    row_of_position: Tensor,
}

impl Rows {
    /// For a batch with no padding.
    pub fn whole(batch: usize, time: usize) -> Self {
        Self { batch, time, packing: None, lengths: None }
    }

    /// Leaves out the padding of `tokens`, if the host knows them and that saves an eighth of the rows.
    pub fn of_tokens(tokens: &Tensor) -> Result<Self> {
        let known = tokens.known_values().unwrap_or_default();
        let mut positions = Vec::from_iter((0..known.len()).filter(|&position| known[position] != -1));
        let count = padded_len(positions.len());
        let mut packing = None;
        if !positions.is_empty() && 8 * count <= 7 * known.len() {
            // Padding reads the first row, and spare rows the first position. Their results are never used.
            let mut rows = vec![0; known.len()];
            for (row, &position) in positions.iter().enumerate() {
                rows[position] = row;
            }
            positions.resize(count, 0);
            packing = Some(Packing {
                position_of_row: Tensor::new(positions, tokens.device())?,
                row_of_position: Tensor::new(rows, tokens.device())?,
            });
        }
        let [batch, time] = tokens.dims()?;
        Ok(Self { batch, time, packing, lengths: Some(tokens.ne(-1)?.sum(-1)?) })
    }

    /// From `[batch, time, width]` to `[rows, width]`.
    pub fn pack(&self, x: &Tensor) -> Result<Tensor> {
        let flat = x.reshape([self.batch * self.time, x.size(-1)?])?;
        match &self.packing {
            Some(packing) => flat.take(0, &packing.position_of_row),
            None => Ok(flat),
        }
    }

    /// From `[rows, width]` to `[batch, time, width]`.
    pub fn unpack(&self, x: &Tensor) -> Result<Tensor> {
        let shape = [self.batch, self.time, x.size(-1)?];
        match &self.packing {
            Some(packing) => x.take(0, &packing.row_of_position)?.reshape(shape),
            None => x.reshape(shape),
        }
    }
}
