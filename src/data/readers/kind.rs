//! Telling what kind of data a path holds.

use std::fs;
use std::path::{Path, PathBuf};

use super::DataSource;
use super::pictures::has_picture_name;
use crate::data::readers::names::extension;
use crate::{Error, Result};

/// A kind of data to classify.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DataKind {
    Arrays,
    Pictures,
    Table,
}

impl DataKind {
    /// Infers the kind from a file's name, or from the names of a folder's files.
    pub fn of(source: DataSource) -> Result<Self> {
        let DataSource::Path(path) = source else { return Ok(Self::Table) };
        if path.is_dir() {
            return Ok(if holds_idx(path) { Self::Arrays } else { Self::Pictures });
        }
        Ok(match &*extension(path) {
            "csv" | "tsv" | "tab" | "txt" => Self::Table,
            kind @ ("xlsx" | "xls" | "ods" | "numbers" | "parquet") => {
                return Err(Error::file(path, format_args!(".{kind} files are not read; save the table as CSV")));
            }
            _ if has_picture_name(path) => Self::Pictures,
            _ => Self::Arrays,
        })
    }
}

/// Whether there is an IDX file in any of the places that `Dataset::load` looks in.
fn holds_idx(folder: &Path) -> bool {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let nested = entries(folder.into()).map(|child| child.path().join("raw"));
    let mut files = [folder.into(), folder.join("raw")].into_iter().chain(nested).flat_map(entries);
    files.any(|file| file.file_name().to_string_lossy().to_lowercase().trim_end_matches(".gz").ends_with("ubyte"))
}
