//! The 4-bit NF4 weights that `bitsandbytes` saves for QLoRA. Each is several tensors of a safetensors file.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::array::Number;
use super::pieces::{Encoding, Nested, Scales, Stored};
use crate::format::NF4;
use crate::{Format, Result};

const STATE: &str = ".quant_state.bitsandbytes__";

#[derive(Deserialize)]
struct State {
    blocksize: usize,
    dtype: String,
    shape: [u32; 2],
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

/// Replaces the parts of each such weight with one tensor.
pub fn join(tensors: &mut BTreeMap<String, Stored>) -> Result<()> {
    for key in Vec::from_iter(tensors.keys().filter(|name| name.contains(STATE)).cloned()) {
        let Some(((name, kind), text)) = key.split_once(STATE).zip(tensors.remove(&key)) else { continue };
        if kind != "nf4" {
            return Err(text.blame(format!("the format {kind} is not supported; of bitsandbytes' formats, nf4 is")));
        }
        let state: State = serde_json::from_slice(&text.bytes(0..text.len().min(1 << 12))?)
            .map_err(|error| text.blame(format!("this is damaged: {error}")))?;
        let shape = state.shape.map(|size| size as usize);
        let block_size = state.blocksize;
        let len = shape[0].saturating_mul(shape[1]);
        let block = Format::NF4.block_len();
        if block_size == 0
            || !block_size.is_multiple_of(block)
            || !len.is_multiple_of(block)
            || state.nested_blocksize == Some(0)
        {
            return Err(text.blame(format!("blocks of {block_size} in a matrix of {shape:?} are not supported")));
        }
        let mut part = |ending: &str, bytes: usize, wanted: Option<Number>| {
            let fits = |part: &Stored| match part.encoding {
                Encoding::Numbers(number) => part.len() * number.size() == bytes && wanted.is_none_or(|x| x == number),
                _ => false,
            };
            let found = tensors.remove(&format!("{name}{ending}")).filter(fits);
            found.ok_or_else(|| text.blame(format!("{name}{ending} is missing, or has another size or type")))
        };
        if part(".quant_map", 4 * NF4.len(), Some(Number::F32))?.floats(0..NF4.len())? != NF4 {
            return Err(text.blame("its table of levels is not that of nf4".into()));
        }
        let codes = part("", len / 2, None)?;
        let count = len.div_ceil(block_size);
        let scales = match state.nested_blocksize.zip(state.nested_offset) {
            None => Scales { values: part(".absmax", 4 * count, Some(Number::F32))?, block_size, nested: None },
            Some((outer, offset)) => {
                let table = part(".nested_quant_map", 4 * 256, Some(Number::F32))?.floats(0..256)?;
                let scales = part(".nested_absmax", 4 * count.div_ceil(outer), Some(Number::F32))?;
                let nested = Some(Nested { table, scales, block_size: outer, offset });
                Scales { values: part(".absmax", count, Some(Number::U8))?, block_size, nested }
            }
        };
        let format = match &*state.dtype {
            "float16" => Format::NF4_F16,
            "bfloat16" => Format::NF4_BF16,
            _ => Format::NF4,
        };
        let encoding = Encoding::Nf4Codes(format, Box::new(scales));
        tensors.insert(name.to_owned(), Stored::new(name.to_owned(), &shape, encoding, &codes.path, codes.offset));
    }
    Ok(())
}
