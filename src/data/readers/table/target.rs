//! The column to predict: which rows have it, and whether it is classes or a quantity.

use serde::{Deserialize, Serialize};

use super::columns::census;
use super::number::any_number;
use super::reading::Reading;
use super::values::{is_gap, is_missing};
use crate::Result;
use crate::data::DataReport;
use crate::error::require;
use crate::setting::{CATEGORICAL, TASK};

/// A target with more whole numbers than this is a quantity.
const MAX_NUMBERED_CLASSES: usize = 20;

/// What a table's target is.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum TargetKind {
    /// One of some classes.
    Classify,
    /// A quantity.
    Regress,
}

pub enum Target {
    /// Their names, in order.
    Classes(Vec<String>),
    Values(Vec<Option<f64>>),
}

impl Target {
    /// Words are classes, and so are a few whole numbers, unless the `goal` is given. The rows that have no target are
    /// taken out of the table. If `all_are_names`, those are only the ones where it is empty.
    pub fn read(
        reading: &mut Reading,
        column: usize,
        goal: Option<TargetKind>,
        all_are_names: bool,
        report: &mut DataReport,
    ) -> Result<Self> {
        let name = reading.table.header[column].clone();
        let rows = reading.table.rows.len();
        let goal = goal.or((all_are_names && !reading.is_format1).then_some(TargetKind::Classify));
        let is_absent: Box<dyn Fn(&str) -> bool> = match (reading.is_format1, is_quantity(reading, column, goal)?) {
            (true, _) => Box::new(is_missing),
            (_, true) => Box::new(is_gap),
            _ if all_are_names => Box::new(str::is_empty),
            _ => {
                let marks = marks_of_gaps(reading, column)?;
                Box::new(move |cell| marks.iter().any(|mark| cell.eq_ignore_ascii_case(mark)))
            }
        };
        reading.table.rows.retain(|row| !is_absent(row.cell(column)));
        let table = &reading.table;
        require!(in &table.path, !table.rows.is_empty(), "no row under the header has a {name:?}");
        report.skip(rows - table.rows.len(), format!("rows with no {name:?}"));
        if is_quantity(reading, column, goal)? {
            return Ok(Self::Values(values(reading, column)?));
        }
        let mut names: Vec<String> = census(table.cells(column), |cell| reading.word(cell))
            .into_iter()
            .map(|(name, _)| name.to_owned())
            .collect();
        require!(
            in &table.path, (2..=(table.rows.len() / 2).max(2)).contains(&names.len()),
            "{name:?} has {} different values in {} rows; classes must be two or more, and must repeat", names.len(), table.rows.len()
        );
        names.sort_by_cached_key(|name| (any_number(name).map(|number| number as i64), reading.word(name)));
        Ok(Self::Classes(names))
    }
}

pub fn values(reading: &Reading, column: usize) -> Result<Vec<Option<f64>>> {
    reading.numbers(
        column,
        reading.units(column).first().map(String::as_str),
        &format!("correct it, or pass {}", TASK.set_to("classify")),
    )
}

fn is_quantity(reading: &Reading, column: usize, goal: Option<TargetKind>) -> Result<bool> {
    if goal.is_some() || !(reading.is_numeric(column) || reading.units(column).len() == 1) {
        return Ok(goal == Some(TargetKind::Regress));
    }
    let cells = || reading.table.cells(column).filter(|cell| !is_missing(cell));
    let values = values(reading, column)?;
    let whole =
        values.iter().flatten().all(|value| value.fract() == 0.0) && !(reading.is_format1 && cells().any(is_gap));
    Ok(!whole || census(cells(), |cell| reading.word(cell)).len() > MAX_NUMBERED_CLASSES.min(cells().count() / 2))
}

/// The cells that stand for no class. `none` is one, and so is `NA` among other codes.
fn marks_of_gaps(reading: &Reading, column: usize) -> Result<Vec<String>> {
    let table = &reading.table;
    let is_numeric = reading.is_numeric(column);
    let counts = census(table.cells(column), str::to_lowercase);
    let is_code = |cell: &str| {
        cell.len() <= 2 || (cell.len() <= 5 && cell == cell.to_uppercase() && !["YES", "TRUE"].contains(&cell))
    };
    let are_codes = !is_numeric
        && counts.iter().all(|(cell, _)| is_gap(cell) || is_code(cell))
        && counts.iter().any(|(cell, _)| cell.len() > 1 && !is_gap(cell));
    let mut marks = Vec::new();
    for &(cell, count) in counts.iter().filter(|(cell, _)| is_gap(cell)) {
        let is_plainly_a_gap = cell.is_empty() || (is_numeric && is_missing(cell));
        let is_a_class = match &*cell.to_lowercase() {
            "none" => count > 1,
            "na" => are_codes,
            // As in `+` and `-`.
            _ => !is_numeric && !is_missing(cell),
        };
        require!(
            in &table.path, is_plainly_a_gap || is_a_class || count == 1 || 10 * count <= table.rows.len(),
            "{count} rows have {cell:?} as their {:?}, which may be a class or a gap; empty those cells, or name the \
             column in {CATEGORICAL}", table.header[column]
        );
        marks.extend((!is_a_class).then(|| cell.to_owned()));
    }
    Ok(marks)
}
