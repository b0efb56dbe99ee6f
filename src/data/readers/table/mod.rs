//! A table with a column to predict from the others.

mod choice;
mod columns;
mod date;
pub(super) mod file;
mod number;
mod parser;
mod summaries;
mod target;
pub(super) mod texts;
mod values;

use serde::{Deserialize, Serialize};

pub use columns::Scale;
use columns::{EncodedCell, Encoding, indices_in};
pub use date::DateOrder;
use file::{Table, name_key};
pub use number::Decimal;
use parser::TableParser;
use target::Target;
pub use target::TargetKind;
pub use values::Spelling;
use values::is_missing;

use crate::data::examples::{Source, Targets, zeros};
use crate::data::report::some_of;
use crate::data::split::{TrainValidation, select, stratified_split};
use crate::data::{Answer, DataReport, DataSource, Dataset, Examples, PredictionInputs, Preparation};
use crate::error::require;
use crate::setting::TARGET;
use crate::{Device, Error, Result, Tensor};

/// The settings of [`Dataset::table`].
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct TableOptions {
    /// The column to predict.
    pub target: Option<String>,
    /// The column of text that a pretrained model reads, in place of all others.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    /// Whether to classify or to regress. By default words and up to 20 whole numbers are classes.
    pub task: Option<TargetKind>,
    /// Columns to leave out.
    pub ignore: Vec<String>,
    /// Columns to treat as categorical, even if they hold numbers.
    pub categorical: Vec<String>,
    /// Columns to use as numeric features, even if they look like row numbers or ids.
    #[serde(default)]
    pub numeric: Vec<String>,
    /// How numbers and dates are written, where the table does not show it.
    pub spelling: Spelling,
}

impl TableOptions {
    /// These options, falling back on those of a resumed run where none is given.
    fn or_saved(&self, saved: Self) -> Self {
        let list = |given: &Vec<String>, saved| if given.is_empty() { saved } else { given.clone() };
        Self {
            target: self.target.clone().or(saved.target),
            text: self.text.clone().or(saved.text),
            task: self.task.or(saved.task),
            ignore: list(&self.ignore, saved.ignore),
            categorical: list(&self.categorical, saved.categorical),
            numeric: list(&self.numeric, saved.numeric),
            spelling: self.spelling.or(saved.spelling),
        }
    }
}

/// How a table's columns become a network's inputs and targets.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
pub struct TablePreparation {
    options: TableOptions,
    /// In the order of the network's inputs.
    columns: Vec<(String, Encoding)>,
    output: Output,
    /// The training table's separator, and the spelling that it showed. A run of checkpoint format 1 has none.
    style: Option<(char, Spelling)>,
}

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Output {
    Classes(Vec<String>),
    Value(Scale),
}

impl TablePreparation {
    /// The classes' names, in order. A regression target has none.
    pub fn classes(&self) -> &[String] {
        if let Output::Classes(names) = &self.output { names } else { &[] }
    }

    /// How the target was standardised, if it is a regression target.
    pub(crate) fn target_scale(&self) -> Option<Scale> {
        if let Output::Value(scale) = self.output { Some(scale) } else { None }
    }
}

/// Encoded rows, stored sparsely. They are expanded to one-hot features a batch at a time.
struct Rows {
    /// Each column's number of features, and its cells. Fingerprints hash the JSON of each pair.
    columns: Vec<(usize, Vec<EncodedCell>)>,
}

impl Rows {
    fn encode(parser: &TableParser, columns: &[(String, Encoding)], notes: &mut Vec<String>) -> Result<Self> {
        let encode = |(name, encoding): &(String, Encoding)| {
            Ok((encoding.width(), encoding.encode(parser, parser.table.column(name)?, notes)?))
        };
        Ok(Self { columns: columns.iter().map(encode).collect::<Result<_>>()? })
    }

    fn subset(&self, rows: &[usize]) -> Self {
        Self { columns: self.columns.iter().map(|(width, cells)| (*width, select(cells, rows))).collect() }
    }

    fn width(&self) -> usize {
        self.columns.iter().map(|(width, _)| width).sum()
    }
}

impl Source for Rows {
    fn len(&self) -> usize {
        self.columns.first().map_or(0, |(_, cells)| cells.len())
    }

    fn upload(&self, indices: &[usize], _: Option<u64>, device: &Device) -> Result<(Tensor, Option<Tensor>)> {
        let mut values = zeros(indices.len(), self.width())?;
        let mut start = 0;
        for &row in indices {
            for (width, cells) in &self.columns {
                if let Some((index, value)) = cells[row] {
                    values[start + usize::from(index)] = value;
                }
                start += width;
            }
        }
        Ok((Tensor::from_slice(&values, [indices.len(), self.width()], device)?, None))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum TableKind {
    /// Numeric and categorical features.
    Features,
    /// Features for a run in checkpoint format 1, which did not remove rows of totals.
    Format1,
    /// A column of free text.
    Prose,
}

/// Reads a table, without its title rows and its rows of totals.
fn read(
    source: DataSource,
    wanted: &[&str],
    spelling: Spelling,
    kind: TableKind,
    report: &mut DataReport,
) -> Result<TableParser> {
    let has_prose = kind == TableKind::Prose;
    let is_format1 = kind == TableKind::Format1;
    let mut table = Table::open(source, wanted, has_prose)?;
    let decimal = table.is_typed.then_some(Decimal::Point);
    report.notes.append(&mut table.notes);
    let spelling = spelling.or(Spelling { decimal, dates: None });
    if table.title_rows > 0 {
        report.notes.push(format!("rows above the header: {}", table.title_rows));
    }
    let lines = if is_format1 { Vec::new() } else { summaries::remove(&mut table, has_prose) };
    report.skip(lines.len(), format!("rows of totals, at lines {lines:?}"));
    Ok(TableParser::new(table, spelling, is_format1))
}

/// A table's rows and targets, split into a training set and a validation set.
struct Split {
    /// The column to predict.
    target: usize,
    output: Output,
    rows: TrainValidation<Vec<usize>>,
    targets: TrainValidation<Targets>,
    is_sorted_by_target: bool,
}

/// Splits off a validation set. It also removes the rows with no target, and sets the target's name in `options` to the
/// table's spelling of it.
fn split(parser: &mut TableParser, options: &mut TableOptions, report: &mut DataReport) -> Result<Split> {
    let path = &parser.table.path.clone();
    let Some(given_name) = &options.target else {
        let columns = some_of(&parser.table.header);
        return Err(parser.table.error(format_args!("give {TARGET}, the column to predict: one of {columns}")));
    };
    let target = parser.table.column(given_name)?;
    let name = parser.table.header[target].clone();
    let is_categorical = options.categorical.iter().any(|other| name_key(other) == name_key(given_name));
    let split = match Target::read(parser, target, options.task, is_categorical, report)? {
        Target::Classes(names) => {
            report.list(&format!("{name:?} has {} classes", names.len()), &names);
            let found = indices_in(&names, parser.table.cells(target), |cell| parser.word(cell));
            let classes: Vec<i32> = found.into_iter().flatten().map(|class| class as i32).collect();
            let rows = stratified_split(&classes, path)?;
            let targets = rows.map(|rows| Targets::Classes(select(&classes, rows)));
            let runs = classes.chunk_by(|a, b| a == b).count();
            let is_sorted_by_target = runs == names.len();
            Split { target, output: Output::Classes(names), rows, targets, is_sorted_by_target }
        }
        Target::Values(values) => {
            report.notes.push(format!("{name:?} is a quantity, so this is regression"));
            let known: Vec<usize> = (0..values.len()).filter(|&row| values[row].is_some()).collect();
            let rows = stratified_split(&vec![0; known.len()], path)?.map(|indices| select(&known, indices));
            let scale = Scale::of(&values, &rows.train);
            let standardised = |row: &usize| values[*row].map(|value| scale.standardise(value));
            let targets = rows.map(|rows| Targets::Values(rows.iter().filter_map(standardised).collect()));
            let is_sorted_by_target = values.is_sorted() || values.iter().rev().is_sorted();
            Split { target, output: Output::Value(scale), rows, targets, is_sorted_by_target }
        }
    };
    options.target = Some(name);
    Ok(split)
}

pub fn load(source: DataSource, options: &TableOptions, resumed: Option<TablePreparation>) -> Result<Dataset> {
    let mut report = DataReport::default();
    let is_format1 = resumed.as_ref().is_some_and(|saved| saved.style.is_none());
    let mut options = options.or_saved(resumed.as_ref().map(|saved| saved.options.clone()).unwrap_or_default());
    let kind = if is_format1 { TableKind::Format1 } else { TableKind::Features };
    let mut parser = read(source, options.target.as_deref().as_slice(), options.spelling, kind, &mut report)?;
    let split = split(&mut parser, &mut options, &mut report)?;
    let columns = match resumed {
        Some(saved) if saved.options == options => saved.columns,
        _ => choice::feature_columns(&parser, &split, &options, &mut report)?,
    };
    let rows = Rows::encode(&parser, &columns, &mut report.notes)?;
    let TrainValidation { train, validation } = split.rows.map(|indices| rows.subset(indices));
    let Split { output, targets, .. } = split;

    let mut checksum = flate2::Crc::new();
    for column in &train.columns {
        checksum.update(&serde_json::to_vec(column).map_err(Error::job)?);
    }
    checksum.update(&targets.train.bytes()?);
    let examples = |part, targets| Examples::new(part, targets, &[rows.width()], checksum.sum());
    let style = (!is_format1).then_some((parser.table.separator.into(), parser.spelling));
    let preparation = Preparation::Table(TablePreparation { options, columns, output, style });
    Ok(Dataset {
        train: examples(train, targets.train),
        test: examples(validation, targets.validation),
        preparation,
        report,
    })
}

/// The rows of a table with the training table's columns, in any order. The target may be among them.
pub fn prediction_inputs(
    source: DataSource,
    preparation: &TablePreparation,
    spelling: Spelling,
) -> Result<PredictionInputs> {
    let wanted = preparation.columns.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>();
    let mut report = DataReport::default();
    let kind = if preparation.style.is_none() { TableKind::Format1 } else { TableKind::Features };
    let mut parser = read(source, &wanted, spelling, kind, &mut report)?;
    // Ambiguous formats follow the training table's, unless a different separator suggests a different origin.
    let (separator, training_spelling) = preparation.style.unwrap_or_default();
    let inherited =
        if separator == char::from(parser.table.separator) { training_spelling } else { Spelling::default() };
    parser.spelling = parser.spelling.or(preparation.options.spelling).or(inherited);
    parser.points_are_usual &= training_spelling.decimal != Some(Decimal::Comma);

    let rows = Rows::encode(&parser, &preparation.columns, &mut report.notes)?;
    let table = &parser.table;
    require!(in source.name(), !table.rows.is_empty(), "there are no rows under the header");
    let answers = answers(&parser, preparation)?;
    let shape = [rows.width()];
    Ok(PredictionInputs::numbered(
        source.name(),
        answers,
        Examples::new(rows, Targets::None, &shape, 0),
        report.into_notes(),
    ))
}

/// The ground truth of each row, if the table has the target column.
fn answers(parser: &TableParser, preparation: &TablePreparation) -> Result<Vec<Option<Answer>>> {
    let table = &parser.table;
    Ok(match (preparation.options.target.as_ref().and_then(|name| table.column(name).ok()), &preparation.output) {
        (None, _) => vec![None; table.rows.len()],
        (Some(target), Output::Value(_)) => {
            target::values(parser, target)?.into_iter().map(|value| value.map(Answer::Value)).collect()
        }
        (Some(target), Output::Classes(names)) => {
            let answer = |(cell, index): (&str, Option<usize>)| match index {
                Some(index) => Some(Answer::Class(names[index].clone())),
                None => (!is_missing(cell)).then(|| Answer::Class(cell.to_owned())),
            };
            let classes = indices_in(names, table.cells(target), |cell| parser.word(cell));
            table.cells(target).zip(classes).map(answer).collect()
        }
    })
}
