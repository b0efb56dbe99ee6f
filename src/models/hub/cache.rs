//! What `huggingface_hub` keeps on disk, and the environment variables that say where.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::is_hash;
use crate::io::write_atomically;
use crate::{Error, Result};

const COMMIT_DIGITS: usize = 40;

/// The first of these environment variables that is set and not empty.
pub fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.trim().is_empty()))
}

pub fn is_commit(revision: &str) -> bool {
    revision.len() == COMMIT_DIGITS && is_hash(revision)
}

pub fn is_offline() -> bool {
    let value = variable(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]);
    value.is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
}

/// The path in one of these variables, with `~` as the user's home.
fn path_in(names: &[&str]) -> Option<PathBuf> {
    let path = PathBuf::from(variable(names)?);
    match path.strip_prefix("~") {
        Ok(rest) => Some(dirs::home_dir()?.join(rest)),
        Err(_) => Some(path),
    }
}

/// `HF_HOME`, which by default is under `~/.cache` on every system.
fn home() -> Option<PathBuf> {
    let caches = || path_in(&["XDG_CACHE_HOME"]).or_else(|| Some(dirs::home_dir()?.join(".cache")));
    path_in(&["HF_HOME"]).or_else(|| Some(caches()?.join("huggingface")))
}

pub fn token() -> Result<Option<String>> {
    let tidy = |token: String| Some(token.trim_start_matches('\u{feff}').trim().to_owned()).filter(|x| !x.is_empty());
    if let Some(token) = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        return Ok(tidy(token));
    }
    let Some(path) = path_in(&["HF_TOKEN_PATH"]).or_else(|| Some(home()?.join("token"))) else { return Ok(None) };
    match fs::read_to_string(&path) {
        Ok(token) => Ok(tidy(token)),
        // A shared cache may hold someone else's token.
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(None),
        Err(error) => Err(Error::file(path, error)),
    }
}

/// What a repository holds.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Model,
    Dataset,
}

impl Kind {
    /// As it is in the cache's folders and in the hub's addresses.
    pub fn plural(self) -> &'static str {
        if self == Self::Model { "models" } else { "datasets" }
    }
}

/// One repository's folder in the cache.
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn of(kind: Kind, repository: &str) -> Result<Self> {
        let root = path_in(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).or_else(|| Some(home()?.join("hub")));
        let root = root.ok_or_else(|| Error::file(repository, "there is no home folder for the cache; set HF_HOME"))?;
        Ok(Self { folder: root.join(format!("{}--{}", kind.plural(), repository.replace('/', "--"))) })
    }

    /// The commit that `revision` is, or was last found at.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        write(&self.folder.join("refs").join(revision), commit)
    }

    pub fn path(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }

    /// Whether the hub has said that a commit lacks a file.
    pub fn knows_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).exists()
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// The names of all of a commit's files, if the hub has listed them.
    pub fn listing(&self, commit: &str) -> Option<Vec<String>> {
        serde_json::from_slice(&fs::read(self.listing_path(commit)).ok()?).ok()
    }

    /// A cache that cannot be written only costs another request.
    pub fn keep_listing(&self, commit: &str, files: &[String]) {
        let _ = write(&self.listing_path(commit), &serde_json::json!(files).to_string());
    }

    fn listing_path(&self, commit: &str) -> PathBuf {
        self.folder.join(".listings").join(commit)
    }

    /// The cached files of a commit, up to one folder deep.
    pub fn files(&self, commit: &str) -> Vec<String> {
        let within = |folder: &str| {
            let entries = fs::read_dir(self.path(commit, folder)).into_iter().flatten().flatten();
            Vec::from_iter(entries.map(|entry| format!("{folder}{}", entry.file_name().to_string_lossy())))
        };
        within("").into_iter().flat_map(|name| within(&format!("{name}/")).into_iter().chain([name])).collect()
    }

    /// The path of a file, which is downloaded if need be. `download` gets the partial file to resume, and a function
    /// that says whether the blob with a given hash is cached already.
    pub fn fetch(
        &self,
        commit: &str,
        file: &str,
        download: impl FnOnce(&mut File, &dyn Fn(&str) -> bool) -> Result<Download>,
    ) -> Result<Option<PathBuf>> {
        let path = self.path(commit, file);
        let absence_marker = self.absence_marker(commit, file);
        if absence_marker.exists() {
            return Ok(None);
        }
        let blobs = self.folder.join("blobs");
        let flat_name = format!("{commit}-{}", file.replace('/', "--"));
        // The ranks of one job all ask at once. The lock is a file of its own, since the download is renamed.
        let lock = open(&self.folder.join(".locks").join(&flat_name))?;
        // Some network drives have no locks.
        let _ = lock.lock();
        if !path.exists() && !absence_marker.exists() {
            let partial_path = blobs.join(format!("{flat_name}.incomplete"));
            let mut partial = open(&partial_path)?;
            match download(&mut partial, &|hash| blobs.join(hash).exists())? {
                Download::Complete(hash) => {
                    let blob = blobs.join(hash.unwrap_or(flat_name));
                    if !blob.exists() {
                        let renamed = partial.sync_all().and_then(|()| fs::rename(&partial_path, &blob));
                        renamed.map_err(|error| Error::file(&partial_path, error))?;
                    }
                    create_parent(&path)?;
                    link(&blob, &path, file).map_err(|error| Error::file(&path, error))?;
                }
                Download::Absent { is_permanent: true } => write(&absence_marker, "")?,
                Download::Absent { is_permanent: false } => {}
            }
            let _ = fs::remove_file(&partial_path);
        }
        Ok(Some(path).filter(|path| path.exists()))
    }
}

/// How a request for a file has ended.
pub enum Download {
    /// With the hash of its contents, if the hub told it.
    Complete(Option<String>),
    /// `is_permanent` if the hub itself, and not some proxy, said that the commit lacks the file.
    Absent { is_permanent: bool },
}

/// Links a snapshot's file to its blob, so that commits share the files that they have in common.
#[cfg_attr(not(unix), expect(unused_variables))]
fn link(blob: &Path, path: &Path, file: &str) -> std::io::Result<()> {
    let _ = fs::remove_file(path);
    #[cfg(unix)]
    {
        let up = "../".repeat(2 + file.matches('/').count());
        let target = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
        if std::os::unix::fs::symlink(target, path).is_ok() {
            return Ok(());
        }
    }
    fs::hard_link(blob, path).or_else(|_| fs::rename(blob, path))
}

fn open(path: &Path) -> Result<File> {
    create_parent(path)?;
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
        .map_err(|error| Error::file(path, error))
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|error| Error::file(path, error))
}

fn write(path: &Path, text: &str) -> Result<()> {
    create_parent(path)?;
    write_atomically(path, |file| std::io::Write::write_all(file, text.as_bytes()))
}
