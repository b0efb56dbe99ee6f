//! Fused multi-tensor optimiser steps: one dispatch updates as many tensors as the GPU can bind.

mod restore;
mod squares;

use std::sync::LazyLock;

pub use restore::restore_if;
pub use squares::sums_of_squares;

use super::{HandWritten, Launcher, hardware};
use crate::gpu::Hardware;
use crate::{DType, Result, Tensor};

static UPDATE: HandWritten = HandWritten {
    name: "update",
    shader: include_str!("../../../../shaders/update.wgsl"),
    is_tiled: false,
    on_cpu: None,
};

/// The elements that an invocation updates.
const PER_INVOCATION: usize = 8;
/// The most tensors in a launch.
const MAX_TENSORS: usize = 64;

#[derive(Clone, Copy, Debug)]
pub enum Method {
    Sgd { momentum: f64, nesterov: bool },
    Adam { betas: [f64; 2], epsilon: f64, decoupled: bool },
}

/// A parameter's state. A step computes the next one.
#[derive(Clone)]
pub struct ParamState {
    pub value: Tensor,
    pub moments: Vec<Tensor>,
    /// The value as f16, if the model asks for that at each step.
    pub copy: Option<Tensor>,
}

/// One parameter's part of a step.
#[derive(Clone)]
pub struct Update {
    pub state: ParamState,
    /// Still to be multiplied by the step's factor.
    pub gradient: Tensor,
    pub rate: f64,
    pub weight_decay: f64,
}

/// The terms of a step that parameters with the same step counts share. The tensors are scalars.
#[derive(Clone, Copy)]
pub struct SharedTerms<'a> {
    pub factor: Option<&'a Tensor>,
    pub overflowed: Option<&'a Tensor>,
    /// The number of steps, including this one and any that were skipped.
    pub steps: i32,
    /// How many of them a loss scaler has skipped, which only the device knows.
    pub skipped: Option<&'a Tensor>,
}

/// What the shaders call one tensor's bindings and words.
struct Names {
    value: String,
    moments: [String; 2],
    copy: String,
    gradient: String,
    len: String,
    end: String,
    rate: String,
    decay: String,
}

static NAMES: LazyLock<[Names; MAX_TENSORS]> = LazyLock::new(|| {
    std::array::from_fn(|index| {
        let [value, mean, square, copy, gradient, len, end, rate, decay] =
            ["value", "mean", "square", "copy", "gradient", "len", "end", "rate", "decay"]
                .map(|x| format!("{x}{index}"));
        Names { value, moments: [mean, square], copy, gradient, len, end, rate, decay }
    })
});

/// The GPU, if these kernels apply to `tensor`. Where a dispatch is cheap, the fuser's kernels are used instead.
pub fn serves(tensor: &Tensor) -> Option<&Hardware> {
    let bytes = tensor.len() as u64 * DType::F32.bytes();
    hardware(tensor.device())
        .filter(|Hardware { can, policy, .. }| policy.costly_dispatches && (1..=can.window_bytes()).contains(&bytes))
}

/// How many of `count` tensors go in each launch, if at most `most` fit. Equal launches can often share one pipeline.
fn per_launch(count: usize, most: usize) -> Option<usize> {
    (most > 0).then(|| count.div_ceil(count.div_ceil(most.min(MAX_TENSORS))))
}

/// The tensor as contiguous row-major elements in a buffer.
fn contiguous(tensor: &Tensor) -> Result<Tensor> {
    if tensor.layout().is_contiguous() { tensor.in_buffer() } else { tensor.detach().copy() }
}

/// The next state of each of `updates`, which are alike in device, dtype and whether they have an f16 copy.
/// `None` if the kernel does not serve them.
pub fn apply(method: Method, step: SharedTerms, updates: &[Update]) -> Result<Option<Vec<ParamState>>> {
    let Some(ParamState { value, moments, copy }) = updates.first().map(|first| &first.state) else { return Ok(None) };
    let Some(Hardware { can, .. }) = serves(value) else { return Ok(None) };
    let adam = matches!(method, Method::Adam { .. });
    let has_copy = copy.is_some();
    let scalars =
        [("factor", step.factor), ("overflowed", step.overflowed), ("skipped", step.skipped.filter(|_| adam))];
    let bound = |(name, scalar): (&'static str, Option<&Tensor>)| Some(scalar?.in_buffer().map(|x| (name, x)));
    let scalars = scalars.into_iter().filter_map(bound).collect::<Result<Vec<_>>>()?;
    let room = can.storage_buffers.saturating_sub(scalars.len()) / (2 + moments.len() + usize::from(has_copy));
    let Some(per_launch) = per_launch(updates.len(), room) else { return Ok(None) };

    let mut states = Vec::with_capacity(updates.len());
    for updates in updates.chunks(per_launch) {
        let mut launcher = Launcher::new(&UPDATE, value.device());
        launcher.set("THREADS", can.threads).set("PER_INVOCATION", PER_INVOCATION).set("TENSORS", updates.len());
        launcher.set("ADAM", adam).set("MOMENTS", moments.len());
        launcher.set("COPIES", has_copy);
        launcher.set("FACTORED", step.factor.is_some()).set("GUARDED", step.overflowed.is_some());
        launcher.set("COUNTS_SKIPS", adam && step.skipped.is_some());
        for (name, scalar) in &scalars {
            launcher.read(*name, scalar, 1);
        }
        method.set_params(&mut launcher, step.steps);
        let mut groups = 0;
        for (update, names) in updates.iter().zip(&*NAMES) {
            groups += update.gradient.len().div_ceil(can.threads * PER_INVOCATION);
            update.bind(launcher.word(&*names.end, groups), names)?;
        }
        let Some(outputs) = launcher.run(groups)? else { return Ok(None) };
        states.extend(outputs.chunks(outputs.len() / updates.len()).map(|own| ParamState {
            value: own[0].clone(),
            moments: own[1..=moments.len()].to_vec(),
            copy: own.get(1 + moments.len()).cloned(),
        }));
    }
    Ok(Some(states))
}

impl Method {
    fn set_params(self, launcher: &mut Launcher, steps: i32) {
        match self {
            Self::Sgd { momentum, nesterov } => {
                launcher.word("decoupled", 0).float("momentum", momentum).word("nesterov", nesterov);
            }
            Self::Adam { betas: [beta1, beta2], epsilon, decoupled } => {
                // A beta of 0 has no finite logarithm.
                let log = |beta: f64| libm::log(beta).max(-100.0);
                launcher.word("decoupled", decoupled).word("steps", steps).float("epsilon", epsilon);
                launcher.float("first", beta1).float("first_rest", 1.0 - beta1).float("log_first", log(beta1));
                launcher.float("second", beta2).float("second_rest", 1.0 - beta2).float("log_second", log(beta2));
            }
        }
    }
}

impl Update {
    fn bind(&self, launcher: &mut Launcher, names: &'static Names) -> Result<()> {
        launcher.word(&*names.len, self.gradient.len());
        launcher.float(&*names.rate, self.rate).float(&*names.decay, self.weight_decay);
        launcher.read(&*names.gradient, &contiguous(&self.gradient)?, 1);
        launcher.overwrite(&*names.value, &self.state.value, 1)?;
        let copy = self.state.copy.iter().map(|copy| (copy, &names.copy));
        for (tensor, name) in self.state.moments.iter().zip(&names.moments).chain(copy) {
            launcher.overwrite(&**name, tensor, 1)?;
        }
        Ok(())
    }
}
