//! `*` and `?` in paths, which the shells of Windows leave to the program.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

/// The paths, with each pattern replaced by what it matches, in order of name. A path that exists is no pattern.
pub fn expand<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Result<Vec<PathBuf>> {
    let mut expanded = Vec::new();
    for path in paths {
        match path.to_str() {
            Some(pattern) if pattern.contains(['*', '?']) && !path.exists() => expanded.extend(matches(pattern)?),
            _ => expanded.push(path.clone()),
        }
    }
    Ok(expanded)
}

fn matches(pattern: &str) -> Result<Vec<PathBuf>> {
    let options =
        glob::MatchOptions { case_sensitive: !cfg!(windows), require_literal_leading_dot: true, ..Default::default() };
    // Here a bracket is part of a name, as in `holiday [2024]`, and `**` is no more than `*`.
    let mut letters: Vec<char> = pattern.replace('[', "[[]").chars().collect();
    letters.dedup_by(|next, last| *next == '*' && *last == '*');
    let found = glob::glob_with(&String::from_iter(letters), options).with_context(|| pattern.to_owned())?;
    let found = found.collect::<Result<Vec<_>, _>>()?;
    ensure!(!found.is_empty(), "{pattern}: no file matches this");
    Ok(found)
}
