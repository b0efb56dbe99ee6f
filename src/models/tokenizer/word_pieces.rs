//! The `vocab.txt` of an older BERT, as a `tokenizer.json`.

use serde_json::{Map, Value, json};

use crate::Result;
use crate::io::Config;

/// `added` is `added_tokens.json`, and `settings` are those of `tokenizer_config.json`.
pub fn tokenizer(vocab: &str, added: &Config, settings: &Config) -> Result<String> {
    let classes = ["BertTokenizer", "BertTokenizerFast", "DistilBertTokenizer", "DistilBertTokenizerFast"];
    settings.only("tokenizer_class", &classes.map(Into::into))?;
    let lines = vocab.strip_suffix('\n').unwrap_or(vocab).split('\n');
    let ids: Map<_, _> = lines.zip(0..).map(|(word, id)| (word.into(), json!(id))).collect();
    let token = |content: &str, id: &Value, special: bool| {
        json!({
            "id": id, "content": content, "special": special, "normalized": !special,
            "single_word": false, "lstrip": false, "rstrip": false,
        })
    };
    let special =
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"].into_iter().filter_map(|x| Some(token(x, ids.get(x)?, true)));
    let mut others = Vec::from_iter(added.entries.iter().filter(|(word, _)| !ids.contains_key(*word)));
    others.sort_by_key(|(_, id)| id.as_u64());
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(special.chain(others.into_iter().map(|(word, id)| token(word, id, false)))),
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "strip_accents": settings.get::<bool>("strip_accents")?,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars")?.unwrap_or(true),
            "lowercase": settings.get("do_lower_case")?.unwrap_or(true),
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", ids.get("[CLS]")], "sep": ["[SEP]", ids.get("[SEP]")] },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": ids,
        },
    });
    Ok(tokenizer.to_string())
}
