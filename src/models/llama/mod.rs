//! Llama and the families that descend from it, with the parameter names of `transformers`.

mod attention;
pub mod config;
mod delta;
pub mod families;
mod input;
pub mod positions;

use std::sync::Arc;

use super::decoder::{Blocks, Decoder, Outline, Start};
use crate::io::Config;
use crate::nn::{Dropout, Embedding, KvCache, Layer, Linear, Module, RmsNorm, Visitor, module};
use crate::{DType, Param, Result, Tensor};
use attention::{Attention, Pass};
use config::{LINEAR, Settings};
use delta::DeltaNet;
use families::Family;
use input::Precision;
use positions::Turner;

#[derive(Debug)]
struct Llama {
    model: Body,
    lm_head: Option<Linear>,
    turners: Vec<Turner>,
    /// Looking it up gives the embedding no gradient.
    pad_token: Option<i32>,
    logit_cap: Option<f64>,
    settings: Settings,
}
module!(Llama { model, lm_head, .. });

#[derive(Debug)]
struct Body {
    embed_tokens: Embedding,
    layers: Vec<Arc<Block>>,
    norm: RmsNorm,
    /// With these three, each block gets a small input of its own for each token.
    embed_tokens_per_layer: Option<Embedding>,
    per_layer_model_projection: Option<Linear>,
    per_layer_projection_norm: Option<RmsNorm>,
}
module!(Body {
    embed_tokens,
    layers,
    norm,
    embed_tokens_per_layer,
    per_layer_model_projection,
    per_layer_projection_norm
});

#[derive(Debug)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Option<Attention>,
    linear_attn: Option<DeltaNet>,
    /// This comes before the MLP, or if the block has the next two, after attention.
    post_attention_layernorm: RmsNorm,
    pre_feedforward_layernorm: Option<RmsNorm>,
    post_feedforward_layernorm: Option<RmsNorm>,
    mlp: Mlp,
    per_layer_input_gate: Option<Linear>,
    per_layer_projection: Option<Linear>,
    post_per_layer_input_norm: Option<RmsNorm>,
    layer_scalar: Option<Param>,
    dropout: Dropout,
}
module!(Block {
    input_layernorm,
    self_attn,
    linear_attn,
    post_attention_layernorm,
    pre_feedforward_layernorm,
    post_feedforward_layernorm,
    mlp,
    per_layer_input_gate,
    per_layer_projection,
    post_per_layer_input_norm,
    layer_scalar,
    dropout,
});

#[derive(Debug)]
struct Mlp {
    /// With no `up_proj`, this is both.
    gate_proj: Linear,
    up_proj: Option<Linear>,
    down_proj: Linear,
    has_gelu: bool,
}

impl Module for Mlp {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child(if self.up_proj.is_some() { "gate_proj" } else { "gate_up_proj" }, &self.gate_proj);
        visitor.child("up_proj", &self.up_proj);
        visitor.child("down_proj", &self.down_proj);
    }
}

fn norm(settings: &Settings, width: usize, start: Start) -> Result<RmsNorm> {
    let norm = RmsNorm::new(width, start.device)?.epsilon(settings.epsilon);
    if settings.has("zero_centred_norms") { norm.zero_centred() } else { Ok(norm) }
}

fn if_so<T>(condition: bool, make: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    condition.then(make).transpose()
}

pub fn build(config: &Config, start: Start) -> Result<Box<dyn Decoder>> {
    let settings = Settings::read(config)?;
    let (Settings { config, width, .. }, layers) = (&settings, settings.layers.len());
    let (vocabulary, own_width) =
        (config.size("vocab_size")?, config.get::<usize>("hidden_size_per_layer_input")?.unwrap_or(0));
    let all_own = own_width.saturating_mul(layers);
    let model = Body {
        embed_tokens: start.embedding(vocabulary, *width)?,
        layers: (0..layers)
            .map(|layer| Block::new(&settings, layer, own_width, start).map(Arc::new))
            .collect::<Result<_>>()?,
        norm: norm(&settings, *width, start)?,
        embed_tokens_per_layer: if_so(own_width > 0, || {
            start.embedding(config.size("vocab_size_per_layer_input")?, all_own)
        })?,
        per_layer_model_projection: if_so(own_width > 0, || start.linear(*width, all_own, false))?,
        per_layer_projection_norm: if_so(own_width > 0, || norm(&settings, own_width, start))?,
    };
    Ok(Box::new(Llama {
        lm_head: if_so(!config.flag("tie_word_embeddings")?, || start.linear(*width, vocabulary, false))?,
        turners: settings
            .positions
            .iter()
            .map(|positions| Turner::new(positions, start.device))
            .collect::<Result<_>>()?,
        pad_token: config.get("pad_token_id")?,
        logit_cap: config.get("final_logit_softcapping")?.filter(|&cap| cap > 0.0),
        model,
        settings,
    }))
}

impl Decoder for Llama {
    fn outline(&self) -> Outline<'_> {
        let Settings { family: &Family { name, class, usual_end, .. }, heads, context, .. } = self.settings;
        let (layers, embedding) = (self.model.layers.len(), &self.model.embed_tokens);
        Outline { name, class, layers, heads, context, usual_end, embedding, head: self.lm_head.as_ref() }
    }

    fn features(&self, tokens: &Tensor, mut blocks: Blocks) -> Result<Tensor> {
        let (settings, dtype) = (&self.settings, blocks.dtype);
        let precision =
            if dtype == DType::F16 && self.outgrows_f16() { Precision::Guarded } else { Precision::Plain(dtype) };
        let turns =
            self.turners.iter().map(|turner| turner.at(blocks.start(), tokens.size(1)?)).collect::<Result<Vec<_>>>()?;
        // The residual stream stays f32: these models were trained in bf16, and a few features outgrow f16.
        let mut x = self.looked_up(&self.model.embed_tokens, tokens, settings.width)?;
        let (own_inputs, mut shared) = (self.own_inputs(tokens, &x, precision)?, vec![None; settings.layers.len()]);
        for (layer, (block, own)) in self.model.layers.iter().zip(&settings.layers).enumerate() {
            let mut pass = Pass { precision, turn: own.positions.map(|place| turns[place].clone()), shared: None };
            if !blocks.has_cache() && settings.layers.iter().any(|later| later.lender == Some(layer)) {
                let (block, pass) = (block.clone(), pass.clone());
                shared[layer] = Some(blocks.run(&x, move |x, _| block.lent(x, &pass))?);
            }
            pass.shared = shared[own.lender.unwrap_or(layer)].clone();
            let (block, own_input) = (block.clone(), own_inputs.as_ref().map(|all| all.select(2, layer)).transpose()?);
            x = blocks.run(&x, move |x, cache| block.forward(x, own_input.as_ref(), &pass, cache))?;
        }
        self.model.norm.forward(&x)?.cast(dtype)
    }

    fn finish_logits(&self, logits: Tensor) -> Result<Tensor> {
        self.logit_cap.map_or(Ok(logits.clone()), |cap| logits.div(cap)?.tanh()?.mul(cap))
    }

    fn longest_short_text(&self) -> Option<usize> {
        self.turners.iter().find_map(|turner| Some(turner.long.as_ref()?.0))
    }

    fn outgrows_f16(&self) -> bool {
        self.settings.has("outgrows_f16")
    }

    /// Files keep the keys and values of the layers that borrow theirs.
    fn ignores(&self, name: &str) -> bool {
        let parts: Vec<&str> = name.split('.').collect();
        let borrows =
            |layer: &str| layer.parse().ok().and_then(|at: usize| self.settings.layers.get(at)?.lender).is_some();
        matches!(parts[..], ["model", "layers", layer, "self_attn", "k_proj" | "v_proj" | "k_norm", _] if borrows(layer))
    }
}

impl Llama {
    fn looked_up(&self, table: &Embedding, tokens: &Tensor, width: usize) -> Result<Tensor> {
        let mut x = table.forward(tokens)?.cast(DType::F32)?;
        if let Some(pad) = self.pad_token.filter(|_| x.requires_grad()) {
            x = tokens.eq(pad)?.unsqueeze(-1)?.where_cond(x.detach(), &x)?;
        }
        if self.settings.has("scaled_embedding") { x.mul((width as f64).sqrt()) } else { Ok(x) }
    }

    /// `[batch, time, layers, width]`.
    fn own_inputs(&self, tokens: &Tensor, x: &Tensor, precision: Precision) -> Result<Option<Tensor>> {
        let Body {
            embed_tokens_per_layer: Some(table),
            per_layer_model_projection: Some(projection),
            per_layer_projection_norm: Some(norm),
            ..
        } = &self.model
        else {
            return Ok(None);
        };
        let shape = [tokens.size(0)?, tokens.size(1)?, self.model.layers.len(), norm.weight.shape()[0]];
        let projected =
            precision.input(x)?.through(projection)?.div((self.settings.width as f64).sqrt())?.reshape(shape)?;
        norm.forward(&projected)?
            .add(self.looked_up(table, tokens, shape[3])?.reshape(shape))?
            .mul(0.5_f64.sqrt())
            .map(Some)
    }
}

impl Block {
    fn new(settings: &Settings, layer: usize, own_width: usize, start: Start) -> Result<Self> {
        let (width, inner, is_linear) =
            (settings.width, settings.layers[layer].inner, settings.layers[layer].kind == LINEAR);
        let (bias, is_fused, norm) =
            (settings.has("mlp_bias"), settings.has("fused_projections"), || norm(settings, width, start));
        Ok(Self {
            input_layernorm: norm()?,
            self_attn: if_so(!is_linear, || Attention::new(settings, layer, start))?,
            linear_attn: if_so(is_linear, || DeltaNet::new(settings, layer, start))?,
            post_attention_layernorm: norm()?,
            pre_feedforward_layernorm: if_so(settings.has("sandwich_norms"), norm)?,
            post_feedforward_layernorm: if_so(settings.has("sandwich_norms"), norm)?,
            mlp: Mlp {
                gate_proj: start.linear(width, if is_fused { inner.saturating_mul(2) } else { inner }, bias)?,
                up_proj: if_so(!is_fused, || start.linear(width, inner, bias))?,
                down_proj: start.linear(inner, width, bias)?,
                has_gelu: settings.has_gelu,
            },
            per_layer_input_gate: if_so(own_width > 0, || start.linear(width, own_width, false))?,
            per_layer_projection: if_so(own_width > 0, || start.linear(own_width, width, false))?,
            post_per_layer_input_norm: if_so(own_width > 0, norm)?,
            layer_scalar: if_so(settings.has("layer_scalar"), || Ok(Param::buffer(&Tensor::ones([1], start.device)?)))?,
            dropout: Dropout::new(settings.config.get("resid_pdrop")?.unwrap_or(0.0))?,
        })
    }

    fn forward(
        &self,
        x: &Tensor,
        own_input: Option<&Tensor>,
        pass: &Pass,
        cache: Option<&mut KvCache>,
    ) -> Result<Tensor> {
        let (precision, sandwich) = (pass.precision, self.pre_feedforward_layernorm.as_ref());
        let add = |x: &Tensor, change: Tensor, norm: Option<&RmsNorm>| {
            x + self.dropout.forward(&norm.map_or(Ok(change.clone()), |norm| norm.forward(&change))?)?
        };
        let input = precision.input(&self.input_layernorm.forward(x)?)?;
        let mixed = match (&self.self_attn, &self.linear_attn) {
            (Some(attention), _) => attention.forward(&input, pass, cache)?,
            (_, linear) => {
                linear.as_ref().map_or(Ok(x.zeros_like()), |linear| linear.forward(&input, precision, cache))?
            }
        };
        let x = add(x, mixed, sandwich.and(Some(&self.post_attention_layernorm)))?;
        let change = self.mlp.forward(&sandwich.unwrap_or(&self.post_attention_layernorm).forward(&x)?, precision)?;
        let mut x = add(&x, change, self.post_feedforward_layernorm.as_ref())?;
        if let (Some(own), Some(gate), Some(projection)) =
            (own_input, &self.per_layer_input_gate, &self.per_layer_projection)
        {
            let gated = self.mlp.activated(&precision.input(&x)?.through(gate)?)?.mul(own)?;
            x = add(&x, precision.input(&gated)?.through(projection)?, self.post_per_layer_input_norm.as_ref())?;
        }
        self.layer_scalar.as_ref().map_or(Ok(x.clone()), |scalar| x.mul(scalar.value()))
    }

    /// Its keys and values as one tensor, for later layers to read too.
    fn lent(&self, x: &Tensor, pass: &Pass) -> Result<Tensor> {
        let input = pass.precision.input(&self.input_layernorm.forward(x)?)?;
        let both =
            self.self_attn.as_ref().map(|attention| attention.keys_and_values(&input, pass, false)).transpose()?;
        Tensor::concat(&Vec::from_iter(both.into_iter().flatten().flatten()), 1)
    }
}

impl Mlp {
    fn forward(&self, x: &Tensor, precision: Precision) -> Result<Tensor> {
        let input = precision.input(x)?;
        let first = input.through(&self.gate_proj)?;
        // Each product's dispatch takes in the op that comes straight after it.
        let gated = match &self.up_proj {
            Some(up_proj) => self.activated(&first)?.mul(input.through(up_proj))?,
            None => first.chunk(-1).and_then(|[gate, up]| self.activated(&gate)?.mul(up))?,
        };
        precision.input(&gated)?.through(&self.down_proj)
    }

    fn activated(&self, x: &Tensor) -> Result<Tensor> {
        if self.has_gelu { x.gelu_tanh() } else { x.silu() }
    }
}
