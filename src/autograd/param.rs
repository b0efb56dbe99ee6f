//! Parameters: the only mutable state.

use std::cell::RefCell;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Earlier;
use crate::tensor::tape::Step;
use crate::{Error, Result, Tensor, eval};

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
    /// The value before the updates that are pending.
    earlier: Mutex<Option<Earlier>>,
    leaf: Arc<Step>,
    is_buffer: bool,
    frozen: AtomicBool,
}

thread_local! {
    /// The parameters that were set on this thread since its last optimiser step.
    static DEFERRED: RefCell<FxHashMap<u64, Weak<Cell>>> = RefCell::default();
}

/// Oldest parameter first.
fn deferred() -> Vec<Arc<Cell>> {
    let mut cells: Vec<_> = DEFERRED.with_borrow(|cells| cells.values().filter_map(Weak::upgrade).collect());
    cells.sort_unstable_by_key(|cell: &Arc<Cell>| cell.leaf.id);
    cells
}

/// Starts `roots` and every parameter's value that was set since the last call, as one plan. A failure undoes the updates.
pub fn eval_with_state<'a>(roots: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
    let cells = deferred();
    let mut all: Vec<Tensor> = cells.iter().map(|cell| cell.value.lock().clone()).collect();
    all.extend(roots.into_iter().cloned());
    eval(&all).inspect_err(|_| undo_updates())?;
    cells.iter().for_each(|cell| *cell.earlier.lock() = None);
    DEFERRED.with_borrow_mut(FxHashMap::clear);
    Ok(())
}

/// Undoes each [`update`](Param::update) of a step that has failed. Otherwise the state would wait for ever behind work
/// that does not fit, and a repeated step would count twice.
pub fn undo_updates() {
    // All are fetched first, since one cell's pending work may be what keeps another's earlier value alive.
    let cells = deferred();
    let earlier: Vec<_> = cells.iter().filter_map(|cell| Some((cell, cell.earlier.lock().take()?.value()?))).collect();
    earlier.into_iter().for_each(|(cell, value)| *cell.value.lock() = value);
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
        Self(Arc::new(Cell { value, earlier: Mutex::default(), leaf, is_buffer, frozen: AtomicBool::new(false) }))
    }

    /// The present value. Gradients flow back through it if the parameter is trainable.
    pub fn value(&self) -> Tensor {
        self.0.value.lock().with_step(self.is_trainable().then(|| self.0.leaf.clone()))
    }

    /// Replaces the value with one of the same shape, dtype and device. No gradient flows back through it.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        self.check_fits("Param::set", value)?;
        *self.0.earlier.lock() = None;
        drop(self.replace(value));
        Ok(())
    }

    /// [`set`](Self::set) as a part of a training step, to be undone if that fails. `value` must fit.
    pub(crate) fn update(&self, value: &Tensor) {
        let (mut earlier, replaced) = (self.0.earlier.lock(), self.replace(value));
        if earlier.is_none() || !replaced.view().node.is_work() {
            *earlier = Some(Earlier::new(replaced));
        }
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
