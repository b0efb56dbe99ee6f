//! Deciding which nodes share a kernel.
//!
//! Nodes are taken from last to first. Each joins the earliest group that reads it, if it can, and is stored if
//! anything else needs it. So nothing is computed twice, and no cycle can form between groups.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::group::{Group, Member};
use super::trace::{Entry, Read, Trace};
use crate::graph::Op;
use crate::kernel::{Binary, FusionLimits, Map, Reduction};
use crate::layout::{Layout, count};

/// In a domain this small, recomputing a value for each element costs less than a dispatch.
const SMALL_DOMAIN: usize = 1 << 14;
/// A row up to this long is worth a kernel of several passes even if there are few rows.
const SHORT_ROW: usize = 4096;
const MANY_ROWS: usize = 16;

/// One input of one member of a group.
#[derive(Clone, Copy)]
struct Use {
    group: usize,
    member: usize,
    input: usize,
}

/// The groups, in the order to run them.
pub fn fuse(trace: &Trace, limits: FusionLimits) -> Vec<Group> {
    let widths = row_widths(trace);
    let searched = searched_for_extremes(trace);
    let mut fuser = Fuser { trace, limits, groups: Vec::new(), uses: vec![Vec::new(); trace.len()] };
    for (node, entry) in trace.iter().enumerate().rev().filter(|(_, entry)| !entry.needs_no_kernel()) {
        let candidate = Candidate { node, stored: entry.kept || searched[node], row_width: widths[node] };
        let group = fuser.join_all_readers(candidate).or_else(|| fuser.join_earliest_reader(candidate));
        let group = group.unwrap_or_else(|| fuser.push(new_group(node, entry)));
        let member = fuser.groups[group].members.len() - 1;
        for (input, read) in entry.reads.iter().enumerate() {
            fuser.uses[read.node].push(Use { group, member, input });
        }
    }
    schedule(trace, fuser.groups.into_iter().filter(|group| !group.members.is_empty()).collect())
}

struct Fuser<'a> {
    trace: &'a Trace,
    limits: FusionLimits,
    /// Each group reads only from groups after it, and from nodes that have no group yet.
    groups: Vec<Group>,
    /// For each node, its readers so far.
    uses: Vec<Vec<Use>>,
}

/// A node that is looking for a group.
#[derive(Clone, Copy)]
struct Candidate {
    node: usize,
    /// Something outside the group needs its value.
    stored: bool,
    /// See [`row_widths`].
    row_width: Option<usize>,
}

impl Fuser<'_> {
    fn push(&mut self, group: Group) -> usize {
        self.groups.push(group);
        self.groups.len() - 1
    }

    fn join_earliest_reader(&mut self, candidate: Candidate) -> Option<usize> {
        let uses = &self.uses[candidate.node];
        let reader = uses.iter().map(|used| used.group).max()?;
        let (here, elsewhere): (Vec<Use>, Vec<Use>) = uses.iter().partition(|used| used.group == reader);
        let candidate = Candidate { stored: candidate.stored || !elsewhere.is_empty(), ..candidate };
        self.groups[reader] = self.join(&self.groups[reader], candidate, &here)?;
        Some(reader)
    }

    /// Makes one group of a node and the two that read it, so that it need not be stored. They must be elementwise,
    /// and read nothing that was recorded after the node, which shows that neither waits for the other.
    fn join_all_readers(&mut self, candidate: Candidate) -> Option<usize> {
        let trace = self.trace;
        let uses = &self.uses[candidate.node];
        let first = uses.first()?.group;
        let second = uses.last()?.group;
        let one = &self.groups[first];
        let other = &self.groups[second];
        let can_run_now = |group: &Group| {
            let is_inside = |node: usize| group.members.iter().any(|member| member.node == node);
            let is_ready =
                |read: &Read| read.node <= candidate.node || trace[read.node].needs_no_kernel() || is_inside(read.node);
            let mut entries = group.members.iter().map(|member| &trace[member.node]);
            entries.all(|entry| matches!(entry.op, Some(Op::Map(_))) && entry.reads.iter().all(is_ready))
        };
        let are_two = first != second && uses.iter().all(|used| [first, second].contains(&used.group));
        if candidate.stored || !are_two || one.shape != other.shape || !can_run_now(one) || !can_run_now(other) {
            return None;
        }
        let both = self.groups.len();
        let before = one.members.len();
        let moved = |used: Use| match used.group {
            group if group == first => Use { group: both, ..used },
            group if group == second => Use { group: both, member: before + used.member, ..used },
            _ => used,
        };
        let together = Group { members: [&one.members[..], &other.members].concat(), ..one.clone() };
        let grown = self.join(&together, candidate, &uses.iter().copied().map(moved).collect::<Vec<_>>())?;
        for read in together.members.iter().flat_map(|member| &trace[member.node].reads) {
            for used in &mut self.uses[read.node] {
                *used = moved(*used);
            }
        }
        self.groups[first].members.clear();
        self.groups[second].members.clear();
        Some(self.push(grown))
    }

    /// `group` with the candidate added, if its `uses` there allow.
    fn join(&self, group: &Group, candidate: Candidate, uses: &[Use]) -> Option<Group> {
        let Candidate { node, stored, row_width } = candidate;
        let trace = self.trace;
        let entry = &trace[node];
        let mut access = group.members[uses[0].member].reads[uses[0].input].clone();
        let is_in_step =
            |used: &Use| takes_a_value(trace, group, *used) && group.members[used.member].reads[used.input] == access;
        if !uses.iter().all(is_in_step) {
            return None;
        }
        // The axes of the domain along which the same element of the node is used again.
        let broadcast = group.broadcast_axes(&access);
        let used_once = broadcast.is_empty();
        let repeats = group.size_along(&broadcast);
        let reduces = !group.columns.is_empty();
        let one_for_each_row =
            !used_once && if reduces { broadcast == group.columns } else { row_width == Some(repeats) };
        let is_cheap_to_repeat = !stored && !group.has_matmul && count(&group.shape) <= SMALL_DOMAIN;
        // A value that is stored anyway is better left for a matmul's epilogue than put before a reduction. And one
        // that follows reductions is better left with them, so that they share a kernel.
        let is_better_elsewhere = reduces && (stored || row_width.is_some());

        let mut grown = group.clone();
        match entry.op.as_ref()? {
            Op::Map(_) if used_once && is_better_elsewhere => return None,
            Op::Map(_) if used_once => {}
            op @ (Op::Map(_) | Op::Reduce { .. }) if one_for_each_row && !group.has_matmul => {
                let reduces_other_rows = matches!(op, Op::Reduce { .. }) && terms(entry) != repeats;
                let needs_second_pass = !reduces || uses.iter().any(|used| reads_in_each_column(trace, group, *used));
                if reduces_other_rows || (needs_second_pass && !self.second_pass_pays(group, &broadcast, entry.len)) {
                    return None;
                }
                grown.multi_pass |= needs_second_pass;
                grown.columns = broadcast;
            }
            Op::Map(_) if one_for_each_row || is_cheap_to_repeat => {}
            op @ (Op::Reduce { .. } | Op::Contract { .. }) if used_once && !reduces => {
                grown.add_columns(terms(entry), &mut access);
                grown.has_matmul = matches!(op, Op::Contract { .. });
            }
            _ => return None,
        }
        grown.admit(node, entry, access, stored)?;
        grown.fits(trace, self.limits).then_some(grown)
    }

    /// Whether one kernel should walk each of these `rows` along `columns` more than once.
    fn second_pass_pays(&self, group: &Group, columns: &[usize], rows: usize) -> bool {
        let len = group.size_along(columns);
        let is_innermost = count(&group.shape[columns[0]..]) == len;
        len <= self.limits.row_len && (len <= SHORT_ROW || (is_innermost && rows >= MANY_ROWS))
    }
}

/// Whether a use can take a value from the kernel's own program. A matmul's operand or a gather's table must be in
/// memory.
fn takes_a_value(trace: &Trace, group: &Group, used: Use) -> bool {
    let reader = &trace[group.members[used.member].node];
    let is_scalar_input = matches!(
        (&reader.op, used.input),
        (Some(Op::Map(_) | Op::Reduce { .. } | Op::Guard { .. }), _) | (Some(Op::Update { .. }), 1)
    );
    is_scalar_input && reader.reads[used.input].shift.is_none()
}

fn reads_in_each_column(trace: &Trace, group: &Group, used: Use) -> bool {
    let member = &group.members[used.member];
    reduced_rank(&trace[member.node]) > 0 || group.broadcast_axes(&member.access) != group.columns
}

/// For each node that is a reduction, or an elementwise op on one, the length of the rows that were reduced.
fn row_widths(trace: &Trace) -> Vec<Option<usize>> {
    let mut widths: Vec<Option<usize>> = Vec::new();
    for entry in trace {
        widths.push(match entry.op {
            Some(Op::Reduce { .. }) => Some(terms(entry)),
            Some(Op::Map(_)) => {
                entry.reads.iter().filter(|x| trace[x.node].len == entry.len).find_map(|x| widths[x.node])
            }
            _ => None,
        });
    }
    widths
}

/// Whether each node is compared with its own maximum or minimum. Then both must see the same stored bits, where two
/// fused copies might round differently.
fn searched_for_extremes(trace: &Trace) -> Vec<bool> {
    let mut reduced = vec![false; trace.len()];
    let mut compared = vec![false; trace.len()];
    for entry in trace {
        let marks = match entry.op {
            Some(Op::Reduce { op: Reduction::Max | Reduction::Min, .. }) => &mut reduced,
            Some(Op::Map(Map::Binary(Binary::Eq))) => &mut compared,
            _ => continue,
        };
        for read in &entry.reads {
            marks[read.node] = true;
        }
    }
    reduced.into_iter().zip(compared).map(|(reduced, compared)| reduced && compared).collect()
}

fn reduced_rank(entry: &Entry) -> usize {
    match entry.op {
        Some(Op::Reduce { rank, .. } | Op::Contract { rank }) => rank,
        Some(Op::Scatter { .. }) => 1,
        _ => 0,
    }
}

/// How many elements a node reduces for each of its results.
fn terms(entry: &Entry) -> usize {
    let shape = &entry.reads[0].layout.shape;
    count(&shape[shape.len() - reduced_rank(entry)..])
}

/// A group of one node, over the shape of its last input.
fn new_group(node: usize, entry: &Entry) -> Group {
    let shape = &entry.layouts().last().map(|layout| layout.shape).unwrap_or_default();
    let row_rank = shape.len() - reduced_rank(entry);
    let mut group = Group::over(shape);
    group.columns = (row_rank..shape.len()).filter(|&axis| shape[axis] > 1).collect();
    group.has_matmul = matches!(entry.op, Some(Op::Contract { .. }));
    let rows = Layout::contiguous(&shape[..row_rank]);
    let access = match &entry.op {
        Some(Op::Update { region, .. }) => (**region).clone(),
        _ => Layout::from_dims(rows.dims().chain(Layout::repeated(&shape[row_rank..]).dims()), 0),
    };
    // With a stride of 0 on axes of size 1, equal reads have equal layouts.
    let tidy = |layout: &Layout| {
        Layout::from_dims(layout.dims().map(|(size, x)| (size, x * i64::from(size > 1))), layout.offset)
    };
    let mut reads: smallvec::SmallVec<[Layout; 3]> = entry.layouts().map(|layout| tidy(&layout)).collect();
    if matches!(entry.op, Some(Op::Update { .. })) {
        // The base is not read in this domain: the region is written into it.
        reads[0] = tidy(&access);
    }
    group.members.push(Member { node, access: tidy(&access), reads, stored: true });
    group
}

/// Runs each group where its heaviest node was recorded, or as soon after as its inputs allow. A matmul that joined
/// a much later op would otherwise keep its operands alive until then.
fn schedule(trace: &Trace, groups: Vec<Group>) -> Vec<Group> {
    let mut group_of = vec![None; trace.len()];
    for (index, group) in groups.iter().enumerate() {
        for member in &group.members {
            group_of[member.node] = Some(index);
        }
    }
    let mut waits_for = vec![0; groups.len()];
    let mut readers = vec![Vec::new(); groups.len()];
    for (index, group) in groups.iter().enumerate() {
        let reads = group.members.iter().flat_map(|member| &trace[member.node].reads);
        for source in reads.filter_map(|read| group_of[read.node]).filter(|&source| source != index) {
            waits_for[index] += 1;
            readers[source].push(index);
        }
    }
    let priority = |index: usize| {
        let members = &groups[index].members;
        let heavy = members.iter().find(|member| reduced_rank(&trace[member.node]) > 0 && !groups[index].multi_pass);
        Reverse((heavy.unwrap_or(&members[0]).node, index))
    };
    let mut ready: BinaryHeap<_> = (0..groups.len()).filter(|&index| waits_for[index] == 0).map(priority).collect();
    let mut order = Vec::new();
    while let Some(Reverse((_, index))) = ready.pop() {
        order.push(groups[index].clone());
        for &reader in &readers[index] {
            waits_for[reader] -= 1;
            if waits_for[reader] == 0 {
                ready.push(priority(reader));
            }
        }
    }
    order
}
