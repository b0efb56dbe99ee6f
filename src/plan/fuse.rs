//! Deciding which nodes share a kernel.
//!
//! Nodes are taken from last to first. Each joins the earliest group that reads it, if it can, and is stored if
//! anything else needs it. So nothing is computed twice, and no cycle can form between groups.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::group::{Group, Member};
use super::trace::{Entry, Trace};
use crate::graph::Op;
use crate::kernel::{Binary, FusionLimits, Map, Reduction};
use crate::layout::{Layout, count};

/// In a domain this small, working a value out again for each element costs less than a dispatch.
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
    let (widths, searched) = (row_widths(trace), searched_for_extremes(trace));
    let mut groups: Vec<Group> = Vec::new();
    let mut uses: Vec<Vec<Use>> = vec![Vec::new(); trace.len()];
    for (node, entry) in trace.iter().enumerate().rev().filter(|(_, entry)| entry.op.is_some() && !entry.is_implicit())
    {
        // Groups are made last first, so the earliest reader has the highest index.
        let reader = uses[node].iter().map(|used| used.group).max();
        let joined = reader.and_then(|reader| {
            let (here, elsewhere): (Vec<Use>, Vec<Use>) = uses[node].iter().partition(|used| used.group == reader);
            let stored = entry.kept || searched[node] || !elsewhere.is_empty();
            let grown = join(&groups[reader], trace, node, &here, stored, widths[node], limits)?;
            grown.fits(trace, limits).then_some((reader, grown))
        });
        let group = match joined {
            Some((reader, grown)) => {
                groups[reader] = grown;
                reader
            }
            None => {
                groups.push(begin(node, entry));
                groups.len() - 1
            }
        };
        let member = groups[group].members.len() - 1;
        for (input, read) in entry.reads.iter().enumerate() {
            uses[read.node].push(Use { group, member, input });
        }
    }
    schedule(trace, groups)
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
    let (mut reduced, mut compared) = (vec![false; trace.len()], vec![false; trace.len()]);
    for entry in trace {
        let marks = match entry.op {
            Some(Op::Reduce { op: Reduction::Max | Reduction::Min, .. }) => &mut reduced,
            Some(Op::Map(Map::Binary(Binary::Eq))) => &mut compared,
            _ => continue,
        };
        entry.reads.iter().for_each(|read| marks[read.node] = true);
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

fn terms(entry: &Entry) -> usize {
    let shape = &entry.reads[0].layout.shape;
    count(&shape[shape.len() - reduced_rank(entry)..])
}

/// A group of one node, over the shape of its last input.
fn begin(node: usize, entry: &Entry) -> Group {
    let shape = entry.reads.last().map_or(&[][..], |read| &read.layout.shape);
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
    let mut reads: smallvec::SmallVec<[Layout; 3]> = entry.reads.iter().map(|read| tidy(&read.layout)).collect();
    if matches!(entry.op, Some(Op::Update { .. })) {
        // The base is not read in this domain: the region is written into it.
        reads[0] = tidy(&access);
    }
    group.members.push(Member { node, access: tidy(&access), reads, stored: true });
    group
}

/// `group` with `node` in it, if its `uses` there allow.
fn join(
    group: &Group,
    trace: &Trace,
    node: usize,
    uses: &[Use],
    stored: bool,
    width: Option<usize>,
    limits: FusionLimits,
) -> Option<Group> {
    let entry = &trace[node];
    let mut access = group.members[uses[0].member].reads[uses[0].input].clone();
    let mut read_per_column = false;
    for used in uses {
        let member = &group.members[used.member];
        let reader = &trace[member.node];
        let open = matches!(
            (reader.op.as_ref()?, used.input),
            (Op::Map(_) | Op::Reduce { .. } | Op::Guard { .. }, _) | (Op::Update { .. }, 1)
        );
        if !open || reader.reads[used.input].shift.is_some() || member.reads[used.input] != access {
            return None;
        }
        read_per_column |= reduced_rank(reader) > 0 || group.still_axes(&member.access) != group.columns;
    }
    let still = group.still_axes(&access);
    let repeats = group.size_along(&still);
    let per_row = !still.is_empty() && (still == group.columns || (group.columns.is_empty() && width == Some(repeats)));
    let mut grown = group.clone();
    match entry.op.as_ref()? {
        // A value that is stored anyway is better left for a matmul's epilogue than put before a reduction. And one
        // that follows reductions is better left with them, so that they share a kernel.
        Op::Map(_) if still.is_empty() && !group.columns.is_empty() && (stored || width.is_some()) => return None,
        Op::Map(_) if still.is_empty() => {}
        Op::Map(_) | Op::Reduce { .. } if per_row && !group.has_matmul => {
            if matches!(entry.op, Some(Op::Reduce { .. })) && terms(entry) != repeats {
                return None;
            }
            if read_per_column || group.columns.is_empty() {
                let innermost = group.shape[still[0]..].iter().product::<usize>() == repeats;
                let worthwhile = repeats <= SHORT_ROW || (innermost && entry.len >= MANY_ROWS);
                if !worthwhile || repeats > limits.row_len {
                    return None;
                }
                grown.multi_pass = true;
            }
            grown.columns = still;
        }
        Op::Map(_) if per_row => {}
        Op::Map(_) if !stored && !group.has_matmul && count(&group.shape) <= SMALL_DOMAIN => {}
        op @ (Op::Reduce { .. } | Op::Contract { .. }) if still.is_empty() && group.columns.is_empty() => {
            grown.add_columns(terms(entry), &mut access);
            grown.has_matmul = matches!(op, Op::Contract { .. });
        }
        _ => return None,
    }
    grown.admit(node, entry, access, stored)?;
    Some(grown)
}

/// Runs each group where its heaviest node was recorded, or as soon after as its inputs allow. A matmul that joined
/// a much later op would otherwise keep its operands alive until then.
fn schedule(trace: &Trace, groups: Vec<Group>) -> Vec<Group> {
    let mut group_of = vec![None; trace.len()];
    for (index, group) in groups.iter().enumerate() {
        group.members.iter().for_each(|member| group_of[member.node] = Some(index));
    }
    let (mut waits_for, mut readers) = (vec![0; groups.len()], vec![Vec::new(); groups.len()]);
    for (index, group) in groups.iter().enumerate() {
        let reads = group.members.iter().flat_map(|member| &trace[member.node].reads);
        for source in reads.filter_map(|read| group_of[read.node]).filter(|&source| source != index) {
            waits_for[index] += 1;
            readers[source].push(index);
        }
    }
    let turn = |index: usize| {
        let members = &groups[index].members;
        let heavy = members.iter().find(|member| reduced_rank(&trace[member.node]) > 0 && !groups[index].multi_pass);
        Reverse((heavy.unwrap_or(&members[0]).node, index))
    };
    let mut ready: BinaryHeap<_> = (0..groups.len()).filter(|&index| waits_for[index] == 0).map(turn).collect();
    let mut order = Vec::new();
    while let Some(Reverse((_, index))) = ready.pop() {
        order.push(groups[index].clone());
        for &reader in &readers[index] {
            waits_for[reader] -= 1;
            ready.extend((waits_for[reader] == 0).then(|| turn(reader)));
        }
    }
    order
}
