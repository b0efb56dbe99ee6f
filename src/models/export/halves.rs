//! One tensor of a model that a GGUF file has as two, each with some of its rows.

use crate::io::{Config, GgufTensor};
use crate::models::expert_files::{GATE_AND_UP, GATE_AND_UP_PARTS, half_of};
use crate::models::families::gguf::GgufFamily;
use crate::{Format, Result};

pub struct Halves {
    pub names: [String; 2],
    shape: Vec<usize>,
    /// The axis of those rows.
    axis: usize,
    /// The half that each goes to.
    of_rows: Vec<usize>,
}

impl Halves {
    pub fn of(name: &str, shape: &[usize], family: &GgufFamily, config: &Config) -> Result<Option<Self>> {
        let (whole, parts, axis, of_rows) = match family.split {
            Some(split) if name.contains(split.whole) => {
                let first_rows = (split.first_rows)(config)?;
                (split.whole, split.parts, 0, (0..shape[0]).map(|row| usize::from(row >= first_rows)).collect())
            }
            // Every version of llama.cpp takes these apart.
            _ if name.contains(GATE_AND_UP) => {
                let of_rows = (0..shape[1]).map(|row| half_of(row, shape[1], family.gate_and_up));
                (GATE_AND_UP, GATE_AND_UP_PARTS, 1, of_rows.collect())
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { names: parts.map(|part| name.replace(whole, part)), shape: shape.to_vec(), axis, of_rows }))
    }

    /// The rows of one half.
    pub fn rows(&self, half: usize) -> Vec<usize> {
        (0..self.of_rows.len()).filter(|&row| self.of_rows[row] == half).collect()
    }

    /// One half, given the `pieces` of the whole.
    pub fn tensor<'a>(
        &self,
        half: usize,
        format: Format,
        pieces: impl Iterator<Item = Result<Vec<u8>>> + 'a,
    ) -> GgufTensor<'a, Vec<u8>> {
        let row_bytes = format.bytes(self.shape[self.axis + 1..].iter().product());
        let mut of_rows = self.of_rows.clone().into_iter().cycle();
        let mut own_rows = move |bytes: Vec<u8>| {
            Vec::from_iter(bytes.chunks(row_bytes).filter(|_| of_rows.next() == Some(half))).concat()
        };
        let mut shape = self.shape.clone();
        shape[self.axis] = self.rows(half).len();
        let pieces = Box::new(pieces.map(move |piece| piece.map(&mut own_rows)));
        GgufTensor { name: self.names[half].clone(), shape, format, pieces }
    }
}
