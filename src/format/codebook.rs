//! The formats that store a few weights at once, as an index into a fixed *grid* of vectors: IQ1, IQ2 and IQ3.
//!
//! On a device, a run's low bits are its indices, of 8 bits or 16. The second of its fine bytes has any further bits of
//! those of 8. Its high bits are its weights' signs, each of which picks the second half of the table of levels.

use super::Format;

/// Every grid, as `scripts/codebooks.py` writes them.
const GRIDS: &[u8] = include_bytes!("codebooks.bin");

#[derive(Clone, Copy)]
pub struct Codebook {
    /// Where its grid begins in [`GRIDS`], in words.
    first: usize,
    /// The size of its grid, a power of two. Each entry is a word.
    pub entries: usize,
    /// How many groups of four weights an entry holds: one in the low halves of its bytes, and one in the high halves.
    pub quads: usize,
    pub levels: &'static [f32; 16],
}

impl Codebook {
    pub const IQ2_XXS: Self = Self { first: 0, entries: 256, quads: 2, levels: &IQ2 };
    pub const IQ2_XS: Self = Self { first: 256, entries: 512, quads: 2, levels: &IQ2 };
    pub const IQ2_S: Self = Self { first: 768, entries: 1024, quads: 2, levels: &IQ2 };
    pub const IQ3_XXS: Self = Self { first: 1792, entries: 256, quads: 1, levels: &IQ3_XXS };
    pub const IQ3_S: Self = Self { first: 2048, entries: 512, quads: 1, levels: &IQ3_S };
    /// The top bit of an index is the sign of the delta, 1/8, that is added to its ternary weights.
    pub const IQ1: Self = Self { first: 2560, entries: 4096, quads: 2, levels: &IQ1 };

    pub(super) fn grid(&self) -> &'static [u8] {
        &GRIDS[4 * self.first..][..4 * self.entries]
    }
}

const IQ1: [f32; 16] = [-0.875, 0.125, 1.125, 0., 0., 0., 0., 0., -1.125, -0.125, 0.875, 0., 0., 0., 0., 0.];
const IQ2: [f32; 16] = with_signs([1., 3.125, 5.375, 0., 0., 0., 0., 0.]);
const IQ3_XXS: [f32; 16] = with_signs([1., 3., 5., 7., 9., 11., 13., 15.5]);
const IQ3_S: [f32; 16] = with_signs([1., 3., 5., 7., 9., 11., 13., 15.]);

/// The `magnitudes`, and then their negatives.
pub(super) const fn with_signs(magnitudes: [f32; 8]) -> [f32; 16] {
    let mut levels = [0.0; 16];
    let mut at = 0;
    while at < 8 {
        levels[at] = magnitudes[at];
        levels[at + 8] = -magnitudes[at];
        at += 1;
    }
    levels
}

/// One run, as a device holds it.
#[derive(Default)]
pub(super) struct Codes {
    /// The bytes of its indices. IQ2 has only four.
    pub indices: [u8; 8],
    /// What comes above each index's byte, from the first index on.
    pub high_bits: u8,
    /// A bit for each weight.
    pub signs: u32,
    /// The fine scale of each half, in four bits.
    pub scales: u8,
}

impl Codes {
    /// Those of a `run` of a file's `block`.
    #[inline(always)]
    pub fn read(format: Format, block: &[u8], run: usize) -> Self {
        let word = |at: usize| bytemuck::pod_read_unaligned::<u32>(&block[at..at + 4]);
        let half_word = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        let for_both_halves = |scale: u8| (scale & 15) * 0x11;
        let mut codes = Self::default();
        match format {
            Format::IQ2_XXS => {
                codes.indices[..4].copy_from_slice(&block[2 + 8 * run..][..4]);
                codes.signs = with_even_parity(word(6 + 8 * run));
                codes.scales = for_both_halves(block[9 + 8 * run] >> 4);
            }
            Format::IQ2_XS => {
                let mut sevens = 0;
                for entry in 0..4 {
                    let [index, rest] = half_word(2 + 8 * run + 2 * entry).to_le_bytes();
                    codes.indices[entry] = index;
                    codes.high_bits |= (rest & 1) << (2 * entry);
                    sevens |= u32::from(rest >> 1) << (7 * entry);
                }
                codes.signs = with_even_parity(sevens);
                codes.scales = block[66 + run];
            }
            Format::IQ2_S => {
                codes.indices[..4].copy_from_slice(&block[2 + 4 * run..][..4]);
                codes.signs = word(34 + 4 * run);
                codes.high_bits = block[66 + run];
                codes.scales = block[74 + run];
            }
            Format::IQ3_XXS => {
                codes.indices.copy_from_slice(&block[2 + 8 * run..][..8]);
                codes.signs = with_even_parity(word(66 + 4 * run));
                codes.scales = for_both_halves(block[69 + 4 * run] >> 4);
            }
            Format::IQ3_S => {
                codes.indices.copy_from_slice(&block[2 + 8 * run..][..8]);
                codes.high_bits = block[66 + run];
                codes.signs = word(74 + 4 * run);
                codes.scales = for_both_halves(block[106 + run / 2] >> (run % 2 * 4));
            }
            Format::IQ1_S => {
                let rest = half_word(34 + 2 * run);
                for entry in 0..4 {
                    codes.indices[2 * entry] = block[2 + 4 * run + entry];
                    codes.indices[2 * entry + 1] = (rest >> (3 * entry) & 7 | rest >> 15 << 3) as u8;
                }
                codes.scales = for_both_halves((rest >> 12 & 7) as u8);
            }
            _ => {
                for entry in 0..4 {
                    codes.indices[2 * entry] = block[4 * run + entry];
                    codes.indices[2 * entry + 1] = block[32 + 2 * run + entry / 2] >> (entry % 2 * 4) & 15;
                }
                let scales = (half_word(48 + run / 2 * 2) >> (run % 2 * 6)) as u8;
                codes.scales = scales & 7 | (scales >> 3 & 7) << 4;
            }
        }
        codes
    }
}

/// A file may keep seven signs of each eight, since the number of negative weights among them is even.
fn with_even_parity(sevens: u32) -> u32 {
    u32::from_le_bytes(std::array::from_fn(|entry| {
        let seven = (sevens >> (7 * entry) & 0x7f) as u8;
        seven | (seven.count_ones() as u8 & 1) << 7
    }))
}
