//! One pass over the examples.

use super::{Examples, permutation};
use crate::{Device, Error, Result, Tensor};

/// The iterator of [`Examples::batches`]. Each batch is uploaded when it is asked for, while earlier work runs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Batches {
    examples: Examples,
    device: Device,
    size: usize,
    seed: Option<u64>,
    order: Vec<usize>,
    /// How many examples have been yielded.
    done: usize,
    /// How many examples the whole pass yields.
    end: usize,
}

impl Examples {
    /// Every example once, in order, `size` at a time. The last batch may be short.
    pub fn batches(&self, size: usize, device: &Device) -> Batches {
        let end = self.len();
        let device = device.clone();
        Batches { examples: self.clone(), device, size, seed: None, order: (0..end).collect(), done: 0, end }
    }
}

impl Batches {
    /// Shuffles the examples by [`permutation`], and turns on [augmentation](Examples::augmented_batch). Give each
    /// epoch its own seed.
    pub fn shuffled(self, seed: u64) -> Self {
        Self { order: permutation(self.examples.len(), seed), seed: Some(seed), ..self }
    }

    /// Leaves out the last batch if it is short, so that every step has the same shapes.
    pub fn drop_last(self) -> Self {
        Self { end: self.end - self.end.checked_rem(self.size).unwrap_or(0), ..self }
    }
}

impl Iterator for Batches {
    /// Inputs and labels.
    type Item = Result<(Tensor, Tensor)>;

    fn next(&mut self) -> Option<Self::Item> {
        let indices = self.order.get(self.done..self.end)?.chunks(self.size.max(1)).next()?;
        if self.size == 0 {
            self.done = self.end;
            return Some(Err(Error::invalid("batches", "the size must be at least 1")));
        }
        self.done += indices.len();
        Some(self.examples.augmented_batch(indices, self.seed, &self.device))
    }

    // Skipped batches are not uploaded.
    fn nth(&mut self, skipped: usize) -> Option<Self::Item> {
        self.done = self.done.saturating_add(skipped.saturating_mul(self.size));
        self.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.end.saturating_sub(self.done);
        let batches = if self.size == 0 { left.min(1) } else { left.div_ceil(self.size) };
        (batches, Some(batches))
    }
}

impl ExactSizeIterator for Batches {}
