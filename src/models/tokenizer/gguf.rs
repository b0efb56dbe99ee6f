//! Between a GGUF file's vocabulary and the JSON of `tokenizers`.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::amendment;
use super::reasoning::GEMMA4_TAGS;
use crate::Result;
use crate::io::Config;
use crate::models::end_tokens::NORMAL;

pub const NFC: &str = "tokenizer.ggml.normalizer.nfc";

/// The other kinds of token.
const UNKNOWN: i32 = 2;
pub const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// No real token is near this long, and finding its merges takes time in the square of its length.
const MAX_MERGED_LEN: usize = 512;

/// How a text is split before its bytes are merged. A file gives only a name.
struct PreTokenizer {
    /// The first is the one that is written.
    names: &'static [&'static str],
    /// Each splits the pieces of the one before.
    patterns: &'static [&'static str],
    /// Whether a piece that is in the vocabulary skips the merges. These tokenizers also add a BOS token by default.
    ignore_merges: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const PRE_TOKENIZERS: [PreTokenizer; 9] = [
    PreTokenizer { names: &["gpt-2", "phi-2", "olmo", "mpt"], patterns: &[GPT2], ignore_merges: false },
    PreTokenizer {
        names: &["smollm", "starcoder", "refact", "command-r"],
        patterns: &[r"\p{N}", GPT2],
        ignore_merges: false,
    },
    PreTokenizer { names: &["llama-bpe", "llama3", "llama-v3", "falcon3"], patterns: &[LLAMA3], ignore_merges: true },
    PreTokenizer { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3], ignore_merges: false },
    PreTokenizer { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2], ignore_merges: false },
    PreTokenizer { names: &["qwen35"], patterns: &[QWEN35], ignore_merges: false },
    PreTokenizer { names: &["tekken"], patterns: &[TEKKEN], ignore_merges: true },
    PreTokenizer { names: &["gpt-4o"], patterns: &[GPT4O], ignore_merges: false },
    PreTokenizer {
        names: &["default"],
        patterns: &[r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
        ignore_merges: false,
    },
];

/// The texts of `tokenizer.json` and `tokenizer_config.json`.
pub struct Files {
    pub tokenizer: String,
    pub config: String,
    pub adds_bos: bool,
}

#[derive(Clone, Copy)]
struct SpecialToken<'a> {
    id: usize,
    text: &'a str,
}

/// What a file calls a row of the embedding that the tokenizer does not have. It has no text.
fn padding_token(id: usize) -> String {
    format!("[PAD{id}]")
}

pub fn files(file: &Config) -> Result<Files> {
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let mut tokens: Vec<String> = list(file, &key("tokens"))?.ok_or_else(|| file.error("it has no tokenizer"))?;
    while tokens.last().is_some_and(|last| *last == padding_token(tokens.len() - 1)) {
        tokens.pop();
    }
    let kinds: Vec<i32> = list(file, &key("token_type"))?.unwrap_or_default();
    let special_token = |role: &str| -> Result<Option<SpecialToken>> {
        let id = file.get::<usize>(&key(&format!("{role}_token_id")))?;
        Ok(id.and_then(|id| Some(SpecialToken { id, text: tokens.get(id)? })))
    };
    let model: String = file.need(&key("model"))?;
    let (mut tokenizer, adds_bos_by_default) = match model.as_str() {
        "gpt2" => {
            let pre_tokenizer = read_pre_tokenizer(file)?;
            (byte_level_bpe(file, pre_tokenizer)?, pre_tokenizer.ignore_merges)
        }
        "llama" | "gemma4" => (sentencepiece_bpe(file, &tokens)?, true),
        other => {
            return Err(file.error(format_args!(
                "its tokenizer is of the kind {other:?}, and only gpt2, llama and gemma4 are supported"
            )));
        }
    };
    if file.flag(NFC)? {
        let others = tokenizer["normalizer"].take();
        let nfc = json!({ "type": "NFC" });
        tokenizer["normalizer"] =
            if others.is_null() { nfc } else { json!({ "type": "Sequence", "normalizers": [nfc, others] }) };
    }
    let vocabulary = Map::from_iter(tokens.iter().enumerate().map(|(id, token)| (token.clone(), json!(id))));
    let unknown = kinds.iter().position(|&kind| kind == UNKNOWN).and_then(|id| tokens.get(id));
    tokenizer["model"]["vocab"] = vocabulary.into();
    tokenizer["model"]["unk_token"] = json!(unknown);
    tokenizer["added_tokens"] = added_tokens(file, &tokens, &kinds)?.into();

    let bos = special_token("bos")?;
    let eos = special_token("eos")?;
    // Some files of Gemma 4 say that it has no BOS token, and llama.cpp overrules them.
    let adds_bos = file.get(&key("add_bos_token"))?.unwrap_or(adds_bos_by_default) || model == "gemma4";
    let adds_eos = file.flag(&key("add_eos_token")).unwrap_or(false);
    tokenizer["post_processor"] = post_processor(bos.filter(|_| adds_bos), eos.filter(|_| adds_eos));

    let chat_template: Option<String> = file.get("tokenizer.chat_template")?;
    let chat_template = chat_template.as_deref().map(amendment::from_gguf);
    let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "chat_template": chat_template });
    for (role, name) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")] {
        config[format!("{name}_token")] = json!(special_token(role)?.map(|token| token.text));
    }
    Ok(Files { tokenizer: tokenizer.to_string(), config: format!("{config:#}\n"), adds_bos: adds_bos && bos.is_some() })
}

/// No key says that special tokens strip the spaces after them: llama.cpp tells by the model's name.
pub fn names_phi3(name: &str) -> bool {
    ["phi-3", "phi3"].iter().any(|part| name.to_lowercase().contains(part))
}

fn added_tokens(file: &Config, tokens: &[String], kinds: &[i32]) -> Result<Vec<Value>> {
    let is_phi3 = names_phi3(&file.get::<String>("general.name")?.unwrap_or_default());
    let mut added = Vec::new();
    for (id, (token, &kind)) in tokens.iter().zip(kinds).enumerate() {
        if [UNKNOWN, CONTROL, USER_DEFINED].contains(&kind) {
            let rstrip = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.as_str());
            added.push(json!({
                "id": id, "content": token, "special": kind != USER_DEFINED, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": rstrip,
            }));
        }
    }
    Ok(added)
}

/// The step that puts each text between `bos` and `eos`.
fn post_processor(bos: Option<SpecialToken>, eos: Option<SpecialToken>) -> Value {
    let special = |token: SpecialToken| json!({ "SpecialToken": { "id": token.text, "type_id": 0 } });
    let framed = |id: &str| {
        let text = json!({ "Sequence": { "id": id, "type_id": 0 } });
        [bos.map(special), Some(text), eos.map(special)].into_iter().flatten()
    };
    let mut special_tokens = Map::new();
    for SpecialToken { id, text } in bos.into_iter().chain(eos) {
        special_tokens.insert(text.to_owned(), json!({ "id": text, "ids": [id], "tokens": [text] }));
    }
    json!({
        "type": "TemplateProcessing",
        "single": Vec::from_iter(framed("A")),
        "pair": Vec::from_iter(framed("A").chain(framed("B"))),
        "special_tokens": special_tokens,
    })
}

/// An error of [`Config::get`] would quote the whole list.
fn list<T: serde::de::DeserializeOwned>(file: &Config, name: &str) -> Result<Option<Vec<T>>> {
    let read = |value| {
        serde::Deserialize::deserialize(value).map_err(|error| file.error(format_args!("{name} is wrong: {error}")))
    };
    file.entries.get(name).map(read).transpose()
}

fn read_pre_tokenizer(file: &Config) -> Result<&'static PreTokenizer> {
    let name = file.get::<String>("tokenizer.ggml.pre")?.unwrap_or("default".into());
    let found = PRE_TOKENIZERS.iter().find(|pre_tokenizer| pre_tokenizer.names.contains(&&*name));
    found.ok_or_else(|| file.error(format_args!("its way to split text, {name:?}, is not supported")))
}

fn byte_level_bpe(file: &Config, pre_tokenizer: &PreTokenizer) -> Result<Value> {
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let split =
        |pattern| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let merges: Vec<String> = list(file, "tokenizer.ggml.merges")?.unwrap_or_default();
    let steps = Vec::from_iter(pre_tokenizer.patterns.iter().map(split).chain([bytes.clone()]));
    Ok(json!({
        "version": "1.0",
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "decoder": bytes,
        "model": { "type": "BPE", "merges": merges, "ignore_merges": pre_tokenizer.ignore_merges },
    }))
}

/// SentencePiece's BPE, which first merges the pair whose token has the best score.
fn sentencepiece_bpe(file: &Config, tokens: &[String]) -> Result<Value> {
    let scores: Vec<Option<f64>> = list(file, "tokenizer.ggml.scores")?.unwrap_or_default();
    let ids: HashMap<&str, usize> = tokens.iter().map(|token| &**token).zip(0..).collect();
    let mut merges = Vec::new();
    for (id, token) in tokens.iter().enumerate().filter(|(_, token)| token.len() <= MAX_MERGED_LEN) {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let score = scores.get(id).copied().flatten().unwrap_or(0.0);
        merges.extend(
            halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).map(|pair| (score, pair)),
        );
    }
    merges.sort_by(|(score, _), (other_score, _)| other_score.total_cmp(score));
    let listed: Option<Vec<String>> =
        if file.entries["tokenizer.ggml.model"] == "gemma4" { list(file, "tokenizer.ggml.merges")? } else { None };
    let merges = match &listed {
        Some(listed) => Vec::from_iter(listed.iter().filter_map(|pair| pair.split_once(' '))),
        None => Vec::from_iter(merges.into_iter().map(|(_, pair)| pair)),
    };
    let adds_space_prefix = file.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(listed.is_none());
    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let normalizers =
        adds_space_prefix.then(|| json!({ "type": "Prepend", "prepend": "▁" })).into_iter().chain([replace(" ", "▁")]);
    let strip = adds_space_prefix.then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    let decoders =
        [replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })].into_iter().chain(strip);
    Ok(json!({
        "version": "1.0",
        "normalizer": { "type": "Sequence", "normalizers": Vec::from_iter(normalizers) },
        "decoder": { "type": "Sequence", "decoders": Vec::from_iter(decoders) },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true, "fuse_unk": true },
    }))
}

/// The vocabulary of a `tokenizer.json` as GGUF metadata, padded to `vocab_size` tokens.
pub fn metadata(tokenizer: &Value, architecture: &str, vocab_size: usize) -> Result<Map<String, Value>, String> {
    let model = &tokenizer["model"];
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let vocabulary =
        model["vocab"].as_object().filter(|_| model["type"] == "BPE").ok_or("only a BPE tokenizer can be written")?;
    let is_sentencepiece = model["byte_fallback"] == true;
    let steps = json!([tokenizer["normalizer"], tokenizer["pre_tokenizer"]]).to_string();
    let adds_space_prefix =
        steps.contains(r#""Prepend""#) || (steps.contains("Metaspace") && !steps.contains(r#""never""#));
    let merges = model["merges"].as_array().into_iter().flatten().map(|pair| [text(&pair[0]), text(&pair[1])]);
    // llama.cpp's tokenizer for Gemma 4 splits at line breaks, and puts no space before a text.
    let spans_lines = |token: String| token.contains('\n') && !token.trim_matches('\n').is_empty();
    let is_gemma4 = architecture == "gemma4"
        && is_sentencepiece
        && !adds_space_prefix
        && !merges.clone().map(|pair| pair.concat()).any(spans_lines);
    let is_byte =
        |token: &str| is_sentencepiece && token.len() == 6 && token.starts_with("<0x") && token.ends_with('>');
    let plain = vocabulary.iter().map(|(token, id)| (id, token.clone(), if is_byte(token) { BYTE } else { NORMAL }));
    let added = tokenizer["added_tokens"].as_array().into_iter().flatten().map(|token| {
        let kind = added_kind(&text(&token["content"]), token["special"] == true);
        // llama.cpp reads and writes such a token just as it stands.
        let is_verbatim = is_sentencepiece && !is_gemma4 && kind == USER_DEFINED;
        let content = text(&token["content"]).replace('▁', if is_verbatim { " " } else { "▁" });
        (&token["id"], content, if token["content"] == model["unk_token"] { UNKNOWN } else { kind })
    });
    let mut tokens: Vec<(String, i32)> = (0..vocab_size).map(|id| (padding_token(id), UNUSED)).collect();
    for (id, token, kind) in plain.chain(added) {
        // A token past the model's embedding can be neither read nor written.
        if let Some(slot) = id.as_u64().and_then(|id| tokens.get_mut(id as usize)) {
            *slot = (token, kind);
        }
    }
    let listed_merges = || merges.clone().map(|pair| pair.join(" ")).collect();
    let model_entries = if is_gemma4 {
        vec![("model", json!("gemma4")), ("merges", listed_merges()), ("add_space_prefix", json!(false))]
    } else if is_sentencepiece {
        let mut ranks = HashMap::new();
        for (rank, pair) in merges.clone().enumerate() {
            ranks.entry(pair.concat()).or_insert(rank as f64);
        }
        let scores = Vec::from_iter(tokens.iter().map(|(token, _)| -ranks.get(token).copied().unwrap_or(1e9)));
        vec![("model", json!("llama")), ("scores", json!(scores)), ("add_space_prefix", json!(adds_space_prefix))]
    } else {
        vec![
            ("model", json!("gpt2")),
            ("pre", json!(pre_tokenizer_name(tokenizer)?)),
            ("merges", listed_merges()),
            ("normalizer.nfc", json!(is_nfc(&tokenizer["normalizer"])?)),
        ]
    };
    let (tokens, kinds): (Vec<String>, Vec<i32>) = tokens.into_iter().unzip();
    let all = model_entries.into_iter().chain([("tokens", json!(tokens)), ("token_type", json!(kinds))]);
    Ok(all.map(|(name, value)| (format!("tokenizer.ggml.{name}"), value)).collect())
}

/// The kind that llama.cpp's converter gives an added token. It prints those that are user-defined.
fn added_kind(token: &str, is_special: bool) -> i32 {
    let is_between = |start: &str, end: &str| token.starts_with(start) && token.ends_with(end);
    let looks_special = ["<pad>", "<mask>", "<2mass>", "[@BOS@]"].contains(&token)
        || is_between("<|", "|>")
        || is_between("<｜", "｜>")
        || is_between("<unused", ">");
    if (is_special || looks_special) && !GEMMA4_TAGS.contains(&token) { CONTROL } else { USER_DEFINED }
}

/// NFC is the only normaliser of a byte-level tokenizer that a file can name.
fn is_nfc(normalizer: &Value) -> Result<bool, String> {
    let steps = normalizer["normalizers"].as_array().map_or(std::slice::from_ref(normalizer), |steps| steps);
    let kinds = Vec::from_iter(steps.iter().filter_map(|step| step["type"].as_str()));
    match kinds.iter().find(|&&kind| kind != "NFC") {
        Some(other) => Err(format!("llama.cpp does not have this tokenizer's normaliser, {other}")),
        None => Ok(!kinds.is_empty()),
    }
}

fn pre_tokenizer_name(tokenizer: &Value) -> Result<&'static str, String> {
    let given = &tokenizer["pre_tokenizer"];
    let steps = given["pretokenizers"].as_array().map_or(std::slice::from_ref(given), |steps| steps);
    let pattern = |step: &Value| match step["type"].as_str() {
        Some("Digits") if step["individual_digits"] == true => Some(r"\p{N}".to_owned()),
        Some("ByteLevel") if step["add_prefix_space"] != true => (step["use_regex"] != false).then(|| GPT2.to_owned()),
        _ => Some(step["pattern"]["Regex"].as_str().unwrap_or_default().to_owned()),
    };
    let patterns: Vec<String> = steps.iter().filter_map(pattern).collect();
    // With nothing to merge, every pre-tokenizer gives the same tokens.
    let has_merges = tokenizer["model"]["merges"].as_array().is_some_and(|merges| !merges.is_empty());
    let mut alike = PRE_TOKENIZERS.iter().filter(|pre_tokenizer| pre_tokenizer.patterns == patterns || !has_merges);
    let best = alike
        .clone()
        .find(|pre_tokenizer| pre_tokenizer.ignore_merges == (tokenizer["model"]["ignore_merges"] == true));
    let found = best.or(alike.next()).ok_or("llama.cpp has no name for the way that this tokenizer splits text")?;
    Ok(found.names[0])
}
