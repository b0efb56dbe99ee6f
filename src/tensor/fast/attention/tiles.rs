//! The tile for each pass: the largest that fits an adapter's workgroup memory and registers.

use super::operands::AttentionPass;
use super::problem::Sizes;
use crate::gpu::{Hardware, TensorCores};
use crate::tensor::fast::{Family, Launcher, Setting};

macro_rules! family {
    ($name:literal, $($file:literal),+) => {
        Family {
            name: $name,
            shader: concat!($(include_str!(concat!("../../../../shaders/", $file, ".wgsl")), "\n"),+),
            // Lengths come from data, but only ever shorten a walk.
            is_tiled: true,
            on_cpu: None,
        }
    };
}

static PLAIN: Family = family!("attention", "attention_plain", "attention_products", "attention_walk", "attention");
static OF_BIAS: Family =
    family!("attention_bias", "attention_bias", "attention_products", "attention_walk", "attention");
static COOPERATIVE: Family =
    family!("attention_cooperative", "attention_cooperative", "attention_stage", "attention_walk", "attention");

pub struct Tile {
    pub family: &'static Family,
    /// The rows that a workgroup owns, and those of the other side in one step.
    pub rows: usize,
    pub block: usize,
    /// The workgroups that share the columns of those rows.
    pub slices: usize,
    /// The numbers that one load brings.
    pub piece: usize,
    /// About how many turns an invocation's loops take in one step.
    pub turns: usize,
    settings: Vec<(&'static str, Setting)>,
}

/// How many tensors' rows a pass multiplies with its own, and how many it sums.
fn planes(pass: AttentionPass) -> (usize, usize) {
    (if pass == AttentionPass::Forward { 1 } else { 2 }, if pass == AttentionPass::OfKeys { 2 } else { 1 })
}

impl Tile {
    pub fn new(pass: AttentionPass, sizes: Sizes, hardware: &Hardware, cores: Option<TensorCores>) -> Option<Self> {
        match cores {
            Some(cores) => Self::cooperative(pass, sizes, hardware, cores),
            None => Self::plain(pass, sizes.width.max(sizes.out), hardware),
        }
    }

    pub fn describe(&self, launcher: &mut Launcher) {
        for &(name, value) in &self.settings {
            launcher.set(name, value);
        }
    }

    fn plain(pass: AttentionPass, width: usize, hardware: &Hardware) -> Option<Self> {
        let suits = |&[across, down]: &[usize; 2]| {
            let quads = 20 * (across + down) + 4 * across * (down + 1) + across * down + 1;
            let fits = 16 * quads <= hardware.can.workgroup_bytes && across * down <= hardware.can.threads;
            // A row of invocations mixes four columns each, so a narrow head would leave half of 16 idle. But a
            // smaller workgroup has more for each invocation to move.
            fits && (across == 8 || width > 32 || hardware.policy.few_registers)
        };
        let [across, down] = [[16, 16], [8, 8], [16, 4]].into_iter().find(suits)?;
        // For every `block` columns of its slice, an invocation has 16 sums, and about as much again in a gradient.
        let (block, sums) = (4 * across, hardware.policy.attention_sums);
        let most_blocks = (sums / (16 * planes(pass).0)).clamp(1, 4);
        let slices = if pass == AttentionPass::OfBias { 1 } else { width.div_ceil(most_blocks * block) };
        let slice = width.div_ceil(slices).next_multiple_of(block);
        let family = if pass == AttentionPass::OfBias { &OF_BIAS } else { &PLAIN };
        let settings = [("ACROSS", across), ("DOWN", down), ("WIDTH", slices * slice), ("SLICE", slice)];
        let settings = settings.into_iter().map(|(name, number)| (name, number.into()));
        let settings = settings.chain([("FEW_REGISTERS", hardware.policy.few_registers.into())]).collect();
        Some(Self { family, rows: 4 * down, block, slices, piece: 4, turns: width + 2 * block, settings })
    }

    fn cooperative(pass: AttentionPass, sizes: Sizes, hardware: &Hardware, cores: TensorCores) -> Option<Self> {
        /// The best first: the bands and their slices; a block and the padding of its products.
        const SUBGROUPS: [[usize; 2]; 4] = [[4, 1], [2, 2], [1, 4], [1, 2]];
        const BLOCKS: [(usize, usize); 4] = [(32, 4), (32, 0), (16, 4), (16, 0)];
        let head = sizes.width.max(sizes.out);
        let in_bands = |[bands, split]: [usize; 2]| {
            let width = head.next_multiple_of(16 * split);
            let blocks = move |turns| {
                BLOCKS.map(|(block, pad)| Cooperative { pass, cores, bands, split, block, width, turns, pad })
            };
            [cores.turns_factors, false].into_iter().flat_map(blocks)
        };
        let fits = |tile: &Cooperative, bytes: usize| {
            tile.registers(hardware.policy.repeats_fragments) <= hardware.policy.fragment_registers
                && tile.bytes() <= bytes.min(hardware.can.workgroup_bytes)
        };
        let first_within = |bytes: usize| SUBGROUPS.into_iter().flat_map(in_bands).find(|tile| fits(tile, bytes));
        let tile = first_within(hardware.policy.roomy_bytes).or_else(|| first_within(usize::MAX))?;
        let Cooperative { bands, split, block, width, turns, pad, .. } = tile;
        let unit = if cores.scalar_fragments {
            1
        } else if turns {
            2
        } else {
            4
        };
        let mut numbers = vec![("SIDE", cores.side), ("LANES", cores.lanes), ("UNIT", unit), ("PRODUCT_PAD", pad)];
        numbers.extend([("BANDS", bands), ("SPLIT", split), ("BLOCK", block), ("WIDTH", width)]);
        let flags = [("TURNS", turns), ("PADDED", [sizes.width, sizes.out] != [width; 2])];
        let numbers = numbers.into_iter().map(|(name, number)| (name, number.into()));
        let settings = numbers.chain(flags.map(|(name, flag)| (name, flag.into()))).collect();
        let (rows, piece) = (bands * cores.side, tile.piece());
        Some(Self { family: &COOPERATIVE, rows, block, slices: 1, piece, turns: 2 * block, settings })
    }
}

/// The settings of `shaders/attention_cooperative.wgsl`.
#[derive(Clone, Copy)]
struct Cooperative {
    pass: AttentionPass,
    cores: TensorCores,
    bands: usize,
    split: usize,
    block: usize,
    width: usize,
    turns: bool,
    pad: usize,
}

impl Cooperative {
    fn threads(&self) -> usize {
        self.bands * self.split * self.cores.lanes
    }

    /// The longest piece that leaves a move for every invocation.
    fn piece(&self) -> usize {
        let for_each = self.block * self.width / self.threads() / (1 + usize::from(self.turns));
        1 << for_each.clamp(if self.turns { 2 } else { 4 }, 8).ilog2()
    }

    /// Those that an invocation gives to fragments, and to rows on their way to workgroup memory.
    fn registers(&self, repeats_fragments: bool) -> usize {
        let (TensorCores { side, lanes, .. }, (held, summed)) = (self.cores, planes(self.pass));
        // A software adapter's few lanes have no registers to run out of.
        let sum = side * side / lanes.max(32);
        let factor = if repeats_fragments { side / 2 } else { sum / 2 };
        self.width / self.split / side * (held * factor + summed * sum)
            + self.block * self.width / self.threads().max(128)
    }

    fn bytes(&self) -> usize {
        let (Self { block, width, .. }, (held, summed)) = (*self, planes(self.pass));
        let (rows, factor_line, scored) = (self.bands * self.cores.side, summed * block + 8, block * (width + 8));
        let mixed =
            if self.turns { width * factor_line } else { usize::from(self.pass == AttentionPass::Forward) * scored };
        let products = rows * (self.split * held * block + self.pad);
        2 * ((held * scored + mixed).max(rows * (width + 8)) + rows * factor_line)
            + 4 * products
            + 16 * (block * (summed - 1) + 1)
    }
}
