//! Splitting a kernel until each part fits the device: its bindings, its loop budget and its watchdog.

use super::hardware::Hardware;
use super::kernels::{fused, matmul};
use super::lavapipe;
use crate::DType;
use crate::kernel::{Body, Kernel, Operand, Slot};
use crate::layout::Shape;

/// What moving one element costs, in floating-point operations.
const ELEMENT_COST: f64 = 32.0;

/// A rough measure of a kernel's time, in floating-point operations without tensor cores.
pub fn cost(kernel: &Kernel, hardware: &Hardware) -> f64 {
    let gain = |on_tensor_cores: bool| hardware.policy.tensor_gain.filter(|_| on_tensor_cores).unwrap_or(1.0);
    let moving = || ELEMENT_COST * (0..kernel.operands.len()).map(|place| kernel.moved_elements(place)).sum::<f64>();
    match &kernel.body {
        Body::Matmul(_) => {
            kernel.flops() / gain(hardware.tensor_tiles().is_some() && kernel.operands[0].dtype == DType::F16)
        }
        Body::Launch(launch, _) => moving().max(kernel.flops() / gain(launch.interface.on_tensor_cores)),
        _ => ELEMENT_COST * kernel.operands.len() as f64 * kernel.rows() as f64 * kernel.columns() as f64,
    }
}

/// Splits a kernel into ones that fit the device and do the same work in the same order. It may add slots for partial
/// results.
pub fn fit(kernel: Kernel, hardware: &Hardware, slots: &mut Vec<Slot>) -> Vec<Kernel> {
    let parts = match &kernel.body {
        Body::Shader(_) => None,
        Body::Launch(launch, groups) => {
            let parts = (cost(&kernel, hardware) / hardware.dispatch_cost) as usize + 1;
            let at_once = groups.len().div_ceil(parts);
            let part = |first: usize| Body::Launch(launch.clone(), first..groups.end.min(first + at_once));
            return groups
                .clone()
                .step_by(at_once)
                .map(|first| Kernel { body: part(first), ..kernel.clone() })
                .collect();
        }
        Body::Matmul(_) if !kernel.addends.is_empty() => {
            let is_spread = |matmul: &Kernel| too_spread(matmul, hardware, slots).is_some();
            match matmul::takes_addends(&kernel, hardware) && !kernel.with_addends().any(is_spread) {
                true => into_short_dispatches(&kernel, hardware),
                false => Some(kernel.addends_then_matmul(slots)),
            }
        }
        Body::Matmul(_) if !matmul::suits(&kernel, hardware) => Some(vec![kernel.clone().without_tiles()]),
        _ => into_windows(&kernel, hardware, slots)
            .or_else(|| into_short_loops(&kernel, hardware, slots))
            .or_else(|| into_short_dispatches(&kernel, hardware))
            .or_else(|| lavapipe::into_panels(&kernel, hardware, slots))
            .or_else(|| into_blocks(&kernel, hardware))
            .or_else(|| into_whole_packs(&kernel, hardware)),
    };
    match parts {
        Some(parts) => parts.into_iter().flat_map(|part| fit(part, hardware, slots)).collect(),
        None => vec![kernel],
    }
}

fn longest_row_axis(kernel: &Kernel) -> Option<usize> {
    (0..kernel.row_rank).rev().filter(|&axis| kernel.shape[axis] > 1).max_by_key(|&axis| kernel.shape[axis])
}

/// An operand that spans more than one binding can cover, and its index.
fn too_spread<'a>(kernel: &'a Kernel, hardware: &Hardware, slots: &[Slot]) -> Option<(usize, &'a Operand)> {
    kernel.operands.iter().enumerate().find(|(place, operand)| {
        let size = operand.dtype.bytes();
        let (low, high) = kernel.bounds(*place);
        let large = operand.slot.is_some_and(|slot| slots[slot].len as u64 * size > hardware.can.binding_bytes);
        large && (high - low + 1) as u64 * size > hardware.can.window_bytes()
    })
}

/// Splits along the axis that makes an operand too large for one binding.
fn into_windows(kernel: &Kernel, hardware: &Hardware, slots: &mut Vec<Slot>) -> Option<Vec<Kernel>> {
    let (place, operand) = too_spread(kernel, hardware, slots)?;
    let reach = |axis: &usize| operand.layout.strides[*axis].abs() * (kernel.shape[*axis] as i64 - 1);
    let widest = (0..kernel.shape.len()).max_by_key(reach);
    let widest_row = (0..kernel.row_rank).max_by_key(reach);
    let parts = match (&kernel.body, widest) {
        (Body::Gather(table) | Body::Scatter(table), _)
            if place == 0 && table.stride.abs() * (table.len as i64 - 1) > widest.as_ref().map_or(0, reach) =>
        {
            kernel.table_halves(*table)
        }
        (Body::Scatter(_), Some(axis)) => kernel.halves(axis),
        (_, Some(axis)) if axis >= kernel.row_rank && kernel.is_single_pass() => {
            let stride = operand.layout.strides[axis].unsigned_abs() * operand.dtype.bytes();
            let len = ((hardware.can.window_bytes() / 2 / stride) as usize).clamp(1, kernel.shape[axis] / 2);
            return few_rows(kernel, hardware).or_else(|| Some(kernel.in_stages(axis, len, slots)));
        }
        // The planner keeps the columns of a kernel with several passes within half a window.
        _ => kernel.halves(widest_row?),
    };
    Some(parts.into())
}

/// Halves the rows until several sets of partial results fit a window, so that a second stage is an improvement.
fn few_rows(kernel: &Kernel, hardware: &Hardware) -> Option<Vec<Kernel>> {
    let axis = longest_row_axis(kernel).filter(|_| 4 * 8 * kernel.rows() as u64 > hardware.can.window_bytes())?;
    Some(kernel.halves(axis).into())
}

/// Splits a reduction into stages (split-K), if its loop would be too long or leave the device idle.
fn into_short_loops(kernel: &Kernel, hardware: &Hardware, slots: &mut Vec<Slot>) -> Option<Vec<Kernel>> {
    let terms = match &kernel.body {
        Body::Fused(program) => fused::terms_at_once(kernel, program, hardware)?,
        Body::Matmul(_) => matmul::terms_at_once(kernel, hardware)?,
        Body::Scatter(_) if kernel.columns() > hardware.can.loop_steps => {
            return Some(kernel.halves(kernel.row_rank).into());
        }
        _ => return None,
    };
    few_rows(kernel, hardware).or_else(|| Some(kernel.in_stages_of(terms, slots)))
}

/// Halves the rows, if one dispatch would run long enough to risk the watchdog, or overflow the grid.
fn into_short_dispatches(kernel: &Kernel, hardware: &Hardware) -> Option<Vec<Kernel>> {
    // No kernel has more workgroups than rows, so limiting the rows keeps the grid within two dimensions.
    let too_much = cost(kernel, hardware) > hardware.dispatch_cost
        || kernel.rows() as f64 > (hardware.can.grid_side as f64).powi(2);
    if !too_much {
        return None;
    }
    Some(kernel.halves(longest_row_axis(kernel)?).into())
}

/// Walks an elementwise kernel in blocks if an operand is transposed, so that neighbouring invocations use the whole
/// of each cache line on both sides. Ragged edges become kernels of their own, which pays only for a large kernel.
fn into_blocks(kernel: &Kernel, hardware: &Hardware) -> Option<Vec<Kernel>> {
    const BLOCK_ROWS: usize = 32;
    const BLOCK_COLUMNS: usize = 16;
    const LARGE: usize = 1 << 20;
    if hardware.policy.vector_groups || !matches!(kernel.body, Body::Fused(_)) || kernel.columns() > 1 {
        return None;
    }
    let last = (0..kernel.row_rank).rfind(|&axis| kernel.shape[axis] > 1)?;
    let crossing = |operand: &Operand| {
        let strides = &operand.layout.strides;
        let fastest = (0..last).find(|&axis| strides[axis].abs() == 1 && kernel.shape[axis] >= BLOCK_ROWS);
        fastest.filter(|_| operand.slot.is_some() && strides[last].abs() > 1 && kernel.shape[last] >= 2 * BLOCK_COLUMNS)
    };
    let transposed = kernel.operands.iter().find_map(crossing)?;
    let blocks = [(transposed, BLOCK_ROWS), (last, BLOCK_COLUMNS)];
    if let Some((axis, block)) = blocks.into_iter().find(|&(axis, block)| !kernel.shape[axis].is_multiple_of(block)) {
        let whole = kernel.shape[axis] / block * block;
        let parts = || vec![kernel.part(axis, 0, whole), kernel.part(axis, whole, kernel.shape[axis] - whole)];
        return (kernel.rows() >= LARGE).then(parts);
    }
    let mut blocked = kernel.clone();
    let inner = [transposed + 1, last + 2];
    let order: Shape = (0..kernel.shape.len() + 2).filter(|axis| !inner.contains(axis)).chain(inner).collect();
    for operand in &mut blocked.operands {
        operand.layout.split_axis(last, BLOCK_COLUMNS);
        operand.layout.split_axis(transposed, BLOCK_ROWS);
        operand.layout = operand.layout.permute(&order);
    }
    blocked.shape = blocked.operands[0].layout.shape.clone();
    blocked.row_rank = order.len();
    Some(vec![blocked])
}

/// Takes the last few elements off a long elementwise kernel of odd length, so that the rest moves in whole packs.
fn into_whole_packs(kernel: &Kernel, hardware: &Hardware) -> Option<Vec<Kernel>> {
    const LONG: usize = 1 << 15;
    let rows = kernel.rows();
    let all = kernel.row_axes();
    let rest = rows % fused::widest(kernel, hardware);
    let flat = kernel.operands.iter().all(|operand| operand.along(&all).shape.len() == 1);
    if !matches!(kernel.body, Body::Fused(_)) || kernel.columns() > 1 || rows <= LONG || rest == 0 || !flat {
        return None;
    }
    let mut line = Kernel { shape: [rows].into_iter().collect(), row_rank: 1, ..kernel.clone() };
    for operand in &mut line.operands {
        operand.layout = operand.layout.merged();
    }
    Some(vec![line.part(0, 0, rows - rest), line.part(0, rows - rest, rest)])
}
