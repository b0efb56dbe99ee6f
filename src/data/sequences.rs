//! Batches of sequences that differ in length.

use crate::error::{ensure, with_room};
use crate::tensor::call::named;
use crate::tensor::checked_len;
use crate::{Device, Element, Result, Tensor};

/// The sequences as the rows of `[batch, longest]`, each padded with `padding`, and their i32 lengths, `[batch]`.
///
/// ```
/// let (tokens, lengths) = tilegrad::data::pad_sequences(&[vec![7, 8], vec![9]], 0, &tilegrad::Device::cpu())?;
/// assert_eq!(tokens.to_vec::<i32>()?, [7, 8, 9, 0]);
/// assert_eq!(lengths.to_vec::<i32>()?, [2, 1]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[track_caller]
pub fn pad_sequences<T: Element>(
    sequences: &[impl AsRef<[T]>],
    padding: T,
    device: &Device,
) -> Result<(Tensor, Tensor)> {
    let longest = sequences.iter().map(|sequence| sequence.as_ref().len()).max().unwrap_or(0);
    pad_sequences_to(sequences, longest, padding, device)
}

/// [`pad_sequences`] to a fixed length, which no sequence may exceed. Each shape of batch is planned afresh, so a few
/// lengths, such as the multiples of 16, train faster than many.
#[track_caller]
pub fn pad_sequences_to<T: Element>(
    sequences: &[impl AsRef<[T]>],
    length: usize,
    padding: T,
    device: &Device,
) -> Result<(Tensor, Tensor)> {
    named("pad_sequences", &[], || {
        let shape = [sequences.len(), length];
        let mut values = with_room(checked_len(&shape)?)?;
        let mut lengths = Vec::new();
        for sequence in sequences.iter().map(AsRef::as_ref) {
            ensure!(
                sequence.len() <= length,
                "sequence {} has {} elements, past {length}",
                lengths.len(),
                sequence.len()
            );
            values.extend(sequence.iter().copied().chain(std::iter::repeat(padding)).take(length));
            lengths.push(sequence.len());
        }
        Ok((Tensor::from_slice(&values, shape, device)?, Tensor::new(lengths, device)?))
    })
}
