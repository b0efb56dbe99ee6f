//! The tokens that end generation in a GGUF file. Its keys name few, and llama.cpp knows the rest by their text.

use serde_json::Value;

use crate::io::Config;

#[rustfmt::skip]
const ENDS: [&str; 24] = [
    "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "</s>", "<eos>",
    "<end_of_turn>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>", "<|calls|>",
    "<|flush|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "[e~[", "<|ifm|im_end|>",
];

/// What stands between the files that a model of code was trained on.
#[rustfmt::skip]
const FILE_SEPARATORS: [&str; 12] = [
    "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>",
    "<reponame>", "<|file_sep|>", "<|plamo:file_separator|>",
];

/// The `token_type` of a piece of ordinary text.
pub const NORMAL: i32 = 1;

/// The ids of the file's tokens that end generation by their text.
pub fn known_by_text(file: &Config) -> Vec<usize> {
    let list = |name| file.entries.get(name).and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    let tokens = list("tokenizer.ggml.tokens");
    let kinds = list("tokenizer.ggml.token_type");
    let has = |text: &str| tokens.iter().any(|token| token == text);
    let is_end = |&id: &usize| match tokens[id].as_str().unwrap_or_default() {
        // Qwen and Gemma have this as a tag of HTML.
        "</s>" => kinds.get(id).is_none_or(|kind| *kind != NORMAL) && !has("<eos>"),
        // In the Harmony format it only ends a part of an answer.
        "<|end|>" => !((has("<|return|>") || has("<|flush|>")) && (has("<|call|>") || has("<|calls|>"))),
        text => is_usual_end(text) || is_file_separator(text),
    };
    (0..tokens.len()).filter(is_end).collect()
}

pub fn is_usual_end(text: &str) -> bool {
    ENDS.contains(&text)
}

pub fn is_file_separator(text: &str) -> bool {
    FILE_SEPARATORS.contains(&text)
}
