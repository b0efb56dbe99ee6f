//! How a file lays its examples out: as JSON, as a table, or not at all.

use std::path::Path;

use serde_json::{Deserializer, Value};

use super::record::FIELDS;
use crate::data::names::extension;
use crate::data::readers::table::file::{Row, Table};
use crate::{Error, Result};

/// Each example's fields, and where it is.
pub type Objects = Vec<(String, Value)>;

/// `None` for plain text. The name of a file may not tell, since editors add `.txt`.
pub fn objects(path: &Path, text: &str) -> Result<Option<Objects>> {
    let opening: String = text.chars().filter(|letter| !letter.is_whitespace()).take(3).collect();
    match &*extension(path) {
        "csv" | "tsv" => rows(path).map(Some),
        kind if ["jsonl", "ndjson", "json"].contains(&kind) || opening.trim_start_matches('[').starts_with("{\"") => {
            json(text).map(Some).map_err(|cause| Error::file(path, cause))
        }
        _ if text.lines().filter(|line| !line.trim().is_empty()).take(5).any(is_a_header) => rows(path).map(Some),
        _ => Ok(None),
    }
}

/// Whether a line is names of columns, of which two or more are fields of an example.
fn is_a_header(line: &str) -> bool {
    let names: Vec<String> =
        line.split([',', ';', '\t', '|']).map(|name| name.trim().trim_matches('"').to_lowercase()).collect();
    names.iter().all(|name| !name.contains(' '))
        && names.iter().filter(|name| FIELDS.contains(&name.as_str())).count() > 1
}

fn rows(path: &Path) -> Result<Objects> {
    let table = Table::read(path, FIELDS, true)?;
    let object = |row: &Row| {
        let cell = |column| table.text(row, column);
        (
            format!("line {}", row.line),
            table.header.iter().enumerate().map(|(column, name)| (name.clone(), cell(column))).collect(),
        )
    };
    Ok(table.rows.iter().map(object).collect())
}

/// Objects one after another, or in a list.
fn json(text: &str) -> Result<Objects, String> {
    let mut values = Deserializer::from_str(text).into_iter::<Value>();
    let mut objects = Vec::new();
    let mut line = 1;
    let mut counted = 0;
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        match values.next().transpose().map_err(|error| format!("the example at line {line} is not JSON: {error}"))? {
            None => return Ok(objects),
            Some(Value::Array(items)) => {
                objects.extend((1..).zip(items).map(|(place, item)| (format!("line {line}, item {place}"), item)))
            }
            Some(value) => objects.push((format!("line {line}"), value)),
        }
    }
}
