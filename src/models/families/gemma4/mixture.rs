//! Gemma 4's routed experts, which run beside the dense MLP. Each of the two has its own norms.

use super::super::parts::{CommonConfig, Experts, ExpertsConfig, Precision, new_router};
use crate::models::Start;
use crate::nn::{Layer, Linear, RmsNorm, Routing, module};
use crate::{KeepDims, Param, Result, Tensor};

#[derive(Debug)]
pub struct Gemma4Mixture {
    router: Router,
    experts: Experts,
    post_feedforward_layernorm_1: RmsNorm,
    pre_feedforward_layernorm_2: RmsNorm,
    post_feedforward_layernorm_2: RmsNorm,
}
module!(Gemma4Mixture {
    router,
    experts,
    post_feedforward_layernorm_1,
    pre_feedforward_layernorm_2,
    post_feedforward_layernorm_2
});

#[derive(Debug)]
struct Router {
    proj: Linear,
    scale: Param,
    per_expert_scale: Param,
    top_k: usize,
    epsilon: f64,
}
module!(Router { proj, scale, per_expert_scale, .. });

impl Gemma4Mixture {
    pub fn new(config: &ExpertsConfig, common: &CommonConfig, start: Start) -> Result<Self> {
        let &CommonConfig { hidden_size, norm, .. } = common;
        let ones = |len: usize| Tensor::ones([len], start.device).map(|ones| Param::new(&ones));
        Ok(Self {
            router: Router {
                proj: new_router(hidden_size, config.count, false, start)?,
                scale: ones(hidden_size)?,
                per_expert_scale: ones(config.count)?,
                top_k: config.top_k,
                epsilon: norm.epsilon,
            },
            experts: Experts::new(config, hidden_size, start)?,
            post_feedforward_layernorm_1: norm.build(hidden_size, start)?,
            pre_feedforward_layernorm_2: norm.build(hidden_size, start)?,
            post_feedforward_layernorm_2: norm.build(hidden_size, start)?,
        })
    }

    /// The `dense` MLP's result, and the experts' for the residual stream `x`.
    pub fn add_to(&self, dense: &Tensor, x: &Tensor, precision: Precision) -> Result<Tensor> {
        let routing = self.router.route(x)?;
        let weights = routing.weights.mul(self.router.per_expert_scale.value().take(0, routing.grouping.indices()))?;
        let routed =
            self.experts.forward(&self.pre_feedforward_layernorm_2.forward(x)?, &routing, &weights, precision)?;
        self.post_feedforward_layernorm_1.forward(dense)?.add(self.post_feedforward_layernorm_2.forward(&routed))
    }
}

impl Router {
    fn route(&self, x: &Tensor) -> Result<Routing> {
        let normalised = x.mul(x.square()?.mean(KeepDims(-1))?.add(self.epsilon)?.rsqrt())?;
        let scaled = normalised.mul(self.scale.value())?.div((x.size(-1)? as f64).sqrt())?;
        Routing::top_k(&self.proj.forward(&scaled)?, self.top_k)
    }
}
