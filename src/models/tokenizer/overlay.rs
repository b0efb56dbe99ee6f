//! The tokenizer files that are saved beside LoRA adapters. They may be a whole tokenizer, or only what has changed.

use std::path::Path;

use serde_json::Value;

use super::named_templates::{self, KEY as TEMPLATE_KEY};
use super::settings::ADDED_TOKENS;
use super::{CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE, TOKENIZER_FILE, Tokenizer, TokenizerClass};
use crate::Result;
use crate::io::{Config, read_text};

impl Tokenizer {
    /// Whether a folder has any of a tokenizer's files.
    pub fn has_files_in(folder: impl AsRef<Path>) -> bool {
        Self::FILES.into_iter().chain([named_templates::FOLDER]).any(|name| folder.as_ref().join(name).exists())
    }

    /// This tokenizer, with the vocabulary, special tokens or chat template that a folder of adapters has in their place.
    pub fn with_files_in(self, folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        if !Self::has_files_in(folder) {
            return Ok(self);
        }
        let has = |name: &str| folder.join(name).exists();
        let mut theirs = Config::default().entries;
        for name in [CONFIG_FILE, SPECIAL_TOKENS_FILE] {
            if has(name) && !theirs.contains_key(ADDED_TOKENS) {
                theirs.extend(Config::load(folder.join(name))?.entries);
            }
        }
        theirs.retain(|key, value| key != TEMPLATE_KEY || !value.is_null());
        let is_phi3 = ["<|end|>", "<|assistant|>"].iter().all(|token| self.token_id(token).is_some());
        let mut files = self.files;
        let mut settings = self.settings.entries;
        if has(TOKENIZER_FILE) && has(CONFIG_FILE) {
            settings.retain(|key, _| key == TEMPLATE_KEY);
        }
        // The base model's other templates are in the format of its default one.
        if theirs.contains_key(TEMPLATE_KEY) || has(TEMPLATE_FILE) {
            files.retain(|file, _| named_templates::name_of(file).is_none());
            settings.shift_remove(TEMPLATE_KEY);
        }
        settings.extend(theirs);
        files.remove(SPECIAL_TOKENS_FILE);
        files.insert(CONFIG_FILE.into(), format!("{:#}\n", Value::Object(settings)));
        for name in [TOKENIZER_FILE, TEMPLATE_FILE].into_iter().filter(|name| has(name)) {
            files.insert(name.into(), read_text(folder.join(name))?);
        }
        files.extend(named_templates::read_files(folder)?);
        let class = if is_phi3 { TokenizerClass::Ignored } else { TokenizerClass::Honoured };
        let mut tokenizer =
            Self { tokenization: self.tokenization, ..Self::from_files(files, class, |name| folder.join(name))? };
        if self.starts_chats_with_bos {
            tokenizer.start_chats_with_bos();
        }
        Ok(tokenizer)
    }
}
