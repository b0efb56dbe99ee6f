//! The job of `tilegrad evaluate`.

use super::dataset::context_within;
use super::sequences::Batcher;
use crate::data::{Corpus, FinetuneMethod, TextExample, Validation};
use crate::error::require;
use crate::models::{LanguageModel, Tokenizer};
use crate::{Result, no_grad};

/// How many examples are tokenised and sorted into batches at once.
const EXAMPLES_AT_ONCE: usize = 1 << 14;

/// How well a language model predicts some data.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Evaluation {
    /// The mean cross-entropy of the tokens that training would learn: of preference pairs, those of the chosen answers.
    pub loss: f64,
    /// How many those are.
    pub tokens: usize,
    /// Of preference pairs, the share whose chosen answer is the likelier.
    pub pair_accuracy: Option<f64>,
    /// What became of the file's examples.
    pub notes: Vec<String>,
}

#[derive(Default)]
struct Sums {
    loss: f64,
    tokens: usize,
    pairs: usize,
    ranked_rightly: usize,
}

impl Sums {
    fn add(
        &mut self,
        model: &LanguageModel,
        batcher: &Batcher,
        examples: &[&TextExample],
        are_pairs: bool,
    ) -> Result<()> {
        let batch = batcher.batch(examples, model.device())?;
        let tokens: usize =
            examples.iter().flat_map(|example| &example.sequences[..example.good]).map(|x| x.labels()).sum();
        self.tokens += tokens;
        if !are_pairs {
            self.loss += f64::from(batch.score(model)?.loss.item::<f32>()?) * tokens as f64;
            return Ok(());
        }
        for [chosen, rejected] in no_grad(|| batch.log_probabilities(model, 1.0))?.to_vec::<f32>()?.as_chunks().0 {
            self.loss -= f64::from(*chosen);
            self.pairs += 1;
            self.ranked_rightly += usize::from(chosen > rejected);
        }
        Ok(())
    }
}

impl Evaluation {
    /// The most tokens that go through the model at once, unless one example has more.
    pub(super) const BATCH_TOKENS: usize = 1024;

    /// Measures `model` on `corpus`, in examples of up to `context` tokens: by default as many as
    /// [`Finetune`](super::Finetune) takes. `report` is told the examples done and in all, and an error from it ends the work.
    pub fn of(
        model: &LanguageModel,
        tokenizer: &Tokenizer,
        corpus: &Corpus,
        context: Option<usize>,
        mut report: impl FnMut(usize, usize) -> Result<()>,
    ) -> Result<Self> {
        let corpus = corpus.clone().with_tail().with_pairs().for_vocab_size(model.vocab_size());
        let are_pairs = corpus.method() == FinetuneMethod::Dpo;
        let context = context_within(context, corpus.default_context(), model.context_length())?;
        let data = corpus.dataset(tokenizer, context, Some(Validation::Drawn(0)), 0)?;
        let count = data.train.len();
        let max_tokens = Self::BATCH_TOKENS.max(data.train.longest());
        let batcher = Batcher::new(model.packer_without_dropout(), corpus.is_plain_text(), context, max_tokens);
        let mut sums = Sums::default();
        for start in (0..count).step_by(EXAMPLES_AT_ONCE) {
            let end = count.min(start + EXAMPLES_AT_ONCE);
            let texts = (start..end).map(|index| data.train.texts(index)).collect::<Result<Vec<_>>>()?.concat();
            let examples = Vec::from_iter(texts.iter().map(|example| &**example));
            let mut done = start;
            for places in batcher.groups(&examples, usize::MAX) {
                sums.add(model, &batcher, &Vec::from_iter(places.iter().map(|&place| examples[place])), are_pairs)?;
                done += places.len();
                report(done.min(end), count)?;
            }
        }
        require!(sums.loss.is_finite(), "the loss is {}: the weights are damaged, or f16 overflowed", sums.loss);
        Ok(Self {
            loss: sums.loss / sums.tokens as f64,
            tokens: sums.tokens,
            pair_accuracy: are_pairs.then(|| sums.ranked_rightly as f64 / sums.pairs as f64),
            notes: [data.summary()].into_iter().chain(data.report.notes).collect(),
        })
    }

    /// The exponential of the loss.
    pub fn perplexity(&self) -> f64 {
        self.loss.exp()
    }
}
