//! The choice of a tile for `shaders/lavapipe/matmul_register.wgsl`, by a model of its time.

use std::fmt;

use serde::Serialize;

use super::operand::{self, is_k_major};
use crate::gpu::Hardware;
use crate::gpu::policy::LANES;
use crate::kernel::{Contraction, Kernel, MATMUL_SUM};

/// The most multiply-adds in a step, and scalar ops in the epilogue: larger tiles are no faster, and take over a
/// second to compile.
const MAX_MULTIPLY_ADDS: usize = 2048;
const MAX_EPILOGUE_OPS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct RegisterTile {
    /// The operand that moves along the tile's rows.
    a: usize,
    tile_rows: usize,
    tile_columns: usize,
    /// The K of one step.
    depth: usize,
    /// The columns of one lane.
    pub pack: usize,
    /// The lanes share A through the subgroup.
    shares: bool,
    /// The last step runs past the end.
    ragged: bool,
    /// The rows that the epilogue is unrolled for.
    finished_rows: usize,
}

/// How a tile loads one of its operands.
pub struct Load {
    /// The range that its packs lie along.
    pub along: &'static str,
    pub width: usize,
    cost_per_element: f64,
}

impl fmt::Display for RegisterTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tile_rows, tile_columns, depth, a, .. } = self;
        write!(f, "{tile_rows}x{tile_columns}x{depth} tiles, {LANES} threads, rows from operand {a}")
    }
}

impl RegisterTile {
    /// The tiles that can run a kernel, the cheapest first.
    pub fn candidates(kernel: &Kernel, hardware: &Hardware) -> Vec<Self> {
        let usual = Contraction::of(kernel).a;
        let terms = kernel.columns();
        let epilogue_ops =
            kernel.program().map_or(0, |program| program.values.len() - MATMUL_SUM) + kernel.operands.len();
        let shares = hardware.subgroup() == Some(LANES);
        let mut costed = Vec::new();
        for (a, pack) in [usual, 1 - usual].into_iter().flat_map(|a| [2, 4, 8, 16].map(|pack| (a, pack))) {
            for depth in [8, 4, 3].into_iter().filter(|&depth| depth != 3 || terms.is_multiple_of(depth)) {
                for tile_rows in [8, 16, 32, 48, 64].into_iter().filter(|rows| rows * pack * depth <= MAX_MULTIPLY_ADDS)
                {
                    let short = |rows: &usize| {
                        tile_rows.is_multiple_of(*rows) && rows * pack * epilogue_ops <= MAX_EPILOGUE_OPS
                    };
                    let finished_rows = [tile_rows, 16, 8, 4].into_iter().find(short).unwrap_or(2);
                    let tile_columns = LANES * pack;
                    let ragged = !terms.is_multiple_of(depth);
                    let tile = Self { a, tile_rows, tile_columns, depth, pack, shares, ragged, finished_rows };
                    costed.push((tile, tile.cost_of(kernel, hardware)));
                }
            }
        }
        costed.sort_by(|(_, a), (_, b)| a.total_cmp(b));
        costed.into_iter().map(|(tile, _)| tile).collect()
    }

    pub fn axes(&self, kernel: &Kernel) -> Contraction {
        let axes = Contraction::of(kernel);
        if axes.a == self.a { axes } else { axes.swapped() }
    }

    pub fn count(&self, kernel: &Kernel) -> usize {
        let [batch, m, n, _] = self.axes(kernel).sizes(kernel);
        batch * m.div_ceil(self.tile_rows) * n.div_ceil(self.tile_columns)
    }

    /// How A and B are loaded.
    pub fn loads(&self, kernel: &Kernel, hardware: &Hardware) -> [Load; 2] {
        let axes = self.axes(kernel);
        let own_rows = if self.shares { self.tile_rows / LANES } else { LANES };
        [(axes.a, "m", &axes.m, own_rows), (axes.b, "n", &axes.n, self.pack)].map(|(place, name, side, width)| {
            let operand = &kernel.operands[place];
            let load = |along, axes: &[usize], width| {
                let cost_per_element = operand::cost(operand, axes, width, hardware).transfer / width as f64;
                Load { along, width, cost_per_element }
            };
            if is_k_major(operand, side, &axes.k) { load("k", &axes.k, self.depth) } else { load(name, side, width) }
        })
    }

    /// The K of each split-K part. It is less than the whole K only if cores would otherwise idle.
    pub fn terms_at_once(&self, kernel: &Kernel, hardware: &Hardware) -> usize {
        const FEW_TERMS: usize = 256;
        let terms = kernel.columns();
        let idle = hardware.policy.busy_invocations / (self.count(kernel) * LANES);
        let wanted = (terms / idle.max(1)).max(FEW_TERMS);
        if terms >= 2 * wanted { wanted } else { terms }
    }

    fn cost_of(&self, kernel: &Kernel, hardware: &Hardware) -> f64 {
        let axes = self.axes(kernel);
        let [a, b] = self.loads(kernel, hardware).map(|load| load.cost_per_element);
        let storing =
            kernel.operands[2..].iter().map(|x| operand::cost(x, &axes.n, self.pack, hardware).transfer + 0.5);
        let moving_up = 0.02 * (self.pack * (self.tile_rows / self.finished_rows - 1)) as f64;
        self.cost(axes.sizes(kernel), [a, b, moving_up + storing.sum::<f64>()], hardware)
    }

    /// A register tile's time, in the time of one gather, given the cost of loading an element of A and of B, and
    /// of the epilogue on a pack. The weights were measured on lavapipe.
    fn cost(&self, [batch, m, n, k]: [usize; 4], [a, b, finishing]: [f64; 3], hardware: &Hardware) -> f64 {
        const MULTIPLY_ADD: f64 = 0.022;
        const BROADCAST: f64 = 0.08;
        const CARRIED_SUM: f64 = 0.04;
        const LOOP_STEP: f64 = 2.0;
        const START: f64 = 30.0;
        /// Compiling takes about this times the square of the multiply-adds, for each of a kernel's typical runs.
        const COMPILING: f64 = 0.016;
        let rows = self.tile_rows as f64;
        let columns = self.pack as f64;
        let depth = self.depth as f64;
        let sharing = if self.shares { BROADCAST + a / LANES as f64 } else { a / LANES as f64 * 1.5 };
        let term = rows * (columns * MULTIPLY_ADD + sharing) + columns * b;
        // A long step outgrows the processor's cache of decoded instructions.
        let decoding = 1.0 + rows * columns * depth / 8192.0;
        let step = decoding * (depth * term + rows * columns * CARRIED_SUM) + LOOP_STEP;
        let tile = k.div_ceil(self.depth) as f64 * step + rows * finishing + START;
        let tiles = batch * m.div_ceil(self.tile_rows) * n.div_ceil(self.tile_columns);
        let cores = (hardware.policy.busy_invocations / LANES / 2).max(1);
        tiles.next_multiple_of(cores.min(2 * tiles)) as f64 * tile + (rows * columns * depth).powi(2) * COMPILING
    }
}
