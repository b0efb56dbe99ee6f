//! Writing a file, a piece of a tensor at a time.

use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value};

use super::{ARRAY, BOOL, DEFAULT_ALIGNMENT, F32, Gguf, I32, MAGIC, STRING, U32, U64};
use crate::error::require;
use crate::io::file::write_in_pieces;
use crate::tensor::packed::encode;
use crate::{Error, Format, Result, Tensor};

const VERSION: u32 = 3;
/// The ends of the keys whose lists llama.cpp reads as u64.
const WIDE_LISTS: [&str; 3] = [".ple.layer_multipliers", ".ple.head_offsets", ".ple.head_vocab_sizes"];

/// A tensor for [`Gguf::write`].
pub struct GgufTensor<'a, Piece = Tensor> {
    /// Its name in the file.
    pub name: String,
    /// Its row-major shape.
    pub shape: Vec<usize>,
    /// Its format in the file.
    pub format: Format,
    /// Its elements in order, some whole rows at a time.
    pub pieces: Box<dyn Iterator<Item = Result<Piece>> + 'a>,
}

/// Some rows of a [`GgufTensor`]: a tensor, if [`Format::encode`] supports the format, or bytes that have it already.
pub trait GgufPiece {
    /// Its bytes in the file.
    fn encoded(self, format: Format) -> Result<Vec<u8>>;
}

impl GgufPiece for Tensor {
    fn encoded(self, format: Format) -> Result<Vec<u8>> {
        encode(format, &self.to_vec()?)
    }
}

impl GgufPiece for Vec<u8> {
    fn encoded(self, _: Format) -> Result<Vec<u8>> {
        Ok(self)
    }
}

impl Gguf {
    /// Writes a file. A whole number in `metadata` is written as u32, or in a list as i32, and any other number as f32.
    pub fn write<Piece: GgufPiece>(
        path: impl AsRef<Path>,
        metadata: &Map<String, Value>,
        tensors: Vec<GgufTensor<Piece>>,
    ) -> Result<()> {
        let path = path.as_ref();
        let alignment = DEFAULT_ALIGNMENT as usize;
        let counts = [tensors.len(), metadata.len()].map(|count| (count as u64).to_le_bytes());
        let mut header = [&MAGIC[..], &VERSION.to_le_bytes(), counts.as_flattened()].concat();
        for (name, value) in metadata {
            put_string(&mut header, name);
            header.extend(kind_of(value, U32).to_le_bytes());
            let integer_kind = if WIDE_LISTS.iter().any(|end| name.ends_with(end)) { U64 } else { I32 };
            put_value(&mut header, value, integer_kind)
                .ok_or_else(|| Error::file(path, format_args!("{name} cannot be {value}")))?;
        }
        let size = |tensor: &GgufTensor<Piece>| tensor.format.bytes(tensor.shape.iter().product());
        let mut offset = 0;
        for tensor @ GgufTensor { name, shape, format, .. } in &tensors {
            let number = format.gguf_type().ok_or_else(|| Error::file(path, format_args!("GGUF has no {format}")))?;
            put_string(&mut header, name);
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
            header.extend(number.to_le_bytes().into_iter().chain((offset as u64).to_le_bytes()));
            offset += size(tensor).next_multiple_of(alignment);
        }
        header.resize(header.len().next_multiple_of(alignment), 0);
        write_in_pieces(path, |file| {
            file.write_all(&header)?;
            for tensor in tensors {
                let wanted = size(&tensor);
                let name = tensor.name;
                let mut written = 0;
                for piece in tensor.pieces {
                    let bytes = piece?.encoded(tensor.format);
                    let bytes = bytes.map_err(|error| Error::file(path, format_args!("{name}: {error}")))?;
                    written += bytes.len();
                    file.write_all(&bytes)?;
                }
                require!(in path, written == wanted, "the pieces of {name} do not add up to its shape");
                file.write_all(&vec![0; written.next_multiple_of(alignment) - written])?;
            }
            Ok(())
        })
    }
}

fn kind_of(value: &Value, integer_kind: u32) -> u32 {
    match value {
        Value::Bool(_) => BOOL,
        Value::String(_) => STRING,
        Value::Array(_) => ARRAY,
        _ if value.is_f64() => F32,
        _ => integer_kind,
    }
}

fn put_string(bytes: &mut Vec<u8>, text: &str) {
    bytes.extend((text.len() as u64).to_le_bytes().iter().chain(text.as_bytes()));
}

fn put_value(bytes: &mut Vec<u8>, value: &Value, integer_kind: u32) -> Option<()> {
    match value {
        Value::Bool(flag) => bytes.push(u8::from(*flag)),
        Value::String(text) => put_string(bytes, text),
        Value::Array(items) => {
            let kind = items.first().map_or(STRING, |first| kind_of(first, integer_kind));
            bytes.extend(kind.to_le_bytes().into_iter().chain((items.len() as u64).to_le_bytes()));
            for item in items {
                if kind_of(item, integer_kind) != kind {
                    return None;
                }
                put_value(bytes, item, integer_kind)?;
            }
        }
        _ if value.is_f64() => bytes.extend((value.as_f64()? as f32).to_le_bytes()),
        _ if integer_kind == U64 => bytes.extend(value.as_u64()?.to_le_bytes()),
        _ => bytes.extend(i32::try_from(value.as_i64()?).ok()?.to_le_bytes()),
    }
    Some(())
}
