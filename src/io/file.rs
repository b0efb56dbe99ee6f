//! Reading whole files, and replacing them in one step.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Component, Path, PathBuf};

use super::partial::PartialFile;
use crate::{Error, Result};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path).map_err(|error| Error::file(path, error))?;
    check_start(path, &bytes).map(|()| bytes)
}

/// Fails if a file that starts with these bytes has no contents of its own.
pub fn check_start(path: &Path, bytes: &[u8]) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::file(path, "this is a Git LFS pointer; fetch the file itself with `git lfs pull`"));
    }
    if bytes.is_empty() { Err(Error::file(path, "the file is empty")) } else { Ok(()) }
}

/// The path of `name` in `folder`. The name may come from another file, so one that leads outside is an error.
pub fn path_within(folder: impl AsRef<Path>, name: &str) -> Result<PathBuf> {
    if name.is_empty() || !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(Error::file(folder, format_args!("{name:?} is not the name of a file within it")));
    }
    Ok(folder.as_ref().join(name))
}

/// Where to write `name` in `folder`, which is made if need be. A link of that name is removed: a model's folder
/// often links to another's files, which must not be written through.
pub fn path_to_write(folder: impl AsRef<Path>, name: &str) -> Result<PathBuf> {
    let path = path_within(&folder, name)?;
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent).map_err(|error| Error::file(folder, error))?;
    }
    if path.is_symlink() {
        remove_file(&path)?;
    }
    Ok(path)
}

/// Removes a file, if there is one.
pub fn remove_file(path: impl AsRef<Path>) -> Result<()> {
    match fs::remove_file(&path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(Error::file(path, error)),
        _ => Ok(()),
    }
}

/// Why a file's contents could not be unpacked.
pub fn explain(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "cut short: the file ends before its data does".to_owned(),
        io::ErrorKind::OutOfMemory => "out of memory: there is no room to unpack it".to_owned(),
        _ => format!("damaged: {error}"),
    }
}

/// Replaces the file at `path` with what `write` writes, so that a crash leaves the old file or the new one.
///
/// The new file is written beside the old one, under a name that ends in `.partial`. One that a killed process
/// has left there is removed.
pub fn write_atomically(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<()> {
    let path = path.as_ref();
    // Renaming onto a link or a device would replace it rather than write to it.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    if cfg!(target_family = "wasm") || (target.exists() && !target.is_file()) {
        return Err(Error::file(path, "cannot be written: it is not an ordinary file"));
    }
    let replace = || {
        let partial = PartialFile::create(&target)?;
        if let Ok(old) = fs::metadata(&target) {
            // Some file systems have no permissions to keep.
            let _ = partial.file.set_permissions(old.permissions());
        }
        let mut file = BufWriter::new(partial.file.try_clone()?);
        write(&mut file)?;
        file.into_inner()?;
        partial.finish(&target)
    };
    replace().map_err(|error| Error::file(path, format_args!("cannot be written: {error}")))
}

/// [`write_atomically`], for contents that are computed as they are written, and that may fail for reasons of their own.
pub fn write_in_pieces(path: &Path, write: impl FnOnce(&mut BufWriter<File>) -> Result<()>) -> Result<()> {
    let mut own_error = None;
    let outcome = write_atomically(path, |file| {
        write(file).map_err(|error| {
            let cause = io::Error::other(error.to_string());
            own_error = Some(error).filter(|error| !matches!(error, Error::Io { .. }));
            cause
        })
    });
    own_error.map_or(outcome, Err)
}
