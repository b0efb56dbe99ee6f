//! GPT-2, with the parameter names and shapes of Hugging Face's `GPT2LMHeadModel`.

use std::sync::Arc;

use serde_json::json;

use super::decoder::{Blocks, Decoder, Outline, Start, layer_count};
use crate::io::Config;
use crate::nn::{AdapterSlot, Dropout, Embedding, KvCache, Layer, LayerNorm, Linear, Module, Visitor, module};
use crate::{AttentionOptions, Param, Result, Tensor};

/// Those of `transformers`, which are the smallest of the original models.
const DEFAULTS: &str = r#"{"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12,
    "layer_norm_epsilon": 1e-5, "embd_pdrop": 0.1, "resid_pdrop": 0.1, "attn_pdrop": 0.1, "tie_word_embeddings": true}"#;

/// What `transformers` also calls the sizes.
const SECOND_NAMES: [(&str, &str); 4] = [
    ("hidden_size", "n_embd"),
    ("max_position_embeddings", "n_positions"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
];

#[derive(Debug)]
struct Gpt2 {
    transformer: Transformer,
    lm_head: Option<Linear>,
}
module!(Gpt2 { transformer, lm_head });

#[derive(Debug)]
struct Transformer {
    wte: Embedding,
    wpe: Embedding,
    drop: Dropout,
    h: Vec<Arc<Block>>,
    ln_f: LayerNorm,
}
module!(Transformer { wte, wpe, drop, h, ln_f });

#[derive(Debug)]
struct Block {
    ln_1: LayerNorm,
    attn: Attention,
    ln_2: LayerNorm,
    mlp: Mlp,
    drop: Dropout,
}
module!(Block { ln_1, attn, ln_2, mlp, drop });

#[derive(Debug)]
struct Attention {
    c_attn: Projection,
    c_proj: Projection,
    drop: Dropout,
    heads: usize,
    layer: usize,
}
module!(Attention { c_attn, c_proj, drop, .. });

#[derive(Debug)]
struct Mlp {
    c_fc: Projection,
    c_proj: Projection,
}
module!(Mlp { c_fc, c_proj });

/// A linear layer whose weight is `[inputs, outputs]`, as GPT-2's files have it.
#[derive(Debug)]
struct Projection {
    weight: Param,
    bias: Param,
    adapter: AdapterSlot,
}

/// The config, with every size given, under its first name.
pub fn settings(given: &Config) -> Result<Config> {
    let mut config = given.with_defaults(DEFAULTS)?;
    for (second, first) in SECOND_NAMES {
        match (given.get::<usize>(first)?, given.get::<usize>(second)?) {
            (Some(one), Some(other)) if one != other => {
                return Err(
                    given.error(format_args!("{first} is {one} and {second} is {other}, but they are the same size"))
                );
            }
            (_, Some(size)) => config.set(first, size),
            _ => {}
        }
    }
    config.set("n_inner", config.optional_size("n_inner")?.unwrap_or(config.size("n_embd")?.saturating_mul(4)));
    config.only("activation_function", &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")])?;
    config.only("scale_attn_weights", &[json!(true)])?;
    config.only("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
    Ok(config)
}

pub fn build(config: &Config, start: Start) -> Result<Box<dyn Decoder>> {
    let config = settings(config)?;
    let (width, heads, layers) = (config.size("n_embd")?, config.size("n_head")?, layer_count(&config, "n_layer")?);
    if !width.is_multiple_of(heads) {
        return Err(config.error(format_args!("width {width} does not divide into {heads} heads")));
    }
    let (vocabulary, inner) = (config.size("vocab_size")?, config.size("n_inner")?);
    let norm =
        || LayerNorm::new(width, start.device).and_then(|norm| Ok(norm.epsilon(config.need("layer_norm_epsilon")?)));
    let dropout = |name| Dropout::new(config.need(name)?);
    let projection = |inputs, outputs, spread| -> Result<Projection> {
        let (weight, bias) = (start.matrix([inputs, outputs], spread)?, start.zeros(&[outputs])?);
        Ok(Projection { weight: Param::new(&weight), bias: Param::new(&bias), adapter: AdapterSlot::transposed() })
    };
    // Smaller where a block adds to the residual stream, so that its variance does not grow with the depth.
    let (usual, residual) = (Start::SPREAD, Start::SPREAD / (2.0 * layers as f64).sqrt());
    let block = |layer| {
        let (c_attn, c_proj) = (projection(width, 3 * width, usual)?, projection(width, width, residual)?);
        let attn = Attention { c_attn, c_proj, drop: dropout("attn_pdrop")?, heads, layer };
        let mlp = Mlp { c_fc: projection(width, inner, usual)?, c_proj: projection(inner, width, residual)? };
        Ok(Arc::new(Block { ln_1: norm()?, attn, ln_2: norm()?, mlp, drop: dropout("resid_pdrop")? }))
    };
    let transformer = Transformer {
        wte: start.embedding(vocabulary, width)?,
        wpe: start.embedding(config.size("n_positions")?, width)?,
        drop: dropout("embd_pdrop")?,
        h: (0..layers).map(block).collect::<Result<_>>()?,
        ln_f: norm()?,
    };
    let lm_head = (!config.flag("tie_word_embeddings")?).then(|| start.linear(width, vocabulary, false)).transpose()?;
    Ok(Box::new(Gpt2 { transformer, lm_head }))
}

impl Decoder for Gpt2 {
    fn outline(&self) -> Outline<'_> {
        let Transformer { wte, wpe, h, .. } = &self.transformer;
        let (layers, heads, context, head) = (h.len(), h[0].attn.heads, wpe.weight.shape()[0], self.lm_head.as_ref());
        Outline {
            name: "GPT-2",
            class: "GPT2LMHeadModel",
            layers,
            heads,
            context,
            usual_end: Some(50256),
            embedding: wte,
            head,
        }
    }

    fn features(&self, tokens: &Tensor, mut blocks: Blocks) -> Result<Tensor> {
        let Transformer { wte, wpe, drop, h, ln_f } = &self.transformer;
        let positions = wpe.weight.value().slice(0, blocks.start()..blocks.start() + tokens.size(1)?)?;
        let mut x = drop.forward(&(wte.forward(tokens)? + positions)?.cast(blocks.dtype)?)?;
        for block in h {
            let block = block.clone();
            x = blocks.run(&x, move |x, cache| block.forward(x, cache))?;
        }
        ln_f.forward(&x)
    }
}

impl Block {
    fn forward(&self, x: &Tensor, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let x = (x + self.drop.forward(&self.attn.forward(&self.ln_1.forward(x)?, cache)?)?)?;
        let widened = self.mlp.c_fc.forward(&self.ln_2.forward(&x)?)?.gelu_tanh()?;
        x + self.drop.forward(&self.mlp.c_proj.forward(&widened)?)
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let [batch, time, width] = x.dims()?;
        let packed =
            self.c_attn.forward(x)?.reshape([batch, time, 3 * self.heads, width / self.heads])?.transpose(1, 2)?;
        let [queries, keys, values] = packed.chunk(1)?;
        let options = AttentionOptions::new().causal(true).dropout(self.drop.rate());
        let mixed = match cache {
            Some(cache) => cache.attend_packed(self.layer, &queries, &packed.slice(1, self.heads..)?, options)?,
            None => queries.attention(&keys, &values, options)?,
        };
        self.c_proj.forward(&mixed.transpose(1, 2)?.flatten(2)?)
    }
}

impl Module for Projection {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("weight", &self.weight);
        visitor.child("bias", &self.bias);
        visitor.adapter_slot(&self.adapter, &self.weight);
    }
}

impl Layer for Projection {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.adapter.affine(x, &self.weight, Some(&self.bias))
    }
}
