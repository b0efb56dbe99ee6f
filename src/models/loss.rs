//! The next-token loss and log-probabilities. The LM head runs on scored positions alone and in chunks, so a batch's whole
//! logits never exist.

use super::labels::{Labels, ScoredRows};
use super::lm_head::GRADIENT_SCALE;
use super::{LanguageModel, LayerByLayer, PackedBatch};
use crate::{CrossEntropyOptions, DType, Error, Param, Result, Tensor, checkpoint, custom_gradient, eval, no_grad};

/// How well a model predicts a batch, from [`LanguageModel::score`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Score {
    /// The mean cross-entropy of the scored tokens.
    pub loss: Tensor,
    /// How many of them were the model's likeliest token, as i32.
    pub correct: Tensor,
}

/// What the LM head is to read.
struct Scored {
    rows: ScoredRows,
    /// `[rows, width]`.
    hidden_states: Tensor,
    rows_per_chunk: usize,
}

struct Chunk {
    hidden_states: Tensor,
    labels: Tensor,
}

impl LanguageModel {
    /// The mean cross-entropy of `labels`, one for each of the `tokens`, `[batch, time]`. A label of -100 is left out.
    /// It equals that of [`forward`](crate::nn::Layer::forward)'s logits, in far less memory. It has first derivatives only.
    pub fn loss(&self, tokens: &Tensor, labels: &(impl Labels + ?Sized)) -> Result<Tensor> {
        self.loss_of(&self.scored("loss", tokens, &labels.on_host()?)?)
    }

    /// The [`loss`](Self::loss) of a [packed](Self::packer) batch. It is that of its examples apart, to rounding.
    pub fn packed_loss(&self, batch: &PackedBatch) -> Result<Tensor> {
        self.loss_of(&self.scored_in(batch)?)
    }

    fn loss_of(&self, scored: &Scored) -> Result<Tensor> {
        if scored.is_one_chunk() {
            let logits = self.logits(&scored.hidden_states)?;
            return logits.cross_entropy(&Tensor::new(&scored.rows.labels, self.device())?);
        }
        // Every token has the same weight, so a chunk's gradients can be found at once, with nothing recomputed.
        // The value of a frozen weight would be a whole dequantised matrix.
        let trained = self.lm_head.weights().into_iter().filter(Param::is_trainable);
        let weights: Vec<Tensor> = trained.map(|param| param.value()).filter(Tensor::requires_grad).collect();
        let mut sum = Tensor::zeros([], self.device())?;
        // That is before the loss scale is known, so they have a scale of their own.
        let chunk_scale = match self.activations {
            DType::F16 => self.lm_head.gradient_scale(self.memory_plan.logit_bytes)?,
            _ => sum.full_like(GRADIENT_SCALE),
        };
        let mut row_gradients = Vec::new();
        let mut weight_gradients: Vec<Tensor> = weights.iter().map(Tensor::zeros_like).collect();
        for chunk in scored.chunks(&scored.hidden_states.detach()) {
            let Chunk { hidden_states, labels } = chunk?;
            let rows = hidden_states.with_grad()?;
            let loss = token_losses(&self.logits(&rows)?, &labels)?.sum(..)?;
            if loss.requires_grad() {
                let inputs = Vec::from_iter([&rows].into_iter().chain(&weights));
                let mut gradients = no_grad(|| loss.vjp(&chunk_scale, &inputs))?;
                row_gradients.push(gradients.remove(0));
                for (sum, more) in weight_gradients.iter_mut().zip(gradients) {
                    *sum = sum.add(more)?;
                }
            }
            sum = sum.add(loss.detach())?;
            // While the loss is held, so are its logits.
            drop(loss);
            eval(row_gradients.last().into_iter().chain(&weight_gradients).chain([&sum]))?;
        }
        let mean = sum.div(scored.rows.count as f64)?;
        if row_gradients.is_empty() {
            return Ok(mean);
        }
        let scale = (1.0 / scored.rows.count as f64 / &chunk_scale)?;
        let gradients = Vec::from_iter([Tensor::concat(&row_gradients, 0)?].into_iter().chain(weight_gradients));
        custom_gradient(
            &Vec::from_iter([&scored.hidden_states].into_iter().chain(&weights)),
            |_| Ok(mean),
            move |_, _, dy| gradients.iter().map(|gradient| gradient.cast(DType::F32)?.mul(dy.mul(&scale))).collect(),
        )
    }

    /// The log-probability of each of the `labels` after the `tokens` up to its position, as f32 `[batch, time]`. Where
    /// the label is -100 it is 0, so the sum along `time` is the log-probability of each row's answer.
    ///
    /// Any loss of these has a gradient, for which each chunk of logits is recomputed.
    pub fn log_probabilities(&self, tokens: &Tensor, labels: &(impl Labels + ?Sized)) -> Result<Tensor> {
        self.log_probabilities_at(tokens, labels, 1.0)
    }

    /// [`log_probabilities`](Self::log_probabilities), of sampling at a `temperature`.
    pub fn log_probabilities_at(
        &self,
        tokens: &Tensor,
        labels: &(impl Labels + ?Sized),
        temperature: f64,
    ) -> Result<Tensor> {
        let scored = self.scored("log_probabilities", tokens, &labels.on_host()?)?;
        let by_row = self.log_probabilities_of(&scored, temperature)?.unsqueeze(-1)?;
        scored.rows.unpack(by_row)?.reshape(tokens.shape())
    }

    /// The log-probability at `temperature` of each example's whole answer, as f32 `[examples]`, in the order that they were
    /// [packed](Self::packer) in.
    pub fn packed_log_probabilities(&self, batch: &PackedBatch, temperature: f64) -> Result<Tensor> {
        let by_label = self.log_probabilities_of(&self.scored_in(batch)?, temperature)?;
        let owners =
            Tensor::new(Vec::from_iter(batch.rows.iter().flat_map(|row| &row.owners).copied()), self.device())?;
        let examples = Tensor::arange(0, batch.examples, 1, self.device())?.unsqueeze(-1)?;
        examples.eq(&owners)?.where_cond(by_label, 0)?.sum(-1)
    }

    /// One for each row, which is 0 for padding.
    fn log_probabilities_of(&self, scored: &Scored, temperature: f64) -> Result<Tensor> {
        let mut losses = Vec::new();
        for chunk in scored.chunks(&scored.hidden_states) {
            let Chunk { hidden_states, labels } = chunk?;
            let lm_head = self.lm_head.clone();
            let losses_of = move |rows: &Tensor| {
                let logits = lm_head.logits(rows)?;
                token_losses(
                    &if temperature == 1.0 { logits } else { logits.cast(DType::F32)?.div(temperature)? },
                    &labels,
                )
            };
            losses.push(if scored.is_one_chunk() {
                losses_of(&hidden_states)?
            } else {
                // Staging both ends frees a chunk's logits before the next are made, in both passes.
                checkpoint(&[&hidden_states.staged()?], move |inputs| losses_of(&inputs[0]))?.staged()?
            });
        }
        Tensor::concat(&losses, 0)?.neg()
    }

    /// The [`loss`](Self::loss) with no gradient, and the count that gives the token accuracy.
    pub fn score(&self, tokens: &Tensor, labels: &(impl Labels + ?Sized)) -> Result<Score> {
        no_grad(|| self.score_of(&self.scored("score", tokens, &labels.on_host()?)?))
    }

    /// The [`score`](Self::score) of a [packed](Self::packer) batch.
    pub fn packed_score(&self, batch: &PackedBatch) -> Result<Score> {
        no_grad(|| self.score_of(&self.scored_in(batch)?))
    }

    fn score_of(&self, scored: &Scored) -> Result<Score> {
        let mut sum = Tensor::zeros([], self.device())?;
        let mut correct = Tensor::full([], 0, self.device())?;
        for chunk in scored.chunks(&scored.hidden_states) {
            let Chunk { hidden_states, labels } = chunk?;
            let logits = self.logits(&hidden_states)?;
            sum = sum.add(token_losses(&logits, &labels)?.sum(..))?;
            correct = correct.add(logits.argmax(-1)?.eq(&labels)?.sum(..))?;
            drop(logits);
            eval([&sum, &correct])?;
        }
        Ok(Score { loss: sum.div(scored.rows.count as f64)?, correct })
    }

    fn scored_in(&self, batch: &PackedBatch) -> Result<Scored> {
        let mut passes = Vec::new();
        let mut by_row = Vec::new();
        for row in &batch.rows {
            let blocks = self.blocks(None, Some(&row.layout));
            let pass = if batch.rows.len() > 1 { self.decoder.layer_by_layer(&row.tokens, &blocks)? } else { None };
            match pass {
                Some(pass) => passes.push((pass, blocks)),
                None => by_row.push(self.decoder.features(&row.tokens, blocks)?),
            }
        }
        by_row.extend(LayerByLayer::run_together(passes)?);
        let hidden_states = Tensor::concat(&by_row, 1)?.squeeze(0)?;
        let labels = batch.rows.iter().flat_map(|row| &row.labels).copied().collect();
        Ok(Scored { hidden_states, rows: ScoredRows::all(labels), rows_per_chunk: self.rows_per_chunk() })
    }

    fn scored(&self, op: &'static str, tokens: &Tensor, labels: &[i32]) -> Result<Scored> {
        self.check_tokens(tokens, 0)?;
        if labels.len() != tokens.len() {
            return Err(Error::invalid(op, format!("there are {} labels for the tokens {tokens:?}", labels.len())));
        }
        let hidden_states = self.hidden_states_of_examples(tokens, labels)?;
        let by_position = hidden_states.reshape([labels.len(), hidden_states.size(-1)?])?;
        let rows = ScoredRows::of(labels, tokens.device())?;
        Ok(Scored { hidden_states: rows.pack(by_position)?, rows, rows_per_chunk: self.rows_per_chunk() })
    }

    fn rows_per_chunk(&self) -> usize {
        let vocabulary = self.outline().embedding.weight.shape()[0];
        let bytes_per_logit = if self.activations == DType::F16 { 2 } else { 4 };
        let most = (self.memory_plan.logit_bytes / (vocabulary * bytes_per_logit)).max(1);
        // Whole tiles of rows are faster.
        let tile = (1 << most.ilog2()).min(64);
        most - most % tile
    }
}

impl Scored {
    fn is_one_chunk(&self) -> bool {
        self.rows.labels.len() <= self.rows_per_chunk
    }

    /// Slices of `hidden_states`, which are its own with or without their gradient.
    fn chunks(&self, hidden_states: &Tensor) -> impl Iterator<Item = Result<Chunk>> {
        let starts = (0..).step_by(self.rows_per_chunk);
        starts.zip(self.rows.labels.chunks(self.rows_per_chunk)).map(|(start, labels)| {
            Ok(Chunk {
                hidden_states: hidden_states.slice(0, start..start + labels.len())?,
                labels: Tensor::new(labels, hidden_states.device())?,
            })
        })
    }
}

fn token_losses(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    logits.cross_entropy_with(labels, CrossEntropyOptions::new().per_example(true))
}
