//! A layer's routed experts, each of which is a gated MLP.

use super::mlp::Activation;
use super::precision::Precision;
use crate::io::Config;
use crate::models::Start;
use crate::nn::{GroupedLinear, Module, Routing, Visitor};
use crate::{DType, Param, Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub struct ExpertsConfig {
    pub count: usize,
    /// How many each token goes to.
    pub top_k: usize,
    pub intermediate_size: usize,
    pub kind: ExpertKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExpertKind {
    /// The first half of the projection is the gate.
    Gated(Activation),
    /// gpt-oss's: the gate's features alternate with the others. It has biases, and its weights are transposed.
    ClampedSwiglu { alpha: f64, limit: f64 },
}

#[derive(Debug)]
pub struct Experts {
    gate_up_proj: GroupedLinear,
    down_proj: GroupedLinear,
    biases: Option<Biases>,
    kind: ExpertKind,
}

#[derive(Debug)]
struct Biases {
    gate_up: Param,
    down: Param,
}

impl ExpertsConfig {
    pub fn checked(self, config: &Config) -> Result<Self> {
        const MAX_EXPERTS: usize = 1 << 12;
        let Self { count, top_k, .. } = self;
        if top_k > count {
            return Err(config.error(format_args!("it sends each token to {top_k} experts, and has only {count}")));
        }
        if count > MAX_EXPERTS {
            return Err(config.error(format_args!("it has {count} experts, and at most {MAX_EXPERTS} are supported")));
        }
        Ok(self)
    }
}

impl Experts {
    pub fn new(config: &ExpertsConfig, hidden_size: usize, start: Start) -> Result<Self> {
        let &ExpertsConfig { count, intermediate_size, kind, .. } = config;
        let both = intermediate_size.saturating_mul(2);
        let is_gpt_oss = matches!(kind, ExpertKind::ClampedSwiglu { .. });
        let stack = |inputs: usize, outputs: usize| match is_gpt_oss {
            true => start.experts([count, inputs, outputs]).map(GroupedLinear::transposed),
            false => start.experts([count, outputs, inputs]),
        };
        let bias = |outputs: usize| start.in_f32().zeros(&[count, outputs]).map(|zeros| Param::new(&zeros));
        Ok(Self {
            gate_up_proj: stack(hidden_size, both)?,
            down_proj: stack(intermediate_size, hidden_size)?,
            biases: if is_gpt_oss { Some(Biases { gate_up: bias(both)?, down: bias(hidden_size)? }) } else { None },
            kind,
        })
    }

    /// The sum of each token's experts, by these `weights`.
    pub fn forward(&self, x: &Tensor, routing: &Routing, weights: &Tensor, precision: Precision) -> Result<Tensor> {
        let grouping = &routing.grouping;
        let weights = weights.unsqueeze(-1)?;
        let mut both =
            precision.input(x)?.through_experts(&self.gate_up_proj, grouping)?.expensive().cast(DType::F32)?;
        if let Some(biases) = &self.biases {
            both = both.add(biases.gate_up.value().take(0, grouping.indices()))?;
        }
        // Weighted here, the down projection's result is not needed for any gradient.
        let gated = precision.input(&self.gate(&both)?.mul(&weights)?)?;
        let mut each = gated.through_experts(&self.down_proj, grouping)?.cast(DType::F32)?;
        if let Some(biases) = &self.biases {
            each = each.add(biases.down.value().take(0, grouping.indices())?.mul(&weights))?;
        }
        each.sum(-2)
    }

    fn gate(&self, both: &Tensor) -> Result<Tensor> {
        match self.kind {
            ExpertKind::Gated(activation) => {
                let [gate, up] = both.chunk(-1)?;
                activation.apply(&gate)?.mul(up)
            }
            ExpertKind::ClampedSwiglu { alpha, limit } => {
                let gate = both.slice_step(-1, 0.., 2)?.minimum(limit)?;
                let up = both.slice_step(-1, 1.., 2)?.clamp(-limit, limit)?;
                gate.mul(gate.mul(alpha)?.sigmoid())?.mul(up.add(1))
            }
        }
    }
}

impl Module for Experts {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child("gate_up_proj", &self.gate_up_proj);
        visitor.child("down_proj", &self.down_proj);
        if let Some(biases) = &self.biases {
            visitor.child("gate_up_proj_bias", &biases.gate_up);
            visitor.child("down_proj_bias", &biases.down);
        }
    }
}
