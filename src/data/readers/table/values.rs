//! A column's numbers or dates. Their format is inferred from the table as a whole, and never guessed.

use serde::{Deserialize, Serialize};

use super::date::DateOrder;
use super::number::{Decimal, any_number};

const MISSING: [&str; 8] = ["", "na", "n/a", "#n/a", "nan", "null", "<na>", "?"];
/// These mark a missing value among numbers, but may be real categories among words.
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

    /// The formats of the first number and the first date that can be read in only one way.
    pub(super) fn shown_by<'a>(cells: impl Iterator<Item = &'a str> + Clone) -> Self {
        Self {
            decimal: cells.clone().find_map(|cell| unambiguous(Decimal::ALL, |decimal| decimal.parse(cell))),
            dates: cells.clone().find_map(|cell| unambiguous(DateOrder::ALL, |order| order.parse(cell))),
        }
    }
}

/// The one of two formats with which `read` succeeds, unless it does with both or neither.
fn unambiguous<T: Copy>([first, second]: [T; 2], read: impl Fn(T) -> Option<f64>) -> Option<T> {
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

/// Whether a cell is missing, or is a marker such as `-` that may mean so.
pub fn is_placeholder(cell: &str) -> bool {
    is_missing(cell) || NO_VALUE.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

pub fn is_date(cell: &str) -> bool {
    DateOrder::ALL.iter().any(|order| order.parse(cell).is_some())
}

pub fn is_value(cell: &str) -> bool {
    any_number(cell).is_some() || is_date(cell)
}

/// Whether more than half of the cells that are not placeholders pass `test`.
pub fn mostly<'a>(cells: impl Iterator<Item = &'a str>, test: fn(&str) -> bool) -> bool {
    cells.filter(|cell| !is_placeholder(cell)).map(|cell| if test(cell) { 1 } else { -1 }).sum::<i64>() > 0
}

/// The number and the unit of a cell such as `12 kg`. The unit is in lower case, and is not plural.
pub fn with_unit(cell: &str) -> Option<(&str, String)> {
    let (number, unit) = cell.split_at(cell.find(|letter: char| letter.is_alphabetic() || letter == '°')?);
    let is_a_measure =
        any_number(number).is_some() && unit.len() <= 12 && !unit.contains(char::is_whitespace) && !is_value(cell);
    let singular = unit.strip_suffix('s').filter(|stem| stem.len() > 1).unwrap_or(unit);
    is_a_measure.then(|| (number.trim(), singular.to_lowercase()))
}
