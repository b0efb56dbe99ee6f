//! Multi-head attention.

use super::adapter::affine;
use super::{Dropout, Layer, Linear, evaluated, module};
use crate::error::ensure;
use crate::tensor::call::{named, op};
use crate::{AttentionOptions, Device, Param, Result, Tensor};

/// Attention over `[batch, time, width]`: PyTorch's `MultiheadAttention` with `batch_first=True`.
/// As a [`Layer`] it is self-attention.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::{Layer, MultiHeadAttention}};
/// # let device = Device::cpu();
/// let attention = MultiHeadAttention::new(16, 4, &device)?.causal(true);
/// assert_eq!(attention.forward(&Tensor::randn([2, 5, 16], &device)?)?.shape(), [2, 5, 16]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
pub struct MultiHeadAttention {
    /// The projections of the queries, keys and values, `[3 * width, width]`.
    pub in_proj_weight: Param,
    /// `[3 * width]`.
    pub in_proj_bias: Option<Param>,
    /// The projection of the result.
    pub out_proj: Linear,
    dropout: Dropout,
    heads: usize,
    causal: bool,
}
module!(MultiHeadAttention { in_proj_weight, in_proj_bias, out_proj, dropout, .. });

impl MultiHeadAttention {
    /// A layer with no mask and no dropout. `heads` must divide `width`.
    #[track_caller]
    pub fn new(width: usize, heads: usize, device: &Device) -> Result<Self> {
        named("MultiHeadAttention::new", &[], || {
            ensure!(width > 0 && width.is_multiple_of(heads), "width {width} does not divide into {heads} heads");
            let mut out_proj = Linear::new(width, width, device)?;
            out_proj.bias = Some(Param::new(&Tensor::zeros([width], device)?));
            // Xavier's bound, for a fan-in and a fan-out that add up to four widths.
            let bound = (1.5 / width as f64).sqrt();
            let in_proj_weight = evaluated(Tensor::uniform([3 * width, width], -bound, bound, device))?;
            let in_proj_bias = Some(Param::new(&Tensor::zeros([3 * width], device)?));
            Ok(Self { in_proj_weight, in_proj_bias, out_proj, dropout: Dropout::new(0.0)?, heads, causal: false })
        })
    }

    /// Removes the biases of all four projections.
    #[must_use]
    pub fn without_bias(self) -> Self {
        Self { in_proj_bias: None, out_proj: self.out_proj.without_bias(), ..self }
    }

    /// Whether to apply a causal mask, aligned at the end: the last query sees every key, and each earlier query one
    /// fewer.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// In training, zeroes each attention weight with the given probability.
    pub fn dropout(self, probability: f64) -> Result<Self> {
        Ok(Self { dropout: self.dropout.with_probability(probability)?, ..self })
    }

    /// Attends from `queries` to `keys` and `values`.
    ///
    /// A [mask](AttentionOptions::visible) or a [bias](AttentionOptions::bias) broadcasts to
    /// `[batch, heads, queries, keys]`; [lengths](AttentionOptions::key_lengths) hide padding. The layer's own
    /// [`causal`](Self::causal) and [`dropout`](Self::dropout), if set, apply whatever `options` say.
    #[track_caller]
    pub fn attend(
        &self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        let given = [queries, keys, values];
        op("MultiHeadAttention", &given, || {
            ensure!(given.iter().all(|x| x.rank() == 3), "the inputs must be [batch, time, width]");
            let [queries, keys, values] = self.project(given)?;
            let options = if self.causal { options.causal(true) } else { options };
            let options = if self.dropout.rate() > 0.0 { options.dropout(self.dropout.rate()) } else { options };
            let mixed = queries.attention(&keys, &values, options)?;
            self.out_proj.forward(&mixed.transpose(1, 2)?.flatten(2)?)
        })
    }

    /// The queries, keys and values, each `[batch, heads, time, width / heads]`.
    fn project(&self, given: [&Tensor; 3]) -> Result<[Tensor; 3]> {
        let weight = self.in_proj_weight.value_for(given[0])?;
        let bias = self.in_proj_bias.as_ref().map(|bias| bias.value_for(given[0])).transpose()?;
        let by_head = |projected: Tensor, heads: usize| {
            let [batch, time, width] = projected.dims()?;
            projected.reshape([batch, time, heads, width / heads])?.transpose(1, 2)
        };
        // Self-attention takes one matmul for all three.
        if given.iter().all(|&x| std::ptr::eq(x, given[0])) {
            return by_head(affine(given[0], &weight, bias.as_ref())?, 3 * self.heads)?.chunk(1);
        }
        let weights = weight.chunk::<3>(0)?;
        let biases = bias.map(|bias| bias.chunk::<3>(0)).transpose()?;
        let one = |index: usize| {
            by_head(affine(given[index], &weights[index], biases.as_ref().map(|biases| &biases[index]))?, self.heads)
        };
        Ok([one(0)?, one(1)?, one(2)?])
    }
}

impl Layer for MultiHeadAttention {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.attend(x, x, x, AttentionOptions::new())
    }
}
