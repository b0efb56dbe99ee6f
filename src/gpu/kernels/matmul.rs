//! The launch of the matmul shaders: which tile, and along which side each operand is loaded.

use std::fmt;

use super::operand::is_k_major;
use super::register_tile::RegisterTile;
use super::{Geometry, KernelKind, Packing};
use crate::DType;
use crate::gpu::Tile;
use crate::gpu::hardware::Hardware;
use crate::gpu::tile::FEW_COLUMNS;
use crate::gpu::tuning::size_bucket;
use crate::kernel::{Body, Contraction, Kernel};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatmulTile {
    Workgroup(Tile),
    Register(RegisterTile),
}

impl fmt::Display for MatmulTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workgroup(tile) => tile.fmt(f),
            Self::Register(tile) => tile.fmt(f),
        }
    }
}

/// Whether tiles pay. A matrix-vector product, or a tiny matmul, is better done as a plain reduction.
pub fn suits(kernel: &Kernel, hardware: &Hardware) -> bool {
    let [_, m, n, k] = Contraction::of(kernel).sizes(kernel);
    let policy = &hardware.policy;
    m.min(n) > 1 && kernel.rows().saturating_mul(k) > policy.tiny_matmul && m * n >= policy.few_results
}

/// A matmul as workgroup tiles take it. A small M is swapped with N, so that one thin tile serves both cases.
fn oriented(kernel: &Kernel) -> Contraction {
    let usual = Contraction::of(kernel);
    let [_, m, n, _] = usual.sizes(kernel);
    if m <= FEW_COLUMNS && n > FEW_COLUMNS { usual.swapped() } else { usual }
}

/// For A and then B, whether it is K-major.
fn k_major(kernel: &Kernel, axes: &Contraction) -> [bool; 2] {
    [(axes.a, &axes.m), (axes.b, &axes.n)].map(|(operand, side)| is_k_major(&kernel.operands[operand], side, &axes.k))
}

/// The tiles that can run a kernel, the default first.
fn candidates(kernel: &Kernel, hardware: &Hardware) -> Vec<MatmulTile> {
    let tensor_cores = hardware.tensor_tiles().filter(|_| kernel.operands[0].dtype == DType::F16);
    if hardware.policy.register_tiles && tensor_cores.is_none() {
        return RegisterTile::candidates(kernel, hardware).into_iter().map(MatmulTile::Register).collect();
    }
    let sizes = oriented(kernel).sizes(kernel);
    Tile::candidates(sizes, tensor_cores, hardware).into_iter().map(MatmulTile::Workgroup).collect()
}

/// The K of each split-K part, if one stage would loop too long or leave the device idle.
pub fn terms_at_once(kernel: &Kernel, hardware: &Hardware) -> Option<usize> {
    let terms = kernel.columns();
    let most = hardware.can.loop_steps;
    let wanted = match candidates(kernel, hardware)[0] {
        MatmulTile::Workgroup(tile) => terms.div_ceil(tile.parts(oriented(kernel).sizes(kernel), hardware)),
        MatmulTile::Register(tile) => tile.terms_at_once(kernel, hardware),
    };
    Some(wanted.min(most)).filter(|&wanted| wanted < terms)
}

fn chosen(kernel: &Kernel, hardware: &Hardware) -> MatmulTile {
    let usual = Contraction::of(kernel);
    let [a_along, b_along] = packs_along(k_major(kernel, &usual));
    let [batch, m, n, k] = usual.sizes(kernel).map(size_bucket);
    let class = format!("matmul {} {batch}x{m}x{k}x{n} along {a_along},{b_along}", kernel.operands[0].dtype);
    hardware.tuning.choose(class, &candidates(kernel, hardware))
}

fn packs_along([a, b]: [bool; 2]) -> [&'static str; 2] {
    [if a { "k" } else { "m" }, if b { "k" } else { "n" }]
}

/// The tile of a matmul on `shaders/tile.wgsl`, and whether A and B are K-major. Matmuls that agree in
/// these can share a shader.
pub fn workgroup_tile(kernel: &Kernel, hardware: &Hardware) -> Option<(Tile, [bool; 2])> {
    match matches!(kernel.body, Body::Matmul(_)).then(|| chosen(kernel, hardware))? {
        MatmulTile::Workgroup(tile) => Some((tile, k_major(kernel, &oriented(kernel)))),
        MatmulTile::Register(_) => None,
    }
}

/// Whether one dispatch can walk the K of a matmul and of all its addends.
pub fn takes_addends(kernel: &Kernel, hardware: &Hardware) -> bool {
    let form = |matmul: &Kernel| {
        let axes = oriented(matmul);
        (k_major(matmul, &axes), axes.batch, axes.m, axes.n)
    };
    hardware.policy.fuses_addends
        && suits(kernel, hardware)
        && workgroup_tile(kernel, hardware).is_some()
        && terms_at_once(kernel, hardware).is_none()
        && kernel.addends.iter().all(|addend| form(addend) == form(kernel))
        && kernel.with_addends().map(Kernel::columns).sum::<usize>() <= hardware.can.loop_steps
        && kernel.stored_operands().count() <= hardware.can.storage_buffers
}

/// The launch of `kernel`, which is `main` itself or one of its addends.
pub(super) fn geometry(kernel: &Kernel, main: &Kernel, hardware: &Hardware) -> Geometry {
    let (family, axes, operand_packs, pack, groups) = match chosen(main, hardware) {
        MatmulTile::Workgroup(tile) => {
            let axes = oriented(kernel);
            let packing = |along| Packing { may_straddle: true, ..Packing::new(along, tile.pack()) };
            let operand_packs = packs_along(k_major(kernel, &axes)).map(packing);
            let groups = tile.count(axes.sizes(kernel));
            (KernelKind::Workgroup { tile, a: axes.a }, axes, operand_packs, 4, groups)
        }
        MatmulTile::Register(tile) => {
            let operand_packs = tile.loads(kernel, hardware).map(|load| Packing::new(load.along, load.width));
            (KernelKind::Register(tile), tile.axes(kernel), operand_packs, tile.pack, tile.count(kernel))
        }
    };
    let Contraction { a, b, batch, m, n, k } = axes;
    let mut packs = vec![Packing::new("n", pack); kernel.operands.len()];
    [packs[a], packs[b]] = operand_packs;
    Geometry { family, ranges: vec![("batch", batch), ("m", m), ("n", n), ("k", k)], packs, sizes: Vec::new(), groups }
}
