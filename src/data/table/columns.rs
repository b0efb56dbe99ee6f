//! How a column's cells become a network's inputs or its targets.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::file::Table;
use super::number::any_number;
use super::values::is_missing;
use crate::Result;
use crate::data::names::folded;

/// A column's commonest words get an input each.
const MAX_CATEGORIES: usize = 256;
/// A target with more whole numbers than this is a quantity.
const MAX_NUMBERED_CLASSES: usize = 20;
/// Longer numbers are not exact as f64s.
const MAX_DIGITS: usize = 15;

/// What two spellings of a category have in common.
pub fn category(cell: &str) -> String {
    match any_number(cell) {
        Some(number) if cell.len() <= MAX_DIGITS => number.to_string(),
        _ if is_missing(cell) => String::new(),
        _ => folded(cell).split_whitespace().collect::<Vec<_>>().join(" "),
    }
}

/// Each category of some cells, with its first spelling and its count, in order of appearance.
fn census<'a>(cells: impl Iterator<Item = &'a str>) -> Vec<(&'a str, usize)> {
    let (mut places, mut counts) = (HashMap::new(), Vec::new());
    for cell in cells {
        let place = *places.entry(category(cell)).or_insert(counts.len());
        if place == counts.len() {
            counts.push((cell, 0));
        }
        counts[place].1 += 1;
    }
    counts
}

/// The place of each cell's category among `names`.
pub fn places<'a>(names: &[String], cells: impl Iterator<Item = &'a str>) -> Vec<Option<usize>> {
    let places: HashMap<String, usize> = names.iter().map(|name| category(name)).zip(0..).collect();
    cells.map(|cell| places.get(&category(cell)).copied()).collect()
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    mean: f64,
    pub deviation: f64,
}

impl Scale {
    /// That of the numbers in `rows`.
    pub fn of(numbers: &[Option<f64>], rows: &[usize]) -> Self {
        let values = || rows.iter().filter_map(|&row| numbers[row]);
        let (count, first) = (values().count().max(1) as f64, values().next().unwrap_or(0.0));
        // Measured from one of them, equal values have no deviation at all, rather than a rounding error's.
        let mean = first + values().map(|x| x - first).sum::<f64>() / count;
        let deviation = (values().map(|x| (x - mean).powi(2)).sum::<f64>() / count).sqrt();
        Self { mean, deviation: if deviation > 0.0 { deviation } else { 1.0 } }
    }

    pub fn standardise(self, value: f64) -> f32 {
        ((value - self.mean) / self.deviation) as f32
    }

    pub fn restore(self, output: f32) -> f64 {
        f64::from(output) * self.deviation + self.mean
    }
}

#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    /// A missing number counts as the mean. If training had `gaps`, a second input marks them.
    Number { scale: Scale, gaps: bool },
    /// An input for each category, which is 1 in its rows. Any other word leaves them all 0.
    Categories(Vec<String>),
}

/// A cell as a network takes it: the one input of its column that is not 0, and that input's value.
pub type Input = Option<(u16, f32)>;

impl Encoding {
    /// Decides from the training `rows` alone. There is nothing to learn from words that never repeat.
    pub fn decide(table: &Table, column: usize, rows: &[usize], categorical: bool) -> Result<Option<Self>> {
        if !categorical && table.is_numeric(column) {
            let numbers = table.numbers(column, "correct it, or name the column in --categorical or --ignore")?;
            let gaps = rows.iter().any(|&row| numbers[row].is_none());
            return Ok(Some(Self::Number { scale: Scale::of(&numbers, rows), gaps }));
        }
        let mut counts = census(rows.iter().map(|&row| table.rows[row].cell(column)));
        counts.retain(|&(_, count)| count > 1);
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let names: Vec<String> = counts.into_iter().take(MAX_CATEGORIES).map(|(name, _)| category(name)).collect();
        Ok(names.iter().any(|name| !name.is_empty()).then_some(Self::Categories(names)))
    }

    pub fn width(&self) -> usize {
        match self {
            Self::Number { gaps, .. } => 1 + usize::from(*gaps),
            Self::Categories(names) => names.len(),
        }
    }

    pub fn encode(&self, table: &Table, column: usize) -> Result<Vec<Input>> {
        Ok(match self {
            Self::Number { scale, gaps } => {
                let input = |number: Option<f64>| match number {
                    Some(number) => Some((0, scale.standardise(number))),
                    None => gaps.then_some((1, 1.0)),
                };
                table.numbers(column, "correct it, or leave the cell empty")?.into_iter().map(input).collect()
            }
            Self::Categories(names) => {
                places(names, table.cells(column)).into_iter().map(|place| Some((place? as u16, 1.0))).collect()
            }
        })
    }
}

/// What a table's target is.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Goal {
    /// One of some classes.
    Classify,
    /// A quantity.
    Regress,
}

/// A target column's contents.
pub enum Target {
    /// Their names, in order.
    Classes(Vec<String>),
    Values(Vec<Option<f64>>),
}

impl Target {
    /// Words are classes, and so are a few whole numbers, unless the `goal` is given.
    pub fn read(table: &Table, column: usize, goal: Option<Goal>) -> Result<Self> {
        let (counts, name) = (census(table.cells(column)), &table.header[column]);
        if goal == Some(Goal::Regress) || (goal.is_none() && table.is_numeric(column)) {
            let values = table.numbers(column, "correct it, or pass --task classify")?;
            let whole = values.iter().all(|value| value.is_some_and(|value| value.fract() == 0.0));
            if goal.is_some() || !whole || counts.len() > MAX_NUMBERED_CLASSES.min(values.len() / 2) {
                return Ok(Self::Values(values));
            }
        }
        let mut names: Vec<String> = counts.iter().map(|(name, _)| (*name).to_owned()).collect();
        if names.len() < 2 || names.len() > (table.rows.len() / 2).max(2) {
            return Err(table.error(format_args!(
                "{name:?} has {} different values in {} rows; classes must be two or more, and must repeat",
                names.len(),
                table.rows.len()
            )));
        }
        names.sort_by_cached_key(|name| (any_number(name).map(|number| number as i64), category(name)));
        Ok(Self::Classes(names))
    }
}
