//! Packing a matmul operand into panels, as a CPU BLAS does, where its stride along K would cause cache conflicts.

use crate::gpu::Hardware;
use crate::kernel::{Body, Contraction, Instr, Kernel, Map, Operand, Program, Slot, Store};
use crate::layout::{Layout, Shape};

/// Wider panels measured slower.
const WIDTH: usize = 64;

pub fn into_panels(kernel: &Kernel, hardware: &Hardware, slots: &mut Vec<Slot>) -> Option<Vec<Kernel>> {
    if !hardware.policy.register_tiles || !matches!(kernel.body, Body::Matmul(_)) {
        return None;
    }
    let (index, axis) = conflicting_operand(kernel)?;
    Some(with_panels(kernel, index, axis, slots).into())
}

/// An operand that is worth packing into panels, and the axis to split it along. Its elements along K compete for the
/// same few cache sets, it is read many times over, and it is no larger than the result.
fn conflicting_operand(kernel: &Kernel) -> Option<(usize, usize)> {
    /// In elements. Addresses that differ by multiples of this share a set of a cache.
    const CONFLICT: i64 = 512;
    const MANY_USES: usize = 1024;
    let Contraction { a, b, m, n, k, .. } = Contraction::of(kernel);
    let conflicting = |(index, side, other): (usize, &[usize], &[usize])| {
        let operand = &kernel.operands[index];
        let axis = *side.last()?;
        let uses = kernel.size_along(other);
        let conflicts = operand.along(&k).strides.last().is_some_and(|stride| *stride != 0 && stride % CONFLICT == 0);
        let whole_panels = operand.layout.strides[axis] == 1 && kernel.shape[axis].is_multiple_of(WIDTH);
        (operand.slot.is_some() && conflicts && whole_panels && uses >= MANY_USES.max(kernel.columns()))
            .then_some((index, axis))
    };
    [(b, &n[..], &m[..]), (a, &m, &n)].into_iter().find_map(conflicting)
}

/// A copy of one of a matmul's operands, and the matmul on that copy. The copy is in panels, each [`WIDTH`] along the
/// row axis `axis` and holding all of K.
fn with_panels(kernel: &Kernel, index: usize, axis: usize, slots: &mut Vec<Slot>) -> [Kernel; 2] {
    let mut matmul = kernel.clone();
    matmul.shape[axis] /= WIDTH;
    matmul.shape.insert(axis + 1, WIDTH);
    matmul.row_rank += 1;
    for operand in &mut matmul.operands {
        operand.layout.split_axis(axis, WIDTH);
    }

    let source = matmul.operands[index].clone();
    let outer = (0..matmul.shape.len()).filter(|&other| other != axis + 1 && source.moves_along(&[other]));
    let order: Shape = outer.chain([axis + 1]).collect();
    let source = Operand { layout: source.layout.permute(&order), ..source };
    let panels = Layout::contiguous(&source.layout.shape);
    slots.push(Slot { len: panels.len(), dtype: source.dtype });
    let slot = Some(slots.len() - 1);
    let mut layout = Layout::repeated(&matmul.shape);
    for (&axis, &stride) in order.iter().zip(&panels.strides) {
        layout.strides[axis] = stride;
    }
    matmul.operands[index] = Operand { slot, dtype: source.dtype, layout, shift: None, written: false, packed: None };

    let mut program = Program::default();
    let loaded = program.push(Instr::Load(0), source.dtype);
    let copied = program.push(Instr::Map(Map::Cast, [loaded].into_iter().collect()), source.dtype);
    program.stores = vec![Store { operand: 1, value: copied }];
    let shape = panels.shape.clone();
    let target = Operand { layout: panels, written: true, ..matmul.operands[index].clone() };
    [Kernel::new(shape.clone(), shape.len(), vec![source, target], Body::Fused(program)), matmul]
}
