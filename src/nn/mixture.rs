//! A mixture of experts, and the routing of tokens to them.

use super::{GroupedLinear, Layer, Linear, module};
use crate::autograd::replay;
use crate::error::ensure;
use crate::tensor::call::named;
use crate::{DType, Device, Grouping, Result, Tensor};

/// Each token's experts, and how much each counts. No token is dropped. Gradient checkpointing keeps the first choice.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Routing {
    /// Its indices are `[…, k]`.
    pub grouping: Grouping,
    /// f32 `[…, k]`.
    pub weights: Tensor,
    logits: Tensor,
}

impl Routing {
    /// The `k` experts with the largest `logits`, `[…, experts]`. Their weights are a softmax over those `k`.
    #[track_caller]
    pub fn top_k(logits: &Tensor, k: usize) -> Result<Self> {
        named("Routing::top_k", &[logits], || {
            let experts = logits.size(-1)?;
            ensure!(
                (1..=experts).contains(&k) && experts <= 1 << 16,
                "k must be from 1 to the number of experts, at most 65536"
            );
            let logits = logits.cast(DType::F32)?;
            let indices = replay::decision(logits.detach().topk(-1, k)?.1);
            let weights = logits.gather(&indices, logits.rank() - 1)?.softmax(-1)?;
            Ok(Self { grouping: Grouping::of_valid(indices, experts), weights, logits })
        })
    }

    /// The same experts, whose weights are a softmax over all, and so sum to less than 1.
    pub fn without_renormalising(self) -> Result<Self> {
        let weights = self.logits.softmax(-1)?.gather(self.grouping.indices(), self.logits.rank() - 1)?;
        Ok(Self { weights, ..self })
    }

    /// The auxiliary loss of Switch Transformers: the number of experts, times the sum over them of the share of tokens that each
    /// got and its mean probability. It is `k` if they are used evenly, and more if not.
    pub fn balancing_loss(&self) -> Result<Tensor> {
        let experts = self.grouping.groups();
        let tokens = self.logits.len() / experts;
        let mean_probabilities = self.logits.softmax(-1)?.reshaped(&[tokens, experts])?.mean(0)?;
        mean_probabilities.gather(&self.grouping.flat()?, 0)?.sum(..)?.mul(experts as f64 / tokens as f64)
    }
}

/// A sparse feed-forward layer, from `[…, width]` to the same: a router sends each token to `k` experts, which are SwiGLU MLPs.
///
/// ```
/// # use tilegrad::{Device, Tensor, nn::MixtureOfExperts};
/// # let device = Device::cpu();
/// let mixture = MixtureOfExperts::new(16, 32, 8, 2, &device)?;
/// let (y, routing) = mixture.forward_with_routing(&Tensor::randn([4, 10, 16], &device)?)?;
/// let loss = y.square()?.mean(..)?.add(routing.balancing_loss()?.mul(0.01)?)?;
/// assert!(loss.backward()?.get(&mixture.router.weight).is_some());
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct MixtureOfExperts {
    /// It gives each expert's logit.
    pub router: Linear,
    /// Each expert's gate, and then its up projection.
    pub gate_up_proj: GroupedLinear,
    /// Each expert's down projection.
    pub down_proj: GroupedLinear,
    k: usize,
}
module!(MixtureOfExperts { router, gate_up_proj, down_proj, .. });

impl MixtureOfExperts {
    /// `experts` MLPs of `hidden` units each.
    #[track_caller]
    pub fn new(width: usize, hidden: usize, experts: usize, k: usize, device: &Device) -> Result<Self> {
        named("MixtureOfExperts::new", &[], || {
            ensure!((1..=experts).contains(&k), "k is {k}, and must be from 1 to the {experts} experts");
            Ok(Self {
                router: Linear::new(width, experts, device)?.without_bias().adapted_only_if_named(),
                gate_up_proj: GroupedLinear::new(experts, width, hidden.saturating_mul(2), device)?,
                down_proj: GroupedLinear::new(experts, hidden, width, device)?,
                k,
            })
        })
    }

    /// [`forward`](Layer::forward), and the routing for its [balancing loss](Routing::balancing_loss).
    pub fn forward_with_routing(&self, x: &Tensor) -> Result<(Tensor, Routing)> {
        let routing = Routing::top_k(&self.router.forward(&x.cast(DType::F32)?)?, self.k)?;
        let [gate, up] = self.gate_up_proj.forward(x, &routing.grouping)?.chunk(-1)?;
        // Weighted here, the down projection's result is not needed for any gradient.
        let weighted = gate.silu()?.mul(&up)?.mul(routing.weights.unsqueeze(-1)?)?.cast(up.dtype())?;
        Ok((self.down_proj.forward(&weighted, &routing.grouping)?.sum(-2)?, routing))
    }
}

impl Layer for MixtureOfExperts {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_with_routing(x).map(|(y, _)| y)
    }
}
