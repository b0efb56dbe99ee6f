//! Causal grouped-query attention with RoPE.

use super::heads::Heads;
use super::norm::NormConfig;
use super::precision::{Input, Precision, size_of};
use super::rope::Angles;
use super::rope_config::RopeConfig;
use crate::models::Start;
use crate::nn::{Dropout, KvCache, Layer, Linear, Module, RmsNorm, Visitor};
use crate::{AttentionOptions, DType, Error, KeepDims, Param, Result, Tensor, TokenTree};

#[derive(Clone, Debug)]
pub struct AttentionConfig {
    pub heads: Heads,
    /// How many keys a query sees, if not all before it.
    pub window: Option<usize>,
    /// `None` for a NoPE layer.
    pub rope: Option<RopeConfig>,
    /// What the scores are multiplied by.
    pub scale: f64,
    pub dropout: f64,
    pub kv_source: KvSource,
    pub has_qkv_bias: bool,
    pub has_output_bias: bool,
    /// Whether each head's queries and keys pass through an RMSNorm.
    pub has_qk_norm: bool,
    /// Whether its values pass through one with no weight.
    pub has_value_norm: bool,
    /// Whether `q_proj` also gives a gate for each head's output.
    pub has_output_gate: bool,
    /// Whether each head has a learnt attention sink.
    pub has_sinks: bool,
    pub softcap: Option<f64>,
}

impl AttentionConfig {
    /// With biases on all four projections, or on none: what `attention_bias` means.
    pub fn with_bias(self, has_bias: bool) -> Self {
        Self { has_qkv_bias: has_bias, has_output_bias: has_bias, ..self }
    }
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvSource {
    /// `k_proj` and `v_proj`.
    Projections,
    /// `qkv_proj`, with the queries.
    FusedWithQueries,
    /// `k_proj` gives both.
    KeysAsValues,
    /// They are those of an earlier layer.
    SharedLayer(usize),
}

#[derive(Debug)]
enum KvProjections {
    Separate { k_proj: Linear, v_proj: Linear },
    KeysAsValues { k_proj: Linear },
    FusedWithQueries,
    Shared,
}

#[derive(Debug)]
pub struct Attention {
    /// `qkv_proj`, if the keys and values are fused with the queries.
    q_proj: Linear,
    kv_projections: KvProjections,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    sinks: Option<Param>,
    dropout: Dropout,
    /// The layer under which the KV cache has its keys and values.
    cache_layer: usize,
    epsilon: f64,
    config: AttentionConfig,
}

/// What one forward pass gives a block beside its input.
#[derive(Clone)]
pub struct Pass {
    pub precision: Precision,
    /// `None` for a layer with no RoPE.
    pub angles: Option<Angles>,
    pub tree: Option<TokenTree>,
    /// Its [`keys_and_values`](Attention::keys_and_values), if layers share them and there is no KV cache.
    pub shared_kv: Option<Tensor>,
    /// The keys that each query may see, if an indexer has picked them.
    pub visible: Option<Tensor>,
}

impl Attention {
    pub fn new(
        config: &AttentionConfig,
        layer: usize,
        hidden_size: usize,
        norm: NormConfig,
        start: Start,
    ) -> Result<Self> {
        let heads = config.heads;
        let projection = |count: usize| start.linear(hidden_size, count * heads.dim, config.has_qkv_bias);
        let q_proj = projection(match config.kv_source {
            KvSource::FusedWithQueries => heads.queries + 2 * heads.kv,
            _ if config.has_output_gate => 2 * heads.queries,
            _ => heads.queries,
        })?;
        let kv_projections = match config.kv_source {
            KvSource::Projections => {
                KvProjections::Separate { k_proj: projection(heads.kv)?, v_proj: projection(heads.kv)? }
            }
            KvSource::KeysAsValues => KvProjections::KeysAsValues { k_proj: projection(heads.kv)? },
            KvSource::FusedWithQueries => KvProjections::FusedWithQueries,
            KvSource::SharedLayer(_) => KvProjections::Shared,
        };
        let cache_layer = if let KvSource::SharedLayer(earlier) = config.kv_source { earlier } else { layer };
        let head_norm = || config.has_qk_norm.then(|| norm.build(heads.dim, start)).transpose();
        Ok(Self {
            q_proj,
            kv_projections,
            o_proj: start.linear(heads.queries * heads.dim, hidden_size, config.has_output_bias)?,
            q_norm: head_norm()?,
            k_norm: if cache_layer == layer { head_norm()? } else { None },
            sinks: config
                .has_sinks
                .then(|| Tensor::zeros([heads.queries], start.device).map(|zeros| Param::new(&zeros)))
                .transpose()?,
            dropout: Dropout::new(config.dropout)?,
            cache_layer,
            epsilon: norm.epsilon,
            config: config.clone(),
        })
    }

    pub fn forward(&self, x: &Input, pass: &Pass, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let heads = self.config.heads;
        let has_cache = cache.is_some();
        let is_fused = matches!(self.kv_projections, KvProjections::FusedWithQueries);
        let projected = by_head(x, &self.q_proj, heads.queries + if is_fused { 2 * heads.kv } else { 0 })?;
        let queries = projected.slice(1, ..heads.queries)?.slice(-1, ..heads.dim)?;
        let mut queries = self.norm_and_rope(queries, &self.q_norm, pass, has_cache)?;
        if let Some(scale) = pass.angles.as_ref().and_then(|angles| angles.query_scale.as_ref()) {
            queries = queries.mul(scale)?.cast(queries.dtype())?;
        }
        let keys_and_values = match &pass.shared_kv {
            Some(shared) => Some(shared.chunk(1)?),
            None if is_fused => {
                let [keys, values] = projected.slice(1, heads.queries..)?.chunk(1)?;
                Some([self.norm_and_rope(keys, &self.k_norm, pass, has_cache)?, values])
            }
            None => self.keys_and_values(x, pass, has_cache)?,
        };
        let mut options = AttentionOptions::new().causal(true).scale(self.config.scale).dropout(self.dropout.rate());
        if let Some(window) = self.config.window {
            options = options.window(window);
        }
        if let Some(tree) = &pass.tree {
            options = options.tree(tree);
        }
        if let Some(visible) = &pass.visible {
            options = options.visible(visible);
        }
        if let Some(sinks) = &self.sinks {
            options = options.sinks(&sinks.value());
        }
        if let Some(cap) = self.config.softcap {
            options = options.softcap(cap);
        }
        let mut attended = match (cache, keys_and_values) {
            (Some(cache), Some([keys, values])) => cache.attend(self.cache_layer, &queries, &keys, &values, options)?,
            (Some(cache), None) => cache.attend_again(self.cache_layer, &queries, options)?,
            (None, Some([keys, values])) if pass.precision == Precision::Guarded => {
                // The queries and keys are small, and the values may be of any size.
                let scale = size_of(&values.detach().square()?.max(..)?)?.div(16)?;
                let [queries, keys, values] = [queries, keys, values.div(&scale)?].map(|x| x.cast(DType::F16));
                queries?.attention(&keys?, &values?, options)?.cast(DType::F32)?.mul(scale)?
            }
            (None, Some([keys, values])) => queries.attention(&keys, &values, options)?,
            (None, None) => return Err(Error::invalid("attention", "a shared KV layer was given no keys")),
        };
        if self.config.has_output_gate {
            attended = attended.mul(projected.slice(-1, heads.dim..)?.sigmoid())?;
        }
        pass.precision.input(&attended.transpose(1, 2)?.flatten(2)?)?.through(&self.o_proj)
    }

    /// `None` unless it has a projection for its keys alone.
    pub fn keys_and_values(&self, x: &Input, pass: &Pass, has_cache: bool) -> Result<Option<[Tensor; 2]>> {
        let (k_proj, v_proj) = match &self.kv_projections {
            KvProjections::Separate { k_proj, v_proj } => (k_proj, Some(v_proj)),
            KvProjections::KeysAsValues { k_proj } => (k_proj, None),
            KvProjections::FusedWithQueries | KvProjections::Shared => return Ok(None),
        };
        let projected = by_head(x, k_proj, self.config.heads.kv)?;
        let keys = self.norm_and_rope(projected.clone(), &self.k_norm, pass, has_cache)?;
        let mut values = match v_proj {
            Some(v_proj) => by_head(x, v_proj, self.config.heads.kv)?,
            None => projected,
        };
        if self.config.has_value_norm {
            values = values.mul(self.inverse_rms(&values))?;
        }
        Ok(Some([keys, values]))
    }

    fn inverse_rms(&self, x: &Tensor) -> Result<Tensor> {
        x.square()?.mean(KeepDims(-1))?.add(self.epsilon)?.rsqrt()
    }

    fn norm_and_rope(&self, x: Tensor, norm: &Option<RmsNorm>, pass: &Pass, has_cache: bool) -> Result<Tensor> {
        let rope = |x: Tensor| match &pass.angles {
            Some(angles) => angles.apply(&x),
            None => Ok(x),
        };
        match norm {
            None => rope(x),
            Some(norm) if !has_cache => rope(norm.forward(&x)?),
            // A row's scale can wait until after its rotation, and then one dispatch does both.
            Some(norm) => {
                let wide = x.cast(DType::F32)?;
                let scale = self.inverse_rms(&wide)?;
                rope(wide.mul(norm.scale())?)?.mul(scale)?.cast(x.dtype())
            }
        }
    }
}

/// A projection's result, as `[batch, heads, time, width]`.
fn by_head(x: &Input, projection: &Linear, heads: usize) -> Result<Tensor> {
    let y = x.through(projection)?;
    let [batch, time, width] = y.dims()?;
    y.reshape([batch, time, heads, width / heads])?.transpose(1, 2)
}

impl Module for Attention {
    fn visit(&self, visitor: &mut Visitor) {
        let is_fused = matches!(self.kv_projections, KvProjections::FusedWithQueries);
        visitor.child(if is_fused { "qkv_proj" } else { "q_proj" }, &self.q_proj);
        match &self.kv_projections {
            KvProjections::Separate { k_proj, v_proj } => {
                visitor.child("k_proj", k_proj);
                visitor.child("v_proj", v_proj);
            }
            KvProjections::KeysAsValues { k_proj } => visitor.child("k_proj", k_proj),
            KvProjections::FusedWithQueries | KvProjections::Shared => {}
        }
        visitor.child("o_proj", &self.o_proj);
        visitor.child("q_norm", &self.q_norm);
        visitor.child("k_norm", &self.k_norm);
        visitor.child("sinks", &self.sinks);
        visitor.child("dropout", &self.dropout);
    }
}
