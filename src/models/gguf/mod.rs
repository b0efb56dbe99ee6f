//! A model in a GGUF file, in the terms of `transformers`: its config, and its weights' names and order.

pub mod families;
pub mod implied;

use serde_json::{Map, Value, json};

use crate::Result;
use crate::io::{Config, Gguf};
use crate::nn::Weights;
use families::{Difference, FAMILIES, Family, pairs};

/// The settings of `generation_config.json`, under their names after `general.sampling.`.
pub const SAMPLING: &str = "temp=temperature top_k=top_k top_p=top_p min_p=min_p penalty_repeat=repetition_penalty";

/// A family's settings that say nothing more than its tensors' shapes and the others do.
const IMPLIED: [&str; 4] =
    ["vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length", "attention.causal"];

/// How the settings and the tensors begin of what some files hold for pictures and sound.
const OTHER_PARTS: [&str; 5] = ["vision.", "audio.", "mm.", "v.", "a."];

/// Our own setting for [`is_nested`].
pub const NESTED: &str = "tilegrad.nested";
/// And for all the stop tokens, since llama.cpp's settings hold three.
pub const STOP_TOKENS: &str = "tilegrad.stop_tokens";

/// Whether it was made from the text part of a Gemma that also sees. Others' files do not say, but the published sizes tell.
pub fn is_nested(file: &Gguf) -> Result<bool> {
    let sees = match family(file)?.name {
        "gemma3" => matches!(file.metadata.get("gemma3.block_count")?, Some(34 | 48 | 62)),
        name => name == "gemma4",
    };
    Ok(file.metadata.get(NESTED)?.unwrap_or(sees))
}

fn is_of_another_part(name: &str) -> bool {
    OTHER_PARTS.iter().any(|start| name.starts_with(start))
}

fn family(file: &Gguf) -> Result<&'static Family> {
    let (settings, name) = (&file.metadata, file.metadata.need::<String>("general.architecture")?);
    if settings.get::<String>("general.type")?.is_some_and(|kind| kind == "adapter") {
        return Err(settings.error("this holds adapters for llama.cpp, not a whole model"));
    }
    if name.contains("moe") || settings.get::<u64>(&format!("{name}.expert_count"))?.is_some_and(|count| count > 0) {
        return Err(settings.error(format_args!("this {name} is a mixture of experts, which is not supported")));
    }
    FAMILIES.iter().find(|family| family.name == name).ok_or_else(|| {
        let names = Vec::from_iter(FAMILIES.iter().map(|family| family.name)).join(", ");
        settings.error(format_args!("the architecture is {name:?}, which is not one of: {names}"))
    })
}

/// The settings whose names begin with `prefix`, without it.
fn section(settings: &Config, prefix: &str) -> Config {
    let own = settings
        .entries
        .iter()
        .filter_map(|(name, value)| Some((name.strip_prefix(prefix)?.to_owned(), value.clone())));
    Config::from_entries(settings.path(), own.collect())
}

/// Its `config.json`.
pub fn config(file: &Gguf) -> Result<Config> {
    let (family, mut config) = (family(file)?, Config::from_entries(file.metadata.path(), Map::new()));
    let (own, table) = (section(&file.metadata, &format!("{}.", family.name)), family.settings());
    config.set("model_type", family.model_types[0]);
    // With no count of key heads, there are as many as of the others, whatever the class would assume.
    config.set("num_key_value_heads", Value::Null);
    for (name, key, value) in table.iter().filter_map(|&(name, key)| Some((name, key, own.entries.get(name)?))) {
        if let Some(earlier) =
            config.entries.insert(key.into(), value.clone()).filter(|earlier| !earlier.is_null() && earlier != value)
        {
            return Err(
                own.error(format_args!("{name} is {value:.40} where {key} is {earlier:.40}, which is not supported"))
            );
        }
    }
    let is_known = |name: &str| {
        table.iter().any(|(known, _)| *known == name) || IMPLIED.contains(&name) || name.starts_with("rope.scal")
    };
    let is_off = |value: &Value| [json!(0), json!(0.0), json!(false)].contains(value);
    if let Some((name, value)) =
        own.entries.iter().find(|(name, value)| !is_known(name) && !is_off(value) && !is_of_another_part(name))
    {
        return Err(own.error(format_args!("{}.{name} is {value:.40}, which is not supported", family.name)));
    }
    let table = file.shape("token_embd.weight").ok_or_else(|| own.error("it has no tensor token_embd.weight"))?;
    config.set("vocab_size", table.first().copied());
    config.set("tie_word_embeddings", file.shape("output.weight").is_none());
    pairs(family.flags).for_each(|(tensor, key)| config.set(key, file.shape(tensor).is_some()));
    for role in ["bos", "eos"] {
        config.set(&format!("{role}_token_id"), file.metadata.get::<i32>(&format!("tokenizer.ggml.{role}_token_id"))?);
    }
    config.set("pad_token_id", Value::Null);
    config.set("dtype", "float32");
    if !family.model_types.contains(&"gpt2") {
        implied::complete(file, &own, &mut config)?;
    }
    config.entries.retain(|key, _| !key.starts_with('_'));
    Ok(config)
}

/// Its `generation_config.json`.
pub fn generation(settings: &Config) -> Result<Config> {
    let (sampling, mut generation) =
        (section(settings, "general.sampling."), Config::from_entries(settings.path(), Map::new()));
    for (name, key) in pairs(SAMPLING) {
        sampling.entries.get(name).into_iter().for_each(|value| generation.set(key, value.clone()));
    }
    if generation.get("temperature")? == Some(0.0) {
        // `transformers` refuses to draw at that temperature.
        generation.entries.retain(|key, _| key == "repetition_penalty");
        generation.set("do_sample", false);
    } else if generation.entries.keys().any(|key| key != "repetition_penalty") {
        generation.set("do_sample", true);
    }
    let mut stops: Vec<i32> = settings.get(STOP_TOKENS)?.unwrap_or_default();
    for role in ["eos", "eot", "eom"] {
        let token = settings.get::<i32>(&format!("tokenizer.ggml.{role}_token_id"))?;
        stops.extend(token.filter(|token| !stops.contains(token)));
    }
    generation.set("eos_token_id", stops);
    Ok(generation)
}

/// Its weights, as `transformers` names and lays them out.
pub fn weights(file: &Gguf) -> Result<Weights> {
    let (family, config, mut weights) = (family(file)?, config(file)?, Weights::of_gguf(file)?);
    let ends = |shape: &[usize]| [shape.first(), shape.last()].map(|size| size.copied().unwrap_or(1));
    for (name, sizes) in Vec::from_iter(weights.shapes().map(|(name, shape)| (name.to_owned(), ends(shape)))) {
        let Difference { order, numbers, is_transposed, is_squeezed } = family.difference(&name, sizes, &config)?;
        order.into_iter().try_for_each(|(axis, order)| weights.reorder(&name, axis, order))?;
        numbers.into_iter().for_each(|[meaning, _]| weights.convert(&name, meaning));
        if is_transposed {
            weights.transpose(&name);
        } else if is_squeezed {
            weights.unsqueeze(&name);
        }
    }
    // The blocks after the model's own foretell further tokens.
    let extra: usize = file.metadata.get(&format!("{}.nextn_predict_layers", family.name))?.unwrap_or(0);
    let layers: usize = config.get("num_hidden_layers")?.unwrap_or(0);
    let is_extra =
        |name: &str| extra > 0 && name.split('.').nth(1).and_then(|at| at.parse::<usize>().ok()) >= Some(layers);
    weights.renamed(|name| {
        (!name.starts_with("rope_f") && !is_extra(name) && !is_of_another_part(name))
            .then(|| family.name_in_transformers(name).unwrap_or(name.to_owned()))
    })
}
