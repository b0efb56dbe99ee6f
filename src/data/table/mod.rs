//! A table with a column to predict from the others.

mod columns;
mod date;
mod file;
mod number;
mod values;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub use columns::Goal;
use columns::{Encoding, Input, Scale, Target, places};
pub use date::DateOrder;
use file::{Table, name_key};
pub use number::Decimal;
pub use values::Spelling;
use values::is_missing;

use super::examples::{Source, Targets, zeros};
use super::names::some_of;
use super::split::{chosen, hold_out};
use super::{Answer, Dataset, Examples, Preparation, Questions};
use crate::error::require;
use crate::{Device, Error, Result, Tensor};

/// The settings of [`Dataset::table`].
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
pub struct TableOptions {
    /// The column to predict.
    pub target: Option<String>,
    /// What it is. By default words and up to 20 whole numbers are classes.
    pub task: Option<Goal>,
    /// Columns to leave out.
    pub ignore: Vec<String>,
    /// Columns whose numbers are names.
    pub categorical: Vec<String>,
    /// How numbers and dates are written, where the table does not show it.
    pub spelling: Spelling,
}

impl TableOptions {
    /// These, with those of a resumed run where none is given.
    fn over(&self, saved: Self) -> Self {
        let list = |own: &Vec<String>, saved| if own.is_empty() { saved } else { own.clone() };
        Self {
            target: self.target.clone().or(saved.target),
            task: self.task.or(saved.task),
            ignore: list(&self.ignore, saved.ignore),
            categorical: list(&self.categorical, saved.categorical),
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

    /// A network's output in the target's own units, if that is a quantity.
    pub fn quantity(&self, output: f32) -> Option<f64> {
        if let Output::Value(scale) = self.output { Some(scale.restore(output)) } else { None }
    }
}

/// Rows that are spread out to their full width only in a batch.
struct Rows {
    /// Each column's width and cells.
    columns: Vec<(usize, Vec<Input>)>,
}

impl Rows {
    fn encode(table: &Table, columns: &[(String, Encoding)]) -> Result<Self> {
        let encode = |(name, encoding): &(String, Encoding)| {
            Ok((encoding.width(), encoding.encode(table, table.column(name)?)?))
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
        let (mut values, mut start) = (zeros(indices.len(), self.width())?, 0);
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

pub fn load(path: &Path, options: &TableOptions, resumed: Option<TablePreparation>) -> Result<Dataset> {
    let mut options = options.over(resumed.map(|recipe| recipe.options).unwrap_or_default());
    let mut table = Table::read(path, options.target.as_deref().as_slice(), options.spelling)?;
    let Some(target_name) = &options.target else {
        return Err(
            table.error(format_args!("give --target, the column to predict: one of {}", some_of(&table.header)))
        );
    };
    let (target, mut notes) = (table.column(target_name)?, Vec::new());
    let (all_rows, target_name) = (table.rows.len(), table.header[target].clone());
    table.rows.retain(|row| !is_missing(row.cell(target)));
    require!(in &table.path, !table.rows.is_empty(), "no row under the header has a {target_name:?}");
    if table.rows.len() < all_rows {
        notes.push(format!("passed over rows with no {target_name:?}: {}", all_rows - table.rows.len()));
    }

    let (output, parts, targets) = match Target::read(&table, target, options.task)? {
        Target::Classes(names) => {
            notes.push(format!("{target_name:?} has {} classes: {}", names.len(), some_of(&names)));
            let classes: Vec<i32> = places(&names, table.cells(target)).iter().flatten().map(|&x| x as i32).collect();
            let parts = hold_out(&classes, path)?;
            let targets = parts.each_ref().map(|rows| Targets::Classes(chosen(&classes, rows)));
            (Output::Classes(names), parts, targets)
        }
        Target::Values(values) => {
            notes.push(format!("{target_name:?} is a quantity"));
            let known: Vec<usize> = (0..values.len()).filter(|&row| values[row].is_some()).collect();
            let parts = hold_out(&vec![0; known.len()], path)?.map(|part| chosen(&known, &part));
            let scale = Scale::of(&values, &parts[0]);
            let standardised = |row: &usize| values[*row].map(|value| scale.standardise(value));
            let targets = parts.each_ref().map(|rows| Targets::Values {
                values: rows.iter().filter_map(standardised).collect(),
                unit: scale.deviation,
            });
            (Output::Value(scale), parts, targets)
        }
    };
    let columns = choose_columns(&table, target, &parts[0], &options, &mut notes)?;
    let rows = Rows::encode(&table, &columns)?;
    let ([train, test], [train_targets, test_targets]) = (parts.map(|part| rows.only(&part)), targets);

    let mut checksum = flate2::Crc::new();
    for column in &train.columns {
        checksum.update(&serde_json::to_vec(column).map_err(Error::job)?);
    }
    let of_targets = match &train_targets {
        Targets::Values { values, .. } => serde_json::to_vec(values),
        Targets::Classes(classes) => serde_json::to_vec(classes),
        Targets::None => Ok(Vec::new()),
    };
    checksum.update(&of_targets.map_err(Error::job)?);
    let examples = |part, targets| Examples::new(part, targets, &[rows.width()], checksum.sum());
    options.target = Some(target_name);
    let preparation = Preparation::Table(TablePreparation { options, columns, output });
    Ok(Dataset { train: examples(train, train_targets), test: examples(test, test_targets), preparation, notes })
}

/// The columns to learn from, in order of name, so that their order in the file does not matter.
fn choose_columns(
    table: &Table,
    target: usize,
    training_rows: &[usize],
    options: &TableOptions,
    notes: &mut Vec<String>,
) -> Result<Vec<(String, Encoding)>> {
    let find = |names: &[String]| names.iter().map(|name| table.column(name)).collect::<Result<Vec<_>>>();
    let (ignored, categorical) = (find(&options.ignore)?, find(&options.categorical)?);
    let (mut columns, mut numbers, mut words, mut useless) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (column, name) in table.header.iter().enumerate() {
        if column == target || ignored.contains(&column) {
            continue;
        }
        // A column with no name is the row numbers that pandas and R write.
        let encoding = match name.is_empty() {
            true => None,
            false => Encoding::decide(table, column, training_rows, categorical.contains(&column))?,
        };
        match encoding {
            Some(Encoding::Number { .. }) => numbers.push(name),
            Some(Encoding::Categories(_)) => words.push(name),
            None => useless.push(name),
        }
        columns.extend(encoding.map(|encoding| (name.clone(), encoding)));
    }
    let kinds =
        [("numbers or dates", numbers), ("categories", words), ("left out, with no name or no word twice", useless)];
    let listed = kinds.into_iter().filter(|(_, names)| !names.is_empty());
    notes.extend(listed.map(|(kind, names)| format!("{kind}: {}", some_of(names))));
    require!(in &table.path, !columns.is_empty(), "there is no column to learn from: none has numbers, or words that repeat");
    columns.sort_by_cached_key(|(name, _)| name_key(name));
    Ok(columns)
}

/// The rows of a table with the training table's columns, in any order. The target may be among them.
pub fn questions(path: &Path, recipe: &TablePreparation, spelling: Spelling) -> Result<Questions> {
    let wanted: Vec<&str> = recipe.columns.iter().map(|(name, _)| name.as_str()).collect();
    let table = Table::read(path, &wanted, spelling)?;
    let rows = Rows::encode(&table, &recipe.columns)?;
    require!(in &table.path, !table.rows.is_empty(), "there are no rows under the header");
    let mut notes = Vec::new();
    for ((name, _), (_, inputs)) in recipe.columns.iter().zip(&rows.columns) {
        let mut unknown = table.cells(table.column(name)?).zip(inputs).filter(|(_, input)| input.is_none());
        if let Some((cell, _)) = unknown.next() {
            let count = 1 + unknown.count();
            notes.push(format!(
                "rows whose {name:?} the model does not know and does without: {count}, such as {cell:?}"
            ));
        }
    }
    let target = recipe.options.target.as_ref().and_then(|name| table.column(name).ok());
    let answers = match (target, &recipe.output) {
        (None, _) => vec![None; table.rows.len()],
        (Some(target), Output::Value(_)) => {
            let values = table.numbers(target, "correct it, or leave the cell empty")?;
            values.into_iter().map(|value| value.map(Answer::Value)).collect()
        }
        (Some(target), Output::Classes(names)) => {
            let answer = |(cell, place): (&str, Option<usize>)| {
                (!is_missing(cell)).then(|| Answer::Class(place.map_or(cell, |place| &names[place]).to_owned()))
            };
            table.cells(target).zip(places(names, table.cells(target))).map(answer).collect()
        }
    };
    let shape = [rows.width()];
    Ok(Questions::numbered(path, answers, Examples::new(rows, Targets::None, &shape, 0), notes))
}
