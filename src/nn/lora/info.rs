//! What a folder of LoRA adapters says of the model that they go on.

use std::collections::BTreeMap;
use std::path::Path;

use crate::io::{Config, pieces};
use crate::nn::Weights;
use crate::{Error, Result};

/// What `peft` puts before a name of the model's.
pub const PREFIX: &str = "base_model.model.";
pub const CONFIG_FILE: &str = "adapter_config.json";
pub const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// It is in the header of the weights, since `peft` warns of a setting that it does not know.
pub const FINGERPRINT_KEY: &str = "tilegrad.base_fingerprint";

/// What adapters' files say, apart from the adapters themselves.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AdapterInfo {
    /// The name or path of the base model.
    pub base_model: Option<String>,
    /// Its revision on the hub.
    pub revision: Option<String>,
    /// The [fingerprint](super::BaseModel::fingerprint) that they were saved with. `peft` writes none.
    pub base_fingerprint: Option<String>,
    /// The modules that were trained whole, and replace the base model's.
    pub modules_to_save: Vec<String>,
    /// The parameters that are adapted though they are in no linear layer of `transformers`, such as experts.
    pub target_parameters: Vec<String>,
    /// Whether tied weights stay so though they are among those: `peft`'s `ensure_weight_tying`.
    pub keeps_ties: bool,
    /// The shape of each tensor, by its name.
    pub shapes: BTreeMap<String, Vec<usize>>,
}

impl AdapterInfo {
    /// Reads the configuration, and the header of the weights.
    pub fn read(folder: impl AsRef<Path>) -> Result<Self> {
        let config = Config::load(folder.as_ref().join(CONFIG_FILE))?;
        let text = |key: &str| -> Result<_> { Ok(config.get::<String>(key)?.filter(|text| !text.is_empty())) };
        Ok(Self {
            base_model: text("base_model_name_or_path")?,
            revision: text("revision")?,
            modules_to_save: config.get("modules_to_save")?.unwrap_or_default(),
            target_parameters: config.get("target_parameters")?.unwrap_or_default(),
            shapes: weights(folder.as_ref())?.shapes().map(|(name, shape)| (name.into(), shape.into())).collect(),
            keeps_ties: config.flag("ensure_weight_tying")?,
            base_fingerprint: pieces::metadata(&folder.as_ref().join(WEIGHTS_FILE), FINGERPRINT_KEY)?,
        })
    }

    pub(super) fn targets_parameter(&self, name: &str) -> bool {
        self.target_parameters.iter().any(|target| super::patterns::is_targeted(name, target))
    }

    /// Whether the parameter of this dotted name is within one of the [`modules_to_save`](Self::modules_to_save).
    pub fn saves(&self, parameter: &str) -> bool {
        self.modules_to_save.iter().any(|module| parameter.contains(&format!("{module}.")))
    }
}

/// The adapters' tensors, under the model's names.
pub fn weights(folder: &Path) -> Result<Weights> {
    let path = folder.join(WEIGHTS_FILE);
    // With the embedding layers, `peft` saves each module to save thrice: under its own name, and as both of these.
    let is_spare = |name: &str| name.contains(".original_module.") || name.contains(".modules_to_save.");
    let weights = Weights::open(&path)?;
    if weights.shapes().any(|(name, _)| name.contains("lora_embedding_")) {
        return Err(Error::file(path, "LoRA adapters on an embedding are not supported"));
    }
    weights.renamed(|name| (!is_spare(name)).then(|| name.trim_start_matches(PREFIX).to_owned()))
}
