//! The autograd tape: how each tensor that needs a gradient was computed. Tensors own it; there is no global tape.
//!
//! It is separate from the graph of values, and holds only the values that each rule reads. So a value is stored
//! exactly when a user's handle or a gradient needs it.

mod context;
mod rule;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use smallvec::SmallVec;

pub use context::{Context, Contribution, Contributions};
pub use rule::{Reads, Rule};

use super::Tensor;
use super::call::{Call, named, scoped};
use crate::error::ensure;
use crate::graph::View;
use crate::kernel::Binary;
use crate::layout::Shape;
use crate::{DType, Device, Result};

/// One tensor's node on the tape.
pub struct Step {
    /// Grows with time, so that inputs sort before their users.
    pub id: u64,
    pub shape: Shape,
    /// The gradient's dtype. It is the tensor's own, except that the f16 copy of an f32 parameter, and its views, keep
    /// f32.
    pub dtype: DType,
    pub device: Device,
    pub origin: Mutex<Origin>,
    /// For a parameter's leaf, how often its value has been replaced.
    pub version: AtomicU64,
}

#[derive(Clone)]
pub enum Origin {
    Leaf,
    Op(Arc<Record>),
    /// `backward` has passed through and freed the saved values.
    Released,
}

pub struct Record {
    pub rule: Rule,
    pub call: Call,
    pub inputs: SmallVec<[Saved; 2]>,
    pub result: Option<View>,
    /// Intermediates saved by the forward pass. They are not on the tape, so only first derivatives use them.
    pub kept: Vec<Tensor>,
}

pub struct Saved {
    pub value: Option<View>,
    pub step: Option<Arc<Step>>,
}

impl Step {
    pub fn next_id() -> u64 {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        NEXT_ID.fetch_add(2, Relaxed)
    }

    /// The leaf of a parameter. Only these have odd ids, so an id tells them from other inputs.
    pub fn of_param(value: &Tensor) -> Arc<Self> {
        Self::numbered(Self::next_id() + 1, value, value.dtype(), Origin::Leaf)
    }

    pub fn is_param(id: u64) -> bool {
        id % 2 == 1
    }

    fn numbered(id: u64, of: &Tensor, dtype: DType, origin: Origin) -> Arc<Self> {
        let shape = Shape::from_slice(of.shape());
        let device = of.device().clone();
        Arc::new(Self { id, shape, dtype, device, origin: Mutex::new(origin), version: AtomicU64::new(0) })
    }

    fn release_inputs(&mut self, orphans: &mut Vec<Arc<Step>>) {
        if let Origin::Op(record) = std::mem::replace(self.origin.get_mut(), Origin::Released) {
            orphans.extend(record.inputs.iter().filter_map(|input| input.step.clone()));
        }
    }
}

impl Drop for Step {
    // A loop, because a long chain would overflow the stack.
    fn drop(&mut self) {
        let mut orphans = Vec::new();
        self.release_inputs(&mut orphans);
        while let Some(step) = orphans.pop() {
            if let Some(mut step) = Arc::into_inner(step) {
                step.release_inputs(&mut orphans);
            }
        }
    }
}

thread_local! {
    static TRACKING: Cell<bool> = const { Cell::new(true) };
}

/// Runs `body` on this thread without recording anything for gradients.
///
/// ```
/// # use tilegrad::{Device, Tensor};
/// let x = Tensor::new(2.0, &Device::cpu())?.with_grad()?;
/// assert!(!tilegrad::no_grad(|| x.square())?.requires_grad());
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    tracking(false, body)
}

pub fn tracking<R>(on: bool, body: impl FnOnce() -> R) -> R {
    scoped(&TRACKING, on, body)
}

pub fn is_tracking() -> bool {
    TRACKING.get()
}

impl Tensor {
    /// The same values as a new leaf that needs a gradient, as PyTorch's `detach().requires_grad_()`.
    #[track_caller]
    pub fn with_grad(&self) -> Result<Self> {
        named("with_grad", &[self], || {
            ensure!(self.dtype().is_float(), "only floats have gradients");
            Ok(self.with_step(Some(Step::numbered(Step::next_id(), self, self.dtype(), Origin::Leaf))))
        })
    }

    /// The same values, with no gradient flowing back through them.
    pub fn detach(&self) -> Self {
        if self.requires_grad() { self.with_step(None) } else { self.clone() }
    }

    /// Whether gradients flow back through this tensor.
    pub fn requires_grad(&self) -> bool {
        self.step().is_some()
    }

    /// The result of an op that has nothing to do. Like any other, it has no gradient inside [`no_grad`].
    pub(super) fn unchanged(&self) -> Self {
        if is_tracking() { self.clone() } else { self.detach() }
    }

    pub(crate) fn with_step(&self, step: Option<Arc<Step>>) -> Self {
        Self::from_parts(self.view().clone(), self.device(), step)
    }

    /// Records on the tape that this was computed from `inputs`, if any of them needs a gradient.
    pub(crate) fn made_by(self, rule: Rule, inputs: &[&Self]) -> Self {
        self.made_keeping(rule, inputs, Vec::new())
    }

    /// [`made_by`](Self::made_by), which also saves the intermediates `kept` for the rule.
    pub(crate) fn made_keeping(self, rule: Rule, inputs: &[&Self], kept: Vec<Self>) -> Self {
        if !(self.dtype().is_float() && will_track(inputs)) {
            return self;
        }
        let reads = rule.reads();
        // In a product, each input is needed only for the other's gradient.
        let bilinear = matches!(rule, Rule::Binary(Binary::Mul));
        let save = |(index, input): (usize, &&Self)| {
            let needed =
                if bilinear { inputs[1 - index].requires_grad() } else { matches!(reads, Reads::Inputs | Reads::Both) };
            Saved {
                value: (needed || !input.dtype().is_float()).then(|| input.view().clone()),
                step: input.step().cloned(),
            }
        };
        let dtype = match inputs[0].step() {
            Some(step) if rule.is_view() && inputs[0].dtype() == self.dtype() => step.dtype,
            _ => self.dtype(),
        };
        let inputs = inputs.iter().enumerate().map(save).collect();
        let result = matches!(reads, Reads::Result | Reads::Both).then(|| self.view().clone());
        self.made_from(Record { rule, call: Call::current(), inputs, result, kept }, dtype)
    }

    /// Attaches `record` as this tensor's step on the tape. `dtype` is its gradient's dtype.
    pub(crate) fn made_from(mut self, record: Record, dtype: DType) -> Self {
        let step = Some(Step::numbered(Step::next_id(), &self, dtype, Origin::Op(Arc::new(record))));
        match Arc::get_mut(&mut self.0) {
            Some(inner) => inner.step = step,
            None => return self.with_step(step),
        }
        self
    }
}

/// Whether an op on `inputs` will be recorded.
pub fn will_track(inputs: &[&Tensor]) -> bool {
    inputs.iter().any(|input| input.requires_grad()) && is_tracking()
}
