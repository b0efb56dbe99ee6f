//! The optimisers' rules in tensor ops, one parameter at a time. `fast::update` does the same for many at once.
//!
//! Each value is the first operand of its replacement, which lets the planner write that over it.

use rustc_hash::FxHashMap;

use crate::tensor::fast::update::{Method, ParamState, SharedTerms, Update};
use crate::{DType, Device, Result, Tensor};

/// The next state of each of `updates`, which are on one device. No f16 copies are made.
pub fn apply(method: Method, step: SharedTerms, updates: &[Update]) -> Result<Vec<ParamState>> {
    let mut corrections = FxHashMap::default();
    let next = |update: &Update| {
        let Update { state: old, rate, weight_decay, .. } = update;
        let mut value = old.value.cast(DType::F32)?;
        let mut gradient = scaled(&update.gradient, step.factor)?;
        match method {
            _ if *weight_decay == 0.0 => {}
            Method::Adam { decoupled: true, .. } => value = value.mul(1.0 - rate * weight_decay)?,
            _ => gradient = gradient.add(value.mul(*weight_decay))?,
        }
        let (change, moments) = match (method, &old.moments[..]) {
            (Method::Adam { betas: [beta1, beta2], epsilon, .. }, [mean, square]) => {
                let mean = mean.mul(beta1)?.add(&gradient * (1.0 - beta1))?;
                let square = square.mul(beta2)?.add(gradient.square()? * (1.0 - beta2))?;
                let correct = || corrected(*rate, epsilon, [beta1, beta2], step, value.device());
                let [rate, corrected_epsilon] = match step.skipped {
                    // The bias corrections take a dispatch, so parameters with one rate share them.
                    Some(_) => corrections.entry(rate.to_bits()).or_insert_with(correct).clone()?,
                    None => correct()?,
                };
                ((mean.mul(rate)? / square.sqrt()?.add(corrected_epsilon))?, vec![mean, square])
            }
            (Method::Sgd { momentum, nesterov }, [velocity]) => {
                let velocity = velocity.mul(momentum)?.add(&gradient)?;
                let direction = if nesterov { gradient.add(velocity.mul(momentum))? } else { velocity.clone() };
                (direction.mul(*rate)?, vec![velocity])
            }
            _ => (gradient.mul(*rate)?, Vec::new()),
        };
        let kept = |old: &Tensor, new: Tensor| unless_overflowed(step.overflowed, old, new.cast(old.dtype())?);
        let moments = old.moments.iter().zip(moments).map(|(old, new)| kept(old, new)).collect::<Result<_>>()?;
        Ok(ParamState { value: kept(&old.value, value.sub(change)?)?, moments, copy: None })
    };
    updates.iter().map(next).collect()
}

/// `old` if the step has `overflowed`, and otherwise `new`. Neither's tape is kept, which would hold the old value.
pub fn unless_overflowed(overflowed: Option<&Tensor>, old: &Tensor, new: Tensor) -> Result<Tensor> {
    overflowed.map_or_else(|| Ok(new.detach()), |flag| flag.where_cond(old.detach(), new.detach()))
}

/// Adam's rate and epsilon, with both bias corrections folded in. Skipped steps do not count.
fn corrected(rate: f64, epsilon: f64, betas: [f64; 2], step: SharedTerms, device: &Device) -> Result<[Tensor; 2]> {
    let Some(skipped) = step.skipped else {
        let [correction1, correction2] = betas.map(|beta| 1.0 - libm::pow(beta, step.steps.into()));
        let factors = [rate * correction2.sqrt() / correction1, epsilon * correction2.sqrt()];
        return Ok(factors.map(|factor| Tensor::constant(factor, DType::F32, &[], device)));
    };
    let steps = (step.steps - skipped)?.maximum(1)?;
    let [correction1, correction2] = betas.map(|beta| steps.mul(libm::log(beta))?.expm1()?.neg());
    let root = correction2?.sqrt()?;
    Ok([root.mul(rate)?.div(correction1)?, root.mul(epsilon)?])
}

/// `raw * factor`, in f32.
pub fn scaled(raw: &Tensor, factor: Option<&Tensor>) -> Result<Tensor> {
    factor.map_or_else(|| raw.cast(DType::F32), |factor| raw.mul(factor))
}
