//! Between a GGUF file's vocabulary and the JSON of `tokenizers`.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::Result;
use crate::io::Config;

/// The kinds of token.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// No real token is near this long, and finding its merges takes time in the square of its length.
const LONGEST_MERGED: usize = 512;

/// How a text is cut before its bytes are merged. A file gives only a name.
struct Splitting {
    /// The first is the one that is written.
    names: &'static [&'static str],
    /// Each cuts the pieces of the one before.
    patterns: &'static [&'static str],
    /// A piece that is a token is not merged up from its bytes, and a text begins with the start token.
    takes_whole_words: bool,
}

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const SPLITTINGS: [Splitting; 9] = [
    Splitting { names: &["gpt-2", "phi-2", "olmo", "mpt"], patterns: &[GPT2], takes_whole_words: false },
    Splitting {
        names: &["smollm", "starcoder", "refact", "command-r"],
        patterns: &[r"\p{N}", GPT2],
        takes_whole_words: false,
    },
    Splitting { names: &["llama-bpe", "llama3", "llama-v3", "falcon3"], patterns: &[LLAMA3], takes_whole_words: true },
    Splitting { names: &["dbrx", "smaug-bpe"], patterns: &[LLAMA3], takes_whole_words: false },
    Splitting { names: &["qwen2", "deepseek-r1-qwen"], patterns: &[QWEN2], takes_whole_words: false },
    Splitting { names: &["qwen35"], patterns: &[QWEN35], takes_whole_words: false },
    Splitting { names: &["tekken"], patterns: &[TEKKEN], takes_whole_words: true },
    Splitting { names: &["gpt-4o"], patterns: &[GPT4O], takes_whole_words: false },
    Splitting {
        names: &["default"],
        patterns: &[r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]"],
        takes_whole_words: false,
    },
];

/// The texts of `tokenizer.json` and `tokenizer_config.json`.
pub fn files(file: &Config) -> Result<[String; 2]> {
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let tokens: Vec<String> = list(file, &key("tokens"))?.ok_or_else(|| file.error("it has no tokenizer"))?;
    let kinds: Vec<i32> = list(file, &key("token_type"))?.unwrap_or_default();
    let text_of = |role: &str| {
        Ok::<_, crate::Error>(
            file.get::<usize>(&key(&format!("{role}_token_id")))?.and_then(|id| Some((id, tokens.get(id)?))),
        )
    };
    let vocabulary: Map<String, Value> =
        tokens.iter().enumerate().map(|(id, token)| (token.clone(), json!(id))).collect();
    let (mut whole, usually_starts) = match &*file.need::<String>(&key("model"))? {
        "gpt2" => of_bytes(file)?,
        "llama" | "gemma4" => (of_pieces(file, &tokens)?, true),
        other => {
            return Err(file.error(format_args!(
                "its tokenizer is of the kind {other:?}, and only gpt2, llama and gemma4 are supported"
            )));
        }
    };
    whole["model"]["vocab"] = vocabulary.into();
    whole["model"]["unk_token"] = json!(kinds.iter().position(|&kind| kind == UNKNOWN).and_then(|id| tokens.get(id)));
    let added =
        tokens.iter().zip(&kinds).enumerate().filter(|(_, (_, kind))| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    // llama.cpp tells by the model's name that its special tokens take the spaces after them, and no file says so.
    let name = file.get::<String>("general.name")?.unwrap_or_default().to_lowercase();
    let strips = |token: &str| {
        (name.contains("phi-3") || name.contains("phi3")) && !["<unk>", "<s>", "<|endoftext|>"].contains(&token)
    };
    let added = added.map(|(id, (token, &kind))| {
        json!({ "id": id, "content": token, "special": kind != USER_DEFINED, "normalized": false, "single_word": false, "lstrip": false, "rstrip": strips(token) })
    });
    whole["added_tokens"] = added.collect();

    let start = text_of("bos")?;
    let end = text_of("eos")?;
    // Some files of Gemma 4 say that it has no start token, and llama.cpp overrules them.
    let starts = file.get(&key("add_bos_token"))?.unwrap_or(usually_starts) || file.entries[&key("model")] == "gemma4";
    let before = start.filter(|_| starts);
    let after = end.filter(|_| file.flag(&key("add_eos_token")).unwrap_or(false));
    let special = |token: Option<(usize, &String)>| {
        token.map(|(_, text)| json!({ "SpecialToken": { "id": text, "type_id": 0 } }))
    };
    let framed = |id: &str| {
        [special(before), Some(json!({ "Sequence": { "id": id, "type_id": 0 } })), special(after)].into_iter().flatten()
    };
    let named = before
        .into_iter()
        .chain(after)
        .map(|(id, text)| (text.clone(), json!({ "id": text, "ids": [id], "tokens": [text] })));
    whole["post_processor"] = json!({
        "type": "TemplateProcessing", "single": Vec::from_iter(framed("A")), "pair": Vec::from_iter(framed("A").chain(framed("B"))),
        "special_tokens": Map::from_iter(named),
    });
    let mut config = json!({ "tokenizer_class": "PreTrainedTokenizerFast", "chat_template": file.get::<String>("tokenizer.chat_template")? });
    for (role, name) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")] {
        config[format!("{name}_token")] = json!(text_of(role)?.map(|(_, text)| text));
    }
    Ok([whole.to_string(), format!("{config:#}\n")])
}

/// An error of [`Config::get`] would quote the whole list.
fn list<T: serde::de::DeserializeOwned>(file: &Config, name: &str) -> Result<Option<Vec<T>>> {
    let read = |value| {
        serde::Deserialize::deserialize(value).map_err(|error| file.error(format_args!("{name} is wrong: {error}")))
    };
    file.entries.get(name).map(read).transpose()
}

/// Byte-level BPE, and whether a text usually begins with the start token.
fn of_bytes(file: &Config) -> Result<(Value, bool)> {
    let name = file.get::<String>("tokenizer.ggml.pre")?.unwrap_or("default".into());
    let splitting = SPLITTINGS.iter().find(|splitting| splitting.names.contains(&&*name));
    let splitting =
        splitting.ok_or_else(|| file.error(format_args!("its way to split text, {name:?}, is not supported")))?;
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false });
    let split =
        |pattern| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let merges: Vec<String> = list(file, "tokenizer.ggml.merges")?.unwrap_or_default();
    let whole = json!({
        "version": "1.0",
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": Vec::from_iter(splitting.patterns.iter().map(split).chain([bytes.clone()])) },
        "decoder": bytes,
        "model": { "type": "BPE", "merges": merges, "ignore_merges": splitting.takes_whole_words },
    });
    Ok((whole, splitting.takes_whole_words))
}

/// SentencePiece's BPE, which joins first the neighbours whose token has the best score.
fn of_pieces(file: &Config, tokens: &[String]) -> Result<Value> {
    let scores: Vec<Option<f64>> = list(file, "tokenizer.ggml.scores")?.unwrap_or_default();
    let ids: HashMap<&str, usize> = tokens.iter().map(|token| &**token).zip(0..).collect();
    let mut merges = Vec::new();
    for (id, token) in tokens.iter().enumerate().filter(|(_, token)| token.len() <= LONGEST_MERGED) {
        let halves = token.char_indices().skip(1).map(|(at, _)| token.split_at(at));
        let score = scores.get(id).copied().flatten().unwrap_or(0.0);
        merges.extend(
            halves.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).map(|pair| (score, pair)),
        );
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0));
    let listed: Option<Vec<String>> =
        if file.entries["tokenizer.ggml.model"] == "gemma4" { list(file, "tokenizer.ggml.merges")? } else { None };
    let merges = match &listed {
        Some(listed) => Vec::from_iter(listed.iter().filter_map(|pair| pair.split_once(' '))),
        None => Vec::from_iter(merges.into_iter().map(|(_, pair)| pair)),
    };
    let leads = file.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(listed.is_none());
    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let normalizers =
        leads.then(|| json!({ "type": "Prepend", "prepend": "▁" })).into_iter().chain([replace(" ", "▁")]);
    let strip = leads.then(|| json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    let decoders =
        [replace("▁", " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })].into_iter().chain(strip);
    Ok(json!({
        "version": "1.0",
        "normalizer": { "type": "Sequence", "normalizers": Vec::from_iter(normalizers) },
        "decoder": { "type": "Sequence", "decoders": Vec::from_iter(decoders) },
        "model": { "type": "BPE", "merges": merges, "byte_fallback": true, "fuse_unk": true },
    }))
}

/// The vocabulary of a `tokenizer.json`, filled out to `count` tokens.
pub fn settings(whole: &Value, count: usize) -> Result<Map<String, Value>, String> {
    let model = &whole["model"];
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let vocabulary =
        model["vocab"].as_object().filter(|_| model["type"] == "BPE").ok_or("only a BPE tokenizer can be written")?;
    let has_pieces = model["byte_fallback"] == true;
    let is_byte = |token: &str| has_pieces && token.len() == 6 && token.starts_with("<0x") && token.ends_with('>');
    let plain = vocabulary.iter().map(|(token, id)| (id, token.clone(), if is_byte(token) { BYTE } else { NORMAL }));
    let added = whole["added_tokens"].as_array().into_iter().flatten().map(|token| {
        let kind = if token["special"] == true { CONTROL } else { USER_DEFINED };
        // llama.cpp reads and writes such a token just as it stands.
        let content = text(&token["content"]).replace('▁', if has_pieces && kind == USER_DEFINED { " " } else { "▁" });
        (&token["id"], content, if token["content"] == model["unk_token"] { UNKNOWN } else { kind })
    });
    let mut tokens: Vec<(String, i32)> = (0..count).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    for (id, token, kind) in plain.chain(added) {
        // A token past the model's table can be neither read nor written.
        id.as_u64()
            .and_then(|id| tokens.get_mut(id as usize))
            .into_iter()
            .for_each(|place| *place = (token.clone(), kind));
    }
    let merges = model["merges"].as_array().into_iter().flatten().map(|pair| [text(&pair[0]), text(&pair[1])]);
    let own = if has_pieces {
        let mut ranks = HashMap::new();
        merges.enumerate().for_each(|(rank, pair)| _ = ranks.entry(pair.concat()).or_insert(rank as f64));
        let scores = Vec::from_iter(tokens.iter().map(|(token, _)| -ranks.get(token).copied().unwrap_or(1e9)));
        let steps = json!([whole["normalizer"], whole["pre_tokenizer"]]).to_string();
        let leads = steps.contains(r#""Prepend""#) || (steps.contains("Metaspace") && !steps.contains(r#""never""#));
        [("model", json!("llama")), ("scores", json!(scores)), ("add_space_prefix", json!(leads))]
    } else {
        [
            ("model", json!("gpt2")),
            ("pre", json!(splitting_of(whole)?)),
            ("merges", merges.map(|pair| pair.join(" ")).collect()),
        ]
    };
    let (tokens, kinds): (Vec<String>, Vec<i32>) = tokens.into_iter().unzip();
    let all = own.into_iter().chain([("tokens", json!(tokens)), ("token_type", json!(kinds))]);
    Ok(all.map(|(name, value)| (format!("tokenizer.ggml.{name}"), value)).collect())
}

fn splitting_of(whole: &Value) -> Result<&'static str, String> {
    let given = &whole["pre_tokenizer"];
    let steps = given["pretokenizers"].as_array().map_or(std::slice::from_ref(given), |steps| steps);
    let pattern = |step: &Value| match step["type"].as_str() {
        Some("Digits") if step["individual_digits"] == true => Some(r"\p{N}".to_owned()),
        Some("ByteLevel") if step["add_prefix_space"] != true => (step["use_regex"] != false).then(|| GPT2.to_owned()),
        _ => Some(step["pattern"]["Regex"].as_str().unwrap_or_default().to_owned()),
    };
    let patterns: Vec<String> = steps.iter().filter_map(pattern).collect();
    // With nothing to merge, every way gives the same tokens.
    let has_merges = whole["model"]["merges"].as_array().is_some_and(|merges| !merges.is_empty());
    let mut alike = SPLITTINGS.iter().filter(|splitting| splitting.patterns == patterns || !has_merges);
    let best = alike.clone().find(|splitting| splitting.takes_whole_words == (whole["model"]["ignore_merges"] == true));
    let found = best.or(alike.next()).ok_or("llama.cpp has no name for the way that this tokenizer splits text")?;
    Ok(found.names[0])
}
