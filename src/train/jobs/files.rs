//! Fetching a job's models and adapters, and putting them together.

use std::path::{Path, PathBuf};

use crate::data::DataFiles;
use crate::models::{Architecture, LanguageModel, Progress, Repo, Tokenization, Tokenizer};
use crate::nn::{AdapterInfo, Lora};
use crate::setting::{ADAPTER, MODEL};
use crate::train::{Event, Setup};
use crate::{Error, Result};

impl Setup<'_> {
    /// A model's files, whose downloads are reported.
    pub fn open<'a>(&'a mut self, name: &str) -> Result<Repo<'a>> {
        // A report that cannot be made is no reason to stop a download.
        Ok(Repo::open(name)?.on_progress(|progress| drop((self.report)(progress.into()))))
    }

    /// The files of a data set, whose downloads are reported.
    pub(super) fn data_files(&mut self, first: &PathBuf, more: &[PathBuf]) -> Result<DataFiles> {
        DataFiles::find(&Vec::from_iter([first].into_iter().chain(more)), |progress| {
            drop((self.report)(progress.into()))
        })
    }
}

impl<'a> From<Progress<'a>> for Event<'a> {
    fn from(Progress { model, file, done, total, .. }: Progress<'a>) -> Self {
        Self::Download { model, file, done, total }
    }
}

/// A language model and its LoRA adapters, on disk.
#[derive(Clone)]
pub struct ModelFiles {
    /// The model as the user or the adapters named it.
    pub name: String,
    /// A folder or a GGUF file.
    pub model: PathBuf,
    pub adapter: Option<PathBuf>,
}

impl ModelFiles {
    /// An empty `model` is the one that the adapters name.
    pub fn fetch(
        model: &str,
        adapter: Option<&str>,
        architecture: Architecture,
        mut on_download: impl FnMut(Progress),
    ) -> Result<Self> {
        let adapter = adapter.map(|name| Repo::open(name)?.on_progress(&mut on_download).adapters()).transpose()?;
        let name = model_name(model, adapter.as_deref())?;
        let model = Repo::open(&name)?.on_progress(on_download).language_model_as(architecture)?;
        Ok(Self { name, model, adapter })
    }

    /// Whether the adapters have a tokenizer, special tokens or a chat template of their own.
    pub fn adapter_has_tokenizer(&self) -> bool {
        self.adapter.as_ref().is_some_and(Tokenizer::has_files_in)
    }

    /// The model's, with what the adapters change.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        self.tokenizer_with(Tokenization::default())
    }

    /// [`tokenizer`](Self::tokenizer), by the rules that an earlier run has recorded.
    pub fn tokenizer_with(&self, tokenization: Tokenization) -> Result<Tokenizer> {
        let base = Tokenizer::load_with(&self.model, tokenization)?;
        match self.adapter.as_ref().filter(|_| tokenization.uses_tokenizer_of_adapters) {
            Some(folder) => base.with_files_in(folder),
            None => Ok(base),
        }
    }

    pub fn attach_adapters(&self, model: &mut LanguageModel, allow_other_base: bool) -> Result<Option<Lora>> {
        let Some(folder) = &self.adapter else { return Ok(None) };
        if allow_other_base { model.load_adapters_of_any_base(folder) } else { model.load_adapters(folder) }.map(Some)
    }

    /// Has the model stop at the end tokens that its adapters were trained with, if those are their own.
    pub fn add_stop_tokens(&self, model: &mut LanguageModel, tokenizer: &Tokenizer) {
        if self.adapter_has_tokenizer() {
            let ends = [tokenizer.special_token("eos_token"), tokenizer.end_of_turn().ok().flatten()];
            ends.into_iter().flatten().for_each(|token| model.add_stop_token(token));
        }
    }
}

/// The `given` name, or if that is empty the base model of the adapters in a folder.
pub fn model_name(given: &str, adapter: Option<&Path>) -> Result<String> {
    if !given.is_empty() {
        return Ok(given.to_owned());
    }
    let folder =
        adapter.ok_or_else(|| Error::job(format_args!("give {MODEL}, or an {ADAPTER} that names its base")))?;
    let AdapterInfo { base_model, revision, .. } = AdapterInfo::read(folder)?;
    let name = base_model.ok_or_else(|| Error::file(folder, format_args!("this names no base model; give {MODEL}")))?;
    if Path::new(&name).exists() {
        return Ok(name);
    }
    // A relative path is from where the adapters were trained, which is often a folder above them.
    let absolute = folder.canonicalize().map_err(|error| Error::file(folder, error))?;
    if let Some(path) = absolute.ancestors().skip(1).map(|above| above.join(&name)).find(|path| path.exists()) {
        return Ok(path.to_string_lossy().into_owned());
    }
    let name = revision.map_or(name.clone(), |revision| format!("{name}@{revision}"));
    match Repo::open(&name) {
        Ok(_) => Ok(name),
        Err(error) => Err(Error::file(folder, format_args!("its base model cannot be found; give {MODEL}: {error}"))),
    }
}
