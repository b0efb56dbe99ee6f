//! Stochastic rounding onto the levels of blocks that exist.
//!
//! Fine-tuning moves a quantised weight by a small part of the step between levels, so rounding to nearest puts it back.
//! Rounding up with a probability of that part keeps the change, on average.

use std::f32::consts::TAU;

use half::f16;

use super::{Coarse, Format, Level, Plane};
use crate::Result;

/// How much a block's scale grows at a time, to reach weights that have left its range.
const STRETCH: f32 = 1.05;
/// The most that a change is enlarged by.
const MAX_GAIN: f64 = 2.0;

/// What a weight can be: its value at its block's first level, and at the last.
#[derive(Clone, Copy)]
struct Span {
    first: f32,
    last: f32,
}

/// The levels that are written.
struct Levels {
    first: u8,
    /// Where each lies in a [`Span`], from 0 to 1.
    places: Vec<f32>,
    are_even: bool,
}

impl Format {
    /// Whether its levels are ordered and each weight has its own, as a codebook's are not.
    pub fn has_scalar_levels(self) -> bool {
        use Format::*;
        matches!(self, Q8_0 | Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | IQ4_NL | IQ4_XS)
    }

    /// Gives `blocks` the levels of `weights`, and keeps their scales unless the weights have outgrown them. `uniform`
    /// draws from 0 to 1. The format must have scalar levels.
    pub(crate) fn round_stochastically(
        self,
        blocks: &mut [u8],
        weights: &[f32],
        mut uniform: impl FnMut() -> f32,
    ) -> Result<()> {
        let levels = Levels::of(self);
        let spans = self.spans(blocks, &levels)?;
        let by_block = weights.chunks(self.block_len()).zip(spans.chunks(self.block_len()));
        for (block, (weights, spans)) in blocks.chunks_mut(self.spec().bytes).zip(by_block) {
            if Errors::of(weights, spans, 1.0, &levels).allow_these_scales() {
                self.set_levels(block, |at| levels.round(spans[at].place_of(weights[at]), uniform()));
            } else if self.can_encode() {
                // So large a change survives rounding to nearest.
                block.copy_from_slice(&self.encode(weights)?);
            } else {
                self.scale_by(block, best_stretch(weights, spans, &levels));
                let spans = self.spans(block, &levels)?;
                self.set_levels(block, |at| levels.round(spans[at].place_of(weights[at]), 0.5));
            }
        }
        Ok(())
    }

    /// `weights`, with their change from `blocks` enlarged by the share of it that the outermost levels cut off. That is a
    /// quarter with two bits. The loss follows the change along its own direction, which is then whole.
    pub(crate) fn with_clipping_made_up(self, blocks: &[u8], weights: &[f32]) -> Result<Vec<f32>> {
        let levels = Levels::of(self);
        let spans = self.spans(blocks, &levels)?;
        let mut result = self.decode(blocks)?;
        let ranges = (0..weights.len()).step_by(self.block_len()).map(|start| start..start + self.block_len());
        let (kept, outgrown): (Vec<_>, Vec<_>) = ranges.partition(|range| {
            Errors::of(&weights[range.clone()], &spans[range.clone()], 1.0, &levels).allow_these_scales()
        });
        let mut whole = 0.0;
        let mut within = 0.0;
        for at in kept.iter().cloned().flatten() {
            let change = f64::from(weights[at] - result[at]);
            whole += change * change;
            within += change * f64::from(spans[at].clamp(weights[at]) - result[at]);
        }
        let gain = if within > 0.0 { (whole / within).min(MAX_GAIN) as f32 } else { 1.0 };
        for at in kept.into_iter().flatten() {
            result[at] = spans[at].clamp(result[at] + gain * (weights[at] - result[at]));
        }
        for range in outgrown {
            result[range.clone()].copy_from_slice(&weights[range]);
        }
        Ok(result)
    }

    /// How closely `weights` gather at the levels of their `blocks`: 1 if they lie on them, and 0 if they lie anywhere.
    pub(crate) fn alignment(self, blocks: &[u8], weights: &[f32]) -> Result<f32> {
        let levels = Levels::of(self);
        let mut sum = 0.0;
        let mut count = 0_usize;
        for (span, &weight) in self.spans(blocks, &levels)?.iter().zip(weights) {
            if span.first != span.last {
                sum += libm::cosf(TAU * span.place_of(weight) * levels.steps());
                count += 1;
            }
        }
        Ok(sum / count.max(1) as f32)
    }

    fn spans(self, blocks: &[u8], levels: &Levels) -> Result<Vec<Span>> {
        let all_at = |level: u8| {
            let mut blocks = blocks.to_vec();
            for block in blocks.chunks_mut(self.spec().bytes) {
                self.set_levels(block, |_| level);
            }
            self.decode(&blocks)
        };
        let firsts = all_at(levels.first)?;
        let lasts = all_at(levels.first + levels.steps() as u8)?;
        Ok(firsts.into_iter().zip(lasts).map(|(first, last)| Span { first, last }).collect())
    }

    fn set_levels(self, block: &mut [u8], mut level_of: impl FnMut(usize) -> u8) {
        with_constant!(spec of self => for at in 0..spec.len {
            // Q8_0 alone is signed.
            let level = if spec.format == Format::Q8_0 { level_of(at) ^ 0x80 } else { level_of(at) };
            spec.low.write(block, at, level);
            if spec.high.bits > 0 {
                spec.high.write(block, at, level >> (spec.low.bits % 8));
            }
        });
    }

    /// Multiplies every value that a block can hold.
    fn scale_by(self, block: &mut [u8], factor: f32) {
        let spec = self.spec();
        let count = if spec.coarse == Coarse::ScaleAndOffset { 2 } else { 1 };
        for bytes in &mut block[spec.coarse_at..].as_chunks_mut().0[..count] {
            let scaled = f16::from_le_bytes(*bytes).to_f32() * factor;
            *bytes = f16::from_f32(scaled).clamp(f16::MIN, f16::MAX).to_le_bytes();
        }
    }
}

impl Plane {
    /// Puts the lowest bits of `level` in the place of a block's weight `at`.
    #[inline(always)]
    fn write(self, block: &mut [u8], at: usize, level: u8) {
        let bits = self.bits.clamp(1, 8);
        let sharing = 8 / bits;
        let shift = at / self.span % sharing * bits;
        let mask = u8::MAX >> (8 - bits) << shift;
        let byte = &mut block[self.at + at / (self.span * sharing) * self.span + at % self.span];
        *byte = *byte & !mask | level << shift & mask;
    }
}

impl Span {
    fn clamp(self, weight: f32) -> f32 {
        weight.max(self.first.min(self.last)).min(self.first.max(self.last))
    }

    fn place_of(self, weight: f32) -> f32 {
        if self.first == self.last { 0.5 } else { (weight - self.first) / (self.last - self.first) }
    }
}

impl Levels {
    fn of(format: Format) -> Self {
        let spec = format.spec();
        if let Level::Table(table) = spec.level {
            let span = Span { first: table[0], last: table[15] };
            return Self { first: 0, places: table.map(|value| span.place_of(value)).into(), are_even: false };
        }
        // llama.cpp never writes -128.
        let first = u8::from(format == Format::Q8_0);
        let steps = (1_u16 << (spec.low.bits + spec.high.bits)) - 1 - u16::from(first);
        Self { first, places: (0..=steps).map(|step| f32::from(step) / f32::from(steps)).collect(), are_even: true }
    }

    fn steps(&self) -> f32 {
        (self.places.len() - 1) as f32
    }

    /// The level above `place` if that is further than `threshold` along the step to it, and else the level below.
    fn round(&self, place: f32, threshold: f32) -> u8 {
        let below = if self.are_even {
            (place * self.steps()) as usize
        } else {
            self.places.partition_point(|&other| other <= place).saturating_sub(1)
        };
        let below = below.min(self.places.len() - 2);
        let along = (place - self.places[below]) / (self.places[below + 1] - self.places[below]);
        self.first + below as u8 + u8::from(along > threshold)
    }
}

/// A block's squared errors.
struct Errors {
    /// Of the weights outside their spans.
    clipping: f32,
    /// What rounding to nearest would add, on average.
    rounding: f32,
}

impl Errors {
    fn of(weights: &[f32], spans: &[Span], stretch: f32, levels: &Levels) -> Self {
        let mut errors = Self { clipping: 0.0, rounding: 0.0 };
        for (&weight, span) in weights.iter().zip(spans) {
            let span = Span { first: stretch * span.first, last: stretch * span.last };
            errors.clipping += (weight - span.clamp(weight)).powi(2);
            errors.rounding += (span.last - span.first).powi(2);
        }
        errors.rounding /= 12.0 * levels.steps().powi(2);
        errors
    }

    /// Whether new scales would cost more than they save.
    fn allow_these_scales(&self) -> bool {
        self.clipping <= self.rounding
    }
}

fn best_stretch(weights: &[f32], spans: &[Span], levels: &Levels) -> f32 {
    let error = |stretch| {
        let Errors { clipping, rounding } = Errors::of(weights, spans, stretch, levels);
        clipping + rounding
    };
    let mut stretch = 1.0;
    while error(stretch * STRETCH) < error(stretch) {
        stretch *= STRETCH;
    }
    stretch
}
