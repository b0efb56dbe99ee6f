//! Between text and tokens.

mod amendment;
mod batch;
mod chat;
mod conversation;
mod embedding;
mod example;
mod gguf;
mod gguf_gaps;
mod harmony;
mod long;
mod marks;
mod message;
mod named_templates;
mod new_tokens;
mod overlay;
mod python;
mod reasoning;
mod settings;
mod stream;
mod template;
mod trained_prompt;
mod word_pieces;

pub use batch::{BatchOptions, TokenBatch};
pub use example::Example;
pub use message::{Chat, Message};
pub use named_templates::Templates as ChatTemplates;
pub(super) use named_templates::templates_in_config;
pub use new_tokens::NewToken;
pub use reasoning::without_reasoning;
pub use stream::TextStream;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{Encoding, Token};

use crate::io::{self, Config, Gguf, read_text};
use crate::models::{Tokenization, end_tokens};
use crate::{Error, Result};
use settings::special_text;

const TOKENIZER_FILE: &str = "tokenizer.json";
const CONFIG_FILE: &str = "tokenizer_config.json";
const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
const TEMPLATE_FILE: &str = "chat_template.jinja";
const END_OF_TEXT: &str = "<|endoftext|>";

/// A Hugging Face tokenizer.
///
/// ```
/// let tokenizer = tilegrad::models::Tokenizer::bytes()?;
/// assert_eq!(tokenizer.encode("né")?, [110, 195, 169]);
/// assert_eq!(tokenizer.decode(&[110, 195, 169])?, "né");
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    /// The entries of `tokenizer_config.json` and `special_tokens_map.json`.
    settings: Config,
    /// The text of each file, to be saved unchanged.
    files: BTreeMap<String, String>,
    /// The chat templates, ready to run.
    templates: named_templates::Templates,
    /// Whether a chat gets the BOS token where its template writes none, as in llama.cpp.
    starts_chats_with_bos: bool,
    /// Whether it is [fitted](Self::fitted_to) for training.
    is_fitted: bool,
    /// The variables that were [given defaults](Self::with_template_defaults) since it was loaded.
    given_defaults: Vec<String>,
    tokenization: Tokenization,
    /// The time that templates get from `strftime_now`, if not the present.
    clock: Option<jiff::ZonedDateTime>,
}

/// What becomes of the `tokenizer_class` in `tokenizer_config.json`.
#[derive(Clone, Copy, PartialEq)]
enum TokenizerClass {
    Honoured,
    Ignored,
}

impl Tokenizer {
    /// The files of a tokenizer in its folder. All but the first are optional.
    pub const FILES: [&str; 4] = [TOKENIZER_FILE, CONFIG_FILE, SPECIAL_TOKENS_FILE, TEMPLATE_FILE];

    /// What an older BERT has in place of `tokenizer.json`: its WordPiece vocabulary, and perhaps added tokens.
    pub const VOCAB_FILES: [&str; 2] = ["vocab.txt", "added_tokens.json"];

    /// Reads the tokenizer of a GGUF file, or `tokenizer.json` in a folder, with the special tokens and the chat templates.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(path, Tokenization::default())
    }

    /// [`load`](Self::load), by the rules that an earlier run has recorded.
    pub fn load_with(path: impl AsRef<Path>, tokenization: Tokenization) -> Result<Self> {
        let path = path.as_ref();
        if Gguf::is_gguf(path) {
            return Self::from_gguf(path, tokenization);
        }
        let [vocab, added_tokens] = Self::VOCAB_FILES.map(|name| path.join(name));
        let has_only_vocab = !path.join(TOKENIZER_FILE).exists() && vocab.exists();
        let mut files = BTreeMap::new();
        for name in Self::FILES {
            let is_required = name == TOKENIZER_FILE && !has_only_vocab;
            if is_required || path.join(name).exists() {
                files.insert(name.to_owned(), read_text(path.join(name))?);
            }
        }
        if has_only_vocab {
            let optional = |path: PathBuf| if path.exists() { Config::load(path) } else { Ok(Config::default()) };
            let settings = optional(path.join(CONFIG_FILE))?;
            let added_tokens = optional(added_tokens)?;
            let tokenizer = word_pieces::tokenizer(&read_text(vocab)?, &added_tokens, &settings)?;
            files.insert(TOKENIZER_FILE.into(), tokenizer);
        }
        if tokenization.reads_named_templates {
            files.extend(named_templates::read_files(path)?);
        }
        // Phi-3's files wrongly name Llama's tokenizer class, which `transformers` ignores.
        let model = Config::load(path.join(Config::FILE));
        let is_phi3 = model.is_ok_and(|model| model.entries.get("model_type") == Some(&json!("phi3")));
        let class = if is_phi3 { TokenizerClass::Ignored } else { TokenizerClass::Honoured };
        Ok(Self { tokenization, ..Self::from_files(files, class, |name| path.join(name))? })
    }

    fn from_gguf(path: &Path, tokenization: Tokenization) -> Result<Self> {
        let mut file = Gguf::open(path)?;
        if tokenization.completes_gguf_tokenizers {
            gguf_gaps::fill(&mut file)?;
        } else {
            file.metadata.entries.shift_remove(gguf::NFC);
        }
        let gguf::Files { tokenizer, config, adds_bos } = gguf::files(&file.metadata)?;
        let files = BTreeMap::from([(TOKENIZER_FILE.into(), tokenizer), (CONFIG_FILE.into(), config)]);
        let mut tokenizer =
            Self { tokenization, ..Self::from_files(files, TokenizerClass::Honoured, |_| path.to_owned())? };
        let mut templates = named_templates::additional_in_gguf(&file.metadata)?;
        if tokenization.reads_named_templates && !templates.is_empty() {
            templates.extend(tokenizer.chat_templates());
            tokenizer.set_templates(templates);
        }
        if adds_bos && tokenization.starts_gguf_chats_with_bos {
            tokenizer.start_chats_with_bos();
        }
        Ok(tokenizer)
    }

    /// Fails if the tokenizer in a GGUF file's metadata is of a kind that is not supported.
    pub(super) fn check_gguf(metadata: &Config) -> Result<()> {
        gguf::files(metadata).map(drop)
    }

    fn from_files(
        files: BTreeMap<String, String>,
        class: TokenizerClass,
        path_of: impl Fn(&str) -> PathBuf,
    ) -> Result<Self> {
        let damaged = |name, error| Error::file(path_of(name), format_args!("this is damaged or cut short: {error}"));
        let mut inner =
            tokenizers::Tokenizer::from_bytes(&files[TOKENIZER_FILE]).map_err(|x| damaged(TOKENIZER_FILE, x))?;
        inner.with_padding(None).with_truncation(None).map_err(|error| damaged(TOKENIZER_FILE, error))?;
        let mut settings = Config::default();
        for name in [CONFIG_FILE, SPECIAL_TOKENS_FILE] {
            // A config with `added_tokens_decoder` supersedes `special_tokens_map.json`, which may be stale.
            if let Some(text) = files.get(name).filter(|_| !settings.entries.contains_key(settings::ADDED_TOKENS)) {
                let entries: Map<_, _> = serde_json::from_str(text).map_err(|error| damaged(name, error.into()))?;
                settings.entries.extend(entries);
            }
        }
        if class == TokenizerClass::Ignored {
            settings.entries.shift_remove("tokenizer_class");
        }
        settings::apply(&settings, &mut inner).map_err(|cause| Error::file(path_of(CONFIG_FILE), cause))?;
        Ok(Self::with_default_settings(inner, settings, files))
    }

    /// Its GGUF metadata, for a model of this `name` and `architecture`, with `vocab_size` rows in its embedding and these stop tokens.
    pub(super) fn gguf_metadata(
        &self,
        name: &str,
        architecture: &str,
        vocab_size: usize,
        stops: &[i32],
    ) -> Result<Map<String, Value>> {
        let tokenizer = serde_json::to_value(&self.inner).map_err(|error| Error::invalid("save_gguf", error))?;
        let mut metadata =
            gguf::metadata(&tokenizer, architecture, vocab_size).map_err(|cause| Error::invalid("save_gguf", cause))?;
        let name = match (self.is_like_phi3(&tokenizer), gguf::names_phi3(name)) {
            (true, false) => format!("{name} (Phi-3)"),
            (false, true) => name.replace("-3", " 3").replace("i3", "i 3").replace("I3", "I 3"),
            _ => name.to_owned(),
        };
        metadata.insert("general.name".into(), json!(name));

        let bos = self.special_token("bos_token");
        let eos = self.special_token("eos_token").or(stops.first().copied());
        // Those that llama.cpp knows by their text must not take the two keys from others.
        let text_of = |token: i32| self.inner.id_to_token(token as u32).unwrap_or_default();
        let mut stops = stops.to_vec();
        stops.retain(|&token| !end_tokens::is_file_separator(&text_of(token)));
        stops.sort_by_key(|&token| end_tokens::is_usual_end(&text_of(token)));
        let all_stops = self.end_of_turn().ok().flatten().into_iter().chain(stops);
        let mut other_stops = all_stops.filter(|&token| Some(token) != eos);
        let end_of_turn = other_stops.next();
        let end_of_message = other_stops.find(|&token| Some(token) != end_of_turn);
        let added = self.encode_with_special_tokens("")?;
        let starts_with_bos = added.first().copied() == bos;
        let ends_with_eos = added.len() > usize::from(starts_with_bos) && added.last().copied() == eos;
        let is_gemma4 = metadata["tokenizer.ggml.model"] == "gemma4";
        // llama.cpp has one key for texts and for chats, so it follows the fine-tune.
        let wants_bos = self.starts_chats_with_bos || (starts_with_bos && !self.was_tuned_without_bos());
        let adds_bos = bos.is_some() && (wants_bos || is_gemma4);
        self.warn_of_other_prompts_in_gguf(adds_bos);
        metadata.extend(self.templates_as_gguf());
        let entries = [
            ("ggml.bos_token_id", json!(bos)),
            ("ggml.eos_token_id", json!(eos)),
            ("ggml.eot_token_id", json!(end_of_turn)),
            ("ggml.eom_token_id", json!(end_of_message)),
            ("ggml.unknown_token_id", json!(self.special_token("unk_token"))),
            ("ggml.padding_token_id", json!(self.special_token("pad_token"))),
            ("ggml.add_bos_token", json!(adds_bos)),
            ("ggml.add_eos_token", json!(ends_with_eos)),
        ];
        for (name, value) in entries {
            if !value.is_null() {
                metadata.insert(format!("tokenizer.{name}"), value);
            }
        }
        Ok(metadata)
    }

    /// Only in a model named Phi-3 does llama.cpp have special tokens strip the spaces after them. It then needs four
    /// particular tokens to exist.
    fn is_like_phi3(&self, tokenizer_json: &Value) -> bool {
        let mut added = tokenizer_json["added_tokens"].as_array().into_iter().flatten();
        added.any(|token| token["content"] == "<|end|>" && token["rstrip"] == true)
            && ["<unk>", "<s>", "</s>", END_OF_TEXT].iter().all(|token| self.inner.token_to_id(token).is_some())
    }

    /// The tokenizer whose tokens are the bytes of UTF-8.
    pub fn bytes() -> Result<Self> {
        // The byte-level alphabet keeps the visible Latin-1 characters, and numbers the rest from 256.
        let mut spare = '\u{100}'..;
        let symbol = |byte: u8| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some((char::from(byte).to_string(), u32::from(byte))),
            _ => Some((spare.next()?.to_string(), u32::from(byte))),
        };
        let model = BPE::builder().vocab_and_merges((0..=u8::MAX).filter_map(symbol).collect::<Vocab>(), Vec::new());
        let mut inner = tokenizers::Tokenizer::new(model.build().map_err(failed("Tokenizer::bytes"))?);
        let byte_level = ByteLevel::new(false, false, false);
        inner.with_pre_tokenizer(Some(byte_level)).with_decoder(Some(byte_level));
        let text = inner.to_string(false).map_err(failed("Tokenizer::bytes"))?;
        Ok(Self::with_default_settings(inner, Config::default(), BTreeMap::from([(TOKENIZER_FILE.into(), text)])))
    }

    /// GPT-2's files do not name its BOS and EOS token, and `transformers` needs a class for a bare `tokenizer.json`.
    fn with_default_settings(
        inner: tokenizers::Tokenizer,
        mut settings: Config,
        mut files: BTreeMap<String, String>,
    ) -> Self {
        let end_of_text = inner.token_to_id(END_OF_TEXT).map(|_| END_OF_TEXT);
        for name in ["bos_token", "eos_token"] {
            settings.entries.entry(name).or_insert(json!(end_of_text));
        }
        let mut config =
            json!({ "tokenizer_class": "PreTrainedTokenizerFast", "bos_token": end_of_text, "eos_token": end_of_text });
        if let Some(padding) = ["[PAD]", "<pad>"].into_iter().find(|token| inner.token_to_id(token).is_some()) {
            config["pad_token"] = json!(padding);
        }
        files.entry(CONFIG_FILE.into()).or_insert(format!("{config:#}\n"));
        let mut tokenizer = Self {
            inner,
            settings,
            files,
            templates: BTreeMap::new(),
            starts_chats_with_bos: false,
            is_fitted: false,
            given_defaults: Vec::new(),
            tokenization: Tokenization::default(),
            clock: None,
        };
        tokenizer.prepare_templates();
        tokenizer
    }

    /// Writes the tokenizer, with its special tokens and chat templates, in `folder`, which is made if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        for (name, text) in &self.files {
            let path = io::path_to_write(&folder, name)?;
            io::write_atomically(path, |file| std::io::Write::write_all(file, text.as_bytes()))?;
        }
        // Another tokenizer's would be taken for a part of this one.
        let templates = named_templates::read_files(folder.as_ref())?;
        for name in Self::FILES.into_iter().chain(templates.keys().map(String::as_str)) {
            if !self.files.contains_key(name) {
                io::remove_file(folder.as_ref().join(name))?;
            }
        }
        Ok(())
    }

    /// The names of the files that [`save`](Self::save) writes.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    /// The tokens of `text`, with no special ones added.
    pub fn encode(&self, text: &str) -> Result<Vec<i32>> {
        long::encode(&self.inner, text).map_err(failed("Tokenizer::encode"))
    }

    /// The tokens of `text` between the special ones that the model expects, such as `<s>`, or `[CLS]` and `[SEP]`.
    /// Those that the text has already are not added again.
    pub fn encode_with_special_tokens(&self, text: &str) -> Result<Vec<i32>> {
        const PLACEHOLDER: u32 = u32::MAX;
        // The post-processor gets a placeholder, since a whole text's `Encoding` is a hundred times its size.
        let placeholder = Encoding::from_tokens(vec![Token::new(PLACEHOLDER, String::new(), (0, 0))], 0);
        let frame = self.inner.post_process(placeholder, None, true).map_err(failed("Tokenizer::encode"))?;
        let frame = token_ids(&frame);
        let tokens = self.encode(text)?;
        let mut sides = frame.split(|&id| id == PLACEHOLDER as i32);
        let before = sides.next().filter(|before| !tokens.starts_with(before)).unwrap_or_default();
        let after = sides.next().filter(|after| !tokens.ends_with(after)).unwrap_or_default();
        Ok([before, &tokens, after].concat())
    }

    /// The text of `tokens`, without the special ones. Part of a character becomes U+FFFD.
    pub fn decode(&self, tokens: &[i32]) -> Result<String> {
        let ids: Vec<u32> = tokens.iter().map(|&token| token as u32).collect();
        self.inner.decode(&ids, true).map_err(failed("Tokenizer::decode"))
    }

    /// The id of a token, such as `[MASK]`.
    pub fn token_id(&self, token: &str) -> Option<i32> {
        self.inner.token_to_id(token).map(|id| id as i32)
    }

    /// The id of the special token that has a role, such as `"eos_token"` or `"pad_token"`.
    pub fn special_token(&self, role: &str) -> Option<i32> {
        self.token_id(self.special_text(role)?)
    }

    fn special_text(&self, role: &str) -> Option<&str> {
        special_text(self.settings.entries.get(role)?)
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tokenizer({} tokens)", self.inner.get_vocab_size(true))
    }
}

fn token_ids(encoding: &Encoding) -> Vec<i32> {
    encoding.get_ids().iter().map(|&id| id as i32).collect()
}

fn failed(op: &'static str) -> impl Fn(tokenizers::Error) -> Error {
    move |error| Error::invalid(op, error)
}
