//! What a run saves, so that it can go on bit for bit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::folder::CHECKPOINT;
use super::{Record, format1};
use crate::nn::StateDict;
use crate::{Device, Error, Result, io};

const RECORD_KEY: &str = "run";

pub struct Checkpoint {
    pub path: PathBuf,
    pub record: Record,
    /// On the CPU, so that a GPU never holds the state twice.
    tensors: StateDict,
}

impl Checkpoint {
    /// Reads a checkpoint, given its file or its folder.
    pub fn load(path: &Path) -> Result<Self> {
        let path = if path.is_file() { path.to_owned() } else { path.join(CHECKPOINT) };
        let (tensors, metadata) = io::load_checkpoint(&path, &Device::cpu())?;
        let record =
            metadata.get(RECORD_KEY).and_then(|text| format1::migrate(serde_json::from_str(text).ok()?, &path));
        let record = record.and_then(|record| serde_json::from_value(record).ok());
        let record = record.ok_or_else(|| Error::file(&path, "not a checkpoint of `train` or `finetune`"))?;
        Ok(Self { path, record, tensors })
    }

    /// Saves each part's tensors as `part.name`.
    pub fn save(folder: &Path, record: &Record, parts: Vec<(&str, StateDict)>) -> Result<()> {
        let mut tensors = StateDict::new();
        for (part, state) in parts {
            tensors.extend(state.into_iter().map(|(name, tensor)| (format!("{part}.{name}"), tensor)));
        }
        let metadata = BTreeMap::from([(RECORD_KEY.to_owned(), serde_json::to_string(record).map_err(Error::job)?)]);
        io::save_checkpoint(io::path_to_write(folder, CHECKPOINT)?, &tensors, &metadata)
    }

    /// The weights that the run would end with.
    pub fn kept(&self) -> StateDict {
        self.part(if self.record.kept.is_some_and(|kept| kept.step != self.record.step) { "best" } else { "model" })
    }

    pub fn part(&self, part: &str) -> StateDict {
        let within = |name: &str| Some(name.strip_prefix(part)?.strip_prefix('.')?.to_owned());
        self.tensors.iter().filter_map(|(name, tensor)| Some((within(name)?, tensor.clone()))).collect()
    }
}
