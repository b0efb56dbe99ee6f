//! How a column's cells become a network's inputs.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use super::reading::Reading;
use crate::Result;
use crate::data::names::some_of;
use crate::setting::{CATEGORICAL, IGNORE, MODEL, TEXT};

/// A column's commonest words get an input each.
const MAX_CATEGORIES: usize = 256;
/// Cells of this many words, on average, are prose.
const PROSE_WORDS: usize = 5;
/// Measures in several units may be names, such as `1 year` and `6 months`, while there are no more than this.
const MAX_NAMED_MEASURES: usize = 20;

/// The first spelling and the count of each different `key` of some cells, in order of appearance.
pub fn census<'a>(cells: impl Iterator<Item = &'a str>, key: impl Fn(&str) -> String) -> Vec<(&'a str, usize)> {
    let mut places = HashMap::new();
    let mut counts = Vec::new();
    for cell in cells {
        let place = *places.entry(key(cell)).or_insert(counts.len());
        if place == counts.len() {
            counts.push((cell, 0));
        }
        counts[place].1 += 1;
    }
    counts
}

/// The place among `names` of the one with each cell's `key`.
pub fn places<'a>(
    names: &[String],
    cells: impl Iterator<Item = &'a str>,
    key: impl Fn(&str) -> String,
) -> Vec<Option<usize>> {
    let places: HashMap<String, usize> = names.iter().map(|name| key(name)).zip(0..).collect();
    cells.map(|cell| places.get(&key(cell)).copied()).collect()
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug, PartialEq)]
pub struct Scale {
    pub mean: f64,
    pub deviation: f64,
}

impl Scale {
    /// That which changes nothing.
    pub const PLAIN: Self = Self { mean: 0.0, deviation: 1.0 };

    /// That of the numbers in `rows`.
    pub fn of(numbers: &[Option<f64>], rows: &[usize]) -> Self {
        let values = || rows.iter().filter_map(|&row| numbers[row]);
        let count = values().count().max(1) as f64;
        let first = values().next().unwrap_or(0.0);
        // Measured from one of them, equal values have no deviation at all, rather than a rounding error's.
        let mean = first + values().map(|x| x - first).sum::<f64>() / count;
        let deviation = (values().map(|x| (x - mean).powi(2)).sum::<f64>() / count).sqrt();
        // Nor do values that differ only by the rounding of whatever worked them out.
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
    /// A missing number counts as the mean. If training had `gaps`, a second input marks them.
    Number {
        scale: Scale,
        gaps: bool,
        /// What follows each number, such as `kg`.
        unit: Option<String>,
        /// Beyond these, a network's answers mean nothing, so a number is held to them.
        bounds: Option<[f64; 2]>,
    },
    /// An input for each category, which is 1 in its rows. Any other word leaves them all 0.
    Categories(Vec<String>),
}

/// A cell as a network takes it: the one input of its column that is not 0, and that input's value.
pub type Input = Option<(u16, f32)>;

impl Encoding {
    /// Decides from the training `rows`. There is nothing to learn from words that hardly repeat.
    pub fn decide(reading: &Reading, column: usize, rows: &[usize], categorical: bool) -> Result<Option<Self>> {
        let table = &reading.table;
        let units = reading.units(column);
        if !categorical && (units.len() == 1 || reading.is_numeric(column)) {
            let unit = units.into_iter().next();
            let numbers = reading.numbers(
                column,
                unit.as_deref(),
                &format!("correct it, or name the column in {CATEGORICAL} or {IGNORE}"),
            )?;
            let scale = Scale::of(&numbers, rows);
            let gaps = rows.iter().any(|&row| numbers[row].is_none());
            let [low, high] = [f64::min, f64::max].map(|pick| numbers.iter().flatten().copied().fold(scale.mean, pick));
            let margin = (high - low) / 2.0 + 1e-9 * high.abs();
            return Ok(Some(Self::Number { scale, gaps, unit, bounds: Some([low - margin, high + margin]) }));
        }
        let mut counts = census(rows.iter().map(|&row| table.rows[row].cell(column)), |cell| reading.category(cell));
        let said: Vec<_> = counts.iter().filter(|(cell, _)| !reading.category(cell).is_empty()).collect();
        let (filled, words) =
            said.iter().fold((0, 0), |(filled, words), (cell, count)| (filled + count, words + count * words_in(cell)));
        let hardly_repeats = 2 * said.iter().filter(|(_, count)| *count == 1).count() > filled;
        let refuse = |what: String| Err(table.error(format_args!("{:?} {what}", table.header[column])));
        if !categorical && units.len() > 1 && said.len() > MAX_NAMED_MEASURES {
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
            counts.into_iter().take(MAX_CATEGORIES).map(|(name, _)| reading.category(name)).collect();
        Ok(names.iter().any(|name| !name.is_empty()).then_some(Self::Categories(names)))
    }

    pub fn width(&self) -> usize {
        match self {
            Self::Number { gaps, .. } => 1 + usize::from(*gaps),
            Self::Categories(names) => names.len(),
        }
    }

    /// The column's inputs. `notes` are told of the cells that the model cannot take as they are.
    pub fn encode(&self, reading: &Reading, column: usize, notes: &mut Vec<String>) -> Result<Vec<Input>> {
        let table = &reading.table;
        let mut note = |what: &str, is_so: &dyn Fn(usize) -> bool| {
            let mut rows = (0..table.rows.len()).filter(|&row| is_so(row));
            if let Some(first) = rows.next().map(|row| &table.rows[row]) {
                let name = &table.header[column];
                let count = 1 + rows.count();
                let cell = first.cell(column);
                notes.push(format!("rows whose {name:?} {what}: {count}, such as {cell:?} at line {}", first.line));
            }
        };
        let inputs: Vec<Input> = match self {
            Self::Number { scale, gaps, unit, bounds } => {
                let numbers = reading.numbers(column, unit.as_deref(), "correct it, or leave the cell empty")?;
                let held = |number: f64| bounds.map_or(number, |[low, high]| number.max(low).min(high));
                note("is far outside the training range, and is held to its edge", &|row| {
                    numbers[row].is_some_and(|x| held(x) != x)
                });
                numbers
                    .iter()
                    .map(|number| number.map_or(gaps.then_some((1, 1.0)), |x| Some((0, scale.standardise(held(x))))))
                    .collect()
            }
            Self::Categories(names) => {
                let found = places(names, table.cells(column), |cell| reading.category(cell));
                found.into_iter().map(|place| Some((place? as u16, 1.0))).collect()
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
