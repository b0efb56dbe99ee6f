//! A batch's tokens as the rows of one matrix. Only attention needs them side by side, so only it pays for padding.

use crate::models::padded_len;
use crate::{Result, Tensor};

pub struct Rows {
    /// The batch, and the time.
    shape: [usize; 2],
    /// The place in the batch of each row, and the row of each place, unless the two are the same.
    packing: Option<[Tensor; 2]>,
    /// Those of the texts before their padding.
    pub lengths: Option<Tensor>,
}

impl Rows {
    pub fn whole(shape: [usize; 2]) -> Self {
        Self { shape, packing: None, lengths: None }
    }

    /// Leaves out the padding of `tokens`, if the host knows them and an eighth would go.
    pub fn of_tokens(tokens: &Tensor) -> Result<Self> {
        let known = tokens.known_values().unwrap_or_default();
        let mut places = Vec::from_iter((0..known.len()).filter(|&place| known[place] != -1));
        let count = padded_len(places.len());
        let mut packing = None;
        if !places.is_empty() && 8 * count <= 7 * known.len() {
            // Padding reads the first row, and spare rows the first place. Nothing reads what they make of it.
            let mut rows = vec![0; known.len()];
            places.iter().enumerate().for_each(|(row, &place)| rows[place] = row);
            places.resize(count, 0);
            packing = Some([Tensor::new(places, tokens.device())?, Tensor::new(rows, tokens.device())?]);
        }
        Ok(Self { shape: tokens.dims()?, packing, lengths: Some(tokens.ne(-1)?.sum(-1)?) })
    }

    /// From `[batch, time, width]`.
    pub fn pack(&self, x: &Tensor) -> Result<Tensor> {
        let all = x.reshape([self.shape[0] * self.shape[1], x.size(-1)?])?;
        self.packing.as_ref().map_or(Ok(all.clone()), |[places, _]| all.take(0, places))
    }

    pub fn unpack(&self, x: &Tensor) -> Result<Tensor> {
        let all = self.packing.as_ref().map_or(Ok(x.clone()), |[_, rows]| x.take(0, rows))?;
        all.reshape([self.shape[0], self.shape[1], x.size(-1)?])
    }
}
