//! From a record to its examples, for a method of fine-tuning.

use std::sync::Arc;

use super::label::Label;
use super::method::FinetuneMethod;
use super::pieces::Splitter;
use super::record::{Form, Record};
use super::rows::Place;
use crate::Result;
use crate::data::TextExample;
use crate::models::{Example, Packer, Tokenization, Tokenizer};
use crate::setting::METHOD;

/// The examples of one conversation, which are all in the training set or all in the validation set.
pub type Group = Vec<Arc<TextExample>>;

pub struct RecordTokenizer {
    pub tokenizer: Tokenizer,
    pub tokenization: Tokenization,
    pub splitter: Splitter,
    /// The number of tokens in the model's embedding.
    pub vocab_size: usize,
    /// What shares prefixes, if anything does.
    pub packer: Option<Packer>,
    pub method: FinetuneMethod,
}

/// What has become of some records.
#[derive(Default)]
pub struct Tally {
    pub truncated: usize,
    /// Those with nothing to learn within the context.
    pub unanswered: Vec<Place>,
    pub labelled_bad: usize,
    pub split_chats: usize,
    pub split_documents: usize,
}

impl RecordTokenizer {
    pub fn groups(&self, place: &Place, record: &Record, tally: &mut Tally) -> Result<Vec<Group>> {
        let context = self.splitter.context;
        let example = |good, bad| Arc::new(TextExample::new(good, bad, self.packer, context));
        let sequences = |form: &Form| self.sequences(form).map_err(|error| place.error(error));
        let needs = |what: &str| Err(place.error(format_args!("{} needs {what}", METHOD.set_to(self.method))));
        if self.method == FinetuneMethod::Sft && self.tokenization.skips_bad_answers && record.label == Some(Label::Bad)
        {
            tally.labelled_bad += 1;
            return Ok(Vec::new());
        }
        let mut own = sequences(&record.form)?;
        let group = match (self.method, &record.form, &record.rejected) {
            (_, Form::Question(question), _) => {
                let prompt = own.pop().filter(|prompt| (1..=context).contains(&prompt.tokens.len()));
                let asking = |prompt: Example| TextExample::of_prompt(prompt.tokens, Some(question.clone()));
                Vec::from_iter(prompt.map(asking).map(Arc::new))
            }
            (FinetuneMethod::Sft, Form::Document { .. }, _)
                if own[0].tokens.len() > context.saturating_add(1) && self.tokenization.splits_documents =>
            {
                tally.split_documents += 1;
                let pieces = self.splitter.pieces(&own[0].tokens).into_iter();
                return Ok(pieces.map(|piece| vec![Arc::new(TextExample::of(piece, context))]).collect());
            }
            (FinetuneMethod::Sft, ..) => {
                let parts = own.len();
                let kept = self.truncated(own, tally);
                tally.split_chats += usize::from(parts > 1);
                // One is counted below, if nothing is left.
                tally.unanswered.extend(vec![place.clone(); parts.saturating_sub(kept.len().max(1))]);
                self.joined(kept).into_iter().map(|parts| example(parts, Vec::new())).collect()
            }
            (FinetuneMethod::Dpo, _, Some(rejected)) => {
                let mut other = sequences(rejected)?;
                start_answers_together(&mut own, &mut other);
                let truncated = tally.truncated;
                let [chosen, rejected] = [own, other].map(|side| self.truncated(side, tally));
                tally.truncated = tally.truncated.min(truncated + 1);
                Vec::from_iter((!chosen.is_empty() && !rejected.is_empty()).then(|| example(chosen, rejected)))
            }
            (FinetuneMethod::Dpo, ..) => return needs("`chosen` and `rejected`"),
            (_, _, rejected) => {
                let [good, bad] = match (rejected, record.label.and_then(Label::is_desirable)) {
                    (Some(rejected), _) => [own, sequences(rejected)?],
                    (None, Some(true)) => [own, Vec::new()],
                    (None, Some(false)) => [Vec::new(), own],
                    (None, None) => return needs("an answer with a `label` of true or false"),
                };
                let good = example(self.truncated(good, tally), Vec::new());
                let bad = example(Vec::new(), self.truncated(bad, tally));
                [good, bad].into_iter().filter(|example| !example.sequences.is_empty()).collect()
            }
        };
        if group.is_empty() {
            tally.unanswered.push(place.clone());
            return Ok(Vec::new());
        }
        Ok(vec![group])
    }

    fn sequences(&self, form: &Form) -> Result<Vec<Example>> {
        // An example's last label is the token after its inputs.
        let sequences = form.sequences(&self.tokenizer, self.splitter.context.saturating_add(1))?;
        for sequence in &sequences {
            self.tokenizer.check_embedding(self.vocab_size, &sequence.tokens)?;
        }
        Ok(sequences)
    }

    /// Those that still have a label.
    fn truncated(&self, mut sequences: Vec<Example>, tally: &mut Tally) -> Vec<Example> {
        let longest = self.splitter.context.saturating_add(1);
        sequences.retain_mut(|sequence| {
            let is_truncated = sequence.tokens.len() > longest;
            sequence.tokens.truncate(longest);
            sequence.is_answer.truncate(longest);
            tally.truncated += usize::from(is_truncated && sequence.labels() > 0);
            sequence.labels() > 0
        });
        sequences
    }

    /// The parts of a split chat, together as far as they fit the context with their prefixes shared.
    fn joined(&self, sequences: Vec<Example>) -> Vec<Vec<Example>> {
        let mut examples: Vec<Vec<Example>> = Vec::new();
        for sequence in sequences {
            let packer = self.packer.filter(|_| self.tokenization.joins_split_chats);
            let has_room = |last: &&mut Vec<Example>| {
                packer.is_some_and(|packer| packer.row_len(last.iter().chain([&sequence])) <= self.splitter.context)
            };
            match examples.last_mut().filter(has_room) {
                Some(last) => last.push(sequence),
                None => examples.push(vec![sequence]),
            }
        }
        examples
    }
}

/// The end of the prompt may merge with the first token of one answer. Both are then scored from there, so that their
/// likelihoods are of the same text.
fn start_answers_together(chosen: &mut [Example], rejected: &mut [Example]) {
    let ([chosen], [rejected]) = (chosen, rejected) else { return };
    let start = |sequence: &Example| sequence.is_answer.iter().position(|&is_answer| is_answer);
    let Some((first, second)) = start(chosen).zip(start(rejected)) else { return };
    chosen.is_answer[first.min(second)..first].fill(true);
    rejected.is_answer[first.min(second)..second].fill(true);
}
