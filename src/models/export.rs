//! Models and adapters as GGUF files, for llama.cpp.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::gguf::families::{self, FAMILIES, Family, pairs};
use super::gguf::{ROPE_FACTORS, SAMPLING};
use super::{LanguageModel, Outline, Tokenizer};
use crate::io::{Config, Gguf, GgufTensor};
use crate::nn::{Lora, Merged, Module};
use crate::{Device, Error, Format, Result, Tensor};

/// Writes a model, with any adapters merged in. Its matrices get `format`: F32, F16, Q8_0 or Q4_K. That of the output
/// layer gets no less than Q8_0.
pub fn save_gguf(path: impl AsRef<Path>, model: &LanguageModel, tokenizer: &Tokenizer, format: Format) -> Result<()> {
    let ((family, config), Outline { embedding, head, .. }) = (family_of(model)?, model.outline());
    let mut metadata = header(family, "model");
    metadata.insert("general.file_type".into(), json!(file_type(format)?));
    metadata.insert("general.quantization_version".into(), json!(2));
    for (name, key) in pairs(family.settings) {
        let value = config.entries.get(key).cloned().unwrap_or_default();
        let value = if name.ends_with("epsilon") { json!(value.as_f64()) } else { value };
        metadata.insert(format!("{}.{name}", family.name), value);
    }
    for (name, key) in pairs(SAMPLING) {
        let value = model.generation.as_ref().map(|file| file.get::<f64>(key)).transpose()?.flatten();
        metadata
            .extend(value.map(|x| {
                (format!("general.sampling.{name}"), if key == "top_k" { json!(x as i32) } else { json!(x) })
            }));
    }
    metadata.extend(tokenizer.gguf_settings(embedding.weight.shape()[0], model.stop_tokens())?);

    let (weights, mut tensors) = (Merged::all(model)?, Vec::new());
    let factors: Vec<f64> = config.get("rope_factors")?.unwrap_or_default();
    if factors.iter().any(|factor| (factor - factors[0]).abs() > 1e-9) {
        if family.name != "llama" {
            return Err(config.error(format_args!("llama.cpp cannot run {} with these rotary positions", family.name)));
        }
        tensors.push(whole(ROPE_FACTORS.into(), Tensor::new(factors, &Device::cpu())?));
    } else if let Some(factor) = factors.first().filter(|&&factor| factor != 1.0) {
        metadata.insert(format!("{}.rope.scaling.type", family.name), json!("linear"));
        metadata.insert(format!("{}.rope.scaling.factor", family.name), json!(factor));
    }
    for weight in &weights {
        let (name, mut shape) = (name_of(family, &weight.name, &config)?, weight.param.shape().to_vec());
        let pieces: Box<dyn Iterator<Item = _>> = match family.interleaved_heads(&name, &config)? {
            Some(heads) => Box::new((0..heads).map(move |head| {
                let width = weight.param.shape()[0] / heads;
                interleaved(&weight.rows(head * width..(head + 1) * width)?, 1)
            })),
            None if family.is_transposed(&name) && shape.len() == 2 => {
                shape.reverse();
                Box::new(std::iter::once_with(|| weight.rows(0..weight.param.shape()[0])?.t()))
            }
            None => Box::new(weight.pieces()),
        };
        let is_output = weight.param.id() == head.map_or(&embedding.weight, |head| &head.weight).id();
        let format = match format {
            _ if shape.len() != 2 || name.starts_with("position_embd") => Format::F32,
            Format::F32 => format,
            Format::Q4_K if is_output => Format::Q8_0.or_finer(shape[1]),
            _ => format.or_finer(shape[1]),
        };
        tensors.push(GgufTensor { name, shape, format, pieces });
    }
    Gguf::write(path, &metadata, tensors)
}

/// Writes a model's adapters, for llama.cpp's `--lora`.
pub fn save_gguf_adapters(path: impl AsRef<Path>, model: &LanguageModel, lora: &Lora) -> Result<()> {
    let ((family, config), mut tensors, mut rank) = (family_of(model)?, Vec::new(), 0);
    lora.check_can_merge()
        .map_err(|error| Error::file(&path, format_args!("llama.cpp cannot apply these adapters: {error}")))?;
    for (own_name, value) in lora.state_dict() {
        let Some((layer, part)) = own_name.strip_suffix(".weight").and_then(|name| name.rsplit_once(".lora_")) else {
            let cause =
                format_args!("the adapters replace {own_name}, which llama.cpp's cannot; export the whole model");
            return Err(Error::file(&path, cause));
        };
        let name = name_of(family, &format!("{layer}.weight"), &config)?;
        let value = match family.interleaved_heads(&name, &config)? {
            Some(heads) if part == "B" => interleaved(&value, heads)?,
            _ => value,
        };
        rank = value.shape()[usize::from(part == "B")];
        tensors.push(whole(format!("{name}.lora_{}", part.to_lowercase()), value));
    }
    let mut metadata = header(family, "adapter");
    metadata.insert("adapter.type".into(), json!("lora"));
    metadata.insert("adapter.lora.alpha".into(), json!(lora.scale() * rank as f64));
    Gguf::write(path, &metadata, tensors)
}

fn family_of(model: &LanguageModel) -> Result<(&'static Family, Config)> {
    let given: String = model.config.get("model_type")?.unwrap_or_default();
    let family = FAMILIES.iter().find(|family| family.model_types.contains(&&*given));
    let family = family
        .ok_or_else(|| model.config.error(format_args!("the architecture {given:?} cannot be written as GGUF")))?;
    Ok((family, (family.resolve)(&model.config)?))
}

fn header(family: &Family, kind: &str) -> Map<String, Value> {
    [("general.architecture".into(), json!(family.name)), ("general.type".into(), json!(kind))].into_iter().collect()
}

/// llama.cpp's number for a file that is mostly of `format`.
fn file_type(format: Format) -> Result<u32> {
    let known = [(Format::F32, 0), (Format::F16, 1), (Format::Q8_0, 7), (Format::Q4_K, 14)];
    let number = known.into_iter().find(|(own, _)| *own == format).map(|(_, number)| number);
    number
        .ok_or_else(|| Error::invalid("save_gguf", format!("{format} cannot be written; F32, F16, Q8_0 and Q4_K can")))
}

fn name_of(family: &Family, name: &str, config: &Config) -> Result<String> {
    family.name_in_the_file(name).ok_or_else(|| config.error(format_args!("llama.cpp has no name for {name}")))
}

fn whole(name: String, value: Tensor) -> GgufTensor<'static> {
    GgufTensor { name, shape: value.shape().to_vec(), format: Format::F32, pieces: Box::new([Ok(value)].into_iter()) }
}

fn interleaved(rows: &Tensor, heads: usize) -> Result<Tensor> {
    let (count, mut order) = (rows.size(0)?, vec![0; rows.size(0)?]);
    (0..count).for_each(|row| order[families::interleaved(row, count / heads)] = row);
    rows.take(0, &Tensor::new(order, rows.device())?)
}
