//! Reading a safetensors file a piece at a time, so that the host never holds a whole tensor.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use safetensors::SafeTensorError;
use safetensors::tensor::Metadata;

use super::array::{Array, Number};
use super::safetensors::{explain, number_of};
use crate::{DType, Device, Error, Result, Tensor};

/// In elements.
const PIECE: usize = 1 << 19;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: usize = size_of::<u64>();

/// A tensor's place in a file.
#[derive(Debug)]
pub struct Stored {
    pub shape: Vec<usize>,
    name: String,
    number: Number,
    path: PathBuf,
    offset: u64,
}

/// The tensors of a file, from its header alone.
pub fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
    let unreadable = |error| Error::file(path, error);
    let (mut file, mut start) = (File::open(path).map_err(unreadable)?, Vec::new());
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
        Ok((name.clone(), Stored { shape: info.shape.clone(), name, number, path: path.to_owned(), offset }))
    };
    header.tensors().into_iter().map(stored).collect()
}

fn read_at(path: &Path, offset: u64, len: usize) -> Result<Vec<u8>> {
    let read = || {
        let (mut file, mut bytes) = (File::open(path)?, vec![0; len]);
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut bytes).map(|()| bytes)
    };
    read().map_err(|error| Error::file(path, error))
}

impl Stored {
    /// The tensor as `dtype`. A float that would overflow it is an error.
    pub fn load(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        let mut whole = match dtype {
            DType::F16 => Tensor::full([self.len()], f16::ZERO, device)?,
            _ => Tensor::zeros([self.len()], device)?.cast(dtype)?,
        };
        for piece in self.pieces() {
            // In place, since nothing else holds it.
            whole = whole.slice_update(0, piece.start, &self.upload(piece, dtype, device)?)?;
            whole.eval()?;
            // Otherwise uploads pile up in the driver.
            device.synchronize()?;
        }
        whole.reshape(&self.shape[..])
    }

    /// Whether two tensors of one shape have the same values.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        for piece in self.pieces() {
            let (ours, theirs) = (self.read(piece.clone())?, other.read(piece)?);
            if !ours.values().zip(theirs.values()).all(|(a, b)| a == b || (a.is_nan() && b.is_nan())) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.len()).step_by(PIECE).map(|start| start..self.len().min(start + PIECE))
    }

    fn read(&self, piece: Range<usize>) -> Result<Array<'static>> {
        let size = self.number.size();
        let bytes = read_at(&self.path, self.offset + (piece.start * size) as u64, piece.len() * size)?;
        Array::new(self.number, vec![piece.len()], bytes).map_err(|cause| self.blame(cause))
    }

    fn upload(&self, piece: Range<usize>, dtype: DType, device: &Device) -> Result<Tensor> {
        let (start, array) = (piece.start, self.read(piece)?);
        let pairs = || array.bytes.as_chunks().0.iter().copied();
        let values: Vec<f32> = match self.number {
            _ if !dtype.is_float() => return array.to_tensor(device, |cause| self.blame(cause))?.cast(dtype),
            Number::F32 => array.bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect(),
            Number::BF16 => pairs().map(|pair| bf16::from_le_bytes(pair).to_f32()).collect(),
            Number::F16 => pairs().map(f16::from_le_bytes).collect::<Vec<_>>().to_f32_vec(),
            _ => array.to_tensor(&Device::cpu(), |cause| self.blame(cause))?.to_vec()?,
        };
        if dtype == DType::F32 {
            return Tensor::from_slice(&values, [values.len()], device);
        }
        let mut halves = vec![f16::ZERO; values.len()];
        halves.convert_from_f32_slice(&values);
        match halves.iter().zip(&values).position(|(half, value)| half.is_infinite() && value.is_finite()) {
            Some(at) => Err(self.blame(format!("element {} is {}, past f16's range; use f32", start + at, values[at]))),
            None => Tensor::from_slice(&halves, [halves.len()], device),
        }
    }

    fn blame(&self, cause: String) -> Error {
        Error::file(&self.path, format_args!("{}: {cause}", self.name))
    }
}
