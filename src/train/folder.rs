//! A run's folder, which one run at a time may write to.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::{Metrics, TaskInfo, card};
use crate::error::require;
pub(super) use crate::io::CHECKPOINT;
use crate::nn::{Lora, Weights};
use crate::setting::{OUT, OVERWRITE, RESUME};
use crate::{Error, Result, io};

const METRICS: &str = "metrics.csv";
const METRICS_START: &str = "epoch,step,loss,";
/// The files that make a language model. Saving one replaces or removes them all.
pub const WHOLE_MODEL: [&str; 8] = [
    Weights::FILE,
    "config.json",
    "tokenizer.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
];

pub struct Folder {
    pub path: PathBuf,
    created: bool,
    may_replace: bool,
    /// Files that an earlier run exported, to be removed once this run has something to replace them.
    outdated: Vec<String>,
    /// The operating system releases the lock however the process ends. Some network drives have no locks.
    lock: Option<File>,
}

impl Folder {
    /// Makes and locks the folder. Another run's files in it are an error, unless that is to be resumed or overwritten.
    pub fn claim(path: &Path, resume: bool, overwrite: bool) -> Result<Self> {
        let name = path.display();
        let created = !path.exists();
        require!(created || path.is_dir(), "{} is a file; give a folder", OUT.set_to(&name));
        require!(
            !resume || path.join(CHECKPOINT).exists(),
            "cannot resume: {name} holds no {CHECKPOINT}; leave out {RESUME} to start a run"
        );
        fs::create_dir_all(path).map_err(|error| Error::file(path, error))?;
        let lock = match lock(path) {
            Err(TryLockError::WouldBlock) => {
                return Err(Error::job(format_args!("another run is writing to {name} now; choose another {OUT}")));
            }
            outcome => outcome.ok(),
        };
        let found = [CHECKPOINT, METRICS].into_iter().find(|file| path.join(file).exists());
        if let Some(file) = found.filter(|_| !resume && !overwrite) {
            let resume = if file == CHECKPOINT { format!("{RESUME} to go on with that run, ") } else { String::new() };
            return Err(Error::job(format_args!(
                "{name} already holds {file}; pass {resume}{OVERWRITE} to replace it, or another {OUT}"
            )));
        }
        // Remove the files that a killed run left half written.
        for entry in fs::read_dir(path).map_err(|error| Error::file(path, error))?.flatten() {
            let file = entry.file_name().to_string_lossy().into_owned();
            let mut outputs = [CHECKPOINT, METRICS, card::FILE].into_iter().chain(WHOLE_MODEL).chain(Lora::FILES);
            if file.ends_with(".partial") && outputs.any(|output| file.starts_with(output)) {
                let _ = fs::remove_file(entry.path());
            }
        }
        // A folder that cannot be written is better found now than after an epoch.
        let probe = path.join(format!("{METRICS}.partial"));
        File::create(&probe).and_then(|_| fs::remove_file(&probe)).map_err(|error| Error::file(path, error))?;
        Ok(Self { path: path.to_owned(), created, may_replace: resume || overwrite, outdated: Vec::new(), lock })
    }

    /// Checks that exporting `files` will overwrite only what a run wrote, and will leave a single model in the folder.
    /// `earlier` are the files of the run that is here, if it can be read. With `keeps_earlier`, that run is being
    /// resumed. `source` is the folder of the model that is being fine-tuned.
    pub fn check_can_export(
        &mut self,
        files: &[String],
        earlier: Option<&[String]>,
        keeps_earlier: bool,
        source: Option<&Path>,
    ) -> Result<()> {
        let has_our_metrics =
            fs::read(self.path.join(METRICS)).is_ok_and(|table| table.starts_with(METRICS_START.as_bytes()));
        let is_the_source = source.is_some_and(|source| source.canonicalize().ok() == self.path.canonicalize().ok());
        let mut replaced: Vec<&str> = files.iter().map(String::as_str).chain([CHECKPOINT, METRICS]).collect();
        if files.iter().any(|file| file == "tokenizer.json") {
            replaced.extend(WHOLE_MODEL);
        }
        let is_ours = |file: &str| match (file, earlier) {
            (METRICS, _) => has_our_metrics,
            (_, Some(earlier)) => file == CHECKPOINT || earlier.iter().any(|other| other == file),
            (_, None) => has_our_metrics && replaced.contains(&file),
        };
        // Replacing a symlink loses nothing. A model that is fine-tuned in its own folder is replaced on request.
        let is_replaceable = |file: &str| {
            self.may_replace && replaced.contains(&file) && (is_the_source || self.path.join(file).is_symlink())
        };
        let other_weights =
            [Weights::FILE, Weights::INDEX_FILE].into_iter().filter(|_| !is_the_source).chain(Lora::FILES);
        let is_in_the_way = |file: &&str| self.path.join(file).exists() && !is_ours(file) && !is_replaceable(file);
        if let Some(file) = replaced.iter().copied().chain(other_weights).find(is_in_the_way) {
            let overwrite =
                if is_the_source && !self.may_replace { format!("pass {OVERWRITE}, ") } else { String::new() };
            let cause = format!(
                "already holds {file}, which is not a run's to replace; {overwrite}move it, or choose another {OUT}"
            );
            return Err(Error::job(format_args!("{} {cause}", self.path.display())));
        }
        let stays = |file: &String| (keeps_earlier || is_the_source) && replaced.contains(&file.as_str());
        self.outdated = earlier.unwrap_or_default().iter().filter(|file| !stays(file)).cloned().collect();
        Ok(())
    }

    /// Removes an earlier run's outdated files, and returns whether there were any.
    pub fn remove_outdated(&mut self) -> Result<bool> {
        let outdated = std::mem::take(&mut self.outdated);
        for file in &outdated {
            io::remove_file(io::path_within(&self.path, file)?)?;
        }
        Ok(!outdated.is_empty())
    }

    /// Writes the whole table each time, so that a resumed run neither repeats a row nor loses one. The checkpoint has the
    /// rows too, so a failure does not end the run: on Windows, a spreadsheet that shows the file keeps it from changing.
    pub fn write_metrics(&self, info: &TaskInfo, rows: &[&Metrics]) {
        if let Err(error) = self.try_write_metrics(info, rows) {
            log::warn!(
                "{error}; if another program has it open, close that, and the next save or {RESUME} will catch up"
            );
        }
    }

    fn try_write_metrics(&self, info: &TaskInfo, rows: &[&Metrics]) -> Result<()> {
        let names = Vec::from_iter(info.figures(&Metrics::default()).into_iter().map(|(name, _)| name));
        io::write_atomically(io::path_to_write(&self.path, METRICS)?, |file| {
            writeln!(file, "{METRICS_START}{}", names.join(","))?;
            for row in rows {
                write!(file, "{},{},{}", row.epoch, row.step, row.loss)?;
                for (_, value) in info.figures(row) {
                    write!(file, ",{}", value.map_or(String::new(), |value| value.to_string()))?;
                }
                writeln!(file)?;
            }
            Ok(())
        })
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.lock = None;
        if self.created {
            // This removes only an empty folder: that of a run that never began.
            let _ = fs::remove_dir(&self.path);
        }
    }
}

#[cfg(not(windows))]
fn lock(folder: &Path) -> Result<File, TryLockError> {
    let handle = File::open(folder).map_err(TryLockError::Error)?;
    handle.try_lock()?;
    Ok(handle)
}

/// Windows cannot lock a folder. This holds a file in it that nobody else can open, and that goes when it is closed.
#[cfg(windows)]
fn lock(folder: &Path) -> Result<File, TryLockError> {
    use std::os::windows::fs::OpenOptionsExt;
    const FILE_FLAG_DELETE_ON_CLOSE: u32 = 0x0400_0000;
    const ERROR_SHARING_VIOLATION: i32 = 32;
    let mut options = File::options();
    options.write(true).create(true).truncate(false).share_mode(0).custom_flags(FILE_FLAG_DELETE_ON_CLOSE);
    options.open(folder.join("tilegrad.lock")).map_err(|error| match error.raw_os_error() {
        Some(ERROR_SHARING_VIOLATION) => TryLockError::WouldBlock,
        _ => TryLockError::Error(error),
    })
}
