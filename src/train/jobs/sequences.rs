//! A language model's examples as batches: packed into rows, or else padded.

use std::cmp::Reverse;

use crate::data::length::{GroupLimits, USUAL_BATCH_COST, group_by_length};
use crate::data::{Examples, TextExample, permutation};
use crate::models::{Example, LanguageModel, PackedBatch, Packer, Score, padded_len};
use crate::nn::RowLengths;
use crate::train::TokenCounts;
use crate::{Device, Result, Tensor};

/// In a shorter row, reading the weights takes more time than gradient checkpointing does.
const SHORT_ROW: usize = 512;
/// In a longer one, reading them takes hardly any of the time.
const LONG_ROW: usize = 2048;
/// The same for a mixture, each of whose experts gets a small part of the row, and pads it to whole tiles.
const LONG_ROW_FOR_EXPERTS: usize = 8192;
/// What a choice of rows may multiply a step's tokens by, in repeating shared prefixes.
const MORE_TOKENS: f64 = 1.03;

pub struct SequenceBatch {
    form: Form,
    tokens: usize,
    /// For each sequence, twice its example's place, and one more if its answer is bad.
    sides: Vec<usize>,
    examples: usize,
}

enum Form {
    Packed(PackedBatch),
    Padded { inputs: Tensor, labels: Tensor },
}

impl SequenceBatch {
    /// The log-probabilities of each example's good answer and of its bad one, as `[examples, 2]`. One that it lacks has 0.
    pub fn log_probabilities(&self, model: &LanguageModel, temperature: f64) -> Result<Tensor> {
        let by_sequence = match &self.form {
            Form::Packed(batch) => model.packed_log_probabilities(batch, temperature)?,
            Form::Padded { inputs, labels } => model.log_probabilities_at(inputs, labels, temperature)?.sum(-1)?,
        };
        let device = model.device();
        let all_sides = Tensor::arange(0, 2 * self.examples, 1, device)?.reshape([self.examples, 2, 1])?;
        all_sides.eq(Tensor::new(&self.sides, device)?)?.where_cond(by_sequence, 0)?.sum(-1)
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
    /// The most tokens in a sequence.
    context: usize,
    /// The most in a micro-batch.
    pub max_tokens: usize,
    /// The most in a packed row.
    pub max_examples: usize,
    /// If layers are streamed, rows with up to so many tokens in all are one batch.
    pub tokens_per_upload: Option<usize>,
    /// Whether a usual step takes several rows, so that one that takes one is rare.
    pub splits_most_steps: bool,
    /// For planning, on copies of the longest example: where no other would fit a row, a part of one fills it.
    pub fills_rows: bool,
}

impl Batcher {
    pub fn new(packer: Option<Packer>, is_plain_text: bool, context: usize, max_tokens: usize) -> Self {
        Self {
            packer,
            is_plain_text,
            context,
            max_tokens,
            max_examples: usize::MAX,
            tokens_per_upload: None,
            splits_most_steps: false,
            fills_rows: false,
        }
    }

    pub fn packer_in_use(&self) -> Option<&Packer> {
        self.packer.as_ref().filter(|_| !self.is_plain_text || self.tokens_per_upload.is_some())
    }

    /// The places of each row's examples. A few rows are evened out where that is possible, since a short remainder has a
    /// length that few steps share, and so plans of its own. That may also save a row.
    fn rows(&self, packer: &Packer, examples: &[&[Example]]) -> Vec<Vec<usize>> {
        const FEW_ROWS: usize = 8;
        let within = |tokens: usize| packer.groups(examples, self.max_examples, tokens);
        let rows = within(self.max_tokens);
        if self.fills_rows || !(2..=FEW_ROWS).contains(&rows.len()) {
            return rows;
        }
        let mut shorter = (8..16).map(|sixteenths| within(self.max_tokens / 16 * sixteenths));
        self.balanced_by_length(packer, examples, &rows)
            .or_else(|| shorter.find(|even| even.len() == rows.len()))
            .unwrap_or(rows)
    }

    /// The examples of `rows` in as many even ones, or in one fewer. `None` if those do not fit, or if they separate
    /// examples with a long common prefix, which would then be computed twice.
    fn balanced_by_length(
        &self,
        packer: &Packer,
        examples: &[&[Example]],
        rows: &[Vec<usize>],
    ) -> Option<Vec<Vec<usize>>> {
        let is_one_row = |places: &Vec<usize>| {
            let own = Vec::from_iter(places.iter().map(|&place| examples[place]));
            packer.groups(&own, self.max_examples, self.max_tokens).len() == 1
        };
        let tokens_in =
            |rows: &[Vec<usize>]| -> usize { rows.iter().map(|row| packer.row_len(sequences_at(examples, row))).sum() };
        let most_tokens = MORE_TOKENS * tokens_in(rows) as f64;
        let lengths = Vec::from_iter(examples.iter().map(|set| packer.row_len(*set)));
        let mut candidates = [rows.len() - 1, rows.len()].into_iter().map(|count| balanced_bins(&lengths, count));
        candidates.find(|even| even.iter().all(is_one_row) && tokens_in(even) as f64 <= most_tokens)
    }

    /// The places of each batch's examples. None has more than `batch`, which is what was planned for.
    pub fn groups(&self, examples: &[&TextExample], batch: usize) -> Vec<Vec<usize>> {
        let Some(packer) = self.packer_in_use() else {
            let limits = GroupLimits { rows: batch, tokens: self.max_tokens, batch_cost: USUAL_BATCH_COST };
            return group_by_length(&Vec::from_iter(0..examples.len()), |place| examples[place].length, limits);
        };
        let sets = sets_of(examples);
        let mut groups: Vec<Vec<usize>> = Vec::new();
        let mut tokens = 0;
        for row in self.rows(packer, &sets) {
            let row_len = if self.fills_rows { self.max_tokens } else { packer.row_len(sequences_at(&sets, &row)) };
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

    pub fn batch(&self, examples: &[&TextExample], device: &Device) -> Result<SequenceBatch> {
        let sets = sets_of(examples);
        let all = Vec::from_iter(0..examples.len());
        let tokens = sets.iter().copied().flatten().map(|sequence| sequence.tokens.len() - 1).sum();
        let sides_of =
            |&place: &usize| (0..sets[place].len()).map(move |x| 2 * place + usize::from(x >= examples[place].good));
        let Some(packer) = self.packer_in_use() else {
            let (inputs, labels) = Example::batch(sequences_at(&sets, &all), self.context, device)?;
            let sides = all.iter().flat_map(sides_of).collect();
            return Ok(SequenceBatch {
                form: Form::Padded { inputs, labels },
                tokens,
                sides,
                examples: examples.len(),
            });
        };
        let longest = examples[0].length.unpadded.max(1);
        let rows = match self.fills_rows {
            true => all.chunks((self.max_tokens / longest).max(1)).map(<[_]>::to_vec).collect(),
            false => self.rows(packer, &sets),
        };
        let filling_of = |row: &Vec<usize>| {
            let room =
                self.max_tokens.checked_sub(longest * row.len()).filter(|&room| self.fills_rows && room < longest);
            room.map_or(Vec::new(), |room| blank_sequences(room, self.context))
        };
        let fillings = Vec::from_iter(rows.iter().map(filling_of));
        let mut sequences = Vec::new();
        let mut sides = Vec::new();
        for (row, filling) in rows.iter().zip(&fillings) {
            sequences.push(sequences_at(&sets, row).into_iter().chain(filling).collect());
            sides.extend(row.iter().flat_map(sides_of).chain(filling.iter().map(|_| 0)));
        }
        // A short step waits for its streamed experts anyway, so it may as well reuse the plans of a longer one.
        let waits = packer.has_experts() && self.tokens_per_upload.is_some() && rows.len() == 1;
        let longer_step = if self.splits_most_steps { self.max_tokens } else { self.max_tokens / 2 };
        let min_tokens = if waits { longer_step.min(LONG_ROW) } else { 0 };
        let packed = packer.padding_to(min_tokens).pack_rows(&sequences, self.max_tokens, device)?;
        Ok(SequenceBatch { form: Form::Packed(packed), tokens, sides, examples: examples.len() })
    }
}

/// The places of `lengths` in up to `count` bins of nearly equal sums: the longest goes first, each to the
/// emptiest bin, as in LPT scheduling.
fn balanced_bins(lengths: &[usize], count: usize) -> Vec<Vec<usize>> {
    let mut order = Vec::from_iter(0..lengths.len());
    order.sort_by_key(|&place| Reverse(lengths[place]));
    let mut bins = vec![Vec::new(); count];
    let mut sums = vec![0; count];
    for place in order {
        let emptiest = (0..count).min_by_key(|&bin| sums[bin]).unwrap_or(0);
        bins[emptiest].push(place);
        sums[emptiest] += lengths[place];
    }
    bins.retain(|bin| !bin.is_empty());
    bins
}

/// As few as have so many `labels` in all.
fn blank_sequences(labels: usize, context: usize) -> Vec<Example> {
    (0..labels).step_by(context).map(|start| Example::new(vec![0; context.min(labels - start) + 1], 0)).collect()
}

fn sets_of<'a>(examples: &[&'a TextExample]) -> Vec<&'a [Example]> {
    examples.iter().map(|example| &example.sequences[..]).collect()
}

/// The sequences of the examples at some `places`.
fn sequences_at<'a>(examples: &[&'a [Example]], places: &[usize]) -> Vec<&'a Example> {
    places.iter().flat_map(|&place| examples[place]).collect()
}

/// The lengths of row that suit steps of `batch` examples, by a sample of such steps.
pub fn row_lengths(examples: &Examples, packer: &Packer, batch: usize, longest: usize) -> Result<RowLengths> {
    /// The examples that are tried, in up to so many steps.
    const EXAMPLES: usize = 1 << 12;
    const STEPS: usize = 256;
    /// One step in so many may be longer than the usual row.
    const RARE: usize = 64;
    /// What the shortest row may multiply the passes over the weights by.
    const MORE_PASSES: f64 = 1.1;

    let count = STEPS.min(EXAMPLES.div_ceil(batch));
    let orders = (0..count as u64).map(|seed| permutation(examples.len(), seed));
    let steps = orders.flat_map(|order| Vec::from_iter(order.chunks(batch).take(count).map(<[_]>::to_vec)));
    let texts_of =
        |indices: Vec<usize>| indices.into_iter().map(|index| examples.texts(index)).collect::<Result<Vec<_>>>();
    let texts = steps.take(count).map(texts_of).collect::<Result<Vec<_>>>()?;
    let steps =
        Vec::from_iter(texts.iter().map(|step| Vec::from_iter(step.iter().flatten().map(|x| &x.sequences[..]))));
    let mut lengths = Vec::from_iter(steps.iter().map(|step| packer.row_len(step.iter().copied().flatten())));
    lengths.sort_unstable();
    // A step that is split pads every expert twice.
    let longer_steps = if packer.has_experts() { 0 } else { count / RARE };
    let usual = padded_len(lengths.iter().nth_back(longer_steps).copied().unwrap_or(0)).max(longest);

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
    let shortest = match packer.has_experts() {
        true => usual.min(LONG_ROW_FOR_EXPERTS),
        false => shorter.get(shorter.partition_point(|&len| !costs_little(len))).copied().unwrap_or(usual),
    };
    let most = lengths.last().map_or(0, |largest| largest + largest / 8).max(usual);
    Ok(RowLengths { usual, shortest, mean: fewest_tokens / steps.len().max(1), most })
}

/// The lengths of row that suit steps of `batch` prompts of up to `prompt` tokens, each with so many `samples` of up to `tokens`.
pub fn row_lengths_of_samples(batch: usize, prompt: usize, samples: usize, tokens: usize) -> RowLengths {
    let longest = prompt + tokens;
    let most = batch.saturating_mul(samples).saturating_mul(longest);
    let usual = most.min(2 * LONG_ROW).max(longest);
    let group = samples.saturating_mul(tokens).saturating_add(prompt);
    let shortest = group.clamp(SHORT_ROW, LONG_ROW).clamp(longest, usual);
    RowLengths { usual, shortest, mean: batch.saturating_mul(group), most }
}

/// `lengths`, for steps of `batch` examples that have up to `longest` tokens. With none, every example is that long.
pub fn within_a_step(lengths: Option<RowLengths>, batch: usize, longest: usize) -> RowLengths {
    let most = batch.saturating_mul(longest);
    let lengths = lengths.unwrap_or(RowLengths { usual: most, shortest: SHORT_ROW, mean: most, most });
    RowLengths { usual: lengths.usual.clamp(longest, most), shortest: lengths.shortest.clamp(longest, most), ..lengths }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::DType;

    /// An example's inputs: a `prefix`, and then so many tokens that no other has.
    #[derive(Clone, Copy)]
    struct Inputs {
        prefix: &'static [i32],
        own_tokens: usize,
    }

    fn unshared() -> [Inputs; 4] {
        [60, 70, 30, 40].map(|own_tokens| Inputs { prefix: &[], own_tokens })
    }

    fn rows_of(rope: Value, max_tokens: usize, examples: &[Inputs]) -> Vec<Vec<usize>> {
        let config = json!({
            "model_type": "phi3", "vocab_size": 32, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1,
            "num_attention_heads": 1, "max_position_embeddings": 256, "original_max_position_embeddings": 50,
            "rope_scaling": rope,
        });
        let packer = LanguageModel::new(&config.to_string(), DType::F32, &Device::cpu()).unwrap().packer().unwrap();
        let set = |(own_token, inputs): (i32, &Inputs)| {
            let tokens = [inputs.prefix, &vec![own_token; inputs.own_tokens + 1]].concat();
            [Example::new(tokens, inputs.prefix.len() + 1)]
        };
        let sets = Vec::from_iter((10..).zip(examples).map(set));
        let batcher = Batcher::new(Some(packer), false, 256, max_tokens);
        let mut rows = batcher.rows(&packer, &Vec::from_iter(sets.iter().map(|set| &set[..])));
        rows.iter_mut().for_each(|row| row.sort_unstable());
        rows.sort();
        rows
    }

    #[test]
    fn examples_fill_two_rows_where_their_own_order_would_take_three() {
        assert_eq!(rows_of(Value::Null, 100, &unshared()), [[0, 3], [1, 2]]);
    }

    #[test]
    fn rows_are_evened_without_repeating_a_prefix() {
        let one = Inputs { prefix: &[1; 40], own_tokens: 10 };
        let other = Inputs { prefix: &[2; 40], own_tokens: 10 };
        let examples = [one, one, one, other, other, other];
        assert_eq!(rows_of(Value::Null, 130, &examples), [[0, 1, 2], [3, 4, 5]]);
    }

    #[test]
    fn examples_that_longrope_treats_differently_never_share_a_row() {
        let rope = json!({ "type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [2.0, 2.0] });
        assert_eq!(rows_of(rope, 100, &unshared()), [vec![0], vec![1], vec![2, 3]]);
    }
}
