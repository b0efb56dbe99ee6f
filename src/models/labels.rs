//! The labels of a batch of tokens, and the positions that they score.

use std::borrow::Cow;

use crate::{Device, Result, Tensor, custom_gradient};

/// The label of a position that is not scored, such as padding or a prompt.
pub const IGNORED: i32 = -100;

/// The next token at each position of a batch, or -100 where that is not scored: an i32 tensor, or a slice.
pub trait Labels {
    /// Their values, on the host.
    fn on_host(&self) -> Result<Cow<'_, [i32]>>;
}

impl Labels for Tensor {
    /// One that was made from the host's values is not read back.
    fn on_host(&self) -> Result<Cow<'_, [i32]>> {
        self.known_values().map_or_else(|| self.to_vec(), Ok).map(Cow::Owned)
    }
}

impl Labels for [i32] {
    fn on_host(&self) -> Result<Cow<'_, [i32]>> {
        Ok(Cow::Borrowed(self))
    }
}

impl Labels for Vec<i32> {
    fn on_host(&self) -> Result<Cow<'_, [i32]>> {
        Ok(Cow::Borrowed(self))
    }
}

impl<const N: usize> Labels for [i32; N] {
    fn on_host(&self) -> Result<Cow<'_, [i32]>> {
        Ok(Cow::Borrowed(self))
    }
}

/// `len` rounded up to one of eight sizes in each doubling, so that batches share plans and little is padding.
pub fn padded_len(len: usize) -> usize {
    len.next_multiple_of((len.next_power_of_two() / 16).max(8))
}

/// A batch's scored positions, packed into rows. A few rows at the end may be padding.
pub struct ScoredRows {
    /// Each row's label.
    pub labels: Vec<i32>,
    /// How many are scored.
    pub count: usize,
    /// `None` if packing would save nothing, so that every position is a row.
    indices: Option<Indices>,
}

/// No position is in two rows, so a gather one way has a gather the other way as its gradient, with nothing to sort.
#[derive(Clone)]
struct Indices {
    position_of_row: Tensor,
    row_of_position: Tensor,
    /// `[positions, 1]`.
    is_scored: Tensor,
}

impl Indices {
    fn to_rows(&self, by_position: &Tensor) -> Result<Tensor> {
        by_position.take(0, &self.position_of_row)
    }

    fn to_positions(&self, by_row: &Tensor) -> Result<Tensor> {
        self.is_scored.where_cond(by_row.take(0, &self.row_of_position), 0)
    }
}

impl ScoredRows {
    /// Every position is a row.
    pub fn all(labels: Vec<i32>) -> Self {
        Self { count: labels.iter().filter(|&&label| label != IGNORED).count(), labels, indices: None }
    }

    pub fn of(labels: &[i32], device: &Device) -> Result<Self> {
        let mut position_of_row: Vec<usize> = (0..labels.len()).filter(|&at| labels[at] != IGNORED).collect();
        let count = position_of_row.len();
        let rows = padded_len(count.max(1));
        if rows >= labels.len() {
            return Ok(Self::all(labels.to_vec()));
        }
        let mut row_labels = vec![IGNORED; rows];
        let mut row_of_position = vec![IGNORED; labels.len()];
        for (row, &position) in position_of_row.iter().enumerate() {
            row_labels[row] = labels[position];
            row_of_position[position] = row as i32;
        }
        position_of_row.resize(rows, 0);
        let indices = Indices {
            position_of_row: Tensor::new(position_of_row, device)?,
            is_scored: Tensor::new(&row_of_position, device)?.ne(IGNORED)?.unsqueeze(-1)?,
            row_of_position: Tensor::new(Vec::from_iter(row_of_position.iter().map(|&row| row.max(0))), device)?,
        };
        Ok(Self { labels: row_labels, count, indices: Some(indices) })
    }

    /// From `[positions, width]` to `[rows, width]`.
    pub fn pack(&self, by_position: Tensor) -> Result<Tensor> {
        let Some(indices) = &self.indices else { return Ok(by_position) };
        let owned = indices.clone();
        custom_gradient(&[&by_position], |x| indices.to_rows(&x[0]), move |_, _, dy| Ok(vec![owned.to_positions(dy)?]))
    }

    /// From `[rows, width]` to `[positions, width]`, with zeros where nothing is scored. The padding rows get a stray
    /// gradient, which their ignored labels stop.
    pub fn unpack(&self, by_row: Tensor) -> Result<Tensor> {
        let Some(indices) = &self.indices else { return Ok(by_row) };
        let owned = indices.clone();
        custom_gradient(&[&by_row], |x| indices.to_positions(&x[0]), move |_, _, dy| Ok(vec![owned.to_rows(dy)?]))
    }
}
