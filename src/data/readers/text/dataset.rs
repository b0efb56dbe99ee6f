//! A corpus as a training set and a validation set.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::columns::Columns;
use super::corpus::{Contents, Corpus, CorpusOptions};
use super::label::Label;
use super::method::FinetuneMethod;
use super::pieces::{Splitter, added_bos};
use super::tokenize::{Group, RecordTokenizer, Tally};
use super::tokens::{InMemory, OnDisk};
use super::{TextPreparation, Validation};
use crate::data::examples::Targets;
use crate::data::{DataReport, DataSource, Dataset, Examples, Preparation, TextExample, permutation};
use crate::error::require;
use crate::models::{Example, Tokenizer};
use crate::setting::{CONTEXT, METHOD, VALIDATION};
use crate::{Error, Interrupt, Result};

/// More would make each evaluation slower, and hardly more exact.
const MAX_VALIDATION_EXAMPLES: usize = 256;
const LABELLED_BAD: &str = "whose `label` is false, which marks a bad answer";

/// A corpus's examples, by the conversation that they come from.
struct Tokenized<'a> {
    corpus: &'a Corpus,
    tokenizer: Arc<RecordTokenizer>,
    /// Of a large set, only the sample's.
    groups: Vec<Group>,
    /// A phrase for messages that says how much data there is.
    amount: String,
}

impl Corpus {
    /// Examples of up to `context` tokens. By default a tenth, up to 256, are drawn by `seed` as the validation set.
    pub fn dataset(
        &self,
        tokenizer: &Tokenizer,
        context: usize,
        validation: Option<Validation>,
        seed: u64,
    ) -> Result<Dataset> {
        require!(context > 0, "{CONTEXT} must be 1 or more");
        tokenizer.check_embedding(self.vocab_size, &[])?;
        let CorpusOptions { tokenization, method, .. } = self.options;
        let fitted = self.fitted(tokenizer).filter(|_| tokenization.fits_template_to_chats);
        let tokenizer = fitted.unwrap_or_else(|| tokenizer.clone());
        let date = tokenizer.template_date().filter(|_| self.has_chats(&tokenizer));
        let bos = if tokenization.starts_pieces_with_bos { added_bos(&tokenizer)? } else { None };
        let Self { vocab_size, packer, .. } = *self;
        let splitter = Splitter { context, bos };
        let tokenizer = Arc::new(RecordTokenizer { tokenizer, tokenization, splitter, vocab_size, packer, method });

        let mut checksum = flate2::Crc::new();
        let mut report = DataReport::default();
        let own = self.tokenize(&tokenizer, &mut checksum, &mut report)?;
        let count = own.len();
        let validation = resolved(validation, count)?;
        let validation_count = match validation {
            Validation::Drawn(validation_count) | Validation::Last(validation_count) => validation_count,
            _ => 0,
        };
        let amount = &own.amount;
        require!(in &self.path, count > 0 || !self.keeps_tail, "it has nothing to score: only {amount}");
        require!(
            count > validation_count,
            "{} is too short: it has {amount}, and needs an example of up to {context} tokens ({CONTEXT}) to train on, and \
             {validation_count} to validate on",
            self.path.display()
        );
        let drawn = match &validation {
            // The seed is inverted to be far from those of the epochs' orders.
            Validation::Drawn(1..) => BTreeSet::from_iter(permutation(count, !seed).into_iter().take(validation_count)),
            _ => BTreeSet::from_iter(count - validation_count..count),
        };
        let other_source = match &validation {
            Validation::File(path) => Some(DataSource::Path(path)),
            Validation::Records(records) => Some(DataSource::Records(records)),
            _ => None,
        };
        let other = other_source.map(|source| self.open_validation(source)).transpose()?;
        let other = other.as_ref().map(|other| other.tokenize(&tokenizer, &mut checksum, &mut report)).transpose()?;
        let test = match &other {
            Some(other) => {
                let amount = &other.amount;
                require!(in &other.corpus.path, other.len() > 0, "it is too short to validate on: it has {amount}");
                other.examples(0..other.len(), checksum.sum())
            }
            None => own.examples(drawn.iter().copied(), checksum.sum()),
        };
        let train = own.examples((0..count).filter(|index| !drawn.contains(index)), checksum.sum());
        let columns = self.options.columns.clone();
        let preparation = TextPreparation { validation, date, columns, tokenization, ..TextPreparation::new(context) };
        Ok(Dataset { train, test, preparation: Preparation::Text(preparation), report })
    }

    /// Its fields may already have their right names.
    fn open_validation(&self, source: DataSource) -> Result<Self> {
        Self::open_with(source, self.options.clone()).or_else(|error| {
            if self.options.columns.is_empty() {
                return Err(error);
            }
            Self::open_with(source, CorpusOptions { columns: Columns::default(), ..self.options.clone() })
                .or(Err(error))
        })
    }

    fn tokenize(
        &self,
        tokenizer: &Arc<RecordTokenizer>,
        checksum: &mut flate2::Crc,
        report: &mut DataReport,
    ) -> Result<Tokenized<'_>> {
        report.notes.extend(self.notes.iter().cloned());
        let (groups, amount) = match &*self.contents {
            Contents::Text(text) => self.tokenize_text(text, tokenizer, checksum, report)?,
            Contents::Records(_) => self.tokenize_records(tokenizer, checksum, report)?,
            Contents::Large { spool, sample } => {
                checksum.update(&spool.checksum.to_le_bytes());
                let mut of_sample = DataReport::default();
                let (groups, amount) = self.tokenize_records(tokenizer, checksum, &mut of_sample)?;
                let skipped: usize = of_sample.skipped.iter().map(|(_, count)| count).sum();
                report.notes.push(format!(
                    "{} is large, so its examples are tokenised as they are used; in a sample of {}, {} are truncated and \
                     {skipped} skipped",
                    self.path.display(),
                    sample.len(),
                    of_sample.truncated
                ));
                report.notes.extend(of_sample.notes.into_iter().map(|note| format!("in that sample, {note}")));
                (groups, format!("{amount}, in a sample of {}", sample.len()))
            }
        };
        Ok(Tokenized { corpus: self, tokenizer: tokenizer.clone(), groups, amount })
    }

    fn tokenize_text(
        &self,
        text: &str,
        RecordTokenizer { tokenizer, splitter, vocab_size, method, .. }: &RecordTokenizer,
        checksum: &mut flate2::Crc,
        report: &mut DataReport,
    ) -> Result<(Vec<Group>, String)> {
        require!(in &self.path, *method == FinetuneMethod::Sft, "{} needs examples, and this is plain text", METHOD.set_to(method));
        let mut tokens = tokenizer.encode(text)?;
        let amount = format!("{} tokens", tokens.len());
        if let Some(bos) = splitter.bos.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokenizer.check_embedding(*vocab_size, &tokens).map_err(|error| Error::file(&self.path, error))?;
        checksum.update(bytemuck::cast_slice(&tokens));
        let mut pieces = splitter.pieces(&tokens);
        if let Some(tail) = pieces.pop_if(|last| !self.keeps_tail && last.labels() < splitter.context) {
            report.skip(1, format!("of only {} tokens, at the end of {}", tail.labels(), self.path.display()));
        }
        let alone = |piece| vec![Arc::new(TextExample::of(piece, splitter.context))];
        Ok((pieces.into_iter().map(alone).collect(), amount))
    }

    fn tokenize_records(
        &self,
        tokenizer: &RecordTokenizer,
        checksum: &mut flate2::Crc,
        report: &mut DataReport,
    ) -> Result<(Vec<Group>, String)> {
        let context = tokenizer.splitter.context;
        let is_supervised = tokenizer.method == FinetuneMethod::Sft;
        if is_supervised && tokenizer.tokenization.skips_bad_answers {
            self.check_labels_are_clear()?;
        }
        let mut groups = Vec::new();
        let mut tally = Tally::default();
        for (place, record) in self.records() {
            Interrupt::check()?;
            groups.extend(tokenizer.groups(place, record, &mut tally)?);
        }
        groups.iter().flatten().for_each(|example| add_to_checksum(example, checksum));

        let Tally { truncated, unanswered, labelled_bad, split_chats, split_documents } = tally;
        report.truncated += truncated;
        report.skip(labelled_bad, LABELLED_BAD);
        if let Some(first) = unanswered.first().map(|place| place.within(&self.path)) {
            let lacking = if tokenizer.method == FinetuneMethod::Grpo {
                "whose prompt is empty, or not"
            } else {
                "with no answer to learn"
            };
            report.skip(unanswered.len(), format!("{lacking} within {}, such as at {first}", CONTEXT.set_to(context)));
        }
        if split_chats > 0 {
            let what = "chats with an example for each answer, since the template rewrites earlier turns";
            report.notes.push(format!("{what}: {split_chats}"));
        }
        if split_documents > 0 {
            report.notes.push(format!("texts that are split into examples of {context} tokens: {split_documents}"));
        }
        let mut unused = BTreeSet::from_iter(self.records().iter().flat_map(|(_, record)| &record.unused).cloned());
        if is_supervised && self.records().iter().any(|(_, record)| record.rejected.is_some()) {
            unused.insert("rejected".into());
        }
        report.list("fields that are not used", &unused);
        let mut amount = format!("{} examples with an answer in their first {context} tokens", groups.len());
        if labelled_bad > 0 {
            amount += &format!(", besides {labelled_bad} {LABELLED_BAD}");
        }
        Ok((groups, amount))
    }

    fn check_labels_are_clear(&self) -> Result<()> {
        let labels = Vec::from_iter(self.records().iter().map(|(_, record)| record.label));
        let Some((place, _)) = Label::first_ambiguous(&labels).map(|first| &self.records()[first]) else {
            return Ok(());
        };
        Err(place.error(format_args!(
            "its `label` is a number that may mark a bad answer, or name a class; give {} to learn from such marks, write \
             false to skip such answers, or rename the field to learn them",
            METHOD.set_to(FinetuneMethod::Kto)
        )))
    }
}

impl Tokenized<'_> {
    fn len(&self) -> usize {
        match &*self.corpus.contents {
            Contents::Large { spool, .. } if !self.groups.is_empty() => spool.len(),
            _ => self.groups.len(),
        }
    }

    fn examples(&self, indices: impl Iterator<Item = usize>, fingerprint: u32) -> Examples {
        let context = self.tokenizer.splitter.context;
        let Contents::Large { spool, .. } = &*self.corpus.contents else {
            return in_memory(indices.flat_map(|index| self.groups[index].clone()).collect(), context, fingerprint);
        };
        let source = OnDisk {
            spool: spool.clone(),
            reader: self.corpus.options.reader(),
            tokenizer: self.tokenizer.clone(),
            rows: indices.map(|index| index as u32).collect(),
        };
        Examples::new(source, Targets::None, &[context], fingerprint)
    }
}

fn in_memory(examples: Group, context: usize, fingerprint: u32) -> Examples {
    Examples::new(InMemory { examples, context }, Targets::None, &[context], fingerprint)
}

/// With the default or a share as a number of the `count` examples.
fn resolved(validation: Option<Validation>, count: usize) -> Result<Validation> {
    Ok(match validation {
        None => Validation::Drawn((count / 10).clamp(1, MAX_VALIDATION_EXAMPLES)),
        Some(Validation::Share(share)) => {
            require!(
                (0.0..1.0).contains(&share),
                "{VALIDATION} must be a whole number, or a share below 1, and not {share}"
            );
            Validation::Drawn(((share * count as f64).round() as usize).max(usize::from(share > 0.0)))
        }
        Some(other) => other,
    })
}

fn add_to_checksum(example: &TextExample, checksum: &mut flate2::Crc) {
    for (place, sequence) in example.sequences.iter().enumerate() {
        if place == example.good {
            checksum.update(b"bad");
        }
        for (&token, &is_answer) in sequence.tokens.iter().zip(&sequence.is_answer) {
            // Masked tokens are inverted, so that the checksum covers the loss mask too.
            let marked = if is_answer { token } else { !token };
            checksum.update(&marked.to_le_bytes());
        }
    }
    if let Some(answer) = example.question.as_ref().and_then(|question| question.answer.as_ref()) {
        checksum.update(answer.to_string().as_bytes());
    }
}

impl Dataset {
    /// One example of `length` tokens, with none masked, for a dry run. For DPO, each side has half of them.
    pub(crate) fn of_blank_tokens(length: usize, method: FinetuneMethod) -> Self {
        let blank = |labels: usize| vec![Example::new(vec![0; labels + 1], 0)];
        let example = match method {
            FinetuneMethod::Dpo => {
                TextExample::new(blank(length.div_ceil(2)), blank((length / 2).max(1)), None, length.div_ceil(2))
            }
            FinetuneMethod::Grpo => TextExample::of_prompt(vec![0; length], None),
            _ => TextExample::new(blank(length), Vec::new(), None, length),
        };
        Self {
            train: in_memory(vec![Arc::new(example)], length, 0),
            test: in_memory(Vec::new(), length, 0),
            preparation: Preparation::Text(TextPreparation::new(length)),
            report: DataReport::default(),
        }
    }
}
