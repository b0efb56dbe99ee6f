//! What a GGUF file leaves unsaid or has wrong about its tokenizer, where the rest of the file tells. Most such files are
//! Ollama's, whose own engine goes by the architecture.

use serde_json::{Value, json};

use super::gguf::{CONTROL, NFC};
use crate::Result;
use crate::io::{Config, Gguf};
use crate::models::end_tokens;

const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const KINDS: &str = "tokenizer.ggml.token_type";
const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";

/// Gemma 3's turns. A system prompt opens the first question.
const GEMMA3_TEMPLATE: &str = r"{{ bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in messages[1 if has_system else 0:] %}
    {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
    {%- if loop.first and has_system %}{{ messages[0].content + '\n\n' }}{% endif %}
    {{- message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}";

pub fn fill(file: &mut Gguf) -> Result<()> {
    let embedding_rows = file.shape("token_embd.weight").and_then(|shape| shape.first().copied());
    let metadata = &mut file.metadata;
    let architecture: String = metadata.get("general.architecture")?.unwrap_or_default();
    let model: String = metadata.get(MODEL)?.unwrap_or_default();
    let pre: String = metadata.get(PRE)?.unwrap_or_default();
    let has_merges = metadata.entries.contains_key("tokenizer.ggml.merges");
    match &*model {
        "gpt2" if ["", "default"].contains(&&*pre) => name_pre_tokenizer(metadata, &architecture),
        "llama" if pre == "gemma4" || (architecture == "gemma4" && has_merges) => metadata.set(MODEL, "gemma4"),
        "llama" if architecture == "gemma3" => fill_gemma3(metadata, embedding_rows),
        _ => {}
    }
    if metadata.get::<String>(MODEL)?.is_some_and(|model| model == "gemma4") {
        metadata.set(SPACE_PREFIX, false);
    }
    // Qwen's tokenizers normalise, and only recent converters record it.
    if metadata.get::<String>(PRE)?.is_some_and(|pre| pre.contains("qwen")) {
        metadata.entries.entry(NFC).or_insert(json!(true));
    }
    for id in end_tokens::known_by_text(metadata) {
        if let Some(kind) = metadata.entries.get_mut(KINDS).and_then(|kinds| kinds.get_mut(id)) {
            *kind = json!(CONTROL);
        }
    }
    Ok(())
}

fn name_pre_tokenizer(metadata: &mut Config, architecture: &str) {
    match architecture {
        "llama" if has_token(metadata, "<|eot_id|>") || has_token(metadata, "<|start_header_id|>") => {
            metadata.set(PRE, "llama-bpe");
        }
        "qwen2" | "qwen3" => metadata.set(PRE, "qwen2"),
        "qwen35" => metadata.set(PRE, "qwen35"),
        _ if !metadata.entries.contains_key(PRE) => {
            let file = metadata.path().display();
            log::warn!("{file} has no {PRE}, so its tokens may not be those that the model was trained on");
        }
        _ => metadata.set(PRE, "default"),
    }
}

fn fill_gemma3(metadata: &mut Config, embedding_rows: Option<usize>) {
    metadata.entries.entry(SPACE_PREFIX).or_insert(json!(false));
    // The token for an image has no row.
    if let Some(rows) = embedding_rows
        && let Some(Value::Array(tokens)) = metadata.entries.get_mut(TOKENS)
    {
        tokens.truncate(rows);
    }
    // Ollama keeps its own kind of template in another blob.
    let own_keys = ["tokenizer.ggml.add_padding_token", "gemma3.mm.tokens_per_image", "gemma3.rope.local.freq_base"];
    let is_ollamas = own_keys.iter().any(|key| metadata.entries.contains_key(*key));
    if is_ollamas && has_token(metadata, "<start_of_turn>") {
        metadata.entries.entry("tokenizer.chat_template").or_insert(json!(GEMMA3_TEMPLATE));
    }
}

fn has_token(metadata: &Config, text: &str) -> bool {
    let tokens = metadata.entries.get(TOKENS).and_then(Value::as_array);
    tokens.is_some_and(|tokens| tokens.iter().any(|token| token == text))
}
