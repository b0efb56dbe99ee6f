//! Tokenizers of each kind, made here.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use tilegrad::models::{BatchOptions, Example, Message, Tokenizer};
use tilegrad::{Device, Result};

use crate::outcomes::assert_fails;

/// Both files get a byte-order mark.
fn load(tokenizer: Value, config: Value) -> Result<(Tokenizer, TempDir)> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), format!("\u{feff}{tokenizer}")).unwrap();
    fs::write(folder.path().join("tokenizer_config.json"), format!("\u{feff}{config}")).unwrap();
    Ok((Tokenizer::load(&folder)?, folder))
}

fn vocabulary(tokens: &str) -> Value {
    tokens.split(' ').zip(0..).collect()
}

fn word_piece() -> Value {
    json!({
        "model": {
            "type": "WordPiece", "vocab": vocabulary("? [CLS] [SEP] [PAD] a b ##b"), "unk_token": "?",
            "continuing_subword_prefix": "##", "max_input_chars_per_word": 9,
        },
        "pre_tokenizer": { "type": "Whitespace" },
        "post_processor": { "type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2] },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
    })
}

/// As Llama 2's, it puts a space before any text and does not split it into words.
fn metaspace() -> Value {
    let spaces = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
    let merges = json!([["▁", "д"], ["世", "界"], ["世", "世"], ["▁д", "а"]]);
    let model = json!({ "type": "BPE", "vocab": vocabulary("▁ д а 世 界 \n ▁д 世界 世世 ▁да"), "merges": merges });
    json!({ "model": model, "pre_tokenizer": spaces, "decoder": spaces })
}

pub fn bytes_with(config: Value) -> Result<(Tokenizer, TempDir)> {
    let folder = tempfile::tempdir().unwrap();
    Tokenizer::bytes()?.save(&folder)?;
    load(serde_json::from_slice(&fs::read(folder.path().join("tokenizer.json")).unwrap()).unwrap(), config)
}

#[test]
fn streamed_text_keeps_its_spaces() -> Result<()> {
    for (kind, prompt, whole) in [(word_piece(), "a", "a b ab a"), (metaspace(), "да", "да да 世界 д")] {
        let (tokenizer, _) = load(kind, json!({}))?;
        let given = tokenizer.encode(prompt)?;
        let mut stream = tokenizer.stream(&given);
        let mut text = prompt.to_owned();
        for &token in &tokenizer.encode(whole)?[given.len()..] {
            text += &stream.push(token)?;
        }
        assert_eq!(text + &stream.finish()?, whole);
    }
    Ok(())
}

#[test]
fn a_long_text_has_the_tokens_that_it_would_in_one_piece() -> Result<()> {
    let (tokenizer, _) = load(metaspace(), json!({}))?;
    assert!(tokenizer.encode(&"да 世界\n ".repeat(11_000))? == [[9, 0, 7, 5].repeat(11_000), vec![0]].concat());
    // No spaces, and pairs that a cut in the wrong place would put out of step.
    assert!(tokenizer.encode(&"世".repeat(50_001))? == [vec![0], vec![8; 25_000], vec![3]].concat());
    // No tokens at all where the first window ends.
    let (tokenizer, _) = load(word_piece(), json!({}))?;
    assert_eq!(tokenizer.encode(&format!("a{}ab", " ".repeat(140_000)))?, [4, 4, 6]);
    Ok(())
}

#[test]
fn pairs_get_special_tokens_truncation_and_padding() -> Result<()> {
    let (tokenizer, _) = load(word_piece(), json!({ "pad_token": { "content": "[PAD]" }, "cls_token": "[CLS]" }))?;
    assert_eq!(tokenizer.encode_with_special_tokens("ab")?, [1, 4, 6, 2]);
    assert_eq!(tokenizer.encode_with_special_tokens("[CLS] ab")?, [1, 4, 6, 2]);
    let pairs = [("a", "b"), ("a a a a a", "b b")];
    let options = BatchOptions::new().truncate(7).pad_to_multiple_of(4);
    let batch = tokenizer.batch_pairs(&pairs, options, &Device::cpu())?;
    assert_eq!(batch.ids.to_vec::<i32>()?, [[1, 4, 2, 5, 2, 3, 3, 3], [1, 4, 4, 2, 5, 5, 2, 3]].concat());
    assert_eq!(batch.type_ids.to_vec::<i32>()?, [[0, 0, 0, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1, 0]].concat());
    assert_eq!(batch.mask.to_vec::<i32>()?, [[1, 1, 1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 1, 1, 1, 0]].concat());
    assert_fails(tokenizer.batch_pairs(&pairs, options.truncate(2), &Device::cpu()), "3 special tokens do not fit");
    Ok(())
}

/// The example's text, with a dot for each token that the loss leaves out.
pub fn answers(example: &Example) -> String {
    let shown = |(&token, &counts): (&i32, &bool)| if counts { token as u8 as char } else { '.' };
    example.tokens.iter().zip(&example.is_answer).map(shown).collect()
}

#[test]
fn a_chat_follows_its_template_through_saving_and_learns_only_answers() -> Result<()> {
    // As Qwen3's does, it writes more in an answer that is the last.
    let template = "{% for m in messages %}\n{{ m.role[0].upper() }}:\
        {% if loop.last and m.role == 'assistant' %}*{% endif %}{{ m.content.strip() + eos_token }}{% endfor %}\
        {% if add_generation_prompt %}A:{% endif %}";
    let (original, folder) = bytes_with(json!({ "chat_template": template, "eos_token": "$" }))?;
    original.save(folder.path().join("copy"))?;
    let tokenizer = Tokenizer::load(folder.path().join("copy"))?;
    let turns = [("user", "no"), ("assistant", "no "), ("user", "hi"), ("assistant", "yes")];
    let turns = turns.map(|(role, content)| Message::new(role, content));
    assert_eq!(tokenizer.decode(&tokenizer.chat_prompt(&turns[..3])?)?, "U:no$A:no$U:hi$A:");
    assert_eq!(answers(&tokenizer.chat_example(&turns)?), ".......no$.......*yes$");
    let mut only_the_last = turns.clone();
    only_the_last[1].is_in_loss = false;
    assert_eq!(answers(&tokenizer.chat_example(&only_the_last)?), ".................*yes$");

    let example = tokenizer.completion_example("ab", "c")?;
    let (inputs, labels) = Example::batch([&example], 100, &Device::cpu())?;
    assert_eq!((inputs.shape(), &inputs.to_vec::<i32>()?[..3]), (&[1, 8][..], &[97, 98, 99][..]));
    assert_eq!(labels.to_vec::<i32>()?, [&[-100, 99, 36], &[-100; 5][..]].concat());

    assert_fails(Tokenizer::bytes()?.chat_prompt(&turns), "the model has no chat template");
    let (refusing, _) = bytes_with(json!({ "chat_template": "{{ raise_exception('roles must alternate') }}" }))?;
    assert_fails(refusing.chat_prompt(&turns), "roles must alternate");
    Ok(())
}

#[test]
fn phi_3_keeps_the_space_that_its_file_puts_after_a_special_token() -> Result<()> {
    let spaces = json!([{ "type": "Prepend", "prepend": "▁" }, { "type": "Replace", "pattern": { "String": " " }, "content": "▁" }]);
    let file = json!({ "model": metaspace()["model"], "normalizer": { "type": "Sequence", "normalizers": spaces } });
    let (as_llama, folder) = load(file, json!({ "tokenizer_class": "LlamaTokenizer", "eos_token": "<|end|>" }))?;
    assert_eq!(as_llama.encode("<|end|>да")?, [10, 1, 2]);
    fs::write(folder.path().join("config.json"), r#"{"model_type": "phi3"}"#).unwrap();
    assert_eq!(Tokenizer::load(&folder)?.encode("<|end|>да")?, [10, 9]);
    Ok(())
}
