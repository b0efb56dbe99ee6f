//! The rows of some data, one at a time, and the record that each is.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::columns::{Columns, no_such_column};
use super::fields::FIELDS;
use super::numbers::keep_spelling;
use super::question::question_of;
use super::record::{Form, Record};
use crate::data::Question;
use crate::data::readers::files::{Contents, FileKind, JsonRow};
use crate::data::readers::records::Located;
use crate::data::readers::table::file::Table;
use crate::io::Parsed;
use crate::io::text::TextChunks;
use crate::{Error, Result};

/// Where a row is, for messages.
#[derive(Clone, Debug)]
pub struct Place {
    pub path: Arc<Path>,
    pub location: String,
}

impl Place {
    pub fn error(&self, cause: impl Display) -> Error {
        Error::file(&self.path, format_args!("{}: {cause}", self.location))
    }

    /// With its file's name, unless that is the name of all the `data`.
    pub fn within(&self, data: &Path) -> String {
        if *self.path == *data {
            self.location.clone()
        } else {
            format!("{} of {}", self.location, self.path.display())
        }
    }
}

pub struct Row {
    pub place: Place,
    pub kind: RowKind,
    pub text: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RowKind {
    Json,
    /// A document, or its last part.
    Document,
    /// The next row has more of it.
    PartOfDocument,
}

/// How rows become records.
#[derive(Clone, Debug)]
pub struct RowReader {
    pub columns: Columns,
    pub keeps_number_spelling: bool,
    /// Whether each row is a prompt to answer, and not an answer to learn.
    pub reads_questions: bool,
}

impl RowReader {
    /// Gives `take` each row of `data`, in order.
    pub fn read(&self, data: &Located, mut take: impl FnMut(Row) -> Result<()>) -> Result<()> {
        let mut unseen = Vec::from_iter(self.columns.sources());
        let mut last_object = None;
        let mut watch = |row: Row| {
            if row.kind == RowKind::Json && has_only_nulls(&row.text) {
                return Ok(());
            }
            if !unseen.is_empty() && row.kind == RowKind::Json {
                let object = parse(&row.place, &row.text)?;
                unseen.retain(|column| self.columns.absent_from(&object).any(|absent| absent == *column));
                last_object = Some((row.place.clone(), object));
            }
            take(row)
        };
        match data {
            Located::Files(files) => files.paths().iter().try_for_each(|path| self.read_file(path, &mut watch))?,
            Located::Records(records) => {
                let path = Arc::from(records.name());
                for (number, object) in (1..).zip(records.objects()) {
                    watch(json_row(
                        &path,
                        JsonRow { location: format!("example {number}"), json: object.to_string() },
                    ))?;
                }
            }
        }
        match unseen.first().zip(last_object) {
            Some((column, (place, object))) => no_such_column(column, &object).map_err(|cause| place.error(cause)),
            None => Ok(()),
        }
    }

    fn read_file(&self, path: &Path, take: &mut impl FnMut(Row) -> Result<()>) -> Result<()> {
        let shared = Arc::from(path);
        let wanted = Vec::from_iter(FIELDS.iter().copied().chain(self.columns.sources()));
        let text = match Contents::open(path)? {
            Contents::Rows(mut rows) => return rows.try_for_each(|row| take(json_row(&shared, row?))),
            Contents::Text(text) => text,
        };
        let mut first_lines = text.peek().lines().filter(|line| !line.trim().is_empty()).take(5);
        let is_a_table = FileKind::by_name(path) == Some(FileKind::Csv)
            || !self.columns.is_empty()
            || first_lines.any(|line| is_a_header(line, &wanted));
        if !is_a_table {
            return read_document(shared, text, take);
        }
        let has_prose = true;
        let table = Table::parse(path, &text.whole()?, &wanted, has_prose)?;
        for row in &table.rows {
            let field = |(column, name): (usize, &String)| (name.clone(), table.text(row, column).into());
            let json = Value::Object(Map::from_iter(table.header.iter().enumerate().map(field))).to_string();
            take(json_row(&shared, JsonRow { location: table.location(row), json }))?;
        }
        Ok(())
    }

    pub fn record(&self, row: &Row) -> Result<Record> {
        if self.reads_questions {
            return Ok(Form::Question(Arc::new(self.question(row)?)).into());
        }
        match row.kind {
            RowKind::Json => self.with_object(row, Record::read),
            kind => Ok(Form::Document { text: row.text.clone(), is_finished: kind == RowKind::Document }.into()),
        }
    }

    pub fn question(&self, row: &Row) -> Result<Question> {
        let Place { path, location } = &row.place;
        if row.kind != RowKind::Json {
            return Err(Error::file(
                path,
                "it has no examples; give JSON Lines, Parquet or CSV with `prompt` or `messages`",
            ));
        }
        let mut question =
            self.with_object(row, |object| question_of(object, format!("{}: {location}", path.display())))?;
        // A reward may ask for a column by either name.
        if !self.columns.is_empty()
            && let Value::Object(own) = parse(&row.place, &row.text)?
        {
            for (name, value) in own {
                question.fields.entry(name).or_insert(value);
            }
        }
        Ok(question)
    }

    fn with_object<T>(&self, Row { place, text, .. }: &Row, read: impl FnOnce(&Value) -> Parsed<T>) -> Result<T> {
        let renamed = (!self.columns.is_empty()).then(|| self.columns.apply(text));
        let json = renamed.as_ref().unwrap_or(text);
        let mut object = parse(place, json)?;
        if self.keeps_number_spelling {
            keep_spelling(&mut object, json);
        }
        let with_likelier_cause = |cause| {
            let original = parse(place, text).unwrap_or_default();
            let absent = self.columns.absent_from(&original).next();
            absent.map_or(Err(cause), |column| no_such_column(column, &original))
        };
        read(&object).or_else(with_likelier_cause).map_err(|cause| place.error(cause))
    }
}

fn parse(place: &Place, json: &str) -> Result<Value> {
    JsonRow::parse(json, &place.path, &place.location)
}

/// As an empty row of a table has, once it is exported.
fn has_only_nulls(json: &str) -> bool {
    serde_json::from_str::<BTreeMap<String, ()>>(json).is_ok_and(|cells| !cells.is_empty())
}

fn json_row(path: &Arc<Path>, JsonRow { location, json }: JsonRow) -> Row {
    Row { place: Place { path: path.clone(), location }, kind: RowKind::Json, text: json }
}

fn read_document(path: Arc<Path>, mut chunks: TextChunks, take: &mut impl FnMut(Row) -> Result<()>) -> Result<()> {
    let place = Place { path, location: "its text".into() };
    while let Some(text) = chunks.next_chunk()? {
        let kind = if chunks.peek().is_empty() { RowKind::Document } else { RowKind::PartOfDocument };
        take(Row { place: place.clone(), kind, text })?;
    }
    Ok(())
}

/// Whether a line is names of columns, of which two or more are `wanted`.
fn is_a_header(line: &str, wanted: &[&str]) -> bool {
    let names: Vec<String> = line
        .split([',', ';', '\t', '|'])
        .take(1 << 10)
        .map(|name| name.trim().trim_matches('"').to_lowercase())
        .collect();
    names.iter().all(|name| !name.contains(' '))
        && names.iter().filter(|name| wanted.contains(&name.as_str())).count() > 1
}
