//! The launch of the matmul shaders: which tile, and along which side each operand is loaded.

use std::fmt;

use serde::Serialize;

use super::{Family, Geometry, operand};
use crate::DType;
use crate::gpu::hardware::Hardware;
use crate::gpu::tuning::size_bucket;
use crate::kernel::{Contraction, Kernel, PRODUCT};

const LANES: usize = 8;
/// The most multiply-adds in a register tile's step, and scalar ops in its epilogue: these bound compile times.
const MAX_MULTIPLY_ADDS: usize = 2048;
const MAX_EPILOGUE_OPS: usize = 1024;
/// The width of the panels that a factor may be copied into. Wider ones measured slower.
pub const PANEL: usize = 64;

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
    /// The rows of a register tile that the fused ops are written out for.
    finished_rows: usize,
    /// The side of a cooperative matrix, or 0.
    fragment: usize,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tile_rows, tile_columns, depth, threads, a, .. } = self;
        let kind = if self.is_cooperative() { "cooperative " } else { "" };
        write!(f, "{tile_rows}x{tile_columns}x{depth} {kind}tiles, {threads} threads, rows from operand {a}")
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
        let own_rows = if self.shares { self.tile_rows / LANES } else { LANES };
        let [along_k, along_m, along_n] =
            if self.threads == LANES { [self.depth, own_rows, self.pack] } else { [4; 3] };
        [(axes.a, "m", &axes.m, along_m), (axes.b, "n", &axes.n, along_n)].map(|(place, name, side, width)| {
            let operand = &kernel.operands[place];
            let option = |name, axes: &[usize], width| {
                (name, width, operand::cost(operand, axes, width, hardware).0 / width as f64)
            };
            let step = |axes: &[usize]| operand.along(axes).strides.last().map_or(i64::MAX, |stride| stride.abs());
            if step(&axes.k) < step(side) { option("k", &axes.k, along_k) } else { option(name, side, width) }
        })
    }

    /// A register tile's time, in the time of one gather, given the cost of loading an element of A and of B, and
    /// of finishing a pack. The weights were measured on lavapipe.
    fn register_cost(&self, [batch, m, n, k]: [usize; 4], [a, b, finishing]: [f64; 3], hardware: &Hardware) -> f64 {
        const MULTIPLY_ADD: f64 = 0.022;
        const BROADCAST: f64 = 0.08;
        const CARRIED_SUM: f64 = 0.04;
        const LOOP_STEP: f64 = 2.0;
        const START: f64 = 30.0;
        /// Compiling takes about this times the square of the multiply-adds, for each of a kernel's typical runs.
        const COMPILING: f64 = 0.016;
        let (rows, columns, depth) = (self.tile_rows as f64, self.pack as f64, self.depth as f64);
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

    /// A workgroup tile's time, in arbitrary units: idle rows and idle cores waste it, and large blocks save loads.
    fn workgroup_cost(&self, kernel: &Kernel, hardware: &Hardware) -> f64 {
        let (rows, columns) = (self.tile_rows as f64, self.tile_columns as f64);
        let loads = (self.threads as f64).sqrt() * (1.0 / rows + 1.0 / columns) + 4.0 / rows + 4.0 / columns;
        let turned = if self.a == Contraction::of(kernel).a { 1.0 } else { 1.5 };
        self.tiles(kernel).max(hardware.policy.busy_invocations / self.threads) as f64
            * rows
            * columns
            * (0.5 + loads)
            * turned
    }
}

/// Whether tiles pay. A product with a vector, or a tiny one, is better done as a plain reduction.
pub fn suits(kernel: &Kernel, hardware: &Hardware) -> bool {
    let [_, m, n, k] = Contraction::of(kernel).sizes(kernel);
    m.min(n) > 1
        && kernel.rows().saturating_mul(k) > hardware.policy.tiny_product
        && m * n >= hardware.policy.few_results
}

/// The shapes that can run a kernel, the default first.
fn candidates(kernel: &Kernel, hardware: &Hardware) -> Vec<Shape> {
    let usual = Contraction::of(kernel).a;
    let plain = Shape {
        a: usual,
        tile_rows: 0,
        tile_columns: 0,
        depth: 16,
        threads: 0,
        pack: 4,
        shares: false,
        ragged: false,
        finished_rows: 0,
        fragment: 0,
    };
    if let (Some(crate::gpu::TensorCores { side: fragment, lanes: subgroup, .. }), DType::F16) =
        (hardware.tensor_tiles(), kernel.operands[0].dtype)
    {
        return vec![Shape { tile_rows: 64, tile_columns: 64, depth: 32, threads: 4 * subgroup, fragment, ..plain }];
    }
    let mut costed = Vec::new();
    for a in [usual, 1 - usual] {
        match hardware.policy.is_lavapipe() {
            true => register_tiles(Shape { a, ..plain }, kernel, hardware, &mut costed),
            false => workgroup_tiles(Shape { a, ..plain }, kernel, hardware, &mut costed),
        }
    }
    costed.sort_by(|a, b| a.1.total_cmp(&b.1));
    costed.into_iter().map(|(shape, _)| shape).collect()
}

fn workgroup_tiles(plain: Shape, kernel: &Kernel, hardware: &Hardware, costed: &mut Vec<(Shape, f64)>) {
    for (tile_rows, tile_columns, threads) in
        [(128, 128, 256), (128, 64, 256), (64, 64, 256), (64, 64, 64), (32, 64, 64), (32, 32, 64)]
    {
        let fits = |depth: &usize| depth * 4 * (tile_rows + tile_columns) <= hardware.can.workgroup_bytes;
        if let Some(depth) = [16, 8].into_iter().find(fits).filter(|_| threads <= hardware.can.threads) {
            let shape = Shape { tile_rows, tile_columns, depth, threads, ..plain };
            costed.push((shape, shape.workgroup_cost(kernel, hardware)));
        }
    }
}

fn register_tiles(plain: Shape, kernel: &Kernel, hardware: &Hardware, costed: &mut Vec<(Shape, f64)>) {
    let (axes, k) = (plain.axes(kernel), kernel.columns());
    let epilogue_ops = kernel.program().map_or(0, |program| program.values.len() - PRODUCT) + kernel.operands.len();
    let plain = Shape { threads: LANES, shares: hardware.subgroup() == Some(LANES), ..plain };
    for pack in [2, 4, 8, 16] {
        let finishing: f64 =
            kernel.operands[2..].iter().map(|x| operand::cost(x, &axes.n, pack, hardware).0 + 0.5).sum();
        for depth in [8, 4, 3].into_iter().filter(|&depth| depth != 3 || k.is_multiple_of(depth)) {
            let wide = Shape { tile_columns: LANES * pack, depth, pack, ragged: !k.is_multiple_of(depth), ..plain };
            for tile_rows in [8, 16, 32, 48, 64].into_iter().filter(|rows| rows * pack * depth <= MAX_MULTIPLY_ADDS) {
                let short =
                    |rows: &usize| tile_rows.is_multiple_of(*rows) && rows * pack * epilogue_ops <= MAX_EPILOGUE_OPS;
                let finished_rows = [tile_rows, 16, 8, 4].into_iter().find(short).unwrap_or(2);
                let shape = Shape { tile_rows, finished_rows, ..wide };
                let [(.., a), (.., b)] = shape.loads(kernel, hardware);
                let moving_up = 0.02 * (pack * (tile_rows / finished_rows - 1)) as f64;
                costed.push((shape, shape.register_cost(axes.sizes(kernel), [a, b, moving_up + finishing], hardware)));
            }
        }
    }
}

/// A factor that is worth copying into panels, and the axis to cut it along. Its terms compete for the same few
/// places in a processor's caches, it is read many times over, and it is no larger than the result.
pub fn scattered_factor(kernel: &Kernel, hardware: &Hardware) -> Option<(usize, usize)> {
    /// In elements. Addresses that differ by multiples of this share a set of a cache.
    const CONFLICT: i64 = 512;
    const MANY_USES: usize = 1024;
    let Contraction { a, b, m, n, k, .. } = Contraction::of(kernel);
    let scattered = |(factor, side, other): (usize, &[usize], &[usize])| {
        let (operand, axis, uses) = (&kernel.operands[factor], *side.last()?, kernel.size_along(other));
        let conflicts = operand.along(&k).strides.last().is_some_and(|stride| *stride != 0 && stride % CONFLICT == 0);
        let whole_panels = operand.layout.strides[axis] == 1 && kernel.shape[axis].is_multiple_of(PANEL);
        (operand.slot.is_some() && conflicts && whole_panels && uses >= MANY_USES.max(kernel.columns()))
            .then_some((factor, axis))
    };
    [(b, &n[..], &m[..]), (a, &m, &n)].into_iter().filter(|_| hardware.policy.is_lavapipe()).find_map(scattered)
}

/// How many terms to sum at a time, if one stage would loop too long or leave the device idle: split-K.
pub fn terms_at_once(kernel: &Kernel, hardware: &Hardware) -> Option<usize> {
    const FEW_TERMS: usize = 256;
    let (shape, k) = (candidates(kernel, hardware)[0], kernel.columns());
    let idle = hardware.policy.busy_invocations / (shape.tiles(kernel) * shape.threads);
    let wanted = (k / idle.max(1)).max(FEW_TERMS).min(hardware.can.loop_steps);
    (k > hardware.can.loop_steps || k >= 2 * wanted).then_some(wanted)
}

pub(super) fn geometry(kernel: &Kernel, hardware: &Hardware) -> Geometry {
    let shapes = candidates(kernel, hardware);
    let sizes = Contraction::of(kernel).sizes(kernel).map(size_bucket);
    let [(a_side, ..), (b_side, ..)] = Shape { a: Contraction::of(kernel).a, ..shapes[0] }.loads(kernel, hardware);
    let class = format!(
        "matmul {} {}x{}x{}x{} along {a_side},{b_side}",
        kernel.operands[0].dtype, sizes[0], sizes[1], sizes[3], sizes[2]
    );
    let shape = hardware.tuning.choose(class, &shapes);

    let Contraction { a, b, batch, m, n, k } = shape.axes(kernel);
    let mut packs = vec![("n", shape.pack); kernel.operands.len()];
    [packs[a], packs[b]] = shape.loads(kernel, hardware).map(|(along, width, _)| (along, width));
    Geometry {
        family: Family::Matmul(shape),
        ranges: vec![("batch", batch), ("m", m), ("n", n), ("k", k)],
        packs,
        sizes: Vec::new(),
        groups: shape.tiles(kernel),
    }
}
