//! A table with a column to predict from the others.

mod choice;
mod columns;
mod date;
pub(super) mod file;
mod number;
mod reading;
mod summaries;
mod target;
pub(super) mod texts;
mod values;

use serde::{Deserialize, Serialize};

pub use columns::Scale;
use columns::{Encoding, Input, places};
pub use date::DateOrder;
use file::{Table, name_key};
pub use number::Decimal;
use reading::Reading;
use target::Target;
pub use target::TargetKind;
pub use values::Spelling;
use values::is_missing;

use crate::data::examples::{Source, Targets, zeros};
use crate::data::names::some_of;
use crate::data::split::{chosen, hold_out};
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
    /// What it is. By default words and up to 20 whole numbers are classes.
    pub task: Option<TargetKind>,
    /// Columns to leave out.
    pub ignore: Vec<String>,
    /// Columns whose numbers are names.
    pub categorical: Vec<String>,
    /// Columns whose numbers are measures, though they look like row numbers or ids.
    #[serde(default)]
    pub numeric: Vec<String>,
    /// How numbers and dates are written, where the table does not show it.
    pub spelling: Spelling,
}

impl TableOptions {
    /// These, with those of a resumed run where none is given.
    fn over(&self, saved: Self) -> Self {
        let list = |own: &Vec<String>, saved| if own.is_empty() { saved } else { own.clone() };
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
    /// The classes' names, in order. A quantity has none.
    pub fn classes(&self) -> &[String] {
        if let Output::Classes(names) = &self.output { names } else { &[] }
    }

    /// How the target was standardised, if it is a quantity.
    pub(crate) fn target_scale(&self) -> Option<Scale> {
        if let Output::Value(scale) = self.output { Some(scale) } else { None }
    }
}

/// Rows that are spread out to their full width only in a batch.
struct Rows {
    /// Each column's width and cells.
    columns: Vec<(usize, Vec<Input>)>,
}

impl Rows {
    fn encode(reading: &Reading, columns: &[(String, Encoding)], notes: &mut Vec<String>) -> Result<Self> {
        let encode = |(name, encoding): &(String, Encoding)| {
            Ok((encoding.width(), encoding.encode(reading, reading.table.column(name)?, notes)?))
        };
        Ok(Self { columns: columns.iter().map(encode).collect::<Result<_>>()? })
    }

    fn only(&self, rows: &[usize]) -> Self {
        Self { columns: self.columns.iter().map(|(width, cells)| (*width, chosen(cells, rows))).collect() }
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
                if let Some((place, value)) = cells[row] {
                    values[start + usize::from(place)] = value;
                }
                start += width;
            }
        }
        Ok((Tensor::from_slice(&values, [indices.len(), self.width()], device)?, None))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    /// That of a run in checkpoint format 1, which trained on any totals.
    Format1,
    Prose,
}

/// The table without its title and its totals.
fn read(
    source: DataSource,
    wanted: &[&str],
    spelling: Spelling,
    kind: Kind,
    report: &mut DataReport,
) -> Result<Reading> {
    let has_prose = kind == Kind::Prose;
    let is_format1 = kind == Kind::Format1;
    let mut table = Table::open(source, wanted, has_prose)?;
    // In memory, a number has been written by a program.
    let decimal = matches!(source, DataSource::Records(_)).then_some(Decimal::Point);
    let spelling = spelling.or(Spelling { decimal, dates: None });
    report.notes.extend((table.title_rows > 0).then(|| format!("rows above the header: {}", table.title_rows)));
    let lines = if is_format1 { Vec::new() } else { summaries::remove(&mut table, has_prose) };
    report.skip(lines.len(), format!("rows of totals, at lines {lines:?}"));
    Ok(Reading::new(table, spelling, is_format1))
}

/// A table's rows, as those to train on and those to hold out.
struct Split {
    /// The column to predict.
    target: usize,
    output: Output,
    parts: [Vec<usize>; 2],
    targets: [Targets; 2],
    /// Whether the rows are in the order of their targets.
    sorted: bool,
}

/// It takes the rows with no target out of the table, and gives `options` the target's name as the table spells it.
fn split(reading: &mut Reading, options: &mut TableOptions, report: &mut DataReport) -> Result<Split> {
    let path = &reading.table.path.clone();
    let Some(given_name) = &options.target else {
        return Err(reading
            .table
            .error(format_args!("give {TARGET}, the column to predict: one of {}", some_of(&reading.table.header))));
    };
    let target = reading.table.column(given_name)?;
    let name = reading.table.header[target].clone();
    let all_are_names = options.categorical.iter().any(|other| name_key(other) == name_key(given_name));
    let (output, parts, targets, sorted) = match Target::read(reading, target, options.task, all_are_names, report)? {
        Target::Classes(names) => {
            report.list(&format!("{name:?} has {} classes", names.len()), &names);
            let found = places(&names, reading.table.cells(target), |cell| reading.word(cell));
            let classes: Vec<i32> = found.into_iter().flatten().map(|class| class as i32).collect();
            let parts = hold_out(&classes, path)?;
            let runs = classes.chunk_by(|a, b| a == b).count();
            let targets = parts.each_ref().map(|rows| Targets::Classes(chosen(&classes, rows)));
            let sorted = runs == names.len();
            (Output::Classes(names), parts, targets, sorted)
        }
        Target::Values(values) => {
            report.notes.push(format!("{name:?} is a quantity"));
            let known: Vec<usize> = (0..values.len()).filter(|&row| values[row].is_some()).collect();
            let parts = hold_out(&vec![0; known.len()], path)?.map(|part| chosen(&known, &part));
            let scale = Scale::of(&values, &parts[0]);
            let standardised = |row: &usize| values[*row].map(|value| scale.standardise(value));
            let of = |rows: &Vec<usize>| Targets::Values(rows.iter().filter_map(standardised).collect());
            let targets = parts.each_ref().map(of);
            (Output::Value(scale), parts, targets, values.is_sorted() || values.iter().rev().is_sorted())
        }
    };
    options.target = Some(name);
    Ok(Split { target, output, parts, targets, sorted })
}

pub fn load(source: DataSource, options: &TableOptions, resumed: Option<TablePreparation>) -> Result<Dataset> {
    let mut report = DataReport::default();
    let is_format1 = resumed.as_ref().is_some_and(|saved| saved.style.is_none());
    let mut options = options.over(resumed.as_ref().map(|saved| saved.options.clone()).unwrap_or_default());
    let kind = if is_format1 { Kind::Format1 } else { Kind::Plain };
    let mut reading = read(source, options.target.as_deref().as_slice(), options.spelling, kind, &mut report)?;
    let Split { target, output, parts, targets, sorted } = split(&mut reading, &mut options, &mut report)?;
    let columns = match resumed {
        Some(saved) if saved.options == options => saved.columns,
        _ => choice::choose(&reading, target, (&parts[0], sorted), &options, &mut report)?,
    };
    let rows = Rows::encode(&reading, &columns, &mut report.notes)?;
    let [train, test] = parts.map(|part| rows.only(&part));
    let [train_targets, test_targets] = targets;

    let mut checksum = flate2::Crc::new();
    for column in &train.columns {
        checksum.update(&serde_json::to_vec(column).map_err(Error::job)?);
    }
    checksum.update(&train_targets.bytes()?);
    let examples = |part, targets| Examples::new(part, targets, &[rows.width()], checksum.sum());
    let style = (!is_format1).then_some((reading.table.separator.into(), reading.spelling));
    let preparation = Preparation::Table(TablePreparation { options, columns, output, style });
    Ok(Dataset { train: examples(train, train_targets), test: examples(test, test_targets), preparation, report })
}

/// The rows of a table with the training table's columns, in any order. The target may be among them.
pub fn prediction_inputs(source: DataSource, own: &TablePreparation, spelling: Spelling) -> Result<PredictionInputs> {
    let wanted = own.columns.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>();
    let mut report = DataReport::default();
    let kind = if own.style.is_none() { Kind::Format1 } else { Kind::Plain };
    let mut reading = read(source, &wanted, spelling, kind, &mut report)?;
    // What this table does not show is as in training, unless another separator says that it is from elsewhere.
    let (separator, shown) = own.style.unwrap_or_default();
    let alike = if separator == char::from(reading.table.separator) { shown } else { Spelling::default() };
    reading.spelling = reading.spelling.or(own.options.spelling).or(alike);
    reading.points_are_usual &= shown.decimal != Some(Decimal::Comma);

    let rows = Rows::encode(&reading, &own.columns, &mut report.notes)?;
    let table = &reading.table;
    require!(in source.name(), !table.rows.is_empty(), "there are no rows under the header");
    let answers = answers(&reading, own)?;
    let shape = [rows.width()];
    Ok(PredictionInputs::numbered(
        source.name(),
        answers,
        Examples::new(rows, Targets::None, &shape, 0),
        report.into_notes(),
    ))
}

/// The right ones, if the table has the target.
fn answers(reading: &Reading, own: &TablePreparation) -> Result<Vec<Option<Answer>>> {
    let table = &reading.table;
    Ok(match (own.options.target.as_ref().and_then(|name| table.column(name).ok()), &own.output) {
        (None, _) => vec![None; table.rows.len()],
        (Some(target), Output::Value(_)) => {
            target::values(reading, target)?.into_iter().map(|value| value.map(Answer::Value)).collect()
        }
        (Some(target), Output::Classes(names)) => {
            let answer = |(cell, place): (&str, Option<usize>)| match place {
                Some(place) => Some(Answer::Class(names[place].clone())),
                None => (!is_missing(cell)).then(|| Answer::Class(cell.to_owned())),
            };
            table.cells(target).zip(places(names, table.cells(target), |cell| reading.word(cell))).map(answer).collect()
        }
    })
}
