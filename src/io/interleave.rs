//! Putting the bytes of a tensor's parts in order.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use crate::{Format, Result};

/// Its elements are `run` from each of the parts in turn, round after round.
#[derive(Clone, Debug)]
pub(super) struct Interleaved<Part> {
    pub parts: Vec<Part>,
    pub run: usize,
    pub format: Format,
}

impl<Part> Interleaved<Part> {
    /// `bytes_of` reads some of a part's elements, in the whole's format.
    pub fn bytes(
        &self,
        elements: Range<usize>,
        bytes_of: impl Fn(&Part, Range<usize>) -> Result<Vec<u8>>,
    ) -> Result<Vec<u8>> {
        let Self { parts, run, format } = self;
        let round = run * parts.len();
        // How many of a part's elements come before the one at `place`.
        let before =
            |part: usize, place: usize| place / round * run + (place % round).saturating_sub(part * run).min(*run);
        let mut read = BTreeMap::new();
        let mut bytes = Vec::with_capacity(format.bytes(elements.len()));
        let mut place = elements.start;
        while place < elements.end {
            let part = place % round / run;
            let own = before(part, elements.start)..before(part, elements.end);
            if let Entry::Vacant(entry) = read.entry(part) {
                entry.insert(bytes_of(&parts[part], own.clone())?);
            }
            let len = (run - place % run).min(elements.end - place);
            bytes.extend_from_slice(&read[&part][format.bytes(before(part, place) - own.start)..][..format.bytes(len)]);
            place += len;
        }
        Ok(bytes)
    }
}

pub(super) const MXFP4_CODE_BYTES: usize = 16;

/// Blocks as GGUF has them. Here a byte holds two neighbours, and there two weights that are half a block apart.
pub(super) fn mxfp4_blocks(codes: &[u8], scales: &[u8]) -> Vec<u8> {
    let mut blocks = Vec::with_capacity(codes.len() + scales.len());
    for (codes, &scale) in codes.chunks(MXFP4_CODE_BYTES).zip(scales) {
        let code = |weight: usize| codes[weight / 2] >> (weight % 2 * 4) & 15;
        blocks.push(scale);
        blocks.extend((0..MXFP4_CODE_BYTES).map(|low| code(low) | code(low + MXFP4_CODE_BYTES) << 4));
    }
    blocks
}
