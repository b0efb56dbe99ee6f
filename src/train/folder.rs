//! The folder of `--out`, which one run at a time may write to.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::{Metrics, checkpoint};
use crate::error::require;
use crate::{Error, Result, io};

const METRICS: &str = "metrics.csv";
/// What a run may write once it has finished.
const EXPORTS: &[&str] = &[
    "model.safetensors",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "adapter_config.json",
    "adapter_model.safetensors",
];

/// All that a run may write.
fn outputs() -> impl Iterator<Item = &'static str> {
    [checkpoint::FILE_NAME, METRICS].into_iter().chain(EXPORTS.iter().copied())
}

pub struct Folder {
    pub path: PathBuf,
    created: bool,
    /// The system releases it however the process ends. Windows cannot lock a folder, nor can some network drives.
    _lock: Option<File>,
}

impl Folder {
    /// Makes and locks the folder. Another run's files in it are an error, unless that is to be resumed or overwritten.
    pub fn claim(path: &Path, resume: bool, overwrite: bool) -> Result<Self> {
        let (name, created) = (path.display(), !path.exists());
        require!(created || path.is_dir(), "--out {name} is a file; give a folder");
        require!(
            !resume || path.join(checkpoint::FILE_NAME).exists(),
            "cannot resume: {name} holds no {}; leave out --resume to start a run",
            checkpoint::FILE_NAME
        );
        fs::create_dir_all(path).map_err(|error| Error::file(path, error))?;
        let lock = File::open(path).ok();
        if let Some(Err(TryLockError::WouldBlock)) = lock.as_ref().map(File::try_lock) {
            return Err(Error::job(format_args!("another run is writing to {name} now; choose another --out")));
        }
        let found = outputs().find(|file| path.join(file).exists());
        if let Some(file) = found.filter(|_| !resume && !overwrite) {
            let resume = if file == checkpoint::FILE_NAME { "--resume to go on with that run, " } else { "" };
            return Err(Error::job(format_args!(
                "{name} already holds {file}; pass {resume}--overwrite to replace it, or another --out"
            )));
        }
        // What a killed run left half written.
        for entry in fs::read_dir(path).map_err(|error| Error::file(path, error))?.flatten() {
            let file = entry.file_name().to_string_lossy().into_owned();
            if file.ends_with(".partial") && outputs().any(|output| file.starts_with(output)) {
                let _ = fs::remove_file(entry.path());
            }
        }
        // A folder that cannot be written is better found now than after an epoch.
        let probe = path.join(format!("{METRICS}.partial"));
        File::create(&probe).and_then(|_| fs::remove_file(&probe)).map_err(|error| Error::file(path, error))?;
        Ok(Self { path: path.to_owned(), created, _lock: lock })
    }

    /// Removes the model of the run that this one replaces, unless it is the `source` that resuming would load.
    pub fn remove_exports(&self, source: Option<&Path>) -> Result<()> {
        if source.is_some_and(|source| source.canonicalize().ok() == self.path.canonicalize().ok()) {
            return Ok(());
        }
        EXPORTS.iter().try_for_each(|file| io::remove_file(self.path.join(file)))
    }

    /// Writes the whole table each time, so that a resumed run neither repeats a row nor loses one.
    pub fn write_metrics<'a>(
        &self,
        [held_out, score]: [&str; 2],
        rows: impl IntoIterator<Item = &'a Metrics>,
    ) -> Result<()> {
        io::write_atomically(io::path_to_write(&self.path, METRICS)?, |file| {
            writeln!(file, "epoch,step,loss,{held_out}_loss,{held_out}_{score}")?;
            for Metrics { epoch, step, loss, held_out_loss, score } in rows {
                writeln!(file, "{epoch},{step},{loss},{held_out_loss},{score}")?;
            }
            Ok(())
        })
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.created {
            // This removes only an empty folder: that of a run that never began.
            let _ = fs::remove_dir(&self.path);
        }
    }
}
