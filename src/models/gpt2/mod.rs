//! GPT-2, with the parameter names and shapes of Hugging Face's `GPT2LMHeadModel`.

mod cache;
mod config;

pub use cache::Gpt2Cache;
pub use config::Gpt2Config;

use std::path::Path;
use std::sync::Arc;

use super::decoder::{Decoder, Outline, Pass, SPREAD, Start, Style};
use super::{Generation, Json, Sampling, Weights};
use crate::nn::lora::Slot;
use crate::nn::{Dropout, Embedding, KvCache, Layer, LayerNorm, Linear, Module, Visitor, module, value_for};
use crate::{AttentionOptions, DType, Device, Error, Param, Result, Tensor};

/// A GPT-2 language model. As a [`Layer`] it maps i32 tokens `[batch, time]` to logits `[batch, time, vocabulary]`.
///
/// ```
/// use tilegrad::models::{Gpt2, Gpt2Config};
/// use tilegrad::nn::{Layer, Module};
/// use tilegrad::optim::{AdamW, Optimizer};
/// use tilegrad::{Device, Tensor};
///
/// let device = Device::cpu();
/// let model = Gpt2::new(&Gpt2Config::tiny(), &device)?;
/// let mut optimizer = AdamW::new(model.parameters(), 1e-3);
/// let tokens = Tensor::new([b"hello".map(i32::from)], &device)?;
/// let loss = model.forward(&tokens.slice(1, ..-1)?)?.cross_entropy(&tokens.slice(1, 1..)?)?;
/// optimizer.step(&loss.backward()?)?;
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct Gpt2 {
    transformer: Transformer,
    lm_head: Option<Linear>,
    config: Gpt2Config,
    dtype: DType,
}
module!(Gpt2 { transformer, lm_head, .. });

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
    adapter: Slot,
}

impl Gpt2 {
    /// A model with random weights, in training mode.
    pub fn new(config: &Gpt2Config, device: &Device) -> Result<Self> {
        Self::build(config, Start { random: true, dtype: DType::F32, device })
    }

    /// Reads `config.json` and the safetensors weights in `folder`. The model is in evaluation mode.
    pub fn load(folder: impl AsRef<Path>, device: &Device) -> Result<Self> {
        let (config, weights) = (Gpt2Config::load(&folder)?, Weights::open(&folder)?);
        weights.check_layers(config.n_layer)?;
        let model = Self::build(&config, Start { random: false, dtype: DType::F32, device })?;
        <dyn Decoder>::load_weights(&model, weights)?;
        Ok(model)
    }

    /// Writes `config.json` and `model.safetensors` in `folder`, which is made if need be.
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        <dyn Decoder>::save_files(self, folder.as_ref())
    }

    pub(super) fn build(config: &Gpt2Config, start: Start) -> Result<Self> {
        config.check().map_err(|message| Error::invalid("Gpt2::new", message))?;
        let width = config.n_embd;
        let inner = config.n_inner.unwrap_or(width.saturating_mul(4));
        let norm = || Ok::<_, Error>(LayerNorm::new(width, start.device)?.epsilon(config.layer_norm_epsilon));
        let projection = |inputs, outputs, spread| -> Result<Projection> {
            let (weight, bias) = (start.matrix([inputs, outputs], spread)?, start.zeros(&[outputs])?);
            Ok(Projection { weight: Param::new(&weight), bias: Param::new(&bias), adapter: Slot::default() })
        };
        // Smaller where a block adds to the residual stream, so that its variance does not grow with the depth.
        let residual = SPREAD / (2.0 * config.n_layer as f64).sqrt();
        let block = |layer| {
            let (c_attn, c_proj) = (projection(width, 3 * width, SPREAD)?, projection(width, width, residual)?);
            let attn =
                Attention { c_attn, c_proj, drop: Dropout::new(config.attn_pdrop)?, heads: config.n_head, layer };
            let mlp = Mlp { c_fc: projection(width, inner, SPREAD)?, c_proj: projection(inner, width, residual)? };
            Ok(Arc::new(Block { ln_1: norm()?, attn, ln_2: norm()?, mlp, drop: Dropout::new(config.resid_pdrop)? }))
        };
        let transformer = Transformer {
            wte: Embedding::from_weight(&start.matrix([config.vocab_size, width], SPREAD)?)?,
            wpe: Embedding::from_weight(&start.matrix([config.n_positions, width], SPREAD)?)?,
            drop: Dropout::new(config.embd_pdrop)?,
            h: (0..config.n_layer).map(block).collect::<Result<_>>()?,
            ln_f: norm()?,
        };
        let lm_head = config.is_untied().then(|| start.linear(width, config.vocab_size, false)).transpose()?;
        Ok(Self { transformer, lm_head, config: config.clone(), dtype: start.dtype })
    }

    /// The model's sizes and settings.
    pub fn config(&self) -> &Gpt2Config {
        &self.config
    }

    /// Sets the float type of the activations and logits. The weights stay f32.
    /// Training in f16 needs a [`LossScaler`](crate::optim::LossScaler).
    pub fn with_activations(self, dtype: DType) -> Result<Self> {
        <dyn Decoder>::check_activations(&self, dtype)?;
        Ok(Self { dtype, ..self })
    }

    /// Goes on from `prompt` for `count` tokens, or until an end-of-text token, which is then the last one given.
    /// When the context fills, its older half is forgotten.
    ///
    /// ```
    /// # use tilegrad::{Device, Result, models::{Gpt2, Gpt2Config, Sampling}};
    /// let model = Gpt2::new(&Gpt2Config::tiny(), &Device::cpu())?;
    /// let tokens: Result<Vec<i32>> = model.generate(&[104, 105], 5, Sampling::temperature(0.8).top_k(40))?.collect();
    /// assert_eq!(tokens?.len(), 5);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    pub fn generate(&self, prompt: &[i32], count: usize, sampling: Sampling) -> Result<Generation<'_>> {
        Generation::new(self, self.style(), self.config.stop_tokens(), prompt, count, sampling)
    }

    pub(super) fn style(&self) -> Style {
        Style { dtype: self.dtype, recompute: false }
    }
}

impl Layer for Gpt2 {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        <dyn Decoder>::all_logits(self, tokens, self.style())
    }
}

impl Decoder for Gpt2 {
    fn outline(&self) -> Outline<'_> {
        let Gpt2Config { n_layer: layers, n_head: heads, n_positions: context, .. } = self.config;
        Outline { name: "GPT-2", layers, heads, context, embedding: &self.transformer.wte, head: self.lm_head.as_ref() }
    }

    fn config_entries(&self) -> Json {
        self.config.entries()
    }

    fn features(&self, tokens: &Tensor, mut pass: Pass) -> Result<Tensor> {
        let Transformer { wte, wpe, drop, h, ln_f } = &self.transformer;
        let positions = wpe.weight.value().slice(0, pass.start()..pass.start() + tokens.size(1)?)?;
        let mut x = drop.forward(&(wte.forward(tokens)? + positions)?.cast(pass.style.dtype)?)?;
        for block in h {
            let block = block.clone();
            x = pass.block(&x, move |x, cache| block.forward(x, cache))?;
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
        self.adapter.visit(&self.weight, true, visitor);
    }
}

impl Layer for Projection {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.adapter.affine(x, &value_for(&self.weight, x)?.t()?, Some(&value_for(&self.bias, x)?))
    }
}
