//! Gated DeltaNet, the linear attention of Qwen3.5.
//!
//! Each head remembers a matrix `S` from keys to values. A token lets it decay, moves what `S` gives for its key toward
//! its value by the share `β`, and reads `S` with its query. Many tokens go in chunks, so memory grows with their number.

use super::causal_conv::{CausalConv, within_example};
use super::precision::{Input, Precision};
use crate::models::Start;
use crate::nn::{KvCache, Layer, Linear, RmsNorm, module};
use crate::{DType, KeepDims, Param, Result, Tensor, TokenTree, custom_gradient};

const CHUNK: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct DeltaNetConfig {
    pub key_heads: usize,
    /// A multiple of `key_heads`.
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The taps of the causal convolution.
    pub conv_kernel: usize,
    pub output_gate: OutputGate,
}

/// The activation of the gate on what is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputGate {
    Silu,
    Sigmoid,
}

impl DeltaNetConfig {
    /// The width of all the value heads together.
    pub fn values_width(&self) -> usize {
        self.value_heads * self.value_dim
    }
}

#[derive(Debug)]
#[expect(non_snake_case, reason = "the files call it A_log")]
pub struct DeltaNet {
    in_proj_qkv: Linear,
    in_proj_z: Linear,
    in_proj_b: Linear,
    in_proj_a: Linear,
    conv1d: CausalConv,
    dt_bias: Param,
    A_log: Param,
    norm: RmsNorm,
    out_proj: Linear,
    layer: usize,
    config: DeltaNetConfig,
}
module!(DeltaNet { in_proj_qkv, in_proj_z, in_proj_b, in_proj_a, conv1d, dt_bias, A_log, norm, out_proj, .. });

impl DeltaNet {
    pub fn new(config: &DeltaNetConfig, layer: usize, hidden_size: usize, epsilon: f64, start: Start) -> Result<Self> {
        let &DeltaNetConfig { key_heads, value_heads, key_dim, value_dim, conv_kernel, .. } = config;
        let channels = 2 * key_heads * key_dim + config.values_width();
        let for_each_head = || Tensor::zeros([value_heads], start.device).map(|zeros| Param::new(&zeros));
        let conv1d = CausalConv::new(channels, conv_kernel, 1, start)?;
        Ok(Self {
            in_proj_qkv: start.linear(hidden_size, channels, false)?,
            in_proj_z: start.linear(hidden_size, config.values_width(), false)?,
            in_proj_b: start.linear(hidden_size, value_heads, false)?,
            in_proj_a: start.linear(hidden_size, value_heads, false)?,
            conv1d,
            dt_bias: for_each_head()?,
            A_log: for_each_head()?,
            norm: RmsNorm::new(value_dim, start.device)?.epsilon(epsilon),
            out_proj: start.linear(config.values_width(), hidden_size, false)?,
            layer,
            config: *config,
        })
    }

    /// In a packed row, whose `tree` does not fork, each example starts afresh.
    pub fn forward(
        &self,
        x: &Input,
        precision: Precision,
        tree: Option<&TokenTree>,
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor> {
        let DeltaNetConfig { key_heads, value_heads: heads, key_dim, value_dim, output_gate, .. } = self.config;
        let project = |layer: &Linear| x.through(layer)?.cast(DType::F32);
        let signal = project(&self.in_proj_qkv)?;
        let [batch, time, _] = signal.dims()?;
        let (recent, state) = match cache.as_ref().and_then(|cache| cache.state(self.layer)) {
            Some([recent, state]) => (Some(recent), state.clone()),
            _ => (None, Tensor::zeros([batch, heads, key_dim, value_dim], signal.device())?),
        };
        let (filtered, recent) = self.conv1d.forward(&signal, recent, tree)?;
        let depths = tree.map(|tree| tree.depths().unsqueeze(1)).transpose()?;

        let parts = filtered.silu()?.split(-1, [key_heads * key_dim, key_heads * key_dim, heads * value_dim])?;
        let by_head = |x: &Tensor, heads: usize| x.reshape([batch, time, heads, x.size(-1)? / heads])?.transpose(1, 2);
        let unit = |x: &Tensor| {
            let x = by_head(x, key_heads)?;
            x.mul(x.square()?.sum(KeepDims(-1))?.add(1e-6)?.rsqrt())?.repeat_interleave(1, heads / key_heads)
        };
        let decay =
            project(&self.in_proj_a)?.add(self.dt_bias.value())?.softplus()?.mul(self.A_log.value().exp()?.neg())?;
        let tokens = Tokens {
            queries: unit(&parts[0])?.mul((key_dim as f64).powf(-0.5))?,
            keys: unit(&parts[1])?,
            values: by_head(&parts[2], heads)?,
            beta: by_head(&project(&self.in_proj_b)?.sigmoid()?, heads)?,
            decay: by_head(&decay, heads)?,
        };
        let (read, state) =
            if time == 1 { tokens.one_step(&state)? } else { tokens.in_chunks(&state, depths.as_ref())? };
        if let Some(cache) = cache {
            cache.set_state(self.layer, vec![recent, state]);
        }
        let gate = project(&self.in_proj_z)?.reshape([batch, time, heads, value_dim])?;
        let gate = match output_gate {
            OutputGate::Silu => gate.silu()?,
            OutputGate::Sigmoid => gate.sigmoid()?,
        };
        precision.input(&self.norm.forward(&read.transpose(1, 2)?)?.mul(gate)?.flatten(2)?)?.through(&self.out_proj)
    }
}

/// Each is `[batch, heads, time, …]`. The last two have one number for each token, and `decay` is a logarithm.
struct Tokens {
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    beta: Tensor,
    decay: Tensor,
}

impl Tokens {
    /// What is read, and the next state.
    fn one_step(&self, state: &Tensor) -> Result<(Tensor, Tensor)> {
        let state = state.mul(self.decay.exp())?;
        let change = self.values.sub(self.keys.matmul(&state))?.mul(&self.beta)?;
        let state = state.add(self.keys.transpose(-1, -2)?.mul(change))?;
        Ok((self.queries.matmul(&state)?, state))
    }

    /// Within a chunk, each token's change depends on those before it through one triangular system. All the chunks'
    /// systems are solved at once, and only the state passes from one chunk to the next.
    fn in_chunks(&self, state: &Tensor, depths: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let [batch, heads, time, value_dim] = self.values.dims()?;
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
        let queries = chunked(&self.queries)?;
        let keys = chunked(&self.keys)?;
        let beta = chunked(&self.beta)?;
        let so_far = chunked(&self.decay)?.cumsum(3)?;
        let column = Tensor::arange(0, len, 1, keys.device())?;
        let row = column.unsqueeze(1)?;
        let between = row.ge(&column)?.where_cond(so_far.sub(so_far.transpose(-1, -2))?, f64::NEG_INFINITY)?.exp()?;
        let depths =
            depths.map(|depths| depths.pad(&[[0, chunks * len - time], [0, 0]], 0.0)?.reshape([chunks, len, 1]));
        let depths = depths.transpose()?;
        let between = within_example(depths.as_ref(), row.sub(&column)?, between)?;
        // How much of the state at a chunk's start each token finds.
        let left = within_example(depths.as_ref(), row.add(1)?, so_far.exp()?)?;
        let overlap = |x: &Tensor| x.matmul_transposed(&keys, false, true)?.mul(&between);

        let solver = unit_lower_inverse(&overlap(&keys)?.mul(&beta)?, [&row, &column])?;
        let own_changes = solver.matmul(&chunked(&self.values)?.mul(&beta)?)?;
        let recalled_by = solver.matmul(&keys.mul(beta.mul(&left))?)?;
        let within = overlap(&queries)?;
        let total = so_far.slice(3, len - 1..)?;
        let queries = queries.mul(&left)?;
        let last_depth = depths.map(|depths| depths.slice(1, len - 1..)).transpose()?;
        let to_the_end = (len as i32 - 1 - &row)?;
        let keys = keys.mul(within_example(last_depth.as_ref(), to_the_end, total.sub(&so_far)?.exp()?))?;
        let kept = left.slice(3, len - 1..)?;

        // A chunk's changes are `own_changes - recalled_by · state`, so the next state is linear in that one.
        let features = Tensor::arange(0, keys.size(-1)?, 1, keys.device())?;
        let decayed = features.unsqueeze(1)?.eq(&features)?.where_cond(kept, 0)?;
        let transitions = decayed.sub(recalled_by.matmul_transposed(&keys, true, false))?.transpose(-1, -2)?;
        let states = state.linear_recurrence(&transitions, &keys.matmul_transposed(&own_changes, true, false)?)?;
        let from_states = queries.sub(within.matmul(&recalled_by))?.matmul(&states.slice(2, ..chunks)?)?;
        let read = from_states.add(within.matmul(&own_changes))?.reshape([batch, heads, chunks * len, value_dim])?;
        Ok((read.slice(2, ..time)?, states.select(2, chunks)?.mul(1)?))
    }
}

/// The inverse of the identity plus what `lower` has below its diagonal.
fn unit_lower_inverse(lower: &Tensor, [row, column]: [&Tensor; 2]) -> Result<Tensor> {
    let is_below = row.gt(column)?;
    let gradient = move |_: &[Tensor], inverse: &Tensor, dy: &Tensor| {
        let whole = inverse.matmul_transposed(dy, true, false)?.matmul_transposed(inverse, false, true)?;
        Ok(vec![is_below.where_cond(whole.neg(), 0)?])
    };
    custom_gradient(&[lower], |inputs| inverse_by_blocks(&inputs[0], [row, column]), gradient)
}

/// Blocks on the diagonal are inverted, and joined in pairs. A series of powers would take as few products, but it cancels
/// badly when keys are alike.
fn inverse_by_blocks(lower: &Tensor, [row, column]: [&Tensor; 2]) -> Result<Tensor> {
    let corners = |size: i32| {
        let row = row.floor_div(size)?;
        let column = column.floor_div(size)?;
        row.eq(column.add(1))?.logical_and(column.remainder(2)?.eq(0))?.where_cond(lower, 0)
    };
    let mut inverse = row.eq(column)?.cast(DType::F32)?.sub(corners(1))?;
    for level in 1..column.len().ilog2() {
        inverse = inverse.sub(inverse.matmul(&corners(1 << level)?)?.matmul(&inverse))?;
    }
    Ok(inverse)
}
