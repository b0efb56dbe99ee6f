//! The public tensor API: it checks shapes and dtypes, and composes primitives.

mod args;
mod attention;
pub(crate) mod call;
pub(crate) mod conv;
mod conv_options;
mod create;
mod cross_entropy;
mod display;
mod einsum;
mod elementwise;
pub(crate) mod fast;
pub(crate) mod grouped;
mod index;
mod interop;
mod join;
pub(crate) mod linear;
mod matmul;
pub(crate) mod normalise;
pub(crate) mod offloaded;
mod operators;
pub(crate) mod packed;
mod pool;
pub(crate) mod products;
pub(crate) mod random;
mod read;
mod rearrange;
mod recurrence;
mod reduce;
mod resize;
mod rotate;
mod scan;
mod sort;
pub(crate) mod tape;
mod view;
mod wide;

use std::sync::Arc;

pub use args::{Axes, Int, Ints, KeepDims, Operand, SliceRange};
pub use call::detect_anomalies;
pub use conv_options::{ConvOptions, Pair};
pub use create::Nested;
pub use cross_entropy::CrossEntropyOptions;
pub use fast::attention::{AttentionOptions, TokenTree};
pub use fast::grouped::Grouping;
pub use interop::WgslOp;
pub use pool::PoolOptions;
pub use read::eval;
pub use tape::no_grad;

use crate::error::ensure;
use crate::graph::{Inputs, Node, Op, View};
use crate::layout::{Layout, count};
use crate::{DType, Device, Result};
use tape::{Reads, Rule, Step};

/// The most axes that a tensor can have.
const MAX_RANK: usize = 8;
/// Shaders index with 32 bits.
const MAX_LEN: usize = i32::MAX as usize;

/// An immutable array of numbers on a [`Device`].
///
/// A clone is a reference count. Ops check their arguments at once and run later, when a result is read,
/// at [`eval`], or at an optimiser's step.
///
/// ```
/// # use tilegrad::{Device, Tensor};
/// let device = Device::cpu();
/// let a = Tensor::new([[1.0, 2.0], [3.0, 4.0]], &device)?;
/// let b = (a.matmul(&a)? + 1.0)?.sum(-1)?;
/// assert_eq!(b.to_vec::<f32>()?, [19.0, 39.0]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
#[derive(Clone)]
#[must_use = "a tensor is never changed in place: an op gives a new one"]
pub struct Tensor(Arc<Inner>);

struct Inner {
    view: View,
    device: Device,
    /// Its step on the autograd tape, if it needs a gradient.
    step: Option<Arc<Step>>,
}

impl Tensor {
    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.layout().shape
    }

    /// The shape as an array, or an error if the rank is not `N`: `let [batch, time, width] = x.dims()?`.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        let wrong_rank = |_| crate::Error::invalid("dims", format!("expected rank {N}, but got {self:?}"));
        self.shape().try_into().map_err(wrong_rank)
    }

    /// The size of one axis. Here and everywhere, a negative axis counts from the end.
    #[track_caller]
    pub fn size(&self, axis: isize) -> Result<usize> {
        call::named("size", &[self], || Ok(self.shape()[self.axis(axis)?]))
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    /// The number of elements.
    #[doc(alias = "numel")]
    pub fn len(&self) -> usize {
        self.layout().len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.view().node.dtype
    }

    /// The device that holds the elements.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn from_parts(view: View, device: &Device, step: Option<Arc<Step>>) -> Self {
        Self(Arc::new(Inner { view, device: device.clone(), step }))
    }

    pub(crate) fn view(&self) -> &View {
        &self.0.view
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.view().layout
    }

    pub(crate) fn step(&self) -> Option<&Arc<Step>> {
        self.0.step.as_ref()
    }

    fn view_as(&self, layout: Layout) -> View {
        View { node: self.view().node.clone(), layout }
    }

    /// Another view of the same buffer, with no gradient.
    fn with_layout(&self, layout: Layout) -> Self {
        Self::from_parts(self.view_as(layout), self.device(), None)
    }

    fn axis(&self, axis: isize) -> Result<usize> {
        args::resolve_axis(axis, self.rank())
    }

    /// Records a primitive. An empty result becomes a constant here, so that no kernel has to handle one.
    fn record(op: Op, inputs: Inputs, dtype: DType, shape: &[usize], device: &Device) -> Result<Self> {
        let len = checked_len(shape)?;
        if len == 0 {
            return Ok(Self::constant(0.0, dtype, shape, device));
        }
        device.backend().check_fits(len, dtype)?;
        let (node, overdue) = Node::pending(op, inputs, dtype, len);
        if overdue {
            device.evaluate(&[&node])?;
        }
        Ok(Self::from_parts(View { node, layout: Layout::contiguous(shape) }, device, None))
    }

    /// Records on the tape that this was computed from `inputs`. `rule` maps an input's index and the upstream gradient
    /// to that input's gradient.
    pub(crate) fn with_rule(
        self,
        inputs: &[&Self],
        rule: impl Fn(usize, &Self) -> Result<Self> + Send + Sync + 'static,
    ) -> Self {
        self.made_by(Rule::own(Reads::Nothing, move |context| context.each(|index| rule(index, context.dy))), inputs)
    }

    /// One value in every position, which takes no memory.
    pub(crate) fn constant(value: f64, dtype: DType, shape: &[usize], device: &Device) -> Self {
        let (node, _) = Node::pending(Op::Constant(dtype.word(value)), Inputs::new(), dtype, 1);
        Self::from_parts(View { node, layout: Layout::repeated(shape) }, device, None)
    }
}

pub(crate) fn checked_len(shape: &[usize]) -> Result<usize> {
    // An empty tensor's other axes count too, since a reduction can remove the empty one.
    let extent = shape.iter().fold(1_usize, |extent, &size| extent.saturating_mul(size.max(1)));
    ensure!(extent <= MAX_LEN, "shape {shape:?} is past the limit of {MAX_LEN} elements");
    Ok(count(shape))
}
