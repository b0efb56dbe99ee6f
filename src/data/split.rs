//! Ordering examples, and choosing those to hold out.

use std::collections::HashMap;
use std::path::Path;

use crate::Result;
use crate::error::require;
use crate::kernel::math::mix;

/// One example in this many is held out, where the data has no test set.
const HELD_OUT_EVERY: usize = 5;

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

/// The indices to train on and those to hold out: a fifth of each class, whatever the run's seed.
pub fn hold_out(classes: &[i32], path: &Path) -> Result<[Vec<usize>; 2]> {
    let mut seen = HashMap::<i32, usize>::new();
    let (test, train): (Vec<_>, _) = permutation(classes.len(), 0).into_iter().partition(|&index| {
        let count = seen.entry(classes[index]).or_default();
        *count += 1;
        *count % HELD_OUT_EVERY == HELD_OUT_EVERY.div_ceil(2)
    });
    require!(in path, !test.is_empty(), "{} examples are too few to split off a validation set", classes.len());
    Ok([train, test])
}

pub fn chosen<T: Clone>(all: &[T], indices: &[usize]) -> Vec<T> {
    indices.iter().map(|&index| all[index].clone()).collect()
}
