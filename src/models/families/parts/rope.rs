//! RoPE on a device: the tables of a model's layers, and the angles of one pass.

use super::rope_config::RopeConfig;
use crate::models::Blocks;
use crate::nn::{Rotary, Rotation};
use crate::{Device, Result, Tensor, TokenTree};

/// The RoPE tables of all layers. Layers with the same config share one table, and so its angles.
#[derive(Debug)]
pub struct Ropes {
    distinct: Vec<Rope>,
    /// The index of each layer's table.
    of_layers: Vec<Option<usize>>,
}

impl Ropes {
    pub fn new<'a>(layers: impl Iterator<Item = Option<&'a RopeConfig>>, device: &Device) -> Result<Self> {
        let mut configs: Vec<&RopeConfig> = Vec::new();
        let mut place_of = |config: &'a RopeConfig| {
            configs.iter().position(|known| *known == config).unwrap_or_else(|| {
                configs.push(config);
                configs.len() - 1
            })
        };
        let of_layers = layers.map(|config| config.map(&mut place_of)).collect();
        let distinct = configs.into_iter().map(|config| Rope::new(config, device)).collect::<Result<_>>()?;
        Ok(Self { distinct, of_layers })
    }

    /// Each layer's angles, for a pass over `time` tokens.
    pub fn at(&self, blocks: &Blocks, time: usize) -> Result<Vec<Option<Angles>>> {
        let angles = self.distinct.iter().map(|rope| rope.at(blocks, time)).collect::<Result<Vec<_>>>()?;
        Ok(self.of_layers.iter().map(|place| place.map(|place| angles[place].clone())).collect())
    }

    /// The length past which LongRoPE changes to its long factors.
    pub fn longrope_threshold(&self) -> Option<usize> {
        self.distinct.iter().find(|rope| rope.long.is_some()).map(|rope| rope.original_context)
    }
}

#[derive(Debug)]
pub struct Rope {
    short: Rotary,
    /// For a text that is longer than `original_context`.
    long: Option<Rotary>,
    original_context: usize,
    rotary_dim: usize,
    attention_factor: f64,
    query_growth: f64,
    device: Device,
}

impl Rope {
    pub fn new(config: &RopeConfig, device: &Device) -> Result<Self> {
        let rotary_dim = config.rotary_dim();
        let rotary = |factors: &Vec<f64>| {
            let plain = Rotary::frequencies(rotary_dim, config.theta);
            Rotary::new(&Vec::from_iter(plain.iter().zip(factors).map(|(x, factor)| x / factor)), device)
        };
        Ok(Self {
            long: config.long_factors.as_ref().map(rotary).transpose()?,
            short: rotary(&config.factors)?,
            original_context: config.original_context,
            rotary_dim,
            attention_factor: config.attention_factor,
            query_growth: config.query_growth,
            device: device.clone(),
        })
    }

    fn at(&self, blocks: &Blocks, time: usize) -> Result<Angles> {
        let length = blocks.tree().map_or(blocks.start() + time, TokenTree::longest);
        let mut angles = match blocks.positions()? {
            Some(positions) => {
                Angles { is_by_row: blocks.tree().is_none(), ..self.at_positions(&positions.flatten(0)?, length)? }
            }
            None => self.angles(self.rotary_for(length).at(blocks.start(), time)?),
        };
        if self.query_growth != 0.0 && length > self.original_context {
            angles.query_scale = Some(self.query_scale(blocks, time)?);
        }
        Ok(angles)
    }

    /// For tokens at these `positions`, `[time]`, in texts of up to `length`.
    pub fn at_positions(&self, positions: &Tensor, length: usize) -> Result<Angles> {
        Ok(self.angles(self.rotary_for(length).at_positions(positions)?))
    }

    fn rotary_for(&self, length: usize) -> &Rotary {
        self.long.as_ref().filter(|_| length > self.original_context).unwrap_or(&self.short)
    }

    fn angles(&self, rotation: Rotation) -> Angles {
        let &Self { rotary_dim, attention_factor, .. } = self;
        Angles { rotation, is_by_row: false, rotary_dim, attention_factor, query_scale: None }
    }

    fn query_scale(&self, blocks: &Blocks, time: usize) -> Result<Tensor> {
        let positions = match blocks.positions()? {
            Some(positions) => positions,
            None => Tensor::new(Vec::from_iter(blocks.start()..blocks.start() + time), &self.device)?,
        };
        let contexts = positions.floor_div(self.original_context as i32)?.add(1.0)?;
        contexts.log()?.mul(self.query_growth)?.add(1)?.reshape([-1, 1, time as isize, 1])
    }
}

/// The rotation of the tokens of one pass.
#[derive(Clone)]
pub struct Angles {
    rotation: Rotation,
    /// Whether it has a position for each row of the batch, which then has one token.
    is_by_row: bool,
    /// The features that are rotated, which come first in a head.
    rotary_dim: usize,
    attention_factor: f64,
    /// What the queries are multiplied by, `[batch or 1, 1, time, 1]`.
    pub query_scale: Option<Tensor>,
}

impl Angles {
    /// Rotates `[batch, heads, time, width]`.
    pub fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let positions_as_time = |x: Tensor| if self.is_by_row { x.transpose(0, 2) } else { Ok(x) };
        let features = positions_as_time(x.slice(-1, ..self.rotary_dim)?)?;
        let mut rotated = positions_as_time(self.rotation.apply(&features)?)?;
        if self.attention_factor != 1.0 {
            rotated = rotated.mul(self.attention_factor)?;
        }
        if x.size(-1)? == self.rotary_dim {
            return Ok(rotated);
        }
        Tensor::concat(&[rotated, x.slice(-1, self.rotary_dim..)?], -1)
    }
}
