//! The launch of `shaders/fused.wgsl`: which way packs lie, how wide they are, and how many invocations share a row.
//!
//! A *pack* is the elements that one invocation handles at once. A *team* is the invocations that share a row.

use std::fmt;

use serde::Serialize;

use super::{Geometry, KernelKind, Packing, operand};
use crate::gpu::hardware::Hardware;
use crate::gpu::lavapipe;
use crate::gpu::policy::LANES;
use crate::gpu::tuning::size_bucket;
use crate::kernel::{Kernel, Program};

/// Less work than this takes less time than a dispatch does, so it gets the simplest shader.
const TRIVIAL: usize = 256;
/// The most scalar ops in a shader, pack included, which bounds the time that it takes to compile.
const MAX_UNROLLED_OPS: usize = 320;
/// A row up to this long is held in one invocation's registers.
const SHORT_ROW: usize = 16;
/// The most elements of a longer row that one invocation holds, and the preferred number.
const MAX_HELD: usize = 32;
const FEW_HELD: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Teams {
    /// Packs lie across a row's columns, rather than across rows.
    pub across: bool,
    width: usize,
    /// A pack is made of chunks of this many neighbours, and the team's chunks are interleaved along the row.
    chunk: usize,
    /// The team's packs are all of a row, which stays in registers from one pass to the next.
    whole_rows: bool,
    team: usize,
    threads: usize,
    /// Members of a team less than this far apart exchange totals by subgroup shuffles, not through workgroup memory.
    shuffled: usize,
}

impl fmt::Display for Teams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "packs of {}, teams of {}, workgroups of {}", self.width, self.team, self.threads)
    }
}

impl Teams {
    /// How many packs the rows make.
    fn row_packs(&self, kernel: &Kernel) -> usize {
        if self.across { kernel.rows() } else { kernel.rows() / self.width }
    }

    /// How many packs one row's columns make.
    fn column_packs(&self, kernel: &Kernel) -> usize {
        if self.across { kernel.columns().div_ceil(self.width) } else { kernel.columns() }
    }

    /// The loop iterations of one invocation in one pass over a row.
    fn steps_in_row(&self, kernel: &Kernel) -> usize {
        self.column_packs(kernel).div_ceil(self.team)
    }
}

/// The widest pack worth using for a kernel, if its sizes allowed any.
pub fn widest(kernel: &Kernel, hardware: &Hardware) -> usize {
    let ops = kernel.program().map_or(1, |program| program.values.len());
    let elements = kernel.rows().saturating_mul(kernel.columns());
    let most = if hardware.policy.vector_groups { lavapipe::rows::widest_pack(kernel) } else { 4 };
    if elements <= TRIVIAL { 1 } else { 1 << (MAX_UNROLLED_OPS / ops).clamp(1, most).ilog2() }
}

/// One of a few sizes of team, so that changing shapes build few shaders.
fn few_sizes(most: usize) -> usize {
    [256, 32, 8].into_iter().find(|&size| size <= most).unwrap_or(1)
}

/// Teams that read each row once, if one fits their registers.
fn holding_rows(kernel: &Kernel, program: &Program, hardware: &Hardware) -> Option<Teams> {
    let columns = kernel.columns();
    let threads = hardware.can.threads;
    if hardware.policy.vector_groups || columns <= SHORT_ROW || !kernel.runs_across_columns() {
        return None;
    }
    let team = [8, 32, 64, threads].into_iter().find(|team| team * FEW_HELD >= columns).unwrap_or(threads);
    let width = columns.div_ceil(team).next_multiple_of(4);
    let chunk = if columns.is_multiple_of(4) { 4 } else { 1 };
    let shuffled = hardware.subgroup().unwrap_or(1).min(team);
    let fits = width <= MAX_HELD && width * program.values.len() <= 4 * MAX_UNROLLED_OPS;
    fits.then_some(Teams { across: true, width, chunk, whole_rows: true, team, threads, shuffled })
}

/// The teams that can run a kernel, the default first.
fn candidates(kernel: &Kernel, program: &Program, hardware: &Hardware) -> Vec<Teams> {
    let rows = kernel.rows();
    let columns = kernel.columns();
    let passes = kernel.passes(program).loops.len();
    let short = (2..=SHORT_ROW).contains(&columns) && columns * program.values.len() <= 2 * MAX_UNROLLED_OPS;
    if short && rows * columns > TRIVIAL && (passes > 1 || kernel.runs_across_columns()) {
        let threads = if hardware.policy.vector_groups { LANES } else { 64 };
        return vec![Teams {
            across: true,
            width: columns,
            chunk: columns,
            whole_rows: true,
            team: 1,
            threads,
            shuffled: 1,
        }];
    }
    if let Some(teams) = holding_rows(kernel, program, hardware).filter(|_| passes > 1) {
        return vec![teams];
    }
    let across = columns > 1 && (rows == 1 || (columns >= SHORT_ROW && kernel.runs_across_columns()));
    let along = if across { kernel.column_axes() } else { kernel.row_axes() };
    let cost = |width: usize| {
        let packed = kernel.operands.iter().filter(|operand| !across || operand.moves_along(&along));
        let costs = packed.map(|operand| operand::cost(operand, &along, width, hardware));
        (1.0 + costs.map(|cost| cost.transfer + cost.addressing).sum::<f64>()) / width as f64
    };
    let mut widths: Vec<usize> = [32, 16, 8, 4, 2, 1].into();
    widths.retain(|&width| width <= widest(kernel, hardware) && kernel.size_along(&along).is_multiple_of(width));
    widths.sort_by(|&a, &b| cost(a).total_cmp(&cost(b)));

    let teams = |width: usize, team: usize, threads: usize| {
        let shuffled = if across { hardware.subgroup().unwrap_or(1).min(team) } else { 1 };
        Teams { across, width, chunk: width, whole_rows: false, team, threads: threads.max(team), shuffled }
    };
    let single = teams(widths[0], 1, 1);
    let row_packs = single.row_packs(kernel);
    let column_packs = single.column_packs(kernel);
    let filling = hardware.policy.busy_invocations / row_packs;
    let (team, threads) = match (hardware.policy.vector_groups, across) {
        (true, _) => (lavapipe::rows::team(kernel, across, hardware), LANES),
        (false, true) => (few_sizes((column_packs / 4).max(filling).min(column_packs)), hardware.can.threads),
        (false, false) => (few_sizes(filling.min(column_packs / 4).min(32)), hardware.can.threads),
    };
    let needed = (passes * column_packs).div_ceil(hardware.can.loop_steps).next_power_of_two();
    let team = if passes > 1 { team.max(needed) } else { team };
    let team = 1 << team.min(column_packs).clamp(1, hardware.can.threads).ilog2();
    let mut options = vec![teams(widths[0], team, threads)];
    for (&width, threads) in widths.iter().take(3).flat_map(|width| [(width, 8), (width, 64), (width, 256)]) {
        for other in [1, 8, 32, threads].map(|team| teams(width, team, threads)) {
            let fits = other.team <= other.column_packs(kernel)
                && passes * other.steps_in_row(kernel) <= hardware.can.loop_steps;
            if fits && other.threads <= hardware.can.threads && !options.contains(&other) {
                options.push(other);
            }
        }
    }
    options
}

/// How many terms to reduce at a time, if one stage would loop too long or leave the device idle.
pub fn terms_at_once(kernel: &Kernel, program: &Program, hardware: &Hardware) -> Option<usize> {
    const FEW_STEPS: usize = 64;
    let teams = candidates(kernel, program, hardware)[0];
    let steps = teams.steps_in_row(kernel);
    let invocations = teams.row_packs(kernel) * teams.team;
    let idle = hardware.policy.busy_invocations / invocations;
    let least = if hardware.policy.vector_groups { lavapipe::rows::LEAST_STEPS } else { FEW_STEPS };
    let wanted = (steps / idle.max(1)).max(least).min(hardware.can.loop_steps);
    let splits = steps > hardware.can.loop_steps || steps >= 2 * wanted;
    (splits && kernel.is_single_pass()).then(|| kernel.columns() / steps.div_ceil(wanted))
}

fn chosen(kernel: &Kernel, program: &Program, hardware: &Hardware) -> Teams {
    let options = candidates(kernel, program, hardware);
    let kind = if kernel.columns() == 1 {
        "map"
    } else if options[0].across {
        "across"
    } else {
        "down"
    };
    let class = format!("{kind} {}x{}", size_bucket(kernel.rows()), size_bucket(kernel.columns()));
    hardware.tuning.choose(class, &options)
}

/// The invocations in a workgroup. Kernels that agree in this can share a shader.
pub fn threads(kernel: &Kernel, program: &Program, hardware: &Hardware) -> usize {
    chosen(kernel, program, hardware).threads
}

pub(super) fn geometry(kernel: &Kernel, program: &Program, hardware: &Hardware) -> Geometry {
    let teams = chosen(kernel, program, hardware);
    let groups = teams.row_packs(kernel).div_ceil(teams.threads / teams.team);
    let steps = if teams.team == 1 && hardware.policy.vector_groups {
        let loop_steps = 1 + kernel.passes(program).loops.len() * teams.steps_in_row(kernel);
        let elements = teams.threads * teams.width * teams.steps_in_row(kernel);
        lavapipe::rows::iterations(groups, elements, loop_steps, hardware)
    } else {
        1
    };
    let columns = kernel.column_axes();
    let pack = |operand: &crate::kernel::Operand| match (teams.across, operand.moves_along(&columns)) {
        (true, true) if teams.whole_rows && teams.team > 1 => {
            Packing { chunk: teams.chunk, spread: teams.team * teams.chunk, ..Packing::new("column", teams.width) }
        }
        (true, true) => Packing::new("column", teams.width),
        (true, false) => Packing::new("row", 1),
        (false, _) => Packing::new("row", teams.width),
    };
    Geometry {
        family: KernelKind::Fused(teams),
        packs: kernel.operands.iter().map(pack).collect(),
        ranges: vec![("row", kernel.row_axes()), ("column", columns)],
        sizes: vec![("steps", steps as u32)],
        groups: groups.div_ceil(steps),
    }
}
