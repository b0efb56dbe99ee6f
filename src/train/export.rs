//! The job of `tilegrad export`.

use std::path::{Path, PathBuf};

use crate::error::require;
use crate::io::Gguf;
use crate::models::{LanguageModel, LoadOptions, Storage, Tokenizer, save_gguf, save_gguf_adapters};
use crate::nn::Lora;
use crate::{DType, Device, Format, Result};

/// Writes a model and its adapters for another program. It runs on the CPU, a piece of a matrix at a time.
#[derive(Clone, Debug, Default)]
pub struct Export {
    /// A model's folder or GGUF file, as from [`Repo::language_model`](crate::models::Repo::language_model).
    pub model: PathBuf,
    /// The model as the user named it, for a warning if the adapters name another.
    pub name: Option<String>,
    /// The folder of adapters to merge in.
    pub adapter: Option<PathBuf>,
    /// A file that ends in `.gguf`, for llama.cpp, or else a folder, for `transformers`.
    pub out: PathBuf,
    /// The format of the matrices. By default a file has F16, and a folder F32; a file may also have Q8_0 or Q4_K.
    pub format: Option<Format>,
    /// Write a file of the adapters alone, for llama.cpp's `--lora`.
    pub adapter_only: bool,
    /// Replace files that are there.
    pub overwrite: bool,
}

impl Export {
    /// Writes it.
    pub fn run(&self) -> Result<()> {
        let out = &self.out;
        let is_file = self.out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf"));
        require!(
            !self.adapter_only || (is_file && self.adapter.is_some()),
            "--adapter-only needs --adapter, and an --out that ends in .gguf"
        );
        require!(!self.adapter_only || self.format.is_none(), "--adapter-only cannot go with --quantize or --dtype");
        require!(
            is_file || !self.format.is_some_and(Format::is_quantized),
            "--quantize needs an --out that ends in .gguf"
        );
        require!(in out, !self.is_a_source(), "--out cannot be --model or --adapter, which are being read");
        let dtype = if self.format == Some(Format::F16) && !is_file { DType::F16 } else { DType::F32 };
        let options = LoadOptions { dtype, storage: Storage::Compact, ..LoadOptions::default() };
        let mut model = LanguageModel::load_with(&self.model, options, &Device::cpu())?;
        let lora = self.adapter.as_ref().map(|folder| model.load_adapters(folder)).transpose()?;
        lora.iter().zip(&self.name).for_each(|(lora, name)| lora.warn_of_other_base(name));
        let tokenizer = Tokenizer::load(&self.model)?;
        if Gguf::is_one(&self.model) {
            // llama.cpp knows the end of a turn by its text, so its files need not name it.
            tokenizer.end_of_turn().ok().flatten().into_iter().for_each(|token| model.add_stop_token(token));
        }
        let files = if is_file {
            vec![out.clone()]
        } else {
            // One that the model lacks would be removed.
            model.files().chain(Tokenizer::FILES).chain(["generation_config.json"]).map(|name| out.join(name)).collect()
        };
        if let Some(taken) = files.iter().find(|file| file.exists() && !self.overwrite) {
            return Err(crate::Error::file(taken, "this exists; give --overwrite to replace it"));
        }
        require!(in out, !out.join(Lora::FILES[0]).exists(), "this holds adapters, which transformers would apply again; give another --out");
        match lora {
            Some(lora) if self.adapter_only => save_gguf_adapters(out, &model, &lora),
            _ if is_file => save_gguf(out, &model, &tokenizer, self.format.unwrap_or(Format::F16)),
            _ => model.save_merged(out).and_then(|()| tokenizer.save(out)),
        }
    }

    fn is_a_source(&self) -> bool {
        let Ok(out) = self.out.canonicalize() else { return false };
        let parts = Gguf::part_names(&self.model.to_string_lossy()).into_iter().map(PathBuf::from);
        parts.chain(self.adapter.clone()).any(|source| Path::canonicalize(&source).is_ok_and(|source| source == out))
    }
}
