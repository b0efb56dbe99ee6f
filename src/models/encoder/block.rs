//! One block of an encoder.

use super::families::Family;
use super::rows::Rows;
use crate::io::Config;
use crate::models::Start;
use crate::nn::{Dropout, Layer, LayerNorm, Linear, Module, Visitor};
use crate::{AttentionOptions, Param, Result, Tensor};

#[derive(Debug)]
pub struct Block {
    family: &'static Family,
    /// The queries, keys and values, attention's output, and the MLP's two.
    layers: [Linear; 6],
    norms: [LayerNorm; 2],
    /// What each of the two parts' results is multiplied by.
    scales: Option<[Param; 2]>,
    dropout: Dropout,
    attention_dropout: Dropout,
    heads: usize,
    has_exact_gelu: bool,
}

impl Module for Block {
    fn visit(&self, visitor: &mut Visitor) {
        let [query, key, value, output, widen, narrow] = &self.layers;
        let [first, second] = &self.norms;
        let parts: [&dyn Module; 8] = [query, key, value, output, first, widen, narrow, second];
        self.family.parts.iter().zip(parts).for_each(|(name, part)| visitor.child(name, part));
        for (number, scale) in (1..).zip(self.scales.iter().flatten()) {
            visitor.child(format_args!("layer_scale{number}.lambda1"), scale);
        }
        visitor.child("dropout", &self.dropout);
        visitor.child("attention_dropout", &self.attention_dropout);
    }
}

pub fn norm(config: &Config, start: Start) -> Result<LayerNorm> {
    Ok(LayerNorm::new(config.size("hidden_size")?, start.device)?.epsilon(config.need("layer_norm_eps")?))
}

impl Block {
    pub fn new(family: &'static Family, config: &Config, start: Start) -> Result<Self> {
        let width = config.size("hidden_size")?;
        let heads = config.size("num_attention_heads")?;
        if !width.is_multiple_of(heads) {
            return Err(config.error(format_args!("width {width} does not divide into {heads} heads")));
        }
        let inner = match config.get::<f64>("mlp_ratio")? {
            Some(ratio) if family.is_dino => (width as f64 * ratio) as usize,
            _ => config.size("intermediate_size")?,
        };
        let by_head = || start.linear(width, width, config.flag("qkv_bias")?);
        let scale = || Tensor::ones([width], start.device);
        Ok(Self {
            layers: [
                by_head()?,
                by_head()?,
                by_head()?,
                start.linear(width, width, true)?,
                start.linear(width, inner, true)?,
                start.linear(inner, width, true)?,
            ],
            norms: [norm(config, start)?, norm(config, start)?],
            scales: if family.is_dino { Some([Param::new(&scale()?), Param::new(&scale()?)]) } else { None },
            dropout: Dropout::new(config.need("hidden_dropout_prob")?)?,
            attention_dropout: Dropout::new(config.need("attention_probs_dropout_prob")?)?,
            has_exact_gelu: config.get::<String>("hidden_act")?.is_none_or(|name| name == "gelu"),
            family,
            heads,
        })
    }

    pub fn forward(&self, x: &Tensor, rows: &Rows) -> Result<Tensor> {
        let [query, key, value, output, widen, narrow] = &self.layers;
        let x = self.with_residual(0, x, |x| {
            let by_head = |layer: &Linear| {
                let y = rows.unpack(&layer.forward(x)?)?;
                let [batch, time, width] = y.dims()?;
                y.reshape([batch, time, self.heads, width / self.heads])?.transpose(1, 2)
            };
            let options = AttentionOptions::new().dropout(self.attention_dropout.rate());
            let options = rows.lengths.iter().fold(options, AttentionOptions::key_lengths);
            let mixed = by_head(query)?.attention(&by_head(key)?, &by_head(value)?, options)?;
            output.forward(&rows.pack(&mixed.transpose(1, 2)?.flatten(2)?)?)
        })?;
        self.with_residual(1, &x, |x| {
            narrow.forward(&widen.forward(x).and_then(|x| if self.has_exact_gelu { x.gelu() } else { x.gelu_tanh() })?)
        })
    }

    fn with_residual(&self, place: usize, x: &Tensor, part: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let change = if self.family.sees { part(&self.norms[place].forward(x)?)? } else { part(x)? };
        let change = if place == 1 || self.family.drops_attention { self.dropout.forward(&change)? } else { change };
        let sum =
            x.add(self.scales.as_ref().map_or(Ok(change.clone()), |scales| change.mul(scales[place].value_for(x)?)))?;
        if self.family.sees { Ok(sum) } else { self.norms[place].forward(&sum) }
    }
}
