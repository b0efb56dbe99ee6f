//! Whole models, written with this crate's public API alone.

mod gpt2;
#[cfg(feature = "hub")]
mod hub;
mod resnet;
#[cfg(feature = "hub")]
mod tokenizer;

pub use gpt2::{Generation, Gpt2, Gpt2Cache, Gpt2Config, Sampling};
#[cfg(feature = "hub")]
pub use hub::gpt2_folder;
#[allow(unused_imports)]
pub use resnet::*;
#[cfg(feature = "hub")]
pub use tokenizer::Tokenizer;

use std::io::Write;
use std::path::Path;

use crate::io::write_atomically;
use crate::{Error, Result};

const CONFIG_FILE: &str = "config.json";
const WEIGHTS_FILE: &str = "model.safetensors";
#[cfg(feature = "hub")]
const TOKENIZER_FILE: &str = "tokenizer.json";

fn create_folder(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder).map_err(|error| Error::file(folder, error))
}

/// Writes a text file, making its folder if need be.
fn write_text(folder: &Path, name: &str, text: &str) -> Result<()> {
    create_folder(folder)?;
    write_atomically(folder.join(name), |file| writeln!(file, "{text}"))
}
