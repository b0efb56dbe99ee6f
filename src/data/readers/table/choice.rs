//! Choosing the feature columns.

use std::collections::HashSet;

use super::columns::Encoding;
use super::file::name_key;
use super::parser::TableParser;
use super::{Split, TableOptions};
use crate::Result;
use crate::data::DataReport;
use crate::error::require;
use crate::setting::{IGNORE, NUMERIC};

/// The usual names of a column of row numbers, as `name_key` spells them, besides those that end in the word `id`.
const COUNTER_NAMES: &str = "# id index idx row rowid rownum rownumber no no. nr sno serial record line unnamed:0";

/// The feature columns and their encodings, sorted by name, so that their order in the file does not matter.
pub fn feature_columns(
    parser: &TableParser,
    split: &Split,
    options: &TableOptions,
    report: &mut DataReport,
) -> Result<Vec<(String, Encoding)>> {
    let table = &parser.table;
    let find = |names: &[String]| names.iter().map(|name| table.column(name)).collect::<Result<HashSet<_>>>();
    let ignored = find(&options.ignore)?;
    let categorical = find(&options.categorical)?;
    let numeric = find(&options.numeric)?;
    let mut columns = Vec::new();
    let mut numbers = Vec::new();
    let mut categories = Vec::new();
    let mut ids = Vec::new();
    let mut useless = Vec::new();
    let mut leaks = Vec::new();
    for (column, name) in table.header.iter().enumerate() {
        if column == split.target || ignored.contains(&column) {
            continue;
        }
        let has_given_type = categorical.contains(&column) || numeric.contains(&column);
        let whole_numbers = table
            .cells(column)
            .map(|cell| cell.parse::<i64>().ok())
            .collect::<Option<Vec<_>>>()
            .filter(|_| !has_given_type);
        // A column with no name is the row numbers that pandas and R write.
        if name.is_empty() || whole_numbers.as_ref().is_some_and(|all| is_an_id(name, all)) {
            ids.push(name);
            continue;
        }
        if split.is_sorted_by_target && whole_numbers.is_some_and(|all| counts_rows(&all)) {
            leaks.push(name);
        }
        let encoding = Encoding::decide(parser, column, &split.rows.train, categorical.contains(&column))?;
        match encoding {
            Some(Encoding::Number { .. }) => numbers.push(name),
            Some(Encoding::Categories(_)) => categories.push(name),
            None => useless.push(name),
        }
        if let Some(encoding) = encoding {
            columns.push((name.clone(), encoding));
        }
    }
    require!(
        in &table.path, leaks.is_empty() || columns.len() == 1,
        "{:?} numbers the rows, which are sorted by the target, so it would leak the target; name it in {IGNORE}, \
         or if it is a real feature, in {NUMERIC}", leaks[0]
    );
    require!(in &table.path, !columns.is_empty(), "there is no column to learn from: none has numbers, or words that repeat");
    report.list("numbers or dates", numbers);
    report.list("categories", categories);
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

/// Whether the numbers rise, mostly by 1. Skipped rows may have left holes.
fn counts_rows(numbers: &[i64]) -> bool {
    let consecutive = numbers.windows(2).filter(|pair| pair[0].checked_add(1) == Some(pair[1])).count();
    numbers.is_sorted_by(|a, b| a < b) && 2 * consecutive > numbers.len()
}
