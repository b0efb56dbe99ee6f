//! Putting sequences of like length together, to keep padding low.

/// The share of padding that is worth a batch of its own, beyond a few tokens.
const MAX_PADDING_SHARE: f64 = 0.08;
pub const USUAL_BATCH_COST: usize = 16;

/// An example's length, in tokens.
#[derive(Clone, Copy, Debug)]
pub struct Length {
    pub unpadded: usize,
    /// The sequence length of a batch in which this example is the longest.
    pub padded: usize,
}

impl Length {
    pub const ONE: Self = Self { unpadded: 1, padded: 1 };
}

#[derive(Clone, Copy)]
pub struct GroupLimits {
    /// The most examples in a batch.
    pub rows: usize,
    /// The most tokens in one, with padding.
    pub tokens: usize,
    /// About how many tokens of padding cost as much as one more batch does.
    pub batch_cost: usize,
}

/// Splits `indices` into batches. If all have one length, they keep their order.
pub fn group_by_length(indices: &[usize], length: impl Fn(usize) -> Length, limits: GroupLimits) -> Vec<Vec<usize>> {
    let mut sorted = indices.to_vec();
    let mut batches = Vec::<Vec<usize>>::new();
    let mut unpadded_tokens = 0;
    sorted.sort_by_key(|&index| std::cmp::Reverse(length(index).padded));
    for index in sorted {
        let Length { unpadded, padded } = length(index);
        let has_room = |batch: &&mut Vec<usize>| {
            let batch_length = length(batch[0]).padded;
            let count = batch.len() + 1;
            let pads_little = batch_length == padded
                || (batch_length * count) as f64
                    <= (unpadded_tokens + unpadded + limits.batch_cost) as f64 * (1.0 + MAX_PADDING_SHARE);
            count <= limits.rows && batch_length * count <= limits.tokens && pads_little
        };
        if let Some(batch) = batches.last_mut().filter(has_room) {
            batch.push(index);
            unpadded_tokens += unpadded;
        } else {
            batches.push(vec![index]);
            unpadded_tokens = unpadded;
        }
    }
    batches
}
