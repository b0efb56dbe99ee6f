//! `*` and `?` in paths, which the shells of Windows leave to the program.

use std::path::{Path, PathBuf};

use crate::error::require;
use crate::{Error, Result};

/// What `path` matches, in order of name, if it is a pattern. A path that exists is no pattern.
pub fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    match path.to_str() {
        Some(pattern) if pattern.contains(['*', '?']) && !path.exists() => matches(pattern),
        _ => Ok(vec![path.to_owned()]),
    }
}

fn matches(pattern: &str) -> Result<Vec<PathBuf>> {
    let options =
        glob::MatchOptions { case_sensitive: !cfg!(windows), require_literal_leading_dot: true, ..Default::default() };
    // Here a bracket is part of a name, as in `holiday [2024]`, and `**` is no more than `*`.
    let mut letters: Vec<char> = pattern.replace('[', "[[]").chars().collect();
    letters.dedup_by(|next, last| *next == '*' && *last == '*');
    let found = glob::glob_with(&String::from_iter(letters), options).map_err(|error| Error::file(pattern, error))?;
    let found = found.collect::<Result<Vec<_>, _>>().map_err(|error| Error::file(pattern, error))?;
    require!(in pattern, !found.is_empty(), "no file matches this");
    Ok(found)
}
