//! The Llama family, with the parameter names of Hugging Face's `LlamaForCausalLM`.

mod config;

use std::sync::Arc;

use super::decoder::{Blocks, Decoder, Outline, Start};
use crate::io::Config;
use crate::nn::{Dropout, Embedding, KvCache, Layer, Linear, RmsNorm, Rotary, Rotation, module};
use crate::{AttentionOptions, DType, KeepDims, Result, Tensor};
pub use config::resolved;
use config::{Family, Settings};

#[derive(Debug)]
struct Llama {
    model: Body,
    lm_head: Option<Linear>,
    rotary: Rotary,
    config: Settings,
}
module!(Llama { model, lm_head, .. });

#[derive(Debug)]
struct Body {
    embed_tokens: Embedding,
    layers: Vec<Arc<Block>>,
    norm: RmsNorm,
}
module!(Body { embed_tokens, layers, norm });

#[derive(Debug)]
struct Block {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}
module!(Block { input_layernorm, self_attn, post_attention_layernorm, mlp });

#[derive(Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
    dropout: Dropout,
    layer: usize,
    head_width: usize,
    window: Option<usize>,
    epsilon: f64,
}
module!(Attention { q_proj, k_proj, v_proj, o_proj, q_norm, k_norm, dropout, .. });

#[derive(Debug)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}
module!(Mlp { gate_proj, up_proj, down_proj });

pub fn build(config: &Config, start: Start) -> Result<Box<dyn Decoder>> {
    let config = Settings::read(config)?;
    let Settings { vocabulary, width, inner, heads, key_heads, head_width, input_bias, mlp_bias, .. } = config;
    let norm = |width| RmsNorm::new(width, start.device).map(|norm| norm.epsilon(config.epsilon));
    let head_norm = || config.head_norms.then(|| norm(head_width)).transpose();
    let block = |layer| {
        let self_attn = Attention {
            q_proj: start.linear(width, heads * head_width, input_bias)?,
            k_proj: start.linear(width, key_heads * head_width, input_bias)?,
            v_proj: start.linear(width, key_heads * head_width, input_bias)?,
            o_proj: start.linear(heads * head_width, width, config.output_bias)?,
            q_norm: head_norm()?,
            k_norm: head_norm()?,
            dropout: Dropout::new(config.attention_dropout)?,
            window: config.windows[layer],
            epsilon: config.epsilon,
            layer,
            head_width,
        };
        let mlp = Mlp {
            gate_proj: start.linear(width, inner, mlp_bias)?,
            up_proj: start.linear(width, inner, mlp_bias)?,
            down_proj: start.linear(inner, width, mlp_bias)?,
        };
        Ok(Arc::new(Block { input_layernorm: norm(width)?, self_attn, post_attention_layernorm: norm(width)?, mlp }))
    };
    let model = Body {
        embed_tokens: start.embedding(vocabulary, width)?,
        layers: (0..config.windows.len()).map(block).collect::<Result<_>>()?,
        norm: norm(width)?,
    };
    let lm_head = (!config.tied).then(|| start.linear(width, vocabulary, false)).transpose()?;
    Ok(Box::new(Llama { model, lm_head, rotary: Rotary::new(&config.frequencies, start.device)?, config }))
}

impl Decoder for Llama {
    fn outline(&self) -> Outline<'_> {
        let Settings { family: &Family { name, class, usual_end, .. }, heads, context, .. } = self.config;
        let (layers, embedding) = (self.model.layers.len(), &self.model.embed_tokens);
        Outline { name, class, layers, heads, context, usual_end, embedding, head: self.lm_head.as_ref() }
    }

    fn features(&self, tokens: &Tensor, mut blocks: Blocks) -> Result<Tensor> {
        let Body { embed_tokens, layers, norm } = &self.model;
        let (rotation, dtype) = (self.rotary.at(blocks.start(), tokens.size(1)?)?, blocks.dtype);
        // The residual stream stays f32: these models were trained in bf16, and a few features outgrow f16.
        let mut x = embed_tokens.forward(tokens)?.cast(DType::F32)?;
        if let Some(pad) = self.config.pad_token.filter(|_| x.requires_grad()) {
            x = tokens.eq(pad)?.unsqueeze(-1)?.where_cond(x.detach(), &x)?;
        }
        for block in layers {
            let (block, rotation) = (block.clone(), rotation.clone());
            x = blocks.run(&x, move |x, cache| block.forward(x, dtype, &rotation, cache))?;
        }
        norm.forward(&x)?.cast(dtype)
    }
}

impl Block {
    fn forward(&self, x: &Tensor, dtype: DType, rotation: &Rotation, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let x = (x + self.self_attn.forward(&self.input_layernorm.forward(x)?.cast(dtype)?, rotation, cache)?)?;
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x)?.cast(dtype)?)?
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, rotation: &Rotation, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let [batch, time, _] = x.dims()?;
        let by_head = |projection: &Linear| {
            let heads = projection.weight.shape()[0] / self.head_width;
            projection.forward(x)?.reshape([batch, time, heads, self.head_width])?.transpose(1, 2)
        };
        let turned = |y: Tensor, norm: &Option<RmsNorm>| match norm {
            None => rotation.apply(&y),
            Some(norm) if cache.is_none() => rotation.apply(&norm.forward(&y)?),
            // A row's scale can wait until after its rotation, and then one dispatch does both.
            Some(norm) => {
                let wide = y.cast(DType::F32)?;
                let scale = wide.square()?.mean(KeepDims(-1))?.add(self.epsilon)?.rsqrt()?;
                rotation.apply(&wide.mul(norm.weight.value())?)?.mul(scale)?.cast(y.dtype())
            }
        };
        let queries = turned(by_head(&self.q_proj)?, &self.q_norm)?;
        let (keys, values) = (turned(by_head(&self.k_proj)?, &self.k_norm)?, by_head(&self.v_proj)?);
        let options = AttentionOptions::new().causal(true).dropout(self.dropout.rate());
        let options = if let Some(window) = self.window { options.window(window) } else { options };
        let mixed = match cache {
            Some(cache) => cache.attend(self.layer, &queries, &keys, &values, options)?,
            None => queries.attention(&keys, &values, options)?,
        };
        self.o_proj.forward(&mixed.transpose(1, 2)?.flatten(2)?)
    }
}

impl Layer for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down_proj.forward(&(self.gate_proj.forward(x)?.silu()? * self.up_proj.forward(x)?)?)
    }
}
