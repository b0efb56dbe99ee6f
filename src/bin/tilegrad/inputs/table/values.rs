//! A column's numbers or dates. How they are spelt is told from the table as a whole, and never guessed.

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::date::Order;
use super::file::{Row, Table, is_missing};
use super::number::{Decimal, any_number};

/// Among words, these may mean something.
const NO_VALUE: [&str; 5] = ["none", "-", "–", "—", "."];

#[derive(clap::Args, Serialize, Deserialize, Clone, Copy, Default, PartialEq)]
pub struct Spelling {
    /// The decimal mark, for a table whose numbers do not show it
    #[arg(long)]
    decimal: Option<Decimal>,
    /// The order in 01/02/2024, for a table whose dates do not show it
    #[arg(long)]
    dates: Option<Order>,
}

impl Spelling {
    pub fn or(self, other: Self) -> Self {
        Self { decimal: self.decimal.or(other.decimal), dates: self.dates.or(other.dates) }
    }

    /// Takes what was not given from the columns that show it, if they agree.
    pub fn learn_from(&mut self, rows: &[Row], columns: usize) {
        let cells = |column| rows.iter().map(move |row| row.cell(column));
        let shown =
            (0..columns).filter(|&column| mostly(cells(column), is_value)).map(|column| Self::shown_by(cells(column)));
        let (decimals, dates): (Vec<_>, Vec<_>) = shown.map(|shown| (shown.decimal, shown.dates)).unzip();
        *self = self.or(Self { decimal: agreed(decimals), dates: agreed(dates) });
    }

    /// That of the first cells that can be read in one way alone.
    fn shown_by<'a>(cells: impl Iterator<Item = &'a str> + Clone) -> Self {
        Self {
            decimal: cells.clone().find_map(|cell| only(Decimal::ALL, |decimal| decimal.parse(cell))),
            dates: cells.clone().find_map(|cell| only(Order::ALL, |order| order.parse(cell))),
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

fn is_gap(cell: &str) -> bool {
    is_missing(cell) || NO_VALUE.iter().any(|word| cell.eq_ignore_ascii_case(word))
}

fn is_date(cell: &str) -> bool {
    Order::ALL.iter().any(|order| order.parse(cell).is_some())
}

fn is_value(cell: &str) -> bool {
    any_number(cell).is_some() || is_date(cell)
}

fn mostly<'a>(cells: impl Iterator<Item = &'a str>, test: fn(&str) -> bool) -> bool {
    cells.filter(|cell| !is_gap(cell)).map(|cell| if test(cell) { 1 } else { -1 }).sum::<i64>() > 0
}

impl Table {
    /// Whether most of what a column holds is numbers or dates. The rest of such a column is mistakes.
    pub fn is_numeric(&self, column: usize) -> bool {
        mostly(self.cells(column), is_value)
    }

    /// A column's numbers or days, where it has them. `advice` ends the error for a cell that is something else.
    pub fn numbers(&self, column: usize, advice: &str) -> Result<Vec<Option<f64>>> {
        let Spelling { decimal, dates } = Spelling::shown_by(self.cells(column)).or(self.spelling);
        let (name, of_dates) = (&self.header[column], mostly(self.cells(column), is_date));
        let value = |row: &Row| {
            let cell = row.cell(column);
            // Semicolons are the separator of those who write a thousand as 1.000.
            let usual = (self.separator != b';' && cell.contains('.')).then_some(Decimal::Point);
            let [first, second] = match (of_dates, dates, decimal.or(usual)) {
                (true, Some(order), _) => [order.parse(cell); 2],
                (true, None, _) => Order::ALL.map(|order| order.parse(cell)),
                (false, _, Some(decimal)) => [decimal.parse(cell); 2],
                (false, _, None) => Decimal::ALL.map(|decimal| decimal.parse(cell)),
            };
            let kind = if of_dates { "dates" } else { "numbers" };
            let fault = match first {
                _ if first != second && of_dates => {
                    "can be read two ways; pass --dates day-first or month-first".into()
                }
                _ if first != second => "may have a fraction or be in thousands; pass --decimal point or comma".into(),
                None if is_value(cell) => format!("is not written as the column's other {kind} are; {advice}"),
                None if !is_gap(cell) => format!("is in a column of {kind}, but is not one; {advice}"),
                value => return Ok(value),
            };
            bail!(self.error(format_args!("line {}: {cell:?} in {name:?} {fault}", row.line)))
        };
        self.rows.iter().map(value).collect()
    }
}
