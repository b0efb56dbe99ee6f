//! A short causal convolution over time, with a filter for each channel.

use crate::models::Start;
use crate::nn::module;
use crate::{Operand, Param, Result, Tensor, TokenTree};

#[derive(Debug)]
pub struct CausalConv {
    /// `[channels, 1, taps]`.
    weight: Param,
    /// The tokens from one tap to the next.
    dilation: usize,
}
module!(CausalConv { weight, .. });

impl CausalConv {
    pub fn new(channels: usize, taps: usize, dilation: usize, start: Start) -> Result<Self> {
        let filters = start.in_f32().matrix([channels, taps], Start::SPREAD)?;
        Ok(Self { weight: Param::new(&filters.reshape([channels, 1, taps])?), dilation })
    }

    /// Filters `signal`, `[batch, time, channels]`, and gives the `recent` inputs for the next call too. In a packed row, whose
    /// `tree` does not fork, each example starts afresh.
    pub fn forward(
        &self,
        signal: &Tensor,
        recent: Option<&Tensor>,
        tree: Option<&TokenTree>,
    ) -> Result<(Tensor, Tensor)> {
        let taps = self.weight.value().squeeze(1)?;
        let count = taps.size(1)?;
        let reach = (count - 1) * self.dilation;
        let [batch, time, channels] = signal.dims()?;
        let recent = recent.cloned().map_or_else(|| Tensor::zeros([batch, reach, channels], signal.device()), Ok)?;
        let signal = Tensor::concat(&[&recent, signal], 1)?;
        let depths = tree.map(|tree| tree.depths().unsqueeze(1)).transpose()?;
        let tapped = |tap: usize| {
            let first = tap * self.dilation;
            let earlier = signal.slice(1, first..first + time)?;
            within_example(depths.as_ref(), (reach - first) as i32, earlier)?.mul(taps.select(1, tap))
        };
        let filtered = (1..count).try_fold(tapped(0)?, |sum, tap| sum.add(tapped(tap)))?;
        // A view would keep the whole signal.
        Ok((filtered, signal.slice(1, time..)?.mul(1)?))
    }
}

/// `x` where a token's example reaches `distance` tokens back, and 0 elsewhere. With no `depths`, the row is one example.
pub fn within_example(depths: Option<&Tensor>, distance: impl Operand, x: Tensor) -> Result<Tensor> {
    match depths {
        Some(depths) => depths.ge(distance)?.where_cond(x, 0),
        None => Ok(x),
    }
}
