//! A file that is being written beside its target, and that goes away unless it is finished.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

const ENDING: &str = ".partial";
/// How much of a folder is searched, so that filling a large one does not take quadratic time.
const MAX_SEARCHED: usize = 4096;

/// This process's partial files.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// `TARGET.PROCESS-COUNT.partial`. Its writer holds a lock on it, which the operating system releases however the
/// process ends. So one that is not locked has been abandoned.
pub struct PartialFile {
    path: PathBuf,
    pub file: File,
}

impl PartialFile {
    /// Starts one, and removes those of the same `target` that have been abandoned.
    pub fn create(target: &Path) -> io::Result<Self> {
        static WRITES: AtomicU64 = AtomicU64::new(0);
        remove_abandoned(target);
        loop {
            let mut path = target.as_os_str().to_owned();
            path.push(format!(".{}-{}{ENDING}", std::process::id(), WRITES.fetch_add(1, Relaxed)));
            let partial = Self::register(path.into())?;
            // Some network drives have no locks.
            let _ = partial.file.lock();
            // Until it was locked, another writer could take it for abandoned.
            if partial.path.try_exists()? {
                return Ok(partial);
            }
        }
    }

    fn register(path: PathBuf) -> io::Result<Self> {
        let mut unfinished = UNFINISHED.lock();
        let file = File::create(&path)?;
        unfinished.push(path.clone());
        Ok(Self { path, file })
    }

    /// Puts it in the place of `target`.
    pub fn finish(self, target: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(&self.path, target)
    }
}

impl Drop for PartialFile {
    fn drop(&mut self) {
        let mut unfinished = UNFINISHED.lock();
        let _ = fs::remove_file(&self.path);
        unfinished.retain(|path| *path != self.path);
    }
}

/// Removes this process's partial files, and ends it. Their writers wait meanwhile.
#[cfg(feature = "cli")]
pub fn discard_and_exit(status: u8) -> ! {
    let unfinished = UNFINISHED.lock();
    for path in unfinished.iter() {
        let _ = fs::remove_file(path);
    }
    std::process::exit(status.into())
}

fn remove_abandoned(target: &Path) {
    let Some(name) = target.file_name() else { return };
    let Ok(entries) = fs::read_dir(target.with_file_name(".")) else { return };
    for entry in entries.take(MAX_SEARCHED).flatten() {
        if is_partial_of(name, &entry.file_name())
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn is_partial_of(target: &OsStr, name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    let rest = name.strip_prefix(&*target.to_string_lossy());
    let numbers = rest.and_then(|rest| rest.strip_prefix('.')?.strip_suffix(ENDING)?.split_once('-'));
    numbers.is_some_and(|(process, count)| process.parse::<u32>().is_ok() && count.parse::<u64>().is_ok())
}
