//! The kernel shapes that tuning found best for one GPU and driver, and their file.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::{DeviceOptions, Error, Result};

/// Sizes within a factor of four share a class, named for its largest.
pub fn size_bucket(size: usize) -> u64 {
    1 << (size as u64).next_power_of_two().ilog2().next_multiple_of(2)
}

#[derive(Debug, Default)]
pub struct Tuning {
    /// What the results hold for: this crate's version, the GPU and the driver.
    subject: String,
    path: Option<PathBuf>,
    table: Mutex<Table>,
}

#[derive(Debug, Default)]
pub struct Table {
    /// The name of the fastest candidate in each class of kernel.
    pub winners: BTreeMap<String, String>,
    /// While tuning: the candidates of each class that has been planned, the default first.
    pub seen: Option<BTreeMap<String, Vec<String>>>,
}

#[derive(Serialize, Deserialize)]
struct File {
    subject: String,
    winners: BTreeMap<String, String>,
}

impl Tuning {
    /// A missing, damaged or stale file gives no winners.
    pub(super) fn load(adapter: &str, options: &DeviceOptions) -> Self {
        let subject = format!("{} on {adapter}", env!("CARGO_PKG_VERSION"));
        let words: Vec<&str> =
            adapter.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let usual = || Some(dirs::cache_dir()?.join("tilegrad").join(words.join("-") + ".json"));
        let applies = options.tiling.is_none() && options.policy.is_none() && !options.is_constrained();
        let path = options.tuning_file.clone().or_else(|| usual().filter(|_| applies));
        let text = path.as_ref().filter(|_| applies).and_then(|path| std::fs::read(path).ok());
        let file = text
            .as_ref()
            .and_then(|text| serde_json::from_slice::<File>(text).ok())
            .filter(|file| file.subject == subject);
        if text.is_some() && file.is_none() {
            log::warn!("ignoring the damaged or stale tuning file {path:?}");
        }
        let table = Table { winners: file.map(|file| file.winners).unwrap_or_default(), seen: None };
        Self { subject, path, table: Mutex::new(table) }
    }

    /// The class's winner if it is among the candidates, or else the first of them. So no file can pick a bad shape.
    pub(super) fn choose<T: Copy + Display>(&self, class: String, candidates: &[T]) -> T {
        let mut table = self.table();
        let winner = table.winners.get(&class).and_then(|name| candidates.iter().find(|x| &x.to_string() == name));
        let chosen = *winner.unwrap_or(&candidates[0]);
        if let Some(seen) = &mut table.seen {
            seen.entry(class).or_insert_with(|| candidates.iter().map(T::to_string).collect());
        }
        chosen
    }

    /// The same winners, with no file.
    pub(super) fn copy(&self) -> Self {
        Self { table: Mutex::new(Table { winners: self.table().winners.clone(), seen: None }), ..Self::default() }
    }

    pub fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock()
    }

    pub fn save(&self) -> Result<PathBuf> {
        let reason =
            "give a tuning file: there is no cache folder, or the device is constrained or has a set tiling or policy";
        let path = self.path.clone().ok_or_else(|| Error::invalid("tune", reason))?;
        let file = File { subject: self.subject.clone(), winners: self.table().winners.clone() };
        let write = || {
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            std::fs::write(&path, serde_json::to_vec_pretty(&file)?)
        };
        write().map_err(|error| Error::file(&path, error))?;
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_file_for_this_gpu_and_a_known_candidate_changes_the_choice() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/tuning.json");
        let options = DeviceOptions::new().tuning_file(&path);
        let choice = |adapter, candidates: &[u8]| Tuning::load(adapter, &options).choose("class".into(), candidates);
        assert_eq!(choice("gpu, driver 1", &[1, 2]), 1);

        let tuning = Tuning::load("gpu, driver 1", &options);
        tuning.table().winners.insert("class".into(), "2".into());
        tuning.save().unwrap();
        // A constrained device reads no tuning file.
        assert_eq!(choice("gpu, driver 1", &[1, 2]), if options.is_constrained() { 1 } else { 2 });
        assert_eq!(choice("gpu, driver 2", &[1, 2]), 1);
        assert_eq!(choice("gpu, driver 1", &[1, 3]), 1);

        assert!(Tuning::load("gpu, driver 1", &DeviceOptions::new().constrained(true)).save().is_err());

        let whole = std::fs::read(&path).unwrap();
        for damaged in [&whole[..whole.len() - 1], b"", b"[]", b"\xff\xfe"] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(choice("gpu, driver 1", &[1, 2]), 1);
        }
    }
}
