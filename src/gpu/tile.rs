//! The choice of a tile for `shaders/tile.wgsl`, and of the number of split-K parts.
//!
//! A *plain* tile is one that does not use tensor cores.

use std::fmt;

use super::policy::{SplitRule, THIN, TileSize};
use super::{Hardware, TensorCores, Tile};
use crate::kernel::Setting;

/// Up to this many columns, the thin tile is worth a try.
pub const FEW_COLUMNS: usize = 32;

/// The sizes of a matmul: the batch, M, N and K.
pub type Sizes = [usize; 4];

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TileSize { rows, columns, depth, .. } = self.size;
        let kind = if self.tensor_cores.is_some() { "cooperative " } else { "" };
        write!(f, "{rows}x{columns}x{depth} {kind}tiles, {} threads", self.threads())
    }
}

impl TileSize {
    fn blocks(&self) -> usize {
        self.blocks_down * self.blocks_across
    }
}

impl Tile {
    /// The tiles that fit the device, the best for these sizes first.
    pub fn candidates(sizes: Sizes, tensor_cores: Option<TensorCores>, hardware: &Hardware) -> Vec<Self> {
        if let Some(tile) = hardware.only_tile {
            return vec![tile];
        }
        let fitting = |size: TileSize, tensor_cores| {
            // One subgroup has no other to wait for, so it gains nothing from double buffering.
            let most_copies = if size.blocks() == 1 { 1 } else { 2 };
            let tiles = [most_copies, 1].map(|copies| Self {
                size,
                tensor_cores,
                copies,
                few_registers: hardware.policy.few_registers,
            });
            let room = |tile: &Self| {
                hardware.can.workgroup_bytes.min(if tile.copies > 1 {
                    hardware.policy.occupancy_bytes
                } else {
                    usize::MAX
                })
            };
            tiles.into_iter().find(|tile| tile.bytes() <= room(tile) && tile.threads() <= hardware.can.threads)
        };
        let mut tiles = Vec::new();
        if let Some(cores) = tensor_cores {
            let [_, _, columns, _] = sizes;
            let sizes = hardware.policy.tensor_tiles.iter().chain((columns <= FEW_COLUMNS).then_some(&THIN));
            let sizes = sizes.map(|&size| scaled(size, cores));
            tiles.extend(sizes.filter_map(|size| fitting(size, tensor_cores)).filter(Self::divides_evenly));
        }
        if tiles.is_empty() {
            let plain = |&size: &TileSize| fitting(size, None).or_else(|| fitting(TileSize { depth: 8, ..size }, None));
            tiles.extend(hardware.policy.tiles.iter().filter_map(plain).filter(Self::divides_evenly));
        }
        tiles.sort_by(|a, b| a.cost(sizes, hardware).total_cmp(&b.cost(sizes, hardware)));
        tiles
    }

    pub fn threads(&self) -> usize {
        self.size.blocks() * self.tensor_cores.map_or(1, |cores| cores.lanes)
    }

    /// The elements in a pack: 16 bytes of workgroup memory.
    pub fn pack(&self) -> usize {
        if self.tensor_cores.is_some() { 8 } else { 4 }
    }

    pub fn count(&self, [batch, rows, columns, _]: Sizes) -> usize {
        batch * rows.div_ceil(self.size.rows) * columns.div_ceil(self.size.columns)
    }

    /// The number of split-K parts: how many workgroups should share each tile, so that the device is not idle.
    pub fn parts(&self, sizes: Sizes, hardware: &Hardware) -> usize {
        /// More parts than a vendor's rule allows are used while each keeps this much of K, as in a convolution's
        /// weight gradient.
        const LONG: usize = 2048;
        let [batch, rows, columns, terms] = sizes;
        let tiles = self.count(sizes);
        let cores = hardware.policy.cores;
        let by_rule = match hardware.policy.split {
            SplitRule::FillCores if terms >= 2048 && 2 * tiles <= cores => (cores / tiles).min(8),
            SplitRule::FillCores if terms >= 2048 && 3 * tiles <= 2 * cores => 3,
            SplitRule::SmallResults
                if batch == 1 && terms >= rows.max(columns).max(128) && rows * columns <= 1 << 18 =>
            {
                (terms / 16 / (rows.div_ceil(32) * columns.div_ceil(32))).next_power_of_two().clamp(2, 32)
            }
            _ => 1,
        };
        let least_terms = if hardware.policy.split == SplitRule::FillCores { 256 } else { 64 };
        let for_long = if tiles < cores { (4 * cores / tiles).min(terms / LONG) } else { 1 };
        by_rule.min(terms / least_terms).max(if terms > 8 * LONG { for_long } else { 1 }).max(1)
    }

    /// What `shaders/tile.wgsl` is built with, given whether A and B are K-major.
    pub fn settings(&self, [a_k_major, b_k_major]: [bool; 2], number: &'static str) -> Vec<(&'static str, Setting)> {
        let TileSize { rows, columns, depth, blocks_down: down, blocks_across: across } = self.size;
        vec![
            ("TILE_ROWS", rows.into()),
            ("TILE_COLUMNS", columns.into()),
            ("DEPTH", depth.into()),
            ("DOWN", down.into()),
            ("ACROSS", across.into()),
            ("THREADS", self.threads().into()),
            ("COPIES", self.copies.into()),
            ("FEW_REGISTERS", self.few_registers.into()),
            ("PACK", self.pack().into()),
            ("SIDE", self.tensor_cores.map_or(0, |cores| cores.side).into()),
            ("STRIP", self.strip().into()),
            ("SCALAR_FRAGMENTS", self.tensor_cores.is_some_and(|cores| cores.scalar_fragments).into()),
            ("TRANSPOSES", self.tensor_cores.is_some_and(|cores| cores.transposes_operands).into()),
            ("A_K_MAJOR", a_k_major.into()),
            ("B_K_MAJOR", b_k_major.into()),
            ("Number", number.into()),
        ]
    }

    /// The columns of a subgroup's sums that leave the tensor cores at once.
    fn strip(&self) -> usize {
        (self.size.columns / self.size.blocks_across).min(32)
    }

    /// The bytes of workgroup memory that it needs, with the worse layout of each operand.
    pub(super) fn bytes(&self) -> usize {
        let TileSize { rows, columns, depth, blocks_down: down, blocks_across: across } = self.size;
        let Some(cores) = self.tensor_cores else { return self.copies * depth * 4 * (rows + columns + 8) };
        let operand = |side: usize| 2 * (side * depth + 8 * side.max(depth));
        self.copies * (operand(rows) + operand(columns)) + 4 * down * across * cores.side * self.strip()
    }

    /// Whether there is room beside it for so many formats' tables of levels.
    pub fn has_room_for_tables(&self, count: usize, hardware: &Hardware) -> bool {
        const TABLE_BYTES: usize = 64;
        self.bytes() + count * TABLE_BYTES <= hardware.can.workgroup_bytes
    }

    /// Its time for each element of its result, in arbitrary units. Large tiles save loads.
    pub fn unit_cost(&self) -> f64 {
        0.5 + 20.0 / self.size.rows as f64 + 20.0 / self.size.columns as f64
    }

    /// Whether the invocations that move packs each move as many, and each subgroup owns whole fragments.
    fn divides_evenly(&self) -> bool {
        let TileSize { rows, columns, depth, blocks_down, blocks_across } = self.size;
        let side = self.tensor_cores.map_or(4, |cores| cores.side);
        [(rows, blocks_down), (columns, blocks_across)].into_iter().all(|(size, blocks)| {
            let packs = size * depth / self.pack();
            (packs.is_multiple_of(self.threads()) || self.threads().is_multiple_of(packs))
                && size.is_multiple_of(blocks * side)
        })
    }

    /// Its time, in arbitrary units: idle rows and idle cores waste it, and large tiles save loads.
    fn cost(&self, sizes: Sizes, hardware: &Hardware) -> f64 {
        /// The cost of storing a partial sum and reading it again, in elements of K.
        const PARTIAL_SUM: f64 = 64.0;
        let rows = self.size.rows as f64;
        let columns = self.size.columns as f64;
        let parts = self.parts(sizes, hardware);
        let [_, _, _, k] = sizes;
        let terms = k as f64 / parts as f64 + if parts > 1 { PARTIAL_SUM } else { 0.0 };
        // A core is kept busy by two workgroups, or on tensor cores by eight subgroups.
        let for_each_core = if self.tensor_cores.is_some() { 8 / self.size.blocks() } else { 2 };
        let workgroups = (self.count(sizes) * parts).max(for_each_core * hardware.policy.cores);
        workgroups as f64 * rows * columns * terms * self.unit_cost()
    }
}

/// A tile for subgroups of few lanes, whose registers could not hold the accumulators of a full-sized tile.
fn scaled(size: TileSize, cores: TensorCores) -> TileSize {
    let shrink = (16 / cores.lanes).max(1);
    TileSize { rows: size.rows / shrink, columns: size.columns / shrink, ..size }
}
