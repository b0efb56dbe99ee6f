//! The embeddings: from tokens or images to what an encoder's first block reads.

use super::config::{EncoderConfig, PatchConfig, PositionIds, StemConfig, TokenConfig};
use crate::models::Start;
use crate::nn::{Embedding, Layer, LayerNorm, Module, Visitor};
use crate::setting::IMAGE_SIZE;
use crate::{DType, Error, Param, Result, Tensor};

#[derive(Debug)]
pub enum Stem {
    Tokens(TokenEmbeddings),
    Patches(PatchEmbeddings),
}

impl Stem {
    pub fn new(config: &EncoderConfig, start: Start) -> Result<Self> {
        Ok(match &config.stem {
            StemConfig::Tokens(tokens) => Self::Tokens(TokenEmbeddings::new(config, tokens, start)?),
            StemConfig::Patches(patches) => Self::Patches(PatchEmbeddings::new(config.hidden_size, patches, start)?),
        })
    }
}

impl Module for Stem {
    fn visit(&self, visitor: &mut Visitor) {
        match self {
            Self::Tokens(embeddings) => embeddings.visit(visitor),
            Self::Patches(embeddings) => embeddings.visit(visitor),
        }
    }
}

#[derive(Debug)]
pub struct TokenEmbeddings {
    words: Embedding,
    positions: Embedding,
    token_types: Option<Embedding>,
    norm: LayerNorm,
    position_ids: PositionIds,
}

impl Module for TokenEmbeddings {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("word_embeddings", &self.words);
        visitor.child("position_embeddings", &self.positions);
        visitor.child("token_type_embeddings", &self.token_types);
        visitor.child("LayerNorm", &self.norm);
    }
}

impl TokenEmbeddings {
    fn new(encoder: &EncoderConfig, config: &TokenConfig, start: Start) -> Result<Self> {
        let width = encoder.hidden_size;
        Ok(Self {
            words: start.embedding(config.vocab_size, width)?,
            positions: start.embedding(config.max_position_embeddings, width)?,
            token_types: match config.type_vocab_size {
                0 => None,
                count => Some(start.embedding(count, width)?),
            },
            norm: encoder.layer_norm(start)?,
            position_ids: config.position_ids,
        })
    }

    pub fn vocab_size(&self) -> usize {
        self.words.weight.shape()[0]
    }

    pub fn context_length(&self) -> usize {
        let first_position = match self.position_ids {
            PositionIds::FromZero => 0,
            PositionIds::AfterPadding { pad_token_id } => pad_token_id.saturating_add(1),
        };
        self.positions.weight.shape()[0].saturating_sub(first_position)
    }

    /// Without `types`, every token is of type 0.
    pub fn forward(&self, tokens: &Tensor, types: Option<&Tensor>) -> Result<Tensor> {
        let [_, time] = tokens.dims()?;
        let context = self.context_length();
        if !(1..=context).contains(&time) {
            let cause = format!("a row has {time} tokens, and may have from 1 to {context}");
            return Err(Error::invalid("Encoder", cause));
        }
        let positions = match self.position_ids {
            PositionIds::FromZero => self.positions.weight.rows(0..time)?,
            PositionIds::AfterPadding { pad_token_id } => {
                // A text may itself hold the padding token, which is not counted.
                let is_counted = tokens.ne(pad_token_id)?.cast(DType::I32)?;
                let ids = is_counted.cumsum(1)?.mul(&is_counted)?.add(pad_token_id)?;
                self.positions.forward(&ids)?
            }
        };
        let mut sum = self.words.forward(tokens)?.add(positions)?;
        if let Some(table) = &self.token_types {
            let type_embeddings = match types {
                Some(types) => table.forward(types)?,
                None => table.weight.rows(0..1)?,
            };
            sum = sum.add(type_embeddings)?;
        }
        self.norm.forward(&sum)
    }
}

#[derive(Debug)]
pub struct PatchEmbeddings {
    /// `[width, 3, patch_size, patch_size]`.
    filters: Param,
    bias: Param,
    cls_token: Param,
    /// `[1, 1 + grid², width]`.
    positions: Param,
    /// Only pretraining uses it, but the files have it.
    mask_token: Option<Param>,
    interpolates_positions: bool,
}

impl Module for PatchEmbeddings {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("patch_embeddings.projection.weight", &self.filters);
        visitor.child("patch_embeddings.projection.bias", &self.bias);
        visitor.child("cls_token", &self.cls_token);
        visitor.child("position_embeddings", &self.positions);
        visitor.child("mask_token", &self.mask_token);
    }
}

impl PatchEmbeddings {
    fn new(width: usize, config: &PatchConfig, start: Start) -> Result<Self> {
        let side = config.patch_size;
        let grid = config.image_size / side;
        let zeros = |shape: &[usize]| start.zeros(shape).map(|zeros| Param::new(&zeros));
        Ok(Self {
            filters: zeros(&[width, 3, side, side])?,
            bias: zeros(&[width])?,
            cls_token: zeros(&[1, 1, width])?,
            positions: zeros(&[1, grid.saturating_mul(grid).saturating_add(1), width])?,
            mask_token: if config.has_mask_token { Some(Param::buffer(&start.zeros(&[1, width])?)) } else { None },
            interpolates_positions: config.interpolates_positions,
        })
    }

    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let [batch, channels, image_height, image_width] = images.dims()?;
        let [width, _, side, _] = self.filters.value().dims()?;
        let rows = image_height / side;
        let columns = image_width / side;
        let grid = (self.positions.shape()[1] - 1).isqrt();
        let matches_grid = rows == grid && columns == grid;
        if channels != 3 || rows * columns == 0 || !(matches_grid || self.interpolates_positions) {
            let size = if self.interpolates_positions { format!("at least {side}") } else { (grid * side).to_string() };
            let cause = format!(
                "the images must be in colour, with sides of {size} pixels, not {images:?}; check {IMAGE_SIZE}"
            );
            return Err(Error::invalid("Encoder", cause));
        }

        // Patches do not overlap, so their convolution is one matmul.
        let cropped = images.slice(2, ..rows * side)?.slice(3, ..columns * side)?;
        let patches = cropped.reshape([batch, 3, rows, side, columns, side])?.permute([0, 2, 4, 1, 3, 5])?;
        let patches = patches.reshape([batch, rows * columns, 3 * side * side])?;
        let filters = self.filters.value_for(images)?.flatten(1)?;
        let projected = patches.matmul_transposed(&filters, false, true)?.add(self.bias.value())?;

        let cls_position = self.positions.value().slice(1, ..1)?;
        let mut positions = self.positions.value().slice(1, 1..)?;
        if !matches_grid {
            let vertical = Tensor::new(bicubic(grid, rows), images.device())?;
            let horizontal = Tensor::new(bicubic(grid, columns), images.device())?;
            positions = vertical.matmul(&positions.reshape([grid, grid * width])?)?;
            positions = horizontal.matmul(&positions.reshape([rows, grid, width])?)?;
            positions = positions.reshape([1, rows * columns, width])?;
        }
        let cls = self.cls_token.value().add(cls_position)?.broadcast_to([batch, 1, width])?;
        Tensor::concat(&[cls, projected.cast(DType::F32)?.add(positions)?], 1)
    }
}

/// The matrix that resizes `from` samples to `to`, as PyTorch's bicubic interpolation does.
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
