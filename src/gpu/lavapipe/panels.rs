//! Copying a factor into panels, as a processor's own matmul does, where its terms would crowd the caches.

use crate::gpu::Hardware;
use crate::kernel::{Body, Contraction, Instr, Kernel, Map, Operand, Program, Slot};
use crate::layout::{Layout, Shape};

/// Wider panels measured slower.
const WIDTH: usize = 64;

pub fn into_panels(kernel: &Kernel, hardware: &Hardware, slots: &mut Vec<Slot>) -> Option<Vec<Kernel>> {
    if !hardware.policy.register_tiles || !matches!(kernel.body, Body::Matmul(_)) {
        return None;
    }
    let (factor, axis) = scattered_factor(kernel)?;
    Some(with_panels(kernel, factor, axis, slots).into())
}

/// A factor that is worth copying into panels, and the axis to cut it along. Its terms compete for the same few
/// places in a processor's caches, it is read many times over, and it is no larger than the result.
fn scattered_factor(kernel: &Kernel) -> Option<(usize, usize)> {
    /// In elements. Addresses that differ by multiples of this share a set of a cache.
    const CONFLICT: i64 = 512;
    const MANY_USES: usize = 1024;
    let Contraction { a, b, m, n, k, .. } = Contraction::of(kernel);
    let scattered = |(factor, side, other): (usize, &[usize], &[usize])| {
        let operand = &kernel.operands[factor];
        let axis = *side.last()?;
        let uses = kernel.size_along(other);
        let conflicts = operand.along(&k).strides.last().is_some_and(|stride| *stride != 0 && stride % CONFLICT == 0);
        let whole_panels = operand.layout.strides[axis] == 1 && kernel.shape[axis].is_multiple_of(WIDTH);
        (operand.slot.is_some() && conflicts && whole_panels && uses >= MANY_USES.max(kernel.columns()))
            .then_some((factor, axis))
    };
    [(b, &n[..], &m[..]), (a, &m, &n)].into_iter().find_map(scattered)
}

/// A copy of one of a matmul's factors, and the matmul on that copy. The copy is in panels, each [`WIDTH`] along the
/// row axis `axis` and holding all its terms one after another.
fn with_panels(kernel: &Kernel, factor: usize, axis: usize, slots: &mut Vec<Slot>) -> [Kernel; 2] {
    let mut product = kernel.clone();
    product.shape[axis] /= WIDTH;
    product.shape.insert(axis + 1, WIDTH);
    product.row_rank += 1;
    product.operands.iter_mut().for_each(|operand| operand.layout.split_axis(axis, WIDTH));

    let source = product.operands[factor].clone();
    let outer = (0..product.shape.len()).filter(|&other| other != axis + 1 && source.moves_along(&[other]));
    let order: Shape = outer.chain([axis + 1]).collect();
    let source = Operand { layout: source.layout.permute(&order), ..source };
    let panels = Layout::contiguous(&source.layout.shape);
    slots.push(Slot { len: panels.len(), dtype: source.dtype });
    let slot = Some(slots.len() - 1);
    let mut layout = Layout::repeated(&product.shape);
    order.iter().zip(&panels.strides).for_each(|(&axis, &stride)| layout.strides[axis] = stride);
    product.operands[factor] = Operand { slot, dtype: source.dtype, layout, shift: None, written: false };

    let mut program = Program::default();
    let loaded = program.push(Instr::Load(0), source.dtype);
    program.stores = vec![(1, program.push(Instr::Map(Map::Cast, [loaded].into_iter().collect()), source.dtype))];
    let shape = panels.shape.clone();
    let target = Operand { layout: panels, written: true, ..product.operands[factor].clone() };
    [Kernel::new(shape.clone(), shape.len(), vec![source, target], Body::Fused(program)), product]
}
