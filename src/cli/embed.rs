//! `tilegrad embed`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::device_args::DeviceArgs;
use super::downloads;
use super::listener::{Listener, Nobody, progress};
use crate::models::Embedder;
use crate::{Tensor, io};

/// Turn each line of a text into a vector, with a sentence model's own pooling, normalising and length
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    model: EmbedderArgs,
    /// A text in UTF-8 or UTF-16. Every line gets a row, an empty one too
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Where to write the f32 array
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
}

#[derive(clap::Args)]
pub struct EmbedderArgs {
    /// A Hugging Face name such as sentence-transformers/all-MiniLM-L6-v2, or a folder
    #[arg(long, value_name = "NAME[@REVISION]|DIR")]
    model: String,
    #[command(flatten)]
    device: DeviceArgs,
}

impl EmbedderArgs {
    pub fn embed(&self, texts: &[impl AsRef<str>], listener: &dyn Listener) -> Result<Tensor> {
        let device = self.device.open()?;
        let mut advance = progress(listener);
        let embedder = Embedder::load(&mut downloads::open(&self.model)?, &device)?;
        let vectors =
            self.device.profiled(&device, || Ok(embedder.embed(texts, |done| advance(done, texts.len()))?))?;
        if vectors.cut > 0 {
            note!("texts that are cut at the model's {} tokens: {}", embedder.length(), vectors.cut);
        }
        Ok(vectors.values)
    }
}

pub fn run(Args { model, data, out }: &Args) -> Result<()> {
    let text = io::read_text(data)?;
    ensure!(out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npy")), "--out must end in .npy");
    let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty());
    ensure!(folder.is_none_or(|folder| folder.is_dir()), "{}: there is no such folder to write in", out.display());
    let vectors = model.embed(&Vec::from_iter(text.lines()), &Nobody)?;
    io::save_npy(out, &vectors)?;
    note!("wrote {} vectors of {} in {}", vectors.shape()[0], vectors.shape()[1], out.display());
    Ok(())
}
