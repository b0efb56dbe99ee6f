//! Models and adapters as GGUF files, for llama.cpp.

mod settings;

use std::path::Path;

use serde_json::{Map, Value, json};

use super::gguf::families::{Difference, FAMILIES, Family, pairs};
use super::gguf::{NESTED, SAMPLING, STOP_TOKENS};
use super::{LanguageModel, Outline, Tokenizer};
use crate::io::{Config, Gguf, GgufTensor};
use crate::nn::{Lora, Merged, Module};
use crate::{DType, Device, Error, Format, Result, Tensor, f16};
use settings::Written;

/// Writes a model, with any adapters merged in. Its matrices get `format`: F32, F16, Q8_0 or Q4_K. That of the output
/// layer gets no less than Q8_0.
pub fn save_gguf(path: impl AsRef<Path>, model: &LanguageModel, tokenizer: &Tokenizer, format: Format) -> Result<()> {
    let ((family, Written { config, scaling, factors, query_gain }), Outline { embedding, head, .. }) =
        (family_of(model)?, model.outline());
    let mut metadata = header(family, "model");
    metadata.insert("general.file_type".into(), json!(file_type(format)?));
    metadata.insert("general.quantization_version".into(), json!(2));
    metadata.insert(NESTED.into(), json!(model.is_nested));
    for (name, key) in family.settings() {
        let value = config.entries.get(key).filter(|value| !value.is_null());
        let value = value.map(|value| if name.ends_with("epsilon") { json!(value.as_f64()) } else { value.clone() });
        metadata.extend(value.map(|value| (format!("{}.{name}", family.name), value)));
    }
    metadata.extend(scaling.into_iter().map(|(name, value)| (format!("{}.rope.scaling.{name}", family.name), value)));
    for (name, key) in pairs(SAMPLING) {
        let value = model.generation.as_ref().map(|file| file.get::<f64>(key)).transpose()?.flatten();
        metadata
            .extend(value.map(|x| {
                (format!("general.sampling.{name}"), if key == "top_k" { json!(x as i32) } else { json!(x) })
            }));
    }
    if model.generation.as_ref().map(|file| file.get("do_sample")).transpose()?.flatten() == Some(false) {
        metadata.insert("general.sampling.temp".into(), json!(0.0));
    }
    metadata.extend((model.stop_tokens().len() > 1).then(|| (STOP_TOKENS.into(), json!(model.stop_tokens()))));
    metadata.extend(tokenizer.gguf_settings(embedding.weight.shape()[0], model.stop_tokens())?);

    let (weights, mut tensors) = (Merged::all(model)?, Vec::new());
    for (name, values) in factors {
        tensors.push(whole(name.into(), Tensor::new(values, &Device::cpu())?));
    }
    for weight in &weights {
        let (name, mut shape) = (name_of(family, &weight.name, &config)?, weight.param.shape().to_vec());
        let difference = family.difference(&name, [shape[0], shape[shape.len() - 1]], &config)?;
        let (rows, gain) = (shape[0], if name.contains("attn_q_norm") { query_gain as f32 } else { 1.0 });
        if difference.is_transposed {
            shape.reverse();
        } else if difference.is_squeezed {
            shape.remove(1);
        }
        let pieces: Box<dyn Iterator<Item = _>> = match difference {
            Difference { order: None, numbers: None, is_transposed: false, .. } => Box::new(weight.pieces()),
            Difference { order, numbers, is_transposed, .. } => Box::new(std::iter::once_with(move || {
                let all = in_the_files_order(weight.rows(0..rows)?, order.as_ref())?;
                match numbers {
                    Some([_, stored]) => {
                        Tensor::new(Vec::from_iter(all.to_vec()?.into_iter().map(|x| gain * stored(x))), all.device())
                    }
                    None if is_transposed && all.rank() == 2 => all.t(),
                    None => Ok(all),
                }
            })),
        };
        let is_output = weight.param.id() == head.map_or(&embedding.weight, |head| &head.weight).id();
        let format = match format {
            _ if shape.len() != 2 || name.starts_with("position_embd") || name.contains("conv1d") => Format::F32,
            Format::F32 => format,
            Format::Q4_K if is_output => Format::Q8_0.or_finer(shape[1]),
            _ => format.or_finer(shape[1]),
        };
        let pieces = Box::new(pieces.map(move |piece| within_range(piece?, &weight.name, format)));
        tensors.push(GgufTensor { name, shape, format, pieces });
    }
    Gguf::write(path, &metadata, tensors)
}

/// Writes a model's adapters, for llama.cpp's `--lora`.
pub fn save_gguf_adapters(path: impl AsRef<Path>, model: &LanguageModel, lora: &Lora) -> Result<()> {
    let ((family, Written { config, .. }), mut tensors, mut rank) = (family_of(model)?, Vec::new(), 0);
    lora.check_can_merge()
        .map_err(|error| Error::file(&path, format_args!("llama.cpp cannot apply these adapters: {error}")))?;
    for (own_name, value) in lora.state_dict() {
        let Some((layer, part)) = own_name.strip_suffix(".weight").and_then(|name| name.rsplit_once(".lora_")) else {
            let cause =
                format_args!("the adapters replace {own_name}, which llama.cpp's cannot; export the whole model");
            return Err(Error::file(&path, cause));
        };
        let name = name_of(family, &format!("{layer}.weight"), &config)?;
        if name.starts_with("per_layer_model_proj") {
            let cause = format_args!("llama.cpp would ignore the adapter on {layer}; export the whole model");
            return Err(Error::file(&path, cause));
        }
        // B has the layer's rows, and A its columns.
        let order =
            family.difference(&name, value.dims()?, &config)?.order.filter(|(axis, _)| (*axis == 0) == (part == "B"));
        let value = in_the_files_order(value, order.as_ref())?;
        rank = value.shape()[usize::from(part == "B")];
        tensors.push(whole(format!("{name}.lora_{}", part.to_lowercase()), value));
    }
    let mut metadata = header(family, "adapter");
    metadata.insert("adapter.type".into(), json!("lora"));
    metadata.insert("adapter.lora.alpha".into(), json!(lora.scale() * rank as f64));
    Gguf::write(path, &metadata, tensors)
}

/// Rounding would hide what is not finite, or make it.
fn within_range(values: Tensor, name: &str, format: Format) -> Result<Tensor> {
    let largest = values.cast(DType::F32)?.abs()?.max(..)?.item::<f32>()?;
    let cause = match largest {
        _ if !largest.is_finite() => format!("{name} holds {largest}: the weights are damaged"),
        _ if format != Format::F32 && largest > f16::MAX.to_f32() => {
            format!("{name} holds {largest}, which is too large for {format}; F32 can hold it")
        }
        _ => return Ok(values),
    };
    Err(Error::invalid("save_gguf", cause))
}

fn family_of(model: &LanguageModel) -> Result<(&'static Family, Written)> {
    let given: String = model.config.get("model_type")?.unwrap_or_default();
    let family = FAMILIES.iter().find(|family| family.model_types.contains(&&*given));
    let family = family
        .ok_or_else(|| model.config.error(format_args!("the architecture {given:?} cannot be written as GGUF")))?;
    Ok((family, settings::written(family, &model.config)?))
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

fn in_the_files_order(x: Tensor, order: Option<&(usize, Vec<usize>)>) -> Result<Tensor> {
    let Some((axis, places)) = order else { return Ok(x) };
    let mut sources = vec![0; places.len()];
    places.iter().enumerate().for_each(|(source, &place)| sources[place] = source);
    x.take(*axis as isize, &Tensor::new(sources, x.device())?)
}
