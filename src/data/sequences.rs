//! Batches of sequences that differ in length.

use crate::{Device, Element, Result, Tensor};

/// The sequences as the rows of `[batch, longest]`, each filled out with `padding`, and their i32 lengths, `[batch]`.
///
/// ```
/// let (tokens, lengths) = tilegrad::data::pad_sequences(&[vec![7, 8], vec![9]], 0, &tilegrad::Device::cpu())?;
/// assert_eq!((tokens.to_vec::<i32>()?, lengths.to_vec::<i32>()?), (vec![7, 8, 9, 0], vec![2, 1]));
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub fn pad_sequences<T: Element>(
    sequences: &[impl AsRef<[T]>],
    padding: T,
    device: &Device,
) -> Result<(Tensor, Tensor)> {
    let longest = sequences.iter().map(|sequence| sequence.as_ref().len()).max().unwrap_or(0);
    let (mut values, mut lengths) = (Vec::new(), Vec::new());
    for sequence in sequences.iter().map(AsRef::as_ref) {
        values.extend(sequence.iter().copied().chain(std::iter::repeat(padding)).take(longest));
        lengths.push(sequence.len() as i32);
    }
    let batch = sequences.len();
    Ok((Tensor::from_slice(&values, [batch, longest], device)?, Tensor::from_slice(&lengths, [batch], device)?))
}
