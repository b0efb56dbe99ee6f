//! One tensor that a file keeps as several: the experts of a layer, a gate beside its up projection, or MXFP4's codes and scales.

use std::collections::BTreeMap;

use super::array::Number;
use super::interleave::{Interleaved, MXFP4_CODE_BYTES};
use super::pieces::{Encoding, Stored};
use crate::{Format, Result};

impl Stored {
    /// The tensor of `shape` that takes `run` elements from each of the `parts` in turn. If their formats differ, it gets one that
    /// is wider than theirs.
    pub fn joined(name: &str, parts: Vec<Self>, run: usize, shape: &[usize]) -> Result<Self> {
        let first = parts[0].clone();
        let is_unfit = |part: &&Self| part.format().is_none_or(|format| !run.is_multiple_of(format.block_len()));
        if let Some(part) = parts.iter().find(is_unfit).or((run == 0).then_some(&first)) {
            return Err(part.blame(format!("its type or its shape cannot be a part of {name}")));
        }
        let formats = Vec::from_iter(parts.iter().filter_map(Self::format));
        let format = match formats[0] {
            same if formats.iter().all(|&format| format == same) => same,
            _ if formats.iter().all(|format| format.is_quantized()) => Format::Q8_0,
            _ => Format::F32,
        };
        let encoding = Encoding::Joined(Box::new(Interleaved { parts, run, format }));
        Ok(Self::new(name.to_owned(), shape, encoding, &first.path, 0))
    }
}

/// Replaces each `NAME_blocks` and `NAME_scales` of gpt-oss with one tensor. Its blocks lie along the middle axis.
pub fn join_mxfp4(tensors: &mut BTreeMap<String, Stored>) -> Result<()> {
    let names = tensors.keys().filter_map(|name| name.strip_suffix("_blocks"));
    for name in Vec::from_iter(names.filter(|name| tensors.contains_key(&format!("{name}_scales"))).map(str::to_owned))
    {
        let [Some(codes), Some(scales)] = ["blocks", "scales"].map(|part| tensors.remove(&format!("{name}_{part}")))
        else {
            continue;
        };
        let are_bytes = [&codes, &scales].iter().all(|x| matches!(x.encoding, Encoding::Numbers(Number::U8)));
        let shape = match scales.shape[..] {
            [experts, rows, blocks] if are_bytes && codes.shape == [experts, rows, blocks, MXFP4_CODE_BYTES] => {
                [experts, blocks * Format::MXFP4.block_len(), rows]
            }
            _ => return Err(codes.blame("these are not the blocks and the scales of MXFP4".into())),
        };
        let joined =
            Stored::new(name.clone(), &shape, Encoding::Mxfp4Codes(Box::new(scales)), &codes.path, codes.offset);
        tensors.insert(name, Stored { is_transposed: true, ..joined });
    }
    Ok(())
}
