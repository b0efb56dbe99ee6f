//! Fetching a job's models and adapters.

use std::path::PathBuf;

use crate::Result;
use crate::models::{Architecture, Progress, Repo};
use crate::train::{Event, Setup};

impl Setup<'_> {
    /// A model's files, whose downloads are reported.
    pub fn open<'a>(&'a mut self, name: &str) -> Result<Repo<'a>> {
        // A report that cannot be made is no reason to stop a download.
        Ok(Repo::open(name)?.on_progress(|progress| drop((self.report)(progress.into()))))
    }
}

impl<'a> From<Progress<'a>> for Event<'a> {
    fn from(Progress { model, file, done, total, .. }: Progress<'a>) -> Self {
        Self::Download { model, file, done, total }
    }
}

/// A language model and its LoRA adapters, on disk.
pub struct ModelFiles {
    /// A folder or a GGUF file.
    pub model: PathBuf,
    pub adapter: Option<PathBuf>,
}

impl ModelFiles {
    pub fn fetch(
        model: &str,
        adapter: Option<&str>,
        architecture: Architecture,
        mut on_download: impl FnMut(Progress),
    ) -> Result<Self> {
        let model = Repo::open(model)?.on_progress(&mut on_download).language_model_as(architecture)?;
        let adapter = adapter.map(|name| Repo::open(name)?.on_progress(on_download).adapters()).transpose()?;
        Ok(Self { model, adapter })
    }
}
