//! From tokens or pictures to what an encoder's first block reads.

use super::block::norm;
use super::families::Family;
use crate::io::Config;
use crate::models::Start;
use crate::nn::{Embedding, Layer, LayerNorm, Module, Visitor};
use crate::setting::IMAGE_SIZE;
use crate::{DType, Error, Param, Result, Tensor};

#[derive(Debug)]
pub struct Words {
    words: Embedding,
    positions: Embedding,
    types: Option<Embedding>,
    norm: LayerNorm,
    first_position: usize,
}

impl Module for Words {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("word_embeddings", &self.words);
        visitor.child("position_embeddings", &self.positions);
        visitor.child("token_type_embeddings", &self.types);
        visitor.child("LayerNorm", &self.norm);
    }
}

impl Words {
    pub fn new(family: &Family, config: &Config, start: Start) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let types = config.need("type_vocab_size")?;
        Ok(Self {
            words: start.embedding(config.size("vocab_size")?, width)?,
            positions: start.embedding(config.size("max_position_embeddings")?, width)?,
            types: (types > 0).then(|| start.embedding(types, width)).transpose()?,
            norm: norm(config, start)?,
            first_position: if family.skips_positions {
                config.need::<usize>("pad_token_id")?.saturating_add(1)
            } else {
                0
            },
        })
    }

    pub fn context(&self) -> usize {
        self.positions.weight.shape()[0].saturating_sub(self.first_position)
    }

    /// Without `types`, all are of the first.
    pub fn forward(&self, tokens: &Tensor, types: Option<&Tensor>) -> Result<Tensor> {
        let [_, time] = tokens.dims()?;
        if !(1..=self.context()).contains(&time) {
            return Err(Error::invalid(
                "Encoder",
                format!("a row has {time} tokens, and may have from 1 to {}", self.context()),
            ));
        }
        let positions = match self.first_position.checked_sub(1) {
            // A text may hold the padding token too, which is not counted.
            Some(padding) => {
                let counts = tokens.ne(padding)?.cast(DType::I32)?;
                self.positions.forward(&counts.cumsum(1)?.mul(&counts)?.add(padding)?)?
            }
            None => self.positions.weight.rows(0..time)?,
        };
        let sum = self.words.forward(tokens)?.add(positions)?;
        let of_type = self
            .types
            .as_ref()
            .map(|table| types.map_or_else(|| table.weight.rows(0..1), |types| table.forward(types)));
        self.norm.forward(&of_type.map_or(Ok(sum.clone()), |of_type| sum.add(of_type))?)
    }
}

#[derive(Debug)]
pub struct Patches {
    /// `[width, 3, side, side]`.
    filters: Param,
    bias: Param,
    first: Param,
    /// `[1, 1 + grid², width]`.
    positions: Param,
    /// It has no use here, but the files have it.
    mask: Option<Param>,
    takes_any_size: bool,
}

impl Module for Patches {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("patch_embeddings.projection.weight", &self.filters);
        visitor.child("patch_embeddings.projection.bias", &self.bias);
        visitor.child("cls_token", &self.first);
        visitor.child("position_embeddings", &self.positions);
        visitor.child("mask_token", &self.mask);
    }
}

impl Patches {
    pub fn new(family: &Family, config: &Config, start: Start) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let side = config.size("patch_size")?;
        let grid = config.size("image_size")? / side;
        let zeros = |shape: &[usize]| start.zeros(shape).map(|zeros| Param::new(&zeros));
        let has_mask = family.is_dino && config.get("use_mask_token")?.unwrap_or(true);
        Ok(Self {
            filters: zeros(&[width, 3, side, side])?,
            bias: zeros(&[width])?,
            first: zeros(&[1, 1, width])?,
            positions: zeros(&[1, grid.saturating_mul(grid).saturating_add(1), width])?,
            mask: has_mask.then(|| start.zeros(&[1, width])).transpose()?.as_ref().map(Param::buffer),
            takes_any_size: family.is_dino,
        })
    }

    pub fn forward(&self, pictures: &Tensor) -> Result<Tensor> {
        let [batch, channels, high, wide] = pictures.dims()?;
        let [width, _, side, _] = self.filters.value().dims()?;
        let [down, across] = [high / side, wide / side];
        let grid = (self.positions.shape()[1] - 1).isqrt();
        if channels != 3 || down * across == 0 || !(self.takes_any_size || [down, across] == [grid; 2]) {
            let size = if self.takes_any_size { format!("at least {side}") } else { (grid * side).to_string() };
            return Err(Error::invalid(
                "Encoder",
                format!(
                    "the pictures must be in colour, with sides of {size} pixels, not {pictures:?}; check {IMAGE_SIZE}"
                ),
            ));
        }
        // Patches do not overlap, so their convolution is one product.
        let patches = pictures
            .slice(2, ..down * side)?
            .slice(3, ..across * side)?
            .reshape([batch, 3, down, side, across, side])?;
        let patches = patches.permute([0, 2, 4, 1, 3, 5])?.reshape([batch, down * across, 3 * side * side])?;
        let seen = patches
            .matmul_transposed(&self.filters.value_for(pictures)?.flatten(1)?, false, true)?
            .add(self.bias.value())?;
        let first = self.positions.value().slice(1, ..1)?;
        let mut rest = self.positions.value().slice(1, 1..)?;
        if [down, across] != [grid; 2] {
            let [by_rows, by_columns] = [down, across].map(|len| Tensor::new(bicubic(grid, len), pictures.device()));
            let rows = by_rows?.matmul(&rest.reshape([grid, grid * width])?)?;
            rest = by_columns?.matmul(&rows.reshape([down, grid, width])?)?.reshape([1, down * across, width])?;
        }
        let first = self.first.value().add(first)?.broadcast_to([batch, 1, width])?;
        Tensor::concat(&[first, seen.cast(DType::F32)?.add(rest)?], 1)
    }
}

/// The matrix that stretches `from` samples to `to`, as PyTorch's bicubic filter does.
fn bicubic(from: usize, to: usize) -> Vec<Vec<f64>> {
    const A: f64 = -0.75;
    let weight = |x: f64| {
        if x <= 1.0 { ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0 } else { A * (((x - 5.0) * x + 8.0) * x - 4.0) }
    };
    let row = |at: usize| {
        let centre = (at as f64 + 0.5) * from as f64 / to as f64 - 0.5;
        let mut row = vec![0.0; from];
        for source in [-1.0, 0.0, 1.0, 2.0].map(|step| centre.floor() + step) {
            row[(source as usize).min(from - 1)] += weight((source - centre).abs());
        }
        row
    };
    (0..to).map(row).collect()
}
