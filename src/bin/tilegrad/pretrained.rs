//! What `--model` and `--adapter` can name.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use tilegrad::models::{Progress, Repo};
use tilegrad::nn::{Lora, Module};

/// A new byte-level model, with no files.
pub const TINY: &str = "tiny";
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// A folder or a repository of the hub. Each download gets a line, and on a terminal a bar.
pub fn open(name: &str) -> Result<Repo<'_>> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left")?;
    let (mut current, mut bar) = (String::new(), ProgressBar::hidden());
    Ok(Repo::open(name)?.on_progress(move |Progress { file, done, total, .. }| {
        if current != file {
            bar.finish_and_clear();
            let size = total.map_or(String::new(), |bytes| format!(" ({})", HumanBytes(bytes)));
            note!("downloading {file} of {name}{size}");
            bar = total.map_or_else(ProgressBar::no_length, ProgressBar::new).with_finish(ProgressFinish::AndClear);
            bar.set_style(style.clone());
            file.clone_into(&mut current);
        }
        bar.set_position(done);
    }))
}

/// The folder of a language model and its tokenizer.
pub fn language_model(name: &str) -> Result<PathBuf> {
    let holds = |file: &str| Path::new(name).join(file).exists();
    ensure!(
        holds("config.json") || !holds(ADAPTER_CONFIG),
        "{name} holds adapters, not a whole model; give it as --adapter, and the model that they adapt as --model"
    );
    Ok(open(name)?.language_model()?)
}

/// Gives `model` the adapters of a folder or of the hub.
pub fn attach_adapters(model: &dyn Module, name: &str) -> Result<Lora> {
    let mut repo = open(name)?;
    let config = repo.file(ADAPTER_CONFIG)?;
    repo.file("adapter_model.safetensors")?;
    Ok(Lora::load(model, config.with_file_name(""))?)
}
