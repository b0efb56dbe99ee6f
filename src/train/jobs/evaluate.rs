//! The job of `tilegrad evaluate`.

use super::dataset::context_within;
use super::sequences::Batcher;
use crate::Result;
use crate::data::{Corpus, DataSource, Validation};
use crate::error::require;
use crate::models::{LanguageModel, Tokenizer};

/// How well a language model predicts some data.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy of the tokens that training would learn.
    pub loss: f64,
    /// How many those are.
    pub tokens: usize,
    /// What became of the file's examples.
    pub notes: Vec<String>,
}

impl Evaluation {
    /// The most tokens that go through the model at once, unless one example has more.
    pub(super) const BATCH_TOKENS: usize = 1024;

    /// Measures `model` on what [`Corpus::open`] reads, in examples of up to `context` tokens: by default as many as
    /// [`Finetune`](super::Finetune) takes. `report` is told the examples done and in all, and an error from it ends the work.
    pub fn of(
        model: &LanguageModel,
        tokenizer: &Tokenizer,
        data: DataSource,
        context: Option<usize>,
        mut report: impl FnMut(usize, usize) -> Result<()>,
    ) -> Result<Self> {
        let corpus = Corpus::open(data)?.with_tail().for_vocab_size(model.vocab_size());
        let context = context_within(context, corpus.default_context(), model.context_length())?;
        let data = corpus.dataset(tokenizer, context, Some(Validation::Drawn(0)), 0)?;
        let examples = &data.train;
        let mut sum = 0.0;
        let mut tokens = 0;
        let mut done = 0;
        let batcher = Batcher::new(model.packer(), corpus.is_plain_text(), Self::BATCH_TOKENS.max(examples.longest()));
        for batch in batcher.groups(examples, &Vec::from_iter(0..examples.len()), usize::MAX) {
            let score = batcher.batch(examples, &batch, model.device())?.score(model)?;
            let count: usize = batch.iter().map(|&index| examples.weight(index)).sum();
            sum += f64::from(score.loss.item::<f32>()?) * count as f64;
            tokens += count;
            done += batch.len();
            report(done, examples.len())?;
        }
        require!(sum.is_finite(), "the loss is {sum}: the weights are damaged, or f16 overflowed");
        Ok(Self {
            loss: sum / tokens as f64,
            tokens,
            notes: [data.summary()].into_iter().chain(data.report.notes).collect(),
        })
    }

    /// The exponential of the loss.
    pub fn perplexity(&self) -> f64 {
        self.loss.exp()
    }
}
