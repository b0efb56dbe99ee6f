//! Continuous batching: decoding many sequences at once, each of its own length, and starting another as one ends.

use std::collections::{BTreeMap, HashMap, VecDeque};

use super::continuation::{Continuation, common_prefix_len, with_seen};
use super::{LanguageModel, Packing, Sampling};
use crate::nn::KvCache;
use crate::{Interrupt, Result, Tensor};

const USUAL_ROWS: usize = 32;
/// The logits of a row, and what sampling makes of them.
const BYTES_PER_LOGIT: usize = 32;

/// Each prompt's new tokens, in order, from [`LanguageModel::generate_batch`]. They are computed as they are asked for.
#[derive(Debug)]
#[must_use]
pub struct BatchGeneration<'a> {
    model: &'a LanguageModel,
    sampling: Sampling,
    max_rows: usize,
    waiting: VecDeque<Request>,
    /// What each row of the cache is decoding.
    rows: Vec<Option<Request>>,
    cache: KvCache,
    prefix: PrefixCache,
    /// For a repetition penalty: whether each row's text has each token of the vocabulary.
    seen: Option<Tensor>,
    /// Those that have ended before an earlier one, by their place.
    finished: BTreeMap<usize, Request>,
    given: usize,
    generated_tokens: usize,
}

/// One sequence for [`LanguageModel::sample_batch`] to sample.
#[derive(Clone, Copy, Debug)]
pub struct Rollout<'a> {
    /// The tokens that it follows.
    pub prompt: &'a [i32],
    /// The most new tokens. It also ends where the context window does.
    pub max_tokens: usize,
    /// Decides its draws, whatever else is in the batch.
    pub seed: u64,
}

#[derive(Debug)]
pub(super) struct Request {
    place: usize,
    seed: u64,
    pub text: Continuation,
    pub new_tokens: Vec<i32>,
}

/// The KV cache in which prompts are read, one at a time. What each shares with the last is not read again.
#[derive(Debug)]
struct PrefixCache {
    cache: KvCache,
    tokens: Vec<i32>,
    is_long: bool,
}

impl LanguageModel {
    /// [`generate`](Self::generate) for many prompts at once. Each gets the tokens that it would get alone on a device with
    /// this `seed`, but for near ties. A prompt that is repeated gets the next seed each time.
    pub fn generate_batch(
        &self,
        prompts: &[impl AsRef<[i32]>],
        count: usize,
        sampling: Sampling,
        seed: u64,
    ) -> Result<BatchGeneration<'_>> {
        let texts = prompts.iter().map(|prompt| Continuation::new(self, prompt.as_ref(), count));
        BatchGeneration::new(self, seeded(texts.collect::<Result<_>>()?, seed), sampling)
    }

    /// Samples from the model's own distribution at `temperature`, as reinforcement learning needs: none of its generation settings
    /// apply. Rollouts of one prompt that follow one another read it once.
    pub fn sample_batch(
        &self,
        rollouts: &[Rollout],
        temperature: f64,
        stop_tokens: &[i32],
    ) -> Result<BatchGeneration<'_>> {
        let text = |&Rollout { prompt, max_tokens, seed }: &Rollout| {
            let count = max_tokens.min((self.context_length() + 1).saturating_sub(prompt.len()));
            Ok((Continuation::new(self, prompt, count)?.unbiased(stop_tokens), seed))
        };
        BatchGeneration::new(
            self,
            rollouts.iter().map(text).collect::<Result<_>>()?,
            Sampling::temperature(temperature),
        )
    }
}

/// Each text with `seed`, or if it is repeated with the next one.
pub(super) fn seeded(texts: Vec<Continuation>, seed: u64) -> Vec<(Continuation, u64)> {
    let mut repeats: HashMap<Vec<i32>, u64> = HashMap::new();
    let with_seed = |text: Continuation| {
        let earlier = *repeats.entry(text.tokens.clone()).and_modify(|count| *count += 1).or_default();
        (text, seed.wrapping_add(earlier))
    };
    texts.into_iter().map(with_seed).collect()
}

impl<'a> BatchGeneration<'a> {
    pub(super) fn new(model: &'a LanguageModel, texts: Vec<(Continuation, u64)>, sampling: Sampling) -> Result<Self> {
        sampling.check()?;
        let capacity = texts.iter().map(|(text, _)| text.longest(model)).max().unwrap_or(0);
        let request = |(place, (text, seed))| Request { place, seed, text, new_tokens: Vec::new() };
        Ok(Self {
            model,
            sampling,
            max_rows: USUAL_ROWS,
            waiting: texts.into_iter().enumerate().map(request).collect(),
            rows: Vec::new(),
            cache: KvCache::new(0),
            prefix: PrefixCache { cache: KvCache::new(capacity), tokens: Vec::new(), is_long: false },
            seen: None,
            finished: BTreeMap::new(),
            given: 0,
            generated_tokens: 0,
        })
    }

    /// Decodes up to so many sequences at once, in place of 32. They are fewer if their KV cache would not fit.
    pub fn at_once(self, max_rows: usize) -> Self {
        Self { max_rows, ..self }
    }

    /// The new tokens so far, with those of the sequences that have yet to be given.
    pub fn generated_tokens(&self) -> usize {
        self.generated_tokens
    }

    pub(super) fn next_request(&mut self) -> Option<Result<Request>> {
        loop {
            if let Some(request) = self.finished.remove(&self.given) {
                self.given += 1;
                return Some(Ok(request));
            }
            if self.waiting.is_empty() && self.active().next().is_none() {
                return None;
            }
            if let Err(error) = self.step() {
                self.waiting.clear();
                self.rows.clear();
                return Some(Err(error));
            }
        }
    }

    fn active(&self) -> impl Iterator<Item = &Request> {
        self.rows.iter().flatten()
    }

    fn next_waiting_if(&mut self, suits: impl FnOnce(&Continuation) -> bool) -> Option<Request> {
        if suits(&self.waiting.front()?.text) { self.waiting.pop_front() } else { None }
    }

    fn step(&mut self) -> Result<()> {
        Interrupt::check()?;
        if let Some(request) = self.next_waiting_if(|text| text.remaining == 0) {
            self.finished.insert(request.place, request);
            return Ok(());
        }
        if self.rows.is_empty() {
            self.make_rows()?;
        }
        self.fill_idle_rows()?;
        self.drop_idle_rows()?;
        let tokens = self.sample()?;
        for (row, token) in self.rows.iter_mut().zip(tokens) {
            let Some(mut request) = row.take() else { continue };
            let was_long = request.text.is_long(self.model);
            request.text.push(token)?;
            request.new_tokens.push(token);
            self.generated_tokens += 1;
            let text = &mut request.text;
            if text.remaining == 0 {
                self.finished.insert(request.place, request);
            } else if text.shift_if_full(self.model.context_length()) || text.is_long(self.model) != was_long {
                // Its keys no longer hold, so it is read again.
                self.waiting.push_front(request);
            } else {
                *row = Some(request);
            }
        }
        Ok(())
    }

    /// As many as take half of the free memory, since the cache is copied as it grows.
    fn make_rows(&mut self) -> Result<()> {
        let Some(first) = self.waiting.front() else { return Ok(()) };
        let model = self.model;
        let capacity = self.prefix.cache.capacity();
        self.prefix.read(model, &first.text, self.waiting.get(1).map(|next| &next.text))?;
        let mut probe = KvCache::new(1);
        if self.prefix.cache.is_empty() {
            model.prefill(&first.text.tokens[..1], &mut probe)?;
        }
        let cache_bytes = self.prefix.cache.bytes_for(capacity).max(probe.bytes_for(capacity));
        let row_bytes = cache_bytes + (BYTES_PER_LOGIT * model.vocab_size()) as u64;
        let fitting = model.device().free_bytes().map_or(usize::MAX, |free| (free / 2 / row_bytes) as usize);
        let most = if model.decoder.packing() == Packing::None { 1 } else { self.max_rows.min(fitting) };
        let count = most.clamp(1, self.waiting.len());
        self.rows.resize_with(count, || None);
        self.cache = KvCache::of_rows(count, capacity, model.device());
        if self.sampling.penalty != 1.0 {
            self.seen = Some(Tensor::full([count, model.vocab_size()], false, model.device())?);
        }
        Ok(())
    }

    fn fill_idle_rows(&mut self) -> Result<()> {
        for row in 0..self.rows.len() {
            if self.rows[row].is_some() {
                continue;
            }
            // LongRoPE has one set of factors for a whole pass.
            let is_long = self.active().next().map(|request| request.text.is_long(self.model));
            let model = self.model;
            let suits = |text: &Continuation| is_long.is_none_or(|is_long| text.is_long(model) == is_long);
            let Some(request) = self.next_waiting_if(suits) else {
                self.cache.clear_row(row)?;
                continue;
            };
            Interrupt::check()?;
            self.prefix.read(self.model, &request.text, self.waiting.front().map(|next| &next.text))?;
            self.cache.set_row(row, &self.prefix.cache)?;
            if let Some(seen) = &mut self.seen {
                *seen = seen.slice_update(0, row, &request.text.seen(self.model)?)?;
                seen.eval()?;
            }
            self.rows[row] = Some(request);
        }
        Ok(())
    }

    /// Each new number of rows has a plan to build, so this waits until half of them are idle.
    fn drop_idle_rows(&mut self) -> Result<()> {
        let kept = Vec::from_iter((0..self.rows.len()).filter(|&row| self.rows[row].is_some()));
        if self.waiting.is_empty() && 2 * kept.len() <= self.rows.len() {
            self.cache.keep_rows(&kept)?;
            self.rows.retain(Option::is_some);
            if let Some(seen) = &mut self.seen {
                *seen = seen.take(0, &Tensor::new(kept, seen.device())?)?;
            }
        }
        Ok(())
    }

    /// Reads each row's last token, and gives its next.
    fn sample(&mut self) -> Result<Vec<i32>> {
        let model = self.model;
        let mut last_tokens = vec![0; self.rows.len()];
        let mut random_states = vec![[0; 2]; self.rows.len()];
        let mut biases = vec![None; self.rows.len()];
        for (row, request) in self.rows.iter_mut().enumerate() {
            let Some(Request { seed, text, new_tokens, .. }) = request else { continue };
            last_tokens[row] = text.tokens[text.tokens.len() - 1];
            random_states[row] = [*seed, new_tokens.len() as u64];
            biases[row] = text.next_bias(model)?;
        }
        let tokens = Tensor::from_slice(&last_tokens, [last_tokens.len(), 1], model.device())?;
        self.seen = self.seen.take().map(|seen| with_seen(&seen, &tokens)).transpose()?;
        let bias = stacked(&biases)?;
        self.cache.extend_and_read(1, |cache| {
            let logits =
                self.sampling.adjusted(model.last_logits(&tokens, cache)?, bias.as_ref(), self.seen.as_ref())?;
            let choices = self.sampling.choose_by(&logits, |logits| logits.categorical_by_row(&random_states))?;
            drop(logits);
            choices.to_vec()
        })
    }
}

/// The rows' biases as one tensor, unless none has one.
fn stacked(biases: &[Option<Tensor>]) -> Result<Option<Tensor>> {
    let Some(any) = biases.iter().flatten().next() else { return Ok(None) };
    if biases.iter().all(Option::is_some) {
        return Tensor::stack(&Vec::from_iter(biases.iter().flatten().cloned()), 0).map(Some);
    }
    // Which rows have one is data, so that it builds no plan.
    let has_bias = Tensor::new(Vec::from_iter(biases.iter().map(Option::is_some)), any.device())?;
    let rows = Vec::from_iter(biases.iter().map(|bias| bias.as_ref().unwrap_or(any).clone()));
    has_bias.unsqueeze(1)?.where_cond(Tensor::stack(&rows, 0), 0).map(Some)
}

impl PrefixCache {
    /// Leaves all but the last token of `text` in the cache. The `next` one may want to go back to what they share.
    fn read(&mut self, model: &LanguageModel, text: &Continuation, next: Option<&Continuation>) -> Result<()> {
        let prefix = &text.tokens[..text.tokens.len() - 1];
        let is_long = text.is_long(model);
        self.cache.truncate(if is_long == self.is_long { common_prefix_len(&self.tokens, prefix) } else { 0 });
        self.tokens = prefix.to_vec();
        self.is_long = is_long;
        if let Some(next) = next.filter(|_| model.decoder.is_recurrent()) {
            let shared = common_prefix_len(prefix, &next.tokens[..next.tokens.len() - 1]);
            // A later mark would be lost, with the earlier one, to the first prompt that shares less.
            if self.cache.is_empty() && model.prefill(&prefix[..shared], &mut self.cache)? > 0 {
                self.cache.mark();
            }
        }
        // It may be the last token that calls for LongRoPE's long factors.
        let needs_last = model.decoder.longrope_threshold() == Some(prefix.len());
        model.prefill(if needs_last { &text.tokens } else { prefix }, &mut self.cache)?;
        self.cache.truncate(prefix.len());
        Ok(())
    }
}

impl Iterator for BatchGeneration<'_> {
    type Item = Result<Vec<i32>>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.next_request()?.map(|request| request.new_tokens))
    }
}
