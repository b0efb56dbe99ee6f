//! NumPy's `.npy` (one array) and `.npz` (a zip archive of them).

use std::io::{self, Cursor, Read, Write};
use std::ops::Range;
use std::path::Path;

use half::f16;
use npyz::{AutoSerialize, Endianness, NpyHeader, Order, TypeChar, WriteOptions, WriterBuilder};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, DateTime, ZipArchive, ZipWriter};

use super::array::{Array, Arrays, Number, download, upload};
use super::{Parsed, Tensors, file};
use crate::{DType, Device, Error, Result, Tensor};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit.
const MAX_HEADER_LEN: usize = 10_000;

/// The array in an `.npy` file, of any order and endianness.
pub fn load_npy(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    let blame = |cause| Error::file(&path, cause);
    parse_npy(file::read(path.as_ref())?).map_err(blame)?.to_tensor(device, blame)
}

/// The arrays in an `.npz` file, compressed or not, by name.
pub fn load_npz(path: impl AsRef<Path>, device: &Device) -> Result<Tensors> {
    let mut archive = Npz::open(path.as_ref())?;
    let blame = |cause| Error::file(&path, cause);
    let names = archive.names.clone();
    let read = |name: String| Ok((name.clone(), archive.array(&name)?));
    upload(names.into_iter().map(read).collect::<Parsed<Arrays>>().map_err(blame)?, device, blame)
}

/// Writes a tensor as `numpy.save` does.
///
/// ```
/// # use tilegrad::{Device, Tensor, io};
/// # let device = Device::cpu();
/// # let folder = tempfile::tempdir().unwrap();
/// # let path = folder.path().join("eye.npy");
/// io::save_npy(&path, &Tensor::eye(2, &device)?)?;
/// assert_eq!(io::load_npy(&path, &device)?.shape(), [2, 2]);
/// # Ok::<(), tilegrad::Error>(())
/// ```
pub fn save_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    let array = Array::of(tensor)?;
    file::write_atomically(path, |file| write_npy(file, &array))
}

/// Writes tensors as `numpy.savez_compressed` does.
pub fn save_npz(path: impl AsRef<Path>, tensors: &Tensors) -> Result<()> {
    let arrays = download(tensors)?;
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Deflated)
        .last_modified_time(DateTime::DEFAULT)
        .large_file(true);
    file::write_atomically(path, |file| {
        let mut archive = ZipWriter::new(file);
        for (name, array) in &arrays {
            archive.start_file(format!("{name}.npy"), options)?;
            write_npy(&mut archive, array)?;
        }
        archive.finish()?;
        Ok(())
    })
}

/// An archive whose arrays are unpacked one at a time, so that those not asked for may be of any type.
pub struct Npz {
    archive: ZipArchive<Cursor<Vec<u8>>>,
    pub names: Vec<String>,
}

impl Npz {
    pub fn open(path: &Path) -> Result<Self> {
        let bytes = file::read(path)?;
        if !bytes.starts_with(b"PK") {
            let kind = if bytes.starts_with(MAGIC) { "an .npy file, with one array" } else { "not a zip archive" };
            return Err(Error::file(path, format_args!("not an .npz file: it is {kind}")));
        }
        let damaged = |error| Error::file(path, format_args!("cut short or damaged: {error}"));
        let mut archive = ZipArchive::new(Cursor::new(bytes)).map_err(damaged)?;
        archive.validate_header_consistency().map_err(damaged)?;
        let entries = archive.file_names().collect::<Result<Vec<_>, _>>().map_err(damaged)?;
        let names = entries.iter().filter_map(|entry| Some(entry.strip_suffix(".npy")?.to_owned())).collect::<Vec<_>>();
        if names.is_empty() && !entries.is_empty() {
            return Err(Error::file(path, "not an .npz file: the archive holds no .npy arrays"));
        }
        Ok(Self { archive, names })
    }

    pub fn array(&mut self, name: &str) -> Parsed<Array<'static>> {
        // Through `take`, the buffer grows with the data that is really there, whatever size the directory claims.
        let mut bytes = Vec::new();
        let entry = self.archive.by_name(&format!("{name}.npy")).map_err(io::Error::from);
        entry
            .and_then(|entry| entry.take(u64::MAX).read_to_end(&mut bytes))
            .map_err(|error| format!("{name}: {}", file::explain(error)))?;
        parse_npy(bytes).map_err(|cause| format!("{name}: {cause}"))
    }
}

fn parse_npy(mut bytes: Vec<u8>) -> Parsed<Array<'static>> {
    let text = checked_header(&bytes)?;
    erase_python_2(&mut bytes[text.clone()]);
    let header = NpyHeader::from_reader(&bytes[..]).map_err(|error| format!("the header is damaged: {error}"))?;
    let npyz::DType::Plain(kind) = header.dtype() else { return Err("structured arrays are not supported".into()) };
    let number = match (kind.type_char(), kind.size_field()) {
        (TypeChar::Bool, 1) => Number::Bool,
        (TypeChar::Uint, 1) => Number::U8,
        (TypeChar::Uint, 2) => Number::U16,
        (TypeChar::Uint, 4) => Number::U32,
        (TypeChar::Uint, 8) => Number::U64,
        (TypeChar::Int, 1) => Number::I8,
        (TypeChar::Int, 2) => Number::I16,
        (TypeChar::Int, 4) => Number::I32,
        (TypeChar::Int, 8) => Number::I64,
        (TypeChar::Float, 2) => Number::F16,
        (TypeChar::Float, 4) => Number::F32,
        (TypeChar::Float, 8) => Number::F64,
        (TypeChar::Object, _) => return Err("the array holds pickled Python objects, not numbers".into()),
        _ => return Err(format!("the type {kind} is not supported: only booleans, integers and floats are")),
    };
    let mut shape: Vec<usize> = header.shape().iter().map(|&size| size.try_into().unwrap_or(usize::MAX)).collect();
    let fortran = header.order() == Order::Fortran;
    if fortran {
        shape.reverse();
    }
    bytes.drain(..text.end);
    let mut array = Array::new(number, shape, bytes)?;
    if kind.endianness() == Endianness::Big {
        array.swap_bytes();
    }
    if fortran { array.permuted(&(0..array.shape.len()).rev().collect::<Vec<_>>()) } else { Ok(array) }
}

/// Blanks the `L` and the `u` in Python 2's `2L` and `u'descr'`.
fn erase_python_2(header: &mut [u8]) {
    for at in 1..header.len() {
        match header[at - 1..=at] {
            [b'0'..=b'9', b'L' | b'l'] => header[at] = b' ',
            [b'u', b'\''] => header[at - 1] = b' ',
            _ => {}
        }
    }
}

/// Where the header's text is. `npyz` trusts a header's length, nesting and sizes, so they are checked first.
fn checked_header(bytes: &[u8]) -> Parsed<Range<usize>> {
    let (len, rest) = match bytes.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (usize::from(u16::from_le_bytes([*a, *b])), rest),
        Some([_, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]) as usize, rest),
        Some(_) => return Err("cut short: the file ends in its header".into()),
        None if bytes.starts_with(b"PK") => return Err("not an .npy file but a zip archive, such as an .npz".into()),
        None => return Err("not an .npy file".into()),
    };
    let Some(text) = rest.get(..len) else {
        return Err(format!("cut short: the header claims {len} bytes, and the file has {}", bytes.len()));
    };
    if len > MAX_HEADER_LEN || text.iter().filter(|byte| b"{[(".contains(byte)).count() > 2 {
        return Err("the header is damaged, or describes a structured array, which is not supported".into());
    }
    let numbers = text.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty());
    let numbers = numbers.map(|digits| String::from_utf8_lossy(digits).parse().unwrap_or(usize::MAX));
    Number::U8.size_of(&numbers.collect::<Vec<_>>()).map_err(|_| "the header's shape is impossibly large")?;
    let start = bytes.len() - rest.len();
    Ok(start..start + len)
}

fn write_npy(writer: &mut impl Write, array: &Array) -> io::Result<()> {
    let dtype = match array.number.dtype() {
        DType::Bool => bool::default_dtype(),
        DType::I32 => i32::default_dtype(),
        DType::F16 => f16::default_dtype(),
        DType::F32 => f32::default_dtype(),
    };
    let shape: Vec<u64> = array.shape.iter().map(|&size| size as u64).collect();
    WriteOptions::new_header_only().dtype(dtype).shape(&shape).writer(&mut *writer).write_header_only()?;
    writer.write_all(&array.bytes)
}
