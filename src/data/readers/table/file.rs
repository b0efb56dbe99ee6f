//! The cells of a CSV file, under its header, wherever that is and whatever separates them.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::number::{Decimal, any_number};
use crate::data::DataSource;
use crate::data::examples::check_room;
use crate::data::readers::files::{Contents, JsonRow};
use crate::data::readers::names::folded;
use crate::data::readers::records::Located;
use crate::data::report::some_of;
use crate::error::require;
use crate::{Error, Result};

/// Where they fit a header equally, the later one is taken: a lone column may hold decimal commas.
const SEPARATORS: [u8; 4] = [b',', b'|', b';', b'\t'];
/// The header is among this many rows that are not empty.
const HEADER_SEARCH: usize = 100;
/// The memory that a cell and a row take beyond their text, until they are encoded.
const CELL_BYTES: u64 = 48;
const ROW_BYTES: u64 = 400;

pub struct Table {
    pub path: PathBuf,
    pub header: Vec<String>,
    pub rows: Vec<Row>,
    pub separator: u8,
    /// The number of non-empty rows above the header.
    pub title_rows: usize,
    /// Whether its numbers were numbers in the data, and so have a decimal point.
    pub is_typed: bool,
    /// What was left out of a folder.
    pub notes: Vec<String>,
    /// If it has several.
    files: Vec<PathBuf>,
    /// Whether a space follows each separator, as the header shows.
    is_spaced: bool,
    /// Each column's index, by the `name_key` of its name.
    column_indices: HashMap<String, usize>,
}

pub struct Row {
    /// In a table that is not CSV, the row's number.
    pub line: u64,
    /// Its place among the table's files.
    file: usize,
    /// All the cells' text, and where each one ends.
    text: String,
    ends: Vec<usize>,
}

impl Row {
    fn of_cells<'a>(line: u64, cells: impl Iterator<Item = &'a str>) -> Self {
        let mut row = Self { line, file: 0, text: String::new(), ends: Vec::new() };
        for cell in cells {
            row.text += cell;
            row.ends.push(row.text.len());
        }
        row
    }

    /// A cell's text, untrimmed.
    fn exact_cell(&self, column: usize) -> &str {
        let start = column.checked_sub(1).map_or(Some(&0), |before| self.ends.get(before));
        start.zip(self.ends.get(column)).map_or("", |(&start, &end)| &self.text[start..end])
    }

    /// A cell's text without surrounding spaces, or the quotes that the parser leaves when a space precedes them.
    pub fn cell(&self, column: usize) -> &str {
        let cell = self.exact_cell(column).trim();
        cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell)
    }

    pub fn cells(&self) -> impl Iterator<Item = &str> {
        (0..self.ends.len()).map(|column| self.cell(column))
    }

    fn words(&self) -> usize {
        self.cells().filter(|cell| !cell.is_empty() && any_number(cell).is_none()).count()
    }
}

/// A column's name without case, spaces or underscores, so that its spellings compare equal.
pub fn name_key(name: &str) -> String {
    folded(name).replace(|letter: char| letter.is_whitespace() || letter == '_', "")
}

/// The rows that are not empty, each with its raw text.
#[cfg(feature = "tables")]
fn rows(text: &str, separator: u8) -> impl Iterator<Item = Result<(Row, &str), String>> {
    let mut reader =
        csv::ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text.as_bytes());
    let next = move || {
        let start = reader.position().clone();
        let mut cells = csv::StringRecord::new();
        let found = reader.read_record(&mut cells).map_err(|error| error.to_string());
        let raw = text.get(start.byte() as usize..reader.position().byte() as usize).unwrap_or_default();
        let line = start.line() + raw.bytes().take_while(|&byte| byte == b'\n').count() as u64;
        let ends = (0..cells.len()).filter_map(|column| Some(cells.range(column)?.end)).collect();
        let row = Row { line, file: 0, text: cells.as_slice().to_owned(), ends };
        found.map(|found| found.then_some((row, raw.trim_matches('\n')))).transpose()
    };
    std::iter::from_fn(next).filter(|row| !matches!(row, Ok((row, _)) if row.cells().all(str::is_empty)))
}

#[cfg(not(feature = "tables"))]
fn rows(_: &str, _: u8) -> impl Iterator<Item = Result<(Row, &str), String>> {
    std::iter::once(Err("reading a table needs tilegrad's `tables` feature".into()))
}

/// How much a row looks like the header. The fields are compared in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct HeaderScore {
    wanted_names: usize,
    words: usize,
}

/// Where the header is, if the file is read with `separator`.
struct Header {
    separator: u8,
    row: usize,
    score: HeaderScore,
}

fn find_header(text: &str, separator: u8, wanted: &HashSet<String>) -> Option<Header> {
    let top: Vec<Row> = rows(text, separator).take(HEADER_SEARCH).flatten().map(|(row, _)| row).collect();
    let score = |row: &Row| HeaderScore {
        wanted_names: row.cells().filter(|cell| wanted.contains(&name_key(cell))).count(),
        words: row.words(),
    };
    let (best_index, best) = top.iter().enumerate().rev().max_by_key(|(_, row)| score(row))?;
    // A row of data can hold a wanted name by chance. Then the header is above it, as wide and with more words.
    let is_header = |row: &Row| row.ends.len() == best.ends.len() && row.words() > best.words();
    let row = top[..best_index].iter().position(is_header).unwrap_or(best_index);
    Some(Header { separator, row, score: score(best) })
}

/// Of the separators that give all rows the same width, the one with the most columns. It is for a table of texts whose
/// column names are unknown.
fn consistent_separator(text: &str) -> Option<u8> {
    let width = |separator| {
        let widths: HashSet<usize> =
            rows(text, separator).take(HEADER_SEARCH).flatten().map(|(row, _)| row.ends.len()).collect();
        widths.iter().copied().next().filter(|_| widths.len() == 1)
    };
    SEPARATORS
        .into_iter()
        .filter_map(|separator| Some((separator, width(separator)?)))
        .max_by_key(|(_, width)| *width)
        .map(|(separator, _)| separator)
}

/// The parser reads an open quote on to the next one, and the rows between become one cell. A cell that really has
/// several lines ends with its quote, and its lines do not each look like a row of `width` cells.
fn has_stray_quote(record: &str, separator: u8, width: usize, has_prose: bool) -> bool {
    let bytes = record.as_bytes();
    let mut is_quoted = false;
    let mut at = 0;
    while let Some(distance) = bytes[at..].iter().position(|&byte| byte == b'"') {
        let before = (at + distance).checked_sub(1).map(|before| bytes[before]);
        let after = &bytes[at + distance + 1..];
        at += distance + 1;
        match after.iter().find(|&&byte| byte != b' ') {
            _ if !is_quoted => is_quoted = before.is_none_or(|before| before == separator),
            _ if after.starts_with(b"\"") => at += 1,
            Some(&next) if next != separator => return true,
            _ => is_quoted = false,
        }
    }
    let is_a_row = |line: &str| line.is_empty() || line.bytes().filter(|&byte| byte == separator).count() + 1 == width;
    // A few sentences may have so many commas by chance.
    let lines = record.lines().filter(|line| !line.is_empty());
    let min_lines = if width > 2 && !has_prose { 2 } else { 6 };
    is_quoted || (width > 1 && lines.count() >= min_lines && record.lines().all(is_a_row))
}

impl Table {
    /// Reads a table from its files, or takes it from memory. `wanted` and `has_prose` are for [CSV](Self::parse).
    pub fn open(source: DataSource, wanted: &[&str], has_prose: bool) -> Result<Self> {
        let mut table = Self { is_typed: true, ..Self::empty(source.name(), b',') };
        let files = match source.locate()? {
            Located::Records(records) => {
                for (line, object) in (1..).zip(records.objects()) {
                    table.add_object(line, object)?;
                }
                require!(in source.name(), !table.rows.is_empty(), "it has no rows");
                return Ok(table);
            }
            Located::Files(files) => files,
        };
        let read = |path: &PathBuf| Self::read(path, Contents::open(path)?, wanted, has_prose);
        if let [only] = files.paths() {
            return Ok(Self { notes: files.notes().to_vec(), ..read(only)? });
        }
        let mut separators = HashSet::new();
        let mut with_local_numbers = None;
        for (file, path) in files.paths().iter().enumerate() {
            let part = read(path)?;
            separators.insert((!part.is_typed).then_some(part.separator));
            with_local_numbers = with_local_numbers.or_else(|| part.has_local_numbers().then_some(path));
            table.append(file, part)?;
        }
        if separators.len() > 1 && !has_prose {
            // A column is read with one decimal mark.
            if let Some(path) = with_local_numbers {
                let cause = "its numbers may have another decimal mark than those of the other files, whose format or separator differs";
                return Err(Error::file(path, format_args!("{cause}; save them all alike")));
            }
            table.separator = b',';
        }
        Ok(Self { notes: files.notes().to_vec(), ..table })
    }

    pub fn read(path: &Path, contents: Contents, wanted: &[&str], has_prose: bool) -> Result<Self> {
        let rows = match contents {
            Contents::Text(text) => return Self::parse(path, &text.whole()?, wanted, has_prose),
            Contents::Rows(rows) => rows,
        };
        let mut table = Self { is_typed: true, ..Self::empty(path, b',') };
        let mut bytes = 0;
        let mut checked_bytes = 0;
        for (number, row) in (1..).zip(rows) {
            let row = row?;
            table.add_object(number, &JsonRow::parse(&row.json, path, &row.location)?)?;
            bytes += 2 * row.json.len() as u64 + CELL_BYTES * table.header.len() as u64 + ROW_BYTES;
            if bytes > checked_bytes {
                check_room(bytes).map_err(|cause| table.error(cause))?;
                checked_bytes = bytes + bytes / 2;
            }
        }
        require!(in path, !table.rows.is_empty(), "it has no rows");
        Ok(table)
    }

    /// Whether any number has a comma, or may have a point between its thousands.
    fn has_local_numbers(&self) -> bool {
        let is_local = |cell: &str| {
            let may_be_grouped = self.separator == b';' && cell.contains('.') && Decimal::Comma.parse(cell).is_some();
            may_be_grouped || (cell.contains(',') && any_number(cell).is_some())
        };
        self.rows.iter().flat_map(Row::cells).any(is_local)
    }

    fn empty(path: &Path, separator: u8) -> Self {
        Self {
            path: path.to_owned(),
            header: Vec::new(),
            rows: Vec::new(),
            separator,
            title_rows: 0,
            is_typed: false,
            notes: Vec::new(),
            is_spaced: false,
            files: Vec::new(),
            column_indices: HashMap::new(),
        }
    }

    /// The place of the column `name`, which is added if it is new.
    fn column_or_new(&mut self, name: &str) -> usize {
        *self.column_indices.entry(name_key(name)).or_insert_with(|| {
            self.header.push(name.to_owned());
            self.header.len() - 1
        })
    }

    /// Each key of any object is a column.
    fn add_object(&mut self, line: u64, object: &Value) -> Result<()> {
        let no_object = || self.error(format_args!("row {line} must map each column's name to its cell"));
        let mut cells = Vec::new();
        for (name, value) in object.as_object().ok_or_else(no_object)? {
            let column = self.column_or_new(name);
            cells.resize(cells.len().max(column + 1), None);
            let text = match value {
                Value::Null => String::new(),
                Value::String(text) => text.clone(),
                other => other.to_string(),
            };
            require!(in &self.path, cells[column].replace(text).is_none(), "two columns are named {name:?}");
        }
        self.rows.push(Row::of_cells(line, cells.iter().map(|cell| cell.as_deref().unwrap_or_default())));
        Ok(())
    }

    /// Adds the rows of another `file`. Its columns may be in another order.
    fn append(&mut self, file: usize, part: Self) -> Result<()> {
        let earlier_columns = self.header.len();
        let places = Vec::from_iter(part.header.iter().map(|name| self.column_or_new(name)));
        // JSON leaves out what is missing, but a CSV file names every column.
        let has_the_same = self.header.len() == earlier_columns && places.len() == earlier_columns;
        if !(has_the_same || file == 0 || part.is_typed || self.is_typed) {
            let [own, earlier] = [&part.header[..], &self.header[..earlier_columns]].map(some_of);
            return Err(part.error(format_args!("its columns are {own}, and those of the files before it {earlier}")));
        }
        for row in &part.rows {
            let mut cells = vec![""; self.header.len()];
            for (column, &place) in places.iter().enumerate() {
                cells[place] = part.text(row, column);
            }
            self.rows.push(Row { file, ..Row::of_cells(row.line, cells.into_iter()) });
        }
        if !part.is_typed {
            self.separator = part.separator;
            self.is_typed = false;
        }
        self.title_rows += part.title_rows;
        self.files.push(part.path);
        Ok(())
    }

    /// Reads the CSV table whose header has the `wanted` names. What is above the header is skipped.
    pub fn parse(path: &Path, text: &str, wanted: &[&str], has_prose: bool) -> Result<Self> {
        let wanted = wanted.iter().copied().map(name_key).collect::<HashSet<_>>();
        let headers = SEPARATORS.iter().filter_map(|&separator| find_header(text, separator, &wanted));
        let best = headers.max_by_key(|header| header.score);
        let consistent = if has_prose && wanted.is_empty() { consistent_separator(text) } else { None };
        let (separator, title_rows) = match (consistent, best) {
            (Some(separator), _) => (separator, 0),
            (None, Some(header)) => (header.separator, header.row),
            (None, None) => (b',', 0),
        };
        let count = |byte: u8| text.bytes().filter(|&other| other == byte).count() as u64;
        let bytes = 2 * text.len() as u64 + CELL_BYTES * count(separator) + ROW_BYTES * count(b'\n');
        check_room(bytes).map_err(|cause| Error::file(path, cause))?;
        let mut table = Self { title_rows, ..Self::empty(path, separator) };
        for row in rows(text, separator).skip(title_rows) {
            let (row, raw) = row.map_err(|error| table.error(error))?;
            if raw.contains('\n') && has_stray_quote(raw, separator, table.header.len(), has_prose) {
                let first = row.line;
                let last = row.line + raw.matches('\n').count() as u64;
                return Err(table.error(format_args!(
                    "line {first} opens a quote that runs on over other rows, to line {last}; close or remove it"
                )));
            }
            table.add(row)?;
        }
        table.with_columns_indexed()
    }

    fn with_columns_indexed(mut self) -> Result<Self> {
        for (column, name) in self.header.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            if self.column_indices.insert(name_key(name), column).is_some() {
                let cause = format!("two columns are named {name:?}; the first full row must name each one");
                return Err(self.error(cause));
            }
        }
        Ok(self)
    }

    fn add(&mut self, row: Row) -> Result<()> {
        if self.header.is_empty() {
            self.header = row.cells().map(str::to_owned).collect();
            self.is_spaced = row.exact_cell(1).starts_with(' ');
            // A separator at the end of a line makes no column.
            while self.header.pop_if(|name| name.is_empty()).is_some() {}
            return Ok(());
        }
        let width = self.header.len();
        let line = row.line;
        if row.ends.len() < width || row.cells().skip(width).any(|cell| !cell.is_empty()) {
            return Err(self.error(format_args!(
                "line {line} has {} cells, but the header has {width}: {}. Remove notes below the header, and put \
                 quotes around a cell that holds a {:?}",
                row.ends.len(),
                some_of(&self.header),
                char::from(self.separator)
            )));
        }
        // Files that were joined repeat their header.
        if !self.header.iter().zip(row.cells()).all(|(name, cell)| name == cell) {
            self.rows.push(row);
        }
        Ok(())
    }

    pub fn error(&self, cause: impl Display) -> Error {
        Error::file(&self.path, cause)
    }

    /// Where a row is, for messages.
    pub fn location(&self, row: &Row) -> String {
        let unit = if self.is_typed { "row" } else { "line" };
        let file = self.files.get(row.file).map_or(String::new(), |file| format!(" of {}", file.display()));
        format!("{unit} {}{file}", row.line)
    }

    pub fn column(&self, name: &str) -> Result<usize> {
        let found = self.column_indices.get(&name_key(name)).copied();
        let absent = || self.error(format_args!("there is no column {name:?}, only {}", some_of(&self.header)));
        found.ok_or_else(absent)
    }

    /// A cell of prose, with its spaces and quotes kept, unless a space follows every separator.
    pub fn text<'a>(&self, row: &'a Row, column: usize) -> &'a str {
        if self.is_spaced { row.cell(column) } else { row.exact_cell(column) }
    }

    pub fn texts(&self, column: usize) -> impl Iterator<Item = &str> {
        self.rows.iter().map(move |row| self.text(row, column))
    }

    pub fn cells(&self, column: usize) -> impl Iterator<Item = &str> + Clone {
        self.rows.iter().map(move |row| row.cell(column))
    }
}
