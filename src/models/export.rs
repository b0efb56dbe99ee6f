//! Models and LoRA adapters as GGUF files, for llama.cpp.

use std::path::Path;

use serde_json::{Map, Value, json};

use super::families::gguf::{GgufFamily, Layout, MetadataWriter, Order, TensorInfo};
use super::gguf::{NESTED, SAMPLING, STOP_TOKENS, SamplingKey};
use super::{LanguageModel, Outline, Tokenizer, families};
use crate::io::{Config, Gguf, GgufTensor};
use crate::nn::{Lora, Merged, Module, StateDict};
use crate::{DType, Device, Error, Format, Result, Tensor, f16};

/// Writes a model, with any LoRA adapters merged in. Its matrices get `format`: F32, F16, Q8_0 or Q4_K. The LM head
/// gets at least Q8_0.
pub fn save_gguf(path: impl AsRef<Path>, model: &LanguageModel, tokenizer: &Tokenizer, format: Format) -> Result<()> {
    let (family, written) = family_and_metadata(&model.config)?;
    let Outline { embedding, head, .. } = model.outline();
    let mut metadata = header(family, "model");
    metadata.insert("general.file_type".into(), json!(file_type(format)?));
    metadata.insert("general.quantization_version".into(), json!(2));
    metadata.insert(NESTED.into(), json!(model.is_nested));
    metadata.extend(written.metadata);
    if let Some(generation) = &model.generation {
        metadata.extend(sampling_metadata(generation)?);
    }
    if model.stop_tokens().len() > 1 {
        metadata.insert(STOP_TOKENS.into(), json!(model.stop_tokens()));
    }
    metadata.extend(tokenizer.gguf_metadata(embedding.weight.shape()[0], model.stop_tokens())?);

    let weights = Merged::all(model)?;
    let mut tensors = Vec::new();
    for (name, values) in written.tensors {
        tensors.push(f32_tensor(name.into(), Tensor::new(values, &Device::cpu())?));
    }
    for weight in &weights {
        let name = gguf_name(family, &weight.name, &model.config)?;
        let mut shape = weight.param.shape().to_vec();
        let layout = (family.layout)(TensorInfo::new(&name, &shape), &model.config)?;
        if layout.is_transposed {
            shape.reverse();
        } else if layout.is_squeezed {
            shape.remove(1);
        }
        let pieces: Box<dyn Iterator<Item = _>> = match layout {
            Layout { order: None, conversion: None, is_transposed: false, .. } => Box::new(weight.pieces()),
            layout => Box::new(std::iter::once_with(move || {
                in_file_layout(weight.rows(0..weight.param.shape()[0])?, &layout)
            })),
        };
        let is_lm_head = weight.param.id() == head.map_or(&embedding.weight, |head| &head.weight).id();
        let needs_f32 = shape.len() != 2 || name.starts_with("position_embd") || name.contains("conv1d");
        let format = match format {
            _ if needs_f32 => Format::F32,
            Format::F32 => format,
            Format::Q4_K if is_lm_head => Format::Q8_0.or_finer(shape[1]),
            _ => format.or_finer(shape[1]),
        };
        let pieces = Box::new(pieces.map(move |piece| check_range(piece?, &weight.name, format)));
        tensors.push(GgufTensor { name, shape, format, pieces });
    }
    Gguf::write(path, &metadata, tensors)
}

/// Writes a model's LoRA adapters as a file that llama.cpp applies: to the GGUF file that the model was loaded from, or
/// else to one that [`save_gguf`] writes.
pub fn save_gguf_adapters(path: impl AsRef<Path>, model: &LanguageModel, lora: &Lora) -> Result<()> {
    let (family, _) = family_and_metadata(&model.config)?;
    lora.check_can_merge()
        .map_err(|error| Error::file(&path, format_args!("llama.cpp cannot apply these adapters: {error}")))?;
    let mut factors = StateDict::new();
    let mut rank = 0;
    for (parameter, value) in lora.state_dict() {
        let Some((layer, part)) = parameter.strip_suffix(".weight").and_then(|name| name.rsplit_once(".lora_")) else {
            let cause =
                format_args!("the adapters replace {parameter}, which llama.cpp's cannot; export the whole model");
            return Err(Error::file(&path, cause));
        };
        let name = gguf_name(family, &format!("{layer}.weight"), &model.config)?;
        let tensor = TensorInfo::new(&name, value.shape());
        if family.ignores_lora_on.contains(&tensor.kind) {
            let cause = format_args!("llama.cpp would ignore the adapter on {layer}; export the whole model");
            return Err(Error::file(&path, cause));
        }
        // B has the layer's rows, and A its columns. Their other axis is the rank.
        let layer_axis = usize::from(part == "A");
        let order = (family.layout)(tensor, &model.config)?.order.filter(|order| order.axis == layer_axis);
        let value = in_file_order(value, order.as_ref())?;
        rank = value.shape()[1 - layer_axis];
        factors.insert(format!("{name}.lora_{}", part.to_lowercase()), value);
    }
    for fused in &model.fused {
        fused.join_adapters(&mut factors)?;
    }
    let tensors = factors.into_iter().map(|(name, value)| f32_tensor(name, value)).collect();
    let mut metadata = header(family, "adapter");
    metadata.insert("adapter.type".into(), json!("lora"));
    metadata.insert("adapter.lora.alpha".into(), json!(lora.scale() * rank as f64));
    Gguf::write(path, &metadata, tensors)
}

fn sampling_metadata(generation: &Config) -> Result<Map<String, Value>> {
    let mut metadata = Map::new();
    for SamplingKey { in_gguf, in_config } in SAMPLING {
        if let Some(value) = generation.get::<f64>(in_config)? {
            let value = if in_config == "top_k" { json!(value as i32) } else { json!(value) };
            metadata.insert(format!("general.sampling.{in_gguf}"), value);
        }
    }
    if generation.get("do_sample")? == Some(false) {
        metadata.insert("general.sampling.temp".into(), json!(0.0));
    }
    Ok(metadata)
}

/// A whole weight as the file has it.
fn in_file_layout(weight: Tensor, layout: &Layout) -> Result<Tensor> {
    let weight = in_file_order(weight, layout.order.as_ref())?;
    match layout.conversion {
        Some(conversion) => {
            let values = weight.to_vec()?.into_iter().map(|x| conversion.gain * (conversion.to_file)(x));
            Tensor::new(Vec::from_iter(values), weight.device())
        }
        None if layout.is_transposed && weight.rank() == 2 => weight.t(),
        None => Ok(weight),
    }
}

/// Refuses NaNs and infinities, which quantisation would hide, and values that would overflow `format`.
fn check_range(values: Tensor, name: &str, format: Format) -> Result<Tensor> {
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

/// An error if llama.cpp cannot run the model.
fn family_and_metadata(config: &Config) -> Result<(&'static GgufFamily, MetadataWriter<'_>)> {
    let model_type: String = config.get("model_type")?.unwrap_or_default();
    let Some(family) = families::find(&model_type) else {
        return Err(config.error(format_args!("the architecture {model_type:?} cannot be written as GGUF")));
    };
    let mut writer = MetadataWriter::new(config, family.gguf.architecture);
    (family.gguf.write)(&mut writer)?;
    Ok((&family.gguf, writer))
}

fn header(family: &GgufFamily, kind: &str) -> Map<String, Value> {
    Map::from_iter([("general.architecture".into(), json!(family.architecture)), ("general.type".into(), json!(kind))])
}

/// llama.cpp's number for a file that is mostly of `format`.
fn file_type(format: Format) -> Result<u32> {
    match format {
        Format::F32 => Ok(0),
        Format::F16 => Ok(1),
        Format::Q8_0 => Ok(7),
        Format::Q4_K => Ok(14),
        _ => Err(Error::invalid("save_gguf", format!("{format} cannot be written; F32, F16, Q8_0 and Q4_K can"))),
    }
}

fn gguf_name(family: &GgufFamily, name: &str, config: &Config) -> Result<String> {
    family.names.in_gguf(name).ok_or_else(|| config.error(format_args!("llama.cpp has no name for {name}")))
}

fn f32_tensor(name: String, value: Tensor) -> GgufTensor<'static> {
    GgufTensor { name, shape: value.shape().to_vec(), format: Format::F32, pieces: Box::new([Ok(value)].into_iter()) }
}

fn in_file_order(x: Tensor, order: Option<&Order>) -> Result<Tensor> {
    let Some(Order { axis, places }) = order else { return Ok(x) };
    let mut sources = vec![0; places.len()];
    for (source, &place) in places.iter().enumerate() {
        sources[place] = source;
    }
    x.take(*axis as isize, &Tensor::new(sources, x.device())?)
}
