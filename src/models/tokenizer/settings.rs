//! What `tokenizer_config.json` changes in `tokenizer.json`, as `transformers` reads the two.

use serde_json::Value;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

use crate::io::Config;

pub const ADDED_TOKENS: &str = "added_tokens_decoder";

pub fn apply(settings: &Config, tokenizer: &mut Tokenizer) -> Result<()> {
    // Llama 2's file puts a `▁` after every special token, and its class in `transformers` overrides that.
    let is_llama = settings.get::<String>("tokenizer_class")?.is_some_and(|class| class.starts_with("LlamaTokenizer"));
    if is_llama && serde_json::to_string(&(tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer()))?.contains('▁')
    {
        let add_prefix_space = settings.get("add_prefix_space")?.unwrap_or(true);
        let is_legacy = settings.flag("legacy")?;
        let scheme = if !add_prefix_space {
            PrependScheme::Never
        } else if is_legacy {
            PrependScheme::Always
        } else {
            PrependScheme::First
        };
        tokenizer
            .with_normalizer(None::<NormalizerWrapper>)
            .with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
        // The added tokens that are normalised have to be matched afresh.
        tokenizer.add_tokens(&[]);
    }
    apply_class_overrides(settings, tokenizer)?;
    let listed = settings.section(ADDED_TOKENS)?.entries.into_iter().map(|(id, entry)| Ok((id.parse::<u32>()?, entry)));
    for (id, entry) in listed.collect::<Result<std::collections::BTreeMap<_, _>>>()? {
        let text = special_text(&entry).ok_or("an added token has no content")?;
        let flag = |name: &str| entry[name].as_bool();
        let special = flag("special").unwrap_or(false);
        let token = AddedToken::from(text, special)
            .single_word(flag("single_word").unwrap_or(false))
            .lstrip(flag("lstrip").unwrap_or(false))
            .rstrip(flag("rstrip").unwrap_or(false))
            .normalized(flag("normalized").unwrap_or(!special));
        if tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&id) != Some(&token) {
            tokenizer.add_tokens(&[token]);
        }
    }
    let named = settings.entries.iter().filter(|(name, _)| name.ends_with("_token")).map(|(_, entry)| entry);
    let lists =
        ["additional_special_tokens", "extra_special_tokens"].map(|name| settings.entries.get(name)?.as_array());
    for text in named.chain(lists.into_iter().flatten().flatten()).filter_map(special_text) {
        if tokenizer.encode_fast(text, false)?.len() > 1 || tokenizer.token_to_id(text).is_none() {
            tokenizer.add_special_tokens(&[AddedToken::from(text, true)]);
        }
    }
    Ok(())
}

/// BERT's, RoBERTa's and GPT-2's classes set these from the settings, whatever `tokenizer.json` says.
fn apply_class_overrides(settings: &Config, tokenizer: &mut Tokenizer) -> Result<()> {
    let class = settings.get::<String>("tokenizer_class")?;
    let is_of = |names: [&str; 2]| class.as_ref().is_none_or(|class| names.iter().any(|name| class.starts_with(name)));
    if let Some(&NormalizerWrapper::BertNormalizer(mut normalizer)) = tokenizer.get_normalizer()
        && is_of(["Bert", "DistilBert"])
    {
        normalizer.lowercase = settings.get("do_lower_case")?.unwrap_or(normalizer.lowercase);
        normalizer.strip_accents = settings.get("strip_accents")?.or(normalizer.strip_accents);
        normalizer.handle_chinese_chars =
            settings.get("tokenize_chinese_chars")?.unwrap_or(normalizer.handle_chinese_chars);
        tokenizer.with_normalizer(Some(normalizer)).add_tokens(&[]);
    }
    if let Some(&PreTokenizerWrapper::ByteLevel(mut byte_level)) = tokenizer.get_pre_tokenizer()
        && is_of(["Roberta", "GPT2"])
    {
        byte_level.add_prefix_space = settings.get("add_prefix_space")?.unwrap_or(byte_level.add_prefix_space);
        tokenizer.with_pre_tokenizer(Some(byte_level));
    }
    Ok(())
}

impl super::Tokenizer {
    /// A tokenizer that puts a text in lower case first, but for its special tokens, such as `[MASK]`.
    #[must_use]
    pub fn lowercasing(mut self) -> Self {
        let steps = [NormalizerWrapper::from(Lowercase)].into_iter().chain(self.inner.get_normalizer().cloned());
        let normalizer = Sequence::new(steps.collect());
        self.inner.with_normalizer(Some(normalizer)).add_tokens(&[]);
        self
    }
}

/// A special token is given as its text, or as an object that holds it.
pub fn special_text(entry: &Value) -> Option<&str> {
    entry.get("content").unwrap_or(entry).as_str()
}
