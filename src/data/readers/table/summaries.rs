//! Rows of totals, which a spreadsheet's user puts under the data.

use super::file::Table;
use super::number::Decimal;
use crate::data::readers::names::folded;

const LABELS: &str = "total totals subtotal sum average mean summe gesamt totale totaal";
/// Among fewer rows, a number may well be the sum of the others by chance.
const MIN_ROWS: usize = 8;

/// Removes rows of totals from either end, and returns their line numbers. A text may well be "Average", so
/// a table that `has_prose` must show both the word and the sums.
pub fn remove(table: &mut Table, has_prose: bool) -> Vec<u64> {
    const MAX_REMOVED: usize = 4;
    let mut lines = Vec::new();
    while lines.len() < MAX_REMOVED && table.rows.len() > MIN_ROWS {
        let is_totals = |&row: &usize| {
            if has_prose {
                is_labelled(table, row) && adds_up(table, row)
            } else {
                is_labelled(table, row) || adds_up(table, row)
            }
        };
        let Some(row) = [table.rows.len() - 1, 0].into_iter().find(is_totals) else {
            break;
        };
        lines.push(table.rows.remove(row).line);
    }
    lines
}

/// Whether a row's first non-empty cell is a word such as "Total", which no other row has in that column.
fn is_labelled(table: &Table, row: usize) -> bool {
    let Some((column, cell)) = table.rows[row].cells().enumerate().find(|(_, cell)| !cell.is_empty()) else {
        return false;
    };
    let label = folded(cell);
    LABELS.split(' ').any(|known| known == label.trim_start_matches("grand ").trim_end_matches(':'))
        && table.cells(column).filter(|other| *other == cell).count() == 1
}

/// Whether most of a row's numbers are the sums of their columns.
fn adds_up(table: &Table, row: usize) -> bool {
    let is_the_sum = |column: usize, decimal: Decimal| {
        let total = decimal.parse(table.rows[row].cell(column))?;
        let others = table
            .cells(column)
            .enumerate()
            .filter(|(other, _)| *other != row)
            .filter_map(|(_, cell)| decimal.parse(cell));
        let (sum, largest) = others.fold((0.0, 0.0_f64), |(sum, largest), x| (sum + x, largest.max(x.abs())));
        Some(total.abs() > 2.0 * largest && (total - sum).abs() <= 1e-3 * total.abs())
    };
    let verdicts = (0..table.header.len())
        .filter_map(|column| Decimal::ALL.map(|decimal| is_the_sum(column, decimal)).into_iter().max()?);
    let (sums, numbers) = verdicts.fold((0, 0), |(sums, numbers), is_sum| (sums + usize::from(is_sum), numbers + 1));
    sums > 0 && 2 * sums >= numbers
}
