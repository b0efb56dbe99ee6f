//! Parameters: the only mutable state.

mod converted;
mod earlier;
mod snapshot;
mod storage;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, MutexGuard};

use super::replay;
use crate::tensor::packed::Packed;
use crate::tensor::tape::Step;
use crate::{DType, Device, Error, Result, Tensor};
use converted::Converted;
pub(super) use earlier::Earlier;
pub use snapshot::Snapshot;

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
    contents: Mutex<Contents>,
    leaf: Arc<Step>,
    is_buffer: bool,
    frozen: AtomicBool,
    /// The value, if it is quantised or offloaded. `contents` then holds only a placeholder of its shape.
    packed: Mutex<Option<Packed>>,
}

impl Drop for Cell {
    fn drop(&mut self) {
        self.leaf.device.changed().remove(&self.leaf.id);
    }
}

pub(super) struct Contents {
    value: Tensor,
    /// The value in another type.
    converted: Option<Converted>,
    /// Only for a running statistic. See [`transaction`](super::transaction).
    pub fallback: Option<Fallback>,
    /// A running statistic's updates that no backward pass has claimed yet, oldest first.
    pub updates: Vec<StatisticUpdate>,
}

/// The value that a running statistic falls back to if a plan fails while its new value is pending, since that may
/// depend on work that can never run.
pub(super) struct Fallback {
    pub earlier: Earlier,
    /// How many plans had failed on the device before.
    pub failures: u64,
}

/// One forward pass's update of a running statistic.
pub(super) struct StatisticUpdate {
    pub before: Tensor,
    /// The tape step of the layer's result, unless there is none or gradient checkpointing will discard it.
    pub result: Option<Weak<Step>>,
}

impl Contents {
    fn of(value: Tensor) -> Self {
        Self { value, converted: None, fallback: None, updates: Vec::new() }
    }

    pub fn current(&self) -> Tensor {
        let device = self.value.device();
        let applies = |fallback: &&Fallback| fallback.failures != device.failures() && self.value.view().node.is_work();
        let earlier = self.fallback.as_ref().filter(applies).and_then(|fallback| fallback.earlier.value(device));
        earlier.unwrap_or_else(|| self.value.clone())
    }

    /// Replaces the value, and returns the old one.
    pub fn replace(&mut self, value: Tensor) -> Tensor {
        std::mem::replace(self, Self::of(value)).current()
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
        let contents = Mutex::new(Contents::of(value.detach()));
        Self(Arc::new(Cell {
            contents,
            leaf: Step::of_param(value),
            is_buffer,
            frozen: AtomicBool::new(false),
            packed: Mutex::default(),
        }))
    }

    /// The present value. Gradients flow back through it if the parameter is trainable.
    ///
    /// One that is stored in a [`format`](Self::format) is dequantised again for each call.
    #[track_caller]
    pub fn value(&self) -> Tensor {
        if let Some(packed) = self.packed() {
            return packed
                .dequantised(self.dtype())
                .unwrap_or_else(|error| self.contents().current().poisoned_by(&error));
        }
        let present = || self.contents().current().with_step(self.is_trainable().then(|| self.0.leaf.clone()));
        replay::value(self.id(), snapshot::value(self.id()).unwrap_or_else(present))
    }

    /// Keeps the present values of `params`. It takes memory for each only once that has changed.
    pub fn snapshot<'a>(params: impl IntoIterator<Item = &'a Self>) -> Snapshot {
        Snapshot(Arc::new(params.into_iter().map(|param| (param.id(), param.value().detach())).collect()))
    }

    /// Replaces the value with one of the same shape, dtype and device. No gradient flows back through it.
    pub fn set(&self, value: &Tensor) -> Result<()> {
        self.check_fits("Param::set", value)?;
        if !replay::is_replaying_for(self.id()) {
            drop(self.replace(&mut self.contents(), value));
        }
        Ok(())
    }

    pub(super) fn contents(&self) -> MutexGuard<'_, Contents> {
        self.0.contents.lock()
    }

    /// Replaces the value and returns the old one. The new one is evaluated with this thread's next optimiser step, so
    /// that pending work never piles up.
    pub(super) fn replace(&self, contents: &mut Contents, value: &Tensor) -> Tensor {
        self.0.leaf.version.fetch_add(1, Relaxed);
        let cell: Weak<Cell> = Arc::downgrade(&self.0);
        self.device().changed().insert(self.id(), (std::thread::current().id(), cell));
        *self.0.packed.lock() = None;
        contents.replace(value.detach())
    }

    /// The parameters that this thread has set since its last step on `device`, oldest first.
    pub(super) fn changed_on(device: &Device) -> Vec<Self> {
        let thread = std::thread::current().id();
        let changed = device.changed();
        let own = changed.values().filter(|(setter, _)| *setter == thread);
        own.filter_map(|(_, cell)| cell.upgrade()?.downcast().ok().map(Self)).collect()
    }

    pub(super) fn take_changed_on(device: &Device) -> Vec<Self> {
        let params = Self::changed_on(device);
        let thread = std::thread::current().id();
        device.changed().retain(|_, (setter, _)| *setter != thread);
        params
    }

    /// How many times it has been set.
    pub(super) fn version(&self) -> u64 {
        self.0.leaf.version.load(Relaxed)
    }

    /// The device that it is used on, which never changes.
    pub fn device(&self) -> &Device {
        &self.0.leaf.device
    }

    /// The type of the value, which never changes.
    pub fn dtype(&self) -> DType {
        self.0.leaf.dtype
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
            self.contents().converted = None;
        }
    }

    /// Whether this is a [`buffer`](Self::buffer).
    pub fn is_buffer(&self) -> bool {
        self.0.is_buffer
    }

    /// Whether this is neither frozen, a buffer, nor stored in a [`format`](Self::format).
    pub fn is_trainable(&self) -> bool {
        !self.0.is_buffer && !self.0.frozen.load(Relaxed) && self.0.packed.lock().is_none()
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
        write!(f, "Param({:?})", self.contents().current())
    }
}
