//! The column to predict: which rows have it, and whether the task is classification or regression.

use serde::{Deserialize, Serialize};

use super::columns::value_counts;
use super::number::any_number;
use super::parser::TableParser;
use super::values::{is_missing, is_placeholder};
use crate::Result;
use crate::data::DataReport;
use crate::error::require;
use crate::setting::{CATEGORICAL, TASK};

/// A target with more distinct integers than this is a regression target.
const MAX_NUMBERED_CLASSES: usize = 20;

/// What a table's target is.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum TargetKind {
    /// A class label.
    Classify,
    /// A number.
    Regress,
}

pub enum Target {
    /// The class names, in order.
    Classes(Vec<String>),
    Values(Vec<Option<f64>>),
}

impl Target {
    /// Words are classes, and so are a few whole numbers, unless the `task` is given. The rows that have no target are
    /// removed from the table. If the column `is_categorical`, those are only the rows where it is empty.
    pub fn read(
        parser: &mut TableParser,
        column: usize,
        task: Option<TargetKind>,
        is_categorical: bool,
        report: &mut DataReport,
    ) -> Result<Self> {
        let name = parser.table.header[column].clone();
        let rows = parser.table.rows.len();
        let task = task.or((is_categorical && !parser.is_format1).then_some(TargetKind::Classify));
        let is_absent: Box<dyn Fn(&str) -> bool> = match (parser.is_format1, is_regression(parser, column, task)?) {
            (true, _) => Box::new(is_missing),
            (_, true) => Box::new(is_placeholder),
            _ if is_categorical => Box::new(str::is_empty),
            _ => {
                let markers = missing_markers(parser, column)?;
                Box::new(move |cell| markers.iter().any(|marker| cell.eq_ignore_ascii_case(marker)))
            }
        };
        parser.table.rows.retain(|row| !is_absent(row.cell(column)));
        let table = &parser.table;
        require!(in &table.path, !table.rows.is_empty(), "no row under the header has a {name:?}");
        report.skip(rows - table.rows.len(), format!("rows with no {name:?}"));
        if is_regression(parser, column, task)? {
            return Ok(Self::Values(values(parser, column)?));
        }
        let mut names: Vec<String> = value_counts(table.cells(column), |cell| parser.word(cell))
            .into_iter()
            .map(|(name, _)| name.to_owned())
            .collect();
        require!(
            in &table.path, (2..=(table.rows.len() / 2).max(2)).contains(&names.len()),
            "{name:?} has {} different values in {} rows; classes must be two or more, and must repeat", names.len(), table.rows.len()
        );
        names.sort_by_cached_key(|name| (any_number(name).map(|number| number as i64), parser.word(name)));
        Ok(Self::Classes(names))
    }
}

pub fn values(parser: &TableParser, column: usize) -> Result<Vec<Option<f64>>> {
    parser.numbers(
        column,
        parser.units(column).first().map(String::as_str),
        &format!("correct it, or pass {}", TASK.set_to("classify")),
    )
}

fn is_regression(parser: &TableParser, column: usize, task: Option<TargetKind>) -> Result<bool> {
    if task.is_some() || !(parser.is_numeric(column) || parser.units(column).len() == 1) {
        return Ok(task == Some(TargetKind::Regress));
    }
    let cells = || parser.table.cells(column).filter(|cell| !is_missing(cell));
    let values = values(parser, column)?;
    let whole = values.iter().flatten().all(|value| value.fract() == 0.0)
        && !(parser.is_format1 && cells().any(is_placeholder));
    Ok(!whole || value_counts(cells(), |cell| parser.word(cell)).len() > MAX_NUMBERED_CLASSES.min(cells().count() / 2))
}

/// The cells that mark a missing label. A repeated `none` is a class, and so is `NA` among other codes.
fn missing_markers(parser: &TableParser, column: usize) -> Result<Vec<String>> {
    let table = &parser.table;
    let is_numeric = parser.is_numeric(column);
    let counts = value_counts(table.cells(column), str::to_lowercase);
    let is_code = |cell: &str| {
        cell.len() <= 2 || (cell.len() <= 5 && cell == cell.to_uppercase() && !["YES", "TRUE"].contains(&cell))
    };
    let are_codes = !is_numeric
        && counts.iter().all(|(cell, _)| is_placeholder(cell) || is_code(cell))
        && counts.iter().any(|(cell, _)| cell.len() > 1 && !is_placeholder(cell));
    let mut markers = Vec::new();
    for &(cell, count) in counts.iter().filter(|(cell, _)| is_placeholder(cell)) {
        let is_clearly_missing = cell.is_empty() || (is_numeric && is_missing(cell));
        let is_a_class = match &*cell.to_lowercase() {
            "none" => count > 1,
            "na" => are_codes,
            // As in `+` and `-`.
            _ => !is_numeric && !is_missing(cell),
        };
        require!(
            in &table.path, is_clearly_missing || is_a_class || count == 1 || 10 * count <= table.rows.len(),
            "{count} rows have {cell:?} as their {:?}, which may be a class or a gap; empty those cells, or name the \
             column in {CATEGORICAL}", table.header[column]
        );
        if !is_a_class {
            markers.push(cell.to_owned());
        }
    }
    Ok(markers)
}
