//! Whole models, their files and their tokenizers.

mod adapter;
mod config;
mod decoder;
mod generate;
mod gpt2;
#[cfg(feature = "hub")]
mod hub;
mod language;
mod llama;
mod resnet;
mod sampling;
#[cfg(feature = "hub")]
mod tokenizer;
mod weights;

pub use generate::Generation;
pub use gpt2::{Gpt2, Gpt2Cache, Gpt2Config};
#[cfg(feature = "hub")]
pub use hub::{Progress, Repo, gpt2_folder};
pub use language::LanguageModel;
pub use resnet::{ResNet, ResNetConfig};
pub use sampling::Sampling;
#[cfg(feature = "hub")]
pub use tokenizer::{BatchOptions, Example, Message, TextStream, TokenBatch, Tokenizer};
pub use weights::Weights;

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::{Component, Path};

use crate::io::{save_safetensors_with_metadata, write_atomically};
use crate::nn::StateDict;
use crate::{Error, Result};

const CONFIG_FILE: &str = "config.json";
const GENERATION_FILE: &str = "generation_config.json";
const WEIGHTS_FILE: &str = "model.safetensors";

type Json = serde_json::Map<String, serde_json::Value>;

/// Without a byte-order mark.
fn read_text(path: &Path) -> Result<String> {
    let bytes = crate::io::file::read(path)?;
    let text = String::from_utf8(bytes).map_err(|_| Error::file(path, "this is damaged, or is not saved as UTF-8"))?;
    Ok(if let Some(rest) = text.strip_prefix('\u{feff}') { rest.to_owned() } else { text })
}

fn read_json(path: &Path) -> Result<Json> {
    let damaged = |error| Error::file(path, format_args!("this is damaged or cut short: {error}"));
    serde_json::from_str(&read_text(path)?).map_err(damaged)
}

fn create_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))
}

/// Writes a text file, making its folder if need be.
fn write_text(folder: &Path, name: &str, text: &str) -> Result<()> {
    create_folder(folder)?;
    write_atomically(folder.join(name), |file| writeln!(file, "{text}"))
}

/// Writes weights as `transformers` does, making their folder if need be.
fn write_weights(folder: &Path, name: &str, weights: &StateDict) -> Result<()> {
    create_folder(folder)?;
    save_safetensors_with_metadata(folder.join(name), weights, &BTreeMap::from([("format".into(), "pt".into())]))
}

/// Removes what another model left, if it did.
fn remove_file(path: &Path) -> Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::file(path, error)),
        _ => Ok(()),
    }
}

/// Whether a file's name, which may come from another file, stays within its folder.
fn is_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}
