//! The optimisers' rules in tensor ops, one parameter at a time. `fast::update` does the same for many at once.
//!
//! Each value is the first operand of its replacement, which lets the planner write that over it.

use rustc_hash::FxHashMap;

use crate::tensor::fast::update::{Method, ParamState, SharedTerms, Update};
use crate::{DType, Device, Result, Tensor};

/// The next state of each of `updates`, which are on one device. None has a copy.
pub fn apply(method: Method, step: SharedTerms, updates: &[Update]) -> Result<Vec<ParamState>> {
    let mut corrections = FxHashMap::default();
    let next = |update: &Update| {
        let Update { state: old, rate, weight_decay, .. } = update;
        let mut value = old.value.cast(DType::F32)?;
        let mut gradient = product(&update.gradient, step.factor)?;
        match method {
            _ if *weight_decay == 0.0 => {}
            Method::Adam { decoupled: true, .. } => value = value.mul(1.0 - rate * weight_decay)?,
            _ => gradient = gradient.add(value.mul(*weight_decay))?,
        }
        let (change, moments) = match (method, &old.moments[..]) {
            (Method::Adam { betas: [first, second], epsilon, .. }, [mean, square]) => {
                let mean = mean.mul(first)?.add(&gradient * (1.0 - first))?;
                let square = square.mul(second)?.add(gradient.square()? * (1.0 - second))?;
                let correct = || corrected(*rate, epsilon, [first, second], step, value.device());
                let [rate, floor] = match step.skipped {
                    // They take a dispatch, so parameters with one rate share them.
                    Some(_) => corrections.entry(rate.to_bits()).or_insert_with(correct).clone()?,
                    None => correct()?,
                };
                ((mean.mul(rate)? / square.sqrt()?.add(floor))?, vec![mean, square])
            }
            (Method::Sgd { momentum, nesterov }, [velocity]) => {
                let velocity = velocity.mul(momentum)?.add(&gradient)?;
                let direction = if nesterov { gradient.add(velocity.mul(momentum))? } else { velocity.clone() };
                (direction.mul(*rate)?, vec![velocity])
            }
            _ => (gradient.mul(*rate)?, Vec::new()),
        };
        let kept = |old: &Tensor, new: Tensor| unless(step.overflowed, old, new.cast(old.dtype())?);
        let moments = old.moments.iter().zip(moments).map(|(old, new)| kept(old, new)).collect::<Result<_>>()?;
        Ok(ParamState { value: kept(&old.value, value.sub(change)?)?, moments, copy: None })
    };
    updates.iter().map(next).collect()
}

/// `old` if the step has `overflowed`, and otherwise `new`. Neither's tape is kept, which would hold the old value.
pub fn unless(overflowed: Option<&Tensor>, old: &Tensor, new: Tensor) -> Result<Tensor> {
    overflowed.map_or_else(|| Ok(new.detach()), |flag| flag.where_cond(old.detach(), new.detach()))
}

/// Adam's rate and epsilon, corrected for both moments' bias after the steps that were really taken.
fn corrected(rate: f64, epsilon: f64, betas: [f64; 2], step: SharedTerms, device: &Device) -> Result<[Tensor; 2]> {
    let Some(skipped) = step.skipped else {
        let [first, second] = betas.map(|beta| 1.0 - libm::pow(beta, step.steps.into()));
        let factors = [rate * second.sqrt() / first, epsilon * second.sqrt()];
        return Ok(factors.map(|factor| Tensor::constant(factor, DType::F32, &[], device)));
    };
    let steps = (step.steps - skipped)?.maximum(1)?;
    let [first, second] = betas.map(|beta| steps.mul(libm::log(beta))?.expm1()?.neg());
    let root = second?.sqrt()?;
    Ok([root.mul(rate)?.div(first)?, root.mul(epsilon)?])
}

/// `raw * factor`, in f32.
pub fn product(raw: &Tensor, factor: Option<&Tensor>) -> Result<Tensor> {
    factor.map_or_else(|| raw.cast(DType::F32), |factor| raw.mul(factor))
}
