//! The format that each matrix of a GGUF file gets, and how it is rounded.

use std::ops::Range;

use crate::io::{Rounding, quantize};
use crate::models::expert_files::is_a_stack;
use crate::models::families::gguf::{Layout, Order};
use crate::models::{LanguageModel, Storage};
use crate::nn::{Lora, Merged, Module, Weights};
use crate::{Error, Format, Param, Result};

/// The formats of the matrices that [`save_gguf`](super::save_gguf) writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// F32, F16, BF16, Q8_0 or Q4_K. The LM head gets at least Q8_0. Under adapters, Q4_K leaves a matrix in its own format if that
    /// is no wider, or if most of the model's are not, as in Q4_K_M.
    To(Format),
    /// Each matrix keeps its format in the model's own file. One that cannot be written again gets a wider one: a changed
    /// matrix in a codebook format, or any in NF4.
    Same,
}

impl From<Format> for Quantization {
    fn from(format: Format) -> Self {
        Self::To(format)
    }
}

impl Quantization {
    /// llama.cpp's number for the file's mix of formats, if that is known.
    pub(super) fn file_type(self, model: &LanguageModel) -> Result<Option<u32>> {
        let base_type = model.source.as_ref().and_then(|source| source.gguf_file_type);
        match self {
            Self::Same => Ok(base_type),
            Self::To(Format::Q4_K) if is_tuned_in_four_bits(model) && base_type.is_some() => Ok(base_type),
            Self::To(Format::F32) => Ok(Some(0)),
            Self::To(Format::F16) => Ok(Some(1)),
            Self::To(Format::BF16) => Ok(Some(32)),
            Self::To(Format::Q8_0) => Ok(Some(7)),
            Self::To(Format::Q4_K) => Ok(Some(14)),
            Self::To(other) => Err(Error::invalid(
                "save_gguf",
                format!("{other} cannot be written; F32, F16, BF16, Q8_0 and Q4_K can"),
            )),
        }
    }
}

/// Whether the model has adapters, and most of its matrices are no wider than Q4_K would make them.
fn is_tuned_in_four_bits(model: &LanguageModel) -> bool {
    let matrices = Vec::from_iter(model.parameters().into_iter().filter(|param| param.format().is_some()));
    let is_narrow = |param: &&Param| {
        param.format().is_some_and(|format| is_within_q4_k(format, param.shape()[param.shape().len() - 1]))
    };
    Lora::is_attached_to(model) && 2 * matrices.iter().filter(is_narrow).count() > matrices.len()
}

fn is_within_q4_k(format: Format, columns: usize) -> bool {
    format.bits_per_weight() <= Format::Q4_K.or_finer(columns).bits_per_weight()
}

/// Chooses the [`Encoding`] of each matrix of a model.
pub struct Encodings<'a> {
    model: &'a LanguageModel,
    wanted: Quantization,
    has_adapters: bool,
    is_tuned_in_four_bits: bool,
}

/// How one tensor is written.
pub struct Encoding<'a> {
    pub format: Format,
    method: Method<'a>,
}

enum Method<'a> {
    NewScales(Rounding<'static>),
    /// It has not changed.
    Copy(Base<'a>),
    KeepScales(Base<'a>),
}

/// A quantised matrix, by way of the file that the model was loaded from.
struct Base<'a> {
    weights: &'a Weights,
    name: &'a str,
    in_the_file: Format,
    /// Another one, if it was quantised as it loaded.
    format: Format,
}

impl<'a> Encodings<'a> {
    pub fn new(model: &'a LanguageModel, wanted: Quantization) -> Self {
        let has_adapters = Lora::is_attached_to(model);
        Self { model, wanted, has_adapters, is_tuned_in_four_bits: is_tuned_in_four_bits(model) }
    }

    /// For a matrix whose rows in the file have `columns`.
    pub fn of(&self, weight: &'a Merged, columns: usize, layout: &Layout) -> Encoding<'a> {
        let base = self.base(weight, layout);
        let given = base.as_ref().map_or_else(|| self.format_under_adapters(weight), |base| base.format);
        let is_changed = weight.has_adapter() || weight.param.format() != Some(given);
        // A weight that was trained whole may have left the range of its scales, as the row of a new token does.
        let is_replaced = self.has_adapters && weight.param.is_trainable();
        let base = base.filter(|_| !is_replaced && (!is_changed || given.has_scalar_levels()));

        let outline = self.model.outline();
        let is_lm_head = weight.param.id() == outline.head.map_or(&outline.embedding.weight, |head| &head.weight).id();
        // New scales would add the error of a second quantisation, which can be much of a fine-tune's gain.
        let suits_q4_k = self.is_tuned_in_four_bits || (self.has_adapters && is_within_q4_k(given, columns));
        let format = match self.wanted {
            Quantization::To(format @ (Format::F32 | Format::BF16)) => format,
            Quantization::To(Format::Q4_K) if base.is_some() && suits_q4_k => given,
            Quantization::To(Format::Q4_K) if is_lm_head => Format::Q8_0.or_finer(columns),
            Quantization::To(format) => format.or_finer(columns),
            Quantization::Same if base.is_some() || !given.is_quantized() => given,
            Quantization::Same if given == Format::Q4_K => given.or_finer(columns),
            Quantization::Same if given.bits_per_weight() < 4.0 => Format::Q5_0.or_finer(columns),
            Quantization::Same => Format::Q8_0.or_finer(columns),
        };
        // Only the levels of a format that is no finer can coincide with the new ones.
        let may_coincide =
            given == format || (given.is_quantized() && given.bits_per_weight() <= format.bits_per_weight() + 0.5);
        let method = match base.filter(|_| format == given) {
            Some(base) if is_changed => Method::KeepScales(base),
            Some(base) => Method::Copy(base),
            None if format == Format::BF16 && weight.has_adapter() => Method::NewScales(Rounding::Stochastic),
            None if is_changed && may_coincide => Method::NewScales(Rounding::Stochastic),
            None if given.is_quantized() => Method::NewScales(Rounding::Nearest),
            // It may have been quantised once, and merged into floats.
            None => Method::NewScales(Rounding::Automatic),
        };
        Encoding { format, method }
    }

    /// The format that any adapters were trained over: the file's, unless it was quantised as it loaded.
    fn format_under_adapters(&self, weight: &Merged) -> Format {
        let source = self.model.source.as_ref();
        let is_quantized_on_load =
            source.is_some_and(|source| matches!(source.options.storage, Storage::QuantizedTo(_)));
        let on_load = weight.param.format().filter(|format| is_quantized_on_load && format.is_quantized());
        // A tied embedding may be in the file under the LM head's name alone.
        let in_the_file = source.and_then(|source| source.weights.format(&weight.name));
        on_load.or(in_the_file).or(weight.param.format()).unwrap_or(Format::of(weight.param.dtype()))
    }

    /// `None` unless it is quantised, in blocks that lie as the GGUF file's will.
    fn base(&self, weight: &'a Merged, layout: &Layout) -> Option<Base<'a>> {
        let source = self.model.source.as_ref()?;
        let in_the_file = source.weights.format(&weight.name)?;
        let format = self.format_under_adapters(weight);
        let keeps_rows = !layout.is_transposed && layout.order.as_ref().is_none_or(|order| order.axis == 0);
        let lies_alike = if format == in_the_file { source.is_gguf || is_a_stack(&weight.param) } else { keeps_rows };
        let base = Base { weights: &source.weights, name: &weight.name, in_the_file, format };
        (format.is_quantized() && lies_alike).then_some(base)
    }
}

impl Encoding<'_> {
    pub const F32: Self = Self { format: Format::F32, method: Method::NewScales(Rounding::Nearest) };

    /// The bytes of some `rows` of the file's tensor, whose merged `values` those are. A tensor that the `layout` reorders
    /// comes whole.
    pub fn encode(&self, rows: Range<usize>, values: &[f32], layout: &Layout) -> Result<Vec<u8>> {
        match &self.method {
            Method::NewScales(rounding) => quantize(self.format, values, *rounding),
            Method::Copy(base) => base.blocks(rows, layout),
            Method::KeepScales(base) => {
                quantize(self.format, values, Rounding::OnScalesOf(&base.blocks(rows, layout)?))
            }
        }
    }
}

impl Base<'_> {
    fn blocks(&self, rows: Range<usize>, layout: &Layout) -> Result<Vec<u8>> {
        let mut blocks = self.weights.blocks(self.name, rows)?;
        if self.format != self.in_the_file {
            blocks = quantize(self.format, &self.in_the_file.decode(&blocks)?, Rounding::Nearest)?;
        }
        let Some(Order { axis: 0, places }) = &layout.order else { return Ok(blocks) };
        let size = blocks.len() / places.len();
        let mut reordered = vec![0; blocks.len()];
        for (row, place) in blocks.chunks(size).zip(places) {
            reordered[place * size..][..size].copy_from_slice(row);
        }
        Ok(reordered)
    }
}
