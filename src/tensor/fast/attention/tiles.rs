//! The tile for each pass: the largest that fits a GPU's workgroup memory and registers.

use super::operands::AttentionPass;
use super::problem::Sizes;
use crate::Result;
use crate::gpu::{Hardware, TensorCores, workgroup_bytes};
use crate::tensor::fast::{HandWritten, Launcher, Setting};

macro_rules! shader {
    ($($file:literal),+) => {
        concat!($(include_str!(concat!("../../../../shaders/attention", $file, ".wgsl")), "\n"),+)
    };
}

const fn family(name: &'static str, shader: &'static str) -> HandWritten {
    // Lengths come from data, but only ever shorten a loop.
    HandWritten { name, shader, is_tiled: true, on_cpu: None }
}

static PLAIN: HandWritten = family("attention", shader!("_plain", "_products", "_walk", ""));
static BIAS_GRADIENT: HandWritten = family("attention_bias", shader!("_bias", "_products", "_walk", ""));
static COOPERATIVE: HandWritten = family("attention_cooperative", shader!("_cooperative", "_stage", "_walk", ""));

type Settings = Vec<(&'static str, Setting)>;

pub struct Tile {
    pub family: &'static HandWritten,
    /// The rows that a workgroup owns: queries, or keys in the pass for their gradient.
    pub rows: usize,
    /// The rows of the other side that it takes in one step.
    pub block: usize,
    /// The workgroups that share the columns of those rows.
    pub slices: usize,
    /// The elements that one load reads.
    pub piece: usize,
    /// About how many iterations an invocation's loops take in one step.
    pub iterations: usize,
    settings: Settings,
}

/// How many tensors a pass holds rows of, to multiply with the other side's.
fn held_tensors(pass: AttentionPass) -> usize {
    if pass == AttentionPass::Forward { 1 } else { 2 }
}

/// How many tensors a pass accumulates.
fn summed_tensors(pass: AttentionPass) -> usize {
    if pass == AttentionPass::KeyValueGradient { 2 } else { 1 }
}

impl Tile {
    /// `None` if no tile fits.
    pub fn new(
        pass: AttentionPass,
        sizes: Sizes,
        hardware: &Hardware,
        cores: Option<TensorCores>,
    ) -> Result<Option<Self>> {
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

    fn plain(pass: AttentionPass, width: usize, hardware: &Hardware) -> Result<Option<Self>> {
        let Some([across, down]) = plain_workgroup(width, hardware)? else { return Ok(None) };
        // For every `block` columns of its slice, an invocation has 16 sums, and about as much again in a gradient.
        let block = 4 * across;
        let sums = hardware.policy.attention_sums;
        let most_blocks = (sums / (16 * held_tensors(pass))).clamp(1, 4);
        let slices = if pass == AttentionPass::BiasGradient { 1 } else { width.div_ceil(most_blocks * block) };
        let slice = width.div_ceil(slices).next_multiple_of(block);
        let family = if pass == AttentionPass::BiasGradient { &BIAS_GRADIENT } else { &PLAIN };
        let settings = [("ACROSS", across), ("DOWN", down), ("WIDTH", slices * slice), ("SLICE", slice)];
        let settings = settings.into_iter().map(|(name, number)| (name, number.into()));
        let settings = settings.chain([("FEW_REGISTERS", hardware.policy.few_registers.into())]).collect();
        Ok(Some(Self { family, rows: 4 * down, block, slices, piece: 4, iterations: width + 2 * block, settings }))
    }

    fn cooperative(pass: AttentionPass, sizes: Sizes, hardware: &Hardware, cores: TensorCores) -> Result<Option<Self>> {
        /// `[bands of rows, subgroups that split each band]`, best first.
        const SUBGROUPS: [[usize; 2]; 4] = [[4, 1], [2, 2], [1, 4], [1, 2]];
        /// `(rows in a block, padding of its scores)`, best first.
        const BLOCKS: [(usize, usize); 4] = [(32, 4), (32, 0), (16, 4), (16, 0)];
        let head = sizes.width.max(sizes.out);
        let in_bands = |[bands, split]: [usize; 2]| {
            let width = head.next_multiple_of(16 * split);
            let blocks = move |transposes| {
                BLOCKS.map(|(block, pad)| Cooperative { pass, cores, bands, split, block, width, transposes, pad })
            };
            [cores.transposes_operands, false].into_iter().flat_map(blocks)
        };
        let policy = &hardware.policy;
        let fits_registers = |tile: &Cooperative| tile.registers(policy.repeats_fragments) <= policy.fragment_registers;
        for room in [policy.occupancy_bytes.min(hardware.can.workgroup_bytes), hardware.can.workgroup_bytes] {
            for tile in SUBGROUPS.into_iter().flat_map(in_bands).filter(fits_registers) {
                if tile.bytes()? > room {
                    continue;
                }
                let mut settings = tile.settings();
                settings.push(("PADDED", ([sizes.width, sizes.out] != [tile.width; 2]).into()));
                return Ok(Some(Self {
                    family: &COOPERATIVE,
                    rows: tile.bands * cores.side,
                    block: tile.block,
                    slices: 1,
                    piece: tile.piece(),
                    iterations: 2 * tile.block,
                    settings,
                }));
            }
        }
        Ok(None)
    }
}

/// The invocations across and down of the largest plain workgroup that fits.
fn plain_workgroup(width: usize, hardware: &Hardware) -> Result<Option<[usize; 2]>> {
    for [across, down] in [[16, 16], [8, 8], [16, 4]] {
        // A row of invocations mixes four columns each, so a narrow head would leave half of 16 idle. But a smaller
        // workgroup has more for each invocation to move.
        let suits = across == 8 || width > 32 || hardware.policy.few_registers;
        let bytes =
            workgroup_bytes("attention_plain_memory.wgsl", vec![("ACROSS", across.into()), ("DOWN", down.into())])?;
        if suits && bytes <= hardware.can.workgroup_bytes && across * down <= hardware.can.threads {
            return Ok(Some([across, down]));
        }
    }
    Ok(None)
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
    /// Whether operands are transposed as they are staged in workgroup memory.
    transposes: bool,
    pad: usize,
}

impl Cooperative {
    fn threads(&self) -> usize {
        self.bands * self.split * self.cores.lanes
    }

    /// The widest load that still leaves one for every invocation.
    fn piece(&self) -> usize {
        let for_each = self.block * self.width / self.threads() / (1 + usize::from(self.transposes));
        1 << for_each.clamp(if self.transposes { 2 } else { 4 }, 8).ilog2()
    }

    /// The registers that an invocation needs for fragments, and for rows on their way to workgroup memory.
    fn registers(&self, repeats_fragments: bool) -> usize {
        let TensorCores { side, lanes, .. } = self.cores;
        let held = held_tensors(self.pass);
        let summed = summed_tensors(self.pass);
        // A software GPU's few lanes have no registers to run out of.
        let sum = side * side / lanes.max(32);
        let factor = if repeats_fragments { side / 2 } else { sum / 2 };
        self.width / self.split / side * (held * factor + summed * sum)
            + self.block * self.width / self.threads().max(128)
    }

    fn settings(&self) -> Settings {
        let unit: usize = match (self.cores.scalar_fragments, self.transposes) {
            (true, _) => 1,
            (false, true) => 2,
            (false, false) => 4,
        };
        vec![
            ("SIDE", self.cores.side.into()),
            ("LANES", self.cores.lanes.into()),
            ("UNIT", unit.into()),
            ("PRODUCT_PAD", self.pad.into()),
            ("BANDS", self.bands.into()),
            ("SPLIT", self.split.into()),
            ("BLOCK", self.block.into()),
            ("WIDTH", self.width.into()),
            ("TRANSPOSES", self.transposes.into()),
        ]
    }

    /// The workgroup memory that the shader declares.
    fn bytes(&self) -> Result<usize> {
        let mut settings = self.settings();
        settings.extend(self.pass.settings());
        workgroup_bytes("attention_cooperative_memory.wgsl", settings)
    }
}
