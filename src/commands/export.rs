//! `export`.

use std::path::PathBuf;

use super::device::DeviceChoice;
use super::frontend::{Frontend, downloads};
use super::values::{FloatFormat, ModelName};
use crate::Result;
use crate::models::Quantization;
use crate::train::Export;

declare! {
    /// Write a language model with its LoRA adapters merged in, for transformers or llama.cpp, or the adapters for llama.cpp
    pub struct ExportArgs {
        /// A Hugging Face name, a GGUF file, or a folder [default: the base model that --adapter names]
        #[arg(long, value_name = "NAME[@REVISION]|FILE|DIR", required_unless_present = "adapter")]
        model: Option<ModelName>,
        /// LoRA adapters, such as the --out of `finetune` with --lora
        #[arg(long, value_name = "NAME|DIR")]
        adapter: Option<ModelName>,
        /// Apply the adapters even if they were trained on other weights
        #[arg(long, requires = "adapter")]
        allow_other_base: bool,
        /// A file that ends in .gguf, for llama.cpp, or a folder, for transformers
        #[arg(long, value_name = "FILE.gguf|DIR")]
        out: PathBuf,
        /// Quantise a GGUF file's matrices; `same` keeps each one's format in the base model
        #[arg(long, ignore_case = true)]
        quantize: Option<Quantization>,
        /// The type of matrices that are not quantised [default: f16 in a GGUF file, and f32 in a folder]
        #[arg(long, ignore_case = true, conflicts_with = "quantize")]
        dtype: Option<FloatFormat>,
        /// The name that a GGUF file gives the model [default: the base model's, and `fine-tuned` if there are adapters]
        #[arg(long, value_name = "TEXT")]
        name: Option<String>,
        /// Write only the LoRA adapters, as a GGUF file that llama.cpp applies to the base model
        #[arg(long, requires = "adapter")]
        adapter_only: bool,
        /// Replace the files that are in the way
        #[arg(long)]
        overwrite: bool,
        /// Has no effect: exporting takes only the CPU
        #[arg(long, value_name = "gpu|cpu|INDEX|NAME")]
        device: Option<DeviceChoice>,
    }
}

impl ExportArgs {
    /// Writes it.
    pub fn run(&self, frontend: &dyn Frontend) -> Result<()> {
        let export = Export {
            model: self.model.as_ref().map(ModelName::get).unwrap_or_default(),
            adapter: self.adapter.as_ref().map(ModelName::get),
            allow_other_base: self.allow_other_base,
            out: self.out.clone(),
            quantize: self.quantize,
            dtype: self.dtype.map(FloatFormat::get),
            name: self.name.clone(),
            adapter_only: self.adapter_only,
            overwrite: self.overwrite,
        };
        export.run(downloads(frontend))?;
        frontend.note(&format!("wrote {}", self.out.display()));
        Ok(())
    }
}
