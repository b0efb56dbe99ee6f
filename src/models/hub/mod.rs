//! Finding a model's files on disk, or fetching them from the Hugging Face hub into the cache that `transformers`
//! uses too.

mod cache;
mod choice;
mod client;
mod header;
mod refusal;
mod verify;

use std::fmt;
use std::path::{Path, PathBuf};

use super::multimodal::text_part;
use super::{Architecture, GENERATION_FILE, Start, Tokenizer, built_in_decoder};
use crate::io::{self, Config, Gguf};
use crate::nn::{Lora, Weights};
use crate::setting::{ADAPTER, MODEL};
use crate::{DType, Device, Error, Result};
use cache::{Cache, Kind};
use choice::gguf_parts;
use client::{Client, Listing, Retry};

/// The extensions of weights that are not read: pickles, and those of other frameworks.
const OTHER_WEIGHTS: [&str; 7] = [".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx"];

/// How far a download has got.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The model, as it was named.
    pub model: &'a str,
    /// The file's name in its repository.
    pub file: &'a str,
    /// The bytes on disk so far.
    pub done: u64,
    /// The file's size, if the hub has told it.
    pub total: Option<u64>,
}

/// The files of one model: a folder, or one commit of a repository on the hub.
///
/// A file is downloaded when it is first asked for, and checked against its hash. A branch is looked up once, and
/// if the hub is out of reach, the cached files are used. The cache, the token and the hub's address are found as
/// `huggingface_hub` finds them.
///
/// ```no_run
/// let mut repo = tilegrad::models::Repo::open("timm/resnet18.a1_in1k")?;
/// let weights = repo.file("model.safetensors")?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub struct Repo<'a> {
    name: String,
    /// `None` for a folder or a file.
    remote: Option<Remote>,
    /// What follows the colon in `NAME:Q4_K_M`.
    tag: Option<String>,
    on_progress: Box<dyn FnMut(Progress) + 'a>,
}

struct Remote {
    cache: Cache,
    /// `None` when offline.
    client: Option<Client>,
    revision: String,
    commit: Option<String>,
    /// Whether the revision is a branch or a tag that the hub has yet to be asked about.
    may_have_moved: bool,
}

impl<'a> Repo<'a> {
    /// `name` is a folder or a GGUF file, or else a name on the hub. That may go on with `@` and a branch, tag or
    /// commit, and end with `:` and the quantisation or the name of one of its GGUF files. Of a repository that
    /// has only GGUF files, the default is Q4_K_M.
    pub fn open(name: &str) -> Result<Self> {
        let path = Path::new(name);
        let (address, tag) = match name.rsplit_once(':') {
            Some((address, tag)) if !path.exists() && !is_windows_path(name) => (address, Some(tag)),
            _ => (name, None),
        };
        let repo =
            |remote| Self { name: name.to_owned(), remote, tag: tag.map(Into::into), on_progress: Box::new(|_| {}) };
        if path.is_dir() || (path.exists() && Gguf::is_gguf(path)) {
            return Ok(repo(None));
        }
        if path.exists() {
            return Err(Error::file(name, "this is a file, and not GGUF; give the folder that holds it"));
        }
        if Gguf::is_gguf(address) {
            return Err(Error::file(name, "there is no such file; one on the hub is named as in OWNER/NAME:Q4_K_M"));
        }
        let remote = Remote::at(Kind::Model, address)?;
        let not_a_name = || no_such_model(name, "it is not a hub name such as distilbert/distilgpt2");
        Ok(repo(Some(remote.ok_or_else(not_a_name)?)))
    }

    /// The data set on the hub that is named as `OWNER/NAME[@REVISION]`, if `name` has that form.
    pub fn open_dataset(name: &str) -> Result<Option<Self>> {
        let repo =
            |remote| Self { name: name.to_owned(), remote: Some(remote), tag: None, on_progress: Box::new(|_| {}) };
        Ok(Remote::at(Kind::Dataset, name)?.map(repo))
    }

    /// The names of all the files of a repository on the hub.
    pub fn files(&mut self) -> Result<Vec<String>> {
        self.files_or_cached("list of files", |cached| !cached.is_empty())
    }

    /// If the hub is out of reach, they are those that the cache knows of, provided that these `suffice`.
    fn files_or_cached(&mut self, wanted: &str, suffice: impl Fn(&[String]) -> bool) -> Result<Vec<String>> {
        let Some(remote) = &mut self.remote else { return Err(self.missing_file(wanted)) };
        // Choosing among only the files that were fetched could give other ones than the hub does.
        let known = |commit: &String| remote.cache.listing(commit).unwrap_or_else(|| remote.cache.files(commit));
        let cached = remote.commit.as_ref().map(known).unwrap_or_default();
        match remote.client.as_ref().map(|client| client.listing(&remote.revision)) {
            Some(Ok(Listing { commit, files })) => {
                if remote.may_have_moved {
                    remote.cache.set_commit(&remote.revision, &commit)?;
                }
                remote.cache.keep_listing(&commit, &files);
                remote.commit = Some(commit);
                remote.may_have_moved = false;
                Ok(files)
            }
            Some(Err(cause)) if !suffice(&cached) => Err(no_such_model(&self.name, cause)),
            None if cached.is_empty() => Err(self.missing_file(wanted)),
            _ => {
                remote.client = None;
                Ok(cached)
            }
        }
    }

    /// Has `report` called as each download begins, and as it goes on.
    #[must_use]
    pub fn on_progress(self, report: impl FnMut(Progress) + 'a) -> Self {
        Self { on_progress: Box::new(report), ..self }
    }

    /// The path of a file, such as `config.json` or `1_Pooling/config.json`.
    pub fn file(&mut self, file: &str) -> Result<PathBuf> {
        self.optional_file(file)?.ok_or_else(|| self.missing_file(file))
    }

    /// The path of a file, if the model has it. Offline, a file that is not in the cache counts as absent.
    pub fn optional_file(&mut self, file: &str) -> Result<Option<PathBuf>> {
        io::path_within(&self.name, file)?;
        self.find_commit(file)?;
        if let Some(path) = self.on_disk(file) {
            return Ok(Some(path));
        }
        let Some(Remote { cache, client: Some(client), commit: Some(commit), .. }) = &self.remote else {
            return Ok(None);
        };
        cache.fetch(commit, file, |partial, cached| {
            let report = |done, total| (self.on_progress)(Progress { model: &self.name, file, done, total });
            client.download(commit, file, partial, cached, report).map_err(|cause| Error::file(&self.name, cause))
        })
    }

    /// [`optional_file`](Self::optional_file), for one whose absence changes a result. Offline, it is an error unless
    /// the cache has the file or knows that the model lacks it.
    pub fn deciding_file(&mut self, file: &str) -> Result<Option<PathBuf>> {
        match (self.optional_file(file)?, &self.remote) {
            (None, Some(Remote { cache, client: None, commit: Some(commit), .. }))
                if !cache.knows_absent(commit, file) =>
            {
                Err(self.missing_file(file))
            }
            (found, _) => Ok(found),
        }
    }

    /// Resolves the revision to a commit, with a request for `file`.
    fn find_commit(&mut self, file: &str) -> Result<()> {
        let is_cached = self.on_disk(file).is_some();
        let Some(remote) = self.remote.as_mut().filter(|remote| remote.may_have_moved) else { return Ok(()) };
        let Some(client) = &remote.client else { return Ok(()) };
        let retry = if is_cached { Retry::Never } else { Retry::WithBackoff };
        match client.commit(&remote.revision, file, retry) {
            Ok(commit) => {
                if remote.commit.as_ref() != Some(&commit) {
                    remote.cache.set_commit(&remote.revision, &commit)?;
                }
                remote.commit = Some(commit);
            }
            Err(cause) if is_cached => {
                log::warn!("using the files of {} in the cache: {cause}", self.name);
                remote.client = None;
            }
            Err(cause) => return Err(no_such_model(&self.name, cause)),
        }
        remote.may_have_moved = false;
        Ok(())
    }

    /// The folder, once it holds `model.safetensors` or all its shards: what [`Weights`] reads.
    pub fn weights(&mut self) -> Result<PathBuf> {
        self.find_commit(if self.on_disk(Config::FILE).is_some() { Config::FILE } else { Weights::FILE })?;
        let sharded = self.on_disk(Weights::INDEX_FILE).is_some() && self.on_disk(Weights::FILE).is_none();
        if !sharded && let Some(path) = self.optional_file(Weights::FILE)? {
            return Ok(folder_of(path));
        }
        let Some(index) = self.optional_file(Weights::INDEX_FILE)? else {
            // For a local folder, `Weights::open` gives the better error.
            return if self.remote.is_none() {
                Ok(self.name.clone().into())
            } else {
                Err(self.missing_file(Weights::FILE))
            };
        };
        for shard in Weights::shard_names(&index)? {
            self.file(&shard)?;
        }
        Ok(folder_of(index))
    }

    /// The folder, once it holds what [`Tokenizer::load`] reads.
    pub fn tokenizer(&mut self) -> Result<PathBuf> {
        let [tokenizer, extras @ ..] = Tokenizer::FILES;
        let [vocab, added_tokens] = Tokenizer::VOCAB_FILES;
        let has_only_vocab = self.optional_file(tokenizer)?.is_none() && self.optional_file(vocab)?.is_some();
        let extras = [&extras[..], &[Tokenizer::TOOL_TEMPLATE_FILE]].concat();
        let folder = if has_only_vocab {
            self.file_with_extras(vocab, &[&extras[..], &[added_tokens]].concat())?
        } else {
            self.file_with_extras(tokenizer, &extras)?
        };
        self.named_templates()?;
        Ok(folder)
    }

    /// Fetches the named chat templates. `transformers` saves them beside a default one, so most models need no listing.
    fn named_templates(&mut self) -> Result<()> {
        let Some(remote) = &self.remote else { return Ok(()) };
        let usual = Tokenizer::FILES.into_iter().chain([Tokenizer::TOOL_TEMPLATE_FILE]);
        if usual.filter(|file| Tokenizer::is_template_file(file)).all(|file| self.on_disk(file).is_none()) {
            return Ok(());
        }
        let files = remote.listing().unwrap_or_else(|cause| {
            log::warn!("{} may have more chat templates, which are not fetched: {cause}", self.name);
            Vec::new()
        });
        for file in files.iter().filter(|file| Tokenizer::is_template_file(file)) {
            self.optional_file(file)?;
        }
        Ok(())
    }

    /// The GGUF file, or the folder once it holds a [`LanguageModel`](super::LanguageModel) and its tokenizer. A model
    /// that is not supported is refused before its weights are fetched.
    pub fn language_model(&mut self) -> Result<PathBuf> {
        self.language_model_as(built_in_decoder)
    }

    /// [`language_model`](Self::language_model), for an architecture of your own.
    pub fn language_model_as(&mut self, architecture: Architecture) -> Result<PathBuf> {
        let path = self.config_and_tokenizer(architecture);
        match path.and_then(|path| if path.is_dir() { self.weights() } else { Ok(path) }) {
            Err(_) if self.needs_default_gguf() => self.gguf_file(None, architecture),
            outcome => outcome,
        }
    }

    /// Fetches only the config and the tokenizer, which is enough for a dry run. A GGUF file is fetched whole.
    pub fn without_weights(&mut self, architecture: Architecture) -> Result<PathBuf> {
        let outcome = self.config_and_tokenizer(architecture);
        if self.needs_default_gguf() { self.gguf_file(None, architecture) } else { outcome }
    }

    /// Whether no tag is given, and the weights are only in GGUF files. There may be a config beside those.
    fn needs_default_gguf(&self) -> bool {
        let has_weights = [Weights::FILE, Weights::INDEX_FILE].iter().any(|file| self.on_disk(file).is_some());
        self.tag.is_none() && !has_weights && has_only_gguf(&self.listed_files())
    }

    /// The files of a repository on the hub, as far as they are known.
    fn listed_files(&self) -> Vec<String> {
        self.remote.as_ref().and_then(|remote| remote.listing().ok()).unwrap_or_default()
    }

    /// The folder that holds them, or the GGUF file that is named.
    fn config_and_tokenizer(&mut self, architecture: Architecture) -> Result<PathBuf> {
        if let Some(tag) = self.tag.clone() {
            return self.gguf_file(Some(&tag), architecture);
        }
        if Path::new(&self.name).is_file() {
            return Ok(self.name.clone().into());
        }
        let [lora_config, _] = Lora::FILES;
        if self.on_disk(Config::FILE).is_none() && self.on_disk(lora_config).is_some() {
            return Err(Error::file(&self.name, holds_adapters()));
        }
        if self.on_disk(Config::FILE).is_none()
            && let Some(file) = first_gguf_in(&self.name)
        {
            return Err(Error::file(
                &self.name,
                format_args!("this holds GGUF files; name one, such as {}", file.display()),
            ));
        }
        let folder = self.file_with_extras(Config::FILE, &[GENERATION_FILE])?;
        let config = Config::load(folder.join(Config::FILE))?;
        let (config, _) = text_part(config)?;
        architecture(&config, Start::unloaded(DType::F16, &Device::cpu())).map_err(|error| config.blamed_for(error))?;
        self.tokenizer()
    }

    /// The first part of the GGUF file that `tag` picks, once all its parts are here.
    fn gguf_file(&mut self, tag: Option<&str>, architecture: Architecture) -> Result<PathBuf> {
        let files = self.files_or_cached(tag.unwrap_or("GGUF file"), |cached| gguf_parts(cached, tag).is_ok())?;
        let parts = gguf_parts(&files, tag).map_err(|cause| Error::file(&self.name, cause))?;
        self.check_header(&parts, architecture)?;
        let mut paths = parts.iter().map(|part| self.file(part)).collect::<Result<Vec<_>>>()?;
        Ok(paths.swap_remove(0))
    }

    /// The folder, once it holds what [`Lora::load`] reads, and any tokenizer, chat templates and generation settings
    /// that were saved with the adapters.
    pub fn adapters(&mut self) -> Result<PathBuf> {
        if Path::new(&self.name).is_file() {
            return Err(Error::file(&self.name, "adapters are read from a folder, as `finetune` and peft write it"));
        }
        let [config, weights] = Lora::FILES;
        self.file(config)?;
        if self.on_disk(weights).is_none() && self.on_disk("adapter_model.bin").is_some() {
            let cause = "only safetensors are read; save adapter_model.bin again with safe_serialization=True";
            return Err(Error::file(&self.name, cause));
        }
        let was_usable = self.on_disk(weights).is_some();
        let folder = folder_of(self.file(weights)?);
        self.extras(&[&Tokenizer::FILES[..], &[Tokenizer::TOOL_TEMPLATE_FILE, GENERATION_FILE]].concat(), was_usable)?;
        self.named_templates()?;
        Ok(folder)
    }

    /// The folder, once it holds `file` and those of `extras` that the model has.
    fn file_with_extras(&mut self, file: &str, extras: &[&str]) -> Result<PathBuf> {
        let was_usable = self.on_disk(file).is_some() && self.on_disk(Weights::FILE).is_some();
        let folder = folder_of(self.file(file)?);
        self.extras(extras, was_usable)?;
        Ok(folder)
    }

    /// Fetches those of `extras` that the model has. It `was_usable` if the cache had its other files already.
    fn extras(&mut self, extras: &[&str], was_usable: bool) -> Result<()> {
        match extras.iter().try_for_each(|extra| self.optional_file(extra).map(drop)) {
            // Whatever filled the cache did without the extras, so a hub that is out of reach need not stop us.
            Err(error) if was_usable => log::warn!("using the files in the cache: {error}"),
            outcome => outcome?,
        }
        Ok(())
    }

    fn on_disk(&self, file: &str) -> Option<PathBuf> {
        let path = match &self.remote {
            Some(remote) => remote.cache.path(remote.commit.as_ref()?, file),
            None => Path::new(&self.name).join(file),
        };
        Some(path).filter(|path| path.exists())
    }

    fn missing_file(&self, file: &str) -> Error {
        match &self.remote {
            None if Path::new(&self.name).is_file() => Error::file(
                &self.name,
                "a GGUF file serves only as a language model; give a folder or a name on the hub",
            ),
            None => Error::file(Path::new(&self.name).join(file), "this is missing"),
            Some(remote @ Remote { client: Some(_), .. }) => match remote.listing() {
                Ok(files) => Error::file(&self.name, why_missing(file, &files)),
                Err(cause) => {
                    let lacks = refusal::lacks(file);
                    Error::file(&self.name, format_args!("{lacks}, and its other files are not known: {cause}"))
                }
            },
            Some(_) => no_such_model(
                &self.name,
                format!(
                    "the cache has no whole copy (no {file}), and HF_HUB_OFFLINE is set or the hub is out of reach"
                ),
            ),
        }
    }
}

impl Remote {
    /// `None` unless `address` is a name on the hub, with or without a revision.
    fn at(kind: Kind, address: &str) -> Result<Option<Self>> {
        let (repository, revision) = address.split_once('@').unwrap_or((address, "main"));
        if !is_safe_name(repository) || repository.split('/').count() > 2 || !is_safe_name(revision) {
            return Ok(None);
        }
        let cache = Cache::of(kind, repository)?;
        let client = if cache::is_offline() { None } else { Some(Client::new(kind, repository, cache::token()?)) };
        Ok(Some(Self {
            may_have_moved: !cache::is_commit(revision),
            commit: cache.commit(revision),
            revision: revision.to_owned(),
            cache,
            client,
        }))
    }

    /// The names of the commit's files. With no hub to ask, they are those in the cache.
    fn listing(&self) -> Result<Vec<String>, String> {
        let Some(commit) = &self.commit else { return Ok(Vec::new()) };
        if let Some(files) = self.cache.listing(commit) {
            return Ok(files);
        }
        // A revision that is yet to be resolved means that the hub has failed already.
        let Some(client) = self.client.as_ref().filter(|_| !self.may_have_moved) else {
            return Ok(self.cache.files(commit));
        };
        let Listing { files, .. } = client.listing(commit)?;
        self.cache.keep_listing(commit, &files);
        Ok(files)
    }
}

impl fmt::Debug for Repo<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Repo({})", self.name)
    }
}

fn has_only_gguf(files: &[String]) -> bool {
    let has_weights = files.iter().any(|file| [Weights::FILE, Weights::INDEX_FILE].contains(&&**file));
    !has_weights && files.iter().any(Gguf::has_gguf_extension)
}

/// That a repository lacks `file`, and what it has in its place among its `files`.
fn why_missing(file: &str, files: &[String]) -> String {
    let [lora_config, _] = Lora::FILES;
    if file == Config::FILE && files.iter().any(|other| other == lora_config) {
        return holds_adapters();
    }
    let lacks = refusal::lacks(file);
    let is_other_weights =
        |other: &&String| OTHER_WEIGHTS.iter().any(|ending| other.ends_with(ending)) && *other != "training_args.bin";
    let has_safetensors = files.iter().any(|other| other.ends_with(".safetensors"));
    match files.iter().filter(is_other_weights).min_by_key(|other| !other.ends_with(".bin")) {
        _ if has_only_gguf(files) => format!("{lacks}: it has GGUF files, which serve only as a language model"),
        Some(other) if file.ends_with(".safetensors") || !has_safetensors => format!(
            "{lacks}: its weights are in {other}, and only safetensors and GGUF are read; convert it with \
             save_pretrained, or name a revision that has safetensors, as in NAME@refs/pr/1"
        ),
        _ => lacks,
    }
}

fn holds_adapters() -> String {
    format!("this holds adapters, not a whole model; give it as {ADAPTER}, and the model that they adapt as {MODEL}")
}

fn no_such_model(name: &str, reason: impl fmt::Display) -> Error {
    Error::file(name, format_args!("there is no such folder, and {reason}"))
}

fn folder_of(mut path: PathBuf) -> PathBuf {
    path.pop();
    path
}

/// Whether it has a backslash or begins with a drive, whose colon starts no tag.
fn is_windows_path(name: &str) -> bool {
    name.contains('\\') || matches!(name.as_bytes(), [drive, b':', ..] if drive.is_ascii_alphabetic())
}

/// Whether this is safe as a part of both a path and a URL.
fn is_safe_name(name: &str) -> bool {
    let allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
    name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed))
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

fn first_gguf_in(folder: &str) -> Option<PathBuf> {
    let files = Path::new(folder).read_dir().ok()?.filter_map(|entry| Some(entry.ok()?.path()));
    files.filter(|file| Gguf::has_gguf_extension(file)).min()
}
