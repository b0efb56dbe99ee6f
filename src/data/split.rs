//! Shuffling examples, and splitting off a validation set.

use std::collections::HashMap;
use std::path::Path;

use crate::Result;
use crate::error::require;
use crate::kernel::math::mix;

/// One example in this many goes to the validation set, where the data has no test set.
const VALIDATION_EVERY: usize = 5;

/// The numbers below `len` in a random order, which depends on nothing but `len` and `seed`, on any platform.
pub fn permutation(len: usize, seed: u64) -> Vec<usize> {
    let mut order: Vec<usize> = (0..len).collect();
    // The Fisher-Yates shuffle.
    for last in (1..len).rev() {
        let draw = mix(mix(seed).wrapping_add(last as u64));
        order.swap(last, (draw % (last as u64 + 1)) as usize);
    }
    order
}

/// One `T` for the training set and one for the validation set.
pub struct TrainValidation<T> {
    pub train: T,
    pub validation: T,
}

impl<T> TrainValidation<T> {
    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> TrainValidation<U> {
        TrainValidation { train: convert(&self.train), validation: convert(&self.validation) }
    }
}

/// Splits the indices of `classes` so that a fifth of each class is the validation set, whatever the run's seed.
pub fn stratified_split(classes: &[i32], path: &Path) -> Result<TrainValidation<Vec<usize>>> {
    let mut seen = HashMap::<i32, usize>::new();
    let (validation, train): (Vec<_>, _) = permutation(classes.len(), 0).into_iter().partition(|&index| {
        let count = seen.entry(classes[index]).or_default();
        *count += 1;
        *count % VALIDATION_EVERY == VALIDATION_EVERY.div_ceil(2)
    });
    require!(in path, !validation.is_empty(), "{} examples are too few to split off a validation set", classes.len());
    Ok(TrainValidation { train, validation })
}

pub fn select<T: Clone>(all: &[T], indices: &[usize]) -> Vec<T> {
    indices.iter().map(|&index| all[index].clone()).collect()
}
