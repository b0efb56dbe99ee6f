//! A file of text or of examples, and the tokens that it becomes.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::label::Label;
use super::pieces::{Splitter, added_bos};
use super::record::Record;
use super::tokens::Tokens;
use super::{TextPreparation, Validation, layout};
use crate::data::examples::Targets;
use crate::data::{DataReport, DataSource, Dataset, Examples, Preparation, permutation};
use crate::error::require;
use crate::models::{Example, Packer, Tokenization, Tokenizer};
use crate::setting::CONTEXT;
use crate::{Error, Interrupt, Result, io};

/// More would make each evaluation slower, and hardly more exact.
const MAX_VALIDATION_EXAMPLES: usize = 256;
const LABELLED_BAD: &str = "whose `label` is false, which marks a bad answer";

/// A text, or examples in JSON or CSV, that has been read and is yet to be tokenized.
#[derive(Debug)]
pub struct Corpus {
    path: PathBuf,
    contents: Contents,
    keeps_tail: bool,
    tokenization: Tokenization,
    /// The number of tokens in the model's embedding.
    vocab_size: usize,
    /// What keeps the parts of a split chat together, if anything does.
    packer: Option<Packer>,
}

#[derive(Debug)]
enum Contents {
    Text(String),
    /// Each record with its location in the file, for messages.
    Records(Vec<(String, Record)>),
}

impl Corpus {
    /// Reads a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::open(DataSource::Path(path.as_ref()))
    }

    /// Reads a file, or takes examples from memory.
    pub fn open(source: DataSource) -> Result<Self> {
        Self::open_with(source, Tokenization::default())
    }

    /// [`open`](Self::open), by the rules that an earlier run has recorded.
    pub fn open_with(source: DataSource, tokenization: Tokenization) -> Result<Self> {
        let contents = match source {
            DataSource::Path(path) => {
                let text = io::read_text(path)?;
                match layout::objects(path, &text, tokenization)? {
                    Some(objects) => Self::records(path, objects)?,
                    None => Contents::Text(text),
                }
            }
            DataSource::Records(records) => {
                let locations = (1..).map(|number| format!("example {number}"));
                Self::records(source.name(), locations.zip(records.objects()))?
            }
        };
        Ok(Self {
            path: source.name().to_owned(),
            contents,
            keeps_tail: false,
            tokenization,
            vocab_size: usize::MAX,
            packer: None,
        })
    }

    /// Each object comes with its location, for messages.
    fn records(path: &Path, objects: impl IntoIterator<Item = (String, impl Borrow<Value>)>) -> Result<Contents> {
        let mut records = Vec::new();
        for (location, object) in objects {
            match Record::read(object.borrow()) {
                Ok(record) => records.push((location, record)),
                Err(cause) => return Err(Error::file(path, format_args!("{location}: {cause}"))),
            }
        }
        Ok(Contents::Records(records))
    }

    /// Makes the end of a text an example too, though it is shorter than the others.
    #[must_use]
    pub fn with_tail(self) -> Self {
        Self { keeps_tail: true, ..self }
    }

    /// Makes it an error if a token is past the embedding of a model that has so many.
    #[must_use]
    pub fn for_vocab_size(self, vocab_size: usize) -> Self {
        Self { vocab_size, ..self }
    }

    /// Makes a chat that is split by answer one example, as far as it fits the context with its prefixes shared.
    #[must_use]
    pub fn packed_by(self, packer: Option<Packer>) -> Self {
        let joins = self.tokenization.joins_split_chats;
        Self { packer: packer.filter(|packer| joins && packer.shares_prefixes()), ..self }
    }

    /// The default context length, in tokens: 128 for plain text, and 1,024 for examples.
    pub fn default_context(&self) -> usize {
        if self.is_plain_text() { 128 } else { 1024 }
    }

    /// Whether it is one text, whose pieces all have one length.
    pub fn is_plain_text(&self) -> bool {
        matches!(self.contents, Contents::Text(_))
    }

    /// Whether any example is rendered by the tokenizer's chat template.
    pub fn has_chats(&self, tokenizer: &Tokenizer) -> bool {
        matches!(&self.contents, Contents::Records(records) if records.iter().any(|(_, record)| record.is_a_chat(tokenizer)))
    }

    /// The tokens that its examples end with: the chat template's end of turn, the EOS token, or both.
    pub fn end_tokens(&self, tokenizer: &Tokenizer) -> Vec<i32> {
        let Contents::Records(records) = &self.contents else { return Vec::new() };
        let chats = records.iter().filter(|(_, record)| record.is_a_chat(tokenizer)).count();
        let end_of_turn = if chats > 0 { tokenizer.end_of_turn().ok().flatten() } else { None };
        let eos = tokenizer.special_token("eos_token").filter(|_| chats < records.len());
        end_of_turn.into_iter().chain(eos).collect()
    }

    /// The tokenizer, [fitted](Tokenizer::fitted_to) to the chats here, if there are any. It is what makes
    /// their tokens, and what the model that is trained on them needs.
    pub fn fitted(&self, tokenizer: &Tokenizer) -> Option<Tokenizer> {
        let Contents::Records(records) = &self.contents else { return None };
        tokenizer.fitted_to(&Vec::from_iter(records.iter().filter_map(|(_, record)| record.chat())))
    }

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
        let mut checksum = flate2::Crc::new();
        let mut report = DataReport::default();
        let fitted = self.fitted(tokenizer).filter(|_| self.tokenization.fits_template_to_chats);
        let tokenizer = fitted.as_ref().unwrap_or(tokenizer);
        let (groups, amount) = self.tokenize(tokenizer, context, &mut checksum, &mut report)?;
        let count = groups.len();
        let validation = validation.unwrap_or(Validation::Drawn((count / 10).clamp(1, MAX_VALIDATION_EXAMPLES)));
        let validation_count =
            if let Validation::Drawn(validation_count) | Validation::Last(validation_count) = validation {
                validation_count
            } else {
                0
            };
        require!(in &self.path, count > 0 || !self.keeps_tail, "it has nothing to score: only {amount}");
        require!(
            count > validation_count,
            "{} is too short: it has {amount}, and needs an example of up to {context} tokens ({CONTEXT}) to train on, and \
             {validation_count} to validate on",
            self.path.display()
        );
        let mut drawn = BTreeSet::new();
        let mut other_source = None;
        match &validation {
            // The seed is inverted to be far from those of the epochs' orders.
            Validation::Drawn(_) => drawn.extend(permutation(count, !seed).into_iter().take(validation_count)),
            Validation::Last(_) => drawn.extend(count - validation_count..count),
            Validation::File(path) => other_source = Some(DataSource::Path(path)),
            Validation::Records(records) => other_source = Some(DataSource::Records(records)),
        }
        let mut train = Vec::new();
        let mut test = Vec::new();
        for (index, group) in groups.into_iter().enumerate() {
            if drawn.contains(&index) { test.push(group) } else { train.push(group) }
        }
        if let Some(source) = other_source {
            let other = Self::open_with(source, self.tokenization)?.for_vocab_size(self.vocab_size);
            let (groups, amount) = other.tokenize(tokenizer, context, &mut checksum, &mut report)?;
            require!(in source.name(), !groups.is_empty(), "it is too short to validate on: it has {amount}");
            test.extend(groups);
        }
        let to_examples = |groups| {
            Examples::new(Tokens::new(groups, self.packer, context), Targets::None, &[context], checksum.sum())
        };
        let date = tokenizer.template_date().filter(|_| self.has_chats(tokenizer));
        let tokenization = self.tokenization;
        let preparation = Preparation::Text(TextPreparation {
            context,
            validation,
            date,
            chat_template_kwargs: Default::default(),
            tokenization,
        });
        Ok(Dataset { train: to_examples(train), test: to_examples(test), preparation, report })
    }

    /// The examples, grouped by the conversation that they come from, and a phrase for messages that says how much
    /// data there is.
    fn tokenize(
        &self,
        tokenizer: &Tokenizer,
        context: usize,
        checksum: &mut flate2::Crc,
        report: &mut DataReport,
    ) -> Result<(Vec<Vec<Example>>, String)> {
        let bos = if self.tokenization.starts_pieces_with_bos { added_bos(tokenizer)? } else { None };
        let splitter = Splitter { context, bos };
        match &self.contents {
            Contents::Text(text) => self.tokenize_text(text, tokenizer, splitter, checksum, report),
            Contents::Records(records) => self.tokenize_records(records, tokenizer, splitter, checksum, report),
        }
    }

    fn tokenize_text(
        &self,
        text: &str,
        tokenizer: &Tokenizer,
        splitter: Splitter,
        checksum: &mut flate2::Crc,
        report: &mut DataReport,
    ) -> Result<(Vec<Vec<Example>>, String)> {
        let mut tokens = tokenizer.encode(text)?;
        let amount = format!("{} tokens", tokens.len());
        if let Some(bos) = splitter.bos.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokenizer.check_embedding(self.vocab_size, &tokens).map_err(|error| Error::file(&self.path, error))?;
        checksum.update(bytemuck::cast_slice(&tokens));
        let mut pieces = splitter.pieces(&tokens);
        if let Some(tail) = pieces.pop_if(|last| !self.keeps_tail && last.labels() < splitter.context) {
            report.skip(1, format!("of only {} tokens, at the end of {}", tail.labels(), self.path.display()));
        }
        Ok((pieces.into_iter().map(|piece| vec![piece]).collect(), amount))
    }

    fn tokenize_records(
        &self,
        records: &[(String, Record)],
        tokenizer: &Tokenizer,
        splitter: Splitter,
        checksum: &mut flate2::Crc,
        report: &mut DataReport,
    ) -> Result<(Vec<Vec<Example>>, String)> {
        let context = splitter.context;
        // An example's last label is the token after its inputs.
        let longest = context.saturating_add(1);
        let good = self.without_bad_answers(records, report)?;
        let mut groups = Vec::new();
        let mut unanswered = Vec::new();
        let mut split_chats = 0;
        let mut split_documents = 0;
        for (location, record) in &good {
            Interrupt::check()?;
            let here = |error| Error::file(&self.path, format_args!("{location}: {error}"));
            let mut group = record.examples(tokenizer, longest).map_err(here)?;
            for example in &group {
                tokenizer.check_embedding(self.vocab_size, &example.tokens).map_err(here)?;
            }
            if let [document] = &group[..]
                && record.is_a_document()
                && document.tokens.len() > longest
                && self.tokenization.splits_documents
            {
                groups.extend(splitter.pieces(&document.tokens).into_iter().map(|piece| vec![piece]));
                split_documents += 1;
                continue;
            }
            split_chats += usize::from(group.len() > 1);
            if group.is_empty() {
                unanswered.push(location);
            }
            group.retain_mut(|example| {
                let is_truncated = example.tokens.len() > longest;
                example.tokens.truncate(longest);
                example.is_answer.truncate(longest);
                if example.labels() > 0 {
                    report.truncated += usize::from(is_truncated)
                } else {
                    unanswered.push(location)
                }
                example.labels() > 0
            });
            if !group.is_empty() {
                groups.push(group);
            }
        }
        for example in groups.iter().flatten() {
            for (&token, &is_answer) in example.tokens.iter().zip(&example.is_answer) {
                // Masked tokens are inverted, so that the checksum covers the loss mask too.
                let marked = if is_answer { token } else { !token };
                checksum.update(&marked.to_le_bytes());
            }
        }
        if let Some(first) = unanswered.first() {
            report.skip(
                unanswered.len(),
                format!("with no answer to learn within {}, such as at {first}", CONTEXT.set_to(context)),
            );
        }
        if split_chats > 0 {
            let what = "chats with an example for each answer, since the template rewrites earlier turns";
            report.notes.push(format!("{what}: {split_chats}"));
        }
        if split_documents > 0 {
            report.notes.push(format!("texts that are split into examples of {context} tokens: {split_documents}"));
        }
        report.list(
            "fields that are not used",
            records.iter().flat_map(|(_, record)| &record.unused).collect::<BTreeSet<_>>(),
        );
        let mut amount = format!("{} examples with an answer in their first {context} tokens", groups.len());
        if good.len() < records.len() {
            amount += &format!(", besides {} {LABELLED_BAD}", records.len() - good.len());
        }
        Ok((groups, amount))
    }

    fn without_bad_answers<'a>(
        &self,
        records: &'a [(String, Record)],
        report: &mut DataReport,
    ) -> Result<Vec<&'a (String, Record)>> {
        if !self.tokenization.skips_bad_answers {
            return Ok(records.iter().collect());
        }
        let labels = Vec::from_iter(records.iter().map(|(_, record)| record.label));
        if let Some(place) = Label::first_ambiguous(&labels) {
            let (location, _) = &records[place];
            let cause = "its `label` is a number that may mark a bad answer, or name a class; write false to skip \
                such answers, or rename the field to learn them";
            return Err(Error::file(&self.path, format_args!("{location}: {cause}")));
        }
        let good = Vec::from_iter(records.iter().filter(|(_, record)| record.label != Some(Label::Bad)));
        report.skip(records.len() - good.len(), LABELLED_BAD);
        Ok(good)
    }
}

impl Dataset {
    /// One example of `context` tokens, with none masked, for a dry run.
    pub(crate) fn of_blank_tokens(context: usize) -> Self {
        let example = Example::new(vec![0; context + 1], 0);
        let copies = |count| {
            Examples::new(Tokens::new(vec![vec![example.clone()]; count], None, context), Targets::None, &[context], 0)
        };
        let preparation = Preparation::Text(TextPreparation {
            context,
            validation: Validation::Drawn(0),
            date: None,
            chat_template_kwargs: Default::default(),
            tokenization: Tokenization::default(),
        });
        Self { train: copies(1), test: copies(0), preparation, report: DataReport::default() }
    }
}
