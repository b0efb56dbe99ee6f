//! Moving a kernel's work into the matrix-vector products that read its result. Decoding is a long chain of small
//! kernels, each of which takes less time than its dispatch does.

use super::emit::Schedule;
use crate::kernel::{Body, Contraction, FusionLimits, Instr, Kernel, Operand, Program};
use crate::layout::{Layout, Shape};

/// How an operand of the earlier kernel lies over the domain of the later.
type Placement = fn(operand: &Operand, later: &Kernel) -> Layout;

pub fn inline(schedule: &mut Schedule, limits: FusionLimits) {
    if limits.small_product == 0 || !schedule.kernels.iter().any(is_vector_product) {
        return;
    }
    let mut users: Vec<Vec<usize>> = vec![Vec::new(); schedule.slots.len()];
    for (index, kernel) in schedule.kernels.iter().enumerate() {
        kernel.stored_operands().for_each(|(slot, _)| users[slot].push(index));
    }
    // A result of the plan has a reader outside it.
    schedule.outputs.iter().for_each(|&(_, slot)| users[slot].push(usize::MAX));
    let mut kernels: Vec<Option<Kernel>> = schedule.kernels.drain(..).map(|kernel| Some(squeezed(kernel))).collect();
    for index in (0..kernels.len()).rev() {
        let Some(joined) = into_readers(&kernels, index, &users, limits) else { continue };
        kernels[index] = None;
        for (reader, kernel) in joined {
            kernel.stored_operands().for_each(|(slot, _)| users[slot].push(reader));
            kernels[reader] = Some(kernel);
        }
    }
    schedule.kernels = kernels.into_iter().flatten().collect();
}

fn is_vector_product(kernel: &Kernel) -> bool {
    match &kernel.body {
        Body::Matmul(_) => kernel.addends.is_empty() && Contraction::of(kernel).sizes(kernel)[1..3].contains(&1),
        Body::Fused(program) => program.joined_products > 0,
        _ => false,
    }
}

/// A product with a vector loses its rows' axes of size 1, so that those of one size have one shape.
fn squeezed(mut kernel: Kernel) -> Kernel {
    if is_vector_product(&kernel) {
        let axes: Shape =
            (0..kernel.shape.len()).filter(|&axis| axis >= kernel.row_rank || kernel.shape[axis] > 1).collect();
        kernel.operands.iter_mut().for_each(|operand| operand.layout = operand.layout.permute(&axes));
        kernel.row_rank -= kernel.shape.len() - axes.len();
        kernel.shape = axes.iter().map(|&axis| kernel.shape[axis]).collect();
    }
    kernel
}

/// The readers of kernel `index`, each with its work in them, if they can all take it.
fn into_readers(
    kernels: &[Option<Kernel>],
    index: usize,
    users: &[Vec<usize>],
    limits: FusionLimits,
) -> Option<Vec<(usize, Kernel)>> {
    const MOST_KERNELS_BETWEEN: usize = 16;
    let earlier = kernels[index].as_ref()?;
    let &[(result, _)] = &earlier.program()?.stores[..] else { return None };
    let result = &earlier.operands[result];
    let is_gone = |user: usize| kernels.get(user).is_some_and(Option::is_none);
    let mut readers: Vec<usize> = users[result.slot?].iter().copied().filter(|&x| x != index && !is_gone(x)).collect();
    readers.sort_unstable();
    readers.dedup();
    // Those after one that writes over the result read something else.
    let overwrites = |&user: &usize| kernels.get(user).into_iter().flatten().any(|x| x.operands.contains(result));
    readers.truncate(readers.iter().position(overwrites).map_or(usize::MAX, |at| at + 1));
    let last = *readers.last().filter(|&&last| readers[0] > index && last <= index + MOST_KERNELS_BETWEEN)?;
    let changes_an_input = |(slot, operand): (usize, &Operand)| {
        operand.written && earlier.operands.iter().any(|own| !own.written && own.slot == Some(slot))
    };
    if kernels.get(index + 1..=last)?.iter().flatten().flat_map(Kernel::stored_operands).any(changes_an_input) {
        return None;
    }
    let join = |&reader: &usize| {
        let later = kernels[reader].as_ref().filter(|later| is_vector_product(later))?;
        let placement: Placement = if readers.len() == 1 && has_the_same_rows(earlier, later) {
            |operand, _| operand.layout.clone()
        } else if makes_the_vector(earlier, later, limits) {
            along_the_terms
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

/// Two products of one size, such as a gate and what it lets through. Nothing is worked out twice.
fn has_the_same_rows(earlier: &Kernel, later: &Kernel) -> bool {
    is_vector_product(earlier) && (&earlier.shape, earlier.row_rank) == (&later.shape, later.row_rank)
}

/// One row, such as a norm's, which each row of a small product then works out for itself.
fn makes_the_vector(earlier: &Kernel, later: &Kernel, limits: FusionLimits) -> bool {
    let is_one_line = |kernel: &Kernel| kernel.shape.last() == Some(&kernel.columns());
    let is_small = later.rows() * later.columns() <= limits.small_product && later.columns() <= limits.row_len;
    let is_the_terms = earlier.rows() == 1 && earlier.columns() == later.columns();
    matches!(earlier.body, Body::Fused(_)) && is_the_terms && is_one_line(earlier) && is_one_line(later) && is_small
}

fn along_the_terms(operand: &Operand, later: &Kernel) -> Layout {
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
            Instr::Load(operand) if later.operands[operand] == placed(result) => replaced.push((id, first.stores[0].1)),
            Instr::Load(operand) if later.operands[operand].slot == result.slot => return None,
            _ => {}
        }
    }
    let mut kernel = later.clone();
    kernel.operands.extend(earlier.operands.iter().map(placed));
    kernel.scalars.extend(&earlier.scalars);
    let joined_products = first.products() + second.products();
    let start = Program { joined_products, ..first.clone() }.after(later.operands.len(), later.scalars.len());
    Some(kernel.with_program(second, &replaced, start, false))
}
