//! Qwen3.5's linear attention: the gated delta rule.
//!
//! Each head remembers a matrix `S` from keys to values. A token lets it decay, moves what `S` gives for its key toward
//! its value by the share `β`, and reads `S` with its query. Many tokens go in chunks, so memory grows with their number.

use super::config::Settings;
use super::input::{Input, Precision};
use crate::models::Start;
use crate::nn::{KvCache, Layer, Linear, RmsNorm, module};
use crate::{DType, KeepDims, Param, Result, Tensor};

const CHUNK: usize = 64;

#[derive(Debug)]
#[expect(non_snake_case, reason = "the files call it A_log")]
pub struct DeltaNet {
    in_proj_qkv: Linear,
    in_proj_z: Linear,
    in_proj_b: Linear,
    in_proj_a: Linear,
    conv1d: Taps,
    dt_bias: Param,
    A_log: Param,
    norm: RmsNorm,
    out_proj: Linear,
    layer: usize,
    /// The heads of the keys and of the values, and their widths.
    heads: [usize; 2],
    widths: [usize; 2],
}
module!(DeltaNet { in_proj_qkv, in_proj_z, in_proj_b, in_proj_a, conv1d, dt_bias, A_log, norm, out_proj, .. });

/// A filter over time for each channel, `[channels, 1, taps]`.
#[derive(Debug)]
struct Taps {
    weight: Param,
}
module!(Taps { weight });

impl DeltaNet {
    pub fn new(Settings { config, width, epsilon, .. }: &Settings, layer: usize, start: Start) -> Result<Self> {
        let small = |name: &str| match config.size(name)? {
            size @ ..=4096 => Ok(size),
            size => Err(config.error(format_args!("{name} is {size}, and at most 4096 is supported"))),
        };
        let heads = [small("linear_num_key_heads")?, small("linear_num_value_heads")?];
        let (widths, taps) =
            ([small("linear_key_head_dim")?, small("linear_value_head_dim")?], small("linear_conv_kernel_dim")?);
        if !heads[1].is_multiple_of(heads[0]) {
            return Err(config.error(format_args!("{} value heads cannot share {} key heads", heads[1], heads[0])));
        }
        let (values, channels) = (heads[1] * widths[1], 2 * heads[0] * widths[0] + heads[1] * widths[1]);
        let for_each_head = || Tensor::zeros([heads[1]], start.device).map(|zeros| Param::new(&zeros));
        let filters = start.in_f32().matrix([channels, taps], Start::SPREAD)?.reshape([channels, 1, taps])?;
        Ok(Self {
            in_proj_qkv: start.linear(*width, channels, false)?,
            in_proj_z: start.linear(*width, values, false)?,
            in_proj_b: start.linear(*width, heads[1], false)?,
            in_proj_a: start.linear(*width, heads[1], false)?,
            conv1d: Taps { weight: Param::new(&filters) },
            dt_bias: for_each_head()?,
            A_log: for_each_head()?,
            norm: RmsNorm::new(widths[1], start.device)?.epsilon(*epsilon),
            out_proj: start.linear(values, *width, false)?,
            layer,
            heads,
            widths,
        })
    }

    pub fn forward(&self, x: &Input, precision: Precision, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let ([key_heads, heads], [key_width, width]) = (self.heads, self.widths);
        let project = |layer: &Linear| x.through(layer)?.cast(DType::F32);
        let (signal, taps) = (project(&self.in_proj_qkv)?, self.conv1d.weight.value().squeeze(1)?);
        let ([batch, time, channels], reach) = (signal.dims()?, taps.size(1)? - 1);
        let [recent, state] = match cache.as_ref().and_then(|cache| cache.state(self.layer)) {
            Some([recent, state]) => [recent.clone(), state.clone()],
            _ => [
                Tensor::zeros([batch, reach, channels], signal.device())?,
                Tensor::zeros([batch, heads, key_width, width], signal.device())?,
            ],
        };
        let signal = Tensor::concat(&[recent, signal], 1)?;
        let tapped = |tap: usize| signal.slice(1, tap..tap + time)?.mul(taps.select(1, tap));
        let filtered = (1..=reach).try_fold(tapped(0)?, |sum, tap| sum.add(tapped(tap)))?.silu()?;

        let parts = filtered.split(-1, [key_heads * key_width, key_heads * key_width, heads * width])?;
        let by_head = |x: &Tensor, heads: usize| x.reshape([batch, time, heads, x.size(-1)? / heads])?.transpose(1, 2);
        let unit = |x: &Tensor| {
            let x = by_head(x, key_heads)?;
            x.mul(x.square()?.sum(KeepDims(-1))?.add(1e-6)?.rsqrt())?.repeat_interleave(1, heads / key_heads)
        };
        let decay =
            project(&self.in_proj_a)?.add(self.dt_bias.value())?.softplus()?.mul(self.A_log.value().exp()?.neg())?;
        let tokens = Tokens {
            queries: unit(&parts[0])?.mul((key_width as f64).powf(-0.5))?,
            keys: unit(&parts[1])?,
            values: by_head(&parts[2], heads)?,
            share: by_head(&project(&self.in_proj_b)?.sigmoid()?, heads)?,
            decay: by_head(&decay, heads)?,
        };
        let (read, state) = if time == 1 { tokens.one_step(&state)? } else { tokens.in_chunks(state)? };
        if let Some(cache) = cache {
            // A view would keep the whole signal.
            cache.set_state(self.layer, vec![signal.slice(1, time..)?.mul(1)?, state]);
        }
        let gate = project(&self.in_proj_z)?.reshape([batch, time, heads, width])?.silu()?;
        precision.input(&self.norm.forward(&read.transpose(1, 2)?)?.mul(gate)?.flatten(2)?)?.through(&self.out_proj)
    }
}

/// Each is `[batch, heads, time, …]`. The last two have one number for each token, and `decay` is a logarithm.
struct Tokens {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    share: Tensor,
    decay: Tensor,
}

impl Tokens {
    /// What is read, and the next state.
    fn one_step(&self, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let state = state.mul(self.decay.exp())?;
        let change = self.values.sub(self.keys.matmul(&state))?.mul(&self.share)?;
        let state = state.add(self.keys.transpose(-1, -2)?.mul(change))?;
        Ok((self.queries.matmul(&state)?, state))
    }

    /// Within a chunk, each token's change depends on those before it through one triangular system. All the chunks'
    /// systems are solved at once, and only the state passes from one chunk to the next.
    fn in_chunks(&self, mut state: Tensor) -> Result<(Tensor, Tensor)> {
        let [batch, heads, time, _] = self.values.dims()?;
        let len = CHUNK.min(time.next_power_of_two());
        let chunks = time.div_ceil(len);
        // Padding neither decays the state nor changes it.
        let chunked = |x: &Tensor| {
            x.pad(&[[0, 0], [0, 0], [0, chunks * len - time], [0, 0]], 0.0)?.reshape([
                batch,
                heads,
                chunks,
                len,
                x.size(-1)?,
            ])
        };
        let (queries, keys, share) = (chunked(&self.queries)?, chunked(&self.keys)?, chunked(&self.share)?);
        let so_far = chunked(&self.decay)?.cumsum(3)?;
        let column = Tensor::arange(0, len, 1, keys.device())?;
        let row = column.unsqueeze(1)?;
        let between = row.ge(&column)?.where_cond(so_far.sub(so_far.transpose(-1, -2))?, f64::NEG_INFINITY)?.exp()?;
        let overlap = |x: &Tensor| x.matmul_transposed(&keys, false, true)?.mul(&between);

        let solver = unit_lower_inverse(&overlap(&keys)?.mul(&share)?, [&row, &column])?;
        let own_changes = solver.matmul(&chunked(&self.values)?.mul(&share)?)?;
        let recalled_by = solver.matmul(&keys.mul(share.mul(so_far.exp()))?)?;
        let (within, total) = (overlap(&queries)?, so_far.slice(3, len - 1..)?);
        let (queries, keys, kept) = (queries.mul(so_far.exp())?, keys.mul(total.sub(&so_far)?.exp())?, total.exp()?);
        let mut read = Vec::new();
        for chunk in 0..chunks {
            let own = |x: &Tensor| x.select(2, chunk);
            let changes = own(&own_changes)?.sub(own(&recalled_by)?.matmul(&state))?;
            read.push(own(&queries)?.matmul(&state)?.add(own(&within)?.matmul(&changes))?);
            state = state.mul(own(&kept))?.add(own(&keys)?.matmul_transposed(&changes, true, false))?;
        }
        Ok((Tensor::concat(&read, 2)?.slice(2, ..time)?, state))
    }
}

/// The inverse of the identity plus what `lower` has below its diagonal. Blocks on the diagonal are inverted, and joined
/// in pairs. A series of powers would take as few products, but it cancels badly when keys are alike.
fn unit_lower_inverse(lower: &Tensor, [row, column]: [&Tensor; 2]) -> Result<Tensor> {
    let corners = |size: i32| {
        let (row, column) = (row.floor_div(size)?, column.floor_div(size)?);
        row.eq(column.add(1))?.logical_and(column.remainder(2)?.eq(0))?.where_cond(lower, 0)
    };
    let mut inverse = row.eq(column)?.cast(DType::F32)?.sub(corners(1))?;
    for level in 1..column.len().ilog2() {
        inverse = inverse.sub(inverse.matmul(&corners(1 << level)?)?.matmul(&inverse))?;
    }
    Ok(inverse)
}
