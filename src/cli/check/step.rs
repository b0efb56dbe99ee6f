//! Probes of the kernels of a training step: optimisers and batch normalisation.

use super::probes::{Probe, ProbeGroup, Results, probe};
use crate::nn::{BatchNorm, Layer, Module};
use crate::optim::{Adam, AdamW, LossScaler, Optimizer, Sgd};
use crate::{DType, Param, Tensor};

pub const GROUPS: &[ProbeGroup] = &[
    ProbeGroup { name: "training steps", dtype: DType::F32, probes: || steps(DType::F32) },
    ProbeGroup { name: "f16 training steps", dtype: DType::F16, probes: || steps(DType::F16) },
];

type MakeOptimizer = fn(Vec<Param>) -> Box<dyn Optimizer>;

fn steps(dtype: DType) -> Vec<Probe> {
    let optimisers: [(&str, MakeOptimizer); 3] = [
        ("SGD", |params| Box::new(Sgd::new(params, 0.5).momentum(0.9).nesterov(true).weight_decay(0.1))),
        ("Adam", |params| Box::new(Adam::new(params, 0.1).epsilon(1e-3).weight_decay(0.1))),
        ("AdamW", |params| Box::new(AdamW::new(params, 0.1).epsilon(1e-3))),
    ];
    let update =
        |(name, make): (&str, MakeOptimizer)| probe(name, [&[70, 301], &[5], &[]], move |x| trained(x, make, dtype));
    let norms = [
        probe("batch norm", [&[5, 3, 9, 7]], move |[x]| normalised(x, dtype)),
        probe("batch norm, channels last", [&[6, 7, 7, 72]], move |[x]| normalised(&x.permute([0, 3, 1, 2])?, dtype)),
        probe("batch norm of rows", [&[300, 5]], move |[x]| normalised(x, dtype)),
    ];
    optimisers.into_iter().map(update).chain(norms).collect()
}

/// The weights after three clipped steps, of which the second overflows.
fn trained(values: &[Tensor], make: MakeOptimizer, dtype: DType) -> Results {
    let params: Vec<Param> = values.iter().map(Param::new).collect();
    let mut optimizer = make(params.clone());
    let scaler = LossScaler::new(values[0].device())?;
    for factor in [0.25, f32::INFINITY, -0.125] {
        let term = |(param, value): (&Param, &Tensor)| param.value_as(dtype)?.mul(value)?.sum(..);
        let terms = params.iter().zip(values).map(term).collect::<Results>()?;
        let mut gradients = scaler.backward(&Tensor::stack(&terms, 0)?.sum(..)?.mul(factor)?)?;
        gradients.clip_norm(10.0)?;
        scaler.step(&mut optimizer, gradients)?;
    }
    params.iter().flat_map(|param| [Ok(param.value()), param.value_as(dtype)]).collect()
}

/// A batch norm layer's output and gradients, and its running statistics after that pass and a skipped step.
fn normalised(x: &Tensor, dtype: DType) -> Results {
    let norm = BatchNorm::new(x.size(1)?, x.device())?;
    let scaler = LossScaler::new(x.device())?;
    let dy = x.mul(5)?.cos()?;
    let x = x.add(3)?.cast(dtype)?.with_grad()?;
    let y = norm.forward(&x)?;
    let gradients = y.mul(dy)?.sum(..)?.backward()?;
    let skipped = scaler.backward(&norm.forward(&x)?.sum(..)?.mul(f32::NAN)?)?;
    scaler.step(&mut Sgd::new(norm.parameters(), 0.1), skipped)?;
    let found = [gradients.wrt(&x), gradients.get(&norm.weight), gradients.get(&norm.bias)].into_iter().flatten();
    Ok(found.cloned().chain([y]).chain(norm.state_dict().into_values()).collect())
}
