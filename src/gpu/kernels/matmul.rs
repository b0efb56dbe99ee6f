//! The launch of the matmul shaders: which tile, and along which side each operand is loaded.

use std::fmt;

use serde::Serialize;

use super::{Design, Family, operand};
use crate::gpu::hardware::Hardware;
use crate::gpu::tuning::size_bucket;
use crate::kernel::{Contraction, Kernel};
use crate::{DType, Tiling};

const LANES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Shape {
    /// The operand that moves along the tile's rows.
    a: usize,
    tile_rows: usize,
    tile_columns: usize,
    /// The terms of one step.
    depth: usize,
    threads: usize,
    /// The columns that an invocation finishes at once.
    pack: usize,
    /// A register tile's lanes share A through the subgroup.
    shares: bool,
    /// A register tile's last step runs past the end.
    ragged: bool,
    /// The side of a cooperative matrix, or 0.
    fragment: usize,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tile_rows, tile_columns, depth, threads, a, .. } = self;
        write!(f, "{tile_rows}x{tile_columns}x{depth} tiles, {threads} threads, rows from operand {a}")
    }
}

impl Shape {
    pub fn is_cooperative(&self) -> bool {
        self.fragment > 0
    }

    pub fn file(&self) -> &'static str {
        match (self.is_cooperative(), self.threads) {
            (true, _) => "matmul_cooperative.wgsl",
            (false, LANES) => "matmul_register.wgsl",
            (false, _) => "matmul_workgroup.wgsl",
        }
    }

    fn axes(&self, kernel: &Kernel) -> Contraction {
        let axes = Contraction::of(kernel);
        if axes.a == self.a { axes } else { axes.swapped() }
    }

    fn tiles(&self, kernel: &Kernel) -> usize {
        let [batch, m, n, _] = self.axes(kernel).sizes(kernel);
        batch * m.div_ceil(self.tile_rows) * n.div_ceil(self.tile_columns)
    }

    /// For A and then B: the range that it is loaded along, the width of a load, and the cost for each element.
    fn loads(&self, kernel: &Kernel, hardware: &Hardware) -> [(&'static str, usize, f64); 2] {
        let axes = self.axes(kernel);
        let in_registers = self.threads == LANES;
        let [along_k, along_m, along_n] = if in_registers { [self.depth, LANES, self.pack] } else { [4; 3] };
        [(axes.a, "m", &axes.m, along_m), (axes.b, "n", &axes.n, along_n)].map(|(place, name, side, width)| {
            let operand = &kernel.operands[place];
            let option = |name, axes: &[usize], width| {
                (name, width, operand::cost(operand, axes, width, hardware).0 / width as f64)
            };
            let step = |axes: &[usize]| operand.along(axes).strides.last().map_or(i64::MAX, |stride| stride.abs());
            // Sharing along m gives each lane one term, so it needs as many terms as lanes.
            let must_follow_k = in_registers && name == "m" && self.depth != LANES;
            if must_follow_k || step(&axes.k) < step(side) {
                option("k", &axes.k, along_k)
            } else {
                option(name, side, width)
            }
        })
    }

    /// A register tile's time, in the time of one gather. The weights were measured on lavapipe.
    fn register_cost(&self, kernel: &Kernel, hardware: &Hardware) -> f64 {
        const MULTIPLY_ADD: f64 = 0.03;
        const BROADCAST: f64 = 0.05;
        const CARRIED_SUM: f64 = 0.08;
        const LOOP_STEP: f64 = 3.0;
        /// Compiling a multiply-add takes as long as this many gathers, spread over the runs of a typical kernel.
        const COMPILING: f64 = 2.0;
        let axes = self.axes(kernel);
        let [_, m, _, k] = axes.sizes(kernel);
        let (rows, columns, depth) = (self.tile_rows as f64, self.pack as f64, self.depth as f64);
        let [(_, _, a), (_, _, b)] = self.loads(kernel, hardware);
        let term = rows * (columns * MULTIPLY_ADD + BROADCAST + a / LANES as f64) + columns * b;
        let step = depth * term + rows * columns * CARRIED_SUM + LOOP_STEP;
        let moves: f64 = kernel.operands[2..].iter().map(|x| operand::cost(x, &axes.n, self.pack, hardware).0).sum();
        let tile = k.div_ceil(self.depth) as f64 * step
            + self.tile_rows.min(m) as f64 * (moves + LOOP_STEP)
            + 10.0 * LOOP_STEP;
        self.tiles(kernel).next_multiple_of(2) as f64 * tile + rows * columns * depth * COMPILING
    }

    /// A workgroup tile's time, in arbitrary units: idle rows and idle cores waste it, and large blocks save loads.
    fn workgroup_cost(&self, kernel: &Kernel, hardware: &Hardware) -> f64 {
        let (rows, columns) = (self.tile_rows as f64, self.tile_columns as f64);
        let loads = (self.threads as f64).sqrt() * (1.0 / rows + 1.0 / columns) + 4.0 / rows + 4.0 / columns;
        let turned = if self.a == Contraction::of(kernel).a { 1.0 } else { 1.5 };
        self.tiles(kernel).max(hardware.busy_invocations / self.threads) as f64
            * rows
            * columns
            * (0.5 + loads)
            * turned
    }
}

/// Whether tiles pay. A product with a vector, or a tiny one, is better done as a plain reduction.
pub fn suits(kernel: &Kernel, hardware: &Hardware) -> bool {
    const TINY: usize = 4096;
    let [_, m, n, k] = Contraction::of(kernel).sizes(kernel);
    m.min(n) > 1 && (hardware.tiling_is_forced || (m * n >= 32 && kernel.rows().saturating_mul(k) > TINY))
}

/// The shapes that can run a kernel, the default first.
fn candidates(kernel: &Kernel, hardware: &Hardware) -> Vec<Shape> {
    let (k, usual) = (kernel.columns(), Contraction::of(kernel).a);
    let plain = Shape {
        a: usual,
        tile_rows: 0,
        tile_columns: 0,
        depth: 16,
        threads: 0,
        pack: 4,
        shares: false,
        ragged: false,
        fragment: 0,
    };
    if let (Some((fragment, subgroup)), DType::F16) = (hardware.cooperative, kernel.operands[0].dtype) {
        return vec![Shape { tile_rows: 64, tile_columns: 64, depth: 32, threads: 4 * subgroup, fragment, ..plain }];
    }
    let mut shapes = Vec::new();
    for a in [usual, 1 - usual] {
        if hardware.tiling == Tiling::Workgroup {
            for (tile_rows, tile_columns, threads) in
                [(128, 128, 256), (128, 64, 256), (64, 64, 256), (64, 64, 64), (32, 64, 64), (32, 32, 64)]
            {
                let depth = if 16 * 4 * (tile_rows + tile_columns) <= hardware.workgroup_bytes { 16 } else { 8 };
                let fits =
                    threads <= hardware.threads && depth * 4 * (tile_rows + tile_columns) <= hardware.workgroup_bytes;
                shapes.extend(fits.then_some(Shape { a, tile_rows, tile_columns, depth, threads, ..plain }));
            }
            continue;
        }
        let shares = hardware.subgroup == Some(LANES);
        for depth in [8, 4, 3].into_iter().filter(|&depth| depth == 8 || k.is_multiple_of(depth)) {
            for (tile_rows, pack) in [
                (64, 8),
                (32, 16),
                (16, 16),
                (64, 4),
                (32, 8),
                (32, 4),
                (16, 8),
                (16, 4),
                (16, 2),
                (8, 8),
                (8, 4),
                (8, 2),
            ] {
                let ragged = !k.is_multiple_of(depth);
                shapes.push(Shape {
                    a,
                    tile_rows,
                    tile_columns: LANES * pack,
                    depth,
                    threads: LANES,
                    pack,
                    shares,
                    ragged,
                    ..plain
                });
            }
        }
    }
    let cost = |shape: &Shape| match hardware.tiling {
        Tiling::Register => shape.register_cost(kernel, hardware),
        Tiling::Workgroup => shape.workgroup_cost(kernel, hardware),
    };
    shapes.sort_by_cached_key(|shape| cost(shape) as u64);
    shapes
}

/// How many terms to sum at a time, if one stage would loop too long or leave the device idle: split-K.
pub fn terms_at_once(kernel: &Kernel, hardware: &Hardware) -> Option<usize> {
    const FEW_TERMS: usize = 256;
    let (shape, k) = (candidates(kernel, hardware)[0], kernel.columns());
    let idle = hardware.busy_invocations / (shape.tiles(kernel) * shape.threads);
    let wanted = (k / idle.max(1)).max(FEW_TERMS).min(hardware.loop_steps);
    (k > hardware.loop_steps || k >= 2 * wanted).then_some(wanted)
}

pub(super) fn design(kernel: &Kernel, hardware: &Hardware) -> Design {
    let shapes = candidates(kernel, hardware);
    let sizes = Contraction::of(kernel).sizes(kernel).map(size_bucket);
    let [(a_side, ..), (b_side, ..)] =
        Shape { a: Contraction::of(kernel).a, depth: 8, ..shapes[0] }.loads(kernel, hardware);
    let class = format!(
        "matmul {} {}x{}x{}x{} along {a_side},{b_side}",
        kernel.operands[0].dtype, sizes[0], sizes[1], sizes[3], sizes[2]
    );
    let shape = hardware.tuning.choose(class, &shapes);

    let Contraction { a, b, batch, m, n, k } = shape.axes(kernel);
    let mut packs = vec![("n", shape.pack); kernel.operands.len()];
    [packs[a], packs[b]] = shape.loads(kernel, hardware).map(|(along, width, _)| (along, width));
    Design {
        family: Family::Matmul(shape),
        ranges: vec![("batch", batch), ("m", m), ("n", n), ("k", k)],
        packs,
        sizes: Vec::new(),
        groups: shape.tiles(kernel),
    }
}
