//! The nodes that share one kernel, each seen from the kernel's domain.

use smallvec::SmallVec;

use super::trace::{Entry, Trace};
use crate::graph::Op;
use crate::kernel::FusionLimits;
use crate::layout::{Layout, Shape, count};

#[derive(Clone)]
pub struct Group {
    pub shape: Shape,
    /// The axes of the domain that are reduced.
    pub columns: Shape,
    /// Each comes before the members that it reads.
    pub members: Vec<Member>,
    pub has_matmul: bool,
    /// Some row's total is used across that row's columns.
    pub multi_pass: bool,
}

#[derive(Clone)]
pub struct Member {
    pub node: usize,
    /// Which of the node's elements each point of the domain is.
    pub access: Layout,
    /// Which element of each input it reads there.
    pub reads: SmallVec<[Layout; 3]>,
    pub stored: bool,
}

impl Group {
    /// An empty group over `shape`.
    pub fn over(shape: &[usize]) -> Self {
        Self {
            shape: Shape::from_slice(shape),
            columns: Shape::new(),
            members: Vec::new(),
            has_matmul: false,
            multi_pass: false,
        }
    }

    /// The axes along which `layout` is broadcast.
    pub fn broadcast_axes(&self, layout: &Layout) -> Shape {
        (0..self.shape.len()).filter(|&axis| self.shape[axis] > 1 && layout.strides[axis] == 0).collect()
    }

    pub fn row_axes(&self) -> Shape {
        (0..self.shape.len()).filter(|axis| !self.columns.contains(axis)).collect()
    }

    pub fn size_along(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.shape[axis]).product()
    }

    /// Adds a reduced axis, along which `access` and every member so far are broadcast.
    pub fn add_columns(&mut self, size: usize, access: &mut Layout) {
        self.columns.push(self.shape.len());
        self.shape.push(size);
        for layout in self.layouts().chain([access]) {
            layout.shape.push(size);
            layout.strides.push(0);
        }
    }

    /// Adds a node, splitting axes until strides can express its reads. A reduction's inputs span the columns too.
    pub fn admit(&mut self, node: usize, entry: &Entry, access: Layout, stored: bool) -> Option<()> {
        let mut source = access.clone();
        if matches!(entry.op, Some(Op::Reduce { .. } | Op::Contract { .. })) {
            let mut terms = 1;
            for &axis in self.columns.iter().rev() {
                source.strides[axis] = terms;
                terms *= self.shape[axis] as i64;
            }
            for axis in self.row_axes() {
                source.strides[axis] *= terms;
            }
        }
        // Until the reads are known, `source` stands in for them, so that it is split along with the rest.
        self.members.push(Member { node, access, reads: SmallVec::from_iter([source]), stored });
        let newest = self.members.len() - 1;
        for layout in entry.layouts() {
            for boundary in Layout::contiguous(&layout.merged().shape).strides {
                let straddles = |(size, step): (usize, i64)| step < boundary && boundary < step * size as i64;
                let source = &self.members[newest].reads[0];
                let straddling = source.dims().position(straddles);
                if let Some(axis) = straddling {
                    let inner = (boundary / source.strides[axis]) as usize;
                    if boundary % source.strides[axis] != 0 || !self.shape[axis].is_multiple_of(inner) {
                        return None;
                    }
                    self.split_axis(axis, inner);
                }
            }
        }
        let source = self.members[newest].reads.remove(0);
        self.members[newest].reads = entry.layouts().map(|layout| layout.through(&source)).collect::<Option<_>>()?;
        Some(())
    }

    fn split_axis(&mut self, axis: usize, inner: usize) {
        self.shape[axis] /= inner;
        self.shape.insert(axis + 1, inner);
        let moved = |&column: &usize| column + usize::from(column > axis)..=column + usize::from(column >= axis);
        self.columns = self.columns.iter().flat_map(moved).collect();
        for layout in self.layouts() {
            layout.split_axis(axis, inner);
        }
    }

    fn layouts(&mut self) -> impl Iterator<Item = &mut Layout> {
        self.members.iter_mut().flat_map(|member| member.reads.iter_mut().chain([&mut member.access]))
    }

    /// Whether a device could run this as one kernel.
    pub fn fits(&self, trace: &Trace, limits: FusionLimits) -> bool {
        const TINY: usize = 256;
        const MAX_REDUCES: usize = 4;
        const MAX_MATMUL_STORES: usize = 2;
        let mut loads: Vec<(usize, &Layout, Option<usize>)> = Vec::new();
        let mut reduces = 0;
        let mut bindings = 0;
        for member in &self.members {
            let entry = &trace[member.node];
            let is_matmul = matches!(entry.op, Some(Op::Contract { .. }));
            reduces += usize::from(matches!(entry.op, Some(Op::Reduce { .. })));
            for (read, layout) in entry.reads.iter().zip(&member.reads) {
                let inside = trace[read.node].is_implicit() || self.members.iter().any(|other| other.node == read.node);
                if is_matmul || !(inside || loads.contains(&(read.node, layout, read.shift))) {
                    loads.push((read.node, layout, read.shift));
                }
            }
            bindings += usize::from(member.stored);
        }
        let span = |layout: &Layout| {
            self.columns.iter().map(|&axis| layout.strides[axis].abs() * self.shape[axis] as i64).sum::<i64>()
        };
        let stores = self.members.iter().filter(|member| member.stored).map(|member| &member.access);
        let rows_fit =
            || loads.iter().map(|&(_, layout, _)| layout).chain(stores).all(|layout| span(layout) <= limits.row_span);
        // A long reduction may be split, which takes a buffer for each partial result.
        let partials = if self.multi_pass { 0 } else { reduces + usize::from(self.has_matmul) };
        let buffers_fit = loads.len() + bindings + partials <= limits.buffers;
        let max_ops = if count(&self.shape) <= TINY { limits.tiny_ops } else { limits.ops };
        let ops_fit = self.members.len() <= max_ops;
        let epilogue_fits = bindings <= MAX_MATMUL_STORES && self.members.len() <= limits.epilogue_ops;
        buffers_fit
            && ops_fit
            && reduces <= MAX_REDUCES
            && (!self.has_matmul || epilogue_fits)
            && (!self.multi_pass || rows_fit())
    }
}
