//! Models and LoRA adapters as GGUF files, for llama.cpp.

mod encoding;

use std::path::Path;

use serde_json::{Map, Value, json};

pub use encoding::Quantization;
use encoding::{Encoding, Encodings};

use super::families::gguf::{GgufFamily, Layout, MetadataWriter, Order, TensorInfo};
use super::gguf::NESTED;
use super::{LanguageModel, Tokenizer, families, generation_config};
use crate::io::{Config, Gguf, GgufTensor};
use crate::nn::{Lora, Merged, Module, StateDict};
use crate::{DType, Device, Error, Format, Result, Tensor, f16};

/// Writes a model, with any LoRA adapters merged in. Its matrices get a [`Format`], or [`Quantization::Same`].
///
/// Where the base model is quantised, the adapters' change is [rounded stochastically](crate::io::Rounding), since rounding to
/// nearest would erase it. That reads the file that the model was loaded from again.
pub fn save_gguf(
    path: impl AsRef<Path>,
    model: &LanguageModel,
    tokenizer: &Tokenizer,
    quantization: impl Into<Quantization>,
) -> Result<()> {
    let quantization = quantization.into();
    let (family, written) = family_and_metadata(&model.config)?;
    let mut metadata = header(family, "model");
    if let Some(file_type) = quantization.file_type(model)? {
        metadata.insert("general.file_type".into(), json!(file_type));
    }
    metadata.insert("general.quantization_version".into(), json!(2));
    metadata.insert(NESTED.into(), json!(model.is_nested));
    metadata.extend(written.metadata);
    metadata.extend(generation_config::to_gguf(model.generation.as_ref(), model.stop_tokens())?);
    metadata.extend(tokenizer.gguf_metadata(
        model.name(),
        family.architecture,
        model.vocab_size(),
        model.stop_tokens(),
    )?);

    let weights = Merged::all(model)?;
    let encodings = Encodings::new(model, quantization);
    let mut tensors = Vec::new();
    for (name, values) in written.tensors {
        tensors.push(f32_tensor(name.into(), &Tensor::new(values, &Device::cpu())?)?);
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
        let needs_f32 = shape.len() != 2 || name.starts_with("position_embd") || name.contains("conv1d");
        let encoding = if needs_f32 { Encoding::F32 } else { encodings.of(weight, shape[1], &layout) };
        tensors.push(GgufTensor {
            name,
            shape,
            format: encoding.format,
            pieces: encoded_pieces(weight, layout, encoding),
        });
    }
    Gguf::write(path, &metadata, tensors)
}

fn encoded_pieces<'a>(
    weight: &'a Merged,
    layout: Layout,
    encoding: Encoding<'a>,
) -> Box<dyn Iterator<Item = Result<Vec<u8>>> + 'a> {
    let pieces: Box<dyn Iterator<Item = _>> = match layout {
        Layout { order: None, conversion: None, is_transposed: false, .. } => Box::new(weight.pieces()),
        _ => Box::new(std::iter::once_with(|| weight.rows(0..weight.param.shape()[0]))),
    };
    let mut rows = 0..0;
    Box::new(pieces.map(move |piece| {
        let piece = check_range(in_file_layout(piece?, &layout)?, &weight.name, encoding.format)?;
        rows = rows.end..rows.end + piece.shape().first().unwrap_or(&1);
        encoding.encode(rows.clone(), &piece.to_vec()?, &layout)
    }))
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
    let tensors = factors.into_iter().map(|(name, value)| f32_tensor(name, &value)).collect::<Result<_>>()?;
    let mut metadata = header(family, "adapter");
    metadata.insert("general.name".into(), json!(model.name()));
    metadata.insert("adapter.type".into(), json!("lora"));
    metadata.insert("adapter.lora.alpha".into(), json!(lora.scale() * rank as f64));
    Gguf::write(path, &metadata, tensors)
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
        _ if ![Format::F32, Format::BF16].contains(&format) && largest > f16::MAX.to_f32() => {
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

fn gguf_name(family: &GgufFamily, name: &str, config: &Config) -> Result<String> {
    family.names.in_gguf(name).ok_or_else(|| config.error(format_args!("llama.cpp has no name for {name}")))
}

fn f32_tensor(name: String, value: &Tensor) -> Result<GgufTensor<'static, Vec<u8>>> {
    let pieces = Box::new(std::iter::once(Format::F32.encode(&value.to_vec()?)));
    Ok(GgufTensor { name, shape: value.shape().to_vec(), format: Format::F32, pieces })
}

fn in_file_order(x: Tensor, order: Option<&Order>) -> Result<Tensor> {
    let Some(Order { axis, places }) = order else { return Ok(x) };
    let mut sources = vec![0; places.len()];
    for (source, &place) in places.iter().enumerate() {
        sources[place] = source;
    }
    x.take(*axis as isize, &Tensor::new(sources, x.device())?)
}
