//! GPT-2, with the parameter names and shapes of Hugging Face's `GPT2LMHeadModel`.

use std::sync::Arc;

use serde_json::json;

use super::descriptor::Family;
use super::gguf::{GgufFamily, Layout, MetadataReader, MetadataWriter, TensorName, TensorNames};
use crate::io::Config;
use crate::models::{Blocks, Decoder, LayerByLayer, Outline, Packing, Start, layer_count};
use crate::nn::{AdapterSlot, Dropout, Embedding, KvCache, Layer, LayerNorm, Linear, Module, Visitor, module};
use crate::{AttentionOptions, Param, Result, Tensor, TokenTree};

pub const FAMILY: Family = Family {
    model_type: "gpt2",
    build,
    multimodal: None,
    gguf: GgufFamily {
        read: read_gguf,
        names: TensorNames {
            block_prefix: "transformer.h.",
            in_blocks: &[BLOCK_TENSORS],
            outside_blocks: &[OTHER_TENSORS],
        },
        layout: |tensor, _| Ok(Layout { is_transposed: tensor.is_in_a_block, ..Layout::default() }),
        ..GgufFamily::plain("gpt2", write_gguf)
    },
};

struct Gpt2Config {
    vocab_size: usize,
    n_positions: usize,
    n_embd: usize,
    n_inner: usize,
    n_layer: usize,
    n_head: usize,
    layer_norm_epsilon: f64,
    embd_pdrop: f64,
    resid_pdrop: f64,
    attn_pdrop: f64,
    tie_word_embeddings: bool,
}

impl Gpt2Config {
    /// The defaults are those of `transformers`: the smallest of the original models.
    fn read(config: &Config) -> Result<Self> {
        config.only("activation_function", &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")])?;
        config.only("scale_attn_weights", &[json!(true)])?;
        config.only("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
        let n_embd = config.size_or(key_in_use(config, "n_embd", "hidden_size")?, 768)?;
        let n_head = config.size_or(key_in_use(config, "n_head", "num_attention_heads")?, 12)?;
        if !n_embd.is_multiple_of(n_head) {
            return Err(config.error(format_args!("width {n_embd} does not divide into {n_head} heads")));
        }
        Ok(Self {
            vocab_size: config.size_or("vocab_size", 50_257)?,
            n_positions: config.size_or(key_in_use(config, "n_positions", "max_position_embeddings")?, 1024)?,
            n_embd,
            n_inner: config.optional_size("n_inner")?.unwrap_or(n_embd.saturating_mul(4)),
            n_layer: layer_count(config, key_in_use(config, "n_layer", "num_hidden_layers")?, 12)?,
            n_head,
            layer_norm_epsilon: config.need_or("layer_norm_epsilon", 1e-5)?,
            embd_pdrop: config.need_or("embd_pdrop", 0.1)?,
            resid_pdrop: config.need_or("resid_pdrop", 0.1)?,
            attn_pdrop: config.need_or("attn_pdrop", 0.1)?,
            tie_word_embeddings: config.get_or("tie_word_embeddings", Some(true))? == Some(true),
        })
    }
}

/// `transformers` knows some sizes by an alias too.
fn key_in_use<'a>(config: &Config, key: &'a str, alias: &'a str) -> Result<&'a str> {
    match (config.get::<usize>(key)?, config.get::<usize>(alias)?) {
        (Some(one), Some(other)) if one != other => {
            Err(config.error(format_args!("{key} is {one} and {alias} is {other}, but they are the same size")))
        }
        (None, Some(_)) => Ok(alias),
        _ => Ok(key),
    }
}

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

fn build(config: &Config, start: Start) -> Result<Box<dyn Decoder>> {
    let config = Gpt2Config::read(config)?;
    let width = config.n_embd;
    let norm = || LayerNorm::new(width, start.device).map(|norm| norm.epsilon(config.layer_norm_epsilon));
    let projection = |inputs, outputs, spread| -> Result<Projection> {
        Ok(Projection {
            weight: Param::new(&start.matrix([inputs, outputs], spread)?),
            bias: Param::new(&start.zeros(&[outputs])?),
            adapter: AdapterSlot::transposed(),
        })
    };
    // Smaller where a block adds to the residual stream, so that its variance does not grow with the depth.
    let residual_spread = Start::SPREAD / (2.0 * config.n_layer as f64).sqrt();
    let block = |layer| {
        let attn = Attention {
            c_attn: projection(width, 3 * width, Start::SPREAD)?,
            c_proj: projection(width, width, residual_spread)?,
            drop: Dropout::new(config.attn_pdrop)?,
            heads: config.n_head,
            layer,
        };
        let mlp = Mlp {
            c_fc: projection(width, config.n_inner, Start::SPREAD)?,
            c_proj: projection(config.n_inner, width, residual_spread)?,
        };
        Ok(Arc::new(Block { ln_1: norm()?, attn, ln_2: norm()?, mlp, drop: Dropout::new(config.resid_pdrop)? }))
    };
    let transformer = Transformer {
        wte: start.embedding(config.vocab_size, width)?,
        wpe: start.embedding(config.n_positions, width)?,
        drop: Dropout::new(config.embd_pdrop)?,
        h: (0..config.n_layer).map(block).collect::<Result<_>>()?,
        ln_f: norm()?,
    };
    let lm_head = (!config.tie_word_embeddings).then(|| start.linear(width, config.vocab_size, false)).transpose()?;
    Ok(Box::new(Gpt2 { transformer, lm_head }))
}

impl Gpt2 {
    fn forward_pass(&self, tokens: &Tensor, blocks: &Blocks) -> Result<LayerByLayer<'_>> {
        let Transformer { wte, wpe, drop, h, ln_f } = &self.transformer;
        let positions = match blocks.positions()? {
            Some(positions) => wpe.forward(&positions)?,
            None => wpe.weight.value().slice(0, blocks.start()..blocks.start() + tokens.size(1)?)?,
        };
        let x = drop.forward(&(wte.forward(tokens)? + positions)?.cast(blocks.dtype)?)?;
        Ok(LayerByLayer::new(x, h.len(), move |layer, x, blocks| {
            let Some(block) = h.get(layer).cloned() else { return ln_f.forward(x) };
            let tree = blocks.tree().cloned();
            let same_block = block.clone();
            let mixer = move |x: &Tensor, cache: Option<&mut KvCache>| same_block.mix(x, tree.as_ref(), cache);
            if layer + 1 < h.len() {
                blocks.run(x, move |x, cache| block.feed_forward(&mixer(x, cache)?))
            } else {
                blocks.run_last(x, mixer, move |x| block.feed_forward(x))
            }
        }))
    }
}

impl Decoder for Gpt2 {
    fn outline(&self) -> Outline<'_> {
        let Transformer { wte, wpe, h, .. } = &self.transformer;
        Outline {
            name: "GPT-2",
            class: "GPT2LMHeadModel",
            layers: h.len(),
            heads: h[0].attn.heads,
            context: wpe.weight.shape()[0],
            usual_end: Some(50256),
            embedding: wte,
            head: self.lm_head.as_ref(),
        }
    }

    fn features(&self, tokens: &Tensor, blocks: Blocks) -> Result<Tensor> {
        self.forward_pass(tokens, &blocks)?.run(blocks)
    }

    fn layer_by_layer(&self, tokens: &Tensor, blocks: &Blocks) -> Result<Option<LayerByLayer<'_>>> {
        self.forward_pass(tokens, blocks).map(Some)
    }

    fn packing(&self) -> Packing {
        Packing::Trees
    }
}

impl Block {
    fn mix(&self, x: &Tensor, tree: Option<&TokenTree>, cache: Option<&mut KvCache>) -> Result<Tensor> {
        x + self.drop.forward(&self.attn.forward(&self.ln_1.forward(x)?, tree, cache)?)?
    }

    fn feed_forward(&self, x: &Tensor) -> Result<Tensor> {
        let widened = self.mlp.c_fc.forward(&self.ln_2.forward(x)?)?.expensive().gelu_tanh()?;
        x + self.drop.forward(&self.mlp.c_proj.forward(&widened)?)
    }
}

impl Attention {
    fn forward(&self, x: &Tensor, tree: Option<&TokenTree>, cache: Option<&mut KvCache>) -> Result<Tensor> {
        let [batch, time, width] = x.dims()?;
        let packed =
            self.c_attn.forward(x)?.reshape([batch, time, 3 * self.heads, width / self.heads])?.transpose(1, 2)?;
        let [queries, keys, values] = packed.chunk(1)?;
        let mut options = AttentionOptions::new().causal(true).dropout(self.drop.rate());
        if let Some(tree) = tree {
            options = options.tree(tree);
        }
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

const BLOCK_TENSORS: &[TensorName] = &[
    TensorName::new("attn_norm", "ln_1"),
    TensorName::new("attn_qkv", "attn.c_attn"),
    TensorName::new("attn_output", "attn.c_proj"),
    TensorName::new("ffn_norm", "ln_2"),
    TensorName::new("ffn_up", "mlp.c_fc"),
    TensorName::new("ffn_down", "mlp.c_proj"),
];

const OTHER_TENSORS: &[TensorName] = &[
    TensorName::new("token_embd", "transformer.wte"),
    TensorName::new("position_embd", "transformer.wpe"),
    TensorName::new("output_norm", "transformer.ln_f"),
    TensorName::new("output", "lm_head"),
];

fn read_gguf(reader: &mut MetadataReader) -> Result<()> {
    reader.copy("context_length", "n_positions")?;
    reader.copy("embedding_length", "n_embd")?;
    reader.copy("block_count", "n_layer")?;
    reader.copy("feed_forward_length", "n_inner")?;
    reader.copy("attention.head_count", "n_head")?;
    reader.copy("attention.head_count_kv", "n_head")?;
    reader.copy("attention.layer_norm_epsilon", "layer_norm_epsilon")
}

fn write_gguf(writer: &mut MetadataWriter) -> Result<()> {
    let config = Gpt2Config::read(writer.config)?;
    writer.set("context_length", config.n_positions);
    writer.set("embedding_length", config.n_embd);
    writer.set("block_count", config.n_layer);
    writer.set("feed_forward_length", config.n_inner);
    writer.set("attention.head_count", config.n_head);
    writer.set("attention.head_count_kv", config.n_head);
    writer.set("attention.layer_norm_epsilon", config.layer_norm_epsilon);
    Ok(())
}
