//! A step that fails, or that a loss scaler skips, changes nothing.
//!
//! A step's life is one [`Transaction`]:
//! 1. A forward pass [updates](update_statistic) running statistics, and `backward`
//!    [claims](Transaction::of_backward) them.
//! 2. An optimiser [sets](Transaction::set) parameters to values that are still to be computed.
//! 3. [`commit`](Transaction::commit) starts all that work as one plan. A plan takes its buffers before it writes to
//!    any, so if it fails, the earlier values are intact, and [`undo`](Transaction::undo) puts them back.

use std::sync::Arc;

use super::param::{Earlier, Fallback, Param, StatisticUpdate};
use super::replay;
use crate::tensor::fast::update::restore_if;
use crate::tensor::tape::{Origin, Step, is_tracking};
use crate::{DType, Device, Result, Tensor, eval};

#[derive(Clone, Debug, Default)]
pub struct Transaction {
    /// Started with the rest, so that reading a loss afterwards reruns nothing.
    pub losses: Vec<Tensor>,
    statistics: Vec<Statistic>,
    /// Oldest first.
    replaced: Vec<(Param, Earlier)>,
}

/// A running statistic that this step's forward passes have updated.
#[derive(Clone, Debug)]
struct Statistic {
    buffer: Param,
    before: Tensor,
    /// The buffer's version after the update. If it differs now, the buffer has been set since, and that value stays.
    version: u64,
}

/// Updates a running statistic from `before` to `after`, in the forward pass whose output is `result`.
pub fn update_statistic(buffer: &Param, before: &Tensor, after: &Tensor, result: &Tensor) {
    if replay::is_replaying_for(buffer.id()) {
        return;
    }
    let mut contents = buffer.contents();
    let mut updates = std::mem::take(&mut contents.updates);
    let stored = is_pending(&contents.current()).then(|| contents.fallback.take()).flatten();
    let replaced = buffer.replace(&mut contents, after);
    let earlier = stored.map_or_else(|| Earlier::new(replaced), |fallback| fallback.earlier);
    contents.fallback = Some(Fallback { earlier, failures: after.device().failures() });

    let result = result.step().filter(|_| !replay::is_checkpointing()).map(Arc::downgrade);
    // A pass that left no tape step belongs to the next backward pass, until a pass under `no_grad` replaces it.
    updates.retain(|earlier| match &earlier.result {
        Some(step) => step.upgrade().is_some(),
        None => result.is_none() && is_tracking(),
    });
    if result.is_some() || updates.iter().all(|earlier| earlier.result.is_some()) {
        updates.push(StatisticUpdate { before: before.clone(), result });
    }
    contents.updates = updates;
}

impl Transaction {
    /// Runs the `backward` pass of `loss`, and claims the statistics that its forward pass updated.
    pub fn of_backward<R>(loss: &Tensor, backward: impl FnOnce() -> Result<R>) -> Result<(R, Self)> {
        let buffers = Param::changed_on(loss.device());
        // The pass marks the steps that it reaches as released, and would then drop them.
        let mut results: Vec<Arc<Step>> = Vec::new();
        for buffer in &buffers {
            results.extend(buffer.contents().updates.iter().filter_map(|update| update.result.as_ref()?.upgrade()));
        }
        let outcome = backward()?;
        let is_released = |step: Arc<Step>| matches!(*step.origin.lock(), Origin::Released);
        let led_here = |update: &StatisticUpdate| {
            update.result.as_ref().is_none_or(|step| step.upgrade().is_some_and(is_released))
        };
        let claim = |buffer: Param| {
            let mut contents = buffer.contents();
            let first = contents.updates.iter().position(led_here)?;
            let before = std::mem::take(&mut contents.updates).swap_remove(first).before;
            Some(Statistic { version: buffer.version(), buffer: buffer.clone(), before })
        };
        let statistics = buffers.into_iter().filter_map(claim).collect();
        Ok((outcome, Self { losses: vec![loss.detach()], statistics, ..Self::default() }))
    }

    /// [`Param::set`] that can be undone. `value` must fit.
    pub fn set(&mut self, param: &Param, value: &Tensor) {
        let earlier = param.replace(&mut param.contents(), value);
        self.replaced.push((param.clone(), Earlier::new(earlier)));
    }

    /// Starts `results`, the losses, and the value of each parameter that has been set on their devices, as one plan.
    /// If that fails, all is undone.
    pub fn start<'a>(&mut self, results: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        let results: Vec<Tensor> = results.into_iter().cloned().chain(self.losses.clone()).collect();
        let mut devices: Vec<Device> = results.iter().map(|result| result.device().clone()).collect();
        devices.dedup();
        let changed = devices.iter().flat_map(Param::take_changed_on);
        let values: Vec<Tensor> = changed.map(|param| param.contents().current()).collect();
        eval(values.iter().chain(&results)).inspect_err(|_| self.undo())?;
        self.replaced.clear();
        Ok(())
    }

    /// Gradient accumulation: [starts](Self::start) a later batch, and makes it a part of this step. If that fails,
    /// only the batch is undone.
    pub fn absorb<'a>(&mut self, mut batch: Self, results: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        let mut new = Vec::new();
        for later in batch.statistics.iter().filter(|later| later.is_untouched()) {
            match self.statistics.iter_mut().find(|own| own.buffer.id() == later.buffer.id()) {
                Some(own) => own.version = later.version,
                None => new.push(later.clone()),
            }
        }
        batch.losses.splice(..0, self.losses.iter().cloned());
        batch.start(results)?;
        self.losses.clear();
        self.statistics.extend(new);
        Ok(())
    }

    /// Ends the step. If the bool scalar `skipped` is true, the statistics are rolled back. Whoever set a parameter
    /// must already have allowed for it.
    pub fn commit<'a>(
        &mut self,
        skipped: Option<&Tensor>,
        results: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<()> {
        let surviving = self.statistics_unless(skipped).inspect_err(|_| self.undo())?;
        self.remember_statistics();
        for (buffer, value) in &surviving {
            self.set(buffer, value);
        }
        self.start(results)
    }

    /// Gives every parameter and statistic the value that it had before the step.
    pub fn undo(&mut self) {
        self.remember_statistics();
        // All are fetched first, since one parameter's pending work may be what keeps another's earlier value alive.
        let fetch = |(param, earlier): (Param, Earlier)| Some((earlier.value(param.device())?, param));
        let earlier: Vec<(Tensor, Param)> = self.replaced.drain(..).rev().filter_map(fetch).collect();
        for (value, param) in earlier {
            drop(param.contents().replace(value));
        }
    }

    /// Each statistic's value after the step: the one from before it if `skipped` is true, chosen on the device.
    fn statistics_unless(&self, skipped: Option<&Tensor>) -> Result<Vec<(Param, Tensor)>> {
        let Some(flag) = skipped else { return Ok(Vec::new()) };
        let mut surviving = Vec::new();
        for dtype in [DType::F32, DType::F16, DType::I32] {
            let alike = || self.statistics.iter().filter(|x| x.is_untouched() && x.before.dtype() == dtype);
            let pairs: Vec<_> = alike().map(|statistic| [statistic.before.clone(), statistic.buffer.value()]).collect();
            let from_kernel = if pairs.is_empty() { None } else { restore_if(flag, &pairs)? };
            let values = match from_kernel {
                Some(values) => values,
                None => pairs.iter().map(|[before, now]| flag.where_cond(before, now)).collect::<Result<_>>()?,
            };
            surviving.extend(alike().map(|statistic| statistic.buffer.clone()).zip(values));
        }
        Ok(surviving)
    }

    /// From here on, a statistic is undone as any parameter is.
    fn remember_statistics(&mut self) {
        let statistics = std::mem::take(&mut self.statistics);
        for Statistic { buffer, before, .. } in statistics.into_iter().filter(Statistic::is_untouched) {
            // A value that is pending itself may be waiting for the very work that fails.
            let stored = buffer.contents().fallback.take().filter(|_| is_pending(&before));
            self.replaced.push((buffer, stored.map_or_else(|| Earlier::new(before), |fallback| fallback.earlier)));
        }
    }
}

impl Statistic {
    fn is_untouched(&self) -> bool {
        self.buffer.version() == self.version
    }
}

fn is_pending(value: &Tensor) -> bool {
    value.view().node.is_work()
}
