//! Examples that come from memory, in place of a file.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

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

    /// The objects, in order.
    pub fn objects(&self) -> &[Value] {
        &self.objects
    }
}

/// Where some data is.
#[derive(Clone, Copy, Debug)]
pub enum DataSource<'a> {
    /// A file or a folder.
    Path(&'a Path),
    /// Memory.
    Records(&'a Records),
}

impl<'a> DataSource<'a> {
    /// What a message calls it.
    pub fn name(self) -> &'a Path {
        match self {
            Self::Path(path) => path,
            Self::Records(records) => records.name.as_ref(),
        }
    }
}
