//! A tokenizer's chat templates by name: where its files and a GGUF file keep them, and which one a chat gets.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::amendment::{self, Amended};
use super::conversation::Ending;
use super::template::{OP, with_generation_filters};
use super::{CONFIG_FILE, Chat, Message, TEMPLATE_FILE, Tokenizer};
use crate::io::{Config, plain_text, read_text};
use crate::setting::CHAT_TEMPLATE;
use crate::{Error, Result};

pub const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// The key of the templates in `tokenizer_config.json`, and the variable that chooses one of them.
pub const KEY: &str = "chat_template";
pub const FOLDER: &str = "additional_chat_templates";
const GGUF_KEY: &str = "tokenizer.chat_template";

/// The source of each chat template, by its name. The usual one is `default`.
pub type Templates = BTreeMap<String, String>;

/// The text of each file in a model's `additional_chat_templates/`, by its path in the model's folder.
pub fn read_files(model: &Path) -> Result<BTreeMap<String, String>> {
    let folder = model.join(FOLDER);
    let mut files = BTreeMap::new();
    if folder.is_dir() {
        for entry in folder.read_dir().map_err(|error| Error::file(&folder, error))?.flatten() {
            if let Some(name) = entry.file_name().to_str().and_then(|name| name.strip_suffix(".jinja")) {
                files.insert(format!("{FOLDER}/{name}.jinja"), read_text(entry.path())?);
            }
        }
    }
    Ok(files)
}

/// Those of a `tokenizer_config.json`.
pub fn templates_in_config(settings: &Config) -> Templates {
    let named = |entry: &Value| Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()));
    match settings.entries.get(KEY) {
        Some(Value::Array(entries)) => entries.iter().filter_map(named).collect(),
        Some(Value::String(source)) => [(DEFAULT.into(), source.clone())].into(),
        _ => Templates::new(),
    }
}

/// All but the default one.
pub fn additional_in_gguf(metadata: &Config) -> Result<Templates> {
    let section = metadata.after_prefix(&format!("{GGUF_KEY}."));
    let template = |name: &String| Ok((name.clone(), amendment::from_gguf(&section.need::<String>(name)?).into()));
    section.entries.keys().map(template).collect()
}

fn file_of(name: &str) -> String {
    let is_safe = |letter: char| letter.is_alphanumeric() || letter == '-';
    match name {
        DEFAULT => TEMPLATE_FILE.into(),
        _ => format!("{FOLDER}/{}.jinja", name.replace(|letter| !is_safe(letter), "_")),
    }
}

/// The name of the template in a file, if it holds one.
pub fn name_of(file: &str) -> Option<&str> {
    match file {
        TEMPLATE_FILE => Some(DEFAULT),
        _ => file.strip_prefix(FOLDER)?.strip_prefix('/')?.strip_suffix(".jinja"),
    }
}

impl Tokenizer {
    /// The file of the template that chats with tools get, if the model has one for them.
    pub const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

    /// Whether a file of a model, given by its path in the model's folder, holds a chat template.
    pub fn is_template_file(file: &str) -> bool {
        name_of(file).is_some()
    }

    /// The templates as they are saved. A file supersedes `tokenizer_config.json`.
    fn saved_templates(&self) -> Templates {
        let mut templates = templates_in_config(&self.settings);
        templates.extend(self.files.iter().filter_map(|(file, text)| Some((name_of(file)?.into(), text.clone()))));
        templates
    }

    /// Has it use these templates in place of its own, in the files that are saved too.
    #[must_use]
    pub fn with_chat_templates(mut self, templates: Templates) -> Self {
        self.set_templates(templates);
        self
    }

    /// Its templates, without any BOS token that is added to them for `transformers`.
    pub fn chat_templates(&self) -> Templates {
        let without_bos = |source: &str| Amended { adds_bos: false, ..Amended::parse(source) }.to_string();
        self.saved_templates().into_iter().map(|(name, source)| (name, without_bos(&source))).collect()
    }

    /// Makes the templates of the files ready to run.
    pub(super) fn prepare_templates(&mut self) {
        self.starts_chats_with_bos |= self.saved_templates().values().any(|source| Amended::parse(source).adds_bos);
        self.templates = self.chat_templates();
        for source in self.templates.values_mut() {
            *source = with_generation_filters(&plain_text(source));
        }
    }

    /// Replaces all the templates, in the files that are saved too.
    pub(super) fn set_templates(&mut self, templates: Templates) {
        self.settings.entries.shift_remove(KEY);
        if let Some(text) = self.files.get_mut(CONFIG_FILE)
            && let Ok(mut config) = Config::parse(text)
            && config.entries.shift_remove(KEY).is_some()
        {
            *text = format!("{:#}\n", Value::Object(config.entries));
        }
        self.files.retain(|file, _| name_of(file).is_none());
        for (name, source) in templates {
            let amended = Amended { adds_bos: self.lacks_bos(&source), ..Amended::parse(&source) };
            self.files.insert(file_of(&name), amended.to_string());
        }
        self.prepare_templates();
    }

    /// Unless the model was fine-tuned without it.
    pub(super) fn start_chats_with_bos(&mut self) {
        if self.was_tuned_without_bos() {
            return;
        }
        self.starts_chats_with_bos = true;
        let templates = self.chat_templates();
        if templates.values().any(|source| self.lacks_bos(source)) {
            self.set_templates(templates);
        }
    }

    pub(super) fn was_tuned_without_bos(&self) -> bool {
        self.templates.get(DEFAULT).is_some_and(|source| Amended::parse(source).omits_bos)
    }

    /// Whether a text starts with the BOS token, and a chat in this template does not.
    pub(super) fn only_texts_get_bos(&self, source: &str) -> bool {
        let first = self.encode_with_special_tokens("a").ok().and_then(|tokens| tokens.first().copied());
        let adds_bos = first.is_some() && first == self.special_token("bos_token");
        adds_bos && !self.starts_chats_with_bos && !self.writes_bos(source)
    }

    /// Whether chats start with a BOS token that the default template does not write, as those of a GGUF file may.
    pub fn adds_bos_to_chats(&self) -> bool {
        self.chat_templates().get(DEFAULT).is_some_and(|source| self.lacks_bos(source))
    }

    /// Whether chats start with a BOS token that this template does not write.
    fn lacks_bos(&self, source: &str) -> bool {
        self.starts_chats_with_bos && !self.writes_bos(source)
    }

    fn writes_bos(&self, source: &str) -> bool {
        let bos = self.special_text("bos_token").unwrap_or_default();
        match self.probe(source, &[Message::new("user", "a")], Ending::GenerationPrompt) {
            Some(prompt) => prompt.starts_with(bos),
            None => source.contains("bos_token") || source.contains(bos),
        }
    }

    /// The template for `chat`, ready to run: the one that it names, or that for tools if it has any.
    pub(super) fn template_for(&self, chat: &Chat) -> Result<&str> {
        if let Some(name) = chat.variables.get(KEY).filter(|_| self.tokenization.reads_named_templates) {
            return named(&self.templates, name);
        }
        let has_tools = chat.variables.get("tools").is_some_and(|tools| !tools.is_null());
        let preferred = if has_tools { [TOOL_USE, DEFAULT] } else { [DEFAULT, TOOL_USE] };
        let source = preferred.iter().find_map(|name| self.templates.get(*name)).map(String::as_str);
        let advice = || format!("it takes plain text, unless you give {} or a file", CHAT_TEMPLATE.set_to("chatml"));
        source.ok_or_else(|| Error::invalid(OP, format_args!("the model has no chat template; {}", advice())))
    }

    /// Warns where llama.cpp would prompt otherwise, from a file that `adds_bos` or not.
    pub(super) fn warn_of_other_prompts_in_gguf(&self, adds_bos: bool) {
        let Some(source) = self.chat_templates().remove(DEFAULT) else { return };
        if adds_bos && !self.starts_chats_with_bos && !self.writes_bos(&source) {
            log::warn!("the chat template writes no BOS token, but from a GGUF file chats start with one, as texts do");
        }
    }

    pub(super) fn templates_as_gguf(&self) -> Map<String, Value> {
        let mut metadata = Map::new();
        let mut names = Vec::new();
        for (name, source) in self.chat_templates() {
            let source = amendment::to_gguf(&source);
            if name == DEFAULT {
                metadata.insert(GGUF_KEY.into(), json!(source));
            } else {
                let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
                metadata.insert(format!("{GGUF_KEY}.{name}"), json!(source));
                names.push(name);
            }
        }
        if !names.is_empty() {
            metadata.insert(format!("{GGUF_KEY}s"), json!(names));
        }
        metadata
    }
}

/// The template that the variable [`KEY`] names.
pub fn named<'a>(templates: &'a Templates, name: &Value) -> Result<&'a str> {
    name.as_str().and_then(|name| templates.get(name)).map(String::as_str).ok_or_else(|| {
        let names = Vec::from_iter(templates.keys());
        Error::invalid(OP, format_args!("`{KEY}` must be the name of one of the model's chat templates: {names:?}"))
    })
}
