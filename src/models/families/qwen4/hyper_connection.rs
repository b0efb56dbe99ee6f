//! Hyper-connections: several residual streams, which a sublayer reads and adds to through gates.
//!
//! Between blocks the streams lie side by side, `[batch, time, streams · width]`.

use super::super::parts::{CommonConfig, Precision};
use super::config::HyperConnectionConfig;
use crate::models::Start;
use crate::nn::{Linear, module};
use crate::{DType, KeepDims, Param, Result, Tensor};

/// A zero-centred RMSNorm of each stream by itself.
#[derive(Debug)]
pub struct StreamNorm {
    weight: Param,
    streams: usize,
    epsilon: f64,
}
module!(StreamNorm { weight, .. });

impl StreamNorm {
    pub fn new(streams: usize, common: &CommonConfig, start: Start) -> Result<Self> {
        let weight = Param::new(&Tensor::zeros([streams * common.hidden_size], start.device)?);
        Ok(Self { weight, streams, epsilon: common.norm.epsilon })
    }

    /// It gives `[batch, time, streams, width]`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = by_stream(&x.cast(DType::F32)?, self.streams)?;
        let scale = self.weight.value().add(1)?.reshape(&x.shape()[2..])?;
        x.mul(x.square()?.mean(KeepDims(-1))?.add(self.epsilon)?.rsqrt())?.mul(scale)
    }
}

fn by_stream(x: &Tensor, streams: usize) -> Result<Tensor> {
    let [batch, time, width] = x.dims()?;
    x.reshape([batch, time, streams, width / streams])
}

#[derive(Debug)]
pub struct HyperConnection {
    hc_norm: StreamNorm,
    input_mix_weight_down: Linear,
    input_mix_weight_up: Linear,
    /// The one at the model's end only reads.
    block_inject_weight: Option<Linear>,
    streams: usize,
}
module!(HyperConnection { hc_norm, input_mix_weight_down, input_mix_weight_up, block_inject_weight, .. });

impl HyperConnection {
    pub fn new(config: HyperConnectionConfig, writes: bool, common: &CommonConfig, start: Start) -> Result<Self> {
        let HyperConnectionConfig { streams, rank } = config;
        let width = streams * common.hidden_size;
        let linear = |inputs, outputs| start.linear(inputs, outputs, false).map(Linear::adapted_only_if_named);
        Ok(Self {
            hc_norm: StreamNorm::new(streams, common, start)?,
            input_mix_weight_down: linear(width, rank)?,
            input_mix_weight_up: linear(rank, width)?,
            block_inject_weight: writes.then(|| linear(width, streams)).transpose()?,
            streams,
        })
    }

    /// The streams after `sublayer` has read them and added to them. If this one only reads, it is what `sublayer` gives.
    pub fn around(
        &self,
        x: &Tensor,
        precision: Precision,
        sublayer: impl FnOnce(&Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let normalised = self.hc_norm.forward(x)?;
        let input = precision.input(&normalised.flatten(2)?)?;
        let low_rank = input.through(&self.input_mix_weight_down)?.div(self.streams as f64)?.silu()?;
        let read_gate = precision.input(&low_rank)?.through(&self.input_mix_weight_up)?.sigmoid()?;
        let change = sublayer(&normalised.mul(by_stream(&read_gate, self.streams))?.mean(2)?)?;
        let Some(inject) = &self.block_inject_weight else { return Ok(change) };
        let write_gate = input.through(inject)?.div(self.streams as f64)?.sigmoid()?.mul(2)?;
        by_stream(x, self.streams)?.add(change.unsqueeze(2)?.mul(write_gate.unsqueeze(3)))?.flatten(2)
    }
}
