//! The end of a step: parameters take their new values, unless it fails or a loss scaler skips it.

use super::composed::unless;
use super::grouped;
use crate::autograd::{Rollback, Statistic, eval_with_state, undo_updates};
use crate::fast::update::restore_if;
use crate::{Gradients, Param, Result, Tensor};

impl Gradients {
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
        let check = |(param, value): (Param, Tensor)| {
            param.check_fits("Gradients::apply", &value)?;
            let value = unless(self.overflowed(), &param.value(), value)?;
            Ok((param, value))
        };
        let updates = updates.into_iter().map(check).collect::<Result<Vec<_>>>()?;
        self.commit(updates, Vec::new(), &[])
    }

    /// Gives parameters values that already allow for an overflow, and f16 `copies` of them, and starts their work
    /// with that of `others`.
    pub(super) fn commit(
        &self,
        mut updates: Vec<(Param, Tensor)>,
        copies: Vec<(Param, Tensor)>,
        others: &[Tensor],
    ) -> Result<()> {
        updates.extend(self.surviving_statistics()?);
        let statistics = self.take_statistics();
        updates.iter().for_each(|(param, value)| param.update(value));
        copies.into_iter().for_each(|(param, copy)| param.set_narrowed(copy));
        let rollbacks = rollbacks(statistics);
        let values = updates.iter().map(|(_, value)| value);
        eval_with_state(values.chain(others).chain(&self.losses)).inspect_err(|_| roll_back(rollbacks))
    }

    /// Under a loss scaler, each running statistic with the value that it is to have.
    fn surviving_statistics(&self) -> Result<Vec<(Param, Tensor)>> {
        let Some(flag) = &self.overflowed else { return Ok(Vec::new()) };
        let (statistics, mut updates) = (self.statistics.lock(), Vec::new());
        for alike in grouped(statistics.iter().filter(|x| x.is_latest()), |statistic| statistic.before.dtype()) {
            let pairs: Vec<_> = alike.iter().map(|x| [x.before.clone(), x.buffer.value()]).collect();
            let values = match restore_if(flag, &pairs)? {
                Some(values) => values,
                None => pairs.iter().map(|[before, now]| flag.where_cond(before, now)).collect::<Result<_>>()?,
            };
            updates.extend(alike.iter().map(|statistic| statistic.buffer.clone()).zip(values));
        }
        Ok(updates)
    }

    fn take_statistics(&self) -> Vec<Statistic> {
        let mut statistics = std::mem::take(&mut *self.statistics.lock());
        statistics.retain(Statistic::is_latest);
        statistics
    }

    /// Undoes what has been recorded of a step on these gradients that has failed.
    pub(super) fn undo_step(&self) {
        let statistics = self.take_statistics();
        undo_updates(self.raw_and_factor().0.values().chain(&self.losses));
        roll_back(rollbacks(statistics));
    }

    /// Makes a later batch's statistics a part of this step.
    pub(super) fn take_in(&mut self, statistics: Vec<Statistic>) {
        let own = self.statistics.get_mut();
        for later in statistics {
            match own.iter_mut().find(|earlier| earlier.buffer.id() == later.buffer.id()) {
                Some(earlier) => earlier.version = later.version,
                None => own.push(later),
            }
        }
    }

    /// Undoes the statistics of a later batch that could not be added.
    pub(super) fn take_back(&mut self, mut statistics: Vec<Statistic>) {
        statistics.retain(Statistic::is_latest);
        for own in self.statistics.get_mut() {
            let later = statistics.iter().find(|later| later.buffer.id() == own.buffer.id());
            own.version = later.map_or(own.version, |later| later.version);
        }
        roll_back(rollbacks(statistics));
    }
}

/// The earlier values that are stored. One that is not belongs to a pending update, which is undone like any other.
fn rollbacks(statistics: Vec<Statistic>) -> Vec<(Param, Rollback)> {
    let stored = statistics.into_iter().filter(|statistic| !statistic.before.view().node.is_work());
    stored.map(|statistic| (statistic.buffer, Rollback::new(statistic.before))).collect()
}

fn roll_back(rollbacks: Vec<(Param, Rollback)>) {
    for (buffer, rollback) in rollbacks {
        if let Some(value) = rollback.value() {
            buffer.restore(value);
        }
    }
}
