//! GPT-2, with the parameter names and shapes of Hugging Face's `GPT2LMHeadModel`.

mod cache;
mod config;
mod files;
mod generate;

pub use cache::Gpt2Cache;
pub use config::Gpt2Config;
pub use generate::{Generation, Sampling};

use crate::nn::{Dropout, Embedding, Layer, LayerNorm, module};
use crate::{AttentionOptions, DType, Device, Error, Param, Result, Tensor, no_grad};

/// The standard deviation of new weights.
const SPREAD: f64 = 0.02;

/// Makes a matrix, given its shape and its standard deviation.
type Initialiser<'a> = &'a dyn Fn([usize; 2], f64) -> Result<Tensor>;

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
    config: Gpt2Config,
    dtype: DType,
    device: Device,
}
module!(Gpt2 { transformer, .. });

#[derive(Debug)]
struct Transformer {
    wte: Embedding,
    wpe: Embedding,
    drop: Dropout,
    h: Vec<Block>,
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
    heads: usize,
}
module!(Attention { c_attn, c_proj, .. });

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
}
module!(Projection { weight, bias });

impl Gpt2 {
    /// A model with random weights, in training mode.
    pub fn new(config: &Gpt2Config, device: &Device) -> Result<Self> {
        Self::build(config, device, &|shape, spread| {
            let weights = (Tensor::randn(shape, device)? * spread)?;
            weights.eval()?;
            Ok(weights)
        })
    }

    fn build(config: &Gpt2Config, device: &Device, matrix: Initialiser) -> Result<Self> {
        config.check().map_err(|message| Error::invalid("Gpt2::new", message))?;
        let width = config.n_embd;
        let inner = config.n_inner.unwrap_or(width.saturating_mul(4));
        let norm = || Ok::<_, Error>(LayerNorm::new(width, device)?.epsilon(config.layer_norm_epsilon));
        let projection = |inputs, outputs, spread| -> Result<Projection> {
            let (weight, bias) = (matrix([inputs, outputs], spread)?, Tensor::zeros([outputs], device)?);
            Ok(Projection { weight: Param::new(&weight), bias: Param::new(&bias) })
        };
        // Smaller where a block adds to the residual stream, so that its variance does not grow with the depth.
        let residual = SPREAD / (2.0 * config.n_layer as f64).sqrt();
        let block = |_| {
            let (c_attn, c_proj) = (projection(width, 3 * width, SPREAD)?, projection(width, width, residual)?);
            let attn = Attention { c_attn, c_proj, heads: config.n_head };
            let mlp = Mlp { c_fc: projection(width, inner, SPREAD)?, c_proj: projection(inner, width, residual)? };
            Ok(Block { ln_1: norm()?, attn, ln_2: norm()?, mlp, drop: Dropout::new(config.resid_pdrop)? })
        };
        let transformer = Transformer {
            wte: Embedding::from_weight(&matrix([config.vocab_size, width], SPREAD)?)?,
            wpe: Embedding::from_weight(&matrix([config.n_positions, width], SPREAD)?)?,
            drop: Dropout::new(config.embd_pdrop)?,
            h: (0..config.n_layer).map(block).collect::<Result<_>>()?,
            ln_f: norm()?,
        };
        Ok(Self { transformer, config: config.clone(), dtype: DType::F32, device: device.clone() })
    }

    /// The model's sizes and settings.
    pub fn config(&self) -> &Gpt2Config {
        &self.config
    }

    /// Sets the float type of the activations and logits. The weights stay f32.
    /// Training in f16 needs a [`LossScaler`](crate::optim::LossScaler).
    pub fn with_activations(self, dtype: DType) -> Result<Self> {
        if !dtype.is_float() || !self.device.supports(dtype) {
            let message = format!("activations cannot be {dtype} on {}", self.device);
            return Err(Error::invalid("Gpt2::with_activations", message));
        }
        Ok(Self { dtype, ..self })
    }

    /// Reads `tokens`, `[batch, time]`, after those that `cache` has seen, and gives the logits of the token to
    /// follow, `[batch, vocabulary]`. It records no gradient. If memory runs out, fewer tokens can follow.
    pub fn next_logits(&self, tokens: &Tensor, cache: &mut Gpt2Cache) -> Result<Tensor> {
        let time = self.check_tokens(tokens, cache.len())?;
        cache.check_room(tokens, self)?;
        cache.extend(time, |cache| no_grad(|| self.logits(&self.features(tokens, Some(cache))?.select(1, -1)?)))
    }

    /// The number of tokens in each row, if they fit after `seen` others.
    fn check_tokens(&self, tokens: &Tensor, seen: usize) -> Result<usize> {
        let context = self.config.n_positions;
        let message = match *tokens.shape() {
            [_, time] if seen + time > context => {
                format!("{} tokens are past the context length, {context}", seen + time)
            }
            [_, time] if time > 0 => return Ok(time),
            _ => format!("the tokens must be [batch, time], with one or more in a row, not {tokens:?}"),
        };
        Err(Error::invalid("Gpt2", message))
    }

    fn features(&self, tokens: &Tensor, mut cache: Option<&mut Gpt2Cache>) -> Result<Tensor> {
        let Transformer { wte, wpe, drop, h, ln_f } = &self.transformer;
        let start = cache.as_ref().map_or(0, |cache| cache.len());
        let positions = wpe.weight.value().slice(0, start..start + tokens.size(1)?)?;
        let mut x = drop.forward(&(wte.forward(tokens)? + positions)?.cast(self.dtype)?)?;
        for (layer, block) in h.iter().enumerate() {
            let attended = block.attn.forward(&block.ln_1.forward(&x)?, |queries, keys, values| match &mut cache {
                Some(cache) => cache.attend(layer, queries, keys, values),
                None => queries.attention(keys, values, AttentionOptions::new().causal(true)),
            })?;
            x = (x + block.drop.forward(&attended))?;
            let widened = block.mlp.c_fc.forward(&block.ln_2.forward(&x)?)?.gelu_tanh()?;
            x = (x + block.drop.forward(&block.mlp.c_proj.forward(&widened)?))?;
        }
        ln_f.forward(&x)
    }

    /// The output layer shares the token embedding's weight.
    fn logits(&self, features: &Tensor) -> Result<Tensor> {
        features.matmul(&self.transformer.wte.weight.value().cast(self.dtype)?.t()?)
    }
}

impl Layer for Gpt2 {
    fn forward(&self, tokens: &Tensor) -> Result<Tensor> {
        self.check_tokens(tokens, 0)?;
        self.logits(&self.features(tokens, None)?)
    }
}

impl Attention {
    /// `attend` takes queries, keys and values, each `[batch, heads, time, width / heads]`.
    fn forward(&self, x: &Tensor, attend: impl FnOnce(&Tensor, &Tensor, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let [batch, time, width] = x.dims()?;
        let by_head = self.c_attn.forward(x)?.reshape([batch, time, 3 * self.heads, width / self.heads])?;
        let [queries, keys, values] = by_head.transpose(1, 2)?.chunk(1)?;
        self.c_proj.forward(&attend(&queries, &keys, &values)?.transpose(1, 2)?.flatten(2)?)
    }
}

impl Layer for Projection {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.matmul(&self.weight.value().cast(x.dtype())?)? + self.bias.value().cast(x.dtype())
    }
}
