//! The loss of the next tokens. The output layer runs on scored positions alone and in chunks, so whole logits never exist.

use super::LanguageModel;
use super::decoder::Outline;
use super::language::TiedHead;
use crate::nn::Module;
use crate::{CrossEntropyOptions, DType, Error, Param, Result, Tensor, custom_gradient, eval, no_grad};

/// The label of a position that is not scored.
pub const IGNORED: i32 = -100;
/// A chunk's gradients are found before the loss scale is known. This one keeps f16 clear of both its ends.
const CHUNK_SCALE: f64 = 256.0;

/// The next length on a ladder with eight rungs to a doubling, so that batches share plans and waste little.
pub fn padded_len(len: usize) -> usize {
    len.next_multiple_of((len.next_power_of_two() / 16).max(8))
}

/// The scored positions' features, `[rows, width]`, with their labels. A few rows at the end may be padding.
struct Scored {
    features: Tensor,
    labels: Vec<i32>,
    count: usize,
    chunk_rows: usize,
}

impl LanguageModel {
    /// The mean cross-entropy of `labels`, one for each of the `tokens`, `[batch, time]`. A label of -100 is left out.
    /// It equals that of [`forward`](crate::nn::Layer::forward)'s logits, in far less memory. It has first derivatives only.
    pub fn loss(&self, tokens: &Tensor, labels: &[i32]) -> Result<Tensor> {
        let scored = self.scored(tokens, labels)?;
        if scored.labels.len() <= scored.chunk_rows {
            return self.head(&scored.features)?.cross_entropy(&Tensor::new(&scored.labels, tokens.device())?);
        }
        // The value of a frozen one would be a whole expanded matrix.
        let trained = self.head_parameters().into_iter().filter(Param::is_trainable);
        let weights: Vec<Tensor> = trained.map(|param| param.value()).filter(Tensor::requires_grad).collect();
        let mut sum = Tensor::zeros([], tokens.device())?;
        let mut by_rows = Vec::new();
        let mut by_weights: Vec<Tensor> = weights.iter().map(Tensor::zeros_like).collect();
        for chunk in scored.chunks() {
            let (rows, labels) = chunk?;
            let rows = rows.with_grad()?;
            let loss = summed_loss(&self.head(&rows)?, &labels)?;
            if loss.requires_grad() {
                let inputs = Vec::from_iter([&rows].into_iter().chain(&weights));
                let mut gradients = no_grad(|| loss.vjp(&loss.full_like(CHUNK_SCALE), &inputs))?;
                by_rows.push(gradients.remove(0));
                by_weights =
                    by_weights.into_iter().zip(gradients).map(|(sum, more)| sum.add(more)).collect::<Result<_>>()?;
            }
            sum = sum.add(loss.detach())?;
            // While the loss is held, so are its logits.
            drop(loss);
            eval(by_rows.last().into_iter().chain(&by_weights).chain([&sum]))?;
        }
        let mean = sum.div(scored.count as f64)?;
        let share = 1.0 / (CHUNK_SCALE * scored.count as f64);
        if by_rows.is_empty() {
            return Ok(mean);
        }
        let found = Vec::from_iter([Tensor::concat(&by_rows, 0)?].into_iter().chain(by_weights));
        custom_gradient(
            &Vec::from_iter([&scored.features].into_iter().chain(&weights)),
            |_| Ok(mean),
            move |_, _, dy| found.iter().map(|gradient| gradient.cast(DType::F32)?.mul(dy.mul(share))).collect(),
        )
    }

    /// The [`loss`](Self::loss) with no gradient, and as i32 how many of the labels were the likeliest token.
    pub fn score(&self, tokens: &Tensor, labels: &[i32]) -> Result<[Tensor; 2]> {
        no_grad(|| {
            let scored = self.scored(tokens, labels)?;
            let mut sum = Tensor::zeros([], tokens.device())?;
            let mut right = Tensor::full([], 0, tokens.device())?;
            for chunk in scored.chunks() {
                let (rows, labels) = chunk?;
                let logits = self.head(&rows)?;
                sum = sum.add(summed_loss(&logits, &labels))?;
                right = right.add(logits.argmax(-1)?.eq(&labels)?.sum(..))?;
                drop(logits);
                eval([&sum, &right])?;
            }
            Ok([sum.div(scored.count as f64)?, right])
        })
    }

    fn scored(&self, tokens: &Tensor, labels: &[i32]) -> Result<Scored> {
        self.check_tokens(tokens, 0)?;
        if labels.len() != tokens.len() {
            return Err(Error::invalid("loss", format!("there are {} labels for the tokens {tokens:?}", labels.len())));
        }
        let all = self.features(tokens, None)?;
        let all = all.reshape([labels.len(), all.size(-1)?])?;
        let places: Vec<usize> = (0..labels.len()).filter(|&place| labels[place] != IGNORED).collect();
        let count = places.len();
        let rows = padded_len(places.len().max(1));
        let row_bytes = self.outline().embedding.weight.shape()[0] * if self.activations == DType::F16 { 2 } else { 4 };
        let most = (self.thrift.logit_bytes / row_bytes).max(1);
        // Whole tiles of rows are quicker.
        let chunk_rows = most - most % (1 << most.ilog2()).min(64);
        if rows >= labels.len() {
            return Ok(Scored { features: all, labels: labels.to_vec(), count, chunk_rows });
        }
        let mut chosen = vec![IGNORED; rows];
        let mut row_of = vec![IGNORED; labels.len()];
        for (row, &place) in places.iter().enumerate() {
            chosen[row] = labels[place];
            row_of[place] = row as i32;
        }
        let upload = |values: Vec<usize>| Tensor::new(values, tokens.device());
        let places = upload(places.into_iter().chain(std::iter::repeat(0)).take(rows).collect())?;
        let is_scored = Tensor::new(&row_of, tokens.device())?.ne(IGNORED)?.unsqueeze(-1)?;
        let row_of = upload(row_of.into_iter().map(|row| row.max(0) as usize).collect())?;
        // No position is taken twice, so the gradient is a gather too, with nothing to sort.
        let back = move |_: &[Tensor], _: &Tensor, dy: &Tensor| Ok(vec![is_scored.where_cond(dy.take(0, &row_of), 0)?]);
        Ok(Scored {
            features: custom_gradient(&[&all], |all| all[0].take(0, &places), back)?,
            labels: chosen,
            count,
            chunk_rows,
        })
    }

    fn head_parameters(&self) -> Vec<Param> {
        match self.outline() {
            Outline { head: Some(head), .. } => head.parameters(),
            Outline { embedding, .. } => {
                [embedding.parameters(), TiedHead(&self.tied_head, &embedding.weight).parameters()].concat()
            }
        }
    }
}

impl Scored {
    fn chunks(&self) -> impl Iterator<Item = Result<(Tensor, Tensor)>> {
        (0..).step_by(self.chunk_rows).zip(self.labels.chunks(self.chunk_rows)).map(|(start, labels)| {
            Ok((
                self.features.detach().slice(0, start..start + labels.len())?,
                Tensor::new(labels, self.features.device())?,
            ))
        })
    }
}

fn summed_loss(logits: &Tensor, labels: &Tensor) -> Result<Tensor> {
    logits.cross_entropy_with(labels, CrossEntropyOptions::new().per_example(true))?.sum(..)
}
