//! A table with a column of text, for a pretrained encoder.

use super::columns::Scale;
use super::file::name_key;
use super::reading::Reading;
use super::{Kind, Output, Spelling, Split, TableOptions, TablePreparation, answers, read, split};
use crate::data::examples::{Length, Source, Targets};
use crate::data::names::{extension, some_of};
use crate::data::split::chosen;
use crate::data::{DataReport, DataSource, Dataset, Examples, PredictionInputs, Preparation, pad_sequences_to};
use crate::error::require;
use crate::models::{Tokenizer, padded_len};
use crate::setting::{TARGET, TEXT};
use crate::{Device, Interrupt, Result, Tensor, io};

/// How texts become a model's tokens.
pub struct TextEncoder {
    pub tokenizer: Tokenizer,
    /// Longer texts are truncated.
    pub max_length: usize,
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
            let (tokens, is_truncated) = encoder.tokenizer.encode_within(text, max_length)?;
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
        let time = indices.iter().map(|&index| self.length(index).padded).max().unwrap_or(1);
        Ok((pad_sequences_to(&chosen(&self.rows, indices), time, -1, device)?.0, None))
    }

    fn length(&self, index: usize) -> Length {
        let own = self.rows[index].len();
        Length { own, padded: padded_len(own.max(1)).min(self.max_length) }
    }

    /// Each batch gives a gradient for every weight, and only attention works on the padding.
    fn batch_cost(&self) -> usize {
        2048
    }
}

/// The column that is named, or else the only one but for the target.
fn text_column(reading: &Reading, options: &TableOptions) -> Result<usize> {
    let table = &reading.table;
    if let Some(name) = &options.text {
        return table.column(name);
    }
    let target = options.target.as_ref().and_then(|name| table.column(name).ok());
    match (0..table.header.len())
        .filter(|&column| Some(column) != target && !table.header[column].is_empty())
        .collect::<Vec<_>>()[..]
    {
        [only] => Ok(only),
        _ => Err(table.error(format_args!(
            "give {TEXT}, the column that the model is to read: one of {}",
            some_of(&table.header)
        ))),
    }
}

pub fn load(
    source: DataSource,
    options: &TableOptions,
    resumed: Option<&TablePreparation>,
    encoder: &TextEncoder,
) -> Result<Dataset> {
    let mut options = options.over(resumed.map(|saved| saved.options.clone()).unwrap_or_default());
    let mut report = DataReport::default();
    let wanted = Vec::from_iter(options.target.iter().chain(&options.text).map(String::as_str));
    let mut reading = read(source, &wanted, options.spelling, Kind::Prose, &mut report)?;
    let column = text_column(&reading, &options)?;
    let rows = reading.table.rows.len();
    reading.table.rows.retain(|row| !row.cell(column).is_empty());
    let name = reading.table.header[column].clone();
    report.skip(rows - reading.table.rows.len(), format!("rows with no {name:?}"));
    let Split { target, output, parts, targets: [train_targets, test_targets], .. } =
        split(&mut reading, &mut options, &mut report)?;
    require!(in source.name(), target != column, "{name:?} cannot be both {TEXT} and {TARGET}");
    let others = reading.table.header.iter().enumerate().filter(|(place, _)| ![target, column].contains(place));
    report.list("columns that are not used", others.map(|(_, name)| name));

    let all = Texts::of(reading.table.texts(column), encoder, &mut report)?;
    let mut checksum = flate2::Crc::new();
    parts[0].iter().for_each(|&row| checksum.update(bytemuck::cast_slice(&all.rows[row])));
    checksum.update(&train_targets.bytes()?);
    let of = |part: &[usize], targets| {
        Examples::new(Texts { rows: chosen(&all.rows, part), ..all }, targets, &[all.max_length], checksum.sum())
    };
    let style = Some((reading.table.separator.into(), reading.spelling));
    let own =
        TablePreparation { options: TableOptions { text: Some(name), ..options }, columns: Vec::new(), output, style };
    Ok(Dataset {
        train: of(&parts[0], train_targets),
        test: of(&parts[1], test_targets),
        preparation: Preparation::Table(own),
        report,
    })
}

impl TablePreparation {
    /// That of a finished model of texts, which gives these `classes`, or with none a quantity in its own units.
    pub(crate) fn of_texts(trained_with: Option<&Self>, classes: &[String]) -> Self {
        let output = if classes.is_empty() { Output::Value(Scale::PLAIN) } else { Output::Classes(classes.to_vec()) };
        Self {
            options: trained_with.map(|own| own.options.clone()).unwrap_or_default(),
            columns: Vec::new(),
            output,
            style: None,
        }
    }
}

/// Whether `line` is a header with the column that was trained on, and not a text that has that word between commas.
fn is_header(line: &str, options: &TableOptions) -> bool {
    let cells = Vec::from_iter(line.split(['\t', ',', ';', '|']).map(|cell| cell.trim().trim_matches('"')));
    let names = |column: &Option<String>| {
        column.as_ref().is_some_and(|x| cells.iter().any(|cell| name_key(cell) == name_key(x)))
    };
    let has_only_words = cells.iter().all(|cell| !cell.contains(' ') || options.text.as_deref() == Some(cell));
    names(&options.text) && (has_only_words || line.contains('\t') || names(&options.target))
}

/// The rows of a table, or the lines of a file that neither its name, its first line nor `text` shows to be one.
pub fn prediction_inputs(
    source: DataSource,
    own: &TablePreparation,
    text: Option<&str>,
    spelling: Spelling,
    encoder: &TextEncoder,
) -> Result<PredictionInputs> {
    let mut report = DataReport::default();
    let path = source.name();
    let ending = extension(path);
    require!(in path, !ending.starts_with("json"), "texts are not read from JSON; give a CSV file, or a text on each line");
    let is_a_file = matches!(source, DataSource::Path(_));
    let may_be_lines = ending == "txt"
        || (is_a_file && own.options.text.is_none() && !["csv", "tsv", "tab", "psv"].contains(&&*ending));
    let lines = (text.is_none() && may_be_lines).then(|| io::read_text(path)).transpose()?;
    let (texts, answers) = if let Some(all) =
        lines.filter(|all| !all.lines().take(1).any(|x| is_header(x, &own.options)))
    {
        (Texts::of(all.lines(), encoder, &mut report)?, vec![None; all.lines().count()])
    } else {
        let options = TableOptions { text: text.map(Into::into).or(own.options.text.clone()), ..own.options.clone() };
        let reading =
            read(source, options.text.as_deref().as_slice(), spelling.or(options.spelling), Kind::Prose, &mut report)?;
        require!(in path, !reading.table.rows.is_empty(), "there are no rows under the header");
        let column = text_column(&reading, &options)?;
        if text.is_none() && (may_be_lines || own.options.text.is_none()) {
            report.notes.push(format!("the texts are those under the header {:?}", reading.table.header[column]));
        }
        (Texts::of(reading.table.texts(column), encoder, &mut report)?, answers(&reading, own)?)
    };
    Ok(PredictionInputs::numbered(
        path,
        answers,
        Examples::new(texts, Targets::None, &[encoder.max_length], 0),
        report.into_notes(),
    ))
}
