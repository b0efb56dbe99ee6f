//! What a table's cells mean: numbers, dates and words.

use super::date::DateOrder;
use super::file::{Row, Table};
use super::number::{Decimal, any_number};
use super::values::{Spelling, is_date, is_missing, is_placeholder, is_value, mostly, with_unit};
use crate::Result;
use crate::data::readers::names::folded;
use crate::setting::{DATES, DECIMAL};

/// Longer numbers are not exact as f64s.
const MAX_DIGITS: usize = 15;

/// A table, with what is needed to parse its cells.
pub struct TableParser {
    pub table: Table,
    /// The number and date formats for columns whose cells leave them ambiguous.
    pub spelling: Spelling,
    /// Whether `2.500` may be taken to have a decimal point, if nothing says otherwise.
    pub points_are_usual: bool,
    /// The table is for a run of checkpoint format 1, whose model knows a number's spellings as one word.
    pub is_format1: bool,
}

impl TableParser {
    pub fn new(table: Table, given: Spelling, is_format1: bool) -> Self {
        let spelling = given.or(Spelling::agreed_by((0..table.header.len()).map(|column| table.cells(column))));
        // Semicolons are the separator of those who write a thousand as 1.000.
        Self { points_are_usual: table.separator != b';', table, spelling, is_format1 }
    }

    /// A cell in normal form, so that two spellings of a word compare equal. `011` and `0011` are two codes, as are
    /// `3.1` and `3.10`, but `1.0` is how a column with missing values writes `1`.
    pub fn word(&self, cell: &str) -> String {
        match any_number(cell) {
            Some(number) if self.is_format1 && cell.len() <= MAX_DIGITS => number.to_string(),
            Some(_) if !self.is_format1 => {
                cell.strip_suffix(".0").or(cell.strip_suffix(",0")).unwrap_or(cell).replace(',', ".")
            }
            _ => folded(cell).split_whitespace().collect::<Vec<_>>().join(" "),
        }
    }

    /// A feature's category: its [`word`](Self::word), or the empty string for any marker of a missing value.
    pub fn category(&self, cell: &str) -> String {
        if is_missing(cell) { String::new() } else { self.word(cell) }
    }

    /// Whether most of what a column holds is numbers or dates. The rest of such a column is mistakes.
    pub fn is_numeric(&self, column: usize) -> bool {
        mostly(self.table.cells(column), is_value)
    }

    /// The units of a column that mostly has them.
    pub fn units(&self, column: usize) -> Vec<String> {
        let cells = self.table.cells(column).filter(|_| !self.is_format1);
        let is_measured = mostly(cells.clone(), |cell| with_unit(cell).is_some());
        let units = cells.filter(|_| is_measured).filter_map(|cell| with_unit(cell).map(|(_, unit)| unit));
        units.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// A column's numbers or days, where it has them, which may be followed by `unit`. `advice` ends the error for a
    /// cell that is something else.
    pub fn numbers(&self, column: usize, unit: Option<&str>, advice: &str) -> Result<Vec<Option<f64>>> {
        let without_unit = |cell| match unit.and_then(|_| with_unit(cell)) {
            Some((number, cell_unit)) if unit == Some(cell_unit.as_str()) => number,
            _ => cell,
        };
        let cells = self.table.cells(column).map(without_unit);
        let Spelling { decimal, dates } = Spelling::shown_by(cells.clone()).or(self.spelling);
        let name = &self.table.header[column];
        let of_dates = mostly(cells.clone(), is_date);
        let value = |(row, cell): (&Row, &str)| {
            // Dates with dots are written by those who put the day first.
            let has_dots = cell.split(':').next().is_some_and(|date| date.contains('.'));
            let dates = dates.filter(|_| !(has_dots && self.is_format1)).or(has_dots.then_some(DateOrder::DayFirst));
            let decimal = decimal.or((has_dots && self.points_are_usual).then_some(Decimal::Point));
            // Where the format is unknown, the cell is parsed both ways, and the results must agree.
            let [first, second] = match (of_dates, dates, decimal) {
                (true, Some(order), _) => [order.parse(cell); 2],
                (true, None, _) => DateOrder::ALL.map(|order| order.parse(cell)),
                (false, _, Some(decimal)) => [decimal.parse(cell); 2],
                (false, _, None) => Decimal::ALL.map(|decimal| decimal.parse(cell)),
            };
            let kind = if of_dates { "dates" } else { "numbers" };
            let fault = match first {
                _ if first != second && of_dates => {
                    format!("can be read two ways; pass {} or month-first", DATES.set_to("day-first"))
                }
                _ if first != second => {
                    format!("may have a fraction or be in thousands; pass {} or comma", DECIMAL.set_to("point"))
                }
                None if is_value(cell) => format!("is not written as the column's other {kind} are; {advice}"),
                None if !is_placeholder(cell) => format!("is in a column of {kind}, but is not one; {advice}"),
                value => return Ok(value),
            };
            Err(self.table.error(format_args!("{}: {cell:?} in {name:?} {fault}", self.table.location(row))))
        };
        self.table.rows.iter().zip(cells).map(value).collect()
    }
}
