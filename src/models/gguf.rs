//! A model in a GGUF file, in the terms of `transformers`: its config, and its weights' names and order.

use std::collections::BTreeMap;

use serde_json::Value;

use super::expert_files::{GATE_AND_UP, GATE_AND_UP_PARTS};
use super::families::gguf::{Layout, MetadataReader, SplitTensor, TensorInfo, is_of_another_modality};
use super::families::{FAMILIES, Family};
use crate::Result;
use crate::io::{Config, Gguf};
use crate::nn::{Join, Weights};

/// Our own key for [`is_nested`].
pub const NESTED: &str = "tilegrad.nested";

/// Whether the file was made from the text part of a multimodal model that `peft` loads whole. Files from other
/// converters do not say, so the family guesses.
pub fn is_nested(file: &Gguf, config: &Config) -> Result<bool> {
    match file.metadata.get(NESTED)? {
        Some(is_nested) => Ok(is_nested),
        None => (family(file)?.gguf.was_multimodal)(config),
    }
}

pub fn family(file: &Gguf) -> Result<&'static Family> {
    let settings = &file.metadata;
    let name: String = settings.need("general.architecture")?;
    if settings.get::<String>("general.type")?.is_some_and(|kind| kind == "adapter") {
        return Err(settings.error("this holds adapters for llama.cpp, not a whole model"));
    }
    if settings.entries.keys().any(|key| key.starts_with("prism.hadamard.")) {
        return Err(settings.error("its weights are rotated, as prism.hadamard says, which is not supported"));
    }
    FAMILIES.iter().find(|family| family.gguf.architecture == name).ok_or_else(|| {
        let mut names = Vec::from_iter(FAMILIES.iter().map(|family| family.gguf.architecture));
        names.dedup();
        settings.error(format_args!("the architecture is {name:?}, which is not one of: {}", names.join(", ")))
    })
}

/// The file's `config.json`.
pub fn config(file: &Gguf) -> Result<Config> {
    let family = family(file)?;
    let mut reader = MetadataReader::new(file, family.gguf.architecture, family.model_type);
    (family.gguf.read)(&mut reader)?;
    let mut config = reader.finish()?;
    let embedding =
        file.shape("token_embd.weight").ok_or_else(|| config.error("it has no tensor token_embd.weight"))?;
    config.set("vocab_size", embedding.first().copied());
    config.set("tie_word_embeddings", file.shape("output.weight").is_none());
    config.set("bos_token_id", file.metadata.get::<i32>("tokenizer.ggml.bos_token_id")?);
    config.set("eos_token_id", file.metadata.get::<i32>("tokenizer.ggml.eos_token_id")?);
    config.set("pad_token_id", Value::Null);
    config.set("dtype", "float32");
    Ok(config)
}

/// The file's weights, as `transformers` names and lays them out.
pub fn weights(file: &Gguf, config: &Config) -> Result<Weights> {
    let family = &family(file)?.gguf;
    let mut weights = Weights::of_gguf(file)?;
    weights.join_pairs(GATE_AND_UP, GATE_AND_UP_PARTS, family.gate_and_up)?;
    if let Some(SplitTensor { whole, parts, .. }) = family.split {
        weights.join_pairs(whole, parts, Join::Concatenated(0))?;
    }
    let shapes = Vec::from_iter(weights.shapes().map(|(name, shape)| (name.to_owned(), shape.to_vec())));
    for (name, shape) in shapes {
        let Layout { order, conversion, is_transposed, is_squeezed } =
            (family.layout)(TensorInfo::new(&name, &shape), config)?;
        if let Some(order) = order {
            weights.reorder(&name, order.axis, order.places)?;
        }
        if let Some(conversion) = conversion {
            weights.convert(&name, conversion.from_file);
        }
        if is_transposed {
            weights.transpose(&name);
        } else if is_squeezed {
            weights.unsqueeze(&name);
        }
    }
    // Blocks for multi-token prediction come after the model's own.
    let prediction_layers: Option<usize> =
        file.metadata.get(&format!("{}.nextn_predict_layers", family.architecture))?;
    let layers: usize = config.get("num_hidden_layers")?.unwrap_or(0);
    let block_of = |name: &str| name.split('.').nth(1)?.parse::<usize>().ok();
    let is_for_prediction = |name: &str| prediction_layers > Some(0) && block_of(name) >= Some(layers);
    let mut new_names = BTreeMap::new();
    for (name, _) in weights.shapes() {
        let is_unused = name.starts_with("rope_f") || is_for_prediction(name) || is_of_another_modality(name);
        if !is_unused {
            new_names.insert(name.to_owned(), family.name_in_transformers(name, config)?.unwrap_or(name.to_owned()));
        }
    }
    weights.renamed(|name| new_names.get(name).cloned())
}
