//! Multi-head attention.

use super::linear::affine;
use super::{Layer, Linear, evaluated, module, value_for};
use crate::error::ensure;
use crate::layout::broadcast_shapes;
use crate::tensor::call::{named, op};
use crate::{DType, Device, Param, Result, Tensor};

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
#[derive(Clone, Debug)]
pub struct MultiHeadAttention {
    /// The projections of the queries, keys and values, `[3 * width, width]`.
    pub in_proj_weight: Param,
    /// `[3 * width]`.
    pub in_proj_bias: Param,
    /// The projection of the result.
    pub out_proj: Linear,
    heads: usize,
    causal: bool,
}
module!(MultiHeadAttention { in_proj_weight, in_proj_bias, out_proj });

impl MultiHeadAttention {
    /// A layer in which every query sees every key. `heads` must divide `width`.
    pub fn new(width: usize, heads: usize, device: &Device) -> Result<Self> {
        named("MultiHeadAttention::new", &[], || {
            ensure!(width > 0 && width.is_multiple_of(heads), "width {width} does not divide into {heads} heads");
            let mut out_proj = Linear::new(width, width, device)?;
            out_proj.bias = Some(Param::new(&Tensor::zeros([width], device)?));
            // Xavier's bound, for a fan-in and a fan-out that add up to four widths.
            let bound = (1.5 / width as f64).sqrt();
            let in_proj_weight = evaluated(Tensor::uniform([3 * width, width], -bound, bound, device))?;
            let in_proj_bias = Param::new(&Tensor::zeros([3 * width], device)?);
            Ok(Self { in_proj_weight, in_proj_bias, out_proj, heads, causal: false })
        })
    }

    /// Whether the last query sees every key, and each earlier query one fewer.
    #[must_use]
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Attends from `queries` to `keys` and `values`.
    ///
    /// `hidden` is true where a query must not see a key, and broadcasts to `[batch, heads, queries, keys]`: padding
    /// is `[batch, 1, 1, keys]`. With it the whole matrix of scores is held; without it memory is linear in the length.
    #[track_caller]
    pub fn attend(&self, queries: &Tensor, keys: &Tensor, values: &Tensor, hidden: Option<&Tensor>) -> Result<Tensor> {
        let given: Vec<&Tensor> = [queries, keys, values].into_iter().chain(hidden).collect();
        op("MultiHeadAttention", &given, || {
            ensure!(given[..3].iter().all(|x| x.rank() == 3), "the inputs must be [batch, time, width]");
            let weights: [Tensor; 3] = value_for(&self.in_proj_weight, queries)?.chunk(0)?;
            let biases: [Tensor; 3] = value_for(&self.in_proj_bias, queries)?.chunk(0)?;
            let by_head = |place: usize| {
                let projected = affine(given[place], &weights[place], Some(&biases[place]))?;
                let [batch, time, width] = projected.dims()?;
                projected.reshape([batch, time, self.heads, width / self.heads])?.transpose(1, 2)
            };
            let (queries, keys, values) = (by_head(0)?, by_head(1)?, by_head(2)?);
            let mixed = match hidden {
                Some(hidden) => self.weights(&queries, &keys, hidden)?.matmul(&values)?,
                None => queries.attention(&keys, &values, self.causal)?,
            };
            self.out_proj.forward(&mixed.transpose(1, 2)?.flatten(2)?)
        })
    }

    fn weights(&self, queries: &Tensor, keys: &Tensor, hidden: &Tensor) -> Result<Tensor> {
        let scores = queries.matmul_transposed(keys, false, true)?.cast(DType::F32)?;
        let fits = broadcast_shapes(hidden.shape(), scores.shape()).as_deref() == Some(scores.shape());
        ensure!(fits && hidden.dtype() == DType::Bool, "the mask must be bool and broadcast to {:?}", scores.shape());
        let [_, _, rows, columns] = scores.dims()?;
        let mut hidden = hidden.clone();
        if self.causal {
            let future =
                Tensor::full([rows, columns], true, scores.device())?.triu(columns as i32 - rows as i32 + 1)?;
            hidden = hidden.logical_or(future)?;
        }
        // A finite floor and a second selection give a query that sees nothing zeros, not NaN.
        let scores = hidden.where_cond(f32::MIN, scores / (queries.size(-1)? as f64).sqrt())?;
        hidden.where_cond(0, scores.softmax(-1))?.cast(queries.dtype())
    }
}

impl Layer for MultiHeadAttention {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.attend(x, x, x, None)
    }
}
