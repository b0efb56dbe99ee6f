//! The `vocab.txt` of an older BERT, as a `tokenizer.json`.

use serde_json::{Map, json};

use crate::Result;
use crate::io::Config;

pub const FILE: &str = "vocab.txt";

/// `settings` are those of `tokenizer_config.json`.
pub fn tokenizer(words: &str, settings: &Config) -> Result<String> {
    let ids: Map<_, _> = words
        .strip_suffix('\n')
        .unwrap_or(words)
        .split('\n')
        .zip(0..)
        .map(|(word, id)| (word.into(), json!(id)))
        .collect();
    let special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"].into_iter().filter_map(|token| {
        let id = ids.get(token)?;
        Some(json!({ "id": id, "content": token, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false }))
    });
    let whole = json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(special),
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "strip_accents": settings.get::<bool>("strip_accents")?,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars")?.unwrap_or(true),
            "lowercase": settings.get("do_lower_case")?.unwrap_or(true),
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", ids.get("[CLS]")], "sep": ["[SEP]", ids.get("[SEP]")] },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
        "model": { "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": ids },
    });
    Ok(whole.to_string())
}
