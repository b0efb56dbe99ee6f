//! One block of an encoder: bidirectional attention and an MLP, each with a residual connection and a LayerNorm.

use super::config::{Activation, EncoderConfig, NormPlacement};
use super::descriptor::BlockNames;
use super::rows::Rows;
use crate::models::Start;
use crate::nn::{Dropout, Layer, LayerNorm, Linear, Module, Visitor};
use crate::{AttentionOptions, Param, Result, Tensor};

#[derive(Debug)]
pub struct Block {
    names: &'static BlockNames,
    query: Linear,
    key: Linear,
    value: Linear,
    attention_output: Linear,
    mlp_up: Linear,
    mlp_down: Linear,
    attention_residual: Residual,
    mlp_residual: Residual,
    dropout: Dropout,
    attention_dropout: Dropout,
    has_attention_output_dropout: bool,
    heads: usize,
    activation: Activation,
}

impl Module for Block {
    fn visit(&self, visitor: &mut Visitor) {
        let names = self.names;
        visitor.child(names.query, &self.query);
        visitor.child(names.key, &self.key);
        visitor.child(names.value, &self.value);
        visitor.child(names.attention_output, &self.attention_output);
        visitor.child(names.attention_norm, &self.attention_residual.norm);
        visitor.child(names.mlp_up, &self.mlp_up);
        visitor.child(names.mlp_down, &self.mlp_down);
        visitor.child(names.mlp_norm, &self.mlp_residual.norm);
        visitor.child("layer_scale1.lambda1", &self.attention_residual.layer_scale);
        visitor.child("layer_scale2.lambda1", &self.mlp_residual.layer_scale);
        visitor.child("dropout", &self.dropout);
        visitor.child("attention_dropout", &self.attention_dropout);
    }
}

impl Block {
    pub fn new(config: &EncoderConfig, names: &'static BlockNames, start: Start) -> Result<Self> {
        let width = config.hidden_size;
        let block = &config.block;
        Ok(Self {
            names,
            query: start.linear(width, width, block.has_qkv_bias)?,
            key: start.linear(width, width, block.has_qkv_bias)?,
            value: start.linear(width, width, block.has_qkv_bias)?,
            attention_output: start.linear(width, width, true)?,
            mlp_up: start.linear(width, block.intermediate_size, true)?,
            mlp_down: start.linear(block.intermediate_size, width, true)?,
            attention_residual: Residual::new(config, start)?,
            mlp_residual: Residual::new(config, start)?,
            dropout: Dropout::new(block.hidden_dropout)?,
            attention_dropout: Dropout::new(block.attention_dropout)?,
            has_attention_output_dropout: block.has_attention_output_dropout,
            heads: block.num_attention_heads,
            activation: block.activation,
        })
    }

    /// `x` is `[rows, width]`, as [`Rows::pack`] gives it.
    pub fn forward(&self, x: &Tensor, rows: &Rows) -> Result<Tensor> {
        let x = self.attention_residual.around(x, |x| self.attention(x, rows))?;
        self.mlp_residual.around(&x, |x| self.mlp(x))
    }

    fn attention(&self, x: &Tensor, rows: &Rows) -> Result<Tensor> {
        let project = |layer: &Linear| {
            let y = rows.unpack(&layer.forward(x)?)?;
            let [batch, time, width] = y.dims()?;
            y.reshape([batch, time, self.heads, width / self.heads])?.transpose(1, 2)
        };
        let mut options = AttentionOptions::new().dropout(self.attention_dropout.rate());
        if let Some(lengths) = &rows.lengths {
            options = options.key_lengths(lengths);
        }
        let mixed = project(&self.query)?.attention(&project(&self.key)?, &project(&self.value)?, options)?;
        let packed = rows.pack(&mixed.transpose(1, 2)?.flatten(2)?)?;
        let output = self.attention_output.forward(&packed)?;
        if self.has_attention_output_dropout { self.dropout.forward(&output) } else { Ok(output) }
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let hidden = self.activation.apply(&self.mlp_up.forward(x)?)?;
        self.dropout.forward(&self.mlp_down.forward(&hidden)?)
    }
}

/// A residual connection, with its norm and any LayerScale.
#[derive(Debug)]
struct Residual {
    norm: LayerNorm,
    norm_placement: NormPlacement,
    layer_scale: Option<Param>,
}

impl Residual {
    fn new(config: &EncoderConfig, start: Start) -> Result<Self> {
        let norm = config.layer_norm(start)?;
        let layer_scale = if config.block.has_layer_scale {
            Some(Param::new(&Tensor::ones([config.hidden_size], start.device)?))
        } else {
            None
        };
        Ok(Self { norm, norm_placement: config.block.norm_placement, layer_scale })
    }

    fn around(&self, x: &Tensor, sublayer: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        match self.norm_placement {
            NormPlacement::Pre => self.add(x, &sublayer(&self.norm.forward(x)?)?),
            NormPlacement::Post => self.norm.forward(&self.add(x, &sublayer(x)?)?),
        }
    }

    fn add(&self, x: &Tensor, update: &Tensor) -> Result<Tensor> {
        match &self.layer_scale {
            Some(scale) => x.add(update.mul(scale.value_for(x)?)?),
            None => x.add(update),
        }
    }
}
