//! How a column's cells become features: standardised numbers or one-hot categories.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::parser::TableParser;
use crate::Result;
use crate::data::report::some_of;
use crate::setting::{CATEGORICAL, IGNORE, MODEL, TEXT};

/// Only this many of a column's commonest categories get a one-hot feature.
const MAX_CATEGORIES: usize = 256;
/// Cells of this many words, on average, are free text.
const PROSE_WORDS: usize = 5;
/// Values in several units, such as `1 year` and `6 months`, count as categories if there are no more than this.
const MAX_CATEGORIES_WITH_UNITS: usize = 20;

/// Counts the cells that share each `key`. Gives each group's first cell and its count, in order of appearance.
pub fn value_counts<'a>(cells: impl Iterator<Item = &'a str>, key: impl Fn(&str) -> String) -> Vec<(&'a str, usize)> {
    let mut indices = HashMap::new();
    let mut counts = Vec::new();
    for cell in cells {
        let index = *indices.entry(key(cell)).or_insert(counts.len());
        if index == counts.len() {
            counts.push((cell, 0));
        }
        let (_, count) = &mut counts[index];
        *count += 1;
    }
    counts
}

/// For each cell, the index of the one of `names` that has the same `key`.
pub fn indices_in<'a>(
    names: &[String],
    cells: impl Iterator<Item = &'a str>,
    key: impl Fn(&str) -> String,
) -> Vec<Option<usize>> {
    let indices: HashMap<String, usize> = names.iter().map(|name| key(name)).zip(0..).collect();
    cells.map(|cell| indices.get(&key(cell)).copied()).collect()
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    pub mean: f64,
    pub deviation: f64,
}

impl Scale {
    /// The identity, which leaves values as they are.
    pub const IDENTITY: Self = Self { mean: 0.0, deviation: 1.0 };

    /// The mean and standard deviation of the numbers in `rows`.
    pub fn of(numbers: &[Option<f64>], rows: &[usize]) -> Self {
        let values = || rows.iter().filter_map(|&row| numbers[row]);
        let count = values().count().max(1) as f64;
        let first = values().next().unwrap_or(0.0);
        // Measured from one of them, equal values have no deviation at all, rather than a rounding error's.
        let mean = first + values().map(|x| x - first).sum::<f64>() / count;
        let deviation = (values().map(|x| (x - mean).powi(2)).sum::<f64>() / count).sqrt();
        // Values that differ only by rounding errors count as constant too.
        Self { mean, deviation: if deviation > 1e-12 * mean.abs() { deviation } else { 1.0 } }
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
    /// A standardised number. A missing one is imputed with the mean. If the training set had missing values
    /// (`gaps`), a second feature marks them.
    Number {
        scale: Scale,
        gaps: bool,
        /// What follows each number, such as `kg`.
        unit: Option<String>,
        /// Numbers are clamped to these, since a network's predictions mean nothing far outside its training range.
        bounds: Option<[f64; 2]>,
    },
    /// One-hot over these categories. An unknown category is all zeros.
    Categories(Vec<String>),
}

/// An encoded cell: the index and value of the one feature of its column that is not 0. Fingerprints hash its JSON.
pub type EncodedCell = Option<(u16, f32)>;

impl Encoding {
    /// Fits an encoding to the training `rows`. `None` if the column holds words that hardly repeat.
    pub fn decide(parser: &TableParser, column: usize, rows: &[usize], categorical: bool) -> Result<Option<Self>> {
        let table = &parser.table;
        let units = parser.units(column);
        if !categorical && (units.len() == 1 || parser.is_numeric(column)) {
            let unit = units.into_iter().next();
            let numbers = parser.numbers(
                column,
                unit.as_deref(),
                &format!("correct it, or name the column in {CATEGORICAL} or {IGNORE}"),
            )?;
            let scale = Scale::of(&numbers, rows);
            let gaps = rows.iter().any(|&row| numbers[row].is_none());
            let low = numbers.iter().flatten().copied().fold(scale.mean, f64::min);
            let high = numbers.iter().flatten().copied().fold(scale.mean, f64::max);
            let margin = (high - low) / 2.0 + 1e-9 * high.abs();
            return Ok(Some(Self::Number { scale, gaps, unit, bounds: Some([low - margin, high + margin]) }));
        }
        let mut counts =
            value_counts(rows.iter().map(|&row| table.rows[row].cell(column)), |cell| parser.category(cell));
        let present: Vec<_> = counts.iter().filter(|(cell, _)| !parser.category(cell).is_empty()).collect();
        let filled: usize = present.iter().map(|(_, count)| count).sum();
        let words: usize = present.iter().map(|(cell, count)| count * words_in(cell)).sum();
        let hardly_repeats = 2 * present.iter().filter(|(_, count)| *count == 1).count() > filled;
        let refuse = |what: String| Err(table.error(format_args!("{:?} {what}", table.header[column])));
        if !categorical && units.len() > 1 && present.len() > MAX_CATEGORIES_WITH_UNITS {
            return refuse(format!(
                "has several units, {}; give it one, or name it in {CATEGORICAL} or {IGNORE}",
                some_of(&units)
            ));
        }
        if !categorical && hardly_repeats && words >= PROSE_WORDS * filled {
            let text = TEXT.set_to(&table.header[column]);
            let model = MODEL.set_to("distilbert/distilbert-base-uncased");
            return refuse(format!(
                "is free text, which a table's model cannot read; name it in {IGNORE}, or learn from it with {text} {model}"
            ));
        }
        counts.retain(|&(_, count)| count > 1 && (categorical || !hardly_repeats));
        counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let names: Vec<String> =
            counts.into_iter().take(MAX_CATEGORIES).map(|(name, _)| parser.category(name)).collect();
        Ok(names.iter().any(|name| !name.is_empty()).then_some(Self::Categories(names)))
    }

    pub fn width(&self) -> usize {
        match self {
            Self::Number { gaps, .. } => 1 + usize::from(*gaps),
            Self::Categories(names) => names.len(),
        }
    }

    /// Encodes the column's cells, and adds `notes` about those that are out of range or unknown.
    pub fn encode(&self, parser: &TableParser, column: usize, notes: &mut Vec<String>) -> Result<Vec<EncodedCell>> {
        let table = &parser.table;
        let mut note = |what: &str, applies_to: &dyn Fn(usize) -> bool| {
            let mut rows = (0..table.rows.len()).filter(|&row| applies_to(row));
            if let Some(first) = rows.next().map(|row| &table.rows[row]) {
                let name = &table.header[column];
                let count = 1 + rows.count();
                let cell = first.cell(column);
                notes.push(format!(
                    "rows whose {name:?} {what}: {count}, such as {cell:?} at {}",
                    table.location(first)
                ));
            }
        };
        let inputs: Vec<EncodedCell> = match self {
            Self::Number { scale, gaps, unit, bounds } => {
                let numbers = parser.numbers(column, unit.as_deref(), "correct it, or leave the cell empty")?;
                let clamp = |number: f64| bounds.map_or(number, |[low, high]| number.max(low).min(high));
                note("is far outside the training range, and is clamped", &|row| {
                    numbers[row].is_some_and(|x| clamp(x) != x)
                });
                let encode = |number: &Option<f64>| match *number {
                    Some(x) => Some((0, scale.standardise(clamp(x)))),
                    // The second feature marks a missing value.
                    None => gaps.then_some((1, 1.0)),
                };
                numbers.iter().map(encode).collect()
            }
            Self::Categories(names) => {
                let found = indices_in(names, table.cells(column), |cell| parser.category(cell));
                found.into_iter().map(|index| Some((index? as u16, 1.0))).collect()
            }
        };
        note("the model does not know and does without", &|row| inputs[row].is_none());
        Ok(inputs)
    }
}

/// Thai, Chinese and Japanese put no spaces between words, which have about two letters.
fn words_in(text: &str) -> usize {
    let is_unspaced = |letter: &char| matches!(letter, '\u{e00}'..='\u{eff}' | '\u{3040}'..='\u{9fff}');
    text.split_whitespace().count().max(text.chars().filter(is_unspaced).count() / 2)
}
