//! The job of `tilegrad export`.

use std::path::{Path, PathBuf};

use super::files::ModelFiles;
use crate::error::require;
use crate::io::Gguf;
use crate::models::{
    GENERATION_FILE, LanguageModel, LoadOptions, Progress, Quantization, Storage, Tokenizer, built_in_decoder,
    save_gguf, save_gguf_adapters,
};
use crate::nn::Lora;
use crate::setting::{ADAPTER, ADAPTER_ONLY, DTYPE, MODEL, NAME, OUT, OVERWRITE, QUANTIZE};
use crate::{DType, Device, Error, Format, Result};

/// Writes a model and its LoRA adapters for another program. It runs on the CPU, a piece of a matrix at a time.
#[derive(Clone, Debug, Default)]
pub struct Export {
    /// A name on the hub, a folder or a GGUF file. If it is empty, it is the base model that the adapters name.
    pub model: String,
    /// The name or folder of the adapters to merge in.
    pub adapter: Option<String>,
    /// Apply the adapters even if they were trained on other weights.
    pub allow_other_base: bool,
    /// A file that ends in `.gguf`, for llama.cpp, or else a folder, for `transformers`.
    pub out: PathBuf,
    /// Quantise a GGUF file's matrices to Q8_0 or Q4_K, or keep the model's own formats.
    pub quantize: Option<Quantization>,
    /// The format of the matrices otherwise: F32, F16 or BF16. By default it is F16 in a GGUF file, and F32 in a folder.
    pub dtype: Option<Format>,
    /// The name that a GGUF file gives the model: by default the base model's, with `fine-tuned` after it if there are adapters.
    pub name: Option<String>,
    /// Write a GGUF file of the adapters alone, for llama.cpp to apply.
    pub adapter_only: bool,
    /// Replace files that are there.
    pub overwrite: bool,
}

impl Export {
    /// Fetches the model if need be, and writes it.
    pub fn run(&self, on_download: impl FnMut(Progress)) -> Result<()> {
        let out = &self.out;
        let writes_gguf = Gguf::has_gguf_extension(out);
        self.check(writes_gguf)?;
        let files = ModelFiles::fetch(&self.model, self.adapter.as_deref(), built_in_decoder, on_download)?;
        require!(in out, !is_among(out, &files), "{OUT} cannot be {MODEL} or {ADAPTER}, which are being read");

        let dtype = if !writes_gguf && self.dtype == Some(Format::F16) { DType::F16 } else { DType::F32 };
        let options = LoadOptions { dtype, storage: self.storage(&files)?, ..LoadOptions::default() };
        let mut model = LanguageModel::load_with(&files.model, options, &Device::cpu())?;
        model.set_name(self.name.clone().unwrap_or_else(|| default_name(&model, &files)));
        let base_stop_tokens = model.stop_tokens().to_vec();
        let lora = files.attach_adapters(&mut model, self.allow_other_base)?;
        if let Some(lora) = &lora {
            lora.warn_of_other_base(&files.name);
        }
        let has_new_stop_tokens = model.stop_tokens() != base_stop_tokens;
        let tokenizer = files.tokenizer()?;
        tokenizer.check_embedding_for_chats(model.vocab_size())?;
        files.add_stop_tokens(&mut model, &tokenizer);
        // llama.cpp knows the end of a turn by its text, so its files need not name it.
        if Gguf::is_gguf(&files.model)
            && let Ok(Some(token)) = tokenizer.end_of_turn()
        {
            model.add_stop_token(token);
        }
        self.check_room(&model, &tokenizer, writes_gguf)?;

        if let Some(lora) = lora.as_ref().filter(|_| self.adapter_only) {
            if has_new_stop_tokens
                || (files.adapter_has_tokenizer() && !tokenizer.prompts_as(&Tokenizer::load(&files.model)?))
            {
                log::warn!(
                    "llama.cpp takes its tokenizer, chat template and stop tokens from the base model, and not the adapters' own, which \
                     differ; for those, leave out {ADAPTER_ONLY}"
                );
            }
            save_gguf_adapters(out, &model, lora)
        } else if writes_gguf {
            let unquantized = self.dtype.unwrap_or(Format::F16);
            save_gguf(out, &model, &tokenizer, self.quantize.unwrap_or(unquantized.into()))
        } else {
            if self.dtype == Some(Format::BF16) {
                model.save_merged_in_bf16(out)?
            } else {
                model.save_merged(out)?
            }
            tokenizer.save(out)
        }
    }

    /// Adapters fit the weights as they were quantised for training, so a file in that format starts from those.
    fn storage(&self, files: &ModelFiles) -> Result<Storage> {
        let in_training = files.adapter.as_ref().map(LanguageModel::quantization_in_training).transpose()?.flatten();
        let is_wanted = |&format: &Format| [Some(Quantization::Same), Some(format.into())].contains(&self.quantize);
        Ok(in_training.filter(is_wanted).map_or(Storage::Compact, Storage::QuantizedTo))
    }

    fn check(&self, writes_gguf: bool) -> Result<()> {
        require!(
            !self.adapter_only || (writes_gguf && self.adapter.is_some()),
            "{ADAPTER_ONLY} needs {ADAPTER}, and an {OUT} that ends in .gguf"
        );
        require!(
            !self.adapter_only || (self.quantize.is_none() && self.dtype.is_none()),
            "{ADAPTER_ONLY} cannot go with {QUANTIZE} or {DTYPE}"
        );
        require!(self.dtype.is_none_or(|format| !format.is_quantized()), "{DTYPE} must be F32, F16 or BF16");
        require!(self.quantize.is_none() || self.dtype.is_none(), "give {QUANTIZE} or {DTYPE}, not both");
        require!(writes_gguf || self.quantize.is_none(), "{QUANTIZE} needs an {OUT} that ends in .gguf");
        require!(writes_gguf || self.name.is_none(), "{NAME} needs an {OUT} that ends in .gguf");
        Ok(())
    }

    /// Fails if something is in the way.
    fn check_room(&self, model: &LanguageModel, tokenizer: &Tokenizer, writes_gguf: bool) -> Result<()> {
        let out = &self.out;
        let replaced = if writes_gguf {
            vec![out.clone()]
        } else {
            // One that the model lacks would be removed.
            let removed = Tokenizer::FILES.into_iter().chain([Tokenizer::TOOL_TEMPLATE_FILE, GENERATION_FILE]);
            model.files().chain(tokenizer.files()).chain(removed).map(|name| out.join(name)).collect()
        };
        if let Some(taken) = replaced.iter().find(|file| file.exists() && !self.overwrite) {
            return Err(Error::file(taken, format_args!("this exists; give {OVERWRITE} to replace it")));
        }
        let holds_adapters = Lora::FILES.iter().any(|name| out.join(name).exists());
        require!(in out, !holds_adapters, "this holds adapters, which transformers would apply again; give another {OUT}");
        Ok(())
    }
}

fn default_name(model: &LanguageModel, files: &ModelFiles) -> String {
    // The folder of a model from the hub is named for its commit.
    let is_from_the_hub = files.model.is_dir() && !Path::new(&files.name).exists();
    let repository = files.name.split('@').next().and_then(|name| name.rsplit('/').next()).filter(|_| is_from_the_hub);
    let base = repository.unwrap_or(model.name());
    if files.adapter.is_some() {
        format!("{} fine-tuned", base.trim_end_matches(" fine-tuned"))
    } else {
        base.to_owned()
    }
}

fn is_among(out: &Path, files: &ModelFiles) -> bool {
    let Ok(out) = out.canonicalize() else { return false };
    let parts = Gguf::part_names(&files.model.to_string_lossy()).into_iter().map(PathBuf::from);
    parts.chain(files.adapter.clone()).any(|source| source.canonicalize().is_ok_and(|source| source == out))
}
