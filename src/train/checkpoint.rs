//! What a run saves, so that it can resume bit for bit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::Record;
use super::folder::CHECKPOINT;
use super::migrate::migrate;
use crate::nn::StateDict;
use crate::{Device, Error, Result, io};

const RECORD_KEY: &str = "run";

/// The tensors that steps change.
pub struct TrainingState {
    pub model: StateDict,
    pub optimizer: StateDict,
    pub scaler: StateDict,
}

/// Its tensors are on the CPU, so that a GPU never holds the state twice.
pub struct Checkpoint {
    pub path: PathBuf,
    pub record: Record,
    pub state: TrainingState,
    /// The best epoch's weights, if the run keeps those and they are not the latest.
    pub best: StateDict,
}

impl Checkpoint {
    /// Reads a checkpoint, given its file or its folder.
    pub fn load(path: &Path) -> Result<Self> {
        let path = if path.is_file() { path.to_owned() } else { path.join(CHECKPOINT) };
        let (tensors, metadata) = io::load_checkpoint(&path, &Device::cpu())?;
        let read_record = || {
            let stored = serde_json::from_str(metadata.get(RECORD_KEY)?).ok()?;
            serde_json::from_value(migrate(stored, &path)?).ok()
        };
        let record = read_record().ok_or_else(|| Error::file(&path, "not a checkpoint of `train` or `finetune`"))?;
        let part = |prefix: &str| {
            let within =
                |(name, tensor): (&String, _)| Some((name.strip_prefix(prefix)?.to_owned(), Clone::clone(tensor)));
            tensors.iter().filter_map(within).collect()
        };
        let state = TrainingState { model: part("model."), optimizer: part("optimizer."), scaler: part("scaler.") };
        Ok(Self { best: part("best."), path, record, state })
    }

    pub fn save(folder: &Path, record: &Record, state: &TrainingState, best: &StateDict) -> Result<()> {
        let TrainingState { model, optimizer, scaler } = state;
        let mut tensors = StateDict::new();
        for (prefix, part) in [("model.", model), ("optimizer.", optimizer), ("scaler.", scaler), ("best.", best)] {
            tensors.extend(part.iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor.clone())));
        }
        let metadata = BTreeMap::from([(RECORD_KEY.to_owned(), serde_json::to_string(record).map_err(Error::job)?)]);
        io::save_checkpoint(io::path_to_write(folder, CHECKPOINT)?, &tensors, &metadata)
    }

    /// The weights that the run would end with.
    pub fn kept_weights(&self) -> &StateDict {
        if self.record.keeps_an_earlier_epoch() { &self.best } else { &self.state.model }
    }
}
