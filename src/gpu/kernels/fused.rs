//! The launch of `shaders/fused.wgsl`: which way packs lie, how wide they are, and how many invocations share a row.

use std::fmt;

use serde::Serialize;

use super::{Family, Geometry, operand};
use crate::gpu::hardware::Hardware;
use crate::gpu::tuning::size_bucket;
use crate::kernel::{Kernel, Program};

/// Less work than this takes less time than a dispatch does, so it gets the plainest shader.
const TRIVIAL: usize = 256;
/// From here on, a software adapter's reductions gain from packs that take several loads.
const LARGE: usize = 1 << 19;
/// The most scalar ops in a shader, pack included, which bounds the time that it takes to compile.
const MAX_UNROLLED_OPS: usize = 320;
/// A row up to this long is held in one invocation's registers.
const SHORT_ROW: usize = 16;
/// The elements that a software adapter's workgroup should handle, to be worth starting.
const GROUP_ELEMENTS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Shape {
    /// Packs lie across a row's columns, rather than across rows.
    pub across: bool,
    width: usize,
    /// A pack is all of a row.
    whole_rows: bool,
    team: usize,
    threads: usize,
    /// Members of a team this close together exchange totals within a subgroup.
    shuffled: usize,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "packs of {}, teams of {}, workgroups of {}", self.width, self.team, self.threads)
    }
}

impl Shape {
    /// The packs of rows, and of one row's columns.
    fn packs(&self, kernel: &Kernel) -> (usize, usize) {
        if self.across {
            (kernel.rows(), kernel.columns() / self.width)
        } else {
            (kernel.rows() / self.width, kernel.columns())
        }
    }

    /// The loop steps of one invocation in one pass over a row.
    fn steps_in_row(&self, kernel: &Kernel) -> usize {
        self.packs(kernel).1.div_ceil(self.team)
    }
}

/// The widest pack worth using for a kernel, if its sizes allowed any.
pub fn widest(kernel: &Kernel, hardware: &Hardware) -> usize {
    let ops = kernel.program().map_or(1, |program| program.values.len());
    let elements = kernel.rows().saturating_mul(kernel.columns());
    let most = match hardware.policy.is_lavapipe() {
        true if elements >= LARGE && kernel.columns() > 1 => 32,
        true => 8,
        false => 4,
    };
    if elements <= TRIVIAL { 1 } else { 1 << (MAX_UNROLLED_OPS / ops).clamp(1, most).ilog2() }
}

/// The shapes that can run a kernel, the default first.
fn candidates(kernel: &Kernel, program: &Program, hardware: &Hardware) -> Vec<Shape> {
    let (rows, columns, passes) = (kernel.rows(), kernel.columns(), kernel.passes(program).loops.len());
    let short = (2..=SHORT_ROW).contains(&columns) && columns * program.values.len() <= 2 * MAX_UNROLLED_OPS;
    if short && (passes > 1 || kernel.runs_across_columns()) {
        let threads = if hardware.policy.is_lavapipe() { 8 } else { 64 };
        return vec![Shape { across: true, width: columns, whole_rows: true, team: 1, threads, shuffled: 1 }];
    }
    let across = columns > 1 && (rows == 1 || (columns >= SHORT_ROW && kernel.runs_across_columns()));
    let along = if across { kernel.column_axes() } else { kernel.row_axes() };
    let cost = |width: usize| {
        let packed = kernel.operands.iter().filter(|operand| !across || operand.moves_along(&along));
        let costs = packed.map(|operand| operand::cost(operand, &along, width, hardware));
        (1.0 + costs.map(|(moving, locating)| moving + locating).sum::<f64>()) / width as f64
    };
    let mut widths: Vec<usize> = [32, 16, 8, 4, 2, 1].into();
    widths.retain(|&width| width <= widest(kernel, hardware) && kernel.size_along(&along).is_multiple_of(width));
    widths.sort_by(|&a, &b| cost(a).total_cmp(&cost(b)));

    let shape = |width: usize, team: usize, threads: usize| {
        let shuffled = if across { hardware.subgroup().unwrap_or(1).min(team) } else { 1 };
        Shape { across, width, whole_rows: false, team, threads: threads.max(team), shuffled }
    };
    let (row_packs, column_packs) = shape(widths[0], 1, 1).packs(kernel);
    let (team, threads) = match hardware.policy.is_lavapipe() {
        true if across && hardware.subgroup().is_some() && rows < 64 => (8, 8),
        true => (1, 8),
        false => {
            let filling = hardware.policy.busy_invocations / row_packs;
            (
                if across { (column_packs / 4).max(filling) } else { filling.min(column_packs / 4).min(32) },
                hardware.can.threads,
            )
        }
    };
    let needed = (passes * column_packs).div_ceil(hardware.can.loop_steps).next_power_of_two();
    let team = if passes > 1 { team.max(needed) } else { team };
    let mut shapes =
        vec![shape(widths[0], 1 << team.min(column_packs).clamp(1, hardware.can.threads).ilog2(), threads)];
    for (&width, threads) in widths.iter().take(3).flat_map(|width| [(width, 8), (width, 64), (width, 256)]) {
        for other in [1, 8, 32, threads].map(|team| shape(width, team, threads)) {
            let fits =
                other.team <= other.packs(kernel).1 && passes * other.steps_in_row(kernel) <= hardware.can.loop_steps;
            if fits && other.threads <= hardware.can.threads && !shapes.contains(&other) {
                shapes.push(other);
            }
        }
    }
    shapes
}

/// How many terms to reduce at a time, if one stage would loop too long or leave the device idle.
pub fn terms_at_once(kernel: &Kernel, program: &Program, hardware: &Hardware) -> Option<usize> {
    const FEW_STEPS: usize = 64;
    let shape = candidates(kernel, program, hardware)[0];
    let (steps, invocations) = (shape.steps_in_row(kernel), shape.packs(kernel).0 * shape.team);
    let idle = hardware.policy.busy_invocations / invocations;
    // A software adapter gains a core or two from a second stage, which only a long row repays.
    let least = if hardware.policy.is_lavapipe() { 16 * FEW_STEPS } else { FEW_STEPS };
    let wanted = (steps / idle.max(1)).max(least).min(hardware.can.loop_steps);
    let splits = steps > hardware.can.loop_steps || steps >= 2 * wanted;
    (splits && kernel.is_single_pass()).then(|| kernel.columns() / steps.div_ceil(wanted))
}

pub(super) fn geometry(kernel: &Kernel, program: &Program, hardware: &Hardware) -> Geometry {
    let shapes = candidates(kernel, program, hardware);
    let kind = if kernel.columns() == 1 {
        "map"
    } else if shapes[0].across {
        "across"
    } else {
        "down"
    };
    let class = format!("{kind} {}x{}", size_bucket(kernel.rows()), size_bucket(kernel.columns()));
    let shape = hardware.tuning.choose(class, &shapes);

    let seated = shape.packs(kernel).0.div_ceil(shape.threads / shape.team);
    let steps = if shape.team == 1 && hardware.policy.is_lavapipe() {
        let row_steps = 1 + kernel.passes(program).loops.len() * shape.steps_in_row(kernel);
        let per_step = shape.threads * shape.width * shape.steps_in_row(kernel);
        let spare = seated * shape.threads / hardware.policy.busy_invocations;
        (GROUP_ELEMENTS / per_step).min(spare).min(hardware.can.loop_steps / row_steps).max(1)
    } else {
        1
    };
    let columns = kernel.column_axes();
    let pack = |operand: &crate::kernel::Operand| match (shape.across, operand.moves_along(&columns)) {
        (true, true) => ("column", shape.width),
        (true, false) => ("row", 1),
        (false, _) => ("row", shape.width),
    };
    Geometry {
        family: Family::Fused(shape),
        packs: kernel.operands.iter().map(pack).collect(),
        ranges: vec![("row", kernel.row_axes()), ("column", columns)],
        sizes: vec![("steps", steps as u32)],
        groups: seated.div_ceil(steps),
    }
}
