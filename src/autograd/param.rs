//! Parameters: the only mutable state.

use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Earlier;
use crate::tensor::tape::Step;
use crate::{Device, Error, Result, Tensor, eval};

/// A shared cell that holds a tensor, which an optimiser replaces at each step.
///
/// A clone is the same parameter, which is how weights are tied.
///
/// ```
/// # use tilegrad::{Device, Param, Tensor};
/// let weight = Param::new(&Tensor::new(3.0, &Device::cpu())?);
/// let gradients = weight.value().square()?.backward()?;
/// assert_eq!(gradients.get(&weight).unwrap().item::<f32>()?, 6.0);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone)]
pub struct Param(Arc<Cell>);

struct Cell {
    value: Mutex<Tensor>,
    undo: Mutex<Option<Undo>>,
    leaf: Arc<Step>,
    is_buffer: bool,
    frozen: AtomicBool,
}

struct Undo {
    /// The value before the updates that are pending.
    earlier: Earlier,
    /// Whether the last of them had work to do. Once that has run, they stand.
    was_work: bool,
}

thread_local! {
    /// The parameters that were set on this thread since its last optimiser step on their device.
    static DEFERRED: RefCell<FxHashMap<u64, Weak<Cell>>> = RefCell::default();
}

/// Takes those on the devices of `near` off the list, oldest parameter first.
fn take_deferred<'a>(near: impl IntoIterator<Item = &'a Tensor>) -> Vec<Arc<Cell>> {
    let mut devices: Vec<&Device> = near.into_iter().map(Tensor::device).collect();
    devices.dedup();
    let mut taken = Vec::new();
    DEFERRED.with_borrow_mut(|cells| {
        cells.retain(|_, cell| {
            let Some(cell) = cell.upgrade() else { return false };
            let is_near = devices.contains(&&cell.leaf.device);
            taken.extend(is_near.then_some(cell));
            !is_near
        });
    });
    taken.sort_unstable_by_key(|cell| cell.leaf.id);
    taken
}

/// Starts `roots`, and the value of each parameter on their devices that was set since the last call, as one plan.
/// A failure undoes the updates.
pub fn eval_with_state<'a>(roots: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    let roots: Vec<&Tensor> = roots.into_iter().collect();
    let cells = take_deferred(roots.iter().copied());
    let values: Vec<Tensor> = cells.iter().map(|cell| cell.value.lock().clone()).collect();
    eval(values.iter().chain(roots)).inspect_err(|_| undo(&cells))?;
    cells.iter().for_each(|cell| *cell.undo.lock() = None);
    Ok(())
}

/// Undoes each [`update`](Param::update) of a step that has failed, on the devices of `near`. Otherwise the state
/// would wait for ever behind work that does not fit, and a repeated step would count twice.
pub fn undo_updates<'a>(near: impl IntoIterator<Item = &'a Tensor>) {
    undo(&take_deferred(near));
}

fn undo(cells: &[Arc<Cell>]) {
    let earlier = |cell: &Cell| {
        let Undo { earlier, was_work } = cell.undo.lock().take()?;
        let finished = was_work && !cell.value.lock().view().node.is_work();
        earlier.value().filter(|_| !finished)
    };
    // All are fetched first, since one cell's pending work may be what keeps another's earlier value alive.
    let values: Vec<_> = cells.iter().filter_map(|cell| Some((cell, earlier(cell)?))).collect();
    values.into_iter().for_each(|(cell, value)| *cell.value.lock() = value);
}

impl Param {
    /// A trainable parameter. One that is not a float is a [`buffer`](Self::buffer).
    pub fn new(value: &Tensor) -> Self {
        Self::holding(value, !value.dtype().is_float())
    }

    /// State that is saved with a model but never trained, such as a running mean.
    pub fn buffer(value: &Tensor) -> Self {
        Self::holding(value, true)
    }

    fn holding(value: &Tensor, is_buffer: bool) -> Self {
        let (leaf, value) = (Step::of_param(value), Mutex::new(value.detach()));
        Self(Arc::new(Cell { value, undo: Mutex::default(), leaf, is_buffer, frozen: AtomicBool::new(false) }))
    }

    /// The present value. Gradients flow back through it if the parameter is trainable.
    pub fn value(&self) -> Tensor {
        self.0.value.lock().with_step(self.is_trainable().then(|| self.0.leaf.clone()))
    }

    /// Replaces the value with one of the same shape, dtype and device. No gradient flows back through it.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        self.check_fits("Param::set", value)?;
        *self.0.undo.lock() = None;
        drop(self.replace(value));
        Ok(())
    }

    /// [`set`](Self::set) as a part of a training step, to be undone if that fails. `value` must fit.
    pub(crate) fn update(&self, value: &Tensor) {
        let (mut undo, replaced) = (self.0.undo.lock(), self.replace(value));
        let unfinished = undo.take().filter(|_| replaced.view().node.is_work());
        let earlier = unfinished.map_or_else(|| Earlier::new(replaced), |undo| undo.earlier);
        *undo = Some(Undo { earlier, was_work: value.view().node.is_work() });
    }

    fn replace(&self, value: &Tensor) -> Tensor {
        self.0.leaf.version.fetch_add(1, Relaxed);
        DEFERRED.with_borrow_mut(|cells| {
            if cells.len() == cells.capacity() {
                cells.retain(|_, cell| cell.strong_count() > 0);
            }
            cells.insert(self.id(), Arc::downgrade(&self.0));
        });
        std::mem::replace(&mut self.0.value.lock(), value.detach())
    }

    /// The shape of the value, which never changes.
    pub fn shape(&self) -> &[usize] {
        &self.0.leaf.shape
    }

    /// A number that this parameter and its clones share with no other.
    pub fn id(&self) -> u64 {
        self.0.leaf.id
    }

    /// Stops or resumes training: a frozen parameter gets no gradient, so optimisers leave it alone.
    pub fn set_frozen(&self, frozen: bool) {
        self.0.frozen.store(frozen, Relaxed);
    }

    /// Whether this is a [`buffer`](Self::buffer).
    pub fn is_buffer(&self) -> bool {
        self.0.is_buffer
    }

    /// Whether this is neither frozen nor a buffer.
    pub fn is_trainable(&self) -> bool {
        !self.0.is_buffer && !self.0.frozen.load(Relaxed)
    }

    pub(crate) fn check_fits(&self, op: &'static str, value: &Tensor) -> Result<()> {
        let Step { shape, dtype, device, .. } = &*self.0.leaf;
        if value.shape() == &shape[..] && value.dtype() == *dtype && value.device() == device {
            return Ok(());
        }
        let given = value.device();
        Err(Error::invalid(op, format!("the parameter is {dtype} {shape:?} on {device}, not {value:?} on {given}")))
    }
}

impl fmt::Debug for Param {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param({:?})", self.0.value.lock())
    }
}
