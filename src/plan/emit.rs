//! From groups to kernels on slots. A result takes over the slot of an input that nothing needs afterwards.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::group::{Group, Member};
use super::trace::{Read, Trace};
use crate::DType;
use crate::graph::Op;
use crate::kernel::{
    Binary, Body, Instr, Kernel, Launch, MATMUL_SUM, Map, Operand, Program, Reduction, Role, Slot, Store,
};
use crate::layout::{Layout, Shape};

#[derive(Default)]
pub struct Schedule {
    pub kernels: Vec<Kernel>,
    pub slots: Vec<Slot>,
    /// Each stored node that is read, and its slot.
    pub inputs: Vec<(usize, usize)>,
    /// Each kept node that is computed, and its slot.
    pub outputs: Vec<(usize, usize)>,
}

struct Emitter<'a> {
    trace: &'a Trace,
    schedule: Schedule,
    slot_of: Vec<Option<usize>>,
    /// For each node, the last group that reads it.
    last_read: Vec<usize>,
    /// The slots of each launch's outputs.
    launched: FxHashMap<usize, Vec<usize>>,
    /// The group being emitted.
    now: usize,
}

/// A kernel under construction.
#[derive(Default)]
struct Draft {
    program: Program,
    operands: Vec<Operand>,
    /// The node behind each operand that is read.
    sources: Vec<Option<usize>>,
    scalars: Vec<usize>,
    addends: Vec<Kernel>,
    /// The value of each member and constant.
    values: FxHashMap<usize, usize>,
}

pub fn emit(trace: &Trace, groups: &[Group]) -> Schedule {
    let slot_of = vec![None; trace.len()];
    let last_read = vec![0; trace.len()];
    let mut emitter =
        Emitter { trace, schedule: Schedule::default(), slot_of, last_read, launched: Default::default(), now: 0 };
    for (index, group) in groups.iter().enumerate() {
        let reads = group.members.iter().flat_map(|member| &trace[member.node].reads);
        for read in reads {
            emitter.last_read[read.node] = index;
        }
    }
    for node in (0..trace.len()).filter(|&node| trace[node].op.is_none()) {
        let slot = emitter.new_slot(node);
        emitter.schedule.inputs.push((node, slot));
    }
    for (index, group) in groups.iter().enumerate() {
        emitter.now = index;
        emitter.group(group);
    }
    let results = (0..trace.len()).filter(|&node| trace[node].op.is_some() && trace[node].kept);
    emitter.schedule.outputs = results.filter_map(|node| Some((node, emitter.slot_of[node]?))).collect();
    emitter.schedule
}

impl Emitter<'_> {
    fn add_slot(&mut self, slot: Slot) -> usize {
        self.schedule.slots.push(slot);
        self.schedule.slots.len() - 1
    }

    fn slot_for(&self, node: usize) -> Slot {
        Slot { len: self.trace[node].len, dtype: self.trace[node].dtype }
    }

    fn new_slot(&mut self, node: usize) -> usize {
        let slot = self.add_slot(self.slot_for(node));
        *self.slot_of[node].insert(slot)
    }

    /// Whether the current group is the node's last reader, so that its slot can be overwritten.
    fn dies_now(&self, node: usize) -> bool {
        self.last_read[node] == self.now && !self.trace[node].kept && !self.trace[node].is_implicit()
    }

    fn group(&mut self, group: &Group) {
        let root = &group.members[0];
        let entry = &self.trace[root.node];
        let (body, operands, row_rank) = match &entry.op {
            Some(Op::Gather(axis)) => {
                let mut operands = self.stored_reads(&entry.reads);
                operands.push(self.result(root.node, root.access.clone()));
                (Body::Gather(*axis), operands, group.shape.len())
            }
            Some(Op::Scatter { table, axis }) => {
                let slot = Some(self.writable_base(group));
                let mut operands = self.stored_reads(&entry.reads[1..]);
                operands.insert(
                    0,
                    Operand {
                        slot,
                        dtype: entry.dtype,
                        layout: (**table).clone(),
                        shift: None,
                        written: true,
                        packed: None,
                    },
                );
                (Body::Scatter(*axis), operands, group.shape.len() - 1)
            }
            Some(Op::Shader(shader)) => {
                let mut operands = self.stored_reads(&entry.reads);
                operands.push(self.result(root.node, Layout::contiguous(&[entry.len])));
                (Body::Shader(shader.clone()), operands, group.shape.len())
            }
            Some(Op::Launch(launch)) => return self.launch(root.node, launch),
            Some(Op::Output(place)) => {
                self.slot_of[root.node] = Some(self.launched[&entry.reads[0].node][*place]);
                return;
            }
            _ => return self.fused(group),
        };
        self.schedule.kernels.push(Kernel::new(group.shape.clone(), row_rank, operands, body));
    }

    fn launch(&mut self, node: usize, launch: &Arc<Launch>) {
        let entry = &self.trace[node];
        let mut reads = entry.reads.iter();
        let mut outputs = launch.outputs.iter();
        let mut operands = Vec::new();
        let mut written = Vec::new();
        for binding in &launch.interface.bindings {
            let read = if binding.role == Role::Write { None } else { reads.next() };
            let output = if binding.role == Role::Read { None } else { outputs.next() };
            let Some(&output) = output else {
                if let Some(read) = read {
                    operands.push(self.operand(read, &read.layout));
                }
                continue;
            };
            let alone = |base: &Read| entry.reads.iter().filter(|read| read.node == base.node).count() == 1;
            let slot = match read {
                Some(base) if alone(base) && self.dies_now(base.node) => self.slot_of[base.node].unwrap_or_default(),
                Some(base) => self.copy(base, output),
                None => self.add_slot(output),
            };
            let layout = Layout::contiguous(&[output.len]);
            operands.push(Operand {
                slot: Some(slot),
                dtype: output.dtype,
                layout,
                shift: None,
                written: true,
                packed: None,
            });
            written.push(slot);
        }
        self.launched.insert(node, written);
        let largest = operands.iter().map(|operand| operand.layout.len()).max().unwrap_or(1);
        let scalars = (entry.argument.unwrap_or_default()..).take(launch.interface.words.len()).collect();
        let body = Body::Launch(launch.clone(), 0..launch.groups);
        self.schedule.kernels.push(Kernel { scalars, ..Kernel::new(Shape::from_slice(&[largest]), 1, operands, body) });
    }

    fn result(&mut self, node: usize, layout: Layout) -> Operand {
        Operand {
            slot: Some(self.new_slot(node)),
            dtype: self.trace[node].dtype,
            layout,
            shift: None,
            written: true,
            packed: None,
        }
    }

    fn stored_reads(&mut self, reads: &[Read]) -> Vec<Operand> {
        reads.iter().map(|read| self.operand(read, &read.layout)).collect()
    }

    /// An operand for a read. A constant is written out first, for the kernels that take no scalars.
    fn operand(&mut self, read: &Read, layout: &Layout) -> Operand {
        let source = &self.trace[read.node];
        if matches!(source.op, Some(Op::Constant(_))) && self.slot_of[read.node].is_none() {
            let scalar = Read { node: read.node, layout: Layout::contiguous(&[]), shift: None };
            self.slot_of[read.node] = Some(self.copy(&scalar, self.slot_for(read.node)));
        }
        Operand {
            slot: self.slot_of[read.node],
            dtype: source.dtype,
            layout: layout.clone(),
            shift: read.shift,
            written: false,
            packed: None,
        }
    }

    /// Emits a copy of `read` into a new slot, and gives that.
    fn copy(&mut self, read: &Read, into: Slot) -> usize {
        let mut draft = Draft::default();
        let value = self.value(&mut draft, read, &read.layout);
        let copied = draft.program.push(Instr::Map(Map::Cast, [value].into_iter().collect()), into.dtype);
        let slot = self.add_slot(into);
        let layout = Layout::contiguous(&read.layout.shape);
        draft.store(
            Operand { slot: Some(slot), dtype: into.dtype, layout, shift: None, written: true, packed: None },
            copied,
        );
        let shape = &read.layout.shape;
        let Draft { program, operands, scalars, .. } = draft;
        let kernel = Kernel::new(shape.clone(), shape.len(), operands, Body::Fused(program));
        self.schedule.kernels.push(Kernel { scalars, ..kernel });
        slot
    }

    /// The slot for an update or a scatter, which holds its first input: that input's own, if nothing else needs it.
    fn writable_base(&mut self, group: &Group) -> usize {
        let node = group.members[0].node;
        let base = &self.trace[node].reads[0];
        let reads = group.members.iter().flat_map(|member| &self.trace[member.node].reads);
        let alone = reads.filter(|read| read.node == base.node).count() == 1;
        if matches!(self.trace[base.node].op, Some(Op::Uninitialised)) {
            self.new_slot(node);
        } else if alone
            && self.dies_now(base.node)
            && base.shift.is_none()
            && base.layout.is_whole(self.trace[base.node].len)
        {
            self.slot_of[node] = self.slot_of[base.node];
        } else {
            self.slot_of[node] = Some(self.copy(base, self.slot_for(node)));
        }
        self.slot_of[node].unwrap_or_default()
    }

    /// The value that a member reads: another member's, a scalar, or a load.
    fn value(&mut self, draft: &mut Draft, read: &Read, layout: &Layout) -> usize {
        let source = &self.trace[read.node];
        if let Some(&value) = draft.values.get(&read.node) {
            return value;
        }
        if let (Some(Op::Constant(_)), Some(argument)) = (&source.op, source.argument) {
            draft.scalars.push(argument);
            let value = draft.program.push(Instr::Scalar(draft.scalars.len() - 1), source.dtype);
            return *draft.values.entry(read.node).or_insert(value);
        }
        let operand = self.operand(read, layout);
        let loads_it =
            |value: &crate::kernel::Value| matches!(value.instr, Instr::Load(at) if draft.operands[at] == operand);
        let earlier = draft.program.values.iter().position(loads_it);
        earlier.unwrap_or_else(|| draft.load(operand, Some(read.node)))
    }

    fn fused(&mut self, group: &Group) {
        let trace = self.trace;
        let mut draft = Draft::default();
        let is_matmul = |member: &&Member| matches!(trace[member.node].op, Some(Op::Contract { .. }));
        let in_order =
            group.members.iter().filter(is_matmul).chain(group.members.iter().rev().filter(|x| !is_matmul(x)));
        let mut results = Vec::new();
        for member in in_order {
            let entry = &trace[member.node];
            let mut input =
                |emitter: &mut Self, at: usize| emitter.value(&mut draft, &entry.reads[at], &member.reads[at]);
            let instr = match &entry.op {
                Some(Op::Reduce { op, .. }) => Instr::Reduce(*op, input(self, 0)),
                Some(Op::Contract { .. }) => {
                    let factors = [0, 1].map(|at| draft.load(self.operand(&entry.reads[at], &member.reads[at]), None));
                    draft.addends = self.addends(group, member);
                    let product = Instr::Map(Map::Binary(Binary::Mul), factors.into_iter().collect());
                    Instr::Reduce(Reduction::Sum, draft.program.push(product, entry.dtype.computed()))
                }
                Some(Op::Update { add, .. }) => {
                    let mut inputs: smallvec::SmallVec<[usize; 3]> = [input(self, 1)].into_iter().collect();
                    let slot = Some(self.writable_base(group));
                    let layout = member.access.clone();
                    let target = Operand {
                        slot,
                        dtype: entry.dtype,
                        layout,
                        shift: entry.argument,
                        written: false,
                        packed: None,
                    };
                    if *add {
                        inputs.push(draft.load(target.clone(), None));
                    }
                    let op = if *add { Map::Binary(Binary::Add) } else { Map::Cast };
                    let value = draft.program.push(Instr::Map(op, inputs), entry.dtype);
                    draft.store(Operand { written: true, ..target }, value);
                    continue;
                }
                Some(Op::Map(op)) => Instr::Map(*op, (0..entry.reads.len()).map(|at| input(self, at)).collect()),
                _ => Instr::Map(Map::Cast, [input(self, 0)].into_iter().collect()),
            };
            let value = draft.program.push(instr, entry.dtype);
            draft.values.insert(member.node, value);
            if member.stored {
                results.push((member, value));
            }
        }
        for (member, value) in results {
            let operand = match self.overwritable(&draft, group, member, value) {
                Some(input) => {
                    self.slot_of[member.node] = input.slot;
                    Operand { written: true, ..input }
                }
                None => self.result(member.node, member.access.clone()),
            };
            draft.store(operand, value);
        }

        let Draft { program, mut operands, scalars, addends, .. } = draft;
        let order: Shape = group.row_axes().into_iter().chain(group.columns.iter().copied()).collect();
        for operand in &mut operands {
            operand.layout = operand.layout.permute(&order);
        }
        debug_assert!(!group.has_matmul || matches!(program.values[MATMUL_SUM].instr, Instr::Reduce(..)));
        self.schedule.kernels.push(Kernel {
            shape: order.iter().map(|&axis| group.shape[axis]).collect(),
            row_rank: order.len() - group.columns.len(),
            operands,
            scalars,
            body: if group.has_matmul { Body::Matmul(program) } else { Body::Fused(program) },
            addends,
        });
    }

    /// A matmul over the group's rows for each addend (further pair of inputs) of a contraction.
    fn addends(&mut self, group: &Group, member: &Member) -> Vec<Kernel> {
        let entry = &self.trace[member.node];
        let rows = group.row_axes();
        let mut factor = |(read, in_group): (&Read, &Layout)| {
            let by_row = in_group.permute(&rows);
            let terms = read.layout.dims().next_back();
            self.operand(read, &Layout::from_dims(by_row.dims().chain(terms), in_group.offset))
        };
        let factors: Vec<Operand> = entry.addends().iter().zip(&member.reads[2..]).map(&mut factor).collect();
        let matmul = |pair: &[Operand]| {
            let body = Body::Matmul(Program::of_matmul(pair[0].dtype, entry.dtype));
            Kernel::new(pair[0].layout.shape.clone(), rows.len(), pair.to_vec(), body)
        };
        factors.chunks(2).map(matmul).collect()
    }

    /// An input that `member` can be written over, element for element. First operands are tried first, so that
    /// `state * decay + …` stays in its own buffer from step to step.
    fn overwritable(&self, draft: &Draft, group: &Group, member: &Member, value: usize) -> Option<Operand> {
        if group.multi_pass && !group.broadcast_axes(&member.access).is_empty() {
            return None;
        }
        let mut waiting = vec![value];
        let mut seen = vec![false; draft.program.values.len()];
        while let Some(value) = waiting.pop() {
            let instr = &draft.program.values[value].instr;
            for &input in instr.inputs().iter().rev() {
                if !seen[input] {
                    seen[input] = true;
                    waiting.push(input);
                }
            }
            let &Instr::Load(at) = instr else { continue };
            let (operand, Some(source)) = (&draft.operands[at], draft.sources[at]) else { continue };
            let alike = |node: usize| -> (usize, DType) { (self.trace[node].len, self.trace[node].dtype) };
            if self.dies_now(source)
                && alike(source) == alike(member.node)
                && (&operand.layout, operand.shift) == (&member.access, None)
                && draft.all_operands().filter(|other| other.slot == operand.slot).count() == 1
            {
                return Some(operand.clone());
            }
        }
        None
    }
}

impl Draft {
    fn all_operands(&self) -> impl Iterator<Item = &Operand> {
        self.operands.iter().chain(self.addends.iter().flat_map(|addend| &addend.operands))
    }

    fn load(&mut self, operand: Operand, source: Option<usize>) -> usize {
        let value = self.program.push(Instr::Load(self.operands.len()), operand.dtype);
        self.operands.push(operand);
        self.sources.push(source);
        value
    }

    fn store(&mut self, operand: Operand, value: usize) {
        self.program.stores.push(Store { operand: self.operands.len(), value });
        self.operands.push(operand);
        self.sources.push(None);
    }
}
