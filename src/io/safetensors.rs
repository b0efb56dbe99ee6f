//! The safetensors format: a JSON header, then each tensor's bytes.

use std::cmp::Reverse;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::{Map, json};

use super::array::{Array, Arrays, Number, download, upload};
use super::{Metadata, Parsed, Tensors, file};
use crate::{Device, Error, Result};

const METADATA_KEY: &str = "__metadata__";

const TYPES: [(Dtype, Number); 13] = [
    (Dtype::BOOL, Number::Bool),
    (Dtype::U8, Number::U8),
    (Dtype::I8, Number::I8),
    (Dtype::U16, Number::U16),
    (Dtype::I16, Number::I16),
    (Dtype::U32, Number::U32),
    (Dtype::I32, Number::I32),
    (Dtype::U64, Number::U64),
    (Dtype::I64, Number::I64),
    (Dtype::F16, Number::F16),
    (Dtype::BF16, Number::BF16),
    (Dtype::F32, Number::F32),
    (Dtype::F64, Number::F64),
];

/// The tensors of a safetensors file, by name.
pub fn load_safetensors(path: impl AsRef<Path>, device: &Device) -> Result<Tensors> {
    let (tensors, _) = load_safetensors_with_metadata(path, device)?;
    Ok(tensors)
}

/// The tensors of a safetensors file, and the strings in its header.
pub fn load_safetensors_with_metadata(path: impl AsRef<Path>, device: &Device) -> Result<(Tensors, Metadata)> {
    let bytes = file::read(path.as_ref())?;
    let blame = |cause| Error::file(&path, cause);
    let (arrays, metadata) = parse(&bytes).map_err(blame)?;
    Ok((upload(arrays, device, blame)?, metadata))
}

/// [`load_safetensors`] for a file that is already in memory, as in a browser.
pub fn safetensors_from_bytes(bytes: &[u8], device: &Device) -> Result<Tensors> {
    let blame = |cause| Error::invalid("safetensors_from_bytes", cause);
    let (arrays, _) = parse(bytes).map_err(blame)?;
    upload(arrays, device, blame)
}

/// Writes tensors as a safetensors file.
pub fn save_safetensors(path: impl AsRef<Path>, tensors: &Tensors) -> Result<()> {
    save_safetensors_with_metadata(path, tensors, &Metadata::new())
}

/// [`save_safetensors`], with strings for the header.
pub fn save_safetensors_with_metadata(path: impl AsRef<Path>, tensors: &Tensors, metadata: &Metadata) -> Result<()> {
    write(path.as_ref(), &download(tensors)?, metadata)
}

/// The bytes that [`save_safetensors`] would write, for where there are no files.
pub fn safetensors_to_bytes(tensors: &Tensors) -> Result<Vec<u8>> {
    let arrays = download(tensors)?;
    let (header, data) =
        lay_out(&arrays, &Metadata::new()).map_err(|cause| Error::invalid("safetensors_to_bytes", cause))?;
    let parts = [&[&header[..]], &data[..]].concat();
    Ok(parts.concat())
}

/// The format's name for a type.
pub(crate) fn dtype_of(number: Number) -> Dtype {
    TYPES.iter().find(|(_, other)| *other == number).expect("the table holds every type").0
}

pub(crate) fn number_of(name: &str, dtype: Dtype) -> Parsed<Number> {
    let number = TYPES.iter().find(|(other, _)| *other == dtype).map(|&(_, number)| number);
    number.ok_or_else(|| format!("{name}: the type {dtype} is not supported"))
}

pub(crate) fn parse(bytes: &[u8]) -> Parsed<(Arrays<'_>, Metadata)> {
    let (header_len, header) =
        SafeTensors::read_metadata(bytes).map_err(|error| explain(&error, bytes, bytes.len() as u64))?;
    let data = &bytes[size_of::<u64>() + header_len..];
    let mut arrays = Arrays::new();
    for name in header.offset_keys() {
        let info = header.info(&name).expect("the name is from this header");
        let number = number_of(&name, info.dtype)?;
        let (start, end) = info.data_offsets;
        let bytes = data.get(start..end).unwrap_or_default();
        let array = Array::new(number, info.shape.clone(), bytes).map_err(|cause| format!("{name}: {cause}"))?;
        arrays.insert(name, array);
    }
    Ok((arrays, header.metadata().clone().into_iter().flatten().collect()))
}

/// A message for `error`, given the first `bytes` of a file of `len` bytes.
pub(crate) fn explain(error: &SafeTensorError, bytes: &[u8], len: u64) -> String {
    match error {
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "this is a Git LFS pointer; fetch the file itself with `git lfs pull`".into()
        }
        _ if bytes.starts_with(b"PK\x03\x04") => "not safetensors but a zip archive, such as an .npz or a .pt".into(),
        _ if bytes.get(size_of::<u64>()).is_some_and(|&first| first != b'{') => "not a safetensors file".into(),
        SafeTensorError::HeaderTooSmall | SafeTensorError::HeaderTooLarge | SafeTensorError::InvalidHeaderLength => {
            format!("cut short or damaged: the header claims more than the file's {len} bytes")
        }
        SafeTensorError::MetadataIncompleteBuffer => {
            format!("cut short or damaged: the tensors in the header do not add up to the file's {len} bytes")
        }
        _ => format!("the header is damaged: {error}"),
    }
}

pub(crate) fn write(path: &Path, arrays: &Arrays, metadata: &Metadata) -> Result<()> {
    let (header, data) = lay_out(arrays, metadata).map_err(|cause| Error::file(path, cause))?;
    file::write_atomically(path, |file| {
        file.write_all(&header)?;
        data.iter().try_for_each(|bytes| file.write_all(bytes))
    })
}

/// Writes a model's tensors, whose bytes `write` gives when it is told which of the `entries` is next.
pub(crate) fn save_safetensors_in_pieces(
    path: &Path,
    entries: &[(&str, Number, &[usize])],
    mut write: impl FnMut(usize, &mut BufWriter<File>) -> Result<()>,
) -> Result<()> {
    let entries: Vec<_> = entries.iter().map(|&(name, number, shape)| Entry { name, number, shape }).collect();
    let metadata = Metadata::from([("format".into(), "pt".into())]);
    let (header, order) = header_of(&entries, &metadata).map_err(|cause| Error::file(path, cause))?;
    file::write_in_pieces(path, |file| {
        file.write_all(&header)?;
        order.into_iter().try_for_each(|index| write(index, file))
    })
}

/// What the header says of one tensor.
#[derive(Clone, Copy)]
struct Entry<'a> {
    name: &'a str,
    number: Number,
    shape: &'a [usize],
}

/// The header, and each tensor's bytes in order.
fn lay_out<'a>(arrays: &'a Arrays, metadata: &Metadata) -> Parsed<(Vec<u8>, Vec<&'a [u8]>)> {
    let entries: Vec<_> =
        arrays.iter().map(|(name, array)| Entry { name, number: array.number, shape: &array.shape }).collect();
    let (header, order) = header_of(&entries, metadata)?;
    Ok((header, order.into_iter().map(|index| &*arrays[entries[index].name].bytes).collect()))
}

/// The header, and the order of the entries' bytes. The `safetensors` crate's writer orders metadata by a random hash,
/// and so cannot give the same bytes twice.
fn header_of(entries: &[Entry], metadata: &Metadata) -> Parsed<(Vec<u8>, Vec<usize>)> {
    if entries.iter().any(|entry| entry.name == METADATA_KEY) {
        return Err(format!("a tensor cannot be named {METADATA_KEY}"));
    }
    // Wide elements first, so that every tensor is aligned.
    let mut order: Vec<usize> = (0..entries.len()).collect();
    order.sort_by_key(|&index| Reverse(entries[index].number.size()));
    let mut header = Map::new();
    let mut start = 0;
    if !metadata.is_empty() {
        header.insert(METADATA_KEY.to_owned(), json!(metadata));
    }
    for Entry { name, number, shape } in order.iter().map(|&index| entries[index]) {
        let end = start + number.size_of(shape)?;
        let offsets = [start, end];
        header.insert(name.to_owned(), json!({ "data_offsets": offsets, "dtype": dtype_of(number), "shape": shape }));
        start = end;
    }
    let mut header = json!(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(size_of::<u64>()), b' ');
    let header = [&(header.len() as u64).to_le_bytes(), &header[..]].concat();
    Ok((header, order))
}
