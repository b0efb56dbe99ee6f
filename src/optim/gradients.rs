//! What can be done to gradients between `backward` and a step.

use rustc_hash::FxHashSet;

use crate::autograd::{Earlier, eval_with_state, undo_updates};
use crate::error::ensure;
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
            ensure!(self.by_leaf.keys().copied().any(Step::is_param), "no parameter has a gradient");
            let squares = self
                .in_order()
                .filter(|&(id, _)| Step::is_param(id))
                .map(|(_, gradient)| gradient.cast(DType::F32)?.square()?.sum(..));
            Tensor::stack(&squares.collect::<Result<Vec<_>>>()?, 0)?.sum(..)?.sqrt()
        })
    }

    /// Scales the gradients down so that their [`norm`](Self::norm) is at most `max`. Nothing is read back.
    #[track_caller]
    pub fn clip_norm(&mut self, max: f64) -> Result<()> {
        named("Gradients::clip_norm", &[], || {
            ensure!(max > 0.0, "the norm must be positive, not {max}");
            let factor = (max / self.norm()?.add(NORM_FLOOR)?)?.minimum(1)?;
            self.replace_each(|gradient| gradient * &factor)
        })
    }

    /// Multiplies every gradient by `factor`.
    #[track_caller]
    pub fn scale(&mut self, factor: f64) -> Result<()> {
        named("Gradients::scale", &[], || self.replace_each(|gradient| gradient * factor))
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
            let add = |(id, more): (u64, &Tensor)| {
                Ok((id, self.by_leaf.get(&id).map_or_else(|| Ok(more.clone()), |sum| sum + more)?))
            };
            let sums = other.in_order().map(add).collect::<Result<Vec<_>>>()?;
            let replace = |(id, sum)| (id, self.by_leaf.insert(id, sum).map(Earlier::new));
            let replaced: Vec<_> = sums.into_iter().map(replace).collect();
            // A handle on a term would have it stored beside the sum.
            drop(other.by_leaf);
            let outcome = eval_with_state(self.in_order().map(|(_, sum)| sum).chain(&self.losses).chain(&other.losses));
            if outcome.is_err() {
                for (id, earlier) in replaced {
                    match earlier.and_then(Earlier::value) {
                        Some(value) => self.by_leaf.insert(id, value),
                        None => self.by_leaf.remove(&id),
                    };
                }
            }
            outcome.map(|()| self.losses.clear())
        })
    }

    /// Drops every gradient but those of `params`, so that no other is computed or counts in the norm.
    pub fn retain(&mut self, params: &[Param]) {
        let wanted: FxHashSet<u64> = params.iter().map(Param::id).collect();
        self.by_leaf.retain(|id, _| wanted.contains(id));
    }

    /// In a [`LossScaler`](crate::optim::LossScaler)'s step, a bool scalar that is true if the step must change
    /// nothing. [`apply`](Self::apply) sees to that for parameters.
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
        self.apply_beside(updates.into_iter().collect(), &[])
    }

    /// [`apply`](Self::apply), with more tensors in the same plan.
    pub(super) fn apply_beside(&self, updates: Vec<(Param, Tensor)>, others: &[Tensor]) -> Result<()> {
        updates.iter().try_for_each(|(param, value)| param.check_fits("Gradients::apply", value))?;
        let unless_overflowed = |(param, new): (Param, Tensor)| match &self.overflowed {
            Some(flag) => flag.where_cond(param.value().detach(), new).map(|value| (param, value)),
            None => Ok((param, new)),
        };
        let updates = updates.into_iter().map(unless_overflowed).collect::<Result<Vec<_>>>()?;
        updates.iter().for_each(|(param, value)| param.update(value));
        // Detached, since a value's tape would keep the old one from being written over.
        let values: Vec<Tensor> = updates.into_iter().map(|(_, value)| value.detach()).collect();
        eval_with_state(values.iter().chain(others).chain(&self.losses))
    }

    /// Undoes what has been recorded of a step on these gradients that has failed.
    pub(super) fn undo_step(&self) {
        undo_updates(self.by_leaf.values().chain(&self.losses));
    }

    pub(super) fn replace_each(&mut self, change: impl Fn(&Tensor) -> Result<Tensor>) -> Result<()> {
        let changed = self.in_order().map(|(id, gradient)| Ok((id, change(gradient)?.cast(gradient.dtype())?)));
        self.by_leaf = changed.collect::<Result<_>>()?;
        Ok(())
    }

    /// Oldest leaf first. The map's own order would follow the ids' values, and so would a sum's rounding.
    fn in_order(&self) -> impl Iterator<Item = (u64, &Tensor)> {
        let mut all: Vec<_> = self.by_leaf.iter().map(|(&id, gradient)| (id, gradient)).collect();
        all.sort_unstable_by_key(|(id, _)| *id);
        all.into_iter()
    }
}
