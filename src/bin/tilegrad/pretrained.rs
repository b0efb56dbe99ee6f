//! What `--model` can name.

use std::path::PathBuf;

use anyhow::Result;
use indicatif::HumanBytes;
use tilegrad::models::gpt2_folder;

/// A new byte-level model, with no files.
pub const TINY: &str = "tiny";

/// The folder of `--model`, with a word about each file that has to be downloaded.
pub fn find_model(name: &str) -> Result<PathBuf> {
    Ok(gpt2_folder(name, |file, bytes| {
        let size = bytes.map_or(String::new(), |bytes| format!(" ({})", HumanBytes(bytes)));
        eprintln!("downloading {file} of {name}{size}");
    })?)
}
