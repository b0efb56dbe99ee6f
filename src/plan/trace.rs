//! The pending graph as plain data. Its structure is the plan's key; its scalars and offsets are the arguments.

use std::collections::hash_map::Entry as MapEntry;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::DType;
use crate::graph::{Node, Op, State, Stored};
use crate::kernel::ALIGNMENT;
use crate::layout::Layout;

/// Inputs come before their users, and ops in the order that they were recorded.
pub type Trace = Vec<Entry>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// `None` for a value that is already stored.
    pub op: Option<Op>,
    pub dtype: DType,
    pub len: usize,
    pub reads: SmallVec<[Read; 2]>,
    /// Something outside the plan needs it: a result to store, or an input not to overwrite.
    pub kept: bool,
    /// The argument with a constant's word, the shift of an update's region, or a launch's first word.
    pub argument: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Read {
    pub node: usize,
    pub layout: Layout,
    /// The argument that is added to the offset. Only a view of part of a node has one.
    pub shift: Option<usize>,
}

/// What differs between two runs of one trace.
#[derive(Default)]
pub struct Traced {
    pub nodes: Vec<Arc<Node>>,
    pub stored: Vec<Option<Stored>>,
    pub arguments: Vec<u32>,
}

impl Entry {
    pub fn is_implicit(&self) -> bool {
        self.op.as_ref().is_some_and(Op::is_implicit)
    }
}

impl Traced {
    pub fn stored(&self, node: usize) -> &Stored {
        self.stored[node].as_ref().expect("only a stored node is a plan's input")
    }

    fn argument(&mut self, word: u32) -> Option<usize> {
        self.arguments.push(word);
        Some(self.arguments.len() - 1)
    }

    /// Moves all of a layout's offset but its alignment into an argument.
    fn shift(&mut self, layout: &mut Layout) -> Option<usize> {
        let offset = layout.offset;
        layout.offset = offset.rem_euclid(ALIGNMENT);
        self.argument((offset - layout.offset) as u32)
    }
}

/// `None` if nothing is pending. The caller holds the device's lock, so no node changes state meanwhile.
pub fn trace(roots: &[&Arc<Node>]) -> Option<(Trace, Traced)> {
    // For each node: how many inputs within the plan refer to it, and its place in the trace.
    let mut found: FxHashMap<u64, (usize, Option<usize>)> = FxHashMap::default();
    let mut work: Vec<Arc<Node>> = Vec::new();
    for &root in roots {
        if root.is_work() && found.insert(root.id, (0, None)).is_none() {
            work.push(root.clone());
        }
    }
    let mut visited = 0;
    while let Some(node) = work.get(visited).cloned() {
        visited += 1;
        for output in node.launch.get().into_iter().flat_map(|call| &call.outputs).filter_map(Weak::upgrade) {
            if let (MapEntry::Vacant(unseen), true) = (found.entry(output.id), output.is_work()) {
                unseen.insert((0, None));
                work.push(output);
            }
        }
        let State::Pending { inputs, .. } = &*node.state() else { continue };
        for input in inputs {
            match found.entry(input.node.id) {
                MapEntry::Occupied(mut seen) => seen.get_mut().0 += 1,
                MapEntry::Vacant(unseen) => {
                    unseen.insert((1, None));
                    work.extend(input.node.is_work().then(|| input.node.clone()));
                }
            }
        }
    }
    if work.is_empty() {
        return None;
    }
    work.sort_unstable_by_key(|node| node.id);

    let (mut trace, mut traced) = (Trace::with_capacity(found.len()), Traced::default());
    for node in work {
        let mut reads = SmallVec::new();
        if let State::Pending { inputs, .. } = &*node.state() {
            for input in inputs {
                let (uses, place) = found.get_mut(&input.node.id)?;
                let place = *place
                    .get_or_insert_with(|| push(&mut trace, &mut traced, input.node.clone(), *uses, SmallVec::new()));
                let mut layout = input.layout.clone();
                let shift =
                    if input.node.len == 1 || layout.covers(input.node.len) { None } else { traced.shift(&mut layout) };
                reads.push(Read { node: place, layout, shift });
            }
        }
        let (uses, place) = found.get_mut(&node.id)?;
        *place = Some(push(&mut trace, &mut traced, node, *uses, reads));
    }
    Some((trace, traced))
}

fn push(trace: &mut Trace, traced: &mut Traced, node: Arc<Node>, uses: usize, reads: SmallVec<[Read; 2]>) -> usize {
    // One reference is `node` itself.
    let mut kept = Arc::strong_count(&node) > uses + 1;
    let (mut op, stored) = match &*node.state() {
        State::Pending { op, .. } => (Some(op.clone()), None),
        State::Ready(stored) => {
            kept |= Arc::strong_count(&stored.storage) > 1 || stored.storage.is_shared();
            (None, Some(stored.clone()))
        }
    };
    let argument = match &mut op {
        Some(Op::Constant(word)) => traced.argument(std::mem::take(word)),
        Some(Op::Update { region, .. }) => traced.shift(region),
        Some(Op::Launch(_)) => {
            let first = traced.arguments.len();
            traced.arguments.extend(node.launch.get().into_iter().flat_map(|call| &call.words));
            Some(first)
        }
        _ => None,
    };
    let kept = match &op {
        Some(Op::Guard { .. }) => true,
        Some(op) if op.is_implicit() => false,
        _ => kept,
    };
    trace.push(Entry { op, dtype: node.dtype, len: node.len, reads, kept, argument });
    traced.stored.push(stored);
    traced.nodes.push(node);
    trace.len() - 1
}
