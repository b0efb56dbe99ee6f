//! Telling what kind of data a path holds.

use std::fs;
use std::path::{Path, PathBuf};

use super::DataSource;
use super::files::{FileKind, names_in};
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
            return Ok(if holds_idx(path) {
                Self::Arrays
            } else if holds_only_tables(path) {
                Self::Table
            } else {
                Self::Pictures
            });
        }
        Ok(match (&*extension(path), FileKind::by_name(path)) {
            (kind @ ("xlsx" | "xls" | "ods" | "numbers"), _) => {
                return Err(Error::file(path, format_args!(".{kind} files are not read; save the table as CSV")));
            }
            (_, Some(_)) => Self::Table,
            _ if has_picture_name(path) => Self::Pictures,
            _ => Self::Arrays,
        })
    }
}

/// A folder of images may have a table of their labels too.
fn holds_only_tables(folder: &Path) -> bool {
    let mut has_table = false;
    for name in names_in(folder).flatten() {
        if has_picture_name(name.as_ref()) {
            return false;
        }
        has_table |= FileKind::by_name(name.as_ref()).is_some_and(|kind| kind != FileKind::Document);
    }
    has_table
}

/// Whether there is an IDX file in any of the places that `Dataset::load` looks in.
fn holds_idx(folder: &Path) -> bool {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let nested = entries(folder.into()).map(|child| child.path().join("raw"));
    let mut files = [folder.into(), folder.join("raw")].into_iter().chain(nested).flat_map(entries);
    files.any(|file| file.file_name().to_string_lossy().to_lowercase().trim_end_matches(".gz").ends_with("ubyte"))
}
