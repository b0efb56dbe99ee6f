//! The rows of a large data set, in a temporary file from which any one can be read. Parquet and gzip can only be read in order.

use std::fs::File;
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use super::rows::{Place, Row, RowKind};
use crate::error::require;
use crate::{Error, Result};

/// Each takes a few dozen bytes of memory.
const MAX_ROWS: usize = 1 << 27;
const KINDS: [RowKind; 3] = [RowKind::Json, RowKind::Document, RowKind::PartOfDocument];

/// What comes before a row's location and text: its kind, its file's number, and the sizes of those two.
type Header = [u32; 4];

#[derive(Debug)]
pub struct Spool {
    /// It has no name, so the system removes it however the process ends.
    file: Mutex<File>,
    starts: Vec<u64>,
    paths: Vec<Arc<Path>>,
    /// Of all the rows' text.
    pub checksum: u32,
}

pub struct SpoolWriter {
    file: BufWriter<File>,
    starts: Vec<u64>,
    paths: Vec<Arc<Path>>,
    len: u64,
    checksum: flate2::Crc,
}

fn failure(error: io::Error) -> Error {
    let cause =
        format_args!("a large data set needs room for a copy here, or in the folder that TMPDIR names: {error}");
    Error::file(std::env::temp_dir(), cause)
}

impl SpoolWriter {
    pub fn new() -> Result<Self> {
        let file = BufWriter::with_capacity(1 << 20, tempfile::tempfile().map_err(failure)?);
        Ok(Self { file, starts: Vec::new(), paths: Vec::new(), len: 0, checksum: flate2::Crc::new() })
    }

    pub fn add(&mut self, place: &Place, kind: RowKind, text: &str) -> Result<()> {
        require!(in &place.path, self.starts.len() < MAX_ROWS, "the data is past the limit of {MAX_ROWS} examples");
        require!(in &place.path, self.starts.try_reserve(1).is_ok(), "out of memory: there are too many examples");
        if self.paths.last() != Some(&place.path) {
            self.paths.push(place.path.clone());
        }
        let header: Header = [kind as usize, self.paths.len() - 1, place.location.len(), text.len()].map(|x| x as u32);
        self.starts.push(self.len);
        for bytes in [bytemuck::cast_slice(&header), place.location.as_bytes(), text.as_bytes()] {
            self.file.write_all(bytes).map_err(failure)?;
            self.len += bytes.len() as u64;
        }
        self.checksum.update(text.as_bytes());
        Ok(())
    }

    /// Adds a document in parts of about `part_bytes`, each of which but the first starts at white space if there is any.
    pub fn add_document(&mut self, place: &Place, mut text: &str, is_finished: bool, part_bytes: usize) -> Result<()> {
        while text.len() > part_bytes + part_bytes / 2 {
            let end = (part_bytes..text.len()).find(|&end| text.is_char_boundary(end)).unwrap_or(text.len());
            let space = text[..end].rfind(char::is_whitespace).filter(|&space| space > end / 2);
            let (part, rest) = text.split_at(space.unwrap_or(end));
            self.add(place, RowKind::PartOfDocument, part)?;
            text = rest;
        }
        self.add(place, if is_finished { RowKind::Document } else { RowKind::PartOfDocument }, text)
    }

    pub fn finish(self) -> Result<Spool> {
        let file = self.file.into_inner().map_err(|error| failure(error.into_error()))?;
        Ok(Spool { file: Mutex::new(file), starts: self.starts, paths: self.paths, checksum: self.checksum.sum() })
    }
}

impl Spool {
    pub fn len(&self) -> usize {
        self.starts.len()
    }

    pub fn row(&self, index: usize) -> Result<Row> {
        let mut file = self.file.lock();
        let mut header = Header::default();
        file.seek(SeekFrom::Start(self.starts[index])).map_err(failure)?;
        file.read_exact(bytemuck::cast_slice_mut(&mut header)).map_err(failure)?;
        let [kind, path, location_bytes, text_bytes] = header;
        let mut read = |bytes: u32| io::read_to_string(Read::by_ref(&mut *file).take(bytes.into())).map_err(failure);
        let place = Place { path: self.paths[path as usize].clone(), location: read(location_bytes)? };
        Ok(Row { place, kind: KINDS[kind as usize], text: read(text_bytes)? })
    }
}
