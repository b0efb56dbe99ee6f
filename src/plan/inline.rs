//! Moving a kernel's work into the matrix-vector products that read its result. Decoding is a long chain of small
//! kernels, each of which takes less time than its dispatch does.

use super::emit::Schedule;
use crate::kernel::{Body, Contraction, FusionLimits, Instr, Kernel, Operand, Program, Store};
use crate::layout::{Layout, Shape};

/// How an operand of the earlier kernel lies over the domain of the later.
type Placement = fn(operand: &Operand, later: &Kernel) -> Layout;

pub fn inline(schedule: &mut Schedule, limits: FusionLimits) {
    if limits.small_matvec == 0 || !schedule.kernels.iter().any(is_matvec) {
        return;
    }
    let mut users: Vec<Vec<usize>> = vec![Vec::new(); schedule.slots.len()];
    for (index, kernel) in schedule.kernels.iter().enumerate() {
        for (slot, _) in kernel.stored_operands() {
            users[slot].push(index);
        }
    }
    // A result of the plan has a reader outside it.
    for &(_, slot) in &schedule.outputs {
        users[slot].push(usize::MAX);
    }
    let mut kernels: Vec<Option<Kernel>> = schedule.kernels.drain(..).map(|kernel| Some(squeezed(kernel))).collect();
    for index in (0..kernels.len()).rev() {
        let Some(joined) = into_readers(&kernels, index, &users, limits) else { continue };
        kernels[index] = None;
        for (reader, kernel) in joined {
            for (slot, _) in kernel.stored_operands() {
                users[slot].push(reader);
            }
            kernels[reader] = Some(kernel);
        }
    }
    schedule.kernels = kernels.into_iter().flatten().collect();
}

fn is_matvec(kernel: &Kernel) -> bool {
    match &kernel.body {
        Body::Matmul(_) if kernel.addends.is_empty() => {
            let [_, m, n, _] = Contraction::of(kernel).sizes(kernel);
            m == 1 || n == 1
        }
        Body::Fused(program) => program.inlined_matmuls > 0,
        _ => false,
    }
}

/// Drops a matrix-vector product's row axes of size 1, so that products of equal size have equal shapes.
fn squeezed(mut kernel: Kernel) -> Kernel {
    if is_matvec(&kernel) {
        let axes: Shape =
            (0..kernel.shape.len()).filter(|&axis| axis >= kernel.row_rank || kernel.shape[axis] > 1).collect();
        for operand in &mut kernel.operands {
            operand.layout = operand.layout.permute(&axes);
        }
        kernel.row_rank -= kernel.shape.len() - axes.len();
        kernel.shape = axes.iter().map(|&axis| kernel.shape[axis]).collect();
    }
    kernel
}

/// The readers of kernel `index`, each with that kernel inlined, or `None` unless they can all take it.
fn into_readers(
    kernels: &[Option<Kernel>],
    index: usize,
    users: &[Vec<usize>],
    limits: FusionLimits,
) -> Option<Vec<(usize, Kernel)>> {
    const MOST_KERNELS_BETWEEN: usize = 16;
    let earlier = kernels[index].as_ref()?;
    let &[Store { operand: result, .. }] = &earlier.program()?.stores[..] else { return None };
    let result = &earlier.operands[result];
    let is_gone = |user: usize| kernels.get(user).is_some_and(Option::is_none);
    let mut readers: Vec<usize> = users[result.slot?].iter().copied().filter(|&x| x != index && !is_gone(x)).collect();
    readers.sort_unstable();
    readers.dedup();
    // Once a kernel has overwritten the result's slot, later readers of the slot read something else.
    let overwrites = |&user: &usize| kernels.get(user).into_iter().flatten().any(|x| x.operands.contains(result));
    if let Some(at) = readers.iter().position(overwrites) {
        readers.truncate(at + 1);
    }
    let last = *readers.last()?;
    if readers[0] <= index || last > index + MOST_KERNELS_BETWEEN {
        return None;
    }
    let changes_an_input = |(slot, operand): (usize, &Operand)| {
        operand.written && earlier.operands.iter().any(|own| !own.written && own.slot == Some(slot))
    };
    if kernels.get(index + 1..=last)?.iter().flatten().flat_map(Kernel::stored_operands).any(changes_an_input) {
        return None;
    }
    let join = |&reader: &usize| {
        let later = kernels[reader].as_ref().filter(|later| is_matvec(later))?;
        let placement: Placement = if readers.len() == 1 && has_the_same_rows(earlier, later) {
            |operand, _| operand.layout.clone()
        } else if makes_the_vector(earlier, later, limits) {
            along_k
        } else {
            return None;
        };
        let kernel = joined(earlier, result, later, placement)?;
        let fits =
            kernel.stored_operands().count() + 2 <= limits.buffers && kernel.program()?.values.len() <= limits.ops;
        fits.then_some((reader, kernel))
    };
    readers.iter().map(join).collect()
}

/// Whether both are matrix-vector products of one size, such as a gated MLP's gate and up projections. Joining them
/// recomputes nothing.
fn has_the_same_rows(earlier: &Kernel, later: &Kernel) -> bool {
    is_matvec(earlier) && (&earlier.shape, earlier.row_rank) == (&later.shape, later.row_rank)
}

/// Whether `earlier` computes just the vector of a small matrix-vector product, as a norm does. Each row of the product
/// then recomputes it.
fn makes_the_vector(earlier: &Kernel, later: &Kernel, limits: FusionLimits) -> bool {
    let is_one_line = |kernel: &Kernel| kernel.shape.last() == Some(&kernel.columns());
    let is_small = later.rows() * later.columns() <= limits.small_matvec && later.columns() <= limits.row_len;
    let is_the_vector = earlier.rows() == 1 && earlier.columns() == later.columns();
    matches!(earlier.body, Body::Fused(_)) && is_the_vector && is_one_line(earlier) && is_one_line(later) && is_small
}

fn along_k(operand: &Operand, later: &Kernel) -> Layout {
    let rows = Layout::repeated(&later.shape[..later.shape.len() - 1]);
    Layout::from_dims(rows.dims().chain(operand.layout.dims().next_back()), operand.layout.offset)
}

/// `later`, with the program of `earlier` in place of its loads of `result`.
fn joined(earlier: &Kernel, result: &Operand, later: &Kernel, placement: Placement) -> Option<Kernel> {
    let first = earlier.program()?;
    let second = later.program()?;
    let placed = |operand: &Operand| Operand { layout: placement(operand, later), written: false, ..operand.clone() };
    let mut replaced = Vec::new();
    for (id, value) in second.values.iter().enumerate() {
        match value.instr {
            Instr::Load(operand) if later.operands[operand] == placed(result) => {
                replaced.push((id, first.stores[0].value))
            }
            Instr::Load(operand) if later.operands[operand].slot == result.slot => return None,
            _ => {}
        }
    }
    let mut kernel = later.clone();
    kernel.operands.extend(earlier.operands.iter().map(placed));
    kernel.scalars.extend(&earlier.scalars);
    let inlined_matmuls = first.matmul_count() + second.matmul_count();
    let start = Program { inlined_matmuls, ..first.clone() }.after(later.operands.len(), later.scalars.len());
    Some(kernel.with_program(second, &replaced, start, Body::Fused))
}
