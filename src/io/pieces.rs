//! Reading weights a piece at a time, so that the host never holds a whole tensor.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::f16;
use half::slice::HalfFloatSliceExt;
use safetensors::SafeTensorError;
use safetensors::tensor::Metadata;

use super::array::{Array, Number};
use super::interleave::{Interleaved, mxfp4_blocks};
use super::safetensors::{explain, number_of};
use crate::backend::Upload;
use crate::tensor::offloaded::Offloaded;
use crate::tensor::packed::{Packed, encode, pieces};
use crate::{DType, Device, Error, Format, Result, Tensor};

/// How many elements are read at once.
const PIECE_LEN: usize = 1 << 19;
/// The limit that safetensors sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: usize = size_of::<u64>();

/// Where a tensor is in a file, and how to convert it to what the model wants.
#[derive(Clone, Debug)]
pub struct Stored {
    /// The shape that the model expects.
    pub shape: Vec<usize>,
    pub(super) name: String,
    pub(super) encoding: Encoding,
    pub(super) path: PathBuf,
    pub(super) offset: u64,
    /// For each of the model's rows, its index in the file.
    pub row_order: Option<Vec<usize>>,
    /// For each of the model's columns, its index in the file.
    pub column_order: Option<Vec<usize>>,
    /// A function applied to each element as it is read.
    pub transform: Option<fn(f32) -> f32>,
    /// Whether the file has the last two axes swapped.
    pub is_transposed: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Encoding {
    Numbers(Number),
    Blocks(Format),
    /// NF4 codes alone, whose scales are in other tensors.
    Nf4Codes(Format, Box<Scales>),
    /// MXFP4's codes alone, with the tensor of their scales.
    Mxfp4Codes(Box<Stored>),
    Joined(Box<Interleaved<Stored>>),
}

/// The scales of an NF4 tensor, one for each `block_size` weights.
#[derive(Clone, Debug)]
pub(super) struct Scales {
    pub values: Stored,
    pub block_size: usize,
    pub nested: Option<Nested>,
}

/// Double quantisation: each scale is a byte that stands for `table[byte] · scale + offset`.
#[derive(Clone, Debug)]
pub(super) struct Nested {
    pub table: Vec<f32>,
    pub scales: Stored,
    pub block_size: usize,
    pub offset: f32,
}

impl Scales {
    /// Interleaves `codes`, which start at weight `first`, with their scales into blocks of [`Format::NF4`].
    fn blocks(&self, first: usize, codes: &[u8]) -> Result<Vec<u8>> {
        let block = Format::NF4.block_len();
        let own = first / self.block_size..(first + 2 * codes.len()).div_ceil(self.block_size);
        let scales = match &self.nested {
            None => self.values.floats(own.clone())?,
            Some(Nested { table, scales, block_size, offset }) => {
                let outer = scales.floats(own.start / block_size..own.end.div_ceil(*block_size))?;
                let scale = |(at, byte): (usize, u8)| {
                    table[usize::from(byte)] * outer[at / block_size - own.start / block_size] + offset
                };
                own.clone().zip(self.values.bytes(own.clone())?).map(scale).collect()
            }
        };
        let mut blocks = Vec::new();
        for (at, codes) in (first..).step_by(block).zip(codes.chunks(block / 2)) {
            blocks.extend(scales[at / self.block_size - own.start].to_le_bytes().iter().chain(codes));
        }
        Ok(blocks)
    }
}

/// The header of a safetensors file, and where its data starts.
fn header(path: &Path) -> Result<(Metadata, u64)> {
    let unreadable = |error| Error::file(path, error);
    let mut file = File::open(path).map_err(unreadable)?;
    let mut start = Vec::new();
    let size = file.metadata().map_err(unreadable)?.len();
    (&mut file).take(32).read_to_end(&mut start).map_err(unreadable)?;
    let damaged = |error| Error::file(path, explain(&error, &start, size));
    let claimed = start.first_chunk().map(|&bytes| u64::from_le_bytes(bytes));
    let header_len = claimed.filter(|&len| len <= MAX_HEADER_BYTES.min(size.saturating_sub(LENGTH_BYTES as u64)));
    let header_len = header_len.ok_or_else(|| damaged(SafeTensorError::InvalidHeaderLength))?;
    let header = read_at(path, LENGTH_BYTES as u64, header_len as usize)?;
    let header: Metadata = serde_json::from_slice(&header)
        .map_err(|error| damaged(SafeTensorError::InvalidHeaderDeserialization(error)))?;
    let data_start = LENGTH_BYTES as u64 + header_len;
    if header.data_len() as u64 != size - data_start {
        return Err(damaged(SafeTensorError::MetadataIncompleteBuffer));
    }
    Ok((header, data_start))
}

/// One of the strings in a safetensors file's header.
pub fn metadata(path: &Path, key: &str) -> Result<Option<String>> {
    let (header, _) = header(path)?;
    Ok(header.metadata().as_ref().and_then(|strings| strings.get(key).cloned()))
}

/// The tensors of a safetensors file, from its header alone.
pub fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
    let (header, data_start) = header(path)?;
    let stored = |(name, info): (String, &safetensors::tensor::TensorInfo)| {
        let number = number_of(&name, info.dtype).map_err(|cause| Error::file(path, cause))?;
        let offset = data_start + info.data_offsets.0 as u64;
        Ok((name.clone(), Stored::new(name, &info.shape, Encoding::Numbers(number), path, offset)))
    };
    header.tensors().into_iter().map(stored).collect()
}

fn read_at(path: &Path, offset: u64, len: usize) -> Result<Vec<u8>> {
    crate::Interrupt::check()?;
    let read = || {
        let mut file = File::open(path)?;
        let mut bytes = vec![0; len];
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut bytes).map(|()| bytes)
    };
    read().map_err(|error| Error::file(path, error))
}

impl Stored {
    pub(super) fn new(name: String, shape: &[usize], encoding: Encoding, path: &Path, offset: u64) -> Self {
        Self {
            shape: shape.to_vec(),
            name,
            encoding,
            path: path.to_owned(),
            offset,
            row_order: None,
            column_order: None,
            transform: None,
            is_transposed: false,
        }
    }

    /// A tensor that is in no file, for a dry run.
    pub fn assumed(name: &str, shape: &[usize], format: Format) -> Self {
        Self::new(name.to_owned(), shape, Encoding::Blocks(format), "weights that were assumed".as_ref(), 0)
    }

    pub fn format(&self) -> Option<Format> {
        match self.encoding {
            Encoding::Blocks(format) | Encoding::Nf4Codes(format, _) => Some(format),
            Encoding::Mxfp4Codes(_) => Some(Format::MXFP4),
            Encoding::Joined(ref joined) => Some(joined.format),
            Encoding::Numbers(Number::F32) => Some(Format::F32),
            Encoding::Numbers(Number::F16) => Some(Format::F16),
            Encoding::Numbers(Number::BF16) => Some(Format::BF16),
            Encoding::Numbers(_) => None,
        }
    }

    /// Some rows of a GGUF file's tensor, as a tensor of their own.
    pub(super) fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let row: usize = self.shape.iter().skip(1).product();
        match (&self.encoding, self.shape.first()) {
            (Encoding::Blocks(format), Some(&all)) if rows.end <= all && row.is_multiple_of(format.block_len()) => {
                let shape = [&[rows.len()], &self.shape[1..]].concat();
                Ok(Self { shape, offset: self.offset + format.bytes(rows.start * row) as u64, ..self.clone() })
            }
            _ => Err(self.blame(format!("rows {rows:?} cannot be taken from its shape, {:?}", self.shape))),
        }
    }

    /// The shape that the file has.
    pub fn file_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        if self.is_transposed {
            shape[self.shape.len() - 2..].reverse();
        }
        shape
    }

    /// The tensor as `dtype`. A float that would overflow it is an error.
    pub fn load(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        if device.is_dry_run() {
            device.backend().check_fits(self.len(), dtype)?;
            return Offloaded::new(&self.shape, dtype, device, || Ok(Vec::new()))?.fetch(Upload::Usual);
        }
        let mut whole = Tensor::constant(0.0, dtype, &[self.len()], device);
        for piece in self.pieces() {
            // In place, since nothing else holds it.
            whole = whole.slice_update(0, piece.start, &self.upload(piece, dtype, device)?)?;
            whole.eval()?;
            // Otherwise uploads pile up in the driver.
            device.synchronize()?;
        }
        let whole = whole.reshape(&self.file_shape()[..])?;
        let whole = match &self.column_order {
            Some(order) => whole.take(1, &Tensor::new(order, device)?)?,
            None if self.is_transposed => whole.transpose(-1, -2)?.copy()?,
            None => whole,
        };
        whole.eval().map(|()| whole)
    }

    /// The matrix in `format`, whose blocks must suit its rows in the file.
    pub fn pack(&self, format: Format, device: &Device, on_host: bool) -> Result<Packed> {
        let shape = self.file_shape();
        let read = |rows: Range<usize>| {
            let columns = shape[shape.len() - 1];
            let elements = rows.start * columns..rows.end * columns;
            match self.format() == Some(format) && self.transform.is_none() {
                true => self.bytes(elements),
                false => encode(format, &self.floats(elements)?).map_err(|error| self.blame(error.to_string())),
            }
        };
        let packed = Packed::new(format, &shape, device, on_host, read)?;
        let packed = match &self.column_order {
            Some(order) => packed.with_columns(order)?,
            None => packed,
        };
        Ok(if self.is_transposed { packed.transposed() } else { packed })
    }

    /// The matrix, with none of it read yet.
    pub fn left_in_file(&self, device: &Device) -> Result<Packed> {
        let is_plain = !self.is_transposed && self.column_order.is_none();
        let (&[rows, columns], Some(format), true) = (&self.shape[..], self.format(), is_plain) else {
            return Err(self.blame("it is not a table of floats that can be read by row".into()));
        };
        let stored = self.clone();
        let read = move |rows: Range<usize>| stored.floats(rows.start * columns..rows.end * columns);
        Ok(Packed::in_file(format, [rows, columns], device, Box::new(read)))
    }

    /// Whether two tensors of one shape have the same values.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        for piece in self.pieces() {
            let ours = self.floats(piece.clone())?;
            let theirs = other.floats(piece)?;
            if !ours.into_iter().zip(theirs).all(|(a, b)| a == b || (a.is_nan() && b.is_nan())) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Adds its bytes to a checksum.
    pub fn add_to(&self, checksum: &mut flate2::Crc) -> Result<()> {
        for piece in self.pieces() {
            checksum.update(&self.bytes(piece)?);
        }
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The ranges of elements to read at once. Each is whole blocks, and whole rows if the rows are reordered.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        let unit = self.row_order.as_ref().map_or(1, |order| self.len() / order.len());
        pieces(0..self.len(), (PIECE_LEN / unit).max(1) * unit)
    }

    /// A range of elements, still in the file's format, but in the model's row order.
    pub fn bytes(&self, elements: Range<usize>) -> Result<Vec<u8>> {
        let Some(order) = &self.row_order else { return self.bytes_in_the_file(elements) };
        let row = self.len() / order.len();
        let rows = &order[elements.start / row..elements.end / row];
        let (first, last) = rows.iter().fold((usize::MAX, 0), |(low, high), &at| (low.min(at), high.max(at)));
        let all = self.bytes_in_the_file(first * row..(last + 1) * row)?;
        let size = all.len() / (last + 1 - first);
        Ok(rows.iter().map(|at| &all[(at - first) * size..][..size]).collect::<Vec<_>>().concat())
    }

    fn bytes_in_the_file(&self, Range { start, end }: Range<usize>) -> Result<Vec<u8>> {
        let read = |[from, to]: [usize; 2]| read_at(&self.path, self.offset + from as u64, to - from);
        match &self.encoding {
            Encoding::Numbers(number) => read([start, end].map(|at| at * number.size())),
            Encoding::Blocks(format) => read([start, end].map(|at| format.bytes(at))),
            Encoding::Nf4Codes(_, scales) => scales.blocks(start, &read([start / 2, end / 2])?),
            Encoding::Mxfp4Codes(scales) => {
                let block = Format::MXFP4.block_len();
                Ok(mxfp4_blocks(&read([start / 2, end / 2])?, &scales.bytes(start / block..end / block)?))
            }
            Encoding::Joined(joined) => joined.bytes(start..end, |part, elements| {
                if part.format() == Some(joined.format) {
                    part.bytes(elements)
                } else {
                    joined.format.encode(&part.floats(elements)?)
                }
            }),
        }
    }

    fn array(&self, number: Number, piece: Range<usize>, device: &Device) -> Result<Tensor> {
        let array = Array::new(number, vec![piece.len()], self.bytes(piece)?).map_err(|cause| self.blame(cause))?;
        array.to_tensor(device, |cause| self.blame(cause))
    }

    pub(super) fn floats(&self, piece: Range<usize>) -> Result<Vec<f32>> {
        let mut values = match (self.format(), &self.encoding) {
            (None, &Encoding::Numbers(number)) => self.array(number, piece, &Device::cpu())?.to_vec()?,
            (format, _) => format.unwrap_or(Format::F32).decode(&self.bytes(piece)?)?,
        };
        if let Some(transform) = self.transform {
            values.iter_mut().for_each(|value| *value = transform(*value));
        }
        Ok(values)
    }

    fn upload(&self, piece: Range<usize>, dtype: DType, device: &Device) -> Result<Tensor> {
        if let (Encoding::Numbers(number), false) = (&self.encoding, dtype.is_float()) {
            return self.array(*number, piece, device)?.cast(dtype);
        }
        let start = piece.start;
        let values = self.floats(piece)?;
        if dtype != DType::F16 {
            return Tensor::from_slice(&values, [values.len()], device)?.cast(dtype);
        }
        let mut halves = vec![f16::ZERO; values.len()];
        halves.convert_from_f32_slice(&values);
        match halves.iter().zip(&values).position(|(half, value)| half.is_infinite() && value.is_finite()) {
            Some(at) => Err(self.blame(format!("element {} is {}, past f16's range; use f32", start + at, values[at]))),
            None => Tensor::from_slice(&halves, [halves.len()], device),
        }
    }

    pub(super) fn blame(&self, cause: String) -> Error {
        Error::file(&self.path, format_args!("{}: {cause}", self.name))
    }
}
