//! Which columns to learn from.

use std::collections::HashSet;

use super::TableOptions;
use super::columns::Encoding;
use super::file::name_key;
use super::reading::Reading;
use crate::Result;
use crate::data::DataReport;
use crate::error::require;
use crate::setting::{IGNORE, NUMERIC};

/// The keys of the names that a column of row numbers goes by, beside those that end in the word `id`.
const COUNTER_NAMES: &str = "# id index idx row rowid rownum rownumber no no. nr sno serial record line unnamed:0";

/// In order of name, so that their order in the file does not matter. The rows may be `sorted` by their targets.
pub fn choose(
    reading: &Reading,
    target: usize,
    (training_rows, sorted): (&[usize], bool),
    options: &TableOptions,
    report: &mut DataReport,
) -> Result<Vec<(String, Encoding)>> {
    let table = &reading.table;
    let find = |names: &[String]| names.iter().map(|name| table.column(name)).collect::<Result<HashSet<_>>>();
    let ignored = find(&options.ignore)?;
    let categorical = find(&options.categorical)?;
    let numeric = find(&options.numeric)?;
    let mut columns = Vec::new();
    let [mut numbers, mut words, mut ids, mut useless, mut leaks] = <[Vec<&String>; 5]>::default();
    for (column, name) in
        table.header.iter().enumerate().filter(|(column, _)| *column != target && !ignored.contains(column))
    {
        let is_chosen = categorical.contains(&column) || numeric.contains(&column);
        let whole_numbers =
            table.cells(column).map(|cell| cell.parse::<i64>().ok()).collect::<Option<Vec<_>>>().filter(|_| !is_chosen);
        // A column with no name is the row numbers that pandas and R write.
        if name.is_empty() || whole_numbers.as_ref().is_some_and(|all| is_an_id(name, all)) {
            ids.push(name);
            continue;
        }
        leaks.extend(whole_numbers.is_some_and(|all| sorted && counts_rows(&all)).then_some(name));
        let encoding = Encoding::decide(reading, column, training_rows, categorical.contains(&column))?;
        match encoding {
            Some(Encoding::Number { .. }) => numbers.push(name),
            Some(Encoding::Categories(_)) => words.push(name),
            None => useless.push(name),
        }
        columns.extend(encoding.map(|encoding| (name.clone(), encoding)));
    }
    require!(
        in &table.path, leaks.is_empty() || columns.len() == 1,
        "{:?} numbers the rows, which are sorted by the target, so it would give the answer away; name it in {IGNORE}, \
         or if it is a real measure, in {NUMERIC}", leaks[0]
    );
    require!(in &table.path, !columns.is_empty(), "there is no column to learn from: none has numbers, or words that repeat");
    report.list("numbers or dates", numbers);
    report.list("categories", words);
    report.list(&format!("left out as row numbers or ids, unless {NUMERIC} names them"), ids);
    report.list("left out, since their words hardly repeat", useless);
    columns.sort_by_cached_key(|(name, _)| name_key(name));
    Ok(columns)
}

fn is_an_id(name: &str, numbers: &[i64]) -> bool {
    let ends_in_id = ["Id", "ID"].iter().any(|id| name.ends_with(id))
        || [" id", "_id"].iter().any(|id| name.to_lowercase().ends_with(id));
    (ends_in_id || COUNTER_NAMES.split(' ').any(|known| known == name_key(name)))
        && numbers.iter().collect::<HashSet<_>>().len() == numbers.len()
}

/// Rows that were skipped may have left holes.
fn counts_rows(numbers: &[i64]) -> bool {
    let next_in_turn = numbers.windows(2).filter(|pair| pair[0].checked_add(1) == Some(pair[1])).count();
    numbers.is_sorted_by(|a, b| a < b) && 2 * next_in_turn > numbers.len()
}
