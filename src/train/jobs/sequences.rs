//! A language model's examples as batches: packed into rows, or else padded.

use crate::data::{Examples, permutation};
use crate::models::{Example, LanguageModel, PackedBatch, Packer, Score, padded_len};
use crate::nn::RowLengths;
use crate::train::TokenCounts;
use crate::{Device, Result, Tensor};

/// In a shorter row, reading the weights takes more time than gradient checkpointing does.
const SHORT_ROW: usize = 512;
/// In a longer one, reading them takes hardly any of the time.
const LONG_ROW: usize = 2048;

pub struct SequenceBatch {
    form: Form,
    tokens: usize,
}

enum Form {
    Packed(PackedBatch),
    Padded { inputs: Tensor, labels: Tensor },
}

impl SequenceBatch {
    pub fn packed(rows: &[Vec<&Example>], packer: &Packer, max_tokens: usize, device: &Device) -> Result<Self> {
        let pack = |row: &Vec<&Example>| packer.pack(row.iter().copied(), max_tokens, device);
        let tokens = rows.iter().flatten().map(|example| example.tokens.len() - 1).sum();
        Ok(Self { form: Form::Packed(rows.iter().map(pack).collect::<Result<_>>()?), tokens })
    }

    pub fn loss(&self, model: &LanguageModel) -> Result<Tensor> {
        match &self.form {
            Form::Packed(batch) => model.packed_loss(batch),
            Form::Padded { inputs, labels } => model.loss(inputs, labels),
        }
    }

    pub fn score(&self, model: &LanguageModel) -> Result<Score> {
        match &self.form {
            Form::Packed(batch) => model.packed_score(batch),
            Form::Padded { inputs, labels } => model.score(inputs, labels),
        }
    }

    pub fn token_counts(&self) -> TokenCounts {
        let computed_tokens = match &self.form {
            Form::Packed(batch) => batch.computed_tokens(),
            Form::Padded { inputs, .. } => inputs.len(),
        };
        TokenCounts { tokens: self.tokens, computed_tokens }
    }
}

/// Puts examples together.
#[derive(Clone, Copy)]
pub struct Batcher {
    /// With none, batches are padded.
    pub packer: Option<Packer>,
    /// Pieces of one text have nothing to gain by packing, unless their rows can share uploads.
    is_plain_text: bool,
    /// The most in a micro-batch.
    pub max_tokens: usize,
    /// The most in a packed row.
    pub max_examples: usize,
    /// If layers are streamed, rows with up to so many tokens in all are one batch.
    pub tokens_per_upload: Option<usize>,
}

impl Batcher {
    pub fn new(packer: Option<Packer>, is_plain_text: bool, max_tokens: usize) -> Self {
        Self { packer, is_plain_text, max_tokens, max_examples: usize::MAX, tokens_per_upload: None }
    }

    pub fn packer_in_use(&self) -> Option<&Packer> {
        self.packer.as_ref().filter(|_| !self.is_plain_text || self.tokens_per_upload.is_some())
    }

    /// The places of each row's examples. A few rows are evened out, since a short remainder has a length that few steps
    /// share, and so plans of its own.
    fn rows(&self, packer: &Packer, examples: &[&[Example]]) -> Vec<Vec<usize>> {
        const FEW_ROWS: usize = 8;
        let within = |tokens: usize| packer.groups(examples, self.max_examples, tokens);
        let rows = within(self.max_tokens);
        if !(2..=FEW_ROWS).contains(&rows.len()) {
            return rows;
        }
        let mut shorter = (8..16).map(|sixteenths| within(self.max_tokens / 16 * sixteenths));
        shorter.find(|even| even.len() == rows.len()).unwrap_or(rows)
    }

    /// The batches of `indices`. None has more than `batch` examples, which is what was planned for.
    pub fn groups(&self, examples: &Examples, indices: &[usize], batch: usize) -> Vec<Vec<usize>> {
        let Some(packer) = self.packer_in_use() else { return examples.grouped(indices, batch, self.max_tokens) };
        let mut groups: Vec<Vec<usize>> = Vec::new();
        let mut tokens = 0;
        for places in self.rows(packer, &chosen(examples, indices)) {
            let row = Vec::from_iter(places.into_iter().map(|place| indices[place]));
            let row_len = packer.row_len(chosen(examples, &row).into_iter().flatten());
            tokens += row_len;
            let shares_uploads = self.tokens_per_upload.is_some_and(|most| tokens <= most);
            match groups.last_mut().filter(|group| shares_uploads && group.len() + row.len() <= batch) {
                Some(group) => group.extend(row),
                None => {
                    groups.push(row);
                    tokens = row_len;
                }
            }
        }
        groups
    }

    pub fn batch(&self, examples: &Examples, indices: &[usize], device: &Device) -> Result<SequenceBatch> {
        let sequences = chosen(examples, indices);
        if let Some(packer) = self.packer_in_use() {
            let row_of = |places: Vec<usize>| sequences_at(&sequences, &places);
            let rows = self.rows(packer, &sequences).into_iter().map(row_of);
            return SequenceBatch::packed(&Vec::from_iter(rows), packer, self.max_tokens, device);
        }
        let (inputs, labels) = examples.batch(indices, device)?;
        let tokens = sequences.into_iter().flatten().map(|example| example.tokens.len() - 1).sum();
        Ok(SequenceBatch { form: Form::Padded { inputs, labels }, tokens })
    }
}

fn chosen<'a>(examples: &'a Examples, indices: &[usize]) -> Vec<&'a [Example]> {
    indices.iter().map(|&index| examples.sequences(index)).collect()
}

/// The sequences of the examples at some `places`.
fn sequences_at<'a>(examples: &[&'a [Example]], places: &[usize]) -> Vec<&'a Example> {
    places.iter().flat_map(|&place| examples[place]).collect()
}

/// The lengths of row that suit steps of `batch` examples, by a sample of such steps.
pub fn row_lengths(examples: &Examples, packer: &Packer, batch: usize, longest: usize) -> RowLengths {
    /// The examples that are tried, in up to so many steps.
    const EXAMPLES: usize = 1 << 12;
    const STEPS: usize = 256;
    /// One step in so many may be longer than the usual row.
    const RARE: usize = 64;
    /// What the shortest row may multiply the passes over the weights by, and the tokens.
    const MORE_PASSES: f64 = 1.1;
    const MORE_TOKENS: f64 = 1.03;

    let count = STEPS.min(EXAMPLES.div_ceil(batch));
    let orders = (0..count as u64).map(|seed| permutation(examples.len(), seed));
    let steps = orders.flat_map(|order| Vec::from_iter(order.chunks(batch).take(count).map(<[_]>::to_vec)));
    let steps = Vec::from_iter(steps.take(count).map(|indices| chosen(examples, &indices)));
    let mut lengths = Vec::from_iter(steps.iter().map(|step| packer.row_len(step.iter().copied().flatten())));
    lengths.sort_unstable();
    let usual = padded_len(lengths.iter().nth_back(count / RARE).copied().unwrap_or(0)).max(longest);

    let fewest_passes: usize = lengths.iter().map(|len| len.div_ceil(LONG_ROW)).sum();
    let fewest_tokens: usize = lengths.iter().sum();
    let costs_little = |row_len: usize| {
        let mut passes = 0;
        let mut tokens = 0;
        for step in &steps {
            for places in packer.groups(step, usize::MAX, row_len) {
                passes += 1;
                tokens += packer.row_len(sequences_at(step, &places));
            }
        }
        passes as f64 <= MORE_PASSES * fewest_passes as f64 && tokens as f64 <= MORE_TOKENS * fewest_tokens as f64
    };
    let all = std::iter::successors(Some(longest.max(SHORT_ROW)), |len| Some(padded_len(len + 1)));
    let shorter = Vec::from_iter(all.take_while(|&len| len < usual));
    let shortest = shorter.get(shorter.partition_point(|&len| !costs_little(len))).copied().unwrap_or(usual);
    RowLengths { usual, shortest }
}

/// `lengths`, for steps of `batch` examples that have up to `longest` tokens. With none, every example is that long.
pub fn within_a_step(lengths: Option<RowLengths>, batch: usize, longest: usize) -> RowLengths {
    let most = batch.saturating_mul(longest);
    let RowLengths { usual, shortest } = lengths.unwrap_or(RowLengths { usual: most, shortest: SHORT_ROW });
    RowLengths { usual: usual.clamp(longest, most), shortest: shortest.clamp(longest, most) }
}
