//! What a step has done to parameters so far, so that one that fails or is skipped changes nothing.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::{Cell, Param, State};
use crate::autograd::{Rollback, replay};
use crate::tensor::tape::{Origin, Step, is_tracking};
use crate::{Device, Result, Tensor, eval};

#[derive(Default)]
pub struct Journal {
    undo: Option<Undo>,
    /// The forward passes that have moved this running statistic and that no backward pass has claimed, oldest first.
    passes: Vec<Pass>,
}

struct Undo {
    /// The value before the updates that are pending.
    earlier: Rollback,
    /// Whether the last of them had work to do. Once that has run, they stand.
    was_work: bool,
    /// For a running statistic, how many plans had failed on the device when it was recorded.
    failures: Option<u64>,
}

struct Pass {
    before: Tensor,
    /// The step of the layer's result, if it has one that lasts.
    result: Option<Weak<Step>>,
}

/// A running statistic that was moved on the way to some gradients.
#[derive(Clone, Debug)]
pub struct Statistic {
    pub buffer: Param,
    pub before: Tensor,
    /// The buffer's, after the move.
    pub version: u64,
}

impl Statistic {
    /// Whether the buffer has been left alone since.
    pub fn is_latest(&self) -> bool {
        self.buffer.0.leaf.version.load(Relaxed) == self.version
    }
}

thread_local! {
    /// The parameters that were set on this thread since its last optimiser step on their device.
    static DEFERRED: RefCell<FxHashMap<u64, Weak<Cell>>> = RefCell::default();
}

pub fn defer(param: &Param) {
    DEFERRED.with_borrow_mut(|cells| {
        if cells.len() == cells.capacity() {
            cells.retain(|_, cell| cell.strong_count() > 0);
        }
        cells.insert(param.id(), Arc::downgrade(&param.0));
    });
}

/// Those on `devices`, oldest parameter first.
fn deferred(devices: &[&Device]) -> Vec<Param> {
    let is_near = |cell: &Arc<Cell>| devices.contains(&&cell.leaf.device);
    let mut params: Vec<Param> =
        DEFERRED.with_borrow(|cells| cells.values().filter_map(Weak::upgrade).filter(is_near).map(Param).collect());
    params.sort_unstable_by_key(Param::id);
    params
}

/// Takes those on the devices of `near` off the list.
fn take_deferred<'a>(near: impl IntoIterator<Item = &'a Tensor>) -> Vec<Param> {
    let mut devices: Vec<&Device> = near.into_iter().map(Tensor::device).collect();
    devices.dedup();
    let params = deferred(&devices);
    DEFERRED.with_borrow_mut(|cells| params.iter().for_each(|param| drop(cells.remove(&param.id()))));
    params
}

/// Starts `roots`, and the value of each parameter on their devices that was set since the last call, as one plan.
/// A failure undoes the updates.
pub fn eval_with_state<'a>(roots: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    let roots: Vec<&Tensor> = roots.into_iter().collect();
    let params = take_deferred(roots.iter().copied());
    let values: Vec<Tensor> = params.iter().map(|param| param.state().value.clone()).collect();
    eval(values.iter().chain(roots)).inspect_err(|_| undo(&params))?;
    params.iter().for_each(|param| param.state().journal.undo = None);
    Ok(())
}

/// Undoes each [`update`](Param::update) of a step that has failed, on the devices of `near`. Otherwise the state
/// would wait for ever behind work that does not fit, and a repeated step would count twice.
pub fn undo_updates<'a>(near: impl IntoIterator<Item = &'a Tensor>) {
    undo(&take_deferred(near));
}

fn undo(params: &[Param]) {
    // All are fetched first, since one cell's pending work may be what keeps another's earlier value alive.
    let values: Vec<_> = params.iter().filter_map(|param| Some((param, param.0.state.lock().undone()?))).collect();
    values.into_iter().for_each(|(param, value)| drop(param.0.state.lock().replace(value)));
}

/// Runs a `backward` pass, and gives the running statistics on `device` that its forward pass moved.
pub fn claim_statistics<R>(device: &Device, backward: impl FnOnce() -> Result<R>) -> Result<(R, Vec<Statistic>)> {
    let buffers = deferred(&[device]);
    // These outlive the pass, which marks them as released.
    let mut _results: Vec<Arc<Step>> = Vec::new();
    for buffer in &buffers {
        _results.extend(buffer.state().journal.passes.iter().filter_map(|pass| pass.result.as_ref()?.upgrade()));
    }
    let outcome = backward()?;
    let was_reached = |step: &Weak<Step>| step.upgrade().is_some_and(|x| matches!(*x.origin.lock(), Origin::Released));
    let claim = |buffer: Param| {
        let mut passes = std::mem::take(&mut buffer.state().journal.passes);
        let first = passes.iter().position(|pass| pass.result.as_ref().is_none_or(was_reached))?;
        let version = buffer.0.leaf.version.load(Relaxed);
        Some(Statistic { buffer, before: passes.swap_remove(first).before, version })
    };
    Ok((outcome, buffers.into_iter().filter_map(claim).collect()))
}

impl State {
    /// The value before the updates that are pending, if any is.
    fn undone(&mut self) -> Option<Tensor> {
        let Undo { earlier, was_work, .. } = self.journal.undo.take()?;
        if was_work && !self.value.view().node.is_work() {
            return None;
        }
        self.journal.passes.clear();
        earlier.value()
    }

    /// A running statistic that is still pending after a plan has failed may be waiting for work that cannot run.
    pub(super) fn drop_failed_statistics(&mut self) {
        let failures = self.journal.undo.as_ref().and_then(|undo| undo.failures);
        if failures.is_some_and(|failures| failures != self.value.device().failures())
            && let Some(earlier) = self.undone()
        {
            drop(self.replace(earlier));
        }
    }
}

impl Param {
    /// [`set`](Self::set) as a part of a training step, to be undone if that fails. `value` must fit.
    pub(crate) fn update(&self, value: &Tensor) {
        self.update_state(&mut self.state(), value, None);
    }

    /// [`update`](Self::update) for a running statistic, which a forward pass moves from `before` as it makes `result`.
    pub(crate) fn update_statistic(&self, value: &Tensor, before: &Tensor, result: &Tensor) {
        if replay::is_repeating_for(self.id()) {
            return;
        }
        let mut state = self.state();
        self.update_state(&mut state, value, Some(value.device().failures()));
        // A pass with no step is taken to lead to the next backward pass, unless one under `no_grad` takes its place.
        let result = result.step().filter(|_| !replay::is_checkpointing()).map(Arc::downgrade);
        let passes = &mut state.journal.passes;
        let is_open = |pass: &Pass| match &pass.result {
            Some(step) => step.strong_count() > 0,
            None => result.is_none() && is_tracking(),
        };
        passes.retain(is_open);
        if result.is_some() || passes.iter().all(|pass| pass.result.is_some()) {
            passes.push(Pass { before: before.clone(), result });
        }
    }

    /// Goes back to a value from before a step that has failed.
    pub(crate) fn restore(&self, value: Tensor) {
        let mut state = self.0.state.lock();
        state.journal = Journal::default();
        drop(state.replace(value));
    }

    fn update_state(&self, state: &mut State, value: &Tensor, failures: Option<u64>) {
        let replaced = self.replace(state, value);
        let unfinished = state.journal.undo.take().filter(|_| replaced.view().node.is_work());
        let earlier = unfinished.map_or_else(|| Rollback::new(replaced), |undo| undo.earlier);
        state.journal.undo = Some(Undo { earlier, was_work: value.view().node.is_work(), failures });
    }
}
