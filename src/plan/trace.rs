//! The pending graph as plain data. Its structure is the plan's key; its scalars and offsets are the arguments.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use crate::DType;
use crate::graph::{Node, Op, State, Stored, View};
use crate::kernel::ALIGNMENT;
use crate::layout::Layout;

/// Inputs come before their users, and ops in the order that they were recorded.
pub type Trace = Vec<Entry>;

#[derive(Debug)]
pub struct Entry {
    /// `None` for a value that is already stored.
    pub op: Option<Op>,
    pub dtype: DType,
    pub len: usize,
    pub reads: Vec<Read>,
    /// Something outside the plan needs it: a result to store, or an input not to overwrite.
    pub kept: bool,
    /// The argument with a constant's word, the shift of an update's region, or a launch's first word.
    pub argument: Option<usize>,
}

#[derive(Debug)]
pub struct Read {
    pub node: usize,
    pub layout: Layout,
    /// The argument that is added to the offset. Only a view of part of a node has one.
    pub shift: Option<usize>,
}

/// A trace, packed flat. Every step of a training loop makes one, and only the first has to [unpack](Self::unpack) it.
#[derive(Default, PartialEq, Eq, Hash)]
pub struct Key {
    /// The ops of the entries that have one.
    ops: Vec<Op>,
    /// Everything else, in the order that `unpack` reads it. `NONE` stands for an absent number.
    numbers: Vec<i32>,
}

const NONE: i32 = -1;
const DTYPES: [DType; 4] = [DType::Bool, DType::I32, DType::F16, DType::F32];

/// What differs between two runs of one trace.
#[derive(Default)]
pub struct Traced {
    pub nodes: Vec<Arc<Node>>,
    pub stored: Vec<Option<Stored>>,
    pub arguments: Vec<u32>,
}

impl Entry {
    /// The reads of a contraction's addends: its pairs of inputs after the first.
    pub fn addends(&self) -> &[Read] {
        if matches!(self.op, Some(Op::Contract { .. })) { &self.reads[2..] } else { &[] }
    }

    /// The layout of each read over the entry's domain. An addend has a K of its own, so its layout is pinned to k = 0.
    pub fn layouts(&self) -> impl Iterator<Item = Layout> {
        let own = self.reads.len() - self.addends().len();
        let at_first_term = |read: &Read| {
            let first = read.layout.slice(read.layout.shape.len() - 1, 0, 1, 1);
            let mut layout = first.broadcast(&self.reads[0].layout.shape);
            if let Some(stride) = layout.strides.last_mut() {
                *stride = 0;
            }
            layout
        };
        self.reads[..own].iter().map(|read| read.layout.clone()).chain(self.addends().iter().map(at_first_term))
    }

    /// Whether it is already stored or implicit, so that no kernel of the plan has to compute it.
    pub fn needs_no_kernel(&self) -> bool {
        self.op.as_ref().is_none_or(Op::is_implicit)
    }

    pub fn is_implicit(&self) -> bool {
        self.op.as_ref().is_some_and(Op::is_implicit)
    }
}

impl Key {
    fn push_entry(&mut self, op: Option<Op>, node: &Node, kept: bool, argument: Option<usize>, reads: usize) {
        let dtype = DTYPES.iter().position(|&dtype| dtype == node.dtype);
        let numbers =
            [Some(usize::from(op.is_some())), dtype, Some(node.len), Some(kept.into()), argument, Some(reads)];
        self.numbers.extend(numbers.map(|number| number.map_or(NONE, |number| number as i32)));
        self.ops.extend(op);
    }

    fn push_read(&mut self, node: usize, layout: &Layout, offset: i64, shift: Option<usize>) {
        self.numbers.extend([node as i32, shift.map_or(NONE, |x| x as i32), offset as i32, layout.shape.len() as i32]);
        // Only an axis of one element can have a stride that is too long, and there it does not count.
        for (size, stride) in layout.dims() {
            self.numbers.extend([size as i32, stride.try_into().unwrap_or(0)]);
        }
    }

    pub fn unpack(&self) -> Trace {
        let mut ops = self.ops.iter().cloned();
        let mut numbers = &self.numbers[..];
        let mut trace = Trace::new();
        let optional = |number: i32| usize::try_from(number).ok();
        while let [has_op, dtype, len, kept, argument, reads, ref rest @ ..] = *numbers {
            numbers = rest;
            let read = |_| {
                let [node, shift, offset, rank, ref rest @ ..] = *numbers else { return None };
                let dims;
                (dims, numbers) = rest.split_at(2 * rank as usize);
                let layout =
                    Layout::from_dims(dims.chunks(2).map(|dim| (dim[0] as usize, dim[1].into())), offset.into());
                Some(Read { node: node as usize, layout, shift: optional(shift) })
            };
            let reads = (0..reads).filter_map(read).collect();
            let op = if has_op == 1 { ops.next() } else { None };
            let dtype = DTYPES[dtype as usize];
            trace.push(Entry { op, dtype, len: len as usize, reads, kept: kept == 1, argument: optional(argument) });
        }
        trace
    }
}

impl Drop for Traced {
    // Dropping readers first frees each node as it is reached. In forward order it would wait for its last reader.
    fn drop(&mut self) {
        self.nodes.drain(..).rev().for_each(drop);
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

    /// Moves all of an offset but its alignment into an argument.
    fn shift(&mut self, offset: &mut i64) -> Option<usize> {
        let whole = std::mem::replace(offset, offset.rem_euclid(ALIGNMENT));
        self.argument((whole - *offset) as u32)
    }
}

/// A node that a plan computes or reads.
struct Found {
    node: *const Node,
    /// How many inputs within the plan refer to it.
    uses: usize,
    /// Its index in the trace, once it has been added.
    place: Option<usize>,
}

/// The nodes behind some roots.
struct Search {
    found: Vec<Found>,
    /// The pending nodes, with their ids.
    work: Vec<(u64, Arc<Node>)>,
}

impl Search {
    /// Finds or adds a node's entry, by its `found_at`. A stale index from an earlier search points to another node's
    /// entry, or to none.
    fn visit(&mut self, node: &Arc<Node>) -> &mut Found {
        let mut at = node.found_at.load(Relaxed) as usize;
        if self.found.get(at).is_none_or(|found| found.node != Arc::as_ptr(node)) {
            at = self.found.len();
            node.found_at.store(at as u32, Relaxed);
            self.found.push(Found { node: Arc::as_ptr(node), uses: 0, place: None });
            if node.is_work() {
                self.work.push((node.id, node.clone()));
            }
        }
        &mut self.found[at]
    }
}

/// `None` if nothing is pending. The caller holds the device's lock, so no node changes state meanwhile.
pub fn trace(roots: &[&Arc<Node>]) -> Option<(Key, Traced)> {
    let mut search = Search { found: Vec::new(), work: Vec::new() };
    for root in roots {
        search.visit(root);
    }
    let mut visited = 0;
    while let Some((_, node)) = search.work.get(visited).cloned() {
        visited += 1;
        if let Some(call) = node.launch.get() {
            for output in call.outputs.iter().filter_map(Weak::upgrade).filter(|output| output.is_work()) {
                search.visit(&output);
            }
        }
        if let State::Pending { inputs, .. } = &*node.state() {
            for input in inputs {
                search.visit(&input.node).uses += 1;
            }
        }
    }
    let mut work = std::mem::take(&mut search.work);
    if work.is_empty() {
        return None;
    }
    work.sort_unstable_by_key(|&(id, _)| id);

    let mut key = Key::default();
    let mut traced = Traced::default();
    let mut places = Vec::new();
    key.ops.reserve(search.found.len());
    key.numbers.reserve(24 * search.found.len());
    traced.nodes.reserve(search.found.len());
    traced.stored.reserve(search.found.len());
    for (_, node) in work {
        places.clear();
        if let State::Pending { inputs, .. } = &*node.state() {
            for View { node: input, .. } in inputs {
                let Found { uses, place, .. } = search.visit(input);
                places.push(*place.get_or_insert_with(|| push(&mut key, &mut traced, input.clone(), *uses, &[])));
            }
        }
        let Found { uses, place, .. } = search.visit(&node);
        *place = Some(push(&mut key, &mut traced, node, *uses, &places));
    }
    Some((key, traced))
}

/// Adds a node whose inputs are at `places` in the trace, and gives its own index.
fn push(key: &mut Key, traced: &mut Traced, node: Arc<Node>, uses: usize, places: &[usize]) -> usize {
    // One reference is `node` itself.
    let is_held = Arc::strong_count(&node) > uses + 1;
    match &*node.state() {
        State::Ready(stored) => {
            let kept = is_held || Arc::strong_count(&stored.storage) > 1 || stored.storage.is_shared();
            key.push_entry(None, &node, kept, None, 0);
            traced.stored.push(Some(stored.clone()));
        }
        State::Pending { op, inputs, .. } => {
            let kept = matches!(op, Op::Guard { .. }) || (is_held && !op.is_implicit());
            let mut op = op.clone();
            let argument = match &mut op {
                Op::Constant(word) => traced.argument(std::mem::take(word)),
                Op::Update { region, .. } => traced.shift(&mut region.offset),
                Op::Launch(_) => {
                    let first = traced.arguments.len();
                    if let Some(call) = node.launch.get() {
                        traced.arguments.extend(&call.words);
                    }
                    Some(first)
                }
                _ => None,
            };
            key.push_entry(Some(op), &node, kept, argument, places.len());
            for (View { node: input, layout }, &place) in inputs.iter().zip(places) {
                let mut offset = layout.offset;
                let shift = if input.len == 1 || layout.covers(input.len) { None } else { traced.shift(&mut offset) };
                key.push_read(place, layout, offset, shift);
            }
            traced.stored.push(None);
        }
    }
    traced.nodes.push(node);
    traced.nodes.len() - 1
}
