//! Where examples come from: files, or memory.

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::files::DataFiles;
use crate::Result;

/// JSON objects, each of which is an example for a language model or a row of a table. A clone shares them.
///
/// Only the name is serialised, so that a checkpoint holds none of the data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Records {
    name: String,
    #[serde(skip)]
    objects: Arc<[Value]>,
}

impl Records {
    /// `name` is what messages call them, in place of a file's path.
    pub fn new(name: impl Into<String>, objects: impl IntoIterator<Item = Value>) -> Self {
        Self { name: name.into(), objects: objects.into_iter().collect() }
    }

    pub(super) fn name(&self) -> &Path {
        self.name.as_ref()
    }

    /// The objects, in order.
    pub fn objects(&self) -> &[Value] {
        &self.objects
    }
}

/// Where some data is.
#[derive(Clone, Copy, Debug)]
pub enum DataSource<'a> {
    /// A name as [`DataFiles::find`] takes it.
    Path(&'a Path),
    /// Files that have been found.
    Files(&'a DataFiles),
    /// Memory.
    Records(&'a Records),
}

impl<'a> DataSource<'a> {
    /// What a message calls it.
    pub fn name(self) -> &'a Path {
        match self {
            Self::Path(path) => path,
            Self::Files(files) => files.name(),
            Self::Records(records) => records.name(),
        }
    }

    pub(super) fn locate(self) -> Result<Located<'a>> {
        Ok(match self {
            Self::Path(path) => Located::Files(Cow::Owned(DataFiles::find(&[path], |_| {})?)),
            Self::Files(files) => Located::Files(Cow::Borrowed(files)),
            Self::Records(records) => Located::Records(records),
        })
    }
}

pub(super) enum Located<'a> {
    Files(Cow<'a, DataFiles>),
    Records(&'a Records),
}
