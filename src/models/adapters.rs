//! A language model's LoRA adapters, in their folder.

use std::path::Path;

use super::fingerprint::Fingerprint;
use super::multimodal::text_name;
use super::{GENERATION_FILE, LanguageModel};
use crate::io::Config;
use crate::nn::{AdapterInfo, BaseModel, Lora, Module};
use crate::setting::ALLOW_OTHER_BASE;
use crate::{Error, Format, Result};

const HEAD: &str = "lm_head.weight";

impl LanguageModel {
    /// Attaches the adapters in a folder, as [`Lora::load`] does, and takes the settings and stop tokens of any
    /// `generation_config.json` there. They may have been made for the multimodal model that this is the text part of.
    /// If they bring an embedding of another size, the model is loaded again with so many tokens.
    ///
    /// Adapters that have the fingerprint of another base model are refused.
    pub fn load_adapters(&mut self, folder: impl AsRef<Path>) -> Result<Lora> {
        self.check_is_base_of(folder.as_ref())?;
        self.load_adapters_of_any_base(folder)
    }

    /// [`load_adapters`](Self::load_adapters), whichever model they were trained on.
    pub fn load_adapters_of_any_base(&mut self, folder: impl AsRef<Path>) -> Result<Lora> {
        let folder = folder.as_ref();
        let info = AdapterInfo::read(folder)?;
        let table = self.embedding_name();
        if let Some(vocab_size) = self.vocab_size_of(&info, folder)? {
            self.resize_vocabulary(vocab_size)?;
        }
        // `peft` trains a copy of each module to save, which ends any tie.
        if !info.keeps_ties && [HEAD, &table].into_iter().any(|name| info.saves(name)) {
            self.untie_head()?;
        }
        if folder.join(GENERATION_FILE).exists() {
            self.add_generation(Config::load(folder.join(GENERATION_FILE))?)?;
        }
        Lora::load_renamed(self, folder, |name| {
            text_name(name).filter(|name| !self.decoder.ignores(&name.replace(".lora_A", "").replace(".lora_B", "")))
        })
    }

    /// Writes adapters under the names by which `peft` applies them to `base_model`, this model's name or folder. While
    /// they are attached, they get a fingerprint of its weights.
    pub fn save_adapters(&self, lora: &Lora, folder: impl AsRef<Path>, base_model: &str) -> Result<()> {
        let mut base = BaseModel {
            name: Some(base_model),
            nesting: self.is_nested.then_some(["model.", "model.language_model."]),
            fingerprint: None,
        };
        if Lora::is_attached_to(self) {
            let fingerprint = Fingerprint::of(self, &lora.parameters())?;
            base.fingerprint = Some(serde_json::to_string(&fingerprint).map_err(|error| Error::file(&folder, error))?);
        }
        lora.save_for(folder, base)
    }

    /// What the base model of the adapters in a folder was quantised to as it loaded for their training, if it was.
    pub fn quantization_in_training(folder: impl AsRef<Path>) -> Result<Option<Format>> {
        let text = AdapterInfo::read(folder)?.base_fingerprint.unwrap_or_default();
        Ok(serde_json::from_str(&text).ok().and_then(|fingerprint: Fingerprint| fingerprint.quantized_to))
    }

    /// The number of tokens that the adapters were trained with, if they resized the embedding.
    fn vocab_size_of(&self, info: &AdapterInfo, folder: &Path) -> Result<Option<usize>> {
        let rows_of = |weight: &str| {
            let is_it = |name: &str| text_name(name).is_some_and(|name| name.replace(".base_layer", "") == weight);
            info.shapes.iter().find(|(name, _)| is_it(name)).and_then(|(_, shape)| shape.first().copied())
        };
        let of_embedding = rows_of(&self.embedding_name());
        let of_head = rows_of(HEAD);
        let Some(rows) = of_embedding.or(of_head).filter(|&rows| rows != self.vocab_size()) else { return Ok(None) };
        if of_embedding.is_none() || (of_head.is_none() && self.outline().head.is_some()) {
            let sizes = format!("the adapters are for {rows} tokens, and the model has {}", self.vocab_size());
            return Err(Error::file(folder, format_args!("{sizes}; save them with save_embedding_layers=True")));
        }
        Ok(Some(rows))
    }

    fn check_is_base_of(&self, folder: &Path) -> Result<()> {
        let AdapterInfo { base_model, base_fingerprint, .. } = AdapterInfo::read(folder)?;
        let Some(text) = base_fingerprint.filter(|_| !self.device().is_dry_run()) else { return Ok(()) };
        let insist = format!("give {ALLOW_OTHER_BASE} to apply them all the same");
        let fingerprint: Fingerprint = serde_json::from_str(&text)
            .map_err(|_| Error::file(folder, format_args!("the fingerprint of the base model is damaged; {insist}")))?;
        let Some(weight) = fingerprint.mismatch(self)? else { return Ok(()) };
        let base = base_model.unwrap_or_default();
        let cause =
            format!("the adapters were made for another base model, {base}, whose weights differ from this one's");
        Err(Error::file(folder, format_args!("{cause}, as in {weight}; {insist}")))
    }

    fn untie_head(&mut self) -> Result<()> {
        self.lm_head.untie()?;
        self.config.set("tie_word_embeddings", false);
        Ok(())
    }

    pub(super) fn embedding_name(&self) -> String {
        let table = self.outline().embedding.weight.id();
        self.named_parameters()
            .into_iter()
            .find(|(_, param)| param.id() == table)
            .map_or(String::new(), |(name, _)| name)
    }
}
