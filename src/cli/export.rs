//! `tilegrad export`.

use std::path::PathBuf;

use anyhow::Result;

use crate::Format;
use crate::cli::device_args::DeviceChoice;
use crate::cli::downloads;
use crate::cli::values::format_among;
use crate::train::Export;

/// Write a language model with its adapters merged in, for transformers or llama.cpp, or the adapters for llama.cpp
#[derive(clap::Args)]
pub struct Args {
    /// A Hugging Face name, a GGUF file, or a folder
    #[arg(long, value_name = "NAME[@REVISION]|FILE|DIR")]
    model: String,
    /// LoRA adapters, such as the --out of `finetune --lora`
    #[arg(long, value_name = "NAME|DIR")]
    adapter: Option<String>,
    /// A file that ends in .gguf, for llama.cpp, or a folder, for transformers
    #[arg(long, value_name = "FILE.gguf|DIR")]
    out: PathBuf,
    /// Write a GGUF file's matrices in fewer bits
    #[arg(long, value_parser = format_among(&["q8_0", "q4_k"]), ignore_case = true)]
    quantize: Option<Format>,
    /// The type of the matrices otherwise [default: f16 in a GGUF file, and f32 in a folder]
    #[arg(long, value_parser = format_among(&["f32", "f16"]), ignore_case = true, conflicts_with = "quantize")]
    dtype: Option<Format>,
    /// Write only the adapters, for llama.cpp's --lora
    #[arg(long, requires = "adapter")]
    adapter_only: bool,
    /// Replace the files that are in the way
    #[arg(long)]
    overwrite: bool,
    /// Has no effect: exporting takes only the CPU
    #[arg(long, value_name = "gpu|cpu|INDEX|NAME")]
    device: Option<DeviceChoice>,
}

pub fn run(args: Args) -> Result<()> {
    let Args { model, adapter, out, quantize, dtype, adapter_only, overwrite, .. } = args;
    let name = Some(model.clone());
    let model = downloads::open(&model)?.language_model()?;
    let adapter = adapter.map(|name| downloads::open(&name)?.adapters()).transpose()?;
    Export { model, name, adapter, out: out.clone(), format: quantize.or(dtype), adapter_only, overwrite }.run()?;
    note!("wrote {}", out.display());
    Ok(())
}
