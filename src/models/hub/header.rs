//! Refusing a GGUF file by its header, before it is downloaded.

use super::{Remote, Repo};
use crate::io::Gguf;
use crate::models::{Architecture, LanguageModel, Tokenizer};
use crate::{Error, Result};

impl Repo<'_> {
    /// Fails if the model in these `parts` is not supported. Other faults are left for the download to retry or report.
    pub(super) fn check_header(&self, parts: &[String], architecture: Architecture) -> Result<()> {
        let Some(Remote { client: Some(client), commit: Some(commit), .. }) = &self.remote else { return Ok(()) };
        if parts.iter().all(|part| self.on_disk(part).is_some()) {
            return Ok(());
        }
        let open = |part: &str| client.open(commit, part).map_err(|cause| Error::file(&self.name, cause));
        let Some(file) = Gguf::read_headers(parts, open)? else { return Ok(()) };
        let metadata = file.metadata.clone();
        LanguageModel::check_gguf(file, architecture)?;
        Tokenizer::check_gguf(&metadata)
    }
}
