//! Giving a model new tokens, and training its embedding and LM head beside LoRA adapters.

use super::{LanguageModel, NewToken, Outline};
use crate::nn::{Lora, Module};
use crate::{DType, Error, Param, Result, Tensor, no_grad};

const OP: &str = "add_tokens";

impl LanguageModel {
    /// Gives each of the [`tokens`](super::Tokenizer::with_new_tokens) a row in the embedding and in the LM head: the mean of those of
    /// its former pieces. If they have no room, the model is loaded again with more, so this comes before any adapters.
    pub fn add_tokens(&mut self, tokens: &[NewToken]) -> Result<()> {
        let Some(last) = tokens.last() else { return Ok(()) };
        let size = self.vocab_size().max(last.id as usize + 1);
        let tables = self.tables().into_iter().map(|table| no_grad(|| with_rows_for(tokens, &table)));
        let tables = tables.collect::<Result<Vec<_>>>()?;
        if size > self.vocab_size() {
            if Lora::is_attached_to(self) {
                return Err(Error::invalid(OP, "the embedding cannot grow under adapters; merge them first"));
            }
            if self.named_parameters().iter().any(|(name, _)| name.contains("embed_tokens_per_layer")) {
                return Err(Error::invalid(OP, "this model's per-layer embeddings cannot grow; use its unused tokens"));
            }
            self.resize_vocabulary(size)?;
        }
        self.tables().iter().zip(&tables).try_for_each(|(table, value)| table.set(value))
    }

    /// Trains the embedding and the LM head beside `lora`, and saves them with it. If they are tied, they stay so. The model must
    /// have been loaded in f32.
    pub fn train_embeddings(&self, lora: &mut Lora) -> Result<()> {
        let Outline { embedding, head, .. } = self.outline();
        if embedding.weight.dtype() != DType::F32 {
            return Err(Error::invalid("train_embeddings", "weights that are trained must be f32"));
        }
        lora.train_whole(&self.embedding_name(), &embedding.weight)?;
        lora.train_whole("lm_head.weight", head.map_or(&embedding.weight, |head| &head.weight))
    }

    /// The weights that have a row for each token.
    fn tables(&self) -> Vec<Param> {
        let Outline { embedding, head, .. } = self.outline();
        [&embedding.weight].into_iter().chain(head.map(|head| &head.weight)).cloned().collect()
    }
}

/// `tokens` follow one another. A tokenizer may have others before them that the table lacks.
fn with_rows_for(tokens: &[NewToken], table: &Param) -> Result<Tensor> {
    let old = table.value();
    let [rows, width] = old.dims()?;
    let first = tokens[0].id as usize;
    let mut parts = vec![old.slice(0, ..first.min(rows))?];
    parts.push(Tensor::zeros([first.saturating_sub(rows), width], old.device())?.cast(old.dtype())?);
    for token in tokens {
        let pieces = old.take(0, &Tensor::new(&token.pieces, old.device())?)?;
        parts.push(pieces.mean(0)?.cast(old.dtype())?.unsqueeze(0)?);
    }
    parts.push(old.slice(0, rows.min(first + tokens.len())..)?);
    let new = Tensor::concat(&parts, 0)?;
    new.eval().map(|()| new)
}
