//! A file of text or of examples, and the tokens that it becomes.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::record::Record;
use super::{TextPreparation, Validation, layout};
use crate::data::examples::{Length, Source, Targets};
use crate::data::{DataReport, DataSource, Dataset, Examples, Preparation, permutation};
use crate::error::require;
use crate::models::{Example, Tokenizer};
use crate::setting::CONTEXT;
use crate::{Device, Error, Interrupt, Result, Tensor, io};

/// More would make each evaluation slower, and hardly more exact.
const MAX_VALIDATION_EXAMPLES: usize = 256;

/// A text, or examples in JSON or CSV, that has been read and is yet to be tokenized.
#[derive(Debug)]
pub struct Corpus {
    path: PathBuf,
    contents: Contents,
    keeps_tail: bool,
}

#[derive(Debug)]
enum Contents {
    Text(String),
    /// Each with its place in the file.
    Records(Vec<(String, Record)>),
}

struct Tokens {
    examples: Vec<Example>,
    context: usize,
}

impl Corpus {
    /// Reads a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let text = io::read_text(path)?;
        match layout::objects(path, &text)? {
            Some(objects) => Self::of_objects(path, objects),
            None => Ok(Self { path: path.to_owned(), contents: Contents::Text(text), keeps_tail: false }),
        }
    }

    /// Reads a file, or takes examples from memory.
    pub fn open(source: DataSource) -> Result<Self> {
        match source {
            DataSource::Path(path) => Self::read(path),
            DataSource::Records(records) => {
                let places = (1..).map(|number| format!("example {number}"));
                Self::of_objects(source.name(), places.zip(records.objects()))
            }
        }
    }

    /// Each object comes with its place, for messages.
    fn of_objects(path: &Path, objects: impl IntoIterator<Item = (String, impl Borrow<Value>)>) -> Result<Self> {
        let mut records = Vec::new();
        for (place, object) in objects {
            match Record::read(object.borrow()) {
                Ok(record) => records.push((place, record)),
                Err(cause) => return Err(Error::file(path, format_args!("{place}: {cause}"))),
            }
        }
        Ok(Self { path: path.to_owned(), contents: Contents::Records(records), keeps_tail: false })
    }

    /// Makes the end of a text an example too, though it is shorter than the others.
    #[must_use]
    pub fn with_tail(self) -> Self {
        Self { keeps_tail: true, ..self }
    }

    /// The usual number of tokens in an example of this kind.
    pub fn default_context(&self) -> usize {
        if let Contents::Text(_) = self.contents { 128 } else { 1024 }
    }

    /// Whether any example is written by the tokenizer's chat template.
    pub fn has_chats(&self, tokenizer: &Tokenizer) -> bool {
        matches!(&self.contents, Contents::Records(records) if records.iter().any(|(_, record)| record.is_a_chat(tokenizer)))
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
        let mut checksum = flate2::Crc::new();
        let mut report = DataReport::default();
        let (groups, amount) = self.tokenize(tokenizer, context, &mut checksum, &mut report)?;
        let count = groups.len();
        let validation = validation.unwrap_or(Validation::Drawn((count / 10).clamp(1, MAX_VALIDATION_EXAMPLES)));
        let taken = if let Validation::Drawn(taken) | Validation::Last(taken) = validation { taken } else { 0 };
        require!(in &self.path, count > 0 || !self.keeps_tail, "it has nothing to score: only {amount}");
        require!(
            count > taken,
            "{} is too short: it has {amount}, and needs an example of up to {context} tokens ({CONTEXT}) to train on, and \
             {taken} to validate on",
            self.path.display()
        );
        let mut drawn = BTreeSet::new();
        let mut other_source = None;
        match &validation {
            // The seed is inverted to be far from those of the epochs' orders.
            Validation::Drawn(_) => drawn.extend(permutation(count, !seed).into_iter().take(taken)),
            Validation::Last(_) => drawn.extend(count - taken..count),
            Validation::File(path) => other_source = Some(DataSource::Path(path)),
            Validation::Records(records) => other_source = Some(DataSource::Records(records)),
        }
        let mut train = Vec::new();
        let mut test = Vec::new();
        for (place, group) in groups.into_iter().enumerate() {
            if drawn.contains(&place) { test.extend(group) } else { train.extend(group) }
        }
        if let Some(source) = other_source {
            let (groups, amount) = Self::open(source)?.tokenize(tokenizer, context, &mut checksum, &mut report)?;
            require!(in source.name(), !groups.is_empty(), "it is too short to validate on: it has {amount}");
            test.extend(groups.into_iter().flatten());
        }
        let of = |examples| Examples::new(Tokens { examples, context }, Targets::None, &[context], checksum.sum());
        let date = tokenizer.template_date().filter(|_| self.has_chats(tokenizer));
        let preparation = Preparation::Text(TextPreparation { context, validation, date });
        Ok(Dataset { train: of(train), test: of(test), preparation, report })
    }

    /// The examples, with those that come from one conversation together, and how much that is, in words.
    fn tokenize(
        &self,
        tokenizer: &Tokenizer,
        context: usize,
        checksum: &mut flate2::Crc,
        report: &mut DataReport,
    ) -> Result<(Vec<Vec<Example>>, String)> {
        // An example's last label is the token after its inputs.
        let longest = context.saturating_add(1);
        let records = match &self.contents {
            Contents::Records(records) => records,
            Contents::Text(text) => {
                let tokens = tokenizer.encode(text)?;
                checksum.update(bytemuck::cast_slice(&tokens));
                let rest = tokens.len().saturating_sub(1) % context;
                let tail = (self.keeps_tail && rest > 0).then(|| &tokens[tokens.len() - rest - 1..]);
                let left = usize::from(rest > 0 && tail.is_none());
                report.skip(left, format!("of only {rest} tokens, at the end of {}", self.path.display()));
                let pieces = tokens.windows(longest).step_by(context).chain(tail);
                let pieces = pieces.map(|piece| vec![Example::new(piece.to_vec(), 0)]);
                return Ok((pieces.collect(), format!("{} tokens", tokens.len())));
            }
        };
        let mut groups = Vec::new();
        let mut unanswered = Vec::new();
        let mut split = 0;
        for (place, record) in records {
            Interrupt::check()?;
            let mut group = record
                .examples(tokenizer, longest)
                .map_err(|error| Error::file(&self.path, format_args!("{place}: {error}")))?;
            split += usize::from(group.len() > 1);
            unanswered.extend(group.is_empty().then_some(place));
            group.retain_mut(|example| {
                let is_cut = example.tokens.len() > longest;
                example.tokens.truncate(longest);
                example.is_answer.truncate(longest);
                if example.labels() > 0 {
                    report.truncated += usize::from(is_cut)
                } else {
                    unanswered.push(place)
                }
                example.labels() > 0
            });
            let all = group.iter().flat_map(|example| example.tokens.iter().zip(&example.is_answer));
            all.for_each(|(&token, &counts)| checksum.update(&if counts { token } else { !token }.to_le_bytes()));
            groups.extend((!group.is_empty()).then_some(group));
        }
        if let Some(first) = unanswered.first() {
            report.skip(
                unanswered.len(),
                format!("with no answer to learn within {}, such as at {first}", CONTEXT.set_to(context)),
            );
        }
        report.notes.extend((split > 0).then(|| {
            format!("chats with an example for each answer, since the template rewrites earlier turns: {split}")
        }));
        report.list(
            "fields that are not used",
            records.iter().flat_map(|(_, record)| &record.unused).collect::<BTreeSet<_>>(),
        );
        let amount = format!("{} examples with an answer in their first {context} tokens", groups.len());
        Ok((groups, amount))
    }
}

impl Dataset {
    /// One example of `context` tokens, all scored, for a dry run.
    pub(crate) fn of_blank_tokens(context: usize) -> Self {
        let example = Example::new(vec![0; context + 1], 0);
        let of = |count| {
            Examples::new(Tokens { examples: vec![example.clone(); count], context }, Targets::None, &[context], 0)
        };
        let preparation = Preparation::Text(TextPreparation { context, validation: Validation::Drawn(0), date: None });
        Self { train: of(1), test: of(0), preparation, report: DataReport::default() }
    }
}

impl Source for Tokens {
    fn len(&self) -> usize {
        self.examples.len()
    }

    fn upload(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        let (inputs, labels) = Example::batch(indices.iter().map(|&at| &self.examples[at]), self.context, device)?;
        Ok((inputs, Some(labels)))
    }

    fn weight(&self, index: usize) -> usize {
        self.examples[index].labels()
    }

    fn length(&self, index: usize) -> Length {
        let example = &self.examples[index];
        Length { own: example.tokens.len() - 1, padded: example.padded_len(self.context) }
    }
}
