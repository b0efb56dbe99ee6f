//! Several texts, or pairs of texts, as padded tensors.

use tokenizers::{Encoding, PostProcessor, TruncationDirection, TruncationParams, truncate_encodings};

use super::{Tokenizer, failed, token_ids};
use crate::{Device, Error, Result, Tensor};

const OP: &str = "Tokenizer::batch";

/// The settings of [`Tokenizer::batch`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BatchOptions {
    special_tokens: bool,
    max_length: usize,
    multiple: usize,
    truncation_side: TruncationDirection,
}

impl Default for BatchOptions {
    fn default() -> Self {
        Self { special_tokens: true, max_length: usize::MAX, multiple: 1, truncation_side: TruncationDirection::Right }
    }
}

impl BatchOptions {
    /// Special tokens are added, nothing is truncated, and rows are padded to the longest.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether to add the special tokens that the model expects.
    pub fn special_tokens(self, add: bool) -> Self {
        Self { special_tokens: add, ..self }
    }

    /// Truncates each row to this many tokens, special ones included. Of a pair, the longer text is truncated first.
    pub fn truncate(self, max_length: usize) -> Self {
        Self { max_length, ..self }
    }

    /// Pads to a multiple of this many tokens. Batches of the same length share a plan.
    pub fn pad_to_multiple_of(self, multiple: usize) -> Self {
        Self { multiple, ..self }
    }
}

/// Rows of tokens, padded at their ends.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TokenBatch {
    /// The tokens, i32 `[batch, time]`.
    pub ids: Tensor,
    /// Which text of a pair each belongs to, i32 `[batch, time]`.
    pub type_ids: Tensor,
    /// False at the padding, `[batch, time]`.
    pub mask: Tensor,
    /// The tokens in each row before its padding, i32 `[batch]`.
    pub lengths: Tensor,
}

impl Tokenizer {
    /// A row for each text.
    ///
    /// ```
    /// # use tilegrad::{Device, models::{BatchOptions, Tokenizer}};
    /// let batch = Tokenizer::bytes()?.batch(&["a", "bcde"], BatchOptions::new().truncate(3), &Device::cpu())?;
    /// assert_eq!(batch.ids.to_vec::<i32>()?, [97, 0, 0, 98, 99, 100]);
    /// assert_eq!(batch.lengths.to_vec::<i32>()?, [1, 3]);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    pub fn batch(&self, texts: &[impl AsRef<str>], options: BatchOptions, device: &Device) -> Result<TokenBatch> {
        self.padded(texts.iter().map(|text| (text.as_ref(), None)), options, device)
    }

    /// The tokens of one text with its special ones, at most `max_length` in all, and whether it was truncated.
    pub fn encode_truncated(&self, text: &str, max_length: usize) -> Result<(Vec<i32>, bool)> {
        // Tokens average far fewer than 64 characters, so the rest of a long text need not be tokenized.
        let max_chars = max_length.saturating_mul(64).max(1 << 12);
        let mut offsets = text.char_indices().map(|(offset, _)| offset);
        let truncates_left = self.settings.entries.get("truncation_side").is_some_and(|side| side == "left");
        let (part, truncation_side) = if truncates_left {
            (&text[offsets.nth_back(max_chars).unwrap_or(0)..], TruncationDirection::Left)
        } else {
            (&text[..offsets.nth(max_chars).unwrap_or(text.len())], TruncationDirection::Right)
        };
        let options = BatchOptions { truncation_side, ..BatchOptions::new() };
        let encode = |length| self.row(part, None, options.truncate(length)).map_err(failed(OP));
        // Room for one more token shows whether the text fits.
        let encoding = encode(max_length.saturating_add(1))?;
        if encoding.len() > max_length {
            return Ok((token_ids(&encode(max_length)?), true));
        }
        Ok((token_ids(&encoding), part.len() < text.len()))
    }

    /// The most tokens that its settings allow a text.
    pub fn max_length(&self) -> usize {
        let limit = self.settings.entries.get("model_max_length").and_then(|limit| limit.as_f64());
        limit.map_or(usize::MAX, |limit| limit as usize)
    }

    /// A row for each pair of texts, such as a question and a passage.
    pub fn batch_pairs(
        &self,
        pairs: &[(impl AsRef<str>, impl AsRef<str>)],
        options: BatchOptions,
        device: &Device,
    ) -> Result<TokenBatch> {
        self.padded(pairs.iter().map(|(first, second)| (first.as_ref(), Some(second.as_ref()))), options, device)
    }

    fn padded<'a>(
        &self,
        texts: impl Iterator<Item = (&'a str, Option<&'a str>)>,
        options: BatchOptions,
        device: &Device,
    ) -> Result<TokenBatch> {
        let rows = texts.map(|(first, second)| self.row(first, second, options).map_err(failed(OP)));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let time = rows.iter().map(Encoding::len).max().unwrap_or(0).checked_next_multiple_of(options.multiple);
        let time = time.filter(|time| time.saturating_mul(rows.len()) <= i32::MAX as usize);
        let time =
            time.ok_or_else(|| Error::invalid(OP, format!("cannot pad to a multiple of {}", options.multiple)))?;
        let table = |field: fn(&Encoding) -> &[u32], padding: i32| {
            let padded = |row| field(row).iter().map(|&x| x as i32).chain(std::iter::repeat(padding)).take(time);
            Tensor::from_slice(&rows.iter().flat_map(padded).collect::<Vec<_>>(), [rows.len(), time], device)
        };
        let padding = self.special_token("pad_token").or_else(|| self.special_token("eos_token"));
        let lengths = Tensor::new(rows.iter().map(Encoding::len).collect::<Vec<_>>(), device)?;
        Ok(TokenBatch {
            ids: table(Encoding::get_ids, padding.unwrap_or(0))?,
            type_ids: table(Encoding::get_type_ids, 0)?,
            mask: Tensor::arange(0, time, 1, device)?.lt(lengths.unsqueeze(1)?)?,
            lengths,
        })
    }

    /// Encodes, truncates and post-processes. `tokenizers` would do all three, but only with a length that is fixed in
    /// the tokenizer.
    fn row(&self, first: &str, second: Option<&str>, options: BatchOptions) -> tokenizers::Result<Encoding> {
        let BatchOptions { special_tokens, max_length, truncation_side, .. } = options;
        let processor = self.inner.get_post_processor().filter(|_| special_tokens);
        let added = processor.map_or(0, |processor| processor.added_tokens(second.is_some()));
        let room = max_length.checked_sub(added);
        let max_length =
            room.ok_or_else(|| format!("{added} special tokens do not fit in a length of {max_length}"))?;
        let encode = |text: &str| self.inner.encode_fast(text, false);
        let limit = TruncationParams { max_length, direction: truncation_side, ..TruncationParams::default() };
        let (mut first, mut second) = truncate_encodings(encode(first)?, second.map(encode).transpose()?, &limit)?;
        first.take_overflowing();
        if let Some(second) = &mut second {
            second.take_overflowing();
            second.set_type_ids(vec![1; second.len()]);
        }
        self.inner.post_process(first, second, special_tokens)
    }
}
