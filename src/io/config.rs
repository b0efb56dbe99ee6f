//! Settings in a JSON file, such as a model's `config.json`.

use std::fmt::Display;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{read_text, write_atomically};
use crate::{Error, Result};

/// The entries of a JSON object, read by name. Every error names the file and the key.
///
/// A key that changes a model's arithmetic should be honoured, or refused with [`only`](Self::only): never ignored.
///
/// ```
/// # use tilegrad::io::Config;
/// let config = Config::parse(r#"{"width": 8, "activation": "relu"}"#)?.with_defaults(r#"{"layers": 2}"#)?;
/// assert_eq!(config.size("width")?, 8);
/// assert_eq!(config.size("layers")?, 2);
/// assert_eq!(config.get::<f64>("dropout")?, None);
/// assert!(config.only("activation", &["gelu".into()]).is_err());
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Config {
    path: PathBuf,
    /// Every entry, unchanged.
    pub entries: Map<String, Value>,
}

impl Config {
    /// The name of the config file in a model's folder.
    pub const FILE: &str = "config.json";

    /// Reads a file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::of(path.as_ref(), &read_text(&path)?)
    }

    /// Reads the text of a file.
    pub fn parse(text: &str) -> Result<Self> {
        Self::of("the configuration".as_ref(), text)
    }

    /// Settings that were derived from the file at `path`, which errors then name.
    pub fn from_entries(path: impl Into<PathBuf>, entries: Map<String, Value>) -> Self {
        Self { path: path.into(), entries }
    }

    /// The file that the settings came from.
    pub fn path(&self) -> &Path {
        &self.path
    }

    fn of(path: &Path, text: &str) -> Result<Self> {
        let damaged = |error| Error::file(path, format_args!("this is damaged or cut short: {error}"));
        Ok(Self { path: path.to_owned(), entries: serde_json::from_str(text).map_err(damaged)? })
    }

    /// Writes the entries to a file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path, |file| writeln!(file, "{:#}", Value::Object(self.entries.clone())))
    }

    /// A copy in which the keys that are absent have their values in `defaults`, the text of a JSON object.
    pub fn with_defaults(&self, defaults: &str) -> Result<Self> {
        let mut all = Self::of(&self.path, defaults)?;
        all.entries.extend(self.entries.clone());
        Ok(all)
    }

    /// Adds a key, or replaces its value.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.entries.insert(name.to_owned(), value.into());
    }

    /// The value of a key, unless it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Some(value) = self.entries.get(name) else { return Ok(None) };
        Option::deserialize(value)
            .map_err(|error| self.error(format_args!("{name} is {value}, which is wrong: {error}")))
    }

    /// [`get`](Self::get), with `default` for a key that is absent. A null is still `None`, as in `transformers`.
    pub fn get_or<T: DeserializeOwned>(&self, name: &str, default: Option<T>) -> Result<Option<T>> {
        if self.entries.contains_key(name) { self.get(name) } else { Ok(default) }
    }

    /// The value of a key that must have one.
    pub fn need<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.get(name)?.ok_or_else(|| self.error(format_args!("{name} is missing or null")))
    }

    /// [`need`](Self::need), with `default` for a key that is absent.
    pub fn need_or<T: DeserializeOwned>(&self, name: &str, default: T) -> Result<T> {
        if self.entries.contains_key(name) { self.need(name) } else { Ok(default) }
    }

    /// A count of 1 or more.
    pub fn size(&self, name: &str) -> Result<usize> {
        self.optional_size(name)?.map_or_else(|| self.need(name), Ok)
    }

    /// A count of 1 or more, unless the key is absent or null.
    pub fn optional_size(&self, name: &str) -> Result<Option<usize>> {
        match self.get(name)? {
            Some(0) => Err(self.error(format_args!("{name} must be 1 or more"))),
            size => Ok(size),
        }
    }

    /// [`size`](Self::size), with `default` for a key that is absent.
    pub fn size_or(&self, name: &str, default: usize) -> Result<usize> {
        if self.entries.contains_key(name) { self.size(name) } else { Ok(default) }
    }

    /// [`optional_size`](Self::optional_size), with `default` for a key that is absent.
    pub fn optional_size_or(&self, name: &str, default: Option<usize>) -> Result<Option<usize>> {
        if self.entries.contains_key(name) { self.optional_size(name) } else { Ok(default) }
    }

    /// Whether a key is true.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    /// The entries of an object within this one. There are none if the key is absent or null.
    pub fn section(&self, name: &str) -> Result<Self> {
        Ok(Self { path: self.path.clone(), entries: self.get(name)?.unwrap_or_default() })
    }

    /// The entries whose names begin with `prefix`, without it: a section of a GGUF file's metadata.
    pub fn after_prefix(&self, prefix: &str) -> Self {
        let own = |(name, value): (&String, &Value)| Some((name.strip_prefix(prefix)?.to_owned(), value.clone()));
        Self { path: self.path.clone(), entries: self.entries.iter().filter_map(own).collect() }
    }

    /// Refuses a key that is neither absent, null nor one of `supported`.
    pub fn only(&self, name: &str, supported: &[Value]) -> Result<()> {
        match (self.entries.get(name).filter(|value| !value.is_null() && !supported.contains(value)), supported) {
            (None, _) => Ok(()),
            (Some(_), []) => Err(self.error(format_args!("{name} is set, which is not supported"))),
            (Some(value), [first, ..]) => {
                Err(self.error(format_args!("{name} is {value}, and only {first} is supported")))
            }
        }
    }

    /// An error about this file.
    pub fn error(&self, message: impl Display) -> Error {
        Error::file(&self.path, message)
    }

    /// Turns an op's invalid-argument error, caused by one of these settings, into one that names this file. Other
    /// errors stay as they are.
    pub fn blamed_for(&self, error: Error) -> Error {
        if let Error::Invalid { op, message, .. } = error { self.error(format_args!("{op}: {message}")) } else { error }
    }
}
