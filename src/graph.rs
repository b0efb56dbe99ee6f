//! The lazy graph of values. A node is a flat buffer that is, or will be, computed; shapes live in the views of it.

use std::cell::Cell;
use std::panic::Location;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::backend::Storage;
use crate::dtype::DType;
use crate::kernel::{IndexedAxis, Launch, Map, Reduction, UserShader};
use crate::layout::Layout;
use crate::verdict::Verdict;

/// Pending work is run once this many nodes were recorded, or bytes stored, since its oldest part.
const MAX_PENDING: Clock = Clock { nodes: 32_768, bytes: 256 << 20 };

/// The primitives. Unless a variant says otherwise its inputs have one shape, and its result is row-major in it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// One element, given as a word.
    Constant(u32),
    /// Element `i` is `i`.
    Iota,
    /// Memory that `Update`s will fill.
    Uninitialised,
    Map(Map),
    /// Combines the last `rank` axes.
    Reduce {
        op: Reduction,
        rank: usize,
    },
    /// Sums the product of two inputs over the last `rank` axes: a matmul, or a convolution on a view of windows.
    /// Further pairs of inputs (the *addends*) accumulate into the same sums. Each reduces one last axis, of any size.
    Contract {
        rank: usize,
    },
    /// Picks elements of the first input along an axis, by the indices in the second.
    Gather(IndexedAxis),
    /// Scatter-add: the first input, with the third added into its view `table` at the indices in the second, in order
    /// along the last axis.
    Scatter {
        table: Box<Layout>,
        axis: IndexedAxis,
    },
    /// The first input, with the second written or added to `region`.
    Update {
        region: Box<Layout>,
        add: bool,
    },
    /// A copy of a flag. If it is set, whatever descends from this node fails with the message.
    Guard {
        op: &'static str,
        message: Arc<str>,
        location: &'static Location<'static>,
    },
    Shader(Arc<UserShader>),
    /// A hand-written kernel, on inputs of any shapes. It has no value itself.
    Launch(Arc<Launch>),
    /// One of the outputs of its input, a launch.
    Output(usize),
}

impl Op {
    /// Whether readers make the value themselves, so that it never waits to be computed.
    pub fn is_implicit(&self) -> bool {
        matches!(self, Self::Constant(_) | Self::Iota | Self::Uninitialised)
    }
}

#[derive(Clone)]
pub struct View {
    pub node: Arc<Node>,
    pub layout: Layout,
}

pub type Inputs = SmallVec<[View; 2]>;

#[expect(clippy::large_enum_variant, reason = "a box would be a second allocation for every op")]
pub enum State {
    Pending { op: Op, inputs: Inputs, since: Clock },
    Ready(Stored),
}

/// A computed value, and the checks that must pass before it is read.
#[derive(Clone)]
pub struct Stored {
    pub storage: Arc<Storage>,
    pub verdicts: Vec<Verdict>,
}

pub struct Node {
    /// Grows with time, so that inputs sort before their users.
    pub id: u64,
    pub dtype: DType,
    pub len: usize,
    /// A copy of small integer uploads, so that indices are checked without a readback.
    pub host_copy: Option<Box<[i32]>>,
    pub launch: OnceLock<Box<LaunchCall>>,
    /// The node's index in the latest trace's search, which saves the planner a hash table of thousands of nodes.
    pub found_at: AtomicU32,
    state: Mutex<State>,
}

/// The parts of a launch that are kept outside its op, so that they are not in the plan cache's key.
pub struct LaunchCall {
    pub words: Vec<u32>,
    /// The outputs that are still alive are computed together, so that a launch runs once.
    pub outputs: Vec<Weak<Node>>,
}

/// How much this thread has recorded and stored. Counts, unlike time, repeat from run to run.
#[derive(Clone, Copy)]
pub struct Clock {
    nodes: u64,
    bytes: u64,
}

thread_local! {
    static CLOCK: Cell<Clock> = const { Cell::new(Clock { nodes: 0, bytes: 0 }) };
}

fn tick(nodes: u64, bytes: u64) -> Clock {
    let before = CLOCK.get();
    CLOCK.set(Clock { nodes: before.nodes + nodes, bytes: before.bytes + bytes });
    CLOCK.get()
}

impl Node {
    fn new(dtype: DType, len: usize, host_copy: Option<Box<[i32]>>, state: State) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        Arc::new(Self {
            id,
            dtype,
            len,
            host_copy,
            launch: OnceLock::new(),
            found_at: AtomicU32::new(0),
            state: Mutex::new(state),
        })
    }

    pub fn stored(stored: Stored, dtype: DType, len: usize, host_copy: Option<Box<[i32]>>) -> Arc<Self> {
        tick(0, stored.storage.bytes());
        Self::new(dtype, len, host_copy, State::Ready(stored))
    }

    /// Records an op, and says whether so much is now pending that it should be run.
    pub fn pending(op: Op, inputs: Inputs, dtype: DType, len: usize) -> (Arc<Self>, bool) {
        let now = tick(1, 0);
        let mut since = now;
        for input in &inputs {
            if let State::Pending { op, since: input_since, .. } = &*input.node.state()
                && !op.is_implicit()
            {
                since.nodes = since.nodes.min(input_since.nodes);
                since.bytes = since.bytes.min(input_since.bytes);
            }
        }
        let overdue = now.nodes - since.nodes > MAX_PENDING.nodes || now.bytes - since.bytes > MAX_PENDING.bytes;
        (Self::new(dtype, len, None, State::Pending { op, inputs, since }), overdue)
    }

    /// Records a launch, and gives its outputs. It says whether they should be run, as [`pending`](Self::pending) does.
    pub fn launch(launch: Arc<Launch>, inputs: Inputs, words: Vec<u32>) -> (Vec<Arc<Self>>, bool) {
        let (node, overdue) = Self::pending(Op::Launch(launch.clone()), inputs, DType::F32, 1);
        let output = |(place, slot): (usize, &crate::kernel::Slot)| {
            let source = View { node: node.clone(), layout: Layout::contiguous(&[]) };
            let (output, _) = Self::pending(Op::Output(place), Inputs::from_iter([source]), slot.dtype, slot.len);
            output
        };
        let outputs: Vec<_> = launch.outputs.iter().enumerate().map(output).collect();
        node.launch
            .get_or_init(|| Box::new(LaunchCall { words, outputs: outputs.iter().map(Arc::downgrade).collect() }));
        (outputs, overdue)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn is_implicit(&self) -> bool {
        matches!(&*self.state(), State::Pending { op, .. } if op.is_implicit())
    }

    /// Whether a plan has yet to compute this.
    pub fn is_work(&self) -> bool {
        matches!(&*self.state(), State::Pending { op, .. } if !op.is_implicit())
    }

    /// Records the result and drops the inputs.
    pub fn resolve(&self, stored: Stored) {
        tick(0, stored.storage.bytes());
        let _inputs = std::mem::replace(&mut *self.state(), State::Ready(stored));
    }

    fn take_inputs(&mut self) -> Inputs {
        match self.state.get_mut() {
            State::Pending { inputs, .. } => std::mem::take(inputs),
            State::Ready(_) => Inputs::new(),
        }
    }
}

impl Drop for Node {
    // A loop, because a long chain would overflow the stack.
    fn drop(&mut self) {
        let mut orphans = self.take_inputs();
        while let Some(view) = orphans.pop() {
            if let Some(mut node) = Arc::into_inner(view.node) {
                orphans.extend(node.take_inputs());
            }
        }
    }
}
