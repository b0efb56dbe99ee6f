//! What can be done to gradients between `backward` and a step.

use rustc_hash::FxHashSet;

use super::grouped;
use crate::autograd::{Rollback, eval_with_state};
use crate::error::ensure;
use crate::fast::update;
use crate::tensor::call::named;
use crate::tensor::tape::Step;
use crate::{DType, Gradients, Param, Result, Tensor};

/// Keeps a norm of zero from dividing, as in PyTorch.
const NORM_FLOOR: f64 = 1e-6;

impl Gradients {
    /// The Euclidean norm of all the parameters' gradients together, as an f32 scalar.
    #[track_caller]
    pub fn norm(&self) -> Result<Tensor> {
        named("Gradients::norm", &[], || {
            if let Some(norm) = &*self.norm.lock() {
                return Ok(norm.clone());
            }
            let (raw, factor) = self.raw_and_factor();
            let of_params: Vec<&Tensor> = raw.iter().filter(|(id, _)| Step::is_param(**id)).map(|(_, x)| x).collect();
            ensure!(!of_params.is_empty(), "no parameter has a gradient");
            let norm = named("Gradients::norm", &of_params, || sum_of_squares(&of_params, factor.as_ref())?.sqrt())?;
            Ok(self.norm.lock().insert(norm).clone())
        })
    }

    /// Scales the gradients down so that their [`norm`](Self::norm) is at most `max`. Nothing is read back.
    #[track_caller]
    pub fn clip_norm(&mut self, max: f64) -> Result<()> {
        named("Gradients::clip_norm", &[], || {
            ensure!(max > 0.0, "the norm must be positive, not {max}");
            let factor = (max / self.norm()?.add(NORM_FLOOR)?)?.minimum(1)?;
            self.multiply(factor)
        })
    }

    /// Multiplies every gradient by `factor`.
    #[track_caller]
    pub fn scale(&mut self, factor: f64) -> Result<()> {
        named("Gradients::scale", &[], || {
            let (raw, _) = self.raw_and_factor();
            let Some(device) = raw.values().next().map(Tensor::device) else { return Ok(()) };
            if raw.values().all(|gradient| gradient.device() == device) {
                return self.multiply(Tensor::constant(factor, DType::F32, &[], device));
            }
            let scaled = self.by_leaf().iter().map(|(&id, gradient)| Ok((id, gradient.mul(factor)?)));
            *self.changed() = scaled.collect::<Result<_>>()?;
            Ok(())
        })
    }

    /// Adds `other` to these, and starts the work, so that a batch's activations are freed before the next one's exist.
    /// After an error, such as a lack of memory, these are as they were.
    ///
    /// ```
    /// # use tilegrad::{Device, Gradients, Param, Tensor};
    /// let weight = Param::new(&Tensor::new(1.0, &Device::cpu())?);
    /// let mut mean = Gradients::default();
    /// for x in [2.0, 4.0] {
    ///     mean.accumulate(weight.value().mul(x)?.backward()?)?;
    /// }
    /// mean.scale(0.5)?;
    /// assert_eq!(mean.get(&weight).unwrap().item::<f32>()?, 3.0);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    #[track_caller]
    pub fn accumulate(&mut self, other: Self) -> Result<()> {
        named("Gradients::accumulate", &[], || {
            let mut other = other;
            let (terms, losses) = (std::mem::take(other.changed()), other.losses);
            let add = |(id, more): (u64, Tensor)| {
                Ok((id, self.by_leaf().get(&id).map_or_else(|| Ok(more.clone()), |sum| sum + &more)?))
            };
            // A handle on a term would have it stored beside the sum.
            let sums = terms.into_iter().map(add).collect::<Result<Vec<_>>>()?;
            let statistics = other.statistics.into_inner();
            let by_leaf = self.changed();
            let replace = |(id, sum)| (id, by_leaf.insert(id, sum).map(Rollback::new));
            let replaced: Vec<_> = sums.into_iter().map(replace).collect();
            if let Err(error) = eval_with_state(self.by_leaf().values().chain(&self.losses).chain(&losses)) {
                for (id, earlier) in replaced {
                    match earlier.and_then(Rollback::value) {
                        Some(value) => self.changed().insert(id, value),
                        None => self.changed().remove(&id),
                    };
                }
                self.take_back(statistics);
                return Err(error);
            }
            self.losses.clear();
            self.take_in(statistics);
            Ok(())
        })
    }

    /// Drops every gradient but those of `params`, so that no other is computed or counts in the norm.
    pub fn retain(&mut self, params: &[Param]) {
        let wanted: FxHashSet<u64> = params.iter().map(Param::id).collect();
        let (mut raw, factor) = self.raw_and_factor();
        raw.retain(|id, _| wanted.contains(id));
        self.set_raw_and_factor(raw, factor);
        *self.norm.get_mut() = None;
    }

    /// Multiplies every gradient by an f32 scalar.
    pub(super) fn multiply(&mut self, by: Tensor) -> Result<()> {
        let (raw, earlier) = self.raw_and_factor();
        let factor = earlier.map_or_else(|| Ok(by.clone()), |earlier| earlier.mul(&by))?;
        ensure!(raw.values().all(|raw| raw.device() == by.device()), "the gradients are on several devices");
        *self.norm.get_mut() = self.norm.get_mut().as_ref().map(|norm| norm.mul(by.abs())).transpose()?;
        self.set_raw_and_factor(raw, Some(factor));
        Ok(())
    }
}

/// `raw * factor`, in f32.
pub fn product(raw: &Tensor, factor: Option<&Tensor>) -> Result<Tensor> {
    factor.map_or_else(|| raw.cast(DType::F32), |factor| raw.mul(factor))
}

fn sum_of_squares(gradients: &[&Tensor], factor: Option<&Tensor>) -> Result<Tensor> {
    let mut sums = Vec::new();
    for alike in grouped(gradients.iter().copied(), |raw| (raw.dtype(), update::serves(raw).is_some())) {
        match update::sums_of_squares(&alike, factor)? {
            Some(parts) => sums.push(parts.sum_of_positives()),
            None => sums.extend(alike.iter().map(|raw| product(raw, factor)?.square()?.sum_of_positives())),
        }
    }
    Tensor::stack(&sums.into_iter().collect::<Result<Vec<_>>>()?, 0)?.sum_of_positives()
}
