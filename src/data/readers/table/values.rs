//! A column's numbers or dates. How they are spelt is told from the table as a whole, and never guessed.

use serde::{Deserialize, Serialize};

use super::date::DateOrder;
use super::number::{Decimal, any_number};

const MISSING: [&str; 8] = ["", "na", "n/a", "#n/a", "nan", "null", "<na>", "?"];
/// Among words, these may mean something.
const NO_VALUE: [&str; 5] = ["none", "-", "–", "—", "."];

/// How a table's numbers and dates are written, for one whose cells do not show it.
#[derive(Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq)]
pub struct Spelling {
    /// The decimal mark.
    pub decimal: Option<Decimal>,
    /// The order in 01/02/2024.
    pub dates: Option<DateOrder>,
}

impl Spelling {
    pub(super) fn or(self, other: Self) -> Self {
        Self { decimal: self.decimal.or(other.decimal), dates: self.dates.or(other.dates) }
    }

    /// What the columns that show a spelling agree on.
    pub(super) fn agreed_by<'a>(columns: impl Iterator<Item = impl Iterator<Item = &'a str> + Clone>) -> Self {
        let shown = columns.filter(|cells| mostly(cells.clone(), is_value)).map(Self::shown_by);
        let (decimals, dates): (Vec<_>, Vec<_>) = shown.map(|shown| (shown.decimal, shown.dates)).unzip();
        Self { decimal: agreed(decimals), dates: agreed(dates) }
    }

    /// That of the first cells that can be read in one way alone.
    pub(super) fn shown_by<'a>(cells: impl Iterator<Item = &'a str> + Clone) -> Self {
        Self {
            decimal: cells.clone().find_map(|cell| only(Decimal::ALL, |decimal| decimal.parse(cell))),
            dates: cells.clone().find_map(|cell| only(DateOrder::ALL, |order| order.parse(cell))),
        }
    }
}

fn only<T: Copy>([first, second]: [T; 2], read: impl Fn(T) -> Option<f64>) -> Option<T> {
    match (read(first), read(second)) {
        (Some(_), None) => Some(first),
        (None, Some(_)) => Some(second),
        _ => None,
    }
}

fn agreed<T: PartialEq>(opinions: Vec<Option<T>>) -> Option<T> {
    let mut opinions = opinions.into_iter().flatten();
    opinions.next().filter(|first| opinions.all(|other| other == *first))
}

pub fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

pub fn is_gap(cell: &str) -> bool {
    is_missing(cell) || NO_VALUE.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

pub fn is_date(cell: &str) -> bool {
    DateOrder::ALL.iter().any(|order| order.parse(cell).is_some())
}

pub fn is_value(cell: &str) -> bool {
    any_number(cell).is_some() || is_date(cell)
}

pub fn mostly<'a>(cells: impl Iterator<Item = &'a str>, test: fn(&str) -> bool) -> bool {
    cells.filter(|cell| !is_gap(cell)).map(|cell| if test(cell) { 1 } else { -1 }).sum::<i64>() > 0
}

/// The number and the unit of a cell such as `12 kg`. The unit is in lower case, and is not plural.
pub fn with_unit(cell: &str) -> Option<(&str, String)> {
    let (number, unit) = cell.split_at(cell.find(|letter: char| letter.is_alphabetic() || letter == '°')?);
    let is_a_measure =
        any_number(number).is_some() && unit.len() <= 12 && !unit.contains(char::is_whitespace) && !is_value(cell);
    is_a_measure
        .then(|| (number.trim(), unit.strip_suffix('s').filter(|one| one.len() > 1).unwrap_or(unit).to_lowercase()))
}
