//! The launch of the matmul shaders: which tile, and along which side each operand is loaded.

use std::fmt;

use super::{Family, Geometry, Packing};
use crate::DType;
use crate::gpu::hardware::Hardware;
use crate::gpu::lavapipe::RegisterTile;
use crate::gpu::tile::Tile;
use crate::gpu::tuning::size_bucket;
use crate::kernel::{Contraction, Kernel, Operand};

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

/// Whether tiles pay. A product with a vector, or a tiny one, is better done as a plain reduction.
pub fn suits(kernel: &Kernel, hardware: &Hardware) -> bool {
    let [_, m, n, k] = Contraction::of(kernel).sizes(kernel);
    let policy = &hardware.policy;
    m.min(n) > 1 && kernel.rows().saturating_mul(k) > policy.tiny_product && m * n >= policy.few_results
}

/// Whether an operand's terms lie closer together than its rows or columns do.
pub fn lies_along_terms(operand: &Operand, side: &[usize], terms: &[usize]) -> bool {
    let step = |axes: &[usize]| operand.along(axes).strides.last().map_or(i64::MAX, |stride| stride.abs());
    step(terms) < step(side)
}

/// The tiles that can run a kernel, the default first.
fn candidates(kernel: &Kernel, hardware: &Hardware) -> Vec<MatmulTile> {
    let tensor_cores = hardware.tensor_tiles().filter(|_| kernel.operands[0].dtype == DType::F16);
    if hardware.policy.is_lavapipe() && tensor_cores.is_none() {
        return RegisterTile::candidates(kernel, hardware).into_iter().map(MatmulTile::Register).collect();
    }
    let sizes = Contraction::of(kernel).sizes(kernel);
    Tile::candidates(sizes, tensor_cores, hardware).into_iter().map(MatmulTile::Workgroup).collect()
}

/// How many terms to sum at a time, if one stage would loop too long or leave the device idle: split-K.
pub fn terms_at_once(kernel: &Kernel, hardware: &Hardware) -> Option<usize> {
    let (terms, most) = (kernel.columns(), hardware.can.loop_steps);
    let wanted = match candidates(kernel, hardware)[0] {
        MatmulTile::Workgroup(tile) => terms.div_ceil(tile.parts(Contraction::of(kernel).sizes(kernel), hardware)),
        MatmulTile::Register(tile) => tile.terms_at_once(kernel, hardware),
    };
    Some(wanted.min(most)).filter(|&wanted| wanted < terms)
}

pub(super) fn geometry(kernel: &Kernel, hardware: &Hardware) -> Geometry {
    let usual = Contraction::of(kernel);
    let along = |operand: usize, side: &[usize], name| {
        if lies_along_terms(&kernel.operands[operand], side, &usual.k) { "k" } else { name }
    };
    let (a_along, b_along) = (along(usual.a, &usual.m, "m"), along(usual.b, &usual.n, "n"));
    let [batch, m, n, k] = usual.sizes(kernel).map(size_bucket);
    let class = format!("matmul {} {batch}x{m}x{k}x{n} along {a_along},{b_along}", kernel.operands[0].dtype);

    let (family, axes, factors, pack, groups) = match hardware.tuning.choose(class, &candidates(kernel, hardware)) {
        MatmulTile::Workgroup(tile) => {
            let factors =
                [a_along, b_along].map(|along| Packing { may_straddle: true, ..Packing::new(along, tile.pack()) });
            (Family::Workgroup { tile, a: usual.a }, usual.clone(), factors, 4, tile.count(usual.sizes(kernel)))
        }
        MatmulTile::Register(tile) => {
            let factors = tile.loads(kernel, hardware).map(|(along, width, _)| Packing::new(along, width));
            (Family::Register(tile), tile.axes(kernel), factors, tile.pack, tile.count(kernel))
        }
    };
    let Contraction { a, b, batch, m, n, k } = axes;
    let mut packs = vec![Packing::new("n", pack); kernel.operands.len()];
    [packs[a], packs[b]] = factors;
    Geometry { family, ranges: vec![("batch", batch), ("m", m), ("n", n), ("k", k)], packs, sizes: Vec::new(), groups }
}
