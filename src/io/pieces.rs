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
use super::safetensors::{explain, number_of};
use crate::backend::Upload;
use crate::tensor::packed::{Packed, encode, pieces};
use crate::tensor::parked::Parked;
use crate::{DType, Device, Error, Format, Result, Tensor};

/// In elements.
const PIECE: usize = 1 << 19;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: usize = size_of::<u64>();

/// A tensor's place in a file.
#[derive(Clone, Debug)]
pub struct Stored {
    /// As the model has it.
    pub shape: Vec<usize>,
    pub(super) name: String,
    pub(super) encoding: Encoding,
    pub(super) path: PathBuf,
    pub(super) offset: u64,
    /// For each of the model's rows, that of the file.
    pub order: Option<Vec<usize>>,
    /// The same for a matrix's columns.
    pub column_order: Option<Vec<usize>>,
    /// What each of the file's numbers stands for.
    pub meaning: Option<fn(f32) -> f32>,
    /// Whether the file has the transpose.
    pub is_transposed: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Encoding {
    Numbers(Number),
    Blocks(Format),
    /// Levels alone, whose scales are other tensors.
    Levels(Format, Box<Scales>),
}

/// The scales of an NF4 tensor, one for each `span` weights.
#[derive(Clone, Debug)]
pub(super) struct Scales {
    pub values: Stored,
    pub span: usize,
    pub nested: Option<Nested>,
}

/// Scales that are quantised in their turn: each is a byte, for `table[byte] · scale + offset`.
#[derive(Clone, Debug)]
pub(super) struct Nested {
    pub table: Vec<f32>,
    pub scales: Stored,
    pub span: usize,
    pub offset: f32,
}

impl Scales {
    /// The blocks of [`Format::NF4`] whose levels these are, from the weight `first` on.
    fn blocks(&self, first: usize, levels: &[u8]) -> Result<Vec<u8>> {
        let block = Format::NF4.block_len();
        let own = first / self.span..(first + 2 * levels.len()).div_ceil(self.span);
        let scales = match &self.nested {
            None => self.values.floats(own.clone())?,
            Some(Nested { table, scales, span, offset }) => {
                let outer = scales.floats(own.start / span..own.end.div_ceil(*span))?;
                let scale =
                    |(at, byte): (usize, u8)| table[usize::from(byte)] * outer[at / span - own.start / span] + offset;
                own.clone().zip(self.values.bytes(own.clone())?).map(scale).collect()
            }
        };
        let mut blocks = Vec::new();
        for (at, levels) in (first..).step_by(block).zip(levels.chunks(block / 2)) {
            blocks.extend(scales[at / self.span - own.start].to_le_bytes().iter().chain(levels));
        }
        Ok(blocks)
    }
}

/// The tensors of a safetensors file, from its header alone.
pub fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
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
            order: None,
            column_order: None,
            meaning: None,
            is_transposed: false,
        }
    }

    /// One that is in no file, for a dry run.
    pub fn assumed(name: &str, shape: &[usize], format: Format) -> Self {
        Self::new(name.to_owned(), shape, Encoding::Blocks(format), "weights that were assumed".as_ref(), 0)
    }

    pub fn format(&self) -> Option<Format> {
        match self.encoding {
            Encoding::Blocks(format) | Encoding::Levels(format, _) => Some(format),
            Encoding::Numbers(Number::F32) => Some(Format::F32),
            Encoding::Numbers(Number::F16) => Some(Format::F16),
            Encoding::Numbers(Number::BF16) => Some(Format::BF16),
            Encoding::Numbers(_) => None,
        }
    }

    /// The shape that the file has.
    pub fn own_shape(&self) -> Vec<usize> {
        if self.is_transposed { self.shape.iter().rev().copied().collect() } else { self.shape.clone() }
    }

    /// The tensor as `dtype`. A float that would overflow it is an error.
    pub fn load(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        if device.is_dry_run() {
            device.backend().check_fits(self.len(), dtype)?;
            return Parked::new(&self.shape, dtype, device, || Ok(Vec::new()))?.fetch(Upload::Usual);
        }
        let mut whole = Tensor::constant(0.0, dtype, &[self.len()], device);
        for piece in self.pieces() {
            // In place, since nothing else holds it.
            whole = whole.slice_update(0, piece.start, &self.upload(piece, dtype, device)?)?;
            whole.eval()?;
            // Otherwise uploads pile up in the driver.
            device.synchronize()?;
        }
        let whole = whole.reshape(&self.own_shape()[..])?;
        let whole = match &self.column_order {
            Some(order) => whole.take(1, &Tensor::new(order, device)?)?,
            None if self.is_transposed => whole.t()?.copy()?,
            None => whole,
        };
        whole.eval().map(|()| whole)
    }

    /// The matrix in `format`, whose blocks must suit its rows in the file.
    pub fn pack(&self, format: Format, device: &Device, on_host: bool) -> Result<Packed> {
        let shape = self.own_shape();
        let read = |rows: Range<usize>| {
            let elements = rows.start * shape[1]..rows.end * shape[1];
            match self.format() == Some(format) && self.meaning.is_none() {
                true => self.bytes(elements),
                false => encode(format, &self.floats(elements)?).map_err(|error| self.blame(error.to_string())),
            }
        };
        let packed = Packed::new(format, [shape[0], shape[1]], device, on_host, read)?;
        let packed = self.column_order.iter().try_fold(packed, |packed, order| packed.with_columns(order))?;
        Ok(if self.is_transposed { packed.transposed() } else { packed })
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

    pub(super) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Each is whole blocks, and whole rows if those are in another order.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        let unit = self.order.as_ref().map_or(1, |order| self.len() / order.len());
        pieces(0..self.len(), (PIECE / unit).max(1) * unit)
    }

    /// Some elements in their own format, and in the model's order.
    pub(super) fn bytes(&self, elements: Range<usize>) -> Result<Vec<u8>> {
        let Some(order) = &self.order else { return self.bytes_in_the_file(elements) };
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
            Encoding::Levels(_, scales) => scales.blocks(start, &read([start / 2, end / 2])?),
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
        if let Some(meaning) = self.meaning {
            values.iter_mut().for_each(|value| *value = meaning(*value));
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
