//! Reading whole files, and replacing them in one step.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::{Error, Result};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path).map_err(|error| Error::file(path, error))?;
    if bytes.starts_with(b"version https://git-lfs") {
        return Err(Error::file(path, "this is a Git LFS pointer; fetch the file itself with `git lfs pull`"));
    }
    if bytes.is_empty() { Err(Error::file(path, "the file is empty")) } else { Ok(bytes) }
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
/// The new file is written beside the old one, under a name that ends in `.partial`.
pub fn write_atomically(
    path: impl AsRef<Path>,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    let path = path.as_ref();
    // Renaming onto a link or a device would replace it rather than write to it.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    if cfg!(target_family = "wasm") || (target.exists() && !target.is_file()) {
        return Err(Error::file(path, "cannot be written: it is not an ordinary file"));
    }
    let mut partial = target.clone().into_os_string();
    partial.push(format!(".{}-{}.partial", std::process::id(), WRITES.fetch_add(1, Relaxed)));
    let replace = || {
        let mut file = BufWriter::new(File::create(&partial)?);
        if let Ok(old) = fs::metadata(&target) {
            // Some file systems have no permissions to keep.
            let _ = file.get_ref().set_permissions(old.permissions());
        }
        write(&mut file)?;
        file.into_inner()?.sync_all()?;
        fs::rename(&partial, &target)
    };
    replace().map_err(|error| {
        let _ = fs::remove_file(&partial);
        Error::file(path, format_args!("cannot be written: {error}"))
    })
}
