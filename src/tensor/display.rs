//! Printing: `Debug` gives the type and shape, and `Display` reads the values and lays them out as NumPy does.

use std::fmt;

use super::Tensor;
use crate::{DType, Result};

/// A tensor with more elements than this shows only the edges of each axis.
const MAX_SHOWN: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype(), self.shape())
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("[]");
        }
        let elided: Vec<bool> = self.shape().iter().map(|&size| self.len() > MAX_SHOWN && size > 2 * EDGE).collect();
        match self.edges(&elided) {
            Ok((shape, values)) => write_nested(f, &cells(&values, self.dtype(), f.precision()), &shape, &elided, 1),
            // A formatting error would make `to_string` panic.
            Err(error) => write!(f, "<{self:?}: {error}>"),
        }
    }
}

impl Tensor {
    /// The shape and the values that are left once the middle of each `elided` axis is dropped.
    fn edges(&self, elided: &[bool]) -> Result<(Vec<usize>, Vec<f64>)> {
        let mut shown = self.detach();
        for axis in (0..self.rank()).filter(|&axis| elided[axis]) {
            let ends = [0, self.shape()[axis] - EDGE].map(|start| shown.narrow(axis, start, EDGE));
            shown = Self::concat(&ends, axis as isize)?;
        }
        let words = self.device().block_on("Display", shown.words())?;
        Ok((shown.shape().to_vec(), words.into_iter().map(|word| self.dtype().value(word)).collect()))
    }
}

/// The values as strings, padded to one width.
fn cells(values: &[f64], dtype: DType, precision: Option<usize>) -> Vec<String> {
    let sizes = || values.iter().map(|value| value.abs()).filter(|size| size.is_normal());
    let scientific = sizes().any(|size| !(1e-4..1e8).contains(&size));
    let needed = |size: f64| format!("{size:.4}").trim_end_matches('0').rsplit('.').next().map_or(0, str::len);
    let decimals = precision.unwrap_or_else(|| sizes().map(needed).max().unwrap_or(0));
    let text = |&value: &f64| match dtype {
        DType::Bool => (value != 0.0).to_string(),
        DType::I32 => value.to_string(),
        _ if !value.is_finite() => value.to_string().to_lowercase(),
        _ if scientific => format!("{value:.*e}", precision.unwrap_or(4)),
        _ if decimals == 0 => format!("{value:.0}."),
        _ => format!("{value:.decimals$}"),
    };
    let texts: Vec<String> = values.iter().map(text).collect();
    let width = texts.iter().map(String::len).max().unwrap_or(0);
    texts.iter().map(|text| format!("{text:>width$}")).collect()
}

fn write_nested(
    f: &mut fmt::Formatter<'_>,
    cells: &[String],
    shape: &[usize],
    elided: &[bool],
    depth: usize,
) -> fmt::Result {
    let Some((&size, inner)) = shape.split_first() else { return f.write_str(&cells[0]) };
    let new_line = format!("{}{:depth$}", "\n".repeat(inner.len().max(1)), "");
    let per_line = if inner.is_empty() { (LINE_WIDTH / (cells[0].len() + 1)).max(1) } else { 1 };
    f.write_str("[")?;
    for (index, part) in cells.chunks(cells.len() / size).enumerate() {
        let gap = if index % per_line == 0 { &new_line } else { " " };
        if elided[0] && index == EDGE {
            write!(f, "{gap}...")?;
        }
        if index > 0 {
            f.write_str(gap)?;
        }
        write_nested(f, part, inner, &elided[1..], depth + 1)?;
    }
    f.write_str("]")
}
