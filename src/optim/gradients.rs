//! What can be done to gradients between `backward` and a step.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::composed::{scaled, unless_overflowed};
use super::grouped;
use crate::autograd::ByLeaf;
use crate::error::ensure;
use crate::tensor::call::named;
use crate::tensor::fast::update;
use crate::tensor::tape::Step;
use crate::{DType, Gradients, Param, Result, Tensor};

/// Avoids dividing by a norm of zero, as in PyTorch.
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
            let products = self.by_leaf().iter().map(|(&id, gradient)| Ok((id, gradient.mul(factor)?)));
            *self.by_leaf_mut() = products.collect::<Result<_>>()?;
            Ok(())
        })
    }

    /// Gradient accumulation: adds `other` to these and starts the work, so that a batch's activations are freed before
    /// the next one's exist. After an error, such as running out of memory, these are unchanged.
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
            let add = |(id, more): (u64, Tensor)| {
                Ok((id, self.by_leaf().get(&id).map_or_else(|| Ok(more.clone()), |sum| sum + &more)?))
            };
            // A handle on a term would have it stored beside the sum.
            let sums = std::mem::take(other.by_leaf_mut()).into_iter().map(add).collect::<Result<BTreeMap<_, _>>>()?;
            // The sums so far are replaced as parameters are: in place, or not at all.
            let so_far: Vec<_> =
                std::mem::take(self.by_leaf_mut()).into_iter().map(|(id, x)| (id, Param::buffer(&x))).collect();
            let mut batch = other.transaction.into_inner();
            for (cell, sum) in so_far.iter().filter_map(|(id, cell)| Some((cell, sums.get(id)?))) {
                batch.set(cell, sum);
            }
            let outcome = self.transaction.get_mut().absorb(batch, sums.values());
            self.by_leaf_mut().extend(so_far.iter().map(|(id, cell)| (*id, cell.value())));
            outcome?;
            self.by_leaf_mut().extend(sums);
            Ok(())
        })
    }

    /// [`accumulate`](Self::accumulate) in the memory of one set of gradients. `backward` adds to the sums so far, which
    /// it gets without their factor; it must give its result that same factor. After an error these are lost.
    pub(crate) fn accumulate_in_backward(&mut self, backward: impl FnOnce(ByLeaf) -> Result<Self>) -> Result<()> {
        let (earlier, _) = self.raw_and_factor();
        self.set_raw_and_factor(ByLeaf::new(), None);
        let all = backward(earlier)?;
        let (raw, factor) = all.raw_and_factor();
        self.transaction.get_mut().absorb(all.transaction.into_inner(), raw.values())?;
        self.set_raw_and_factor(raw, factor);
        Ok(())
    }

    /// In a [`LossScaler`](crate::optim::LossScaler)'s step, a bool scalar that is true if the step must change
    /// nothing. [`apply`](Self::apply) handles that for parameters.
    pub fn overflowed(&self) -> Option<&Tensor> {
        self.overflowed.as_ref()
    }

    /// Ends a step of an optimiser of your own. Each parameter takes its new value, and the work behind them
    /// all starts as one plan, with the loss and any running statistics. After an error, or an
    /// [overflow](Self::overflowed), none has changed.
    ///
    /// ```
    /// # use tilegrad::{Device, Param, Tensor};
    /// let weight = Param::new(&Tensor::new(3.0, &Device::cpu())?);
    /// let gradients = weight.value().square()?.backward()?;
    /// let moved = (weight.value() - gradients.get(&weight).unwrap().sign()? * 0.5)?;
    /// gradients.apply([(weight.clone(), moved)])?;
    /// assert_eq!(weight.value().item::<f32>()?, 2.5);
    /// # Ok::<(), tilegrad::Error>(())
    /// ```
    pub fn apply(&self, updates: impl IntoIterator<Item = (Param, Tensor)>) -> Result<()> {
        let check = |(param, value): (Param, Tensor)| {
            param.check_fits("Gradients::apply", &value)?;
            let value = unless_overflowed(self.overflowed(), &param.value(), value)?;
            Ok((param, value))
        };
        let updates = updates.into_iter().map(check).collect::<Result<Vec<_>>>()?;
        let mut transaction = self.transaction.lock();
        for (param, value) in &updates {
            transaction.set(param, value);
        }
        transaction.commit(self.overflowed(), updates.iter().map(|(_, value)| value))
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
    pub(crate) fn multiply(&mut self, by: Tensor) -> Result<()> {
        let (raw, earlier) = self.raw_and_factor();
        let factor = earlier.map_or_else(|| Ok(by.clone()), |earlier| earlier.mul(&by))?;
        ensure!(raw.values().all(|raw| raw.device() == by.device()), "the gradients are on several devices");
        *self.norm.get_mut() = self.norm.get_mut().as_ref().map(|norm| norm.mul(by.abs())).transpose()?;
        self.set_raw_and_factor(raw, Some(factor));
        Ok(())
    }
}

fn sum_of_squares(gradients: &[&Tensor], factor: Option<&Tensor>) -> Result<Tensor> {
    let mut sums = Vec::new();
    for alike in grouped(gradients.iter().copied(), |raw| (raw.dtype(), update::serves(raw).is_some())) {
        match update::sums_of_squares(&alike, factor)? {
            Some(parts) => sums.push(parts.sum_of_positives()),
            None => sums.extend(alike.iter().map(|raw| scaled(raw, factor)?.square()?.sum_of_positives())),
        }
    }
    Tensor::stack(&sums.into_iter().collect::<Result<Vec<_>>>()?, 0)?.sum_of_positives()
}
