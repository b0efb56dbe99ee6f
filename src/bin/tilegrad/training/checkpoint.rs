//! What a run saves, so that it can go on bit for bit.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tilegrad::nn::StateDict;
use tilegrad::{Device, Error, io};

use super::curve::Curve;
use super::{Identity, Settings};

pub const FILE_NAME: &str = "checkpoint.safetensors";
const RECORD_KEY: &str = "run";

/// All of a run's state that is not tensors.
#[derive(Serialize, Deserialize, Debug)]
pub struct Record {
    pub identity: Identity,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub recipe: Value,
    pub settings: Settings,
    /// The steps taken. With the seed, this is the position in the data and the random state too.
    pub step: usize,
    /// The training loss of this epoch so far, summed over its examples.
    pub loss_sum: f64,
    /// The finished epochs.
    pub history: Vec<Metrics>,
    pub curve: Curve,
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug)]
pub struct Metrics {
    pub epoch: usize,
    pub step: usize,
    pub loss: f64,
    pub held_out_loss: f64,
    /// The accuracy, or the error of a model that gives values.
    #[serde(rename = "held_out_accuracy")]
    pub score: f64,
}

pub struct Checkpoint {
    pub path: PathBuf,
    pub record: Record,
    /// On the CPU, so that a GPU never holds the state twice.
    tensors: StateDict,
}

impl Checkpoint {
    /// Reads a checkpoint, given its file or its folder.
    pub fn load(path: &Path) -> Result<Self> {
        let path = if path.is_file() { path.to_owned() } else { path.join(FILE_NAME) };
        let (tensors, metadata) = io::load_checkpoint(&path, &Device::cpu())?;
        let record = metadata.get(RECORD_KEY).and_then(|text| serde_json::from_str(text).ok());
        let record = record.ok_or_else(|| Error::file(&path, "not a checkpoint of `train` or `finetune`"))?;
        Ok(Self { path, record, tensors })
    }

    /// Saves each part's tensors as `part.name`.
    pub fn save(folder: &Path, record: &Record, parts: Vec<(&str, StateDict)>) -> Result<()> {
        let mut tensors = StateDict::new();
        for (part, state) in parts {
            tensors.extend(state.into_iter().map(|(name, tensor)| (format!("{part}.{name}"), tensor)));
        }
        let metadata = BTreeMap::from([(RECORD_KEY.to_owned(), serde_json::to_string(record)?)]);
        Ok(io::save_checkpoint(folder.join(FILE_NAME), &tensors, &metadata)?)
    }

    pub fn model(&self) -> StateDict {
        self.part("model")
    }

    pub fn part(&self, part: &str) -> StateDict {
        let within = |name: &str| Some(name.strip_prefix(part)?.strip_prefix('.')?.to_owned());
        self.tensors.iter().filter_map(|(name, tensor)| Some((within(name)?, tensor.clone()))).collect()
    }
}
