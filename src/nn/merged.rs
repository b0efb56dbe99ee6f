//! A model's weights for saving: with their LoRA adapters merged in, a few rows at a time.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use super::adapter::Site;
use super::{Module, Visitor};
use crate::error::require;
use crate::io::array::{Array, Number};
use crate::io::{self, Rounding};
use crate::tensor::packed::pieces;
use crate::{DType, Device, Format, Param, Result, Tensor, no_grad};

/// About how many elements are read at once.
const PIECE_LEN: usize = 1 << 22;

/// One parameter of a model, with any LoRA adapter on it merged in. The model does not change.
#[derive(Debug)]
pub struct Merged {
    /// Its dotted name.
    pub name: String,
    /// The parameter without the LoRA adapter.
    pub param: Param,
    site: Option<Site>,
    /// Set if it stands for these, which no tensor can hold.
    wide_integers: Option<Vec<i64>>,
}

impl Merged {
    /// Every parameter and buffer of `model` except its LoRA adapters', in the order of their names.
    pub fn all(model: &(impl Module + ?Sized)) -> Result<Vec<Self>> {
        let Visitor { mut params, sites, .. } = Visitor::over(model);
        let mut adapted = BTreeMap::new();
        for (adapter, site) in sites.into_iter().filter_map(|site| Some((site.slot.get()?, site))) {
            params.retain(|(_, param)| ![adapter.down.id(), adapter.up.id()].contains(&param.id()));
            let is_shared =
                params.iter().any(|(name, param)| param.id() == site.weight.id() && !name.starts_with(&site.name));
            require!(!is_shared, "the adapter cannot be merged: {}'s weight is tied to another layer's", site.name);
            adapted.insert(site.weight.id(), site);
        }
        params.sort_by(|(a, _), (b, _)| a.cmp(b));
        Ok(params
            .into_iter()
            .map(|(name, param)| Self { site: adapted.remove(&param.id()), name, param, wide_integers: None })
            .collect())
    }

    /// A vector of 64-bit integers, to [save](Self::save) beside the weights.
    pub fn constant(name: String, values: Vec<i64>) -> Result<Self> {
        let param = Param::buffer(&Tensor::zeros([values.len()], &Device::cpu())?);
        Ok(Self { name, param, site: None, wide_integers: Some(values) })
    }

    /// Whether it has a LoRA adapter to merge.
    pub fn has_adapter(&self) -> bool {
        self.site.is_some()
    }

    /// A range of the merged value along its first axis.
    pub fn rows(&self, range: Range<usize>) -> Result<Tensor> {
        crate::Interrupt::check()?;
        no_grad(|| match &self.site {
            Some(site) => site.merged_rows(range),
            None => self.param.rows(range),
        })
    }

    /// The whole merged value in order, as tensors of a few million elements.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Tensor>> {
        let shape = self.param.shape();
        let rows = shape.first().map_or(1, |&rows| rows);
        let row = shape.iter().skip(1).product::<usize>();
        pieces(0..rows, (PIECE_LEN / row.max(1)).max(1))
            .map(|rows| if shape.is_empty() { Ok(self.param.value().detach()) } else { self.rows(rows) })
    }

    /// Writes `weights` as `transformers` does, as the file `name` in `folder`, which is made if need be.
    pub fn save(weights: &[Self], folder: impl AsRef<Path>, name: &str) -> Result<()> {
        Self::save_as(weights, &io::path_to_write(folder, name)?, Number::of)
    }

    /// [`save`](Self::save), with the floats in bf16. An adapter's change is rounded stochastically, since it may be less than
    /// half a step of bf16.
    pub fn save_in_bf16(weights: &[Self], folder: impl AsRef<Path>, name: &str) -> Result<()> {
        let number = |dtype: DType| if dtype.is_float() { Number::BF16 } else { Number::of(dtype) };
        Self::save_as(weights, &io::path_to_write(folder, name)?, number)
    }

    fn save_as(weights: &[Self], path: &Path, number: fn(DType) -> Number) -> Result<()> {
        let number_of = |x: &Self| if x.wide_integers.is_some() { Number::I64 } else { number(x.param.dtype()) };
        let entries: Vec<_> = weights.iter().map(|x| (&*x.name, number_of(x), x.param.shape())).collect();
        io::save_safetensors_in_pieces(path, &entries, |index, file| {
            let weight = &weights[index];
            if let Some(values) = &weight.wide_integers {
                return Ok(file.write_all(&Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())))?);
            }
            let rounding = if weight.has_adapter() { Rounding::Stochastic } else { Rounding::Automatic };
            for piece in weight.pieces() {
                match number(weight.param.dtype()) {
                    Number::BF16 => file.write_all(&io::quantize(Format::BF16, &piece?.to_vec()?, rounding)?)?,
                    _ => file.write_all(&Array::of(&piece?)?.bytes)?,
                }
            }
            Ok(())
        })
    }
}
