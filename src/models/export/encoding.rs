//! The format that each matrix of a GGUF file gets, and how it is rounded.

use std::ops::Range;

use crate::io::{Rounding, quantize};
use crate::models::LanguageModel;
use crate::models::families::gguf::{Layout, Order};
use crate::nn::{Merged, Weights};
use crate::{Error, Format, Result};

/// The formats of the matrices that [`save_gguf`](super::save_gguf) writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantization {
    /// F32, F16, Q8_0 or Q4_K. The LM head gets at least Q8_0.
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
        match self {
            Self::Same => Ok(model.source.as_ref().and_then(|source| source.gguf_file_type)),
            Self::To(Format::F32) => Ok(Some(0)),
            Self::To(Format::F16) => Ok(Some(1)),
            Self::To(Format::Q8_0) => Ok(Some(7)),
            Self::To(Format::Q4_K) => Ok(Some(14)),
            Self::To(other) => {
                Err(Error::invalid("save_gguf", format!("{other} cannot be written; F32, F16, Q8_0 and Q4_K can")))
            }
        }
    }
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

/// A quantised matrix, in the file that the model was loaded from.
struct Base<'a> {
    weights: &'a Weights,
    name: &'a str,
}

impl<'a> Encoding<'a> {
    pub const F32: Self = Self { format: Format::F32, method: Method::NewScales(Rounding::Nearest) };

    /// For a matrix whose rows in the file have `columns`.
    pub fn of(model: &'a LanguageModel, weight: &'a Merged, columns: usize, wanted: Quantization) -> Self {
        let source = model.source.as_ref().map(|source| &source.weights);
        // A tied embedding may be in the file under the LM head's name alone.
        let given = source.and_then(|weights| weights.format(&weight.name)).or(weight.param.format());
        let given = given.unwrap_or(Format::of(weight.param.dtype()));
        let is_changed = weight.has_adapter() || weight.param.format() != Some(given);
        let is_in_gguf = model.source.as_ref().is_some_and(|source| source.is_gguf);
        let base =
            source.filter(|weights| is_in_gguf && given.is_quantized() && weights.format(&weight.name).is_some());
        let base = base.filter(|_| !is_changed || given.has_scalar_levels());

        let outline = model.outline();
        let is_lm_head = weight.param.id() == outline.head.map_or(&outline.embedding.weight, |head| &head.weight).id();
        let format = match wanted {
            Quantization::To(Format::F32) => Format::F32,
            Quantization::To(Format::Q4_K) if is_lm_head => Format::Q8_0.or_finer(columns),
            Quantization::To(format) => format.or_finer(columns),
            Quantization::Same if base.is_some() || !given.is_quantized() => given,
            Quantization::Same if given.bits_per_weight() < 4.0 => Format::Q5_0.or_finer(columns),
            Quantization::Same => Format::Q8_0.or_finer(columns),
        };
        // Only the levels of a format that is no finer can coincide with the new ones.
        let may_coincide =
            given == format || (given.is_quantized() && given.bits_per_weight() <= format.bits_per_weight() + 0.5);
        let method = match base.filter(|_| format == given).map(|weights| Base { weights, name: &weight.name }) {
            Some(base) if is_changed => Method::KeepScales(base),
            Some(base) => Method::Copy(base),
            None if is_changed && may_coincide => Method::NewScales(Rounding::Stochastic),
            None => Method::NewScales(Rounding::Nearest),
        };
        Self { format, method }
    }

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
        let blocks = self.weights.blocks(self.name, rows)?;
        let Some(Order { axis: 0, places }) = &layout.order else { return Ok(blocks) };
        let size = blocks.len() / places.len();
        let mut reordered = vec![0; blocks.len()];
        for (row, place) in blocks.chunks(size).zip(places) {
            reordered[place * size..][..size].copy_from_slice(row);
        }
        Ok(reordered)
    }
}
