//! Models and LoRA adapters as GGUF files, for llama.cpp.

mod adapters;
mod encoding;
mod halves;

use std::path::Path;

use serde_json::{Map, Value, json};

pub use adapters::save_gguf_adapters;
pub use encoding::Quantization;
use encoding::{Encoding, Encodings};
use halves::Halves;

use super::expert_files::is_a_stack;
use super::families::gguf::{GgufFamily, Layout, MetadataWriter, Order, TensorInfo};
use super::gguf::NESTED;
use super::{LanguageModel, Tokenizer, families, generation_config};
use crate::io::{Config, Gguf, GgufTensor};
use crate::nn::Merged;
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
        let rank = shape.len();
        if layout.is_transposed && rank >= 2 {
            shape.swap(rank - 2, rank - 1);
        } else if layout.is_squeezed {
            shape.remove(1);
        }
        let is_large = shape.len() == 2 || is_a_stack(&weight.param);
        let is_exact = name.starts_with("position_embd")
            || name.contains("conv1d")
            || model.decoder.is_never_quantized(&weight.name);
        let encoding = || {
            if is_large && !is_exact { encodings.of(weight, shape[shape.len() - 1], &layout) } else { Encoding::F32 }
        };
        let format = encoding().format;
        let pieces = || encoded_pieces(weight, layout.clone(), encoding());
        match Halves::of(&name, &shape, family, &model.config)? {
            Some(halves) => tensors.extend([0, 1].map(|half| halves.tensor(half, format, pieces()))),
            None => tensors.push(GgufTensor { name, shape: shape.clone(), format, pieces: pieces() }),
        }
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
        _ if is_a_stack(&weight.param) => Box::new(weight.pieces()),
        _ => Box::new(std::iter::once_with(|| weight.rows(0..weight.param.shape()[0]))),
    };
    let mut rows = 0..0;
    Box::new(pieces.map(move |piece| {
        let piece = check_range(in_file_layout(piece?, &layout)?, &weight.name, encoding.format)?;
        rows = rows.end..rows.end + piece.shape().first().unwrap_or(&1);
        encoding.encode(rows.clone(), &piece.to_vec()?, &layout)
    }))
}

/// A whole weight as the file has it.
fn in_file_layout(weight: Tensor, layout: &Layout) -> Result<Tensor> {
    let weight = in_file_order(weight, layout.order.as_ref())?;
    match layout.conversion {
        Some(conversion) => {
            let values = weight.to_vec()?.into_iter().map(|x| conversion.gain * (conversion.to_file)(x));
            Tensor::new(Vec::from_iter(values), weight.device())
        }
        None if layout.is_transposed && weight.rank() >= 2 => weight.transpose(-1, -2),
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
    family.name_in_gguf(name, config)?.ok_or_else(|| config.error(format_args!("llama.cpp has no name for {name}")))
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
