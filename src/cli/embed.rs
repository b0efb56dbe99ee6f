//! `tilegrad embed`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::signals;
use super::terminal::Terminal;
use crate::commands::{EmbedArgs, downloads};
use crate::data::{DataFiles, read_texts};
use crate::io;

/// Compute an embedding for each line of a text or row of a table, with a sentence model's own pooling, normalisation and length
#[derive(clap::Args)]
pub struct Args {
    /// Texts, of which every line gets a row, an empty one too. Or tables: files of CSV, JSON Lines, Parquet or Arrow, a folder of
    /// them, or OWNER/NAME:SPLIT on the hub
    #[arg(long, value_name = "PATH|NAME", num_args = 1.., required = true)]
    data: Vec<PathBuf>,
    /// A table's column of text [default: `text`, or the only one]
    #[arg(long, value_name = "COLUMN")]
    text: Option<String>,
    /// Where to write the f32 array
    #[arg(long, value_name = "FILE.npy")]
    out: PathBuf,
    #[command(flatten)]
    embedder: EmbedArgs,
}

pub fn run(Args { embedder, data, text, out }: &Args) -> Result<()> {
    let terminal = Terminal::default();
    let files = DataFiles::find(data, downloads(&terminal))?;
    for line in files.notes() {
        note!("{line}");
    }
    let texts = read_texts(&files, text.as_deref())?;
    ensure!(out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("npy")), "--out must end in .npy");
    let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty());
    ensure!(folder.is_none_or(|folder| folder.is_dir()), "{}: there is no such folder to write in", out.display());
    let vectors = embedder.run(&texts, &terminal)?;
    signals::exit_cleanly();
    io::save_npy(out, &vectors)?;
    note!("wrote {} vectors of {} in {}", vectors.shape()[0], vectors.shape()[1], out.display());
    Ok(())
}
