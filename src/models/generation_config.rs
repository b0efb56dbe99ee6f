//! Which settings of `generation_config.json` are followed, and where a GGUF file keeps them.

use serde_json::{Map, Value, json};

use super::end_tokens;
use super::logit_bias::{self, SUPPRESS_TOKENS};
use crate::Result;
use crate::io::Config;

/// The two names of a sampling setting.
struct SamplingKey {
    /// After [`SAMPLING_PREFIX`].
    in_gguf: &'static str,
    /// In `generation_config.json`.
    in_config: &'static str,
}

const SAMPLING: [SamplingKey; 5] = [
    SamplingKey { in_gguf: "temp", in_config: "temperature" },
    SamplingKey { in_gguf: "top_k", in_config: "top_k" },
    SamplingKey { in_gguf: "top_p", in_config: "top_p" },
    SamplingKey { in_gguf: "min_p", in_config: "min_p" },
    SamplingKey { in_gguf: "penalty_repeat", in_config: "repetition_penalty" },
];

/// The settings that only llama.cpp has. They have one name in both files.
const LLAMA_CPP_SAMPLING: [&str; 7] =
    ["sequence", "xtc_probability", "xtc_threshold", "penalty_last_n", "mirostat", "mirostat_tau", "mirostat_eta"];

/// Keys that have no bearing on which tokens are chosen, by how they begin.
#[rustfmt::skip]
const INERT: [&str; 18] = [
    "_", "transformers_version", "bos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache", "cache_",
    "max_cache_len", "output_", "return_", "compile_config", "disable_compile", "prefill_chunk_size", "low_memory",
    "assistant_", "num_assistant_", "renormalize_logits", "trust_remote_code",
];

/// Settings that are off at 1. The others are off at 0.
#[rustfmt::skip]
const OFF_AT_ONE: [&str; 7] = [
    "num_beams", "num_beam_groups", "num_return_sequences", "typical_p", "length_penalty", "guidance_scale",
    "encoder_repetition_penalty",
];

const LENGTHS: [&str; 2] = ["max_new_tokens", "max_length"];

/// The rest of the settings that an older model may have in `config.json`.
#[rustfmt::skip]
const OTHERS_IN_MODEL_CONFIG: [&str; 8] = [
    "do_sample", "forced_bos_token_id", "forced_eos_token_id", "stop_strings", "exponential_decay_length_penalty",
    "penalty_alpha", "epsilon_cutoff", "eta_cutoff",
];

const SAMPLING_PREFIX: &str = "general.sampling.";
const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";
/// Our own key for all the stop tokens, since llama.cpp's keys hold only three.
const STOP_TOKENS: &str = "tilegrad.stop_tokens";
/// Our own key for the settings that llama.cpp has none for, as JSON.
const OTHER_SETTINGS: &str = "tilegrad.generation";

/// Warns of each setting that would change the output, and is not followed.
pub fn warn_of_unfollowed(file: &Config) {
    for key in unusual_settings(file).keys().filter(|key| !logit_bias::KEYS.contains(&key.as_str())) {
        log::warn!("the model's {} is not followed", key.escape_debug());
    }
}

/// Warns if the model's own limit would end a reply before `new_tokens` have followed a prompt of `prompt_len`.
pub fn warn_of_shorter_limit(file: &Config, prompt_len: usize, new_tokens: usize) {
    let mut wanted = LENGTHS.into_iter().zip([new_tokens, new_tokens.saturating_add(prompt_len)]);
    let given = wanted.find_map(|(key, wanted)| Some((key, wanted, file.get::<usize>(key).ok()??)));
    if let Some((key, wanted, limit)) = given
        && limit < wanted
    {
        log::warn!("the model's {key} of {limit} is not followed: a reply has up to {new_tokens} tokens");
    }
}

/// The settings that are on, other than the usual sampling, the stop tokens and the length.
fn unusual_settings(file: &Config) -> Map<String, Value> {
    let is_usual = |key: &str| {
        ["do_sample", "eos_token_id"].contains(&key)
            || LENGTHS.contains(&key)
            || SAMPLING.iter().any(|sampling| sampling.in_config == key)
            || INERT.iter().any(|start| key.starts_with(start))
    };
    let mut settings = file.entries.clone();
    settings.retain(|key, value| !is_usual(key) && is_on(key, value));
    settings
}

fn is_on(key: &str, value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Number(_) if key.ends_with("_token_id") => true,
        _ => value.as_f64() != Some(f64::from(OFF_AT_ONE.contains(&key))),
    }
}

/// The generation settings in an older model's `config.json`, if it has any but the defaults, which many spell out.
pub fn from_model_config(config: &Config) -> Option<Config> {
    let defaults = json!({ "max_length": 20, "top_k": 50, "temperature": 1, "top_p": 1, "repetition_penalty": 1 });
    let sampling = SAMPLING.map(|key| key.in_config);
    let keys = [&logit_bias::KEYS[..], &sampling, &OFF_AT_ONE, &LENGTHS, &OTHERS_IN_MODEL_CONFIG].concat();
    let is_default = |key: &str, value: &Value| value.is_number() && value.as_f64() == defaults[key].as_f64();
    let mut entries = config.entries.clone();
    entries.retain(|key, value| keys.contains(&key.as_str()) && is_on(key, value) && !is_default(key, value));
    if entries.is_empty() {
        return None;
    }
    for key in ["bos_token_id", "eos_token_id", "pad_token_id"] {
        entries.extend(config.entries.get(key).map(|token| (key.to_owned(), token.clone())));
    }
    Some(Config::from_entries(config.path(), entries))
}

/// The `generation_config.json` of a GGUF file with this metadata.
pub fn from_gguf(metadata: &Config) -> Result<Config> {
    let mut generation = Config::from_entries(metadata.path(), Map::new());
    for (name, value) in metadata.after_prefix(SAMPLING_PREFIX).entries {
        let renamed = SAMPLING.iter().find(|key| key.in_gguf == name);
        generation.set(renamed.map_or(&name, |key| key.in_config), value);
    }
    let for_draws = ["temperature", "top_k", "top_p", "min_p"];
    if generation.get("temperature")? == Some(0.0) {
        // `transformers` refuses to sample at that temperature.
        generation.entries.retain(|key, _| !for_draws.contains(&key.as_str()));
        generation.set("do_sample", false);
    } else if for_draws.iter().any(|key| generation.entries.contains_key(*key)) {
        generation.set("do_sample", true);
    }
    if let Some(tokens) = metadata.get::<Vec<i32>>(SUPPRESSED)? {
        generation.set(SUPPRESS_TOKENS, tokens);
    }
    if let Some(text) = metadata.get::<String>(OTHER_SETTINGS)? {
        let damaged = |error| metadata.error(format_args!("{OTHER_SETTINGS} is damaged: {error}"));
        generation.entries.extend(serde_json::from_str::<Map<String, Value>>(&text).map_err(damaged)?);
    }
    generation.set("eos_token_id", stop_tokens_in_gguf(metadata)?);
    Ok(generation)
}

fn stop_tokens_in_gguf(metadata: &Config) -> Result<Vec<i32>> {
    let mut stops: Vec<i32> = metadata.get(STOP_TOKENS)?.unwrap_or_default();
    for role in ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"] {
        stops.extend(metadata.get::<i32>(&format!("tokenizer.ggml.{role}_token_id"))?);
    }
    // Ollama's key.
    stops.extend(metadata.get::<Vec<i32>>("tokenizer.ggml.eos_token_ids")?.unwrap_or_default());
    stops.extend(end_tokens::known_by_text(metadata).into_iter().map(|id| id as i32));
    let mut seen = std::collections::HashSet::new();
    stops.retain(|&token| seen.insert(token));
    Ok(stops)
}

/// The GGUF metadata of a model's generation settings. It warns of those that llama.cpp will not follow.
pub fn to_gguf(generation: Option<&Config>, stop_tokens: &[i32]) -> Result<Map<String, Value>> {
    let mut metadata = Map::new();
    if stop_tokens.len() > 1 {
        metadata.insert(STOP_TOKENS.into(), json!(stop_tokens));
    }
    let Some(generation) = generation else { return Ok(metadata) };
    let mut others = unusual_settings(generation);
    let renamed = SAMPLING.iter().map(|key| (key.in_gguf, key.in_config));
    for (in_gguf, in_config) in renamed.chain(LLAMA_CPP_SAMPLING.map(|name| (name, name))) {
        let value = match in_gguf {
            "sequence" => json!(generation.get::<String>(in_config)?),
            "top_k" | "penalty_last_n" | "mirostat" => json!(generation.get::<f64>(in_config)?.map(|x| x as i32)),
            _ => json!(generation.get::<f64>(in_config)?),
        };
        if !value.is_null() {
            metadata.insert(format!("{SAMPLING_PREFIX}{in_gguf}"), value);
        }
        others.shift_remove(in_config);
    }
    if generation.get("do_sample")? == Some(false) {
        metadata.insert(format!("{SAMPLING_PREFIX}temp"), json!(0.0));
    }

    let mut suppressed: Vec<i32> = generation.get(SUPPRESS_TOKENS)?.unwrap_or_default();
    let bad_words = logit_bias::bad_words(generation, stop_tokens)?;
    suppressed.extend(bad_words.iter().filter(|word| word.len() == 1).flatten());
    if !suppressed.is_empty() {
        metadata.insert(SUPPRESSED.into(), json!(suppressed));
    }
    others.shift_remove(SUPPRESS_TOKENS);
    if bad_words.iter().all(|word| word.len() == 1) {
        others.shift_remove("bad_words_ids");
    }
    for key in others.keys() {
        log::warn!("llama.cpp will not follow the model's {}", key.escape_debug());
    }
    if !others.is_empty() {
        metadata.insert(OTHER_SETTINGS.into(), json!(json!(others).to_string()));
    }
    Ok(metadata)
}
