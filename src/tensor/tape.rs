//! The record of how tensors that need a gradient were made. Tensors own it; there is no global tape.
//!
//! It is apart from the graph of values, and holds only the values that each rule reads. So a value is stored
//! exactly when a user's handle or a gradient needs it.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::call::{Call, named, scoped};
use super::{ConvOptions, Tensor};
use crate::error::ensure;
use crate::graph::View;
use crate::kernel::{Binary, Reduction, Unary};
use crate::layout::{Layout, Shape};
use crate::{DType, Device, Result};

/// Given the inputs, the result and its gradient, gives a gradient for each input.
pub type CustomRule = dyn Fn(&[Tensor], &Tensor, &Tensor) -> Result<Vec<Tensor>> + Send + Sync;

/// Given an input's place and the result's gradient, gives that input's gradient.
pub type ClosureRule = dyn Fn(usize, &Tensor) -> Result<Tensor> + Send + Sync;

/// Which gradient rule applies to a step; `autograd::rules` has one arm for each.
#[derive(Clone)]
pub enum Rule {
    Unary(Unary),
    Binary(Binary),
    Select,
    /// A cast, a copy or a broadcast: the walk itself restores the input's dtype and shape.
    Identity,
    Transfer,
    /// The result keeps the reduced axes.
    Reduce(Reduction, Shape),
    /// A maximum or minimum whose ties share the gradient.
    SharedExtreme(Shape),
    /// The result keeps the summed axes.
    Contract,
    Reshape,
    Permute(Shape),
    /// A view, given as a layout over the row-major input.
    Region(Layout),
    Update {
        region: Layout,
        add: bool,
    },
    Concat {
        axis: usize,
        sizes: Shape,
    },
    Gather(usize),
    Scatter(usize),
    Softmax(usize),
    LogSoftmax(usize),
    /// Keeps the reciprocal deviation.
    Normalise {
        axes: Shape,
        epsilon: f64,
    },
    /// Keeps each row's maximum, and the log of its sum.
    CrossEntropy {
        ignored: i32,
    },
    /// Keeps the padded input.
    Conv(ConvOptions),
    /// A maximum whose gradient goes to the first of equals. Keeps that one's place.
    FirstMax(Shape),
    /// Keeps each query's log-sum-exp.
    Attention {
        causal: bool,
    },
    /// A user's shader with no gradient of its own.
    Undefined,
    /// A rule that lives beside its op, and holds the values that it reads.
    Closure(Arc<ClosureRule>),
    Custom(Arc<CustomRule>),
    /// Makes the result again, with its record.
    Recompute(Arc<dyn Fn() -> Result<Tensor> + Send + Sync>),
}

impl Rule {
    /// Whether the rule reads the values of its inputs, and of its result.
    fn reads(&self) -> (bool, bool) {
        use Unary::{Exp, Neg, Relu, Rsqrt, Sqrt};
        match self {
            Self::Unary(Neg) | Self::Binary(Binary::Add | Binary::Sub) | Self::Reduce(Reduction::Sum, _) => {
                (false, false)
            }
            Self::Identity | Self::Transfer | Self::Reshape | Self::Permute(_) | Self::Region(_) => (false, false),
            Self::Update { .. } | Self::Concat { .. } | Self::FirstMax(_) | Self::Recompute(_) => (false, false),
            Self::Closure(_) => (false, false),
            // Conditions and indices, which these need, are always kept.
            Self::Select | Self::Gather(_) | Self::Scatter(_) | Self::Undefined => (false, false),
            Self::Unary(Exp | Relu | Rsqrt | Sqrt | Unary::Tanh) | Self::Softmax(_) | Self::LogSoftmax(_) => {
                (false, true)
            }
            Self::Binary(Binary::Div | Binary::Pow) | Self::Reduce(..) | Self::Normalise { .. } => (true, true),
            Self::SharedExtreme(_) | Self::Attention { .. } | Self::Custom(_) => (true, true),
            Self::Unary(_) | Self::Binary(_) | Self::Contract | Self::CrossEntropy { .. } | Self::Conv(_) => {
                (true, false)
            }
        }
    }
}

/// One tensor's place in the record.
pub struct Step {
    /// Grows with time, so that inputs sort before their users.
    pub id: u64,
    pub shape: Shape,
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
    /// `backward` has passed through and let the saved values go.
    Released,
}

pub struct Record {
    pub rule: Rule,
    pub call: Call,
    pub inputs: SmallVec<[Saved; 2]>,
    pub result: Option<View>,
    /// By-products of the forward pass. They have no gradient, so only first derivatives use them.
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
        Self::numbered(Self::next_id() + 1, value, Origin::Leaf)
    }

    pub fn is_param(id: u64) -> bool {
        id % 2 == 1
    }

    pub fn new(of: &Tensor, origin: Origin) -> Arc<Self> {
        Self::numbered(Self::next_id(), of, origin)
    }

    fn numbered(id: u64, of: &Tensor, origin: Origin) -> Arc<Self> {
        let (shape, dtype, device) = (Shape::from_slice(of.shape()), of.dtype(), of.device().clone());
        Arc::new(Self { id, shape, dtype, device, origin: Mutex::new(origin), version: AtomicU64::new(0) })
    }

    fn give_up_inputs(&mut self, orphans: &mut Vec<Arc<Step>>) {
        if let Origin::Op(record) = std::mem::replace(self.origin.get_mut(), Origin::Released) {
            orphans.extend(record.inputs.iter().filter_map(|input| input.step.clone()));
        }
    }
}

impl Drop for Step {
    // A loop, because a long chain would overflow the stack.
    fn drop(&mut self) {
        let mut orphans = Vec::new();
        self.give_up_inputs(&mut orphans);
        while let Some(step) = orphans.pop() {
            if let Some(mut step) = Arc::into_inner(step) {
                step.give_up_inputs(&mut orphans);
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
    /// The same values as a new input to differentiate by, as PyTorch's `detach().requires_grad_()`.
    #[track_caller]
    pub fn with_grad(&self) -> Result<Self> {
        named("with_grad", &[self], || {
            ensure!(self.dtype().is_float(), "only floats have gradients");
            Ok(self.with_step(Some(Step::new(self, Origin::Leaf))))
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

    /// Notes that this was made from `inputs`, if any of them needs a gradient.
    pub(crate) fn made_by(self, rule: Rule, inputs: &[&Self]) -> Self {
        self.made_keeping(rule, inputs, Vec::new())
    }

    pub(crate) fn made_keeping(self, rule: Rule, inputs: &[&Self], kept: Vec<Self>) -> Self {
        if !(self.dtype().is_float() && will_track(inputs)) {
            return self;
        }
        let (reads_inputs, reads_result) = rule.reads();
        // In a product, each input is needed only for the other's gradient.
        let bilinear = matches!(rule, Rule::Binary(Binary::Mul));
        let save = |(place, input): (usize, &&Self)| {
            let needed = if bilinear { inputs[1 - place].requires_grad() } else { reads_inputs };
            Saved {
                value: (needed || !input.dtype().is_float()).then(|| input.view().clone()),
                step: input.step().cloned(),
            }
        };
        let inputs = inputs.iter().enumerate().map(save).collect();
        let result = reads_result.then(|| self.view().clone());
        self.made_from(Record { rule, call: Call::current(), inputs, result, kept })
    }

    pub(crate) fn made_from(mut self, record: Record) -> Self {
        let step = Some(Step::new(&self, Origin::Op(Arc::new(record))));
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
