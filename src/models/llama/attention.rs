//! A block's attention.

use super::config::Settings;
use super::input::{Input, Precision, size_of};
use super::positions::Turn;
use crate::models::Start;
use crate::nn::{Dropout, KvCache, Layer, Linear, Module, RmsNorm, Visitor};
use crate::{AttentionOptions, DType, Error, KeepDims, Result, Tensor};

#[derive(Debug)]
pub struct Attention {
    /// If it `is_fused`, this gives the keys and the values too.
    q_proj: Linear,
    /// A layer that borrows has neither, and keys may stand for values.
    k_proj: Option<Linear>,
    v_proj: Option<Linear>,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    dropout: Dropout,
    /// The cache's place for its keys and values.
    place: usize,
    /// The heads of the queries, and of the keys.
    heads: [usize; 2],
    head_width: usize,
    window: Option<usize>,
    scale: f64,
    epsilon: f64,
    /// Whether each head's queries are followed by a gate for its output.
    is_gated: bool,
    is_fused: bool,
    normalises_values: bool,
}

impl Module for Attention {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child(if self.is_fused { "qkv_proj" } else { "q_proj" }, &self.q_proj);
        visitor.child("k_proj", &self.k_proj);
        visitor.child("v_proj", &self.v_proj);
        visitor.child("o_proj", &self.o_proj);
        visitor.child("q_norm", &self.q_norm);
        visitor.child("k_norm", &self.k_norm);
        visitor.child("dropout", &self.dropout);
    }
}

/// What a pass gives an attention layer beside its input.
#[derive(Clone)]
pub struct Pass {
    pub precision: Precision,
    pub turn: Option<Turn>,
    /// Its [`keys_and_values`](Attention::keys_and_values), if they are shared and there is no cache.
    pub shared: Option<Tensor>,
}

impl Attention {
    pub fn new(settings: &Settings, layer: usize, start: Start) -> Result<Self> {
        let (Settings { width, heads, epsilon, config, .. }, own) = (settings, &settings.layers[layer]);
        let (bias, is_fused, is_gated) =
            (settings.has("attention_bias"), settings.has("fused_projections"), settings.has("gated_attention"));
        let linear = |heads: usize| start.linear(*width, heads * own.head_width, bias || settings.has("input_bias"));
        let of_keys = |is_there: bool| is_there.then(|| linear(own.key_heads)).transpose();
        let norm = |is_there: bool| {
            (is_there && settings.has("head_norms")).then(|| super::norm(settings, own.head_width, start)).transpose()
        };
        let has_keys = own.lender.is_none() && !is_fused;
        Ok(Self {
            q_proj: linear(
                heads
                    + if is_fused {
                        2 * own.key_heads
                    } else if is_gated {
                        *heads
                    } else {
                        0
                    },
            )?,
            k_proj: of_keys(has_keys)?,
            v_proj: of_keys(has_keys && !(settings.has("attention_k_eq_v") && own.window.is_none()))?,
            o_proj: start.linear(heads * own.head_width, *width, bias)?,
            q_norm: norm(true)?,
            k_norm: norm(own.lender.is_none())?,
            dropout: Dropout::new(config.get("attention_dropout")?.unwrap_or(0.0))?,
            place: own.lender.unwrap_or(layer),
            heads: [*heads, own.key_heads],
            head_width: own.head_width,
            window: own.window,
            scale: config.get::<f64>("query_pre_attn_scalar")?.unwrap_or(own.head_width as f64).powf(-0.5),
            epsilon: *epsilon,
            is_gated,
            is_fused,
            normalises_values: settings.has("value_norm"),
        })
    }

    pub fn forward(&self, x: &Input, pass: &Pass, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let ([heads, key_heads], decodes) = (self.heads, cache.is_some());
        let projected = self.by_head(x, &self.q_proj, if self.is_fused { heads + 2 * key_heads } else { heads })?;
        let queries =
            self.turned(projected.slice(1, ..heads)?.slice(-1, ..self.head_width)?, &self.q_norm, pass, decodes)?;
        let own = match &pass.shared {
            Some(shared) => Some(shared.chunk(1)?),
            None if self.is_fused => {
                let [keys, values] = projected.slice(1, heads..)?.chunk(1)?;
                Some([self.turned(keys, &self.k_norm, pass, decodes)?, values])
            }
            None => self.keys_and_values(x, pass, decodes)?,
        };
        let options = AttentionOptions::new().causal(true).scale(self.scale).dropout(self.dropout.rate());
        let options = self.window.into_iter().fold(options, AttentionOptions::window);
        let mut mixed = match (cache, own) {
            (Some(cache), Some([keys, values])) => cache.attend(self.place, &queries, &keys, &values, options)?,
            (Some(cache), None) => cache.attend_again(self.place, &queries, options)?,
            (None, Some([keys, values])) if pass.precision == Precision::Guarded => {
                // The queries and keys have been normalised, and the values may be of any size.
                let scale = size_of(&values.detach().square()?.max(..)?)?.div(16)?;
                let [queries, keys, values] = [queries, keys, values.div(&scale)?].map(|x| x.cast(DType::F16));
                queries?.attention(&keys?, &values?, options)?.cast(DType::F32)?.mul(scale)?
            }
            (None, Some([keys, values])) => queries.attention(&keys, &values, options)?,
            (None, None) => return Err(Error::invalid("attention", "a layer that borrows keys was given none")),
        };
        if self.is_gated {
            mixed = mixed.mul(projected.slice(-1, self.head_width..)?.sigmoid())?;
        }
        pass.precision.input(&mixed.transpose(1, 2)?.flatten(2)?)?.through(&self.o_proj)
    }

    /// `None` if it borrows them.
    pub fn keys_and_values(&self, x: &Input, pass: &Pass, decodes: bool) -> Result<Option<[Tensor; 2]>> {
        let Some(k_proj) = &self.k_proj else { return Ok(None) };
        let projected = self.by_head(x, k_proj, self.heads[1])?;
        let keys = self.turned(projected.clone(), &self.k_norm, pass, decodes)?;
        let values = self.v_proj.as_ref().map_or(Ok(projected), |v_proj| self.by_head(x, v_proj, self.heads[1]))?;
        Ok(Some([keys, if self.normalises_values { values.mul(self.inverse_size(&values))? } else { values }]))
    }

    fn by_head(&self, x: &Input, projection: &Linear, heads: usize) -> Result<Tensor> {
        let y = x.through(projection)?;
        let [batch, time, width] = y.dims()?;
        y.reshape([batch, time, heads, width / heads])?.transpose(1, 2)
    }

    fn inverse_size(&self, y: &Tensor) -> Result<Tensor> {
        y.square()?.mean(KeepDims(-1))?.add(self.epsilon)?.rsqrt()
    }

    fn turned(&self, y: Tensor, norm: &Option<RmsNorm>, pass: &Pass, decodes: bool) -> Result<Tensor> {
        let turn = |y: Tensor| pass.turn.as_ref().map_or(Ok(y.clone()), |turn| turn.apply(&y));
        match norm {
            None => turn(y),
            Some(norm) if !decodes => turn(norm.forward(&y)?),
            // A row's scale can wait until after its rotation, and then one dispatch does both.
            Some(norm) => {
                let wide = y.cast(DType::F32)?;
                let scale = self.inverse_size(&wide)?;
                turn(wide.mul(norm.scale())?)?.mul(scale)?.cast(y.dtype())
            }
        }
    }
}
