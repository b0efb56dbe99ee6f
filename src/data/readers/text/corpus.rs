//! A language model's data once it has been read: in memory, or on disk if it is large.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::columns::Columns;
use super::label::Label;
use super::method::FinetuneMethod;
use super::record::{Form, Record};
use super::rows::{Place, Row, RowKind, RowReader};
use super::spool::{Spool, SpoolWriter};
use crate::data::DataSource;
use crate::data::readers::records::Located;
use crate::error::require;
use crate::models::{Packer, Tokenization, Tokenizer};
use crate::{Interrupt, Result};

/// Tokenising more than this before the first step would take minutes.
const MAX_BYTES_IN_MEMORY: usize = 64 << 20;
/// What an example takes beyond its text.
const ROW_BYTES: usize = 256;
/// How many of a large set's records stand for them all.
const SAMPLE_LEN: usize = 512;
const USUAL_CONTEXT: usize = 1024;
const BYTES_PER_TOKEN: usize = 4;

/// How a [`Corpus`] is read.
#[derive(Clone, Debug, Default)]
pub struct CorpusOptions {
    /// Which columns hold which fields, if they are named otherwise.
    pub columns: Columns,
    /// What the examples are for.
    pub method: FinetuneMethod,
    /// The context length, if it is not the default. A large set's documents are cut into parts of about so many tokens.
    pub context: Option<usize>,
    /// This release's rules, or those that an earlier run has recorded.
    pub tokenization: Tokenization,
}

/// A text or some examples, which have been read and are yet to be tokenized. A clone shares them.
#[derive(Clone, Debug)]
pub struct Corpus {
    pub(super) path: PathBuf,
    pub(super) contents: Arc<Contents>,
    pub(super) options: CorpusOptions,
    pub(super) notes: Vec<String>,
    pub(super) keeps_tail: bool,
    /// The number of tokens in the model's embedding.
    pub(super) vocab_size: usize,
    /// What shares the prefixes of an example's sequences, if anything does.
    pub(super) packer: Option<Packer>,
}

#[derive(Debug)]
pub(super) enum Contents {
    Text(String),
    Records(Vec<(Place, Record)>),
    Large { spool: Arc<Spool>, sample: Vec<(Place, Record)> },
}

impl CorpusOptions {
    pub(super) fn reader(&self) -> RowReader {
        RowReader {
            columns: self.columns.clone(),
            keeps_number_spelling: self.tokenization.keeps_number_spelling,
            reads_questions: self.method == FinetuneMethod::Grpo,
        }
    }
}

impl Corpus {
    /// Reads a file, a folder or a data set on the hub, for supervised fine-tuning.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::open(DataSource::Path(path.as_ref()))
    }

    /// [`read`](Self::read), from any source.
    pub fn open(source: DataSource) -> Result<Self> {
        Self::open_with(source, CorpusOptions::default())
    }

    /// [`open`](Self::open), with more choices.
    pub fn open_with(source: DataSource, options: CorpusOptions) -> Result<Self> {
        let data = source.locate()?;
        let reader = options.reader();
        let mut collector = Collector { options: &options, reader: &reader, rows: Vec::new(), bytes: 0, spool: None };
        reader.read(&data, |row| collector.add(row))?;
        require!(in source.name(), collector.bytes > 0, "it is empty: it holds no text and no examples");
        let (is_one_file, notes) = match &data {
            Located::Files(files) => (files.lone_file().is_some(), files.notes().to_vec()),
            Located::Records(_) => (false, Vec::new()),
        };
        let contents = Arc::new(collector.finish(is_one_file)?);
        let path = source.name().to_owned();
        Ok(Self { path, contents, options, notes, keeps_tail: false, vocab_size: usize::MAX, packer: None })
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
        Self { packer: packer.filter(Packer::shares_prefixes), ..self }
    }

    /// Makes it for DPO if it has preference pairs, and for KTO if every answer is labelled true or false, and some false.
    #[must_use]
    pub fn with_implied_method(mut self) -> Self {
        let records = || self.records().iter().map(|(_, record)| record);
        let has_verdicts = records().all(|record| matches!(record.label, Some(Label::Good | Label::Bad)));
        if records().any(|record| record.rejected.is_some()) {
            self.options.method = FinetuneMethod::Dpo;
        } else if has_verdicts && records().any(|record| record.label == Some(Label::Bad)) {
            self.options.method = FinetuneMethod::Kto;
        }
        self
    }

    /// [`with_implied_method`](Self::with_implied_method), unless that would score bad answers as if they were good.
    pub(crate) fn with_pairs(self) -> Self {
        let has_only_pairs = self.records().iter().all(|(_, record)| record.rejected.is_some());
        if has_only_pairs { self.with_implied_method() } else { self }
    }

    /// What its examples are for.
    pub fn method(&self) -> FinetuneMethod {
        self.options.method
    }

    /// The default context length, in tokens: 128 for plain text, and 1,024 for examples.
    pub fn default_context(&self) -> usize {
        if self.is_plain_text() { 128 } else { USUAL_CONTEXT }
    }

    /// Whether it is one text, whose pieces all have one length.
    pub fn is_plain_text(&self) -> bool {
        matches!(*self.contents, Contents::Text(_))
    }

    /// All of them, or a sample of a large set.
    pub(super) fn records(&self) -> &[(Place, Record)] {
        match &*self.contents {
            Contents::Text(_) => &[],
            Contents::Records(records) | Contents::Large { sample: records, .. } => records,
        }
    }

    fn forms(&self) -> impl Iterator<Item = &Form> {
        self.records().iter().map(|(_, record)| &record.form)
    }

    /// The prompts that it has for GRPO: all of them, or a sample of a large set.
    pub(crate) fn questions(&self) -> impl Iterator<Item = &crate::data::Question> {
        self.forms().filter_map(|form| if let Form::Question(question) = form { Some(&**question) } else { None })
    }

    /// Whether any example is rendered by the tokenizer's chat template.
    pub fn has_chats(&self, tokenizer: &Tokenizer) -> bool {
        self.forms().any(|form| form.is_a_chat(tokenizer))
    }

    /// The tokens that its examples end with: the chat template's end of turn, the EOS token, or both.
    pub fn end_tokens(&self, tokenizer: &Tokenizer) -> Vec<i32> {
        let end_of_turn = if self.has_chats(tokenizer) { tokenizer.end_of_turn().ok().flatten() } else { None };
        let eos = tokenizer.special_token("eos_token").filter(|_| self.forms().any(|form| !form.is_a_chat(tokenizer)));
        end_of_turn.into_iter().chain(eos).collect()
    }

    /// The tokenizer, [fitted](Tokenizer::fitted_to) to the chats here, if there are any. It is what makes
    /// their tokens, and what the model that is trained on them needs.
    pub fn fitted(&self, tokenizer: &Tokenizer) -> Option<Tokenizer> {
        tokenizer.fitted_to(&Vec::from_iter(self.forms().filter_map(Form::chat)))
    }
}

/// Keeps rows in memory until they are too many, and from then on in a spool.
struct Collector<'a> {
    options: &'a CorpusOptions,
    reader: &'a RowReader,
    rows: Vec<Row>,
    bytes: usize,
    spool: Option<SpoolWriter>,
}

impl Collector<'_> {
    fn add(&mut self, row: Row) -> Result<()> {
        Interrupt::check()?;
        self.bytes += row.text.len() + ROW_BYTES;
        match self.rows.last_mut().filter(|last| last.kind == RowKind::PartOfDocument) {
            Some(start) => {
                start.text += &row.text;
                start.kind = row.kind;
            }
            None => self.rows.push(row),
        }
        if self.bytes <= MAX_BYTES_IN_MEMORY || !self.options.tokenization.reads_large_data_lazily {
            return Ok(());
        }
        let spool = match &mut self.spool {
            Some(spool) => spool,
            none => none.insert(SpoolWriter::new()?),
        };
        let part_bytes = self.options.context.unwrap_or(USUAL_CONTEXT).clamp(1, 1 << 24) * BYTES_PER_TOKEN;
        for row in self.rows.drain(..) {
            match self.reader.record(&row)?.form {
                Form::Document { text, is_finished } => {
                    spool.add_document(&row.place, &text, is_finished, part_bytes)?
                }
                _ => spool.add(&row.place, row.kind, &row.text)?,
            }
        }
        Ok(())
    }

    fn finish(mut self, is_one_file: bool) -> Result<Contents> {
        let placed = |row: Row| Ok((row.place.clone(), self.reader.record(&row)?));
        if let Some(spool) = self.spool {
            let spool = Arc::new(spool.finish()?);
            let rows = (0..spool.len()).step_by(spool.len().div_ceil(SAMPLE_LEN));
            let sample = rows.map(|index| placed(spool.row(index)?)).collect::<Result<_>>()?;
            return Ok(Contents::Large { spool, sample });
        }
        let is_plain_text = |row: &mut Row| is_one_file && row.kind != RowKind::Json && !self.reader.reads_questions;
        if let Some(Row { place, text, .. }) = self.rows.pop_if(is_plain_text) {
            require!(in &place.path, !text.trim().is_empty(), "the file is empty: it holds no text");
            return Ok(Contents::Text(text));
        }
        self.rows.into_iter().map(placed).collect::<Result<_>>().map(Contents::Records)
    }
}
