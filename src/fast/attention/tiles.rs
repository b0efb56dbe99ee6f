//! The tile for each pass: the largest that fits an adapter's workgroup memory and registers.

use super::operands::Pass;
use crate::fast::{Family, Launcher};
use crate::gpu::{Hardware, TensorCores};

macro_rules! family {
    ($name:literal, $($file:literal),+) => {
        Family {
            name: $name,
            shader: concat!($(include_str!(concat!("../../../shaders/", $file, ".wgsl")), "\n"),+),
            // Lengths come from data, but only ever shorten a walk.
            is_tiled: true,
            on_cpu: None,
        }
    };
}

static PLAIN: Family = family!("attention", "attention_plain", "attention_products", "attention_walk", "attention");
static OF_BIAS: Family =
    family!("attention_bias", "attention_bias", "attention_products", "attention_walk", "attention");
static COOPERATIVE: Family = family!("attention_cooperative", "attention_cooperative", "attention_walk", "attention");

/// The most registers that an invocation should give to fragments, of about 250.
const FRAGMENT_REGISTERS: usize = 160;
/// The most sums of one tensor that an invocation of a plain tile keeps.
const PLAIN_SUMS: usize = 64;

pub struct Tile {
    pub family: &'static Family,
    /// The rows that a workgroup owns, and those of the other side in one step.
    pub rows: usize,
    pub block: usize,
    /// The workgroups that share the columns of those rows.
    pub slices: usize,
    /// About how many turns an invocation's loops take in one step.
    pub turns: usize,
    settings: Vec<(&'static str, usize)>,
}

impl Tile {
    pub fn new(pass: Pass, width: usize, hardware: &Hardware, cores: Option<TensorCores>) -> Option<Self> {
        match cores {
            Some(cores) => Self::cooperative(pass, width, hardware, cores),
            None => Self::plain(pass, width, hardware),
        }
    }

    pub fn describe(&self, launcher: &mut Launcher) {
        for &(name, value) in &self.settings {
            launcher.set(name, value);
        }
    }

    fn plain(pass: Pass, width: usize, hardware: &Hardware) -> Option<Self> {
        let suits = |&[across, down]: &[usize; 2]| {
            let quads = 20 * (across + down) + 4 * across * (down + 1) + across * down + 1;
            let fits = 16 * quads <= hardware.can.workgroup_bytes && across * down <= hardware.can.threads;
            // A row of invocations mixes four columns each, so a narrow head would leave half of 16 idle.
            fits && (across == 8 || width > 32) && 16 * width.div_ceil(4 * across) <= PLAIN_SUMS
        };
        let [across, down] = [[16, 16], [8, 8], [16, 4]].into_iter().find(suits)?;
        let (block, width) = (4 * across, width.next_multiple_of(4 * across));
        let family = if pass == Pass::OfBias { &OF_BIAS } else { &PLAIN };
        let settings = vec![("ACROSS", across), ("DOWN", down), ("WIDTH", width)];
        Some(Self { family, rows: 4 * down, block, slices: 1, turns: width + 2 * block, settings })
    }

    fn cooperative(pass: Pass, width: usize, hardware: &Hardware, cores: TensorCores) -> Option<Self> {
        let TensorCores { side, lanes, scalar_fragments } = cores;
        // How many tensors' rows a subgroup holds as factors, and as sums.
        let (held, summed) = (if pass == Pass::Forward { 1 } else { 2 }, if pass == Pass::OfKeys { 2 } else { 1 });
        let slice_of = |slices: usize| width.div_ceil(slices).next_multiple_of(16);
        let registers = |slices: usize| (held * width / 2 + summed * slice_of(slices)) * side / 32;
        let slices = (1..).find(|&slices| registers(slices) <= FRAGMENT_REGISTERS || slice_of(slices) <= 64)?;
        let (slice, width) = (slice_of(slices), slices * slice_of(slices));
        let fits = |&[subgroups, block]: &[usize; 2]| {
            let (rows, threads) = (subgroups * side, subgroups * lanes);
            let per_row = held * 4 * (block + 4) + summed * 2 * (block + 8);
            let bytes = 4 * block * (width + 8) + rows * per_row + 4 * threads + 16 * (block + 1);
            // A wide head's rows take too many registers on their way to a block of 32.
            let is_light = block == 16 || width <= 96;
            bytes <= hardware.can.workgroup_bytes && is_light && (block / 4).is_multiple_of(lanes / side)
        };
        let [subgroups, block] = [[4, 32], [4, 16], [2, 16]].into_iter().find(fits)?;
        let mut settings = vec![("SIDE", side), ("LANES", lanes), ("UNIT", if scalar_fragments { 1 } else { 4 })];
        settings.extend([("SUBGROUPS", subgroups), ("BLOCK", block), ("WIDTH", width), ("SLICE", slice)]);
        Some(Self { family: &COOPERATIVE, rows: subgroups * side, block, slices, turns: 2 * block, settings })
    }
}
