//! Sequence packing with prefix sharing: a batch of examples as one row, which is their trie written out depth first.

use super::blocks::RowLayout;
use super::labels::{IGNORED, padded_len};
use super::{Example, LanguageModel, Packing};
use crate::nn::Module;
use crate::{Device, Error, Result, Tensor, TokenTree};

/// Packs examples for a model, from [`LanguageModel::packer`].
///
/// ```
/// # use tilegrad::{DType, Device, models::{Example, LanguageModel}};
/// # let config = r#"{"model_type": "llama", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8,
/// #     "num_hidden_layers": 1, "num_attention_heads": 1}"#;
/// # let device = Device::cpu();
/// # let model = LanguageModel::new(config, DType::F32, &device)?;
/// let examples = [Example::new(vec![1, 2, 3, 4, 5], 3), Example::new(vec![1, 2, 3, 6, 7], 3)];
/// let packer = model.packer().expect("the built-in families take packed rows");
/// assert_eq!(packer.row_len(&examples), 5);
/// let loss = model.packed_loss(&packer.pack(&examples, usize::MAX, &device)?)?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Packer {
    shares_prefixes: bool,
    longrope_threshold: Option<usize>,
    context: usize,
    has_experts: bool,
    min_tokens: usize,
}

/// Examples on a device, for [`LanguageModel::packed_loss`].
#[derive(Debug)]
pub struct PackedBatch {
    /// Examples to which LongRoPE gives different factors are never in one.
    pub(super) rows: Vec<Row>,
    /// How many examples it was given.
    pub(super) examples: usize,
}

#[derive(Debug)]
pub(super) struct Row {
    /// `[1, len]`.
    pub tokens: Tensor,
    pub layout: RowLayout,
    /// One for each of the layout's scored tokens. Those of padding are ignored.
    pub labels: Vec<i32>,
    /// For each label, the place of its example in the batch.
    pub owners: Vec<usize>,
}

/// An example, and its place among those that were given.
type Placed<'a> = (usize, &'a Example);

/// A row on the host, as examples are added to it in their sorted order.
#[derive(Default)]
struct Trie<'a> {
    tokens: Vec<i32>,
    depths: Vec<usize>,
    scored: Vec<usize>,
    labels: Vec<i32>,
    owners: Vec<usize>,
    /// The inputs of the last example, and where each of them is.
    last: &'a [i32],
    path: Vec<usize>,
}

impl LanguageModel {
    /// `None` if its [decoder](super::Decoder::packing) takes only padded batches. Ask again after attaching adapters,
    /// since under dropout examples share nothing.
    pub fn packer(&self) -> Option<Packer> {
        let packer = self.packer_without_dropout()?;
        Some(if self.has_dropout() { packer.without_sharing() } else { packer })
    }

    /// The [`packer`](Self::packer) for the model in evaluation mode.
    pub fn packer_without_dropout(&self) -> Option<Packer> {
        let packing = self.decoder.packing();
        (packing != Packing::None).then(|| Packer {
            shares_prefixes: packing == Packing::Trees,
            longrope_threshold: self.decoder.longrope_threshold(),
            context: self.context_length(),
            has_experts: self.has_experts(),
            min_tokens: 0,
        })
    }
}

impl PackedBatch {
    /// The tokens that go through the model, with padding.
    pub fn computed_tokens(&self) -> usize {
        self.rows.iter().map(|row| row.tokens.len()).sum()
    }
}

impl Packer {
    /// One that writes every example out in full.
    #[must_use]
    pub fn without_sharing(self) -> Self {
        Self { shares_prefixes: false, ..self }
    }

    /// One that pads every row to at least `min_tokens`.
    #[must_use]
    pub fn padding_to(self, min_tokens: usize) -> Self {
        Self { min_tokens, ..self }
    }

    /// Whether its model is a mixture of experts, which suits longer rows.
    pub fn has_experts(&self) -> bool {
        self.has_experts
    }

    /// Whether a prefix that examples share is in the row once.
    pub fn shares_prefixes(&self) -> bool {
        self.shares_prefixes
    }

    /// The room that `examples` take before padding: their tokens in the row, or their labels if those are more.
    pub fn row_len<'a>(&self, examples: impl IntoIterator<Item = &'a Example>) -> usize {
        self.tries(examples).iter().map(Trie::len).sum()
    }

    /// Splits `sets` of examples into rows of up to `max_sets` and `max_tokens`, and gives their places. A set stays whole,
    /// and those that begin alike go together. One that is too long goes alone.
    pub fn groups(&self, sets: &[&[Example]], max_sets: usize, max_tokens: usize) -> Vec<Vec<usize>> {
        let sorted = Vec::from_iter(sets.iter().map(|set| self.sorted(*set)));
        let key = |place: usize| sorted[place].first().map(|(_, first)| self.sort_key(first));
        let is_long = |place: usize| key(place).is_some_and(|(is_long, _)| is_long);
        let mut order = Vec::from_iter(0..sets.len());
        order.sort_by_key(|&place| key(place));
        let mut groups: Vec<Vec<usize>> = Vec::new();
        let mut trie = Trie::default();
        for place in order {
            trie.add_all(&sorted[place], self.shares_prefixes);
            let has_room = |group: &&mut Vec<usize>| {
                group.len() < max_sets && trie.len() <= max_tokens && is_long(group[0]) == is_long(place)
            };
            if let Some(group) = groups.last_mut().filter(has_room) {
                group.push(place);
            } else {
                groups.push(vec![place]);
                trie = Trie::default();
                trie.add_all(&sorted[place], self.shares_prefixes);
            }
        }
        groups
    }

    /// Uploads `examples`. The row is padded to one of a few lengths, so that batches share plans, but not past `max_tokens`.
    pub fn pack<'a>(
        &self,
        examples: impl IntoIterator<Item = &'a Example>,
        max_tokens: usize,
        device: &Device,
    ) -> Result<PackedBatch> {
        self.pack_rows(&[Vec::from_iter(examples)], max_tokens, device)
    }

    /// [`pack`](Self::pack) for several rows, which go through each layer in turn, and so share its upload if it is streamed.
    pub fn pack_rows(&self, rows: &[Vec<&Example>], max_tokens: usize, device: &Device) -> Result<PackedBatch> {
        let mut tries = Vec::new();
        let mut examples = 0;
        for row in rows {
            for mut trie in self.tries(row.iter().copied()) {
                trie.owners.iter_mut().for_each(|owner| *owner += examples);
                tries.push(trie);
            }
            examples += row.len();
        }
        if tries.is_empty() {
            return Err(Error::invalid("pack", "no example has a token to predict"));
        }
        let longest = tries.iter().flat_map(|trie| &trie.depths).max().map_or(0, |depth| depth + 1);
        if longest > self.context {
            return Err(Error::invalid(
                "pack",
                format!("{longest} tokens are past the context length, {}", self.context),
            ));
        }
        // On a GPU, experts pad their shares of a row to whole tiles anyway.
        let takes_few_sizes = self.has_experts && device.adapter().is_some();
        let lengths = tries.iter().map(|trie| trie.tokens.len().max(self.min_tokens)).collect();
        let lengths = padded_lengths(lengths, takes_few_sizes.then_some(ROW_SIZES), max_tokens);
        let labels = tries.iter().map(|trie| trie.labels.len().max(self.min_tokens / 2)).collect();
        let labels = padded_lengths(labels, takes_few_sizes.then_some(LABEL_SIZES), max_tokens);
        let upload = |(place, trie): (usize, Trie)| trie.upload(lengths[place], labels[place], max_tokens, device);
        Ok(PackedBatch { rows: tries.into_iter().enumerate().map(upload).collect::<Result<_>>()?, examples })
    }

    fn is_long(&self, example: &Example) -> bool {
        self.longrope_threshold.is_some_and(|threshold| inputs(example).len() > threshold)
    }

    fn sort_key<'a>(&self, example: &'a Example) -> (bool, &'a [i32]) {
        (self.is_long(example), inputs(example))
    }

    /// Those that have a label.
    fn sorted<'a>(&self, examples: impl IntoIterator<Item = &'a Example>) -> Vec<Placed<'a>> {
        let mut sorted = Vec::from_iter(examples.into_iter().enumerate().filter(|(_, example)| example.labels() > 0));
        sorted.sort_by_key(|(_, example)| self.sort_key(example));
        sorted
    }

    fn tries<'a>(&self, examples: impl IntoIterator<Item = &'a Example>) -> Vec<Trie<'a>> {
        let trie_of = |alike: &[Placed<'a>]| {
            let mut trie = Trie::default();
            trie.add_all(alike, self.shares_prefixes);
            trie
        };
        self.sorted(examples).chunk_by(|(_, a), (_, b)| self.is_long(a) == self.is_long(b)).map(trie_of).collect()
    }
}

/// Coarse padding, for lengths past `above`.
#[derive(Clone, Copy)]
struct FewSizes {
    above: usize,
    per_doubling: usize,
}

const ROW_SIZES: FewSizes = FewSizes { above: 1024, per_doubling: 4 };
/// Only the last block and the LM head pay for labels.
const LABEL_SIZES: FewSizes = FewSizes { above: 512, per_doubling: 2 };

/// The padded `lengths` of a batch's rows. With `few_sizes`, those that are nearly alike take one size.
fn padded_lengths(lengths: Vec<usize>, few_sizes: Option<FewSizes>, max_tokens: usize) -> Vec<usize> {
    let longest = lengths.iter().copied().max().unwrap_or(0);
    let padded = |len: usize| match few_sizes.filter(|sizes| len > sizes.above) {
        Some(sizes) => {
            let len = if 3 * len < 2 * longest { len } else { longest };
            len.next_multiple_of(len.next_power_of_two() / 2 / sizes.per_doubling)
        }
        // There are no sizes closer than a tile's rows.
        None if len > 320 => padded_len(len).next_multiple_of(64),
        None => padded_len(len),
    };
    lengths.into_iter().map(|len| padded(len).min(max_tokens).max(len)).collect()
}

/// The tokens before its last label.
fn inputs(example: &Example) -> &[i32] {
    let last = example.tokens.iter().zip(&example.is_answer).rposition(|(_, &is_answer)| is_answer);
    &example.tokens[..last.unwrap_or(0)]
}

impl<'a> Trie<'a> {
    fn len(&self) -> usize {
        self.tokens.len().max(self.labels.len())
    }

    fn add_all(&mut self, examples: &[Placed<'a>], may_share: bool) {
        for &example in examples {
            self.add(example, may_share);
        }
    }

    fn add(&mut self, (place, example): Placed<'a>, may_share: bool) {
        let inputs = inputs(example);
        let shared = inputs.iter().zip(self.last).take_while(|(own, last)| may_share && own == last).count();
        self.path.truncate(shared);
        for (depth, &token) in inputs.iter().enumerate().skip(shared) {
            self.path.push(self.tokens.len());
            self.tokens.push(token);
            self.depths.push(depth);
        }
        for depth in (0..inputs.len()).filter(|&depth| example.is_answer[depth + 1]) {
            self.scored.push(self.path[depth]);
            self.labels.push(example.tokens[depth + 1]);
            self.owners.push(place);
        }
        self.last = inputs;
    }

    /// As a row of `len` tokens, of which so many are `scored`.
    fn upload(mut self, len: usize, scored: usize, max_tokens: usize, device: &Device) -> Result<Row> {
        // Each token of padding is a root, and sees only itself.
        self.tokens.resize(len, 0);
        self.depths.resize(len, 0);
        self.scored.resize((2 * len.next_power_of_two()).min(max_tokens).max(scored), 0);
        self.labels.resize(scored, IGNORED);
        self.owners.resize(scored, 0);
        Ok(Row {
            tokens: Tensor::from_slice(&self.tokens, [1, len], device)?,
            layout: RowLayout {
                tree: TokenTree::new(&self.depths, device)?,
                scored: Tensor::new(self.scored, device)?,
                labels: scored,
            },
            labels: self.labels,
            owners: self.owners,
        })
    }
}
