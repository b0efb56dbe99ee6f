//! `tilegrad embed`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::signals;
use super::terminal::Terminal;
use crate::commands::EmbedArgs;
use crate::io;

/// Compute an embedding for each line of a text, with a sentence model's own pooling, normalisation and length
#[derive(clap::Args)]
pub struct Args {
    /// A text in UTF-8 or UTF-16. Every line gets a row, an empty one too
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// Where to write the f32 array
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    #[command(flatten)]
    embedder: EmbedArgs,
}

pub fn run(Args { embedder, data, out }: &Args) -> Result<()> {
    let text = io::read_text(data)?;
    ensure!(out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npy")), "--out must end in .npy");
    let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty());
    ensure!(folder.is_none_or(|folder| folder.is_dir()), "{}: there is no such folder to write in", out.display());
    let vectors = embedder.run(&Vec::from_iter(text.lines()), &Terminal::default())?;
    signals::exit_cleanly();
    io::save_npy(out, &vectors)?;
    note!("wrote {} vectors of {} in {}", vectors.shape()[0], vectors.shape()[1], out.display());
    Ok(())
}
