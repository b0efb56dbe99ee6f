//! Folders as Hugging Face's `transformers` reads and writes them.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Gpt2, Gpt2Config};
use crate::io::{load_safetensors, save_safetensors_with_metadata};
use crate::models::{CONFIG_FILE, WEIGHTS_FILE, create_folder, write_text};
use crate::nn::{Module, StateDict};
use crate::{Device, Error, Result, Tensor};

const PREFIX: &str = "transformer.";
/// Published files may hold a copy of the tied weight, and each layer's causal mask.
const REDUNDANT: [&str; 3] = ["lm_head.weight", ".attn.bias", ".attn.masked_bias"];

impl Gpt2Config {
    /// Reads `config.json` in `folder`. Another architecture is an error.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let path = folder.as_ref().join(CONFIG_FILE);
        let text = std::fs::read_to_string(&path).map_err(|error| Error::file(&path, error))?;
        Self::from_json(&text).map_err(|message| Error::file(&path, message))
    }
}

impl Gpt2 {
    /// Reads `config.json` and `model.safetensors` in `folder`. The model is in evaluation mode.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let (config, path) = (Gpt2Config::load(&folder)?, folder.as_ref().join(WEIGHTS_FILE));
        if !path.exists() && path.with_file_name("pytorch_model.bin").exists() {
            return Err(Error::file(path, "this is missing; convert pytorch_model.bin with save_pretrained"));
        }
        let weights: StateDict = load_safetensors(&path, device)?
            .into_iter()
            .filter(|(name, _)| !REDUNDANT.iter().any(|ending| name.ends_with(ending)))
            .map(|(name, tensor)| (format!("{PREFIX}{}", name.trim_start_matches(PREFIX)), tensor))
            .collect();
        if config.n_layer > weights.len() {
            return Err(Error::file(
                path,
                format!("{} tensors are too few for {} layers", weights.len(), config.n_layer),
            ));
        }
        let model = Self::build(&config, device, &|shape, _| Tensor::zeros(shape, device))?;
        model.load_state_dict(&weights).map_err(|error| match error {
            Error::Invalid { message, .. } => Error::file(&path, message),
            other => other,
        })?;
        model.set_training(false);
        Ok(model)
    }

    /// Writes `config.json` and `model.safetensors` in `folder`, which is made if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let (folder, metadata) = (folder.as_ref(), BTreeMap::from([("format".to_owned(), "pt".to_owned())]));
        create_folder(folder)?;
        // The weights are what may fail, and an older model's must not be left beside a new config.
        save_safetensors_with_metadata(folder.join(WEIGHTS_FILE), &self.state_dict(), &metadata)?;
        write_text(folder, CONFIG_FILE, &self.config.to_json())
    }
}
