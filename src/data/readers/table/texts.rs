//! A table with a column of text, for a pretrained encoder.

use super::columns::Scale;
use super::file::{Table, name_key};
use super::{Output, Spelling, Split, TableKind, TableOptions, TablePreparation, answers, read, split};
use crate::data::examples::{Source, Targets};
use crate::data::length::Length;
use crate::data::readers::files::{Contents, DataFiles, FileKind};
use crate::data::report::some_of;
use crate::data::split::select;
use crate::data::{DataReport, DataSource, Dataset, Examples, PredictionInputs, Preparation, pad_sequences_to};
use crate::error::require;
use crate::io::plain_text;
use crate::models::{Tokenizer, padded_len};
use crate::setting::{TARGET, TEXT};
use crate::{Device, Interrupt, Result, Tensor};

/// How texts become a model's tokens.
pub struct TextEncoder {
    pub tokenizer: Tokenizer,
    /// Longer texts are truncated.
    pub max_length: usize,
    /// The number of tokens in the model's embedding.
    pub vocab_size: usize,
}

struct Texts {
    rows: Vec<Vec<i32>>,
    max_length: usize,
}

impl Texts {
    fn of<'a>(texts: impl Iterator<Item = &'a str>, encoder: &TextEncoder, report: &mut DataReport) -> Result<Self> {
        let max_length = encoder.max_length;
        let mut rows = Vec::new();
        for text in texts {
            Interrupt::check()?;
            let (tokens, is_truncated) = encoder.tokenizer.encode_truncated(text, max_length)?;
            encoder.tokenizer.check_embedding(encoder.vocab_size, &tokens)?;
            report.truncated += usize::from(is_truncated);
            rows.push(tokens);
        }
        if report.truncated > 0 {
            report
                .notes
                .push(format!("texts that are truncated at the model's {max_length} tokens: {}", report.truncated));
        }
        Ok(Self { rows, max_length })
    }
}

impl Source for Texts {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn upload(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        let length = indices.iter().map(|&index| self.length(index).padded).max().unwrap_or(1);
        let (tokens, _) = pad_sequences_to(&select(&self.rows, indices), length, -1, device)?;
        Ok((tokens, None))
    }

    fn length(&self, index: usize) -> Length {
        let unpadded = self.rows[index].len();
        Length { unpadded, padded: padded_len(unpadded.max(1)).min(self.max_length) }
    }

    /// Each batch gives a gradient for every weight, and only attention works on the padding.
    fn batch_cost(&self) -> usize {
        2048
    }
}

/// The column that is named, or else the only one besides the target.
fn text_column(table: &Table, options: &TableOptions) -> Result<usize> {
    if let Some(name) = &options.text {
        return table.column(name);
    }
    let target = options.target.as_ref().and_then(|name| table.column(name).ok());
    let is_candidate = |&column: &usize| Some(column) != target && !table.header[column].is_empty();
    let candidates: Vec<usize> = (0..table.header.len()).filter(is_candidate).collect();
    match candidates[..] {
        [only] => Ok(only),
        _ => Err(table.error(format_args!(
            "give {TEXT}, the column that the model is to read: one of {}",
            some_of(&table.header)
        ))),
    }
}

/// A text for each row of some tables, and for each line of any other files. A table's are in the `column` that is given, or
/// else in `text`, or else in its only one.
pub fn read_texts(files: &DataFiles, column: Option<&str>) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for path in files.paths() {
        let is_a_table = column.is_some() || FileKind::by_name(path) == Some(FileKind::Csv);
        match Contents::open(path)? {
            Contents::Text(chunks) if !is_a_table => texts.extend(chunks.whole()?.lines().map(Into::into)),
            contents => {
                let has_prose = true;
                let table = Table::read(path, contents, &[column.unwrap_or("text")], has_prose)?;
                let name = column.or(table.column("text").ok().map(|_| "text")).map(Into::into);
                let column = text_column(&table, &TableOptions { text: name, ..TableOptions::default() })?;
                texts.extend(table.texts(column).map(plain_text));
            }
        }
    }
    Ok(texts)
}

pub fn load(
    source: DataSource,
    options: &TableOptions,
    resumed: Option<&TablePreparation>,
    encoder: &TextEncoder,
) -> Result<Dataset> {
    let mut options = options.or_saved(resumed.map(|saved| saved.options.clone()).unwrap_or_default());
    let mut report = DataReport::default();
    let wanted = Vec::from_iter(options.target.iter().chain(&options.text).map(String::as_str));
    let mut parser = read(source, &wanted, options.spelling, TableKind::Prose, &mut report)?;
    let column = text_column(&parser.table, &options)?;
    let rows_read = parser.table.rows.len();
    parser.table.rows.retain(|row| !row.cell(column).is_empty());
    let name = parser.table.header[column].clone();
    report.skip(rows_read - parser.table.rows.len(), format!("rows with no {name:?}"));
    let Split { target, output, rows, targets, .. } = split(&mut parser, &mut options, &mut report)?;
    require!(in source.name(), target != column, "{name:?} cannot be both {TEXT} and {TARGET}");
    let others = parser.table.header.iter().enumerate().filter(|(index, _)| ![target, column].contains(index));
    report.list("columns that are not used", others.map(|(_, name)| name));

    let all = Texts::of(parser.table.texts(column), encoder, &mut report)?;
    let mut checksum = flate2::Crc::new();
    for &row in &rows.train {
        checksum.update(bytemuck::cast_slice(&all.rows[row]));
    }
    checksum.update(&targets.train.bytes()?);
    let examples = |part: &[usize], targets| {
        Examples::new(Texts { rows: select(&all.rows, part), ..all }, targets, &[all.max_length], checksum.sum())
    };
    let style = Some((parser.table.separator.into(), parser.spelling));
    let preparation =
        TablePreparation { options: TableOptions { text: Some(name), ..options }, columns: Vec::new(), output, style };
    Ok(Dataset {
        train: examples(&rows.train, targets.train),
        test: examples(&rows.validation, targets.validation),
        preparation: Preparation::Table(preparation),
        report,
    })
}

impl TablePreparation {
    /// The preparation for a trained text model that predicts these `classes`, or with none an unscaled regression
    /// target.
    pub(crate) fn of_texts(trained_with: Option<&Self>, classes: &[String]) -> Self {
        let output =
            if classes.is_empty() { Output::Value(Scale::IDENTITY) } else { Output::Classes(classes.to_vec()) };
        Self {
            options: trained_with.map(|preparation| preparation.options.clone()).unwrap_or_default(),
            columns: Vec::new(),
            output,
            style: None,
        }
    }
}

/// Whether `line` is a header with the column that was trained on, and not a text that has that word between commas.
fn is_header(line: &str, options: &TableOptions) -> bool {
    let cells = Vec::from_iter(line.split(['\t', ',', ';', '|']).map(|cell| cell.trim().trim_matches('"')));
    let has_column = |column: &Option<String>| {
        column.as_ref().is_some_and(|x| cells.iter().any(|cell| name_key(cell) == name_key(x)))
    };
    let has_only_words = cells.iter().all(|cell| !cell.contains(' ') || options.text.as_deref() == Some(cell));
    has_column(&options.text) && (has_only_words || line.contains('\t') || has_column(&options.target))
}

/// The texts to predict: a table's column, or a file's lines if neither its extension, its first line nor a given
/// `text` column shows that it is a table.
pub fn prediction_inputs(
    source: DataSource,
    preparation: &TablePreparation,
    text: Option<&str>,
    spelling: Spelling,
    encoder: &TextEncoder,
) -> Result<PredictionInputs> {
    let mut report = DataReport::default();
    let path = source.name();
    let is_a_file = matches!(source, DataSource::Path(_)) && path.exists() && !path.is_dir();
    let kind = FileKind::by_name(path);
    let may_be_lines = kind == Some(FileKind::Document) || (preparation.options.text.is_none() && kind.is_none());
    let contents = match (is_a_file && text.is_none() && may_be_lines).then(|| Contents::open(path)).transpose()? {
        Some(Contents::Text(chunks)) => Some(chunks.whole()?),
        _ => None,
    };
    let has_header = |all: &str| all.lines().next().is_some_and(|line| is_header(line, &preparation.options));
    let (texts, answers) = if let Some(all) = contents.filter(|all| !has_header(all)) {
        (Texts::of(all.lines(), encoder, &mut report)?, vec![None; all.lines().count()])
    } else {
        let options = TableOptions {
            text: text.map(Into::into).or(preparation.options.text.clone()),
            ..preparation.options.clone()
        };
        let parser = read(
            source,
            options.text.as_deref().as_slice(),
            spelling.or(options.spelling),
            TableKind::Prose,
            &mut report,
        )?;
        require!(in path, !parser.table.rows.is_empty(), "there are no rows under the header");
        let column = text_column(&parser.table, &options)?;
        if text.is_none() && (may_be_lines || preparation.options.text.is_none()) {
            report.notes.push(format!("the texts are those under the header {:?}", parser.table.header[column]));
        }
        (Texts::of(parser.table.texts(column), encoder, &mut report)?, answers(&parser, preparation)?)
    };
    Ok(PredictionInputs::numbered(
        path,
        answers,
        Examples::new(texts, Targets::None, &[encoder.max_length], 0),
        report.into_notes(),
    ))
}
