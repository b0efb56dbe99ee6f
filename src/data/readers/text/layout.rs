//! How a file lays its examples out: as JSON, as a table, or not at all.

use std::path::Path;

use serde_json::{Deserializer, Value};

use super::record::FIELDS;
use crate::data::readers::names::extension;
use crate::data::readers::table::file::{Row, Table};
use crate::{Error, Result};

/// Each example's location in the file, for messages, and its fields.
pub type Objects = Vec<(String, Value)>;

/// A file's examples, or `None` for plain text. The extension may mislead, since editors add `.txt`.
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
    let has_prose = true;
    let table = Table::read(path, FIELDS, has_prose)?;
    let object = |row: &Row| {
        let field = |(column, name): (usize, &String)| (name.clone(), table.text(row, column));
        let fields = table.header.iter().enumerate().map(field).collect();
        (format!("line {}", row.line), fields)
    };
    Ok(table.rows.iter().map(object).collect())
}

/// Parses JSON Lines, or any other sequence of objects and arrays of objects.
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
                objects.extend((1..).zip(items).map(|(number, item)| (format!("line {line}, item {number}"), item)))
            }
            Some(value) => objects.push((format!("line {line}"), value)),
        }
    }
}
