//! How a file lays its examples out: as JSON, as a table, or not at all.

use std::path::Path;

use serde_json::{Deserializer, Value};

use super::numbers::keep_spelling;
use super::record::FIELDS;
use crate::data::readers::names::extension;
use crate::data::readers::table::file::{Row, Table};
use crate::models::Tokenization;
use crate::{Error, Result};

/// Each example's location in the file, for messages, and its fields.
pub type Objects = Vec<(String, Value)>;

/// A file's examples, or `None` for plain text. The extension may mislead, since editors add `.txt`.
pub fn objects(path: &Path, text: &str, tokenization: Tokenization) -> Result<Option<Objects>> {
    let as_written = |mut value: Value, source: &str| {
        if tokenization.keeps_number_spelling {
            keep_spelling(&mut value, source);
        }
        value
    };
    let table = || rows(path, |row| as_written(row, "")).map(Some);
    let opening: String = text.chars().filter(|letter| !letter.is_whitespace()).take(3).collect();
    match &*extension(path) {
        "csv" | "tsv" => table(),
        kind if ["jsonl", "ndjson", "json"].contains(&kind) || opening.trim_start_matches('[').starts_with("{\"") => {
            json(text, as_written).map(Some).map_err(|cause| Error::file(path, cause))
        }
        _ if text.lines().filter(|line| !line.trim().is_empty()).take(5).any(is_a_header) => table(),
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

fn rows(path: &Path, finish: impl Fn(Value) -> Value) -> Result<Objects> {
    let has_prose = true;
    let table = Table::read(path, FIELDS, has_prose)?;
    let object = |row: &Row| {
        let field = |(column, name): (usize, &String)| (name.clone(), table.text(row, column));
        let fields = table.header.iter().enumerate().map(field).collect();
        (format!("line {}", row.line), finish(fields))
    };
    Ok(table.rows.iter().map(object).collect())
}

/// Parses JSON Lines, or any other sequence of objects and arrays of objects. `finish` gets each with its source.
fn json(text: &str, finish: impl Fn(Value, &str) -> Value) -> Result<Objects, String> {
    let mut values = Deserializer::from_str(text).into_iter::<Value>();
    let mut objects = Vec::new();
    let mut line = 1;
    let mut counted = 0;
    loop {
        let start = text.len() - text[values.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        let value = values.next().transpose();
        let value = value.map_err(|error| format!("the example at line {line} is not JSON: {error}"))?;
        match value.map(|value| finish(value, &text[start..values.byte_offset()])) {
            None => return Ok(objects),
            Some(Value::Array(items)) => {
                objects.extend((1..).zip(items).map(|(number, item)| (format!("line {line}, item {number}"), item)))
            }
            Some(value) => objects.push((format!("line {line}"), value)),
        }
    }
}
