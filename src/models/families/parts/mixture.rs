//! A sparse feed-forward network: a router, the experts that it picks from, and perhaps one that every token gets.

use super::experts::{ExpertKind, Experts, ExpertsConfig};
use super::mlp::{Mlp, MlpConfig};
use super::precision::Precision;
use crate::models::Start;
use crate::nn::{Layer, Linear, Module, Routing, Visitor};
use crate::{Result, Tensor};

#[derive(Clone, Copy, Debug)]
pub struct MixtureConfig {
    pub names: MixtureNames,
    pub experts: ExpertsConfig,
    /// Whether the weights of a token's experts sum to 1.
    pub renormalises: bool,
    /// Its output is scaled by a gate of its own.
    pub shared_expert: Option<MlpConfig>,
}

/// What `transformers` calls it in a block, and its router.
#[derive(Clone, Copy, Debug)]
pub struct MixtureNames {
    pub layer: &'static str,
    pub router: &'static str,
}

#[derive(Debug)]
pub struct Mixture {
    router: Linear,
    experts: Experts,
    shared: Option<SharedExpert>,
    pub config: MixtureConfig,
}

#[derive(Debug)]
struct SharedExpert {
    mlp: Mlp,
    gate: Linear,
}

/// Whether a parameter is one that a mixture keeps in f32, since its routing is so sensitive or it is no matrix.
pub fn is_exact_in_a_mixture(name: &str) -> bool {
    const ENDINGS: [&str; 5] =
        [".gate.weight", ".router.weight", ".router.proj.weight", ".shared_expert_gate.weight", "_proj_bias"];
    ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// A layer in f32 that gives logits to route by. It gets no adapter by default, so the experts stay balanced as they were trained.
pub fn new_router(inputs: usize, outputs: usize, has_bias: bool, start: Start) -> Result<Linear> {
    start.in_f32().linear(inputs, outputs, has_bias).map(Linear::adapted_only_if_named)
}

impl Mixture {
    pub fn new(config: &MixtureConfig, hidden_size: usize, start: Start) -> Result<Self> {
        let has_bias = matches!(config.experts.kind, ExpertKind::ClampedSwiglu { .. });
        let shared = |mlp: MlpConfig| -> Result<_> {
            Ok(SharedExpert {
                mlp: Mlp::new(&mlp, hidden_size, start)?,
                gate: new_router(hidden_size, 1, false, start)?,
            })
        };
        Ok(Self {
            router: new_router(hidden_size, config.experts.count, has_bias, start)?,
            experts: Experts::new(&config.experts, hidden_size, start)?,
            shared: config.shared_expert.map(shared).transpose()?,
            config: *config,
        })
    }

    pub fn forward(&self, x: &Tensor, precision: Precision) -> Result<Tensor> {
        let mut routing = Routing::top_k(&self.router.forward(x)?, self.config.experts.top_k)?;
        if !self.config.renormalises {
            routing = routing.without_renormalising()?;
        }
        let routed = self.experts.forward(x, &routing, &routing.weights, precision)?;
        let Some(SharedExpert { mlp, gate }) = &self.shared else { return Ok(routed) };
        routed.add(mlp.forward(x, precision)?.mul(gate.forward(x)?.sigmoid()))
    }
}

impl Module for Mixture {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.child(self.config.names.router, &self.router);
        visitor.child("experts", &self.experts);
        if let Some(shared) = &self.shared {
            visitor.child("shared_expert", &shared.mlp);
            visitor.child("shared_expert_gate", &shared.gate);
        }
    }
}
