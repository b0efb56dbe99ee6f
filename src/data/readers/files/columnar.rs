//! The rows of Parquet and Arrow files, as JSON. From there on they are read just as JSON Lines are.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::{Array, RecordBatch, StructArray};
use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_schema::ArrowError;
use bytes::Bytes;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::errors::ParquetError;
use parquet::file::metadata::RowGroupMetaData;
use parquet::file::reader::{ChunkReader, Length};

use super::cells::first_rows_as_json;
use super::json::JsonRow;
use crate::error::{require, without_panicking};
use crate::{Error, Interrupt, Result};

/// The most rows in a file. A few kilobytes can hold billions that are alike.
const MAX_ROWS: u64 = 1 << 27;
/// The most that is unpacked at once: a page of Parquet, or a batch of its rows.
const MAX_UNPACKED_BYTES: u64 = 512 << 20;
const USUAL_BATCH_BYTES: u64 = 64 << 20;
const MAX_BATCH_ROWS: u64 = 1024;

type Rows = Box<dyn Iterator<Item = Result<JsonRow>>>;
type Batches = Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>>>;

pub fn parquet_rows(path: &Path, file: File) -> Result<Rows> {
    let pages = CheckedPages(Arc::new(file));
    let builder = guarded(path, || ParquetRecordBatchReaderBuilder::try_new(pages.clone()))?;
    let groups = builder.metadata().row_groups();
    let rows = groups.iter().fold(0, |sum: u64, group| sum.saturating_add(group.num_rows().unsigned_abs()));
    check_rows(path, rows)?;
    let mut row_bytes = 1;
    for group in groups {
        row_bytes = row_bytes.max(guarded(path, || pages.bytes_of_a_row(group))?);
    }
    require!(in path, row_bytes <= MAX_UNPACKED_BYTES, "a row of it is past the limit of 128 MiB");
    let batch_rows = (USUAL_BATCH_BYTES / row_bytes).clamp(1, MAX_BATCH_ROWS) as usize;
    Ok(rows_of(path, Box::new(guarded(path, || builder.with_batch_size(batch_rows).build())?)))
}

pub fn arrow_file_rows(path: &Path, file: File) -> Result<Rows> {
    Ok(rows_of(path, Box::new(guarded(path, || FileReader::try_new_buffered(file, None))?)))
}

pub fn arrow_stream_rows(path: &Path, stream: impl Read + 'static) -> Result<Rows> {
    Ok(rows_of(path, Box::new(guarded(path, || StreamReader::try_new_buffered(stream, None))?)))
}

fn check_rows(path: &Path, rows: u64) -> Result<()> {
    require!(in path, rows <= MAX_ROWS, "its {rows} rows are past the limit of {MAX_ROWS} for one file");
    Ok(())
}

/// Runs a step of a reader, which panics on some damaged files.
fn guarded<T, E: Display>(path: &Path, step: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let outcome = without_panicking(step).and_then(|outcome| outcome.map_err(|error| error.to_string()));
    outcome.map_err(|cause| Error::file(path, format_args!("it is damaged, cut short or too large to unpack: {cause}")))
}

fn rows_of(path: &Path, batches: Batches) -> Rows {
    let mut reader = RowReader { path: path.to_owned(), batches, unread: None, rows: 0 };
    let mut ready = Vec::new().into_iter();
    Box::new(std::iter::from_fn(move || {
        if ready.len() == 0 {
            match reader.more_rows() {
                Ok(rows) => ready = rows.into_iter(),
                Err(error) => return Some(Err(error)),
            }
        }
        ready.next().map(Ok)
    }))
}

struct RowReader {
    path: PathBuf,
    batches: Batches,
    /// The rest of the latest batch.
    unread: Option<StructArray>,
    /// How many have been given.
    rows: u64,
}

impl RowReader {
    /// There are none at the end.
    fn more_rows(&mut self) -> Result<Vec<JsonRow>> {
        Interrupt::check()?;
        let path = &self.path;
        let batch = loop {
            if let Some(batch) = self.unread.take().filter(|batch| !batch.is_empty()) {
                break batch;
            }
            let Some(batch) = guarded(path, || self.batches.next().transpose())? else { return Ok(Vec::new()) };
            check_rows(path, self.rows.saturating_add(batch.num_rows() as u64))?;
            self.unread = Some(batch.into());
        };
        let texts = guarded(path, || first_rows_as_json(&batch))?;
        self.unread = Some(batch.slice(texts.len(), batch.len() - texts.len()));
        let mut rows = Vec::new();
        for json in texts {
            self.rows += 1;
            let too_long = || Error::file(path, format_args!("row {} is past the limit of 128 MiB", self.rows));
            let json = json.ok_or_else(too_long)?;
            rows.push(JsonRow { location: format!("row {}", self.rows), json });
        }
        Ok(rows)
    }
}

/// A Parquet file that refuses a page that is too large. The reader would allocate whatever its header claims.
#[derive(Clone)]
struct CheckedPages(Arc<File>);

impl CheckedPages {
    /// The unpacked size of the page at `start`, if there is one. In Thrift's compact form, a header starts with the type and that
    /// size, each a tag and a zigzag varint.
    fn page_bytes(&self, start: u64) -> Result<u64, ParquetError> {
        const NEXT_FIELD_IS_I32: u8 = 0x15;
        let mut header = Vec::new();
        self.0.get_read(start)?.take(16).read_to_end(&mut header)?;
        let [NEXT_FIELD_IS_I32, _, NEXT_FIELD_IS_I32, size @ ..] = &header[..] else { return Ok(0) };
        Ok(prost::encoding::decode_varint(&mut &size[..]).map_or(0, |zigzag| zigzag / 2))
    }

    /// About the most that a row of `group` takes in memory. Any value may be as large as its column's whole dictionary.
    fn bytes_of_a_row(&self, group: &RowGroupMetaData) -> Result<u64, ParquetError> {
        const BYTES_PER_VALUE: u64 = 8;
        let rows = group.num_rows().unsigned_abs().max(1);
        let mut bytes: u64 = 0;
        for column in group.columns() {
            let stored = column.uncompressed_size().max(column.unencoded_byte_array_data_bytes().unwrap_or(0));
            let values = column.num_values().unsigned_abs().saturating_mul(BYTES_PER_VALUE);
            let dictionary = column.dictionary_page_offset().map(|start| self.page_bytes(start.unsigned_abs()));
            let mean = stored.unsigned_abs().saturating_add(values) / rows;
            bytes = bytes.saturating_add(mean.max(dictionary.transpose()?.unwrap_or(0)));
        }
        Ok(bytes)
    }
}

impl Length for CheckedPages {
    fn len(&self) -> u64 {
        Length::len(&*self.0)
    }
}

impl ChunkReader for CheckedPages {
    type T = BufReader<File>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        // The footer's length is read this way too.
        let is_footer = start.saturating_add(8) >= self.len();
        let bytes = if is_footer { 0 } else { self.page_bytes(start)? };
        if bytes > MAX_UNPACKED_BYTES || crate::data::examples::check_room(2 * bytes).is_err() {
            return Err(ParquetError::General(format!("a page claims {bytes} bytes")));
        }
        self.0.get_read(start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.0.get_bytes(start, length)
    }
}
