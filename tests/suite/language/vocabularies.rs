//! The tokenizers of GGUF files that leave some of theirs unsaid, as Ollama's and older converters' do.

use serde_json::{Value, json};
use tilegrad::io::{Gguf, GgufTensor};
use tilegrad::models::{Message, Tokenizer};
use tilegrad::{Device, Format, Result, Tensor};

/// The tokenizer of a file with these `tokenizer.ggml` keys, whose embedding has `rows`.
fn load(architecture: &str, rows: usize, keys: &Value) -> Result<Tokenizer> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let keys = keys.as_object().unwrap().iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value.clone()));
    let metadata = keys.chain([("general.architecture".into(), json!(architecture))]).collect();
    let pieces = Box::new([Tensor::new(vec![0.0_f32; rows], &Device::cpu())].into_iter());
    let embedding = GgufTensor { name: "token_embd.weight".into(), shape: vec![rows, 1], format: Format::F32, pieces };
    Gguf::write(&path, &metadata, vec![embedding])?;
    Tokenizer::load(&path)
}

#[test]
fn a_missing_pre_tokenizer_is_that_of_the_family() -> Result<()> {
    // Llama 3 joins a bracket to the word after it, and digits in threes. Qwen takes digits singly.
    let mut keys = json!({
        "model": "gpt2", "tokens": ["(", "a", "1", "(a", "11", "<|begin_of_text|>", "<|eot_id|>"],
        "token_type": [1, 1, 1, 1, 1, 3, 1], "merges": ["( a", "1 1"], "bos_token_id": 5,
    });
    let encode = |architecture, keys: &Value| load(architecture, 7, keys)?.encode_with_special_tokens("(a11<|eot_id|>");
    assert_eq!(encode("llama", &keys)?, [5, 3, 4, 6]);
    keys["pre"] = json!("default");
    assert_eq!(encode("llama", &keys)?, [5, 3, 4, 6]);
    assert_eq!(encode("qwen3", &keys)?, [3, 2, 2, 6]);
    keys["tokens"][6] = json!("<end>");
    assert_eq!(load("llama", 7, &keys)?.encode_with_special_tokens("(a11")?, [0, 1, 4]);
    Ok(())
}

#[test]
fn qwen_composes_accents_unless_its_file_says_otherwise() -> Result<()> {
    // The bytes of a combining acute accent, and of é.
    let mut keys = json!({ "model": "gpt2", "tokens": ["e", "Ì", "ģ", "Ã", "©"], "merges": [] });
    let encode = |keys: &Value| load("llama", 5, keys)?.encode("e\u{301}");
    for (pre, expected) in [("qwen2", &[3, 4][..]), ("qwen35", &[3, 4]), ("smollm", &[0, 1, 2])] {
        keys["pre"] = json!(pre);
        assert_eq!(encode(&keys)?, expected);
    }
    keys["normalizer.nfc"] = json!(true);
    assert_eq!(encode(&keys)?, [3, 4]);
    keys["pre"] = json!("qwen2");
    keys["normalizer.nfc"] = json!(false);
    assert_eq!(encode(&keys)?, [0, 1, 2]);
    Ok(())
}

#[test]
fn ollamas_gemma_4_follows_its_merges_and_not_its_scores() -> Result<()> {
    let keys = json!({
        "model": "llama", "pre": "gemma4", "tokens": ["<bos>", "▁", "a", "b", "c", "ab", "bc"],
        "token_type": [3, 1, 1, 1, 1, 1, 1], "scores": [0.0, 0.0, 0.0, 0.0, 0.0, 2.0, 1.0], "merges": ["b c", "a b"],
        "bos_token_id": 0, "add_bos_token": false,
    });
    assert_eq!(load("gemma4", 7, &keys)?.encode_with_special_tokens("abc a")?, [0, 2, 6, 1, 2]);
    Ok(())
}

#[test]
fn ollamas_gemma_3_has_no_space_before_a_text_and_gets_its_turns() -> Result<()> {
    let mut tokens =
        vec!["<bos>".to_owned(), "<start_of_turn>".into(), "<end_of_turn>".into(), "▁".into(), "\n".into()];
    tokens.extend(('a'..='z').map(String::from).chain(["<image_soft_token>".into()]));
    let kinds = Vec::from_iter(tokens.iter().map(|token| if token.starts_with('<') { 3 } else { 1 }));
    let keys = json!({
        "model": "llama", "tokens": tokens, "token_type": kinds, "bos_token_id": 0, "add_padding_token": false,
    });
    let tokenizer = load("gemma3", tokens.len() - 1, &keys)?;
    let prompt = tokenizer.chat_prompt(&[Message::new("system", "be"), Message::new("user", "hi ")])?;
    let text: String = prompt.iter().map(|&id| &*tokens[id as usize]).collect();
    assert_eq!(text, "<bos><start_of_turn>user\nbe\n\nhi<end_of_turn>\n<start_of_turn>model\n");
    assert_eq!(tokenizer.token_id("<image_soft_token>"), None);
    Ok(())
}
