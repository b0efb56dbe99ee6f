//! Parameters: the only mutable state.

mod converted;
mod journal;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};

pub use journal::{Statistic, claim_statistics, eval_with_state, undo_updates};

use super::replay;
use crate::tensor::tape::Step;
use crate::{Error, Result, Tensor};
use converted::Converted;
use journal::Journal;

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
    state: Mutex<State>,
    leaf: Arc<Step>,
    is_buffer: bool,
    frozen: AtomicBool,
}

struct State {
    value: Tensor,
    /// The value in another type.
    converted: Option<Converted>,
    journal: Journal,
}

impl State {
    fn replace(&mut self, value: Tensor) -> Tensor {
        self.converted = None;
        std::mem::replace(&mut self.value, value)
    }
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
        let state = Mutex::new(State { value: value.detach(), converted: None, journal: Journal::default() });
        Self(Arc::new(Cell { state, leaf: Step::of_param(value), is_buffer, frozen: AtomicBool::new(false) }))
    }

    /// The present value. Gradients flow back through it if the parameter is trainable.
    pub fn value(&self) -> Tensor {
        let value = self.state().value.with_step(self.is_trainable().then(|| self.0.leaf.clone()));
        replay::value(self.id(), value)
    }

    /// Replaces the value with one of the same shape, dtype and device. No gradient flows back through it.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        self.check_fits("Param::set", value)?;
        if !replay::is_repeating_for(self.id()) {
            let mut state = self.state();
            state.journal = Journal::default();
            drop(self.replace(&mut state, value));
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        let mut state = self.0.state.lock();
        state.drop_failed_statistics();
        state
    }

    fn replace(&self, state: &mut State, value: &Tensor) -> Tensor {
        self.0.leaf.version.fetch_add(1, Relaxed);
        journal::defer(self);
        state.replace(value.detach())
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
        if frozen {
            self.state().converted = None;
        }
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
        write!(f, "Param({:?})", self.state().value)
    }
}
